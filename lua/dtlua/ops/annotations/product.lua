---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---x times the transpose of `weight`, plus `bias`.
---@param x dt.Tensor [..., in]
---@param weight dt.Tensor [out, in]
---@param bias? dt.Tensor|false [out]
---@return dt.Tensor
function ops.linear(x, weight, bias) end

---The matrix product: batched, with broadcasting. A vector counts as a row on the left and a column on the right.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.matmul(a, b) end
