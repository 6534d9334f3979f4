-- dt.nn: modules, the standard layers and their parameters.

local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.checks"
local containers = require "dtlua.nn.containers"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.errors"
local fields = require "dtlua.nn.fields"
local layers = require "dtlua.nn.layers"

local nn = {
  Module = require "dtlua.nn.module",
  ModuleList = containers.ModuleList,
  Sequential = containers.Sequential,
  Linear = layers.Linear,
  Embedding = layers.Embedding,
  LayerNorm = layers.LayerNorm,
  RMSNorm = layers.RMSNorm,
  Dropout = layers.Dropout,
  ReLU = layers.ReLU,
  GELU = layers.GELU,
  deferred = deferred.run,
}

---Marks a tensor so that assigning it to a module's field makes it a parameter, and returns it.
---@generic Tensor
---@param tensor Tensor
---@return Tensor
function nn.Parameter(tensor)
  if not (dt.is_tensor(tensor) or Slot.of(tensor)) then
    errors.raise("Parameter", "needs a tensor, got %s", checks.describe(tensor))
  end
  fields.mark_parameter(tensor)
  return tensor
end

return nn
