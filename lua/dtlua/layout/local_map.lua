-- local_map: running a function of plain tensors on each rank's pieces.

local border = require "dtlua.layout.border"
local checks = require "dtlua.base.checks"
local dry_run = require "dtlua.base.dry_run"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local layouts = require "dtlua.layout.layouts"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local placements = require "dtlua.layout.placements"

local C = native.C

---In the lists, `false` stands for none.
---@class dt.LocalMapOptions
---@field out_placements (dt.Placements|false)[] one per result
---@field in_placements? (dt.Placements|false)[] one per argument
---@field in_grad_placements? (dt.Placements|false)[] one per argument: what its local gradients are
---@field mesh? dt.Mesh by default that of the first distributed argument
---@field reshard_inputs? boolean redistribute arguments that do not match in_placements, instead of failing
---@field out_shapes? (integer[]|false)[] global shapes, which save exchanging sizes

local OP = "local_map"
local OPTIONS = { "out_placements", "in_placements", "in_grad_placements", "mesh", "reshard_inputs", "out_shapes" }

local function is_distributed(value)
  return handles.is_tensor(value) and value.mesh ~= nil
end

local function check_entries(what, list)
  for i = 1, checks.list(OP, what, list) do
    local entry = list[i]
    if entry ~= false and (type(entry) ~= "table" or placements.is_placement(entry)) then
      errors.raise(OP, "entry %d of %s must be a list or false, as in {{dt.Shard(0)}, false}", i, what)
    end
  end
end

local function check_count(what, list, count)
  if list and #list ~= count then
    errors.raise(OP, "got %d argument%s, but %s has %d", count, count == 1 and "" or "s", what, #list)
  end
end

---@return boolean alike in all but the sizes of the pieces
---@return boolean? same also in those
local function matches(x, wanted)
  local same = true
  for axis, had in ipairs(x.placements) do
    local goal = wanted[axis]
    local dim = goal.dim and goal.dim < 0 and goal.dim + x.ndim or goal.dim
    if had.kind ~= goal.kind or had.dim ~= dim or had.split_factor ~= goal.split_factor or had.op ~= goal.op then
      return false
    end
    same = same and (had == goal or had == placements.even(had) and goal == placements.even(goal))
  end
  return true, same
end

---@return dt.Tensor
local function conform(x, position, mesh, options)
  local given = options.in_placements and options.in_placements[position]
  local wanted = given and placements.resolve(OP, mesh, given)
  local alike, same = false, not wanted
  if wanted and x.mesh == mesh then alike, same = matches(x, wanted) end
  if x.mesh == mesh and same then
    return x
  elseif wanted and (alike or options.reshard_inputs) then
    return layouts.redistribute(x, mesh, wanted)
  elseif x.mesh ~= mesh then
    errors.raise(OP, "argument %d is on %s, not on %s; redistribute it, or give in_placements and reshard_inputs",
      position, tostring(x.mesh), tostring(mesh))
  end
  return errors.raise(OP, "argument %d has placements %s, but in_placements needs %s; redistribute it, or pass "
    .. "reshard_inputs = true", position, tostring(x.placements), tostring(wanted)) --[[@as any]]
end

---Names the way in which a layout cuts a dim, and counts the ranks that share it.
---@return string cuts
---@return integer ranks
local function cuts_of(mesh, layout, dim, ndim)
  local cuts, ranks = "", 1
  for axis, placement in ipairs(layout) do
    if placement.dim == dim or placement.dim == dim - ndim then
      cuts, ranks = ("%s%d/%d,"):format(cuts, axis, placement.split_factor or 1), ranks * mesh.shape[axis]
    end
  end
  return cuts, ranks
end

---The shape of a rank's piece.
---@param x dt.Tensor
---@param sizes table<string, integer> gets x's global sizes, by cuts and local size
---@return integer[]
local function measure(x, rank, sizes)
  local shape = {}
  for d, ranges in ipairs(layouts.local_ranges(x, rank)) do
    shape[d] = 0
    for _, range in ipairs(ranges) do
      shape[d] = shape[d] + range[2] - range[1]
    end
    sizes[cuts_of(x.mesh, x.placements, d - 1, x.ndim) .. shape[d]] = x:size(d - 1)
  end
  return shape
end

---A rank outside the mesh has no piece, but needs the results' shapes and dtypes. It learns them by running
---the function on zeros shaped like the first rank's piece.
---@param x dt.Tensor
---@return dt.Tensor
local function piece_of(x, sizes)
  if not x.mesh:coordinate() then
    return factories.zeros(measure(x, x.mesh.ranks[1], sizes), { dtype = x.dtype, device = x.device })
  elseif native.is_dry then
    measure(x, C.dt_rank(), sizes)
  end
  return handles.make(OP, C.dt_to_local, handles.of(OP, x))
end

---The global shape of a result, where the ranks cannot be asked. A dim that is cut like an argument's, and has the
---same local size, is as uneven as that one. Any other is taken to be even.
---@return integer[]
local function global_shape(piece, mesh, layout, sizes)
  local shape = {}
  for d, size in ipairs(piece.shape) do
    local cuts, ranks = cuts_of(mesh, placements.resolve(OP, mesh, layout), d - 1, piece.ndim)
    shape[d] = sizes[cuts .. size] or size * ranks
  end
  return shape
end

local function unlock()
  C.dt_lock_shared_stream(-1)
end

local function wrap_results(mesh, options, sizes, anchors, ...)
  local results, count = { ... }, select("#", ...)
  if count ~= #options.out_placements then
    errors.raise(OP, "the function gave %d result%s, but out_placements has %d", count, count == 1 and "" or "s",
      #options.out_placements)
  end
  for i, layout in ipairs(options.out_placements) do
    if layout and (not handles.is_tensor(results[i]) or is_distributed(results[i])) then
      errors.raise(OP, "result %d is %s, but its out_placements need a plain tensor; give false to pass it through",
        i, is_distributed(results[i]) and "already distributed" or checks.describe(results[i]))
    elseif layout then
      local shape = options.out_shapes and options.out_shapes[i]
      local guessed = not shape and (native.is_dry or not mesh:coordinate())
      shape = guessed and global_shape(results[i], mesh, layout, sizes) or shape or nil
      results[i] = border.wrap(results[i], mesh, layout, { shape = shape }, anchors)
      if guessed and mesh:coordinate() and tostring(results[i].placements):find "Shard" then
        dry_run.assumes("local_map was given no out_shapes, so from_local took the pieces to be as even as the "
          .. "arguments'")
      end
    elseif not mesh:coordinate() then
      results[i] = nil -- it was made from stand-ins
    end
  end
  return unpack(results, 1, count)
end

---Wraps a function of plain tensors so that it takes and gives distributed ones.
---@param fn function
---@param options dt.LocalMapOptions
---@return function
local function local_map(fn, options)
  checks.callable(OP, fn)
  options = checks.options(OP, options, OPTIONS)
  check_entries("out_placements", options.out_placements)
  for _, name in ipairs { "in_placements", "in_grad_placements", "out_shapes" } do
    check_entries(name, options[name] == nil and {} or options[name])
  end
  checks.typed(OP, "reshard_inputs", options.reshard_inputs, "boolean", false)
  if options.out_shapes and #options.out_shapes ~= #options.out_placements then
    errors.raise(OP, "out_shapes has %d entries, but out_placements has %d", #options.out_shapes,
      #options.out_placements)
  end
  local fixed_mesh = options.mesh ~= nil and meshes.resolve(OP, options.mesh) or nil

  return function(...)
    local inputs, count = { ... }, select("#", ...)
    check_count("in_placements", options.in_placements, count)
    check_count("in_grad_placements", options.in_grad_placements, count)
    local mesh, sizes, anchors = fixed_mesh, {}, {}
    for i = 1, count do
      if is_distributed(inputs[i]) then
        mesh = mesh or inputs[i].mesh
        local x = conform(inputs[i], i, mesh, options)
        local piece = piece_of(x, sizes)
        inputs[i] = border.track_piece(OP, x, piece, options.in_grad_placements and options.in_grad_placements[i])
        if piece.requires_grad then -- under a handle of its own, which the function cannot free
          anchors[#anchors + 1] = handles.make(OP, C.dt_make_handle, handles.of(OP, piece))
        end
      end
    end
    mesh = meshes.resolve(OP, mesh)
    C.dt_lock_shared_stream(1)
    return wrap_results(mesh, options, sizes, anchors,
      errors.finally(unlock, errors.attempt(fn, unpack(inputs, 1, count))))
  end
end

return local_map
