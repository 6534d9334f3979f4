-- The lookups that take or give lists of tensors.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local named = require "dtlua.ops.named"
local table_ops = require "dtlua.ops"
local target = require "dtlua.tensor.target"

local flat = table_ops.flat

---@class dt.LookupOps
local ops = {}

local function columns(matrix)
  local list = {}
  for d = 1, matrix:size(1) do list[d] = matrix:select(1, d - 1) end
  return list
end

---The indices of the elements that are not 0, as [count, ndim] in row-major order. With `as_tuple` they are a list
---with a vector for each dim, which can index x.
---@param x dt.Tensor
---@param options? {as_tuple?: boolean}
---@return any
function ops.nonzero(x, options)
  handles.info("nonzero", x)
  local as_tuple = checks.options("nonzero", options, {"as_tuple"}).as_tuple
  if not checks.typed("nonzero", "as_tuple", as_tuple, "boolean", false) then return x:argwhere() end
  return columns((x.ndim == 0 and x:flatten() or x):argwhere())
end

---For row-major indices into a shape, a list with the indices along each of its dims.
---@param ids dt.Tensor
---@param shape integer[]|integer
---@return dt.Tensor[]
function ops.unravel_index(ids, shape)
  shape = type(shape) == "number" and {shape} or shape
  local list, count = {}, 1
  for d = 1, checks.list("unravel_index", "the shape", shape) do
    if checks.integer("unravel_index", "a size", shape[d]) < 0 then
      errors.raise("unravel_index", "a size cannot be negative, but one is %d", shape[d])
    end
    count = count * shape[d]
  end
  ids = flat.wrap_ids("unravel_index", false, ids, count)
  for d = #shape, 1, -1 do
    list[d], ids = ids % math.max(shape[d], 1), ids:floor_divide(math.max(shape[d], 1))
  end
  return list
end

---The first `size` rows of `nonzero`, filled up with rows of `fill_value` (default -1). It can be captured.
---@param x dt.Tensor
---@param options {size: integer, fill_value?: integer}
---@return dt.Tensor
function ops.nonzero_static(x, options)
  local op = "nonzero_static"
  handles.info(op, x)
  options = checks.options(op, options, {"size", "fill_value"})
  local size = checks.integer(op, "size", options.size)
  local fill = checks.integer(op, "fill_value", options.fill_value or -1)
  if size < 0 then errors.raise(op, "size cannot be negative, but is %d", size) end
  if x.ndim == 0 or x:numel() == 0 then
    return factories.full({size, x.ndim}, fill, target.beside(x, "int64"))
  end
  local wanted = factories.arange(0, size, target.beside(x, "int64"))
  local places = flat.count_below(op, false, x:ne(0):flatten():cumsum(0), wanted, true):unsqueeze(1)
  local rows = table_ops.functions.cat(ops.unravel_index(places:minimum(x:numel() - 1), x.shape), 1)
  return rows:masked_fill(places:eq(x:numel()), fill)
end

local function put_at(x, ids, values, ...)
  local accumulate, key = named("index_put", {"accumulate"}, ...).accumulate, {}
  for i = 1, checks.list("index_put", "the ids", ids) do
    if ids[i] ~= false then handles.info("index_put", ids[i]) end
    key[i] = ids[i] or {}
  end
  accumulate = checks.typed("index_put", "accumulate", accumulate, "boolean", false)
  require("dtlua.ops.advanced_indexing").assignment(x, key, values, accumulate)
  return x
end

---Does `x[ids] = values`, or with `accumulate` adds the values there, as often as an id is repeated.
---@param x dt.Tensor
---@param ids (dt.Tensor|false)[] ids or a mask for each of the first dims; false takes a whole dim
---@param values dt.Operand
---@param ... boolean|{accumulate?: boolean}
---@return dt.Tensor x
function ops.index_put_(x, ids, values, ...)
  handles.info("index_put_", x)
  return put_at(x, ids, values, ...)
end

---What `index_put_` makes of a copy of x.
---@param x dt.Tensor
---@param ids (dt.Tensor|false)[]
---@param values dt.Operand
---@param ... boolean|{accumulate?: boolean}
---@return dt.Tensor
function ops.index_put(x, ids, values, ...)
  handles.info("index_put", x)
  return put_at(x:clone(), ids, values, ...)
end

composite(ops)

-- ---- Rows with one more form. They are on hot paths, so they have no scope ----

local where, nonzero = table_ops.functions.where, ops.nonzero
local index_copy, index_copy_ = table_ops.functions.index_copy, table_ops.functions.index_copy_

---Takes a where the condition holds, and b elsewhere. With the condition alone it is `nonzero{as_tuple = true}`.
---@param condition dt.Operand
---@param a? dt.Operand
---@param b? dt.Operand
---@param ... nil
---@return any
function ops.where(condition, a, b, ...)
  if type(a) == "nil" and type(b) == "nil" then
    return (errors.as_op("where", nonzero, condition, {as_tuple = true}))
  end
  if select("#", ...) > 0 then checks.no_more("where", ...) end
  return (where(condition, a --[[@as dt.Operand]], b --[[@as dt.Operand]]))
end

-- The row needs the dim, which a 0-d tensor lacks.
local function has_scalar(x, source)
  return handles.is_tensor(x) and handles.is_tensor(source) and x.ndim <= 1 and x.ndim * source.ndim == 0
end

local function copy_scalar(x, dim, ids, source, in_place)
  local copy = index_copy(x:flatten(), dim, ids, source.ndim == 0 and source:flatten() or source):reshape(x.shape)
  return in_place and x:copy_(copy) or copy
end

---A copy of x in which slice ids[i] of a dim is slice i of the source. If ids repeat, the last wins.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Operand 1-D, or one id as a number or 0-d
---@param source dt.Tensor x's shape, with a slice for each id
---@return dt.Tensor
function ops.index_copy(x, dim, ids, source)
  if not has_scalar(x, source) then return (index_copy(x, dim, ids, source)) end
  return (errors.as_op("index_copy", handles.scope, copy_scalar, x, dim, ids, source, false))
end

---`index_copy` in place. It touches only the slices that it writes, as a KV cache needs.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Operand
---@param source dt.Tensor
---@return dt.Tensor x
function ops.index_copy_(x, dim, ids, source)
  if not has_scalar(x, source) then return (index_copy_(x, dim, ids, source)) end
  return (errors.as_op("index_copy_", handles.scope, copy_scalar, x, dim, ids, source, true))
end

return ops
