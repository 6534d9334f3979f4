-- dt.nn.quantize: replacing the weights of Linear, Embedding and MoE layers by codes and scales.
--
-- A layer stays the same module, with its hooks and its other parameters. A weight gives way to codes and scales,
-- whose first dims are the weight's own, with its rows and columns counted in 32s.

local MoE = require "dtlua.nn.moe"
local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local conform = require "dtlua.nn.conform"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local layers = require "dtlua.nn.layers"
local placements = require "dtlua.layout.placements"

local is_a = fields.is_a
local OP = "quantize"

local quantize = {}

---The rows of a tile, and the columns of a block.
quantize.SIDE = 32
local SIDE = quantize.SIDE

quantize.FORMATS = {"int8", "int4"}

---The classes whose `forward` is known to work from codes and scales.
---@type table<dtlua.nn.Module, boolean>
quantize.CLASSES = {[layers.Linear] = true, [layers.Embedding] = true, [MoE] = true}

---The names of the fields for a weight's codes and scales: "codes" for "weight", but "up_codes" for "up".
---@param name string
---@return string codes
---@return string scales
function quantize.field_names(name)
  local prefix = name == "weight" and "" or name .. "_"
  return prefix .. "codes", prefix .. "scales"
end

---The options of a factory for float weights of `ndim` dims, whose pieces match those of their codes or scales.
---@param packed {mesh: dt.Mesh?, placements: dt.Placement[]?, device: string}
---@param ndim integer
---@return dt.FactoryOptions
function quantize.float_layout(packed, ndim)
  if not packed.mesh then return {device = packed.device} end
  local list = {}
  for axis, cut in ipairs(packed.placements) do
    local dim, cuts = cut.dim or ndim, cut.sizes and {sizes = cut.sizes} or {block = SIDE * (cut.block or 1)}
    list[axis] = dim < ndim - 2 and cut or dim < ndim and placements.cut(dim, cut.split_factor, cuts) or dt.Replicate()
  end
  return {mesh = packed.mesh, placements = list}
end

-- The slot for result `index` of dt.quantize. The float weight is made only when it is, and in its layout.
local function defer(weight, format, index, block_shape, dtype)
  local shape = {unpack(weight.recipe.shape)}
  local ndim = #shape
  shape[ndim - 1], shape[ndim] = math.ceil(shape[ndim - 1] / SIDE), shape[ndim] / SIDE
  for d, size in ipairs(block_shape) do
    shape[ndim + d] = size
  end
  local slot = Slot.deferred(shape, dtype, weight.recipe.device)
  slot:require_grad(false)
  slot:compute_with(function(recipe)
    local results = {dt.quantize(weight:make_in(quantize.float_layout(recipe, ndim)), format)}
    return conform.to_layout(results[index], recipe)
  end)
  return slot
end

local function pack(weight, format)
  local metadata = weight:metadata()
  local codes, scales
  if weight.recipe and not metadata.mesh then
    codes = defer(weight, format, 1, {format == "int4" and 4 or 8, SIDE, 4}, format == "int4" and "uint8" or "int8")
    scales = defer(weight, format, 2, {SIDE}, "float16")
  else
    codes, scales = dt.quantize(weight:get(), format)
    codes, scales = Slot.holding(codes), Slot.holding(scales)
  end
  codes.is_parameter, scales.is_parameter = true, true
  scales.stands_for = {shape = metadata.shape, dtype = metadata.dtype}
  return codes, scales
end

local EXPERT_MATRICES = {gate = true, up = true, down = true}

-- Whether a field is a weight that its layer could use as codes and scales.
local function can_quantize(state, field)
  local metadata = field.slot:metadata()
  local shape = metadata.shape
  if not Slot.is_trainable(metadata.dtype) then
    return false
  elseif is_a(state, MoE) then
    return EXPERT_MATRICES[field.name] and shape[2] % SIDE == 0 and shape[3] % SIDE == 0
  end
  return field.name == "weight" and (is_a(state, layers.Linear) or is_a(state, layers.Embedding))
    and shape[2] % SIDE == 0
end

-- The weights of a tree, each with the layers that share it and the format that they ask for.
local function list_weights(root, choose)
  local weights, by_slot = {}, {}
  fields.check_tree(OP, root)
  fields.walk(OP, root, function(name, module, state)
    for _, field in ipairs(state.fields) do
      if field.slot then
        local weight = by_slot[field.slot] or {slot = field.slot, name = name}
        if not by_slot[field.slot] then weights[#weights + 1], by_slot[field.slot] = weight, weight end
        local format = can_quantize(state, field) and choose(name, module, state)
        weight[#weight + 1] = {state = state, name = field.name}
        weight.format = weight.format ~= "int8" and format or weight.format
        weight.is_refused = weight.is_refused or format == false
      end
    end
  end)
  return weights
end

---Quantizes the layers for which `choose` gives a format. For a tied weight, false counts before int8, that before
---int4, and nil last.
---@param root dtlua.nn.Module
---@param choose fun(name: string, layer: dtlua.nn.Module, state: dtlua.nn.State): string|false|nil
---@return integer count of the weights that it quantized
function quantize.layers(root, choose)
  local chosen = {}
  for _, weight in ipairs(list_weights(root, choose)) do
    if weight.format and not weight.is_refused then
      if weight.slot.sharding or weight.slot.replicas then
        errors.raise(OP, "%q is fully sharded or in several stages; quantize a module before laying it out",
          weight.name)
      end
      chosen[#chosen + 1] = weight
    end
  end
  for _, weight in ipairs(chosen) do
    local rows, codes, scales = weight.slot:metadata().shape[1], pack(weight.slot, weight.format)
    for _, use in ipairs(weight) do
      local state, codes_name, scales_name = use.state, quantize.field_names(use.name)
      state.module[use.name], state.quantized, state.packed = nil, {rows = rows}, state.packed or {}
      state.packed[use.name] = true
      fields.register(state, codes_name, "parameter", codes)
      fields.register(state, scales_name, "parameter", scales)
    end
    weight.slot = nil
  end
  return #chosen
end

---Stores the weights of a module's Linear and MoE layers in 8 or 4 bits, and freezes them. A layer stays in floats if
---a width of its inputs is not a multiple of 32, and it is an error if all do. Changes the module in place, and returns
---it.
---@param module dtlua.nn.Module
---@param format "int8"|"int4"
---@param opts? {filter?: fun(name: string, layer: dtlua.nn.Module): any} `filter` chooses among all Linear,
---Embedding and MoE layers, subclasses too; by default the plain Linear and MoE ones, except for routers and adapters
---@return dtlua.nn.Module
function quantize.module(module, format, opts, ...)
  checks.no_more(OP, ...)
  checks.choice(OP, "the format", format, quantize.FORMATS)
  local filter, is_inner = checks.options(OP, opts, {"filter"}).filter, {}
  if filter ~= nil then checks.callable(OP .. ": filter", filter) end
  fields.walk(OP, module, function(_, layer, state)
    if is_a(state, MoE) then is_inner[layer.router] = true end
    for _, adapter in ipairs(is_a(state, layers.Linear) and layer:children() or {}) do
      is_inner[adapter] = true
    end
  end)
  local count = quantize.layers(module, function(name, layer, state)
    if filter then return filter(name, layer) and format or false end
    if is_inner[layer] or not quantize.CLASSES[state.class] then return false end
    return state.class ~= layers.Embedding and format or nil -- an embedding follows a head that is tied to it
  end)
  if count == 0 then
    errors.raise(OP, "found nothing to quantize; it takes %s whose weights are still floats, with an input width that "
      .. "is a multiple of %d", filter and "the layers that the filter chooses" or "Linear and MoE layers", SIDE)
  end
  return module
end

return quantize
