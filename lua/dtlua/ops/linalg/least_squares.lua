-- What follows from the singular values that count as nonzero: ranks, pseudoinverses and least squares.

local custom_op = require "dtlua.autograd.custom_op"
local checks = require "dtlua.base.checks"
local decompositions = require "dtlua.ops.linalg.decompositions"
local handles = require "dtlua.base.handles"
local matrices = require "dtlua.ops.linalg.matrices"

local T, optional, product = matrices.transposed, matrices.optional, matrices.product

---@class dt.linalg.LeastSquares
local linalg = {}

---A singular value counts as zero unless it is above both `atol` and `rtol` times the largest. Each may be a tensor
---with a number for each matrix. Without them, `rtol` is the dtype's epsilon times max(m, n).
---@class dt.linalg.Tolerances
---@field atol? dt.Operand
---@field rtol? dt.Operand
---@field hermitian? boolean whether the matrix is symmetric, so that only its lower triangle is read

local EPSILON = {float32 = 2 ^ -23, float64 = 2 ^ -52}

local function per_row(name, tolerance)
  if handles.is_tensor(tolerance) then
    return tolerance.ndim > 0 and tolerance:detach():unsqueeze(-1) or tolerance:detach()
  end
  return checks.typed("linalg", name, tolerance, "number")
end

---@param sizes dt.Tensor the singular values of `a`
local function find_nonzero(a, sizes, atol, rtol)
  atol = per_row("atol", atol or 0)
  local usual = EPSILON[a.dtype] * math.max(matrices.sizes(a))
  rtol = rtol and per_row("rtol", rtol)
    or type(atol) == "number" and (atol > 0 and 0 or usual) or atol:le(0):to(a.dtype) * usual
  local largest = sizes:size(-1) > 0 and sizes:max(-1, {keepdim = true}) or sizes
  return sizes:gt((largest * rtol):maximum(atol))
end

local function read_tolerances(a, options)
  options = checks.options("linalg", options, {"atol", "rtol", "hermitian"})
  local hermitian = checks.typed("linalg", "hermitian", options.hermitian, "boolean", false)
  matrices.floats(a)
  if hermitian then matrices.square(a) end
  return options.atol, options.rtol, hermitian
end

---How many singular values are not zero, as int64.
---@param a dt.Tensor [..., m, n]
---@param options? dt.linalg.Tolerances
---@return dt.Tensor
function linalg.matrix_rank(a, options)
  local atol, rtol, hermitian = read_tolerances(a, options)
  local sizes = hermitian and decompositions.eigvalsh(a:detach()):abs() or decompositions.svdvals(a:detach())
  return find_nonzero(a, sizes, atol, rtol):sum(-1)
end

-- The derivative is Golub and Pereyra's, which holds where the rank stays the same, also with equal singular values.
local pinv = custom_op {
  forward = function(ctx, a, atol, rtol, hermitian)
    local u, s, vh
    if hermitian then
      s, u = decompositions.eigh(a)
    else
      u, s, vh = decompositions.svd(a, {full_matrices = false})
    end
    local nonzero = find_nonzero(a, s:abs(), atol, rtol)
    local x = ((vh and T(vh) or u) * nonzero:where(1 / s, 0):unsqueeze(-2)):matmul(T(u))
    ctx:save(a, x)
    return x, nonzero:sum(-1), s
  end,
  backward = function(ctx, grad)
    local a, x = ctx:saved()
    local left, right = product {T(grad), x, T(x)}, product {T(x), x, T(grad)}
    return left - product {a, x, left} + right - product {right, x, a} - product {T(x), grad, T(x)}
  end,
}

---The Moore-Penrose pseudoinverse.
---@param a dt.Tensor [..., m, n]
---@param options? dt.linalg.Tolerances
---@return dt.Tensor
function linalg.pinv(a, options)
  return (pinv(a, read_tolerances(a, options)))
end

---The x of least norm among those that bring a x nearest to b. It always uses the SVD; `driver` only says, as in
---PyTorch, which of the other results are computed. The rest have no elements.
---@param a dt.Tensor [..., m, n]
---@param b dt.Tensor [..., m, k], or vectors as in `solve`
---@param rcond? number the `rtol` of `pinv`
---@param options? {rcond: number?, driver: ("gelsy"|"gels"|"gelsd"|"gelss")?}
---@return dt.Tensor solution
---@return dt.Tensor residuals the squared error of each column, if m > n; not with the default, "gelsy"
---@return dt.Tensor rank not with "gels"
---@return dt.Tensor singular_values only with "gelsd" and "gelss"
function linalg.lstsq(a, b, rcond, options)
  local rtol, driver = optional({"rcond", "driver", driver = "gelsy"}, rcond, options)
  checks.choice("linalg", "driver", driver, {"gelsy", "gels", "gelsd", "gelss"})
  local m, n = matrices.floats(a)
  local is_vector = matrices.is_vector(a, b)
  b = is_vector and b:unsqueeze(-1) or b
  matrices.check_sides(a, b)
  local inverse, rank, s = pinv(a, nil, rtol and checks.typed("linalg", "rcond", rtol, "number"), false)
  local x = inverse:matmul(b)
  local none = x:slice(-1, 0, 0):reshape {0}
  return is_vector and x:squeeze(-1) or x,
    m > n and driver ~= "gelsy" and (a:matmul(x) - b):pow(2):sum(-2) or none,
    driver ~= "gels" and rank or none:to("int64"),
    (driver == "gelsd" or driver == "gelss") and s:detach() or none:detach()
end

return linalg
