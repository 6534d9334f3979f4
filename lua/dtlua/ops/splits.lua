-- Cutting a tensor into a list of views.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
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
local function slice(x, dim, lo, hi)
  return (flat.slice("slice", false, x, dim, lo, hi, 1, true))
end

local function cut(x, sizes, dim)
  local pieces, at = {}, 0
  for i, size in ipairs(sizes) do
    pieces[i], at = slice(x, dim, at, at + size), at + size
  end
  return pieces
end

local function add_piece(i, pieces, x, dim, size)
  pieces[i] = slice(x, dim, (i - 1) * size, math.min(i * size, END))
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

return ops
