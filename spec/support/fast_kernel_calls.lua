-- A script that calls each op that has a fast kernel, and saves the results and gradients to the file arg[1].

local dt = require "dtlua"

local S, R = dt.Shard, dt.Replicate()
local saved = {}
dt.manual_seed(1)

local function whole(value) return dt.tensor(value, {dtype = "int64"}) end

local CALLS = {
  softmax = function(x) return x:softmax(-1) + x:log_softmax(2) end,
  layer_norm = function(x, y) return x:layer_norm(y[{0, 0, 0}], y[{0, 0, 1}], {eps = 0.1}) end,
  rms_norm = function(x, y) return x:rms_norm(y[{0, 0, 0}]) + x:rms_norm(nil, {eps = dt.tensor(0.5)}) end,
  rope = function(x) return x:rope() + x:rope {offset = whole(5), theta = 50} end,
  rope_at = function(x, y)
    local ids = dt.tensor({{0, 1, 200000, 3, 0, 1}}, {dtype = "int32", placements = {R}})
    return x:rope {position_ids = ids, frequencies = y[{0, 1, 0, {0, 3}}]:detach()}
  end,
  attention = function(x, y) return dt.attention(x, y:slice(1, 0, 2), y:slice(1, 2, 4), {causal = true}) end,
  masked_attention = function(x, y) return dt.attention(x, y, y, {mask = y[{0, 0}]:gt(0.5), scale = 0.3}) end,
  packed_attention = function(x, y)
    local documents = dt.tensor({{0, 0, 1, 1, 1, 1}}, {dtype = "int64", placements = {R}})
    local options = {window = 3, documents = documents, dropout_p = 0.25, return_lse = true}
    local out, lse = dt.attention(x, y:slice(1, 0, 1), y:slice(1, 1, 2), options)
    return out + lse:unsqueeze(3)
  end,
  cached_attention = function(x, y)
    return dt.attention(x, y, y * 2, {causal = true, length = whole(4), scale = dt.tensor(0.25)})
  end,
  convolve = function(x, y)
    return dt.conv2d(x, y[{0, {0, 4}, {0, 2}}]:reshape(4, 2, 2, 3), y[{0, {0, 4}, 5, 5}], {padding = 1, groups = 2})
  end,
  depthwise = function(x, y)
    return dt.conv2d(x, y[{0, {0, 4}, {0, 3}, {0, 3}}]:unsqueeze(1), {stride = {2, 1}, padding = 1, groups = 4})
  end,
  rescale = function(x, y) return dt.batch_norm(x, nil, nil, y[{0, {0, 4}, 0, 0}], y[{0, {0, 4}, 0, 1}], true) end,
  scatter = function(x, y)
    local ids = (y:detach():gt(0) * 3 + x:detach():gt(0.5)):to("int32")
    local extremes = x:scatter_reduce(2, ids, y, "amax") + x:scatter_reduce(1, ids % 4, y, "amin")
    return extremes + x:scatter(2, ids, y) + x:scatter_reduce(3, ids, y:tanh(), "prod")
  end,
  linear_cross_entropy = function(x, y)
    local labels = (y:detach():gt(0) * 3):sum(-1) % 4
    return dt.linear_cross_entropy(x, y[{0, 0, {0, 4}}], labels, {reduction = "none"})
  end,
  quantized = function(x, y) -- whole numbers as weights, so that both searches for a scale add without rounding
    local weight, features = (y:detach():reshape(-1):slice(0, 0, 128):reshape(2, 64) * 9):round(), x:reshape(-1)
    local rows = features:slice(0, 0, 128):reshape(2, 64)
    local function product(format)
      local codes, scales = dt.quantize(weight, format)
      return dt.quantized_linear(rows, codes, scales, y[{0, 0, 0, {0, 2}}], {rows = 2})
    end
    local result = dt.cat({product "int8", product "int4", product "int4"}, 1) / 64
    return x.dtype == "float64" and result:to("float32") or result -- in which the sums were taken
  end,
  index_copy = function(x, y)
    local ids = dt.tensor({4, 0, 4}, {dtype = "int32", placements = {R}})
    return x:index_copy(2, ids, y:slice(2, 0, 3)):index_copy_(-1, whole(5), y:slice(3, 0, 1))
  end,
}

for _, dtype in ipairs {"float64", "float32", "bfloat16", "float16"} do
  for _, placement in ipairs {R, S(1), dt.StridedShard(2, 2)} do
    local options = {dtype = dtype, placements = {placement}}
    local x, y = dt.randn({1, 4, 6, 6}, options), dt.randn({1, 4, 6, 6}, options)
    local weights = dt.rand({6}, {placements = {R}})
    for _, name in ipairs(require("spec.support.op_case").option_names(CALLS)) do
      local key = ("%s %s %s "):format(name, dtype, tostring(placement))
      local a, b = x:clone():requires_grad_(), y:clone():requires_grad_()
      local result = CALLS[name](a, b);
      (result * weights):sum():backward()
      saved[key .. "result"], saved[key .. "x.grad"], saved[key .. "y.grad"] = result:detach(), a.grad, b.grad
    end
  end
end

-- A fallback's own ops must not end up in a recording.
local cache = dt.zeros({1, 2, 4, 2}, {placements = {S(1)}})
local step = dt.capture(function(x, position)
  return dt.attention(x, cache:index_copy_(2, position, x:rope {offset = position}), cache, {length = position + 1})
end)
for t = 0, 3 do
  saved["replay " .. t] = step(dt.randn({1, 2, 1, 2}, {placements = {S(1)}}), whole(t))
end
assert(step.recordings == 1)
dt.safetensors.save(arg[1], saved)

-- The fallback of a write in place makes a second tensor, which shows that it ran.
local large = dt.zeros {2 ^ 10, 2 ^ 8}
large:index_copy_(0, 0, dt.ones {1, 2 ^ 8})
dt.print(dt.memory_stats().peak - dt.memory_stats().live >= 2 ^ 20 and "fallback" or "fast")
