-- Attention's options in every layout, and context parallelism.

local attention = require "spec.support.attention"
local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, R = dt.Shard, dt.Replicate()
local RANKS = dt.world_size()

-- The sizes are batch, heads, groups, queries and keys.
local CASES = {
  {sizes = {2, 3, 1, 13, 13}, causal = true, return_lse = true},
  {sizes = {1, 4, 2, 11, 11}, window = 3, dropout_p = 0.3},
  {sizes = {2, 12, 12, 5, 9}, documents = attention.documents(2, 9, {4, 1, 2}), dtype = "float64"},
  {sizes = {2, 2, 1, 7, 10}, mask = {2, 1, 7, 10}, length = 8, causal = true, tensors = true, scale = 0.4},
  {sizes = {2, 4, 2, 6, 9}, mask = {4, 1, 9, dtype = "float32"}, dropout_p = 0.5, return_lse = true},
  {sizes = {1, 2, 1, 9, 2}, causal = true, dtype = "bfloat16"},
  {sizes = {1, 6, 2, 1, 7}, window = 4, dtype = "float16"},
}

local function received_by(fn)
  local before = dt.comm_stats().bytes_received
  fn()
  return dt.comm_stats().bytes_received - before
end

local function heads(count, time, placement)
  return dt.randn({1, count, time, 4}, {placements = {placement or S(2)}, requires_grad = true})
end

describe("attention", function()
  local proportions = {}
  for rank = 1, RANKS do proportions[rank] = rank == 2 and 0 or rank end

  for _, cut in ipairs {S(2), dt.StridedShard(2, 3), S(2, {sizes = proportions})} do
    it("equals the textbook's, and is laid out as q, with the sequence in " .. tostring(cut), function()
      for _, case in ipairs(CASES) do
        local out = attention.check(case, dt.mesh(), {q = {cut}, documents = {S(1)}})
        local like = dt.zeros(out.shape, {placements = {cut}})
        assert.same(like:to_local().shape, out:detach():to_local().shape)
      end
    end)
  end

  it("equals the textbook's when the keys are not cut as the queries are", function()
    local layouts = {{q = {S(2)}, k = {R}}, {q = {R}, k = {S(2)}}, {q = {S(1)}, mask = {S(0)}}, {q = {S(0)}}}
    for i, case in ipairs(CASES) do
      attention.check(case, dt.mesh(), layouts[i % #layouts + 1])
      attention.check(case, dt.mesh(), layouts[1])
    end
  end)

  expect.on_mesh(it, {2, 2}, "cuts the sequence beside the batch or the heads, or on two axes", function(mesh)
    for i, q in ipairs {{S(0), S(2)}, {S(2), S(1)}, {S(1), S(2)}, {S(2), S(2)}, {dt.Partial(), S(2)}} do
      for _, case in ipairs {CASES[i], CASES[i + 2], {sizes = {2, 8, 4, 9, 9}, causal = true}} do
        attention.check(case, mesh, {q = q})
      end
    end
  end)

  expect.on_mesh(it, {4}, "runs a ring in each stage of a pipeline", function()
    local mesh = dt.mesh({2, 2}, {names = {"pp", "cp"}})
    local first, second = mesh:select("pp", 0), mesh:select("pp", 1)
    local function stage(h)
      h = h.mesh and h:redistribute {S(2)} or h
      return dt.attention(h, h:slice(1, 0, 1), h:slice(1, 1, 2), {causal = true})
    end
    local x, target = dt.randn({4, 3, 9, 4}, {requires_grad = true}), dt.randn {4, 3, 9, 4}
    dt.mse_loss(stage(stage(x)), target):backward()
    local cut = dt.distribute_tensor(x:detach(), first, {S(2)}):requires_grad_()
    dt.pipeline({{stage, mesh = first}, {stage, mesh = second}}, {microbatches = 2, loss = dt.mse_loss})
      :step(cut, dt.distribute_tensor(target, second, {S(2)}))
    if first:coordinate() then assert.is_true((cut.grad:full_tensor() - x.grad):abs():max():item() < 1e-6) end
  end)

  it("drops the same weights when it is recomputed", function()
    attention.check(CASES[5], dt.mesh(), {q = {S(2)}}, dt.recompute)
  end)

  it("draws and runs its ring again in each replay", function()
    local function step(q, k)
      q, k = q:detach():requires_grad_(), k:detach():requires_grad_()
      dt.attention(q, k, k, {causal = true, dropout_p = 0.5}):pow(2):sum():backward()
      return q.grad, k.grad
    end
    local function three_steps(fn)
      dt.manual_seed(1)
      local grads = {}
      for i = 1, 3 do
        local of_q, of_k = fn(heads(4, 10):detach(), heads(2, 10):detach())
        grads[i] = {of_q:tolist(), of_k:tolist()}
      end
      return grads
    end
    local program = dt.capture(step)
    assert.same(three_steps(step), three_steps(program))
    assert.equal(1, program.recordings)
    -- Backward repeats the hops, since keeping forward's would keep the whole sequence.
    local q, k = heads(3, 10):detach(), heads(1, 10):detach()
    local function ring(keys)
      keys = keys:clone():requires_grad_()
      dt.attention(q, keys, keys * 2):backward(q)
      return keys.grad
    end
    program = dt.capture(ring)
    program(k)
    assert.equal(received_by(function() ring(k) end), received_by(function() program(k) end))
  end)

  it("stripes a long causal sequence, and gives what whole heads give #cpu", function()
    local q, k = heads(1, 2050), heads(1, 2050)
    local options = {causal = true, documents = dt.tensor(attention.documents(1, 2050, {300, 90}), {placements = {R}})
      :to("int64")}
    local function run(placement)
      local keys = k:redistribute {placement}
      local out = dt.attention(q:redistribute {placement}, keys, keys, options)
      q.grad, k.grad = nil, nil
      out:pow(2):sum():backward()
      return dt.cat {out:detach():full_tensor(), q.grad:full_tensor(), k.grad:full_tensor()}
    end
    assert.is_true((run(R) - run(S(2))):abs():max():item() < 1e-3)
  end)

  it("gives the mean where a float mask dwarfs all of a query's scores", function()
    local q, v = heads(1, 6), heads(1, 6)
    local out = dt.attention(q, q, v, {mask = dt.full({6}, -3e38, {placements = {R}})})
    out:sum():backward()
    assert.is_true((out - v:mean(2, {keepdim = true})):abs():max():item() < 1e-6)
    assert.is_true((v.grad - 1):abs():max():item() < 1e-6)
  end)
end)

describe("context parallelism", function()
  local TIME, ROW_BYTES = 8 * RANKS, 4 * 4

  it("exchanges to heads where they divide", function()
    local q, k = heads(2 * RANKS, TIME), heads(RANKS, TIME)
    -- From each other rank come 8 tokens of two heads of q and of the result, and of one head of k and of v.
    assert.equal((RANKS - 1) * 8 * 6 * ROW_BYTES, received_by(function() dt.attention(q, k, k) end))
  end)

  it("sends only the keys and values round a ring, and in backward their gradients too", function()
    local q, k, out = heads(5, TIME), heads(1, TIME), nil
    local hop = 2 * 8 * ROW_BYTES
    assert.equal((RANKS - 1) * hop, received_by(function() out = dt.attention(q, k, k) end))
    assert.equal(2 * (RANKS - 1) * hop, received_by(function() out:backward(out:detach()) end))
  end)

  it("leaves out the hops that a window hides", function()
    local q, k = heads(5, TIME), heads(1, TIME)
    assert.equal(0, received_by(function() dt.attention(q, k, k, {window = 1}) end))
    assert.equal(math.min(RANKS - 1, 1) * 2 * 8 * ROW_BYTES,
      received_by(function() dt.attention(q, k, k, {window = 9}) end))
  end)
end)
