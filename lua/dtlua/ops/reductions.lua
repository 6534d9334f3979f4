-- Reductions, defined from the op table.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local call = require "dtlua.ops.call"

---@class dt.ReductionOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number of var and std, which divide by the count less this; default 1
---@field p? number of norm: positive, 0 or infinite; default 2

---Over one dim, a list of dims, or all of them.
---@alias dt.Reduction fun(x: dt.Tensor, dims?: integer|integer[], options?: dt.ReductionOptions): dt.Tensor

---@class dt.ReductionOps
---@field sum dt.Reduction The sum. Over a sharded dim it does not communicate, and gives a Partial.
---@field mean dt.Reduction The mean. Over a sharded dim it does not communicate, and gives a Partial.
---@field prod dt.Reduction The product of the elements.
---@field max dt.Reduction The largest values, without their indices. NaN wins.
---@field min dt.Reduction The smallest values, without their indices. NaN wins.
---@field argmax dt.Reduction The index of the largest element, from 0. Ties go to the lowest.
---@field argmin dt.Reduction The index of the smallest element, from 0. Ties go to the lowest.
---@field any dt.Reduction Whether any element is true or not 0, as bool.
---@field all dt.Reduction Whether every element is true or not 0, as bool.
---@field var dt.Reduction The variance.
---@field std dt.Reduction The standard deviation.
---@field logsumexp dt.Reduction log(sum(exp(x))), without overflow.
---@field norm dt.Reduction The p-norm. `x:norm(1)` is the 2-norm along dim 1, and `x:norm{p = 1}` the 1-norm.
local ops = {}

-- The number that a row takes as an option.
local CORRECTION = { name = "correction", default = 1 }
local PARAMETERS = { var = CORRECTION, std = CORRECTION, norm = { name = "p", default = 2 } }

local function define(op)
  local parameter = PARAMETERS[op]
  local allowed = parameter and { "keepdim", parameter.name } or { "keepdim" }
  return function(x, dims, options)
    if options == nil and type(dims) == "table" and dims[1] == nil then
      if rawget(dims, "dim") then
        errors.raise(op, "the dim is an argument, not an option: write x:%s(dim)", op)
      end
      dims, options = nil, dims
    end
    local attributes = call.attributes()
    if type(dims) == "table" then
      attributes.count = checks.integers(op, "the list of dims", dims, attributes.ints)
    elseif dims ~= nil then
      attributes.count, attributes.ints[0] = 1, checks.integer(op, "the dim", dims)
    end
    options = checks.options(op, options, allowed)
    attributes.flag = checks.typed(op, "keepdim", options.keepdim, "boolean", false)
    if parameter then
      attributes.real = checks.typed(op, parameter.name, options[parameter.name], "number", parameter.default)
    end
    return call.run(op, attributes, 1, x)
  end
end

for _, row in ipairs(require "dtlua.ops.table") do
  if row.family == "reduction" and not row.internal then
    ops[row.name] = define(row.name)
  end
end

return ops
