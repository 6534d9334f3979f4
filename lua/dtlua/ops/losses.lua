-- Losses. A reduced loss is replicated, so one rank alone may read it.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local call = require "dtlua.ops.call"
local C = require("dtlua.base.native").C

---@alias dt.LossReduction "mean"|"sum"|"none"

---@class dt.ClassLossOptions
---@field weight? dt.Tensor one per class; the mean divides by the sum of the ids' weights
---@field ignore_index? integer an id that has no loss and does not count in the mean; default -100
---@field reduction? dt.LossReduction

---@class dt.LossOps
local ops = {}

local REDUCTIONS = { mean = C.DT_LOSS_MEAN, sum = C.DT_LOSS_SUM, none = C.DT_LOSS_NONE }
local CLASS_OPTIONS, MSE_OPTIONS = { "weight", "ignore_index", "reduction" }, { "reduction" }

local function reducing(op, name)
  local attributes = call.attributes()
  attributes.flag = REDUCTIONS[name == nil and "mean" or name]
    or errors.raise(op, 'reduction must be "mean", "sum" or "none", not %s', checks.describe(name))
  return attributes
end

local function class_loss(op, scores, ids, options)
  options = checks.options(op, options, CLASS_OPTIONS)
  local attributes = reducing(op, options.reduction)
  attributes.position = checks.integer(op, "ignore_index", options.ignore_index or -100)
  return call.run(op, attributes, options.weight and 3 or 2, scores, ids, options.weight)
end

----log_softmax(logits) at each id. Classes are the last dim, which may be sharded. A reduced loss is replicated.
---@param logits dt.Tensor [..., classes]
---@param ids dt.Tensor [...]
---@param options? dt.ClassLossOptions
---@return dt.Tensor
function ops.cross_entropy(logits, ids, options)
  return class_loss("cross_entropy", logits, ids, options)
end

----log_probabilities at each id. Classes are the last dim. A reduced loss is replicated.
---@param log_probabilities dt.Tensor [..., classes]
---@param ids dt.Tensor [...]
---@param options? dt.ClassLossOptions
---@return dt.Tensor
function ops.nll_loss(log_probabilities, ids, options)
  return class_loss("nll_loss", log_probabilities, ids, options)
end

---The squared differences. One operand may broadcast to the other's shape.
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? {reduction?: dt.LossReduction}
---@return dt.Tensor
function ops.mse_loss(a, b, options)
  return call.run("mse_loss", reducing("mse_loss", checks.options("mse_loss", options, MSE_OPTIONS).reduction), 2, a, b)
end

return ops
