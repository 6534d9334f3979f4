-- Functions of matrices, and products.

local checks = require "dtlua.base.checks"
local custom_op = require "dtlua.autograd.custom_op"
local decompositions = require "dtlua.ops.linalg.decompositions"
local factories = require "dtlua.tensor.factories"
local lu = require "dtlua.ops.linalg.lu"
local matrices = require "dtlua.ops.linalg.matrices"
local target = require "dtlua.tensor.target"
local ops = require("dtlua.ops").functions

local T, optional, product, refuse = matrices.transposed, matrices.optional, matrices.product, matrices.refuse
local tensor = matrices.tensor

---@class dt.linalg.Functions
local linalg = {}

-- ---- Functions of a matrix ----

local function power(a, n)
  if n == 1 then return a end
  local of_square = power(a:matmul(a), math.floor(n / 2))
  return n % 2 == 1 and a:matmul(of_square) or of_square
end

---A whole power of a matrix. A negative one is that of its inverse.
---@param a dt.Tensor [..., n, n]
---@param n integer
---@return dt.Tensor
function linalg.matrix_power(a, n)
  local size = matrices.square(a, matrices.sizes)
  if checks.integer("linalg", "the power", n) == 0 then
    return matrices.identity(a, size) + a:triu(size) -- zeros with a's batch, layout and history
  end
  return n == 1 and a:clone() or power(n < 0 and lu.inv(a) or a, math.abs(n))
end

local function exponential(a)
  return (matrices.decompose(a:to("float64"), "exp")):to(a.dtype)
end

-- The gradient is the upper right block of exp([[a^T, grad], [0, a^T]]). A large `grad` would cost squarings there.
local matrix_exp = custom_op {
  forward = function(ctx, a)
    ctx:save(a)
    return exponential(a)
  end,
  backward = function(ctx, grad)
    local a, n = T(ctx:saved()), grad:size(-1)
    local scale = grad:abs():sum({-2, -1}, {keepdim = true})
    scale = scale:masked_fill(scale:eq(0), 1)
    local blocks = ops.cat({ops.cat({a, grad / scale}, -1), ops.cat({factories.zeros_like(a), a}, -1)}, -2)
    return exponential(blocks):slice(-2, 0, n):slice(-1, n, 2 * n) * scale
  end,
}

---The matrix exponential, I + a + a^2 / 2! + ...
---@param a dt.Tensor [..., n, n]
---@return dt.Tensor
function linalg.matrix_exp(a)
  matrices.square(a)
  return matrix_exp(a)
end

-- Solves diag(s) x + x diag(s) = b. Unlike the derivatives of the vectors, that is finite where values are equal.
local function solve_sylvester(s, b)
  return b / (s:unsqueeze(-1) + s:unsqueeze(-2))
end

local square_root = custom_op {
  forward = function(ctx, a)
    local values, vectors = decompositions.eigh(a)
    local noise = values:abs():sum(-1, {keepdim = true}) * (a.dtype == "float32" and 1e-6 or 1e-14)
    matrices.check(values:lt(-noise):any(-1), "indefinite")
    local roots = values:maximum(0):sqrt()
    ctx:save(roots, vectors)
    return (vectors * roots:unsqueeze(-2)):matmul(T(vectors))
  end,
  backward = function(ctx, grad)
    local roots, vectors = ctx:saved()
    return product {vectors, solve_sylvester(roots, product {T(vectors), (grad + T(grad)) / 2, vectors}), T(vectors)}
  end,
}

---The symmetric square root of a symmetric matrix with no negative eigenvalue. It reads only the lower triangle.
---@param a dt.Tensor [..., n, n]
---@return dt.Tensor
function linalg.matrix_sqrth(a)
  matrices.square(a)
  return square_root(a)
end

local nearest_orthonormal = custom_op {
  forward = function(ctx, a)
    local u, s, vh = decompositions.svd(a, {full_matrices = false})
    ctx:save(u, s, vh)
    return u:matmul(vh)
  end,
  backward = function(ctx, grad)
    local u, s, vh = ctx:saved()
    local turned = grad:matmul(T(vh))
    local inner = T(u):matmul(turned)
    local within = u:matmul(solve_sylvester(s, inner - T(inner)))
    return (u:size(-2) > u:size(-1) and within + (turned - u:matmul(inner)) / s:unsqueeze(-2) or within):matmul(vh)
  end,
}

---Factors a matrix as U H, where U is the nearest matrix with orthonormal columns, and H is symmetric.
---@param a dt.Tensor [..., m, n], with m >= n
---@return dt.Tensor u
---@return dt.Tensor h
function linalg.polar(a)
  local m, n = matrices.floats(a)
  if m < n then refuse("needs at least as many rows as columns, not shape %s; transpose it", a.shape) end
  local u = nearest_orthonormal(a)
  local h = T(u):matmul(a)
  return u, (h + T(h)) / 2
end

-- ---- Tensors as matrices ----

-- The square matrix whose rows are the first `count` dims of a.
local function as_square(a, count)
  local rows, columns = 1, 1
  for d, size in ipairs(a.shape) do
    rows, columns = rows * (d <= count and size or 1), columns * (d > count and size or 1)
  end
  if count > a.ndim or rows ~= columns then
    refuse("the first %d dims of shape %s must have as many elements as the others", count, a.shape)
  end
  return a:reshape {rows, columns}
end

---The inverse of a tensor, seen as a matrix whose rows are its first `ind` dims. Those come last in the result.
---@param a dt.Tensor
---@param options? {ind: integer?} by default 2
---@return dt.Tensor
function linalg.tensorinv(a, options)
  local count = checks.integer("linalg", "ind", optional({"ind", ind = 2}, options))
  if count < 1 then refuse("ind must be positive, not %d", count) end
  local inverse, shape = lu.inv(as_square(tensor(a), count)), {}
  for d = 1, a.ndim do
    shape[d] = a:size((count + d - 1) % a.ndim)
  end
  return inverse:reshape(shape)
end

---Solves for the x whose dims are a's last, where the sum over those of a times x is b.
---@param a dt.Tensor b's dims, and then x's
---@param b dt.Tensor
---@param options? {dims: integer[]?} dims of `a` to move to its end first
---@return dt.Tensor
function linalg.tensorsolve(a, b, options)
  a = matrices.move_to_end(tensor(a), optional({"dims"}, options) or {})
  local square = as_square(a, tensor(b).ndim)
  if square:size(0) ~= b:numel() then
    refuse("the first dims of shape %s must have as many elements as the right side's, %s", a.shape,
      b.shape)
  end
  return lu.solve(square, b:reshape {b:numel()}):reshape {unpack(a.shape, b.ndim + 1)}
end

-- ---- Products ----

---The product of matrices, in the order that takes the fewest operations. The first and the last may be vectors.
---@param tensors dt.Tensor[]
---@return dt.Tensor
function linalg.multi_dot(tensors)
  local count, list = checks.list("linalg", "the tensors", tensors), {}
  if count < 2 then refuse("needs 2 tensors or more, but got %d", count) end
  for i = 1, count do
    local x = tensor(tensors[i])
    list[i] = x.ndim == 1 and (i == 1 and x:unsqueeze(0) or i == count and x:unsqueeze(1)) or x
    if list[i].ndim ~= 2 then refuse("tensor %d must be a matrix, not of shape %s", i, x.shape) end
  end
  local result = product(list)
  result = tensors[count].ndim == 1 and result:squeeze(1) or result
  return tensors[1].ndim == 1 and result:squeeze(0) or result
end

---The dot products of vectors along a dim, with broadcasting.
---@param x dt.Tensor
---@param y dt.Tensor
---@param options? {dim: integer?} by default the last
---@return dt.Tensor
function linalg.vecdot(x, y, options)
  local terms = (tensor(x).dtype == "complex64" and x:conj() or x) * tensor(y)
  return terms:sum(optional({"dim", dim = -1}, options)):to(terms.dtype)
end

---The cross products of vectors of size 3 along a dim. The other dims broadcast.
---@param x dt.Tensor
---@param y dt.Tensor
---@param options? {dim: integer?} by default the last
---@return dt.Tensor
function linalg.cross(x, y, options)
  local dim = checks.dim("linalg", optional({"dim", dim = -1}, options), tensor(x).ndim)
  if tensor(y).ndim ~= x.ndim or x:size(dim) ~= 3 or y:size(dim) ~= 3 then
    refuse("shapes %s and %s need equally many dims, and size 3 in dim %d", x.shape, y.shape, dim)
  end
  local function rolled(v, by) return ops.cat({v:slice(dim, by, 3), v:slice(dim, 0, by)}, dim) end
  return rolled(x, 1) * rolled(y, 2) - rolled(x, 2) * rolled(y, 1)
end

---The Vandermonde matrix, whose columns are the powers 0 to N - 1 of a vector.
---@param x dt.Tensor [..., n]
---@param options? {N: integer?} by default n
---@return dt.Tensor
function linalg.vander(x, options)
  x = tensor(x).ndim == 0 and x:unsqueeze(0) or x
  local count = checks.integer("linalg", "N", optional({"N", N = x:size(-1)}, options))
  if count < 0 then refuse("N cannot be negative, got %d", count) end
  return x:unsqueeze(-1):pow(factories.arange(0, count, target.beside(x, "int64")))
end

return linalg
