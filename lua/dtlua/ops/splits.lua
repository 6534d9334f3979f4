-- Cutting a tensor into a list of views.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local last_dim = require("dtlua.ops.call").last_dim
local unrolled = require "dtlua.base.unrolled"
local flat = require("dtlua.ops").flat

---@class dt.SplitOps
local ops = {}

local END = 2 ^ 53 -- of any dim

---@param op string
---@param x dt.Tensor
---@param dim any
---@return integer
local function size_of(op, x, dim)
  local info = handles.info(op, x)
  return tonumber(info.shape[checks.dim(op, dim, info.ndim)]) --[[@as integer]]
end

-- Unlike a slice, a piece is spread over all the ranks that cut its dim, since each piece is worked on by itself.
local function slice(op, x, dim, lo, hi)
  return (flat.slice(op, false, x, dim, lo, hi, 1, true))
end

local function cut(op, x, sizes, dim)
  local pieces, at = {}, 0
  for i, size in ipairs(sizes) do
    pieces[i], at = slice(op, x, dim, at, at + size), at + size
  end
  return pieces
end

local function even_cutter(op)
  local function add_piece(i, pieces, x, dim, size)
    pieces[i] = slice(op, x, dim, (i - 1) * size, math.min(i * size, END))
  end
  return function(x, count, size, dim)
    local pieces = {}
    unrolled.each(count, add_piece, pieces, x, dim, size)
    return pieces
  end
end

local split_evenly, chunk_evenly = even_cutter "split", even_cutter "chunk"

local function cut_as_listed(op, x, sizes, dim)
  local total, sum = size_of(op, x, dim), 0
  for i = 1, checks.list(op, "the sizes", sizes) do
    sum = checks.integer(op, "a size", sizes[i]) < 0 and -math.huge or sum + sizes[i]
  end
  if sum ~= total then
    errors.raise(op, "the sizes [%s] do not cut dim %d, of size %d", table.concat(sizes, ", "), dim, total)
  end
  return cut(op, x, sizes, dim)
end

---Cuts a dim into pieces of the listed sizes, or of one size with a shorter last piece.
---@param x dt.Tensor
---@param sizes integer[]|integer
---@param dim? integer|{dim: integer} default 0
---@return dt.Tensor[]
function ops.split(x, sizes, dim)
  dim = last_dim("split", dim) or 0
  if type(sizes) == "table" then return cut_as_listed("split", x, sizes, dim) end
  local total = size_of("split", x, dim)
  if checks.integer("split", "the size", sizes) < 1 then
    errors.raise("split", "the size must be positive, not %d", sizes)
  end
  return split_evenly(x, math.max(math.ceil(total / sizes), 1), sizes, dim)
end

---Cuts a dim into pieces of the listed sizes.
---@param x dt.Tensor
---@param sizes integer[]
---@param dim? integer|{dim: integer} default 0
---@return dt.Tensor[]
function ops.split_with_sizes(x, sizes, dim)
  return cut_as_listed("split_with_sizes", x, sizes, last_dim("split_with_sizes", dim) or 0)
end

---Cuts a dim into at most `count` pieces of ceil(size / count).
---@param x dt.Tensor
---@param count integer
---@param dim? integer|{dim: integer} default 0
---@return dt.Tensor[]
function ops.chunk(x, count, dim)
  dim = last_dim("chunk", dim) or 0
  local total = size_of("chunk", x, dim)
  if checks.small_integer("chunk", "the count", count) < 1 then
    errors.raise("chunk", "the count must be positive, not %d", count)
  end
  local size = math.ceil(total / count)
  return chunk_evenly(x, total == 0 and count or math.ceil(total / size), size, dim)
end

local function add_selection(i, pieces, x, dim)
  pieces[i] = flat.select("unbind", false, x, dim, i - 1)
end

---A view of each index of a dim, without that dim.
---@param x dt.Tensor
---@param dim? integer|{dim: integer} default 0
---@return dt.Tensor[]
function ops.unbind(x, dim)
  local pieces, along = {}, last_dim("unbind", dim) or 0
  unrolled.each(size_of("unbind", x, along), add_selection, pieces, x, along)
  return pieces
end

local function cut_at(op, x, places, dim)
  local total, pieces = size_of(op, x, dim), {}
  if handles.is_tensor(places) then places = errors.as_op(op, places.tolist, places) end
  if type(places) == "table" then
    for i = 1, checks.list(op, "the indices", places) + 1 do
      local stop = i <= #places and checks.integer(op, "an index", places[i])
      pieces[i] = slice(op, x, dim, places[i - 1], stop)
    end
    return pieces
  elseif checks.small_integer(op, "the count", places) < 1 then
    errors.raise(op, "the count must be positive, not %d", places)
  end
  for i = 1, places do
    pieces[i] = math.floor(total / places) + (i <= total % places and 1 or 0)
  end
  return cut(op, x, pieces, dim)
end

---Cuts a dim at the listed indices, or into a number of pieces whose sizes differ by at most 1.
---@param x dt.Tensor
---@param places integer[]|integer|dt.Tensor
---@param dim? integer|{dim: integer} default 0
---@return dt.Tensor[]
function ops.tensor_split(x, places, dim)
  return cut_at("tensor_split", x, places, last_dim("tensor_split", dim) or 0)
end

local function cut_equally(op, x, places, dim, least_ndim)
  if handles.info(op, x).ndim < least_ndim then
    errors.raise(op, "needs at least %d dims, not shape %s", least_ndim, x.shape)
  elseif checks.is_whole(places) and places > 0 and x:size(dim) % places ~= 0 then
    errors.raise(op, "dim %d, of size %d, does not cut into %d equal pieces; tensor_split makes unequal ones", dim,
      x:size(dim), places)
  end
  return cut_at(op, x, places, dim)
end

---Cuts dim 1, or a vector, at the listed indices or into a number of equal pieces.
---@param x dt.Tensor
---@param places integer[]|integer
---@return dt.Tensor[]
function ops.hsplit(x, places)
  return cut_equally("hsplit", x, places, handles.info("hsplit", x).ndim == 1 and 0 or 1, 1)
end

---The same for dim 0.
---@param x dt.Tensor
---@param places integer[]|integer
---@return dt.Tensor[]
function ops.vsplit(x, places)
  return cut_equally("vsplit", x, places, 0, 2)
end

---The same for dim 2.
---@param x dt.Tensor
---@param places integer[]|integer
---@return dt.Tensor[]
function ops.dsplit(x, places)
  return cut_equally("dsplit", x, places, 2, 3)
end

return ops
