---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---Joins tensors along a dim.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.cat(list, dim) end

---Another name for `cat`.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.concat(list, dim) end

---Another name for `cat`.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.concatenate(list, dim) end

---A copy with its own memory, in the same layout.
---@param x dt.Tensor
---@return dt.Tensor
function ops.clone(x) end

---A view of x if its strides are row-major, otherwise a copy whose strides are.
---@param x dt.Tensor
---@return dt.Tensor
function ops.contiguous(x) end

---@class dt.ops.DiagonalOptions
---@field offset? integer above the main diagonal, or below it if negative; default 0
---@field dim1? integer default 0
---@field dim2? integer default 1

---A view of a diagonal of two dims, which go away. It is the last dim of the result.
---@param x dt.Tensor
---@param offset? integer above the main diagonal, or below it if negative; default 0
---@param dim1? integer default 0
---@param dim2? integer default 1
---@param options? dt.ops.DiagonalOptions
---@return dt.Tensor
function ops.diagonal(x, offset, dim1, dim2, options) end

---A view that repeats dims of size 1. -1 keeps a size.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.expand(x, shape) end

---Another name for `expand`.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.broadcast_to(x, shape) end

---Merges the dims from `first` to `last`, by default all of them.
---@param x dt.Tensor
---@param first? integer default 0
---@param last? integer default -1
---@return dt.Tensor
function ops.flatten(x, first, last) end

---A copy with these dims reversed.
---@param x dt.Tensor
---@param dims integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.flip(x, dims) end

---A copy with dim 1 reversed.
---@param x dt.Tensor
---@return dt.Tensor
function ops.fliplr(x) end

---A copy with dim 0 reversed.
---@param x dt.Tensor
---@return dt.Tensor
function ops.flipud(x) end

---A view with the dims in this order.
---@param x dt.Tensor
---@param dims integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.permute(x, dims) end

---A view with another shape. One size may be -1.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.reshape(x, shape) end

---Another name for `reshape`.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.view(x, shape) end

---@class dt.ops.RollOptions
---@field shifts? integer|integer[] one, or a list
---@field dims? integer|integer[] one, or a list; with none, x rolls as if flattened

---A copy with the elements shifted along dims. Those that leave at one end enter at the other.
---@param x dt.Tensor
---@param shifts? integer|integer[] one, or a list
---@param dims? integer|integer[] one, or a list; with none, x rolls as if flattened
---@param options? dt.ops.RollOptions
---@return dt.Tensor
function ops.roll(x, shifts, dims, options) end

---@class dt.ops.Rot90Options
---@field k? integer default 1
---@field dims? integer|integer[] by default {0, 1}

---A copy turned k times by 90 degrees, from the first dim towards the second.
---@param x dt.Tensor
---@param k? integer default 1
---@param dims? integer|integer[] by default {0, 1}
---@param options? dt.ops.Rot90Options
---@return dt.Tensor
function ops.rot90(x, k, dims, options) end

---A view of one index of a dim, without that dim.
---@param x dt.Tensor
---@param dim integer
---@param index integer
---@return dt.Tensor
function ops.select(x, dim, index) end

---The half-open range [lo, hi) of a dim. Bounds past the ends are clamped.
---@param x dt.Tensor
---@param dim integer
---@param lo? integer default 0
---@param hi? integer
---@param step? integer default 1
---@return dt.Tensor
function ops.slice(x, dim, lo, hi, step) end

---Joins tensors along a new dim.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.stack(list, dim) end

---A view with two dims swapped.
---@param x dt.Tensor
---@param a integer
---@param b integer
---@return dt.Tensor
function ops.transpose(x, a, b) end

---Another name for `transpose`.
---@param x dt.Tensor
---@param a integer
---@param b integer
---@return dt.Tensor
function ops.swapaxes(x, a, b) end

---Another name for `transpose`.
---@param x dt.Tensor
---@param a integer
---@param b integer
---@return dt.Tensor
function ops.swapdims(x, a, b) end

---Zeros above a diagonal of the last two dims.
---@param x dt.Tensor
---@param diagonal? integer default 0
---@return dt.Tensor
function ops.tril(x, diagonal) end

---@param x dt.Tensor
---@param diagonal? integer default 0
---@return dt.Tensor
function ops.tril_(x, diagonal) end

---Zeros below a diagonal of the last two dims.
---@param x dt.Tensor
---@param diagonal? integer default 0
---@return dt.Tensor
function ops.triu(x, diagonal) end

---@param x dt.Tensor
---@param diagonal? integer default 0
---@return dt.Tensor
function ops.triu_(x, diagonal) end

---A view with a new dim of size 1 at this position.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.unsqueeze(x, dim) end
