---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---The rows of `weight` that the ids name.
---@param ids dt.Tensor
---@param weight dt.Tensor [count, width]
---@return dt.Tensor
function ops.embedding(ids, weight) end

---For a matrix and dim 1, result[i][j] is x[i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@return dt.Tensor
function ops.gather(x, dim, ids) end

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

---For a matrix and dim 1, a copy of x with each source[i][j] added to its element [i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@return dt.Tensor
function ops.scatter_add(x, dim, ids, source) end
