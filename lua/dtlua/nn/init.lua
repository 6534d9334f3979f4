-- dt.nn: modules, the standard layers and their parameters.

local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local containers = require "dtlua.nn.containers"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local layers = require "dtlua.nn.layers"
local quantize = require "dtlua.nn.quantize"
local unordered = require "dtlua.base.unordered"

local nn = {
  Module = require "dtlua.nn.module",
  MoE = require "dtlua.nn.moe",
  MultiheadAttention = require "dtlua.nn.attention",
  ModuleList = containers.ModuleList,
  Sequential = containers.Sequential,
  Linear = layers.Linear,
  Embedding = layers.Embedding,
  LayerNorm = layers.LayerNorm,
  RMSNorm = layers.RMSNorm,
  Dropout = layers.Dropout,
  ReLU = layers.ReLU,
  GELU = layers.GELU,
  PReLU = layers.PReLU,
  deferred = deferred.run,
  quantize = quantize.module,
}

for _, family in ipairs {
  require "dtlua.nn.convolutions", require "dtlua.nn.images", require "dtlua.nn.norms", require "dtlua.nn.op_layers",
} do
  for name, class in unordered(family) do
    nn[name] = class
  end
end

---Marks a tensor so that assigning it to a module's field makes it a parameter, and returns it. The result of
---an op is detached first.
---@param tensor dt.Tensor
---@param opts {requires_grad: boolean?}? by default a float requires grad, unless it is a frozen parameter
---@return dt.Tensor
function nn.Parameter(tensor, opts)
  local slot = Slot.of(tensor)
  if not (dt.is_tensor(tensor) or slot) then
    errors.raise("Parameter", "needs a tensor, got %s", checks.describe(tensor))
  end
  local frozen = slot and slot.is_parameter and not tensor.requires_grad
  local wanted = checks.typed("Parameter", "requires_grad",
    checks.options("Parameter", opts, {"requires_grad"}).requires_grad, "boolean",
    Slot.is_trainable(tensor.dtype) and not frozen)
  tensor = (tensor.is_leaf and tensor or tensor:detach()):requires_grad_(wanted)
  fields.mark_parameter(tensor)
  return tensor
end

return nn
