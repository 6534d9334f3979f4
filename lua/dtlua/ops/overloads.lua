-- The ops that take more kinds of arguments than their row does. Most choose among rows, so that the usual call pays
-- nothing for the others.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local is_tensor = require("dtlua.base.handles").is_tensor
local table_ops = require "dtlua.ops"
local target = require "dtlua.tensor.target"

local flat = table_ops.flat
local functions = table_ops.functions --[[@as any]] -- the annotations of these ops are the ones below

---@class dt.OverloadedOps
local ops = {}

local ALPHA, ROUNDING_MODE = { "alpha" }, { "rounding_mode" }
local DIVISIONS = { trunc = "trunc_divide", floor = "floor_divide" }

local function sum(op, in_place, row, scaled_row, x, y, options)
  local alpha = options ~= nil and checks.options(op, options, ALPHA).alpha
  if alpha then return flat[scaled_row](op, in_place, x, y, alpha) end
  return flat[row](op, in_place, x, y)
end

local function divide(op, in_place, x, y, options)
  local mode = options ~= nil and checks.options(op, options, ROUNDING_MODE).rounding_mode
  if not mode then return flat.div(op, in_place, x, y) end
  if not DIVISIONS[mode] then
    errors.raise(op, 'rounding_mode must be "trunc" or "floor", not %s', checks.describe(mode))
  end
  return flat[DIVISIONS[mode]](op, in_place, x, y)
end

local function extreme(op, of_pairs, x, dim, options)
  if not is_tensor(dim) then return functions[op](x, dim, options) end
  checks.no_more(op, options)
  return flat[of_pairs](op, false, x, dim)
end

---The sum, as `x + y`. Like all element-wise ops, it broadcasts and promotes as in PyTorch.
---@param x dt.Operand
---@param y dt.Operand
---@param options? {alpha?: dt.Operand} `alpha` multiplies y
---@return dt.Tensor
function ops.add(x, y, options)
  return sum("add", false, "add", "add_scaled", x, y, options)
end

---@param x dt.Tensor
---@param y dt.Operand
---@param options? {alpha?: dt.Operand}
---@return dt.Tensor
function ops.add_(x, y, options)
  return sum("add_", true, "add", "add_scaled", x, y, options)
end

---The difference, as `x - y`.
---@param x dt.Operand
---@param y dt.Operand
---@param options? {alpha?: dt.Operand} `alpha` multiplies y
---@return dt.Tensor
function ops.sub(x, y, options)
  return sum("sub", false, "sub", "sub_scaled", x, y, options)
end

---@param x dt.Tensor
---@param y dt.Operand
---@param options? {alpha?: dt.Operand}
---@return dt.Tensor
function ops.sub_(x, y, options)
  return sum("sub_", true, "sub", "sub_scaled", x, y, options)
end

---The quotient, as `x / y`. Integers give a float, unless it is rounded towards 0 ("trunc") or down ("floor").
---@param x dt.Operand
---@param y dt.Operand
---@param options? {rounding_mode?: "trunc"|"floor"}
---@return dt.Tensor
function ops.div(x, y, options)
  return divide("div", false, x, y, options)
end

---@param x dt.Tensor
---@param y dt.Operand
---@param options? {rounding_mode?: "trunc"|"floor"}
---@return dt.Tensor
function ops.div_(x, y, options)
  return divide("div_", true, x, y, options)
end

---The largest values, without their indices. NaN wins. With a tensor in place of the dim, it is `maximum`.
---@param x dt.Tensor
---@param dim? integer|integer[]|dt.Tensor one, a list, or by default all
---@param options? {keepdim?: boolean}
---@return dt.Tensor
function ops.max(x, dim, options)
  return extreme("max", "maximum", x, dim, options)
end

---The smallest values, without their indices. NaN wins. With a tensor in place of the dim, it is `minimum`.
---@param x dt.Tensor
---@param dim? integer|integer[]|dt.Tensor one, a list, or by default all
---@param options? {keepdim?: boolean}
---@return dt.Tensor
function ops.min(x, dim, options)
  return extreme("min", "minimum", x, dim, options)
end

local function lengths(value, like)
  if type(value) ~= "table" or not is_tensor(like) then return value end
  return errors.as_op("ctc_loss", factories.tensor, value, target.beside(like, "int64"))
end

---The connectionist temporal classification loss: -log of the probability of all the alignments that spell each
---target. The mean first divides each loss by its target's length. An input length past the time gives NaN.
---@param log_probabilities dt.Tensor [time, batch, classes], from `log_softmax`
---@param targets dt.Tensor [batch, labels] with any padding, or all the labels in a row
---@param input_lengths dt.Tensor|integer[]
---@param target_lengths dt.Tensor|integer[]
---@param options? dt.ops.CtcLossOptions
---@return dt.Tensor
function ops.ctc_loss(log_probabilities, targets, input_lengths, target_lengths, options)
  return functions.ctc_loss(log_probabilities, targets, lengths(input_lengths, targets),
    lengths(target_lengths, targets), options)
end

return ops
