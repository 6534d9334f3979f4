-- Products, lookups and the fused ops of neural networks.

local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local call = require "dtlua.ops.call"
local random = require "dtlua.tensor.random"

---@class dt.NetworkOps
local ops = {}

local NORM_OPTIONS, ATTENTION_OPTIONS, DROPOUT_OPTIONS = { "eps" }, { "causal", "scale", "mask" }, { "generator" }
local ROPE_OPTIONS = { "offset", "theta" }

local along = call.along

---The matrix product: batched, with broadcasting. A vector counts as a row on the left and a column on the right.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.matmul(a, b)
  return call.run("matmul", nil, 2, a, b)
end

---x times the transpose of `weight`, plus `bias`.
---@param x dt.Tensor [..., in]
---@param weight dt.Tensor [out, in]
---@param bias? dt.Tensor|false [out]
---@return dt.Tensor
function ops.linear(x, weight, bias)
  return call.run("linear", nil, bias and 3 or 2, x, weight, bias)
end

---The rows of `weight` that the ids name.
---@param ids dt.Tensor
---@param weight dt.Tensor [count, width]
---@return dt.Tensor
function ops.embedding(ids, weight)
  return call.run("embedding", nil, 2, ids, weight)
end

---The slices of a dim that the ids name, in their order.
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor 1-D
---@return dt.Tensor
function ops.index_select(x, dim, ids)
  return call.run("index_select", along("index_select", dim), 2, x, ids)
end

---For a matrix and dim 1, result[i][j] is x[i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@return dt.Tensor
function ops.gather(x, dim, ids)
  return call.run("gather", along("gather", dim), 2, x, ids)
end

---For a matrix and dim 1, a copy of x with each source[i][j] added to its element [i][ids[i][j]].
---@param x dt.Tensor
---@param dim integer
---@param ids dt.Tensor with as many dims as x
---@param source dt.Tensor
---@return dt.Tensor
function ops.scatter_add(x, dim, ids, source)
  return call.run("scatter_add", along("scatter_add", dim), 3, x, ids, source)
end

---exp(x), scaled to sum to 1 along a dim. A sharded dim stays sharded.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.softmax(x, dim)
  return call.run("softmax", along("softmax", dim), 1, x)
end

---The logarithm of `softmax`, without overflow.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.log_softmax(x, dim)
  return call.run("log_softmax", along("log_softmax", dim), 1, x)
end

local function with_epsilon(op, options, default)
  local attributes = call.attributes()
  attributes.real = checks.typed(op, "eps", checks.options(op, options, NORM_OPTIONS).eps, "number", default)
  if attributes.real < 0 then
    errors.raise(op, "eps cannot be negative")
  end
  return attributes
end

---Gives the last dim mean 0 and variance 1, then multiplies by `weight` and adds `bias`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param options? {eps?: number} default 1e-5
---@return dt.Tensor
function ops.layer_norm(x, weight, bias, options)
  local attributes = with_epsilon("layer_norm", options, 1e-5)
  attributes.flag = bias and not weight and 1 or 0
  return call.run("layer_norm", attributes, 1 + (weight and 1 or 0) + (bias and 1 or 0), x, weight or bias, bias)
end

---Divides the last dim by its root mean square, then multiplies by `weight`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param options? {eps?: number} default: the machine epsilon of float32, or of float64 for that dtype
---@return dt.Tensor
function ops.rms_norm(x, weight, options)
  local double = handles.info("rms_norm", x).dtype == dtypes.codes.float64
  local attributes = with_epsilon("rms_norm", options, double and 2 ^ -52 or 2 ^ -23)
  return call.run("rms_norm", attributes, weight and 2 or 1, x, weight)
end

---Scaled dot-product attention on [batch, heads, time, dim]. k and v may have fewer heads. The causal mask
---aligns to the last key. `mask` holds bools that allow, or floats to add.
---@param q dt.Tensor
---@param k dt.Tensor
---@param v dt.Tensor
---@param options? {causal?: boolean, scale?: number, mask?: dt.Tensor}
---@return dt.Tensor
function ops.attention(q, k, v, options)
  local op = "attention"
  options = checks.options(op, options, ATTENTION_OPTIONS)
  local attributes = call.attributes()
  attributes.flag = checks.typed(op, "causal", options.causal, "boolean", false)
  attributes.real = checks.typed(op, "scale", options.scale, "number", 0 / 0)
  return call.run(op, attributes, options.mask and 4 or 3, q, k, v, options.mask)
end

---Rotary positions on [..., time, dim]. Element j is paired with element j + dim / 2, as in Llama.
---@param x dt.Tensor
---@param options? {offset?: integer, theta?: number} the first row's position (default 0); default 10000
---@return dt.Tensor
function ops.rope(x, options)
  options = checks.options("rope", options, ROPE_OPTIONS)
  local attributes = call.attributes()
  attributes.position = checks.integer("rope", "the offset", options.offset or 0)
  attributes.real = checks.typed("rope", "theta", options.theta, "number", 10000)
  return call.run("rope", attributes, 1, x)
end

---Zeros each element with probability p, and scales the others by 1 / (1 - p).
---@param x dt.Tensor
---@param p? number default 0.5
---@param options? {generator?: dt.Generator}
---@return dt.Tensor
function ops.dropout(x, p, options)
  local attributes = call.attributes()
  attributes.real = checks.typed("dropout", "the probability", p, "number", 0.5)
  attributes.generator = random.stream("dropout", checks.options("dropout", options, DROPOUT_OPTIONS).generator)
  return call.run("dropout", attributes, 1, x)
end

return ops
