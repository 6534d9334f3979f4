---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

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

---@class dt.ops.DropoutOptions
---@field generator? dt.Generator

---Zeros each element with probability p, and scales the others by 1 / (1 - p).
---@param x dt.Tensor
---@param p? number default 0.5
---@param options? dt.ops.DropoutOptions
---@return dt.Tensor
function ops.dropout(x, p, options) end

---@class dt.ops.LayerNormOptions
---@field eps? number|dt.Tensor default 1e-05

---Gives the last dim mean 0 and variance 1, then multiplies by `weight` and adds `bias`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param options? dt.ops.LayerNormOptions
---@return dt.Tensor
function ops.layer_norm(x, weight, bias, options) end

---The logarithm of `softmax`, without overflow.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.log_softmax(x, dim) end

---@class dt.ops.RmsNormOptions
---@field eps? number|dt.Tensor by default the machine epsilon of float32, or of float64 for that dtype

---Divides the last dim by its root mean square, then multiplies by `weight`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param options? dt.ops.RmsNormOptions
---@return dt.Tensor
function ops.rms_norm(x, weight, options) end

---@class dt.ops.RopeOptions
---@field offset? integer|dt.Tensor it is added to every position; default 0
---@field theta? number|dt.Tensor default 10000
---@field position_ids? dt.Tensor|false integers, [time] or [batch, time]; by default 0, 1, 2, ...
---@field frequencies? dt.Tensor|false [dim / 2], in radians per position; it takes the place of theta

---Rotary positions on [..., time, dim]. Element j is paired with element j + dim / 2, as in Llama.
---@param x dt.Tensor
---@param options? dt.ops.RopeOptions
---@return dt.Tensor
function ops.rope(x, options) end

---exp(x), scaled to sum to 1 along a dim. A sharded dim stays sharded.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.softmax(x, dim) end
