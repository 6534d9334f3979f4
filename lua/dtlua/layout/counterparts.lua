-- For a dry run: which rank of this rank's sub-mesh each rank of the job is like.
--
-- mesh:sub gives every rank a mesh of its own, and the run sees only one of them. The others are taken to do on theirs
-- what their counterparts do on this one.

local ffi = require "ffi"
local dry_run = require "dtlua.base.dry_run"
local native = require "dtlua.base.native"

local C = native.C
local BOTH_WAYS = "a mesh comes from both sub and select, so work on it was counted for its own ranks only"

local counterparts = {}

---By mesh, the counterpart of each rank; false if every rank means the same ranks by that mesh.
---@type table<dt.Mesh, table<integer, integer>|false>
local maps = {}
local order = {} ---@type dt.Mesh[]

local function map_ranks(parent, sub, axes)
  local map, outer, by_rank = {}, maps[parent], {}
  for position, rank in ipairs(parent.ranks) do
    local at, rest, index = {}, position - 1, 0
    for axis = parent.ndim, 1, -1 do
      at[axis], rest = rest % parent.shape[axis], math.floor(rest / parent.shape[axis])
    end
    for _, axis in ipairs(axes) do
      index = index * parent.shape[axis] + at[axis]
    end
    map[rank] = sub.ranks[index + 1]
  end
  for rank = 0, C.dt_world_size() - 1 do
    by_rank[rank] = map[outer and outer[rank] or rank]
  end
  return by_rank
end

---@param parent dt.Mesh
---@param made dt.Mesh
---@param axes integer[] from 1
---@return dt.Mesh made
function counterparts.note_sub(parent, made, axes)
  if native.is_dry and maps[made] == nil then
    maps[made], order[#order + 1] = map_ranks(parent, made, axes), made
  elseif maps[made] == false and made:size() < parent:size() then
    dry_run.assumes(BOTH_WAYS)
  end
  return made
end

---A mesh that is made from a rank's own sub-mesh is its own too.
---@param parent dt.Mesh
---@param made dt.Mesh
---@return dt.Mesh made
function counterparts.note_derived(parent, made)
  if maps[parent] and maps[made] == nil then
    maps[made], order[#order + 1] = maps[parent], made
  end
  return made
end

---@param parent dt.Mesh
---@param made dt.Mesh
---@return dt.Mesh made
function counterparts.note_select(parent, made)
  if native.is_dry and not maps[parent] then
    if maps[made] then dry_run.assumes(BOTH_WAYS) end
    maps[made] = false
  end
  return counterparts.note_derived(parent, made)
end

---Tells the runtime, when the script has ended.
---@param pointer_of fun(mesh: dt.Mesh): ffi.cdata*
function counterparts.finish(pointer_of)
  local array = ffi.new("int32_t[?]", C.dt_world_size())
  for _, mesh in ipairs(order) do
    local map = maps[mesh]
    if map then
      for rank = 0, C.dt_world_size() - 1 do
        array[rank] = map[rank] or -1
      end
      native.check(C.dt_dry_map_mesh(pointer_of(mesh), array), "plan")
    end
  end
end

return counterparts
