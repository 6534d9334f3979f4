-- dt.fully_shard: parameters that are stored in shards, and are whole only while a layer uses them.
--
-- While a module of the tree runs, reading a parameter's field gathers it. The innermost running module
-- releases it on returning, and backward gathers it again. At any other time the field is the sharded leaf.

local TiedReplica = require "dtlua.parallel.tied_replica"
local Slot = require "dtlua.nn.slot"
local activations = require "dtlua.parallel.activations"
local autograd = require "dtlua.autograd"
local axes = require "dtlua.parallel.axes"
local calls = require "dtlua.parallel.calls"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local gather = require "dtlua.parallel.gather"
local handles = require "dtlua.base.handles"
local hooks = require "dtlua.nn.hooks"
local meshes = require "dtlua.layout.mesh"

local OP = "fully_shard"
local REPLICATE = dt.Replicate()

local fully_shard = {}

---@class dtlua.parallel.Sharding
---@field mesh dt.Mesh
---@field axis integer
---@field dtype string? to compute in
---@field whole dt.Tensor? the gathered parameter, while there is one
---@field source dt.Tensor? what that was gathered from
---@field recorded boolean? whether gradients were being recorded then

-- What has been gathered, oldest first, and for each running call how much of that is older than the call.
local held, marks = {}, {}

local function enter()
  marks[#marks + 1] = #held
end

local function leave()
  local lost = false
  for _ = table.remove(marks) + 1, #held do
    local entry = table.remove(held)
    entry.sharding.whole, entry.sharding.source = nil, nil
    lost = lost or (entry.cast_version and entry.cast_version ~= handles.version(entry.whole))
    autograd.release(entry.whole)
  end
  if lost then
    errors.raise(OP, "a call of the module wrote to a parameter that was cast to compute_dtype, and that cannot reach "
      .. "the shards; write to it outside forward")
  end
end

-- What a module gave to dt.recompute must see gathered parameters the second time too.
local function replay_in_call(fn, ...)
  enter()
  errors.finally(leave, errors.attempt(fn, ...))
end

---@param sharding dtlua.parallel.Sharding
local function hold(parameter, sharding)
  local whole = gather(parameter, sharding)
  local cast = whole.dtype ~= parameter.dtype
  held[#held + 1] = {sharding = sharding, whole = whole, cast_version = cast and handles.version(whole)}
  return whole
end

---@param slot dtlua.nn.Slot
local function read(slot)
  local sharding, parameter = slot.sharding --[[@as dtlua.parallel.Sharding]], slot.tensor
  if #marks == 0 or not parameter or parameter.mesh ~= sharding.mesh then return nil end
  local recording = autograd.is_recording()
  if not rawequal(sharding.source, parameter) or (recording and not sharding.recorded) then
    sharding.whole, sharding.source, sharding.recorded = hold(parameter, sharding), parameter, recording
  end
  return sharding.whole
end

-- The first dim that gives every rank something and that no other axis cuts, so that gathering stays within
-- the axis. Failing that, the longest.
local function choose_cut(shape, placements, ranks)
  local taken, longest = {}, nil
  for _, placement in ipairs(placements) do
    if placement.dim then taken[placement.dim + 1] = true end
  end
  for d, size in ipairs(shape) do
    if size >= ranks and not taken[d] then return dt.Shard(d - 1) end
    longest = longest and shape[longest] >= size and longest or d
  end
  return longest and dt.Shard(longest - 1) or REPLICATE
end

---Sets a fully sharded parameter's cut in a list of placements, to suit the others. Any other's list is kept.
---@param slot dtlua.nn.Slot
---@param placements dt.Placement[]
---@return dt.Placement[] placements
function fully_shard.place(slot, placements)
  local sharding = slot.sharding
  if sharding then
    placements[sharding.axis] = REPLICATE
    placements[sharding.axis] = choose_cut(slot:metadata().shape, placements, sharding.mesh.shape[sharding.axis])
  end
  return placements
end

-- Lists the parameters that no earlier call has sharded, with their placements now.
local function plan_parameters(module, mesh, axis)
  local changes = {}
  for _, entry in ipairs(fields.parameters(OP, module)) do
    local slot, name = TiedReplica.or_slot(entry.slot, mesh, fields.state(OP, module)), entry.names[1]
    local placements = axes.placements(OP, name, slot, mesh)
    if slot.sharding and slot.sharding.axis ~= axis then
      errors.raise(OP, "%q is fully sharded on another axis already", name)
    elseif not slot.sharding then
      if placements[axis] ~= REPLICATE then
        errors.raise(OP, "%q is %s on this axis already; fully_shard needs an axis of its own", name,
          tostring(placements[axis]))
      end
      table.insert(changes, {slot = slot, placements = placements})
    end
  end
  return changes
end

local function cast_inputs(state, dtype)
  calls.convert_inputs(state, {
    applies = function(x) return x.dtype ~= dtype and Slot.is_trainable(x.dtype) end,
    convert = function(x) return x:to(dtype) end,
    -- The elements that were not written keep their precision.
    write_back = function(x, cast) x:copy_(dt.where(cast:eq(x:to(dtype)), x, cast:to(x.dtype))) end,
  })
end

local function owns_parameters(state)
  for _, field in ipairs(state.fields) do
    if field.kind == "parameter" then return true end
  end
  return false
end

local function add_hooks(module, dtype)
  fields.walk(OP, module, function(name, _, state)
    if state.releases or #state.fields == 0 then return end
    state.releases, state.replay, state.compute_dtype = true, replay_in_call, dtype
    calls.track(state)
    hooks.surround(state, enter, leave)
    if dtype and (name == "" or owns_parameters(state)) then cast_inputs(state, dtype) end
  end)
end

---Shards every parameter of a module over one axis of a mesh. Each layer gathers its own just before it uses
---them, and frees them after. Changes the module in place, and returns it.
---@param module dtlua.nn.Module
---@param mesh any the default mesh if nil
---@param opts {axis: integer|string|nil, compute_dtype: dt.Dtype?}? the axis is needed if the mesh has several;
---parameters are gathered, and inputs cast, in `compute_dtype`
---@return dtlua.nn.Module
function fully_shard.apply(module, mesh, opts)
  local state = fields.state(OP, module)
  mesh = meshes.resolve(OP, mesh)
  local options = checks.options(OP, opts, {"axis", "compute_dtype"})
  local axis, dtype = axes.find(OP, mesh, options.axis), options.compute_dtype
  if dtype ~= nil and not Slot.is_trainable(dtype) then
    errors.raise(OP, 'compute_dtype must be a float such as "bfloat16", got %s', checks.describe(dtype))
  end

  for _, change in ipairs(plan_parameters(module, mesh, axis)) do
    local slot = change.slot
    slot.sharding, slot.reader = {mesh = mesh, axis = axis, dtype = dtype}, read
    deferred.distribute(slot, mesh, fully_shard.place(slot, change.placements))
  end
  fields.replicate_plain(OP, module, mesh)
  activations.replicate_plain_inputs(state, mesh)
  add_hooks(module, dtype)
  state.mesh = mesh
  return module
end

return fully_shard
