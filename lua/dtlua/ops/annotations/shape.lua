---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---Joins tensors along a dim.
---@param list dt.Tensor[]
---@param dim? integer default 0
---@return dt.Tensor
function ops.cat(list, dim) end

---A copy with its own memory, in the same layout.
---@param x dt.Tensor
---@return dt.Tensor
function ops.clone(x) end

---A view of x if its strides are row-major, otherwise a copy whose strides are.
---@param x dt.Tensor
---@return dt.Tensor
function ops.contiguous(x) end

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

---A view with the dims in this order.
---@param x dt.Tensor
---@param dims integer|integer[]
---@return dt.Tensor
function ops.permute(x, dims) end

---A view with another shape. One size may be -1.
---@param x dt.Tensor
---@param shape integer|integer[]
---@return dt.Tensor
function ops.reshape(x, shape) end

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
