-- The shape family. All but cat, stack, tril, triu and clone give views.

local arguments = require "dtlua.base.arguments"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local call = require "dtlua.ops.call"
local unrolled = require "dtlua.base.unrolled"
local C = require("dtlua.base.native").C

---@class dt.ShapeOps
---@field reshape fun(x: dt.Tensor, shape: integer[]): dt.Tensor A view with another shape. One size may be -1.
---@field expand fun(x: dt.Tensor, shape: integer[]): dt.Tensor A view that repeats dims of size 1. -1 keeps a size.
---@field permute fun(x: dt.Tensor, dims: integer[]): dt.Tensor A view with the dims in this order.
---@field cat fun(list: dt.Tensor[], dim?: integer): dt.Tensor Joins tensors along a dim, by default 0.
---@field stack fun(list: dt.Tensor[], dim?: integer): dt.Tensor Joins tensors along a new dim, by default 0.
local ops = {}

local END = 2 ^ 53 -- of any dim

local function with_integers(op, x, count, a, b, c, d)
  local attributes = call.attributes()
  attributes.count = count
  attributes.ints[0] = count < 1 and 0 or checks.integer(op, "the first argument", a)
  attributes.ints[1] = count < 2 and 0 or checks.integer(op, "the second argument", b)
  attributes.ints[2] = count < 3 and 0 or checks.integer(op, "the third argument", c)
  attributes.ints[3] = count < 4 and 0 or checks.integer(op, "the fourth argument", d)
  return call.run(op, attributes, 1, x)
end

local function with_list(op, what)
  ---@param x dt.Tensor
  ---@param list integer[]|integer a list, or its entries as arguments
  ---@return dt.Tensor
  return function(x, list, ...)
    if type(list) == "number" then
      list = { list, ... }
    elseif select("#", ...) > 0 then
      checks.no_more(op, ...)
    end
    local attributes = call.attributes()
    attributes.count = checks.integers(op, what, list, attributes.ints)
    return call.run(op, attributes, 1, x)
  end
end

ops.reshape = with_list("reshape", "the shape")
ops.expand = with_list("expand", "the shape")
ops.permute = with_list("permute", "the list of dims")

---Merges the dims from `first` to `last`, by default all of them.
---@param x dt.Tensor
---@param first? integer
---@param last? integer
---@return dt.Tensor
function ops.flatten(x, first, last)
  return with_integers("flatten", x, 2, first or 0, last or -1)
end

---A view with two dims swapped.
---@param x dt.Tensor
---@param a integer
---@param b integer
---@return dt.Tensor
function ops.transpose(x, a, b)
  return with_integers("transpose", x, 2, a, b)
end

---Drops a dim if it has size 1, or by default all such dims.
---@param x dt.Tensor
---@param dim? integer
---@return dt.Tensor
function ops.squeeze(x, dim)
  return with_integers("squeeze", x, dim == nil and 0 or 1, dim)
end

---A view with a new dim of size 1 at this position.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.unsqueeze(x, dim)
  return with_integers("unsqueeze", x, 1, dim)
end

---The half-open range [lo, hi) of a dim. Bounds past the ends are clamped.
---@param x dt.Tensor
---@param dim integer
---@param lo? integer
---@param hi? integer
---@param step? integer
---@return dt.Tensor
function ops.slice(x, dim, lo, hi, step)
  return with_integers("slice", x, 4, dim, lo or 0, (not hi or hi == math.huge) and END or hi, step or 1)
end

---A view of one index of a dim, without that dim.
---@param x dt.Tensor
---@param dim integer
---@param index integer
---@return dt.Tensor
function ops.select(x, dim, index)
  return with_integers("select", x, 2, dim, index)
end

---Zeros above a diagonal of the last two dims.
---@param x dt.Tensor
---@param diagonal? integer
---@return dt.Tensor
function ops.tril(x, diagonal)
  return with_integers("tril", x, 1, diagonal or 0)
end

---Zeros below a diagonal of the last two dims.
---@param x dt.Tensor
---@param diagonal? integer
---@return dt.Tensor
function ops.triu(x, diagonal)
  return with_integers("triu", x, 1, diagonal or 0)
end

---A copy with its own memory, in the same layout.
---@param x dt.Tensor
---@return dt.Tensor
function ops.clone(x)
  return call.run("clone", nil, 1, x)
end

---A view of x if its strides are row-major, otherwise a copy whose strides are.
---@param x dt.Tensor
---@return dt.Tensor
function ops.contiguous(x)
  return call.run("contiguous", nil, 1, x)
end

---@param op string
---@param x dt.Tensor
---@param dim any
---@return integer
local function size_of(op, x, dim)
  local info = handles.info(op, x)
  return tonumber(info.shape[checks.dim(op, dim, info.ndim)]) --[[@as integer]]
end

local function cut(x, sizes, dim)
  local pieces, at = {}, 0
  for i, size in ipairs(sizes) do
    pieces[i], at = ops.slice(x, dim, at, at + size), at + size
  end
  return pieces
end

local function add_piece(i, pieces, x, dim, size)
  pieces[i] = ops.slice(x, dim, (i - 1) * size, math.min(i * size, END))
end

local function cut_evenly(x, count, size, dim)
  local pieces = {}
  unrolled.each(count, add_piece, pieces, x, dim, size)
  return pieces
end

---Cuts a dim into pieces of the listed sizes, or of one size with a shorter last piece.
---@param x dt.Tensor
---@param sizes integer[]|integer
---@param dim? integer default 0
---@return dt.Tensor[]
function ops.split(x, sizes, dim)
  dim = dim or 0
  local total = size_of("split", x, dim)
  if type(sizes) ~= "table" then
    if checks.integer("split", "the size", sizes) < 1 then
      errors.raise("split", "the size must be positive, not %d", sizes)
    end
    return cut_evenly(x, math.max(math.ceil(total / sizes), 1), sizes, dim)
  end
  local sum = 0
  for i = 1, checks.list("split", "the sizes", sizes) do
    sum = checks.integer("split", "a size", sizes[i]) < 0 and -math.huge or sum + sizes[i]
  end
  if sum ~= total then
    errors.raise("split", "the sizes [%s] do not cut dim %d, of size %d", table.concat(sizes, ", "), dim, total)
  end
  return cut(x, sizes, dim)
end

---Cuts a dim into at most `count` pieces of ceil(size / count).
---@param x dt.Tensor
---@param count integer
---@param dim? integer default 0
---@return dt.Tensor[]
function ops.chunk(x, count, dim)
  dim = dim or 0
  local total = size_of("chunk", x, dim)
  if checks.small_integer("chunk", "the count", count) < 1 then
    errors.raise("chunk", "the count must be positive, not %d", count)
  end
  local size = math.ceil(total / count)
  return cut_evenly(x, total == 0 and count or math.ceil(total / size), size, dim)
end

local function set_operand(i, op, operands, list)
  arguments.set(op, operands[i - 1], list[i])
end

local function joining(op)
  ---@param list dt.Tensor[]
  ---@param dim? integer default 0
  ---@return dt.Tensor
  return function(list, dim)
    local count = checks.list(op, "the first argument", list)
    local operands = arguments.array(count + 1)
    unrolled.each(count, set_operand, op, operands, list)
    local attributes = call.attributes()
    attributes.count, attributes.ints[0] = 1, checks.integer(op, "the dim", dim or 0)
    return (handles.make(op, C.dt_op_call, call.rows[op], operands, count, attributes))
  end
end

ops.cat = joining("cat")
ops.stack = joining("stack")

return ops
