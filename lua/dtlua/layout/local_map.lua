-- local_map: running a function of plain tensors on each rank's pieces.

local KnownCuts = require "dtlua.layout.known_cuts"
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

---@class dtlua.LocalCall
---@field mesh dt.Mesh
---@field options dt.LocalMapOptions
---@field known dtlua.KnownCuts
---@field anchors dt.Tensor[]
---@field copies {position: integer, x: dt.Tensor, version: number?}[] arguments that moved only to change their sizes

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

---Whether x has these placements, apart from the sizes of its pieces.
local function is_alike(x, wanted)
  for axis, had in ipairs(x.placements) do
    local goal = wanted[axis]
    local dim = goal.dim and goal.dim < 0 and goal.dim + x.ndim or goal.dim
    if had.kind ~= goal.kind or had.dim ~= dim or had.split_factor ~= goal.split_factor or had.op ~= goal.op then
      return false
    end
  end
  return true
end

---x with the pieces of a layout that is alike. It is x itself if they are the same, so that writes reach it.
---@return dt.Tensor
local function recut(x, layout)
  local same = true
  for axis, had in ipairs(x.placements) do
    local goal = layout[axis]
    same = same and (had == goal or had == placements.even(had) and goal == placements.even(goal))
  end
  if same then return x end
  local moved = layouts.redistribute(x, x.mesh, layout) -- which turns blocks and proportions into sizes
  return tostring(moved.placements) == tostring(x.placements) and x or moved
end

---@param call dtlua.LocalCall
---@return dt.Tensor
local function conform(call, x, position)
  local mesh, options = call.mesh, call.options
  local given = options.in_placements and options.in_placements[position]
  local wanted = given and placements.resolve(OP, mesh, given)
  if x.mesh == mesh and (not wanted or is_alike(x, wanted)) then
    local moved = recut(x, wanted or call.known:follow(x.placements, x.shape, true))
    if not rawequal(moved, x) then
      call.copies[#call.copies + 1] = { position = position, x = moved, version = handles.version(moved) }
    end
    return moved
  elseif wanted and options.reshard_inputs then
    return layouts.redistribute(x, mesh, wanted)
  elseif x.mesh ~= mesh then
    errors.raise(OP, "argument %d is on %s, not on %s; redistribute it, or give in_placements and reshard_inputs",
      position, tostring(x.mesh), tostring(mesh))
  end
  return errors.raise(OP, "argument %d has placements %s, but in_placements needs %s; redistribute it, or pass "
    .. "reshard_inputs = true", position, tostring(x.placements), tostring(wanted)) --[[@as any]]
end

---A rank outside the mesh has no piece, but needs the results' shapes and dtypes. It learns them by running
---the function on zeros shaped like the first rank's piece.
---@param x dt.Tensor
---@return dt.Tensor
local function piece_of(x)
  if not x.mesh:coordinate() then
    return factories.zeros(KnownCuts.piece_shape(x), { dtype = x.dtype, device = x.device })
  end
  return handles.make(OP, C.dt_to_local, handles.of(OP, x))
end

local function unlock()
  C.dt_lock_shared_stream(-1)
end

---Replaces each distributed argument by its piece. Those with in_placements come first, since the others follow them.
---@param call dtlua.LocalCall
local function take_pieces(call, inputs, count)
  local options = call.options
  for pass = 1, 2 do
    for i = 1, count do
      if is_distributed(inputs[i]) and (pass == 2 or options.in_placements and options.in_placements[i]) then
        local x = conform(call, inputs[i], i)
        local piece = piece_of(x)
        call.known:add(x)
        inputs[i] = border.track_piece(OP, x, piece, options.in_grad_placements and options.in_grad_placements[i])
        if piece.requires_grad then -- under a handle of its own, which the function cannot free
          call.anchors[#call.anchors + 1] = handles.make(OP, C.dt_make_handle, handles.of(OP, piece))
        end
      end
    end
  end
end

---@param call dtlua.LocalCall
local function check_copies(call)
  for _, copy in ipairs(call.copies) do
    if handles.version(copy.x) ~= copy.version then
      errors.raise(OP, "the function wrote to argument %d, but had a copy of it, cut as %s; return the new values, or "
        .. "give the argument's own placements as in_placements", copy.position, tostring(copy.x.placements))
    end
  end
end

---@param call dtlua.LocalCall
local function wrap_result(call, piece, layout, shape)
  local mesh = call.mesh
  layout = placements.resolve(OP, mesh, layout)
  local guessed = not shape and (native.is_dry or not mesh:coordinate())
  shape = guessed and call.known:guess_shape(layout, piece.shape) or shape or nil
  if guessed and shape and mesh:coordinate() and tostring(layout):find "Shard" then
    dry_run.assumes("local_map was given no out_shapes, so from_local took the pieces to be as even as the arguments'")
  end
  return border.wrap(piece, mesh, shape and call.known:follow(layout, shape) or layout, { shape = shape }, call.anchors)
end

---@param call dtlua.LocalCall
local function wrap_results(call, ...)
  local options, results, count = call.options, { ... }, select("#", ...)
  check_copies(call)
  if count ~= #options.out_placements then
    errors.raise(OP, "the function gave %d result%s, but out_placements has %d", count, count == 1 and "" or "s",
      #options.out_placements)
  end
  for i, layout in ipairs(options.out_placements) do
    if layout and (not handles.is_tensor(results[i]) or is_distributed(results[i])) then
      errors.raise(OP, "result %d is %s, but its out_placements need a plain tensor; give false to pass it through",
        i, is_distributed(results[i]) and "already distributed" or checks.describe(results[i]))
    elseif layout then
      results[i] = wrap_result(call, results[i], layout, options.out_shapes and options.out_shapes[i])
    elseif not call.mesh:coordinate() then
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
    local mesh = fixed_mesh
    for i = 1, count do
      mesh = mesh or is_distributed(inputs[i]) and inputs[i].mesh or nil
    end
    mesh = meshes.resolve(OP, mesh)
    local call = { mesh = mesh, options = options, known = KnownCuts.new(mesh), anchors = {}, copies = {} }
    take_pieces(call, inputs, count)
    C.dt_lock_shared_stream(1)
    return wrap_results(call, errors.finally(unlock, errors.attempt(fn, unpack(inputs, 1, count))))
  end
end

return local_map
