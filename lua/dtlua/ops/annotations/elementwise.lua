---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---The absolute value.
---@param x dt.Operand
---@return dt.Tensor
function ops.abs(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.abs_(x) end

---The sum, as `x + y`. Like all element-wise ops, it broadcasts and promotes as in PyTorch.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.add(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.add_(x, y) end

---Limits x to [lo, hi]. One bound may be nil.
---@param x dt.Operand
---@param lo? dt.Operand|false
---@param hi? dt.Operand|false
---@return dt.Tensor
function ops.clamp(x, lo, hi) end

---@param x dt.Operand
---@param lo? dt.Operand|false
---@param hi? dt.Operand|false
---@return dt.Tensor
function ops.clamp_(x, lo, hi) end

---The cosine, of radians.
---@param x dt.Operand
---@return dt.Tensor
function ops.cos(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.cos_(x) end

---The quotient, as `x / y`. Integers give a float.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.div(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.div_(x, y) end

---Where x equals y, as bool. `==` on tensors is identity.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.eq(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.eq_(x, y) end

---The error function.
---@param x dt.Operand
---@return dt.Tensor
function ops.erf(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.erf_(x) end

---e to the power x.
---@param x dt.Operand
---@return dt.Tensor
function ops.exp(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.exp_(x) end

---The largest whole number that is not above x.
---@param x dt.Operand
---@return dt.Tensor
function ops.floor(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.floor_(x) end

---Where x >= y, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.ge(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.ge_(x, y) end

---@class dt.ops.GeluOptions
---@field approximate? "none"|"tanh" default "none"

---x times the standard normal distribution function of x, or its tanh approximation.
---@param x dt.Operand
---@param options? dt.ops.GeluOptions
---@return dt.Tensor
function ops.gelu(x, options) end

---@param x dt.Operand
---@param options? dt.ops.GeluOptions
---@return dt.Tensor
function ops.gelu_(x, options) end

---Where x > y, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.gt(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.gt_(x, y) end

---Which elements are NaN, as bool.
---@param x dt.Operand
---@return dt.Tensor
function ops.isnan(x) end

---Where x <= y, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.le(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.le_(x, y) end

---The natural logarithm.
---@param x dt.Operand
---@return dt.Tensor
function ops.log(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.log_(x) end

---Where both are true or not 0, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.logical_and(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.logical_and_(x, y) end

---Which elements are 0 or false, as bool.
---@param x dt.Operand
---@return dt.Tensor
function ops.logical_not(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.logical_not_(x) end

---Where either is true or not 0, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.logical_or(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.logical_or_(x, y) end

---Where x < y, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.lt(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.lt_(x, y) end

---A copy of x with the value where the bool mask is true.
---@param x dt.Operand
---@param mask dt.Operand
---@param value dt.Operand
---@return dt.Tensor
function ops.masked_fill(x, mask, value) end

---@param x dt.Operand
---@param mask dt.Operand
---@param value dt.Operand
---@return dt.Tensor
function ops.masked_fill_(x, mask, value) end

---The larger of each pair of elements. NaN wins.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.maximum(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.maximum_(x, y) end

---The smaller of each pair of elements. NaN wins.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.minimum(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.minimum_(x, y) end

---The element-wise product, as `x * y`.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.mul(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.mul_(x, y) end

---Where x differs from y, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.ne(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.ne_(x, y) end

---The negation, as `-x`.
---@param x dt.Operand
---@return dt.Tensor
function ops.neg(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.neg_(x) end

---x to the power y, as `x ^ y`.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.pow(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.pow_(x, y) end

---The larger of x and 0.
---@param x dt.Operand
---@return dt.Tensor
function ops.relu(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.relu_(x) end

---The remainder with the sign of y, as `x % y`.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.remainder(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.remainder_(x, y) end

---1 / sqrt(x).
---@param x dt.Operand
---@return dt.Tensor
function ops.rsqrt(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.rsqrt_(x) end

---1 / (1 + exp(-x)).
---@param x dt.Operand
---@return dt.Tensor
function ops.sigmoid(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.sigmoid_(x) end

---x * sigmoid(x).
---@param x dt.Operand
---@return dt.Tensor
function ops.silu(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.silu_(x) end

---The sine, of radians.
---@param x dt.Operand
---@return dt.Tensor
function ops.sin(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.sin_(x) end

---The square root.
---@param x dt.Operand
---@return dt.Tensor
function ops.sqrt(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.sqrt_(x) end

---The difference, as `x - y`.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.sub(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.sub_(x, y) end

---The hyperbolic tangent.
---@param x dt.Operand
---@return dt.Tensor
function ops.tanh(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.tanh_(x) end

---Takes a where the condition holds, and b elsewhere.
---@param condition dt.Operand
---@param a dt.Operand
---@param b dt.Operand
---@return dt.Tensor
function ops.where(condition, a, b) end
