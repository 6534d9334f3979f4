-- Running sums and sorting.

local checks = require "dtlua.base.checks"
local call = require "dtlua.ops.call"

---@class dt.OrderOps
local ops = {}

local SORT_OPTIONS, TOPK_OPTIONS = { "descending" }, { "largest" }

---The running sums along a dim.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.cumsum(x, dim)
  return call.run("cumsum", call.along("cumsum", dim), 1, x)
end

local function dim_and_options(dim, options)
  if options == nil and type(dim) == "table" then
    return -1, dim
  end
  return dim == nil and -1 or dim, options
end

-- The row gives the indices.
local function with_values(op, attributes, x, dim)
  local indices = call.run(op, attributes, 1, x)
  return call.run("gather", call.along(op, dim), 2, x, indices), indices
end

---Sorts along a dim. NaN counts as the largest, and equal elements keep their order.
---@param x dt.Tensor
---@param dim? integer default -1
---@param options? {descending?: boolean}
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.sort(x, dim, options)
  dim, options = dim_and_options(dim, options)
  local descending = checks.options("sort", options, SORT_OPTIONS).descending
  local attributes = call.along("sort", dim)
  attributes.flag = checks.typed("sort", "descending", descending, "boolean", false)
  return with_values("sort", attributes, x, dim)
end

---The k largest or smallest elements, in order. NaN counts as the largest, and ties go to the lowest index.
---@param x dt.Tensor
---@param k integer
---@param dim? integer default -1
---@param options? {largest?: boolean}
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.topk(x, k, dim, options)
  dim, options = dim_and_options(dim, options)
  local largest = checks.options("topk", options, TOPK_OPTIONS).largest
  local attributes = call.along("topk", dim)
  attributes.count, attributes.ints[1] = 2, checks.integer("topk", "k", k)
  attributes.flag = checks.typed("topk", "largest", largest, "boolean", true)
  return with_values("topk", attributes, x, dim)
end

return ops
