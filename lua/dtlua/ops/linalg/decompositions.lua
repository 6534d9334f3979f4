-- The Cholesky, QR, eigenvalue and singular value decompositions, and their derivatives.

local checks = require "dtlua.base.checks"
local custom_op = require "dtlua.autograd.custom_op"
local factories = require "dtlua.tensor.factories"
local matrices = require "dtlua.ops.linalg.matrices"
local target = require "dtlua.tensor.target"
local ops = require("dtlua.ops").functions

local T, optional, product, substitute = matrices.transposed, matrices.optional, matrices.product, matrices.substitute

---@class dt.linalg.Decompositions
local linalg = {}

local function symmetric_from_lower(x)
  return x:tril() + T(x:tril(-1))
end

-- ---- Cholesky ----

local cholesky = custom_op {
  forward = function(ctx, a)
    local lower, _, _, info = matrices.decompose(a:tril(), "cholesky")
    ctx:save(lower)
    return lower, info
  end,
  backward = function(ctx, grad)
    local upper = T(ctx:saved())
    local inner = symmetric_from_lower(upper:matmul(grad)) / 2
    return substitute(upper, T(substitute(upper, inner, true)), true)
  end,
}

---`cholesky` without the error. The info of a matrix is 0, or the size of its first leading part that is not
---positive definite, or -1 if it is not finite.
---@param a dt.Tensor
---@param options? {upper: boolean?, check_errors: boolean?}
---@return dt.Tensor l
---@return dt.Tensor info
function linalg.cholesky_ex(a, options)
  local upper, check_errors = optional({"upper", "check_errors", upper = false, check_errors = false}, options)
  matrices.square(a)
  local lower, info = cholesky(upper and T(a) or a)
  if check_errors then matrices.check(info, "indefinite") end
  return upper and T(lower) or lower, info
end

---The lower triangle L with L L^T = a. It reads only a's lower triangle. A matrix that is not positive definite is an
---error.
---@param a dt.Tensor [..., n, n]
---@param options? {upper: boolean?} `upper` reads the upper triangle, and gives L^T
---@return dt.Tensor
function linalg.cholesky(a, options)
  return (linalg.cholesky_ex(a, {upper = optional({"upper"}, options), check_errors = true}))
end

-- ---- QR ----

local function tall_qr_gradient(q, r, of_q, of_r)
  local sum = of_q + q:matmul(symmetric_from_lower(r:matmul(T(of_r)) - T(of_q):matmul(q)))
  return T(substitute(r, T(sum), true))
end

local qr = custom_op {
  forward = function(ctx, a, routine)
    local q, _, r = matrices.decompose(a, routine)
    ctx:save(q, r)
    return q, r
  end,
  backward = function(ctx, of_q, of_r)
    local q, r = ctx:saved()
    local k, n = matrices.sizes(r)
    if k > n then
      matrices.refuse('the complete QR of a tall matrix is not unique, so it has no gradient; use mode = "reduced"')
    elseif k == n then
      return tall_qr_gradient(q, r, of_q, of_r)
    end
    -- The rest of a wide R is Q^T times the rest of the matrix.
    local of_rest = of_r:slice(-1, k, n)
    of_q = of_q + product {q, r:slice(-1, k, n), T(of_rest)}
    return ops.cat({tall_qr_gradient(q, r:slice(-1, 0, k), of_q, of_r:slice(-1, 0, k)), q:matmul(of_rest)}, -1)
  end,
}

---Factors a matrix as Q R, where Q has orthonormal columns and R is an upper triangle.
---@param a dt.Tensor [..., m, n]
---@param options? {mode: ("reduced"|"complete"|"r")?} Q has min(m, n) columns by default, m if "complete", and no
---elements if "r"
---@return dt.Tensor q
---@return dt.Tensor r
function linalg.qr(a, options)
  local mode = optional({"mode", mode = "reduced"}, options)
  checks.choice("linalg", "mode", mode, {"reduced", "complete", "r"})
  matrices.floats(a)
  local q, r = qr(a, mode == "complete" and "complete_qr" or "qr")
  return mode == "r" and factories.zeros({0}, target.beside(a)) or q, r
end

-- ---- Eigenvalues and singular values ----

-- Vectors that got no gradient add none, even where equal values make the divisor 0.
local function ratio(x, y)
  return (x / y):masked_fill(x:eq(0), 0)
end

local function skew(x)
  return x - T(x)
end

local function gaps(values)
  return values:unsqueeze(-2) - values:unsqueeze(-1)
end

local eigh = custom_op {
  forward = function(ctx, a, upper, with_vectors)
    local routine = (with_vectors or ctx.needs_input_grad[1]) and "eigh" or "eigh_values"
    local vectors, values, _, info = matrices.decompose(upper and a:triu() or a:tril(), routine, upper)
    matrices.check(info, "diverged")
    ctx:save(values, vectors)
    return values, with_vectors and vectors or nil
  end,
  backward = function(ctx, of_values, of_vectors)
    local values, vectors = ctx:saved()
    if not of_vectors then return (vectors * of_values:unsqueeze(-2)):matmul(T(vectors)) end
    local inner = ratio(skew(T(vectors):matmul(of_vectors)), 2 * gaps(values))
    return product {vectors, matrices.with_diagonal(inner, of_values), T(vectors)}
  end,
}

local function reads_upper(a, options)
  local triangle = optional({"UPLO", UPLO = "L"}, options)
  checks.choice("linalg", "UPLO", triangle, {"L", "U"})
  matrices.square(a)
  return triangle == "U"
end

---The eigenvalues of a symmetric matrix in ascending order, and its eigenvectors as columns.
---@param a dt.Tensor [..., n, n]
---@param options? {UPLO: ("L"|"U")?} which triangle it reads; by default the lower
---@return dt.Tensor values
---@return dt.Tensor vectors
function linalg.eigh(a, options)
  return eigh(a, reads_upper(a, options), true)
end

---Only the eigenvalues of `eigh`.
---@param a dt.Tensor
---@param options? {UPLO: ("L"|"U")?}
---@return dt.Tensor
function linalg.eigvalsh(a, options)
  return (eigh(a, reads_upper(a, options), false))
end

local function svd_gradient(u, s, v, of_u, of_s, of_v)
  local row, along_u, along_v = s:unsqueeze(-2), T(u):matmul(of_u), T(v):matmul(of_v)
  local inner = ratio(skew(along_u) * row + T(row) * skew(along_v), gaps(s) * (row + T(row)))
  local left = u:matmul(matrices.with_diagonal(inner, of_s))
  if u:size(-2) > v:size(-2) then left = left + ratio(of_u - u:matmul(along_u), row) end
  local grad = left:matmul(T(v))
  return v:size(-2) > u:size(-2) and grad + u:matmul(T(ratio(of_v - v:matmul(along_v), row))) or grad
end

local svd = custom_op {
  forward = function(ctx, a, routine)
    local u, s, vh, info = matrices.decompose(a, routine or ctx.needs_input_grad[1] and "svd" or "svd_values")
    matrices.check(info, "diverged")
    ctx:save(u, s, vh)
    return s, routine and u, routine and vh
  end,
  backward = function(ctx, of_s, of_u, of_vh)
    local u, s, vh = ctx:saved()
    if not of_u then return (u * of_s:unsqueeze(-2)):matmul(vh) end
    local function reduced(x) return x:slice(-1, 0, s:size(-1)) end
    return svd_gradient(reduced(u), s, reduced(T(vh)), reduced(of_u), of_s, reduced(T(of_vh)))
  end,
}

---Factors a matrix as U diag(s) Vh, with the singular values `s` in descending order.
---@param a dt.Tensor [..., m, n]
---@param options? {full_matrices: boolean?} by default U and Vh are square; with false they have min(m, n) vectors
---@return dt.Tensor u
---@return dt.Tensor s
---@return dt.Tensor vh
function linalg.svd(a, options)
  local full_matrices = optional({"full_matrices", full_matrices = true}, options)
  matrices.floats(a)
  local s, u, vh = svd(a, full_matrices and "complete_svd" or "svd")
  return u, s, vh
end

---Only the singular values of `svd`.
---@param a dt.Tensor
---@return dt.Tensor
function linalg.svdvals(a)
  matrices.floats(a)
  return (svd(a, nil))
end

return linalg
