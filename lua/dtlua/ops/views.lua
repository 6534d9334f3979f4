-- Other ways to write the views. Each works out the arguments of one row, and calls it under its own name.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local last_dim = require("dtlua.ops.call").last_dim
local functions = require("dtlua.ops").functions
local flat = require("dtlua.ops").flat

---@class dt.ViewOps
local ops = {}

local function ndim_of(op, x)
  return handles.info(op, x).ndim
end

local function shape_of(op, x)
  handles.of(op, x)
  return x.shape
end

---A view with the shape of another tensor.
---@param x dt.Tensor
---@param other dt.Tensor
---@return dt.Tensor
function ops.view_as(x, other)
  return (flat.reshape("view_as", false, x, shape_of("view_as", other)))
end

---The same as `view_as`.
---@param x dt.Tensor
---@param other dt.Tensor
---@return dt.Tensor
function ops.reshape_as(x, other)
  return (flat.reshape("reshape_as", false, x, shape_of("reshape_as", other)))
end

---`expand` to the shape of another tensor.
---@param x dt.Tensor
---@param other dt.Tensor
---@return dt.Tensor
function ops.expand_as(x, other)
  return (flat.expand("expand_as", false, x, shape_of("expand_as", other)))
end

---A view with one dim.
---@param x dt.Tensor
---@return dt.Tensor
function ops.ravel(x)
  return (flat.flatten("ravel", false, x))
end

---A view in which one dim is split into several. One size may be -1.
---@param x dt.Tensor
---@param dim integer
---@param sizes integer[]
---@return dt.Tensor
function ops.unflatten(x, dim, sizes)
  local op = "unflatten"
  local shape, known = shape_of(op, x), 1
  dim = checks.dim(op, dim, #shape)
  local size = table.remove(shape, dim + 1)
  for i = 1, checks.list(op, "the sizes", sizes) do
    known = known * (sizes[i] == -1 and 1 or checks.integer(op, "a size", sizes[i]))
  end
  local count = 1
  for i, part in ipairs(sizes) do
    part = part == -1 and math.floor(size / known) or part
    count = part >= 0 and count * part or 0 / 0
    table.insert(shape, dim + i, part)
  end
  if count ~= size or #sizes == 0 then
    errors.raise(op, "the sizes [%s] do not multiply to %d, the size of dim %d", table.concat(sizes, ", "), size, dim)
  end
  return (flat.reshape(op, false, x, shape))
end

---A view of `length` indices of a dim, from `start` on.
---@param x dt.Tensor
---@param dim integer
---@param start integer|dt.Tensor
---@param length integer
---@return dt.Tensor
function ops.narrow(x, dim, start, length)
  local op = "narrow"
  local size = shape_of(op, x)[checks.dim(op, dim, ndim_of(op, x)) + 1]
  if handles.is_tensor(start) then start = errors.as_op(op, (start --[[@as dt.Tensor]]).item, start) end
  start = checks.integer(op, "the start", start)
  local first = start < 0 and start + size or start
  if checks.integer(op, "the length", length) < 0 or first < 0 or first + length > size then
    errors.raise(op, "%d indices from %d on do not lie within dim %d, of size %d", length, start, dim, size)
  end
  return (flat.slice(op, false, x, dim, first, first + length))
end

---The transpose of a matrix, as a view. A vector stays as it is.
---@param x dt.Tensor
---@return dt.Tensor
function ops.t(x)
  if ndim_of("t", x) > 2 then
    errors.raise("t", "needs at most 2 dims, not %d; x.mT swaps the last two, and transpose any two", x.ndim)
  end
  return (flat.transpose("t", false, x, 0, -1))
end

local function dims_of(op, what, given, ndim)
  local dims, seen = {}, {}
  for i = 1, type(given) == "table" and checks.list(op, what, given) or 1 do
    dims[i] = checks.dim(op, type(given) == "table" and given[i] or given, math.max(ndim, 1))
    if seen[dims[i]] then errors.raise(op, "%s has dim %d twice", what, dims[i]) end
    seen[dims[i]] = true
  end
  return dims, seen
end

local function squeeze_listed(x, listed)
  local ndim = ndim_of("squeeze", x)
  local _, chosen = dims_of("squeeze", "the list", listed, ndim)
  for dim = ndim - 1, 0, -1 do
    x = chosen[dim] and flat.squeeze("squeeze", false, x, dim) or x
  end
  return x
end

---Drops a dim, or each of a list of dims, if it has size 1. By default it drops all such dims.
---@param x dt.Tensor
---@param dim? integer|integer[]|{dim: integer|integer[]}
---@return dt.Tensor
function ops.squeeze(x, dim)
  dim = last_dim("squeeze", dim)
  if type(dim) == "table" then return (handles.scope(squeeze_listed, x, dim)) end
  return (flat.squeeze("squeeze", false, x, dim))
end

local function move(op, x, source, destination)
  local ndim, order = ndim_of(op, x), {}
  local from, moved = dims_of(op, "the source", source, ndim)
  local to = dims_of(op, "the destination", destination, ndim)
  if #from ~= #to then errors.raise(op, "the source has %d dims, but the destination has %d", #from, #to) end
  for i = 1, ndim > 0 and #from or 0 do
    order[to[i] + 1] = from[i]
  end
  local position = 1
  for dim = 0, ndim - 1 do
    while order[position] do position = position + 1 end
    if not moved[dim] then order[position] = dim end
  end
  return (flat.permute(op, false, x, order))
end

---A view in which some dims have new positions, and the others keep their order.
---@param x dt.Tensor
---@param source integer|integer[]
---@param destination integer|integer[]
---@return dt.Tensor
function ops.movedim(x, source, destination)
  return (move("movedim", x, source, destination))
end

---Another name for `movedim`.
---@param x dt.Tensor
---@param source integer|integer[]
---@param destination integer|integer[]
---@return dt.Tensor
function ops.moveaxis(x, source, destination)
  return (move("moveaxis", x, source, destination))
end

---A view of the windows of `size` indices along a dim, one for every `step`. A new last dim runs through a window.
---`dt.unfold(images, kernel_size [, options])` is `im2col`, as PyTorch has both under this name.
---@param x dt.Tensor
---@param dim integer
---@param size integer
---@param step integer
---@return dt.Tensor
---@overload fun(images: dt.Tensor, kernel_size: integer|integer[], options?: table): dt.Tensor
function ops.unfold(x, dim, size, step)
  if type(size) == "number" or type(step) ~= "nil" then
    return (flat.sliding_windows("unfold", false, x, dim, size, step))
  end
  return (errors.as_op("unfold", functions.im2col, x, dim, size))
end

-- ---- Fields ----

local fields = {}

function fields.T(x)
  local order = {}
  for dim = 1, ndim_of("T", x) do
    order[dim] = -dim
  end
  return (flat.permute("T", false, x, order))
end

local function swap_last_two(op, x, conjugates)
  local ndim = ndim_of(op, x)
  if ndim == 1 or op == "H" and ndim > 2 then
    errors.raise(op, "needs %s, not shape %s", op == "H" and "a matrix" or "matrices", x.shape)
  elseif conjugates and x.dtype == "complex64" then
    errors.raise(op, "the conjugate of complex64 cannot be a view; for a copy, write x:conj().mT")
  end
  return (flat.transpose(op, false, x, ndim == 0 and 0 or -2, -1))
end

function fields.mT(x) return (swap_last_two("mT", x, false)) end
function fields.mH(x) return (swap_last_two("mH", x, true)) end
function fields.H(x) return (swap_last_two("H", x, true)) end

---The same as `x.mH`, which for real numbers is a view with the last two dims swapped.
---@param x dt.Tensor
---@return dt.Tensor
function ops.adjoint(x)
  return (swap_last_two("adjoint", x, true))
end

return { ops = ops, fields = fields }
