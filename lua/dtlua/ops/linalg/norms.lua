-- Norms of vectors and matrices, and condition numbers.

local checks = require "dtlua.base.checks"
local decompositions = require "dtlua.ops.linalg.decompositions"
local lu = require "dtlua.ops.linalg.lu"
local matrices = require "dtlua.ops.linalg.matrices"

local optional, refuse = matrices.optional, matrices.refuse

---@class dt.linalg.Norms
local linalg = {}

---Each may also be given by position, in the order ord, dim, keepdim.
---@class dt.linalg.NormOptions
---@field ord? number|"fro"|"nuc"
---@field dim? integer|integer[]
---@field keepdim? boolean
---@field dtype? dt.Dtype to cast to first

local KEEP = {keepdim = true}

local function read_arguments(x, ...)
  local ord, dim, keepdim, dtype = optional({"ord", "dim", "keepdim", "dtype", keepdim = false}, ...)
  return dtype and matrices.tensor(x):to(dtype) or matrices.tensor(x), ord, dim, keepdim
end

---The norm of the elements along some dims, by default all: sum(|x|^ord)^(1 / ord).
---@param x dt.Tensor
---@param ord? number by default 2; 0 counts the nonzero elements, and an infinity takes the largest or smallest
---@param dim? integer|integer[]
---@param keepdim? boolean
---@param options? dt.linalg.NormOptions
---@return dt.Tensor
function linalg.vector_norm(x, ord, dim, keepdim, options)
  x, ord, dim, keepdim = read_arguments(x, ord, dim, keepdim, options)
  return x:norm(dim, {p = checks.typed("linalg", "ord", ord, "number", 2), keepdim = keepdim})
end

-- The largest along a dim, or with a negative `ord` the smallest. The largest of no sizes is 0.
local function extreme(sizes, dim, ord)
  return ord < 0 and sizes:min(dim, KEEP) or sizes:size(dim) > 0 and sizes:max(dim, KEEP) or sizes:sum(dim, KEEP)
end

local function singular_values(x)
  return decompositions.svdvals(x.dtype == "float64" and x or x:to("float32"))
end

-- Of the last two dims.
local function matrix_norm(x, ord)
  local size = type(ord) == "number" and math.abs(ord)
  if ord == "fro" then return x:norm {-2, -1} end
  if ord == "nuc" then return singular_values(x):sum(-1):to(x.dtype) end
  if size ~= 1 and size ~= 2 and size ~= math.huge then
    refuse('the ord of a matrix must be "fro", "nuc", or 1, 2 or math.huge with either sign, not %s',
      checks.describe(ord))
  end
  local sizes = size == 2 and singular_values(x) or x:abs():sum(size == 1 and -2 or -1)
  return extreme(sizes, -1, ord):squeeze(-1):to(x.dtype)
end

---The norm of the matrices in two dims, by default the last.
---@param x dt.Tensor
---@param ord? number|"fro"|"nuc" by default "fro". "nuc" is the sum of the singular values, and 2 the largest. 1 is
---the largest sum of a column's sizes, and math.huge of a row's. Their negatives take the smallest.
---@param dim? integer[]
---@param keepdim? boolean
---@param options? dt.linalg.NormOptions
---@return dt.Tensor
function linalg.matrix_norm(x, ord, dim, keepdim, options)
  x, ord, dim, keepdim = read_arguments(x, ord, dim, keepdim, options)
  dim = dim or {-2, -1}
  matrices.floats(x)
  if checks.list("linalg", "dim", dim) ~= 2 then refuse("a matrix has 2 dims, but dim lists %d", #dim) end
  local norm = matrix_norm(matrices.move_to_end(x, dim), ord or "fro")
  local a, b = dim[1] % x.ndim, dim[2] % x.ndim
  return keepdim and norm:unsqueeze(math.min(a, b)):unsqueeze(math.max(a, b)) or norm
end

---`matrix_norm` over two dims, or `vector_norm` over one. Without `dim`, x must be a matrix or a vector, unless `ord`
---is left out too: that gives the 2-norm of all elements.
---@param x dt.Tensor
---@param ord? number|"fro"|"nuc"
---@param dim? integer|integer[]
---@param keepdim? boolean
---@param options? dt.linalg.NormOptions
---@return dt.Tensor
function linalg.norm(x, ord, dim, keepdim, options)
  x, ord, dim, keepdim = read_arguments(x, ord, dim, keepdim, options)
  local count = type(dim) == "table" and #dim or dim and 1 or ord and x.ndim or 1
  if count ~= 1 and count ~= 2 then refuse("takes the norm over 1 or 2 dims, not %d; use vector_norm", count) end
  return (ord and (count == 2 or type(ord) == "string") and linalg.matrix_norm or linalg.vector_norm)(x, ord, dim,
    keepdim)
end

---The condition number: the norm of a matrix times that of its inverse. It is infinite for a singular one.
---@param a dt.Tensor [..., m, n]; square, unless p is 2 or -2
---@param options? {p: (number|"fro"|"nuc")?} the `ord` of `matrix_norm`; by default 2
---@return dt.Tensor
function linalg.cond(a, options)
  local p = optional({"p"}, options) or 2
  if math.min(matrices.floats(a)) == 0 then return a:sum {-2, -1} end
  if p == 2 or p == -2 then
    local s = decompositions.svdvals(a)
    local largest, smallest = s:select(-1, 0), s:select(-1, -1)
    return (p == 2 and largest / smallest or smallest / largest):masked_fill(largest:eq(0), p == 2 and math.huge or 0)
  end
  local inverse, info = lu.inv_ex(a)
  local singular = info:ne(0)
  inverse = inverse:masked_fill(matrices.per_matrix(singular), 0)
  return (matrix_norm(a, p) * matrix_norm(inverse, p)):masked_fill(singular, math.huge)
end

return linalg
