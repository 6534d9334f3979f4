-- Reductions, defined from the op table.

local checks = require "dtlua.checks"
local call = require "dtlua.ops.call"

---@class dt.ReductionOptions
---@field keepdim? boolean
---@field correction? number of var and std, which divide by the count less this; default 1
---@field p? number of norm: positive, 0 or infinite; default 2

---Over one dim, a list of dims, or all of them.
---@alias dt.Reduction fun(x: dt.Tensor, dims?: integer|integer[], options?: dt.ReductionOptions): dt.Tensor

---@type table<string, dt.Reduction>
local ops = {}

-- The number that a row takes as an option.
local CORRECTION = { name = "correction", default = 1 }
local PARAMETERS = { var = CORRECTION, std = CORRECTION, norm = { name = "p", default = 2 } }

local function define(op)
  local parameter = PARAMETERS[op]
  local allowed = parameter and { "keepdim", parameter.name } or { "keepdim" }
  return function(x, dims, options, extra)
    checks.no_more(op, extra)
    if options == nil and type(dims) == "table" and dims[1] == nil then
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

for _, row in ipairs(require "dtlua.op_table") do
  if row.family == "reduction" and not row.internal then
    ops[row.name] = define(row.name)
  end
end

return ops
