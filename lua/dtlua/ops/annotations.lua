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

---@class dt.ops.AllOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---Whether every element is true or not 0, as bool.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.AllOptions
---@return dt.Tensor
function ops.all(x, dim, options) end

---@class dt.ops.AnyOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---Whether any element is true or not 0, as bool.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.AnyOptions
---@return dt.Tensor
function ops.any(x, dim, options) end

---@class dt.ops.ArgmaxOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The index of the largest element, from 0. Ties go to the lowest.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.ArgmaxOptions
---@return dt.Tensor
function ops.argmax(x, dim, options) end

---@class dt.ops.ArgminOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The index of the smallest element, from 0. Ties go to the lowest.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.ArgminOptions
---@return dt.Tensor
function ops.argmin(x, dim, options) end

---@class dt.ops.AttentionOptions
---@field mask? dt.Tensor|false bools that allow, or floats to add
---@field causal? boolean hides later keys; it aligns to the last key
---@field scale? number|dt.Tensor by default 1 / sqrt(dim)
---@field length? integer|dt.Tensor only this many keys and values are read, as from a KV cache

---Scaled dot-product attention on [batch, heads, time, dim], as flash attention computes it. k and v may have fewer
---heads (GQA).
---@param q dt.Tensor
---@param k dt.Tensor
---@param v dt.Tensor
---@param options? dt.ops.AttentionOptions
---@return dt.Tensor
function ops.attention(q, k, v, options) end

---Joins tensors along a dim.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.cat(list, dim) end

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

---A copy with its own memory, in the same layout.
---@param x dt.Tensor
---@return dt.Tensor
function ops.clone(x) end

---A view of x if its strides are row-major, otherwise a copy whose strides are.
---@param x dt.Tensor
---@return dt.Tensor
function ops.contiguous(x) end

---The cosine, of radians.
---@param x dt.Operand
---@return dt.Tensor
function ops.cos(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.cos_(x) end

---@class dt.ops.CrossEntropyOptions
---@field weight? dt.Tensor|false one per class; the mean divides by the sum of the ids' weights
---@field ignore_index? integer an id that has no loss and does not count in the mean; default -100
---@field reduction? "mean"|"sum"|"none" default "mean"

----log_softmax(logits) at each id. Classes are the last dim, which may be sharded. A reduced loss is replicated.
---@param logits dt.Tensor [..., classes]
---@param ids dt.Tensor [...]
---@param options? dt.ops.CrossEntropyOptions
---@return dt.Tensor
function ops.cross_entropy(logits, ids, options) end

---The running sums along a dim.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.cumsum(x, dim) end

---The quotient, as `x / y`. Integers give a float.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.div(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.div_(x, y) end

---@class dt.ops.DropoutOptions
---@field generator? dt.Generator

---Zeros each element with probability p, and scales the others by 1 / (1 - p).
---@param x dt.Tensor
---@param p? number default 0.5
---@param options? dt.ops.DropoutOptions
---@return dt.Tensor
function ops.dropout(x, p, options) end

---The rows of `weight` that the ids name.
---@param ids dt.Tensor
---@param weight dt.Tensor [count, width]
---@return dt.Tensor
function ops.embedding(ids, weight) end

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

---A view that repeats dims of size 1. -1 keeps a size.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
function ops.expand(x, shape) end

---Merges the dims from `first` to `last`, by default all of them.
---@param x dt.Tensor
---@param first? integer default 0
---@param last? integer default -1
---@return dt.Tensor
function ops.flatten(x, first, last) end

---The largest whole number that is not above x.
---@param x dt.Operand
---@return dt.Tensor
function ops.floor(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.floor_(x) end

---For a matrix and dim 1, result[i][j] is x[i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@return dt.Tensor
function ops.gather(x, dim, ids) end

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

---A copy of x in which slice ids[i] of a dim is slice i of the source. If ids repeat, the last wins. In place, as on a
---KV cache, only those slices are written.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Operand 1-D, or one id as a number or 0-d
---@param source dt.Tensor x's shape, with a slice for each id
---@return dt.Tensor
function ops.index_copy(x, dim, ids, source) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Operand 1-D, or one id as a number or 0-d
---@param source dt.Tensor x's shape, with a slice for each id
---@return dt.Tensor
function ops.index_copy_(x, dim, ids, source) end

---The slices of a dim that the ids name, in their order.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@return dt.Tensor
function ops.index_select(x, dim, ids) end

---Which elements are NaN, as bool.
---@param x dt.Operand
---@return dt.Tensor
function ops.isnan(x) end

---@class dt.ops.LayerNormOptions
---@field eps? number|dt.Tensor default 1e-05

---Gives the last dim mean 0 and variance 1, then multiplies by `weight` and adds `bias`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param options? dt.ops.LayerNormOptions
---@return dt.Tensor
function ops.layer_norm(x, weight, bias, options) end

---Where x <= y, as bool.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.le(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.le_(x, y) end

---x times the transpose of `weight`, plus `bias`.
---@param x dt.Tensor [..., in]
---@param weight dt.Tensor [out, in]
---@param bias? dt.Tensor|false [out]
---@return dt.Tensor
function ops.linear(x, weight, bias) end

---The natural logarithm.
---@param x dt.Operand
---@return dt.Tensor
function ops.log(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.log_(x) end

---The logarithm of `softmax`, without overflow.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.log_softmax(x, dim) end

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

---@class dt.ops.LogsumexpOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---log(sum(exp(x))), without overflow.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.LogsumexpOptions
---@return dt.Tensor
function ops.logsumexp(x, dim, options) end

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

---The matrix product: batched, with broadcasting. A vector counts as a row on the left and a column on the right.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.matmul(a, b) end

---@class dt.ops.MaxOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The largest values, without their indices. NaN wins.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.MaxOptions
---@return dt.Tensor
function ops.max(x, dim, options) end

---The larger of each pair of elements. NaN wins.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.maximum(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.maximum_(x, y) end

---@class dt.ops.MeanOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The mean. Over a sharded dim it does not communicate, and gives a Partial.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.MeanOptions
---@return dt.Tensor
function ops.mean(x, dim, options) end

---@class dt.ops.MinOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The smallest values, without their indices. NaN wins.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.MinOptions
---@return dt.Tensor
function ops.min(x, dim, options) end

---The smaller of each pair of elements. NaN wins.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.minimum(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.minimum_(x, y) end

---@class dt.ops.MseLossOptions
---@field reduction? "mean"|"sum"|"none" default "mean"

---The squared differences. One operand may broadcast to the other's shape.
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.MseLossOptions
---@return dt.Tensor
function ops.mse_loss(a, b, options) end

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

---@class dt.ops.NllLossOptions
---@field weight? dt.Tensor|false one per class; the mean divides by the sum of the ids' weights
---@field ignore_index? integer an id that has no loss and does not count in the mean; default -100
---@field reduction? "mean"|"sum"|"none" default "mean"

----log_probabilities at each id. Classes are the last dim. A reduced loss is replicated.
---@param log_probabilities dt.Tensor [..., classes]
---@param ids dt.Tensor [...]
---@param options? dt.ops.NllLossOptions
---@return dt.Tensor
function ops.nll_loss(log_probabilities, ids, options) end

---@class dt.ops.NormOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field p? number positive, 0 or infinite; default 2

---The p-norm. `x:norm(1)` is the 2-norm along dim 1, and `x:norm{p = 1}` the 1-norm.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.NormOptions
---@return dt.Tensor
function ops.norm(x, dim, options) end

---A view with the dims in this order.
---@param x dt.Tensor
---@param dims integer|integer[]
---@return dt.Tensor
function ops.permute(x, dims) end

---x to the power y, as `x ^ y`.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.pow(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.pow_(x, y) end

---@class dt.ops.ProdOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The product of the elements.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.ProdOptions
---@return dt.Tensor
function ops.prod(x, dim, options) end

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

---A view with another shape. One size may be -1.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
function ops.reshape(x, shape) end

---@class dt.ops.RmsNormOptions
---@field eps? number|dt.Tensor by default the machine epsilon of float32, or of float64 for that dtype

---Divides the last dim by its root mean square, then multiplies by `weight`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param options? dt.ops.RmsNormOptions
---@return dt.Tensor
function ops.rms_norm(x, weight, options) end

---@class dt.ops.RopeOptions
---@field offset? integer|dt.Tensor the first row's position; default 0
---@field theta? number|dt.Tensor default 10000

---Rotary positions on [..., time, dim]. Element j is paired with element j + dim / 2, as in Llama.
---@param x dt.Tensor
---@param options? dt.ops.RopeOptions
---@return dt.Tensor
function ops.rope(x, options) end

---1 / sqrt(x).
---@param x dt.Operand
---@return dt.Tensor
function ops.rsqrt(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.rsqrt_(x) end

---For a matrix and dim 1, a copy of x with each source[i][j] added to its element [i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@return dt.Tensor
function ops.scatter_add(x, dim, ids, source) end

---A view of one index of a dim, without that dim.
---@param x dt.Tensor
---@param dim integer
---@param index integer
---@return dt.Tensor
function ops.select(x, dim, index) end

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

---The half-open range [lo, hi) of a dim. Bounds past the ends are clamped.
---@param x dt.Tensor
---@param dim integer
---@param lo? integer default 0
---@param hi? integer
---@param step? integer default 1
---@return dt.Tensor
function ops.slice(x, dim, lo, hi, step) end

---exp(x), scaled to sum to 1 along a dim. A sharded dim stays sharded.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.softmax(x, dim) end

---@class dt.ops.SortOptions
---@field descending? boolean

---Sorts along a dim. NaN counts as the largest, and equal elements keep their order.
---@param x dt.Tensor
---@param dim? integer default -1
---@param options? dt.ops.SortOptions
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.sort(x, dim, options) end

---The square root.
---@param x dt.Operand
---@return dt.Tensor
function ops.sqrt(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.sqrt_(x) end

---Drops a dim if it has size 1, or by default all such dims.
---@param x dt.Tensor
---@param dim? integer
---@return dt.Tensor
function ops.squeeze(x, dim) end

---Joins tensors along a new dim.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.stack(list, dim) end

---@class dt.ops.StdOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number it divides by the count less this; default 1

---The standard deviation.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.StdOptions
---@return dt.Tensor
function ops.std(x, dim, options) end

---The difference, as `x - y`.
---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.sub(x, y) end

---@param x dt.Operand
---@param y dt.Operand
---@return dt.Tensor
function ops.sub_(x, y) end

---@class dt.ops.SumOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The sum. Over a sharded dim it does not communicate, and gives a Partial.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.SumOptions
---@return dt.Tensor
function ops.sum(x, dim, options) end

---The hyperbolic tangent.
---@param x dt.Operand
---@return dt.Tensor
function ops.tanh(x) end

---@param x dt.Operand
---@return dt.Tensor
function ops.tanh_(x) end

---@class dt.ops.TopkOptions
---@field largest? boolean default true

---The k largest or smallest elements, in order. NaN counts as the largest, and ties go to the lowest index.
---@param x dt.Tensor
---@param k integer
---@param dim? integer default -1
---@param options? dt.ops.TopkOptions
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.topk(x, k, dim, options) end

---A view with two dims swapped.
---@param x dt.Tensor
---@param a integer
---@param b integer
---@return dt.Tensor
function ops.transpose(x, a, b) end

---Zeros above a diagonal of the last two dims.
---@param x dt.Tensor
---@param diagonal? integer default 0
---@return dt.Tensor
function ops.tril(x, diagonal) end

---Zeros below a diagonal of the last two dims.
---@param x dt.Tensor
---@param diagonal? integer default 0
---@return dt.Tensor
function ops.triu(x, diagonal) end

---A view with a new dim of size 1 at this position.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.unsqueeze(x, dim) end

---@class dt.ops.VarOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number it divides by the count less this; default 1

---The variance.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.VarOptions
---@return dt.Tensor
function ops.var(x, dim, options) end

---Takes a where the condition holds, and b elsewhere.
---@param condition dt.Operand
---@param a dt.Operand
---@param b dt.Operand
---@return dt.Tensor
function ops.where(condition, a, b) end
