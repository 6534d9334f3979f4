-- Watching a dry run from Lua: which line each transfer comes from, and what had to be assumed.

local ffi = require "ffi"
local dt = require "dtlua"
local border = require "dtlua.layout.border"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"

local C = native.C

local watch = {
  ---@type {op: string, line: string}[]
  sites = {},
  ---@type {line: string, what: string, count: integer}[]
  assumptions = {},
}

local site_numbers, assumed = {}, {}

---@param what string
local function assume(what)
  local line = errors.user_line() or "?"
  local known = assumed[line .. what]
  if not known then
    known = { line = line, what = what, count = 0 }
    assumed[line .. what], watch.assumptions[#watch.assumptions + 1] = known, known
  end
  known.count = known.count + 1
end

local transfers, reads, guesses = C.dt_dry_transfers(), C.dt_dry_reads(), C.dt_dry_guesses()
local reads_seen, guesses_seen = 0, 0

local function label(op)
  local line = errors.user_line() or "?"
  local key = line .. op
  if not site_numbers[key] then
    watch.sites[#watch.sites + 1] = { op = op, line = line }
    site_numbers[key] = #watch.sites
  end
  native.check(C.dt_dry_label(site_numbers[key]), "plan")
end

local function look(op, result)
  if transfers[0] > 0 then
    label(op)
  end
  if reads[0] ~= reads_seen then
    reads_seen = reads[0]
    assume "a value was read, and zeros stood in for it"
  end
  if guesses[0] ~= guesses_seen then
    guesses_seen = guesses[0]
    assume "from_local was given no shape, so all ranks' pieces were taken to equal this one's"
  end
  return result
end

local function skip(owner, name, what, stand_in)
  owner[name] = function(...)
    assume(what)
    return stand_in(...)
  end
end

---For each mesh from mesh:sub, the rank in it that each rank of the job is like.
local counterparts, order = {}, {}

local function liken(parent, sub, axes)
  local map, outer = {}, counterparts[parent]
  for position, rank in ipairs(parent.ranks) do
    local at, rest, index = {}, position - 1, 0
    for axis = parent.ndim, 1, -1 do
      at[axis], rest = rest % parent.shape[axis], math.floor(rest / parent.shape[axis])
    end
    for _, axis in ipairs(axes) do
      axis = meshes.axis("sub", parent, axis) + 1
      index = index * parent.shape[axis] + at[axis]
    end
    map[rank] = sub.ranks[index + 1]
  end
  counterparts[sub], order[#order + 1] = {}, sub
  for rank = 0, dt.world_size() - 1 do
    counterparts[sub][rank] = map[outer and outer[rank] or rank]
  end
end

---A mesh that is made from a rank's own sub-mesh is its own too.
local function inherit(parent, made)
  if counterparts[parent] and counterparts[made] == nil then
    counterparts[made], order[#order + 1] = counterparts[parent], made
  end
  return made
end

local BOTH_WAYS = "a mesh comes from both sub and select, so work on it was counted for its own ranks only"

local function watch_meshes()
  local Mesh = meshes.methods
  local sub, select, flatten = Mesh.sub, Mesh.select, Mesh.flatten
  function Mesh.sub(parent, ...)
    local made = sub(parent, ...)
    if counterparts[made] == nil then
      liken(parent, made, { ... })
    elseif not counterparts[made] and made:size() < parent:size() then
      assume(BOTH_WAYS)
    end
    return made
  end
  function Mesh.select(parent, ...)
    local made = inherit(parent, select(parent, ...))
    if not counterparts[parent] then
      if counterparts[made] then
        assume(BOTH_WAYS)
      end
      counterparts[made] = false -- every rank means the same ranks by it
    end
    return made
  end
  function Mesh.flatten(parent, ...)
    return inherit(parent, flatten(parent, ...))
  end
end

local function watch_local_map()
  local wrap = border.wrap
  rawset(border, "wrap", function(piece, mesh, layout, options, anchors)
    local x = wrap(piece, mesh, layout, options, anchors)
    if options.guessed and mesh:coordinate() and tostring(x.placements):find "Shard" then
      assume "local_map was given no out_shapes, so from_local took the pieces to be as even as the arguments'"
    end
    return x
  end)
end

local function nothing() end

function watch.start()
  local make, call = handles.make, handles.call
  rawset(handles, "make", function(op, ...) return look(op, make(op, ...)) end)
  rawset(handles, "call", function(op, ...) look(op, call(op, ...)) end)
  watch_meshes()
  watch_local_map()
  skip(dt.npy, "save", "the file was not written", nothing)
  skip(dt.safetensors, "save", "the file was not written", nothing)
  skip(dt.checkpoint, "save", "the checkpoint was not written", function() return { wait = nothing } end)
  skip(dt.checkpoint, "load", "the checkpoint was not read", function() return {}, {} end)
  local capture = dt.capture
  skip(dt, "capture", "the program was run eagerly, without the savings of its passes", function(fn, ...)
    capture(fn, ...)
    local program = { recordings = 0, describe = function() return "a dry run records no program" end }
    return setmetatable(program, { __call = function(_, ...) return fn(...) end })
  end)
end

function watch.finish()
  look "the end"
  local array = ffi.new("int32_t[?]", dt.world_size())
  for _, mesh in ipairs(order) do
    for rank = 0, counterparts[mesh] and dt.world_size() - 1 or -1 do
      array[rank] = counterparts[mesh][rank] or -1
    end
    native.check(counterparts[mesh] and C.dt_dry_liken(meshes.pointer(mesh), array) or 0, "plan")
  end
end

return watch
