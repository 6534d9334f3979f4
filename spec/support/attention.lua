-- Checks dt.attention, in any layout, against its textbook formula in float64 on one rank.

local dt = require "dtlua"

local attention = {}

local TOLERANCES = {float64 = 1e-11, float32 = 2e-5, float16 = 4e-3, bfloat16 = 3e-2}

--- [batch, 1, queries, keys]: whether the positions and the documents let a query see a key.
local function find_seen(case, queries, keys)
  local length = case.length or keys
  local key, own = dt.arange(0, keys):to("int64"), dt.arange(0, queries):to("int64"):unsqueeze(1) + (length - queries)
  local seen = key:lt(length):expand(1, 1, queries, keys)
  if case.causal or case.window then seen = seen:logical_and(key:le(own)) end
  if case.window then seen = seen:logical_and(key:gt(own - case.window)) end
  if case.documents then
    local ids = dt.tensor(case.documents, {dtype = "int64"}):unsqueeze(1)
    local of_queries = ids:index_select(2, own:flatten():clamp(0, keys)):unsqueeze(3)
    seen = seen:logical_and(of_queries:eq(ids:unsqueeze(2))):logical_and(own:ge(0))
  end
  return seen
end

local function for_each_head(x, heads)
  local b, g, s, d = unpack(x.shape)
  return x:unsqueeze(2):expand(b, g, heads / g, s, d):reshape(b, heads, s, d)
end

local function textbook(case, q, k, v, mask)
  local heads = q.shape[2]
  local scores = q:matmul(for_each_head(k, heads):transpose(2, 3)) * (case.scale or q.shape[4] ^ -0.5)
  local seen = find_seen(case, q.shape[3], k.shape[3])
  if mask and mask.dtype == "bool" then seen = seen:logical_and(mask) elseif mask then scores = scores + mask end
  local sees = seen:any(3, {keepdim = true})
  scores = dt.where(sees, dt.where(seen, scores, -math.huge), 0)
  local weights = dt.where(sees, scores:softmax(3), 0)
  if case.dropout_p then weights = dt.dropout(weights, case.dropout_p) end
  return weights:matmul(for_each_head(v, heads)), dt.where(sees:squeeze(3), scores:logsumexp(3), -math.huge)
end

--- A mask is given as its shape, and its dtype if that is not bool.
local function make_inputs(case)
  local b, h, g, t, s, d, e = unpack(case.sizes)
  local options = {dtype = case.dtype or "float32"}
  local inputs = {dt.randn({b, h, t, d or 4}, options), dt.randn({b, g, s, d or 4}, options),
    dt.randn({b, g, s, e or 3}, options)}
  if case.mask then
    local values = dt.randn({unpack(case.mask)})
    inputs[4] = case.mask.dtype and values:to(case.mask.dtype) or values:gt(-0.5)
  end
  return inputs, dt.randn({b, h, t, e or 3}, options), dt.randn({b, h, t}, options)
end

--- Gives the result, the logsumexp, and the gradients of a loss that weighs both.
local function run(case, attend, inputs, of_out, of_lse)
  for _, input in ipairs(inputs) do input:requires_grad_(input.dtype ~= "bool") end
  dt.manual_seed(5)
  local out, lse = attend(case, unpack(inputs))
  local loss = (out * of_out):sum()
  if case.return_lse then loss = loss + (dt.where(lse:eq(-math.huge), 0, lse) * of_lse):sum() end
  loss:backward()
  return {out = out, lse = case.return_lse and lse or nil, q = inputs[1].grad, k = inputs[2].grad,
    v = inputs[3].grad, mask = inputs[4] and inputs[4].grad}
end

local function assert_close(name, expected, actual, tolerance)
  actual = actual:full_tensor():detach():to("float64")
  assert(table.concat(expected.shape, " ") == table.concat(actual.shape, " "), name .. " has another shape")
  local close = expected:eq(actual):logical_or((expected - actual):abs():le((expected:abs() + 1) * tolerance))
  assert(close:all():item(), name .. " differs from the textbook's")
end

--- `case` has attention's options, a `dtype`, and `sizes`: batch, heads, groups, queries, keys and perhaps the two
--- widths. `layout` has the placements of `q`, and of `k`, `mask` and `documents` if those differ or are cut.
--- `wrap` may put the call inside another function. Gives the result.
function attention.check(case, mesh, layout, wrap)
  dt.manual_seed(7)
  local inputs, of_out, of_lse = make_inputs(case)
  local function place(x, placements) return dt.distribute_tensor(x, mesh, placements) end
  local wide, placed = {}, {}
  for i, x in ipairs(inputs) do
    wide[i] = x.dtype == "bool" and x or x:to("float64"):clone()
    placed[i] = place(x, i == 4 and layout.mask or i < 4 and (i > 1 and layout.k or layout.q) or nil)
  end
  local expected = run(case, textbook, wide, of_out, of_lse)
  local documents = case.documents and place(dt.tensor(case.documents, {dtype = "int32"}), layout.documents)
  local function attend(q, k, v, mask)
    return dt.attention(q, k, v, {mask = mask, documents = documents, causal = case.causal, window = case.window,
      length = case.length and (case.tensors and dt.tensor(case.length, {dtype = "int64"}) or case.length),
      scale = case.scale and (case.tensors and dt.tensor(case.scale, {dtype = "float64"}) or case.scale),
      dropout_p = case.dropout_p, return_lse = case.return_lse})
  end
  local actual = run(case, function(_, ...) return (wrap or function(f, ...) return f(...) end)(attend, ...) end,
    placed, place(of_out), place(of_lse))
  for _, name in ipairs {"out", "lse", "q", "k", "v", "mask"} do
    if expected[name] then
      assert_close(name, expected[name]:detach(), actual[name], TOLERANCES[case.dtype or "float32"])
    end
  end
  return actual.out
end

--- Ids for each row of a batch, which change after the given numbers of tokens, in turn.
function attention.documents(batch, time, lengths)
  local rows = {}
  for b = 1, batch do
    local row, id = {}, b
    while #row < time do
      for _ = 1, math.min(lengths[id % #lengths + 1], time - #row) do row[#row + 1] = id % 5 end
      id = id + 1
    end
    rows[b] = row
  end
  return rows
end

return attention
