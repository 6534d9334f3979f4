---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---The running sums along a dim.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.cumsum(x, dim) end

---@class dt.ops.SortOptions
---@field descending? boolean

---Sorts along a dim. NaN counts as the largest, and equal elements keep their order.
---@param x dt.Tensor
---@param dim? integer default -1
---@param options? dt.ops.SortOptions
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.sort(x, dim, options) end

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
