-- The linear algebra that PyTorch has as methods of tensors, outside `linalg`, and with other arguments.

local custom_op = require "dtlua.autograd.custom_op"
local decompositions = require "dtlua.ops.linalg.decompositions"
local factories = require "dtlua.tensor.factories"
local functions = require "dtlua.ops.linalg.functions"
local least_squares = require "dtlua.ops.linalg.least_squares"
local lu = require "dtlua.ops.linalg.lu"
local matrices = require "dtlua.ops.linalg.matrices"

local T, optional = matrices.transposed, matrices.optional

---@class dt.LinalgOps
local ops = {
  det = lu.det, slogdet = lu.slogdet, inverse = lu.inv, lu_unpack = lu.lu_unpack, cholesky = decompositions.cholesky,
  matrix_exp = functions.matrix_exp, matrix_power = functions.matrix_power,
}

---The logarithm of the determinant: NaN if that is negative, and -inf if it is 0.
---@param a dt.Tensor [..., n, n]
---@return dt.Tensor
function ops.logdet(a)
  local sign, logarithm = lu.slogdet(a)
  return logarithm:masked_fill(sign:lt(0), 0 / 0)
end

---Solves a x = b, given the Cholesky factor of `a`.
---@param b dt.Tensor [..., n, k]
---@param factor dt.Tensor [..., n, n]
---@param options? {upper: boolean?} as it was given to `cholesky`
---@return dt.Tensor
function ops.cholesky_solve(b, factor, options)
  matrices.square(factor)
  local lower = optional({"upper", upper = false}, options) and T(factor) or factor
  return lu.solve_triangular(T(lower), lu.solve_triangular(lower, b, {upper = false}), {upper = true})
end

-- As in PyTorch, the gradient is that of (L L^T)^-1 for a full L.
local cholesky_inverse = custom_op {
  forward = function(ctx, lower)
    local inverse = ops.cholesky_solve(matrices.identity(lower, lower:size(-1)), lower)
    ctx:save(lower, inverse)
    return inverse
  end,
  backward = function(ctx, grad)
    local lower, inverse = ctx:saved()
    return -matrices.product {inverse, grad + T(grad), inverse, lower:tril()}
  end,
}

---The inverse of a matrix, given its Cholesky factor.
---@param factor dt.Tensor [..., n, n]
---@param options? {upper: boolean?} as it was given to `cholesky`
---@return dt.Tensor
function ops.cholesky_inverse(factor, options)
  matrices.square(factor)
  return cholesky_inverse(optional({"upper", upper = false}, options) and T(factor) or factor)
end

---`linalg.solve_triangular` with b first. It also gives a copy of `a`.
---@param b dt.Tensor
---@param a dt.Tensor
---@param options? {upper: boolean?, transpose: boolean?, unitriangular: boolean?} `upper` is true by default
---@return dt.Tensor x
---@return dt.Tensor a with x's batch dims
function ops.triangular_solve(b, a, options)
  local upper, transpose, unit = optional({"upper", "transpose", "unitriangular", upper = true, transpose = false},
    options)
  matrices.square(a)
  local x = lu.solve_triangular(transpose and T(a) or a, b, {upper = upper ~= transpose, unitriangular = unit})
  return x, a + factories.zeros_like(x:sum(-1, {keepdim = true}))
end

---`linalg.lu_factor_ex`, which gives the info only on request.
---@param a dt.Tensor
---@param options? {pivot: true?, get_infos: boolean?}
---@return dt.Tensor lu
---@return dt.Tensor pivots
---@return dt.Tensor? info
function ops.lu(a, options)
  local pivot, get_infos = optional({"pivot", "get_infos", get_infos = false}, options)
  local factors, pivots, info = lu.lu_factor_ex(a, {pivot = pivot})
  if get_infos then return factors, pivots, info end
  return factors, pivots
end

---`linalg.lu_solve` with b first.
---@param b dt.Tensor
---@param factors dt.Tensor
---@param pivots dt.Tensor
---@return dt.Tensor
function ops.lu_solve(b, factors, pivots)
  return lu.lu_solve(factors, pivots, b)
end

---`linalg.svd`, but it gives V and not its transpose.
---@param a dt.Tensor
---@param options? {some: boolean?} by default U and V have min(m, n) columns; with false they are square
---@return dt.Tensor u
---@return dt.Tensor s
---@return dt.Tensor v
function ops.svd(a, options)
  local u, s, vh = decompositions.svd(a, {full_matrices = not optional({"some", some = true}, options)})
  return u, s, T(vh)
end

---`linalg.pinv`, with an `rtol` of 1e-15 unless `rcond` gives another.
---@param a dt.Tensor
---@param options? {rcond: number?}
---@return dt.Tensor
function ops.pinverse(a, options)
  return least_squares.pinv(a, {rtol = optional({"rcond", rcond = 1e-15}, options)})
end

---`linalg.cross`, but by default along the first dim of size 3.
---@param x dt.Tensor
---@param y dt.Tensor
---@param options? {dim: integer?}
---@return dt.Tensor
function ops.cross(x, y, options)
  local dim = optional({"dim"}, options)
  for d, size in ipairs(matrices.tensor(x).shape) do
    dim = dim or size == 3 and d - 1 or nil
  end
  return functions.cross(x, y, {dim = dim})
end

return ops
