-- Reductions, defined from the op table.

local checks = require "dtlua.checks"
local call = require "dtlua.ops.call"

---Over one dim, a list of dims, or all of them.
---@alias dt.Reduction fun(x: dt.Tensor, dims?: integer|integer[], options?: {keepdim?: boolean}): dt.Tensor

---@type table<string, dt.Reduction>
local ops = {}

local OPTIONS = { "keepdim" }

for _, row in ipairs(require "dtlua.op_table") do
  local op = row.name
  if row.family == "reduction" and not row.internal then
    ops[op] = function(x, dims, options, extra)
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
      attributes.flag = checks.typed(op, "keepdim", checks.options(op, options, OPTIONS).keepdim, "boolean", false)
      return call.run(op, attributes, 1, x)
    end
  end
end

return ops
