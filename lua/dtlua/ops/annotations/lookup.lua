---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---The indices of the elements that are not 0, as [count, ndim] in row-major order.
---@param x dt.Tensor
---@return dt.Tensor
function ops.argwhere(x) end

---@class dt.ops.EmbeddingOptions
---@field padding_idx? integer a row that gets no gradient
---@field max_norm? number rows that are looked up are first scaled down to this norm, in place
---@field norm_type? number the p of that norm; default 2
---@field scale_grad_by_freq? boolean whether a row's gradient is divided by the number of its ids
---@field sparse? boolean changes nothing: gradients are dense

---The rows of `weight` that the ids name.
---@param ids dt.Tensor
---@param weight dt.Tensor [count, width]
---@param padding_idx? integer a row that gets no gradient
---@param options? dt.ops.EmbeddingOptions
---@return dt.Tensor
function ops.embedding(ids, weight, padding_idx, options) end

---For a matrix and dim 1, result[i][j] is x[i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@return dt.Tensor
function ops.gather(x, dim, ids) end

---@class dt.ops.IndexAddOptions
---@field alpha? number default 1

---A copy of x with slice i of the source, times alpha, added to slice ids[i].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@param source dt.Tensor
---@param options? dt.ops.IndexAddOptions
---@return dt.Tensor
function ops.index_add(x, dim, ids, source, options) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@param source dt.Tensor
---@param options? dt.ops.IndexAddOptions
---@return dt.Tensor
function ops.index_add_(x, dim, ids, source, options) end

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

---A copy of x with the value in the slices that the ids name.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@param value dt.Operand
---@return dt.Tensor
function ops.index_fill(x, dim, ids, value) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@param value dt.Operand
---@return dt.Tensor
function ops.index_fill_(x, dim, ids, value) end

---@class dt.ops.IndexReduceOptions
---@field include_self? boolean whether x's own value counts where an id names it; default true

---Like index_add, with any reduction.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@param source dt.Tensor
---@param reduce "sum"|"prod"|"mean"|"amax"|"amin" default "sum"
---@param options? dt.ops.IndexReduceOptions
---@return dt.Tensor
function ops.index_reduce(x, dim, ids, source, reduce, options) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@param source dt.Tensor
---@param reduce "sum"|"prod"|"mean"|"amax"|"amin" default "sum"
---@param options? dt.ops.IndexReduceOptions
---@return dt.Tensor
function ops.index_reduce_(x, dim, ids, source, reduce, options) end

---The slices of a dim that the ids name, in their order.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@return dt.Tensor
function ops.index_select(x, dim, ids) end

---A copy of x with the source's first elements, in row-major order, where the mask is true.
---@param x dt.Tensor
---@param mask dt.Tensor
---@param source dt.Tensor
---@return dt.Tensor
function ops.masked_scatter(x, mask, source) end

---@param x dt.Tensor
---@param mask dt.Tensor
---@param source dt.Tensor
---@return dt.Tensor
function ops.masked_scatter_(x, mask, source) end

---The elements where the mask is true, as a vector in row-major order. The two broadcast.
---@param x dt.Tensor
---@param mask dt.Tensor
---@return dt.Tensor
function ops.masked_select(x, mask) end

---@class dt.ops.OneHotOptions
---@field num_classes? integer -1 stands for the largest id + 1; default -1

---Adds a last dim that has 1 at each id and 0 elsewhere, as int64.
---@param ids dt.Tensor
---@param num_classes? integer -1 stands for the largest id + 1; default -1
---@param options? dt.ops.OneHotOptions
---@return dt.Tensor
function ops.one_hot(ids, num_classes, options) end

---@class dt.ops.PutOptions
---@field accumulate? boolean whether to add

---A copy of x with the source at the row-major indices `ids`. The last one wins.
---@param x dt.Tensor
---@param ids dt.Tensor
---@param source dt.Tensor
---@param accumulate? boolean whether to add
---@param options? dt.ops.PutOptions
---@return dt.Tensor
function ops.put(x, ids, source, accumulate, options) end

---@param x dt.Tensor
---@param ids dt.Tensor
---@param source dt.Tensor
---@param accumulate? boolean whether to add
---@param options? dt.ops.PutOptions
---@return dt.Tensor
function ops.put_(x, ids, source, accumulate, options) end

---@class dt.ops.RepeatInterleaveOptions
---@field dim? integer
---@field output_size? integer their sum, with which it can be captured

---Repeats each slice of a dim, or each element if there is no dim. With x alone, index i is repeated x[i] times.
---@param x dt.Tensor
---@param repeats? dt.Operand|false one count, or one for each
---@param dim? integer
---@param options? dt.ops.RepeatInterleaveOptions
---@return dt.Tensor
function ops.repeat_interleave(x, repeats, dim, options) end

---@class dt.ops.ScatterOptions
---@field reduce? "none"|"add"|"multiply" default "none"

---For a matrix and dim 1, a copy of x with each source[i][j] written to its element [i][ids[i][j]]. If ids repeat, the
---last wins.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Operand a tensor, or one value for all the ids
---@param options? dt.ops.ScatterOptions
---@return dt.Tensor
function ops.scatter(x, dim, ids, source, options) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Operand a tensor, or one value for all the ids
---@param options? dt.ops.ScatterOptions
---@return dt.Tensor
function ops.scatter_(x, dim, ids, source, options) end

---For a matrix and dim 1, a copy of x with each source[i][j] added to its element [i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@return dt.Tensor
function ops.scatter_add(x, dim, ids, source) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@return dt.Tensor
function ops.scatter_add_(x, dim, ids, source) end

---@class dt.ops.ScatterReduceOptions
---@field include_self? boolean whether x's own value counts where an id names it; default true

---Like scatter, but the values that meet at an element are reduced.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@param reduce "sum"|"prod"|"mean"|"amax"|"amin" default "sum"
---@param options? dt.ops.ScatterReduceOptions
---@return dt.Tensor
function ops.scatter_reduce(x, dim, ids, source, reduce, options) end

---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@param reduce "sum"|"prod"|"mean"|"amax"|"amin" default "sum"
---@param options? dt.ops.ScatterReduceOptions
---@return dt.Tensor
function ops.scatter_reduce_(x, dim, ids, source, reduce, options) end

---The elements that the ids name by their row-major index, in the shape of the ids.
---@param x dt.Tensor
---@param ids dt.Tensor
---@return dt.Tensor
function ops.take(x, ids) end

---@class dt.ops.TakeAlongDimOptions
---@field dim? integer

---Like gather, but x and the ids broadcast in the other dims. With no dim, both are flattened.
---@param x dt.Tensor
---@param ids dt.Tensor
---@param dim? integer
---@param options? dt.ops.TakeAlongDimOptions
---@return dt.Tensor
function ops.take_along_dim(x, ids, dim, options) end
