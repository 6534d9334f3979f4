-- The draws that are built on the random factories.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local named = require "dtlua.ops.named"
local target = require "dtlua.tensor.target"
local flat = require("dtlua.ops").flat

---@class dt.SamplingOps
local ops = {}

local OPTIONS = target.options_with("generator")

---The numbers from 0 to count - 1 in a random order, which does not depend on the layout.
---@param count integer
---@param options? dt.FactoryOptions
---@return dt.Tensor
function ops.randperm(count, options)
  options = checks.options("randperm", options, OPTIONS)
  if checks.integer("randperm", "the count", count) < 0 then
    errors.raise("randperm", "the count cannot be negative, but is %d", count)
  end
  local result = factories.arange(0, count, {
    dtype = options.dtype, device = options.device, mesh = options.mesh, placements = options.placements,
  })
  local beside = {dtype = "int64", mesh = result.mesh, device = result.device, generator = options.generator}
  local digits = ({bfloat16 = 8, float16 = 11, float32 = 24})[result.dtype]
  if digits and count - 1 > 2 ^ digits then errors.raise("randperm", "%d does not fit %s", count - 1, result.dtype) end
  result:copy_(factories.randint(0, 2 ^ 53, {count}, beside):argsort())
  return options.requires_grad and result:requires_grad_() or result
end

---Fills x with 1 with probability p (default 0.5), and else with 0.
---@param x dt.Tensor
---@param ... dt.Operand|{generator?: dt.Generator} p, and the options
---@return dt.Tensor x
function ops.bernoulli_(x, ...)
  local given = named("bernoulli_", {"p", "generator"}, ...)
  local drawn = flat.bernoulli("bernoulli_", false, x, given.p or 0.5, given.generator)
  return x:copy_(drawn)
end

local function detached(value, what)
  return handles.is_tensor(value) and value:detach() or checks.typed("normal", what, value, "number")
end

---Normal draws, through which no gradient passes. With a tensor for the mean or the deviation, they have the shape to
---which those broadcast. With two numbers, give a shape.
---@param mean dt.Operand
---@param std? dt.Operand default 1
---@param shape? integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
---@overload fun(mean: dt.Operand, std?: dt.Operand, options?: dt.FactoryOptions): dt.Tensor
function ops.normal(mean, std, shape, options)
  if type(std) == "table" then std, shape = nil, std end
  mean, std = detached(mean, "the mean"), detached(std or 1, "the deviation")
  if type(std) == "number" and not (std >= 0 and std < math.huge) then
    errors.raise("normal", "the deviation must be finite, and 0 or more, not %g", std)
  end
  if type(mean) == "number" and type(std) == "number" then
    local draws = factories.randn(shape --[[@as integer[] ]], options)
    draws:detach():mul_(std):add_(mean)
    return draws
  end
  checks.no_more("normal", options)
  if type(std) ~= "number" then std = flat.require("normal", false, std, std:ge(0), std, "deviation") end
  return factories.randn_like(mean + std, shape) * std + mean
end

return composite(ops)
