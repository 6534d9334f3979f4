-- dt.fully_shard: parameters that are stored in shards, and are whole only while a module uses them.
--
-- While a module of the tree runs, reading a parameter's field gathers it, with the others of its unit. At any other
-- time the field is the sharded leaf.

local TiedReplica = require "dtlua.parallel.tied_replica"
local Slot = require "dtlua.nn.slot"
local activations = require "dtlua.parallel.activations"
local axes = require "dtlua.parallel.axes"
local calls = require "dtlua.parallel.calls"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local even = require("dtlua.layout.placements").even
local fields = require "dtlua.nn.fields"
local layers = require "dtlua.nn.layers"
local meshes = require "dtlua.layout.mesh"
local options = require "dtlua.parallel.fsdp.options"
local running = require "dtlua.parallel.fsdp.running"
local units = require "dtlua.parallel.fsdp.units"
local unordered = require "dtlua.base.unordered"

local OP = "fully_shard"
local REPLICATE = dt.Replicate()

local fully_shard = {}

---@class dtlua.parallel.Sharding
---@field mesh dt.Mesh
---@field axes table<integer, true> the positions of those that it is gathered on
---@field mask integer the same, as bits
---@field asked integer[] the axes of the call, some of which may have cut it already
---@field dtype string? to compute in
---@field code integer the same for the runtime
---@field reduce_code integer the runtime's number for reduce_dtype
---@field stays boolean whether it stays gathered after forward
---@field unit dtlua.parallel.Unit

-- The first dim that gives every rank something and that no other axis cuts, so that gathering stays within
-- the axes. Failing that, the longest. A dim with chosen sizes is never cut again, since gathering must restore those.
local function choose_cut(shape, placements, ranks)
  local taken, sized, longest = {}, {}, nil
  for _, placement in ipairs(placements) do
    local d = placement.dim and placement.dim + 1 or 0
    taken[d], sized[d] = true, sized[d] or placement.dim and even(placement) ~= placement
  end
  for d, size in ipairs(shape) do
    if size >= ranks and not taken[d] then return dt.Shard(d - 1) end
    if not sized[d] and not (longest and shape[longest] >= size) then longest = d end
  end
  return longest and dt.Shard(longest - 1) or REPLICATE
end

---Sets a fully sharded parameter's cut in a list of placements, to suit the others. Any other's list is kept.
---@param slot dtlua.nn.Slot
---@param placements dt.Placement[]
---@return dt.Placement[] placements
function fully_shard.place(slot, placements)
  local sharding, ranks = slot.sharding, 1
  if not sharding then return placements end
  for axis in unordered(sharding.axes) do
    placements[axis], ranks = REPLICATE, ranks * sharding.mesh.shape[axis]
  end
  local cut = choose_cut(slot:metadata().shape, placements, ranks)
  for axis in unordered(sharding.axes) do
    placements[axis] = cut
  end
  return placements
end

local function is_layer(class)
  return class ~= nil
    and (class == layers.Linear or class == layers.Embedding or is_layer(debug.getmetatable(class).__index))
end

-- A tensor-parallel layer wants the whole batch on its axis, and FSDP wants a part of it.
local function check_no_style(module, settings)
  fields.walk(OP, module, function(name, _, state)
    local weight = state.styled_axes and is_layer(state.class) and (state.by_name.weight or state.by_name.codes)
    local slot = weight and weight.slot
    local metadata = slot and not settings.ignored[slot] and slot:metadata()
    for _, axis in ipairs(metadata and metadata.mesh == settings.mesh and settings.axes or {}) do
      if weight and state.styled_axes[axis] and metadata.placements[axis] ~= REPLICATE then
        errors.raise(OP, "%q is %s on this axis already; fully_shard needs an axis of its own",
          name == "" and weight.name or name .. "." .. weight.name, tostring(metadata.placements[axis]))
      end
    end
  end)
end

-- A parameter stays as it is on an axis that cuts it already, as that of experts does.
---@param settings dtlua.parallel.Settings
local function new_sharding(settings, placements)
  local sharding = {
    mesh = settings.mesh, axes = {}, mask = 0, asked = settings.axes, dtype = settings.dtype,
    code = settings.code, reduce_code = settings.reduce_code, stays = settings.stays,
  }
  for _, axis in ipairs(settings.axes) do
    if placements[axis] == REPLICATE then sharding.axes[axis], sharding.mask = true, sharding.mask + 2 ^ (axis - 1) end
  end
  return sharding
end

local function share_an_axis(first, second)
  for _, axis in ipairs(first) do
    for _, other in ipairs(second) do
      if axis == other then return true end
    end
  end
  return false
end

-- Lists the parameters that no earlier call has sharded, with their placements now.
local function plan_parameters(module, settings)
  local changes = {}
  for _, entry in ipairs(fields.parameters(OP, module)) do
    local slot, name = TiedReplica.or_slot(entry.slot, settings.mesh, fields.state(OP, module)), entry.names[1]
    if not settings.ignored[entry.slot] then
      local placements = axes.placements(OP, name, slot, settings.mesh)
      if not slot.sharding then
        table.insert(changes, {field_slot = entry.slot, slot = slot, placements = placements})
      elseif not share_an_axis(slot.sharding.asked, settings.axes) then
        errors.raise(OP, "%q is fully sharded on another axis already; to shard over both, give one call "
          .. "{axis = {first, second}}, or to leave it so, list it in ignored_params", name)
      end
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

local function owns_parameters(state, ignored)
  for _, field in ipairs(state.fields) do
    if field.kind == "parameter" and not ignored[field.slot] then return true end
  end
  return false
end

-- The modules above see the calls of all blocks, so they know which one to prefetch. A module that is given to a parent
-- is a block after all, and no whole model.
local function tell_parent(state, parent)
  local members = state.sharded.members
  state.sharded.members = nil
  if members then units.assign(state, members) end
  if parent.adopted then return end
  running.track(parent)
  parent.adopted = tell_parent
  for grandparent in unordered(parent.parents or {}) do
    tell_parent(parent, grandparent)
  end
end

---@param settings dtlua.parallel.Settings
local function add_hooks(module, settings)
  fields.walk(OP, module, function(name, _, state)
    if state.releases or #state.fields == 0 then return end
    state.compute_dtype, state.adopted = settings.dtype, tell_parent
    calls.track(state)
    running.gather_during(state)
    if settings.casts_inputs and (name == "" or owns_parameters(state, settings.ignored)) then
      cast_inputs(state, settings.dtype)
    end
  end)
end

---@class dtlua.parallel.FullyShardOptions
---@field axis integer|string|(integer|string)[]|nil one or several; needed if the mesh has several
---@field compute_dtype dt.Dtype? in which parameters are gathered
---@field reduce_dtype dt.Dtype? in which gradients are sent; by default float32, or the parameter's if that is wider
---@field cast_forward_inputs boolean? whether float inputs are cast to `compute_dtype`; true by default
---@field reshard_after_forward boolean? false keeps the parameters gathered until backward has used them
---@field ignored_params dt.Tensor[]? parameters to leave as they are

---Shards the parameters of a module over axes of a mesh. Each block gathers its own while the one before it runs, and
---frees them after. Changes the module in place, and returns it.
---@param module dtlua.nn.Module
---@param mesh any the default mesh if nil
---@param opts dtlua.parallel.FullyShardOptions?
---@return dtlua.nn.Module
function fully_shard.apply(module, mesh, opts)
  local state = fields.state(OP, module)
  mesh = meshes.resolve(OP, mesh)
  local settings, members = options.read(mesh, opts), {}
  local changes = plan_parameters(module, settings)
  check_no_style(module, settings)
  activations.replicate_plain_inputs(state, mesh)
  add_hooks(module, settings)
  for _, change in ipairs(changes) do
    local slot = change.slot
    slot.sharding, slot.reader = new_sharding(settings, change.placements), running.read
    if change.field_slot.stands_for then slot.sharding.dtype, slot.sharding.code = nil, 0 end
    members[change.field_slot] = slot
  end
  if state.sharded then
    units.assign(state, members)
    for parent in unordered(state.parents or {}) do
      tell_parent(state, parent)
    end
    state.sharded.members = state.sharded.members or not state.parents and members or nil
  end
  for _, change in ipairs(changes) do
    deferred.distribute(change.slot, mesh, fully_shard.place(change.slot, change.placements))
  end
  fields.replicate_plain(OP, module, mesh)
  state.mesh = mesh
  return module
end

return fully_shard
