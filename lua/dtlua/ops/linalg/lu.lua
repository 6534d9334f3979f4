-- The LU decomposition, and what follows from it and from triangles: solving, inverting and determinants.

local custom_op = require "dtlua.autograd.custom_op"
local factories = require "dtlua.tensor.factories"
local matrices = require "dtlua.ops.linalg.matrices"
local target = require "dtlua.tensor.target"
local ops = require("dtlua.ops").functions

local T, optional, per_matrix = matrices.transposed, matrices.optional, matrices.per_matrix
local substitute, swap_rows = matrices.substitute, matrices.swap_rows

---@class dt.linalg.LU
local linalg = {}

-- The gradient of an operand whose batch dims were broadcast.
---@return dt.Tensor
local function sum_to(shape, grad)
  local dims, added = {}, grad.ndim - #shape
  for dim = 0, grad.ndim - 3 do
    dims[#dims + 1] = (dim < added or shape[dim - added + 1] ~= grad:size(dim)) and dim or nil
  end
  return #dims > 0 and grad:sum(dims):reshape(shape) or grad
end

-- ---- Triangles ----

local solve_triangle = custom_op {
  forward = function(ctx, triangle, b, upper, unit)
    local x = substitute(triangle, b, upper, unit)
    ctx:save(triangle, x, upper, unit, b.shape)
    return x
  end,
  backward = function(ctx, grad)
    local triangle, x, upper, unit, shape = ctx:saved()
    local of_b = substitute(T(triangle), grad, not upper, unit)
    if not ctx.needs_input_grad[1] then return nil, sum_to(shape, of_b) end
    local of_all = sum_to(triangle.shape, of_b:matmul(T(x))):neg()
    return upper and of_all:triu(unit and 1 or 0) or of_all:tril(unit and -1 or 0), sum_to(shape, of_b)
  end,
}

---Solves a x = b, where only one triangle of `a` counts. A zero on its diagonal is an error.
---@param a dt.Tensor [..., n, n]
---@param b dt.Tensor [..., n, k]
---@param options {upper: boolean, left: boolean?, unitriangular: boolean?} `left = false` solves x a = b, and
---`unitriangular` takes the diagonal as ones
---@return dt.Tensor
function linalg.solve_triangular(a, b, options)
  local upper, left, unit = optional({"upper", "left", "unitriangular", left = true, unitriangular = false}, options)
  if type(upper) ~= "boolean" then matrices.refuse("say which triangle counts: {upper = true} or {upper = false}") end
  matrices.square(a)
  matrices.check_sides(a, b, left)
  if not unit then matrices.check_diagonal(a) end
  return left and solve_triangle(a, b, upper, unit) or T(solve_triangle(T(a), T(b), not upper, unit))
end

-- ---- The decomposition ----

-- The gradient of the square matrix L U, given those of L and U in one matrix.
local function square_gradient(lu, grad)
  local lower = lu:tril(-1) + matrices.identity(lu, lu:size(-1))
  local inner = T(lower):matmul(grad:tril(-1)):tril(-1) + grad:triu():matmul(T(lu:triu())):triu()
  return T(substitute(lu, T(substitute(T(lu), inner, true, true)), true))
end

-- The rest of a wide U is L^-1 times the rest of the matrix, and the rest of a tall L is that times U^-1.
local function lu_gradient(lu, grad)
  local m, n = matrices.sizes(lu)
  if m == n then return square_gradient(lu, grad) end
  local dim, k, size = m < n and -1 or -2, math.min(m, n), math.max(m, n)
  local square, rest, of_rest = lu:slice(dim, 0, k), lu:slice(dim, k, size), grad:slice(dim, k, size)
  of_rest = m < n and substitute(T(square), of_rest, true, true) or T(substitute(square, T(of_rest), true))
  local through_rest = m < n and of_rest:matmul(T(rest)):tril(-1) or T(rest):matmul(of_rest):triu()
  return ops.cat({square_gradient(square, grad:slice(dim, 0, k) - through_rest), of_rest}, dim)
end

local function decompose(a)
  if a:size(-2) > 2 ^ 24 and a.dtype == "float32" then
    matrices.refuse('float32 cannot number the %d rows; cast with to("float64")', a:size(-2))
  end
  local lu, pivots, _, info = matrices.decompose(a, "lu")
  return lu, pivots:to("int32"), info
end

local factor = custom_op {
  forward = function(ctx, a)
    local lu, pivots, info = decompose(a)
    ctx:save(lu, pivots)
    return lu, pivots, info
  end,
  backward = function(ctx, grad)
    local lu, pivots = ctx:saved()
    return swap_rows(lu_gradient(lu, grad), pivots, true)
  end,
}

local permute = custom_op {
  forward = function(ctx, b, pivots, undo)
    ctx:save(pivots, undo, b.shape)
    return swap_rows(b, pivots, undo)
  end,
  backward = function(ctx, grad)
    local pivots, undo, shape = ctx:saved()
    return sum_to(shape, swap_rows(grad, pivots, not undo))
  end,
}

local function check_pivots(lu, pivots)
  local m, n = matrices.floats(lu)
  local shape = {unpack(lu.shape, 1, lu.ndim - 2)}
  table.insert(shape, math.min(m, n))
  if not matrices.tensor(pivots).dtype:find "int" or table.concat(pivots.shape, " ") ~= table.concat(shape, " ") then
    matrices.refuse("the pivots must be integers of shape [%s], not %s of shape %s", table.concat(shape, ", "),
      pivots.dtype, pivots.shape)
  end
  matrices.check(pivots:lt(1):logical_or(pivots:gt(m)):any(-1), "pivots")
end

---`lu_factor` without the error. The info of a matrix is 0, or the place from 1 of the first zero on U's diagonal.
---@param a dt.Tensor
---@param options? {pivot: true?, check_errors: boolean?}
---@return dt.Tensor lu
---@return dt.Tensor pivots
---@return dt.Tensor info
function linalg.lu_factor_ex(a, options)
  local pivot, check_errors = optional({"pivot", "check_errors", pivot = true, check_errors = false}, options)
  if not pivot then matrices.refuse("LAPACK has no LU without pivoting; leave out pivot = false") end
  matrices.floats(a)
  local lu, pivots, info = factor(a)
  if check_errors then matrices.check(info, "singular") end
  return lu, pivots, info
end

---The LU decomposition in LAPACK's compact form, for `lu_solve`. A singular matrix is an error.
---@param a dt.Tensor [..., m, n]
---@param options? {pivot: true?}
---@return dt.Tensor lu U, with L below its diagonal
---@return dt.Tensor pivots int32: for each row in turn, the row that it was swapped with, from 1
function linalg.lu_factor(a, options)
  local lu, pivots = linalg.lu_factor_ex(a, {pivot = optional({"pivot"}, options), check_errors = true})
  return lu, pivots
end

local function unpack_lu(lu, pivots)
  local m, n = matrices.sizes(lu)
  local k = math.min(m, n)
  local lower = lu:slice(-1, 0, k):tril(-1) + matrices.identity(lu, m, k)
  return swap_rows(matrices.identity(lu, m), pivots, true), lower, lu:slice(-2, 0, k):triu()
end

---The factors that the results of `lu_factor` stand for.
---@param lu dt.Tensor
---@param pivots dt.Tensor
---@return dt.Tensor p
---@return dt.Tensor l
---@return dt.Tensor u
function linalg.lu_unpack(lu, pivots)
  check_pivots(lu, pivots)
  return unpack_lu(lu, pivots)
end

---Factors any matrix as P L U: a permutation, a lower triangle with ones on its diagonal, and an upper one.
---@param a dt.Tensor [..., m, n]
---@param options? {pivot: true?}
---@return dt.Tensor p
---@return dt.Tensor l
---@return dt.Tensor u
function linalg.lu(a, options)
  return unpack_lu(linalg.lu_factor_ex(a, {pivot = optional({"pivot"}, options)}))
end

-- ---- Solving ----

local function solve_factored(lu, pivots, b, transposed)
  if transposed then
    return permute(solve_triangle(T(lu), solve_triangle(T(lu), b, false, false), true, true), pivots, true)
  end
  return solve_triangle(lu, solve_triangle(lu, permute(b, pivots, false), false, true), true, false)
end

---Solves a x = b, given the results of `lu_factor(a)`.
---@param lu dt.Tensor
---@param pivots dt.Tensor
---@param b dt.Tensor [..., n, k]
---@param options? {left: boolean?, adjoint: boolean?} `left = false` solves x a = b, and `adjoint` transposes `a`
---@return dt.Tensor
function linalg.lu_solve(lu, pivots, b, options)
  local left, adjoint = optional({"left", "adjoint", left = true, adjoint = false}, options)
  matrices.square(lu)
  matrices.check_sides(lu, b, left)
  check_pivots(lu, pivots)
  matrices.check_diagonal(lu)
  return left and solve_factored(lu, pivots, b, adjoint) or T(solve_factored(lu, pivots, T(b), not adjoint))
end

local solve = custom_op {
  forward = function(ctx, a, b, transposed)
    local lu, pivots, info = decompose(a)
    local x = solve_factored(lu, pivots, b, transposed)
    ctx:save(lu, pivots, x, transposed, b.shape)
    return x, info
  end,
  backward = function(ctx, grad)
    local lu, pivots, x, transposed, shape = ctx:saved()
    local of_b = solve_factored(lu, pivots, grad, not transposed)
    local of_a = ctx.needs_input_grad[1] and (transposed and x:matmul(T(of_b)) or of_b:matmul(T(x)))
    return of_a and -sum_to(lu.shape, of_a), ctx.needs_input_grad[2] and sum_to(shape, of_b)
  end,
}

---`solve` without the error. The info is that of `lu_factor_ex`.
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? {left: boolean?, check_errors: boolean?}
---@return dt.Tensor x
---@return dt.Tensor info
function linalg.solve_ex(a, b, options)
  local left, check_errors = optional({"left", "check_errors", left = true, check_errors = false}, options)
  matrices.square(a)
  local is_vector = left and matrices.is_vector(a, b)
  b = is_vector and b:unsqueeze(-1) or b
  matrices.check_sides(a, b, left)
  local x, info = solve(a, left and b or T(b), not left)
  if check_errors then matrices.check(info, "singular") end
  return is_vector and x:squeeze(-1) or left and x or T(x), info
end

---Solves a x = b. A singular matrix is an error.
---@param a dt.Tensor [..., n, n]
---@param b dt.Tensor [..., n, k]; or vectors, as [n] or with a's batch dims
---@param options? {left: boolean?} `left = false` solves x a = b
---@return dt.Tensor
function linalg.solve(a, b, options)
  return (linalg.solve_ex(a, b, {left = optional({"left"}, options), check_errors = true}))
end

---`inv` without the error. The info is that of `lu_factor_ex`.
---@param a dt.Tensor
---@param options? {check_errors: boolean?}
---@return dt.Tensor inverse
---@return dt.Tensor info
function linalg.inv_ex(a, options)
  local check_errors = optional({"check_errors", check_errors = false}, options)
  local inverse, info = solve(a, matrices.identity(a, matrices.square(a)), false)
  if check_errors then matrices.check(info, "singular") end
  return inverse, info
end

---The inverse. A singular matrix is an error. To multiply by an inverse, `solve` is faster and more accurate.
---@param a dt.Tensor [..., n, n]
---@return dt.Tensor
function linalg.inv(a)
  return (linalg.inv_ex(a, {check_errors = true}))
end

-- ---- Determinants ----

-- Gives the factors, their diagonal, and the determinant of P.
local function decompose_with_sign(a)
  local lu, pivots = decompose(a)
  local swaps = pivots:ne(factories.arange(1, a:size(-1) + 1, target.beside(a, "int32"))):sum(-1)
  return lu, pivots, matrices.diagonal(lu), (1 - 2 * (swaps % 2)):to(a.dtype)
end

local function times_inverse_transposed(scale, lu, pivots)
  return solve_factored(lu, pivots, per_matrix(scale) * matrices.identity(lu, lu:size(-1)), true)
end

local NEAR_ZERO = {float32 = 2 ^ -50, float64 = 2 ^ -400}

-- The gradient is det(a) a^-T. It is continuous, so a singular matrix gets that of one very near it.
local det = custom_op {
  forward = function(ctx, a)
    local lu, pivots, diagonal, sign = decompose_with_sign(a)
    ctx:save(lu, pivots, diagonal, sign)
    return sign * diagonal:prod(-1)
  end,
  backward = function(ctx, grad)
    local lu, pivots, diagonal, sign = ctx:saved()
    diagonal = diagonal:masked_fill(diagonal:eq(0), NEAR_ZERO[lu.dtype])
    lu = matrices.with_diagonal(lu, diagonal)
    return per_matrix(grad) * times_inverse_transposed(sign * diagonal:prod(-1), lu, pivots)
  end,
}

local slogdet = custom_op {
  forward = function(ctx, a)
    local lu, pivots, diagonal, sign = decompose_with_sign(a)
    ctx:save(lu, pivots)
    local signs = diagonal:gt(0):to(a.dtype) - diagonal:lt(0):to(a.dtype)
    return sign * signs:prod(-1), diagonal:abs():log():sum(-1)
  end,
  backward = function(ctx, _, grad) return times_inverse_transposed(grad, ctx:saved()) end,
}

---The determinant.
---@param a dt.Tensor [..., n, n]
---@return dt.Tensor
function linalg.det(a)
  matrices.square(a)
  return det(a)
end

---The determinant as a sign and a logarithm, which do not overflow. A singular matrix gives 0 and -inf.
---@param a dt.Tensor [..., n, n]
---@return dt.Tensor sign
---@return dt.Tensor logabsdet
function linalg.slogdet(a)
  matrices.square(a)
  return slogdet(a)
end

return linalg
