-- `attention` as PyTorch's functions spell it.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local lists = require "dtlua.ops.lists"
local functions = require("dtlua.ops").functions

---@class dt.AttentionOps
local ops = {}

-- `composite` puts the op's name in its place.
local OP = "op"

local function flag(options, name, default)
  return checks.typed(OP, name, options[name], "boolean", default)
end

-- ---- scaled_dot_product_attention ----

---@class dt.ScaledDotProductOptions
---@field attn_mask? dt.Tensor bools that allow, or floats to add
---@field dropout_p? number the share of the weights to drop
---@field is_causal? boolean query i sees the keys up to i. Unlike `causal`, this aligns to the first key.
---@field scale? number by default 1 / sqrt(dim)
---@field enable_gqa? boolean whether the keys and values may have fewer heads

local SCALED_OPTIONS = { "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa" }

local function leading_shape(x, count)
  return { unpack(x.shape, 1, x.ndim - count) }
end

---[..., heads, time, dim] as 4 dims, where "..." is expanded to `batch`.
local function with_one_batch_dim(x, batch, heads)
  while x.ndim < 3 do x = x:unsqueeze(0) end
  local shape = { unpack(batch) }
  shape[#batch + 1], shape[#batch + 2], shape[#batch + 3] = heads or -1, -1, -1
  x = x:expand(shape)
  return #batch == 0 and x:unsqueeze(0) or x:flatten(0, #batch - 1)
end

local function heads_of(x)
  return x.ndim > 2 and x:size(-3) or 1
end

---The keys, values and mask under which `causal`, if that is then true, aligns to the first key.
local function aligned_to_first_key(q, k, v)
  local queries, keys = q:size(-2), k:size(-2)
  if queries > keys then return k, v, q:new_ones({ queries, keys }, { dtype = "bool" }):tril(), false end
  return k:slice(-2, 0, queries), v:slice(-2, 0, queries), nil, true
end

---`attention` with PyTorch's names and meanings, on [..., heads, time, dim]. The leading dims broadcast.
---@param q dt.Tensor
---@param k dt.Tensor
---@param v dt.Tensor
---@param options? dt.ScaledDotProductOptions
---@return dt.Tensor
function ops.scaled_dot_product_attention(q, k, v, options)
  options = checks.options(OP, options, SCALED_OPTIONS)
  if math.min(handles.info(OP, q).ndim, handles.info(OP, k).ndim, handles.info(OP, v).ndim) < 2
    or k:size(-2) ~= v:size(-2) then
    errors.raise(OP, "needs [..., time, dim], with a value for each key, not shapes %s, %s and %s", q.shape,
      k.shape, v.shape)
  end
  local mask, causal = options.attn_mask, flag(options, "is_causal", false)
  if mask and handles.of(OP, mask) and causal then errors.raise(OP, "takes attn_mask or is_causal, but not both") end
  if causal then k, v, mask, causal = aligned_to_first_key(q, k, v) end
  local shared_heads = lists.broadcast_shapes(heads_of(k), heads_of(v))[1]
  local heads = heads_of(q) == 1 and shared_heads or heads_of(q)
  if not flag(options, "enable_gqa", false) and shared_heads ~= heads and shared_heads ~= 1 then
    errors.raise(OP, "the queries have %d heads, but the keys have %d; set enable_gqa", heads, shared_heads)
  end
  local batch = lists.broadcast_shapes(leading_shape(q, 3), leading_shape(k, 3), leading_shape(v, 3))
  local result = functions.attention(with_one_batch_dim(q, batch, heads), with_one_batch_dim(k, batch, shared_heads),
    with_one_batch_dim(v, batch, shared_heads), {
      mask = mask and #batch > 1 and mask.ndim > 3 and with_one_batch_dim(mask, batch) or mask,
      causal = causal, scale = options.scale, dropout_p = options.dropout_p,
    })
  if #batch > 0 then return result:unflatten(0, batch) end
  return result:squeeze(math.max(q.ndim, k.ndim, v.ndim) == 2 and { 0, 1 } or 0)
end

-- ---- multi_head_attention_forward ----

---@class dt.MultiHeadOptions
---@field training? boolean whether dropout applies; default true
---@field key_padding_mask? dt.Tensor [batch, keys]: bools that hide, or floats to add
---@field attn_mask? dt.Tensor the same, as [queries, keys] or [batch * heads, queries, keys]
---@field is_causal? boolean says that `attn_mask` is the causal mask
---@field need_weights? boolean default true. Without the weights, memory is linear in the length.
---@field average_attn_weights? boolean over the heads; default true
---@field use_separate_proj_weight? boolean whether the next three take the place of `in_proj_weight`
---@field q_proj_weight? dt.Tensor
---@field k_proj_weight? dt.Tensor
---@field v_proj_weight? dt.Tensor

local MULTI_HEAD_OPTIONS = {
  "training", "key_padding_mask", "attn_mask", "is_causal", "need_weights", "average_attn_weights",
  "use_separate_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight",
}

local function check_shape(what, x, ...)
  handles.of(OP, x)
  local allowed = {}
  for i, shape in ipairs { ... } do
    allowed[i] = checks.shape_text(shape)
    if allowed[i] == tostring(x.shape) then return x end
  end
  errors.raise(OP, "%s must have shape %s, not %s", what, table.concat(allowed, " or "), x.shape)
end

local function as_floats(mask, dtype)
  if mask.dtype:find "float" then return mask:to(dtype) end
  if mask.dtype ~= "bool" then errors.raise(OP, "a mask must be bool or floats, not %s", mask.dtype) end
  return mask:new_zeros(mask.shape, { dtype = dtype }):masked_fill(mask, -math.huge)
end

---Both masks as floats to add to [batch, heads, queries, keys + extra]. No mask hides the extra keys.
local function joint_mask(options, q, keys, extra, is_batched)
  local batch, heads, queries = unpack(q.shape)
  local mask, padding = options.attn_mask, options.key_padding_mask
  if mask then
    mask = as_floats(check_shape("attn_mask", mask, { queries, keys }, { batch * heads, queries, keys }), q.dtype)
    mask = mask.ndim == 3 and mask:unflatten(0, { batch, heads }) or mask
  elseif flag(options, "is_causal", false) then
    errors.raise(OP, "is_causal only describes attn_mask, so give that too")
  end
  if padding then
    padding = check_shape("key_padding_mask", padding, is_batched and { batch, keys } or { keys })
    padding = as_floats(padding, q.dtype):reshape(batch, 1, 1, keys)
    mask = mask and mask + padding or padding
  end
  if not mask or extra == 0 then return mask end
  local shape = mask.shape
  shape[#shape] = extra
  return functions.cat({ mask, mask:new_zeros(shape) }, -1)
end

---[time, batch, width] with one more step, which is `row` for each sequence.
local function with_step(x, row)
  return functions.cat({ x, row:expand(1, x:size(1), x:size(2)) }, 0)
end

local function project(inputs, weight, bias, width, options)
  local weights = flag(options, "use_separate_proj_weight", false)
    and { options.q_proj_weight, options.k_proj_weight, options.v_proj_weight }
    or check_shape("in_proj_weight", weight, { 3 * width, width }):split(width)
  local biases = bias and check_shape("in_proj_bias", bias, { 3 * width }):split(width) or {}
  for i, x in ipairs(inputs) do
    inputs[i] = functions.linear(x.ndim == 2 and x:unsqueeze(1) or x, weights[i], biases[i])
  end
  return unpack(inputs)
end

local function attend(q, k, v, mask, dropout_p, options)
  if not flag(options, "need_weights", true) then
    return functions.attention(q, k, v, { mask = mask, dropout_p = dropout_p }), nil
  end
  local scores = (q / math.sqrt(q:size(-1))):matmul(k.mT)
  local weights = (mask and scores + mask or scores):softmax(-1)
  weights = dropout_p > 0 and weights:dropout(dropout_p) or weights
  return weights:matmul(v), flag(options, "average_attn_weights", true) and weights:mean(1) or weights
end

local function check_inputs(query, key, value, width, heads)
  local ndim = handles.info(OP, query).ndim
  if ndim < 2 or ndim > 3 or query:size(-1) ~= checks.integer(OP, "the width", width) then
    errors.raise(OP, "the query must be [time, batch, %s] or [time, %s], not %s", width, width, query.shape)
  elseif checks.integer(OP, "the number of heads", heads) < 1 or width % heads ~= 0 then
    errors.raise(OP, "a width of %d does not cut into %d heads", width, heads)
  elseif handles.info(OP, key).ndim ~= ndim or handles.info(OP, value).ndim ~= ndim or key:size(0) ~= value:size(0)
    or ndim == 3 and (key:size(1) ~= query:size(1) or value:size(1) ~= query:size(1)) then
    errors.raise(OP, "the query, key and value must have one batch size, and there must be a value for each key, "
      .. "but the shapes are %s, %s and %s", query.shape, key.shape, value.shape)
  end
end

---What `dt.nn.MultiheadAttention` computes: projections, attention with several heads, and a last projection.
---@param query dt.Tensor [time, batch, width], or with no batch dim
---@param key dt.Tensor
---@param value dt.Tensor
---@param width integer
---@param heads integer
---@param in_weight dt.Tensor|false [3 * width, width], for queries, keys and values
---@param in_bias dt.Tensor|false
---@param bias_k dt.Tensor|false [1, 1, width]: one more key
---@param bias_v dt.Tensor|false its value
---@param add_zero_attn boolean whether to add a key and a value of zeros
---@param dropout_p number
---@param out_weight dt.Tensor|false false leaves the last projection out
---@param out_bias dt.Tensor|false
---@param options? dt.MultiHeadOptions
---@return dt.Tensor result
---@return dt.Tensor? weights [batch, queries, keys]
function ops.multi_head_attention_forward(query, key, value, width, heads, in_weight, in_bias, bias_k, bias_v,
  add_zero_attn, dropout_p, out_weight, out_bias, options, ...)
  checks.no_more(OP, ...)
  options = checks.options(OP, options, MULTI_HEAD_OPTIONS)
  check_inputs(query, key, value, width, heads)
  local q, k, v = project({ query, key, value }, in_weight, in_bias, width, options)
  if bias_k or bias_v then
    k = with_step(k, check_shape("bias_k", bias_k, { 1, 1, width }, { width }))
    v = with_step(v, check_shape("bias_v", bias_v, { 1, 1, width }, { width }))
  end
  if checks.typed(OP, "add_zero_attn", add_zero_attn, "boolean") then
    k, v = with_step(k, k:new_zeros {}), with_step(v, v:new_zeros {})
  end
  local function by_head(x) return x:unflatten(2, { heads, -1 }):permute(1, 2, 0, 3) end
  q = by_head(q)
  local mask = joint_mask(options, q, key:size(0), k:size(0) - key:size(0), query.ndim == 3)
  dropout_p = checks.typed(OP, "dropout_p", dropout_p, "number") * (flag(options, "training", true) and 1 or 0)
  local result, weights = attend(q, by_head(k), by_head(v), mask, dropout_p, options)
  result = result:permute({ 2, 0, 1, 3 }):flatten(2)
  if out_weight ~= false or out_bias then
    result = functions.linear(result, out_weight --[[@as dt.Tensor]], out_bias)
  end
  if query.ndim == 3 then return result, weights end
  return result:squeeze(1), weights and weights:squeeze(0)
end

return composite(ops)
