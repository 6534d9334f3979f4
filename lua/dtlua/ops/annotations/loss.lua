---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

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

---@class dt.ops.MseLossOptions
---@field reduction? "mean"|"sum"|"none" default "mean"

---The squared differences. One operand may broadcast to the other's shape.
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.MseLossOptions
---@return dt.Tensor
function ops.mse_loss(a, b, options) end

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
