-- What ops on a sharded dim send, forward and backward, and what the gradients of network ops must not.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local R, S, SS, P = dt.Replicate(), dt.Shard, dt.StridedShard, dt.Partial()
local RANKS = dt.world_size()

if RANKS == 1 then return end

-- No number of ranks from 2 to 4 divides the classes.
local ROWS, CLASSES = 12, 1201

local function traffic(fn)
  local before = dt.comm_stats()
  local result = fn()
  local after = dt.comm_stats()
  local bytes = math.max(after.bytes_received - before.bytes_received, after.bytes_sent - before.bytes_sent)
  return {collectives = after.collectives - before.collectives, bytes = bytes}, result
end

local function leaf(shape, placement, dtype)
  return dt.randn(shape, {placements = {placement}, dtype = dtype, requires_grad = true})
end

local function labels(shape, placement)
  return dt.randint(0, CLASSES, shape, {placements = {placement}})
end

-- A gradient for y that costs nothing to use.
local function gradient_for(y)
  local placement = y.placements[1]
  return dt.ones(y.shape, {placements = {tostring(placement):find("Partial") and R or placement}, dtype = y.dtype})
end

-- One that is left Partial would be reduced by the next test's backward.
local function take_gradient(x)
  local gradient = x.grad
  x.grad = nil
  return gradient
end

describe("over a sharded dim,", function()
  -- Each collective may carry `width` float32 values per row and rank. The dim has over 300 of them.
  local function frugal(name, forward, backward, fn, width)
    it(("%s takes %d small collectives, and its gradient %d"):format(name, forward, backward), function()
      local function check(most, used)
        assert.is_true(used.collectives <= most, used.collectives .. " collectives")
        assert.is_true(used.bytes <= most * (width or 1) * 4 * ROWS * RANKS, used.bytes .. " bytes")
      end
      local x, ids = leaf({ROWS, CLASSES}, S(1)), labels({ROWS}, R)
      local used, y = traffic(function() return fn(x, ids) end)
      check(forward, used)
      if y.dtype == "float32" then
        local gradient = gradient_for(y)
        check(backward, (traffic(function() y:backward(gradient) end)))
        assert.same({S(1)}, x.grad.placements)
      end
    end)
  end

  local function along(op, options)
    return function(x) return dt[op](x, 1, options) end
  end

  frugal("sum", 0, 0, along("sum"))
  frugal("mean", 0, 0, along("mean"))
  frugal("prod", 0, 2, along("prod"))
  frugal("max", 0, 2, along("max"), 2)
  frugal("argmax", 1, 0, along("argmax"))
  frugal("var", 2, 0, along("var"))
  frugal("std", 2, 0, along("std"))
  frugal("norm", 1, 0, along("norm"))
  frugal("the 3-norm", 1, 0, along("norm", {p = 3}))
  frugal("logsumexp", 2, 0, along("logsumexp"))
  frugal("softmax", 2, 1, along("softmax"))
  frugal("log_softmax", 2, 1, along("log_softmax"))
  frugal("cumsum", 1, 1, along("cumsum"))
  frugal("cumprod", 1, 3, along("cumprod"), 2)
  frugal("logcumsumexp", 1, 2, along("logcumsumexp"), 2)
  frugal("cummax", 2, 3, function(x) return (x:cummax(1)) end, 2)
  frugal("diff", 1, 1, function(x) return x:diff() end)
  frugal("normalize", 1, 1, function(x) return x:normalize() end)
  frugal("smoothed cross_entropy", 4, 1, function(x, ids) return dt.cross_entropy(x, ids, {label_smoothing = 0.1}) end)
  frugal("topk", 2, 0, function(x) return (x:topk(5)) end, 10)
  frugal("gather", 0, 0, function(x, ids) return x:gather(1, ids:unsqueeze(1)) end)
  frugal("cross_entropy", 2, 0, dt.cross_entropy, 2)
  frugal("nll_loss", 1, 0, dt.nll_loss)
  frugal("mse_loss", 1, 0, function(x) return dt.mse_loss(x, dt.zeros_like(x, {requires_grad = false})) end)

  it("softmax keeps a strided layout", function()
    assert.same({SS(1, 3)}, leaf({ROWS, CLASSES}, SS(1, 3)):softmax(1).placements)
  end)

  it("a table's gradient is made in its shards", function()
    local weight, ids = leaf({CLASSES, 64}, S(0)), labels({3, 4}, R)
    local rows = dt.embedding(ids, weight)
    local gradient = gradient_for(rows)
    collectgarbage()
    local before = dt.memory_stats().live
    expect.no_traffic(function() rows:backward(gradient) end)
    assert.same({S(0)}, weight.grad.placements)
    assert.is_true(dt.memory_stats().live - before <= math.ceil(CLASSES / RANKS) * 64 * 4)
  end)
end)

describe("a loss over a sharded batch", function()
  it("is replicated after one collective, and its gradient takes none", function()
    for _, weight in ipairs({false, dt.rand({CLASSES}, {placements = {R}})}) do
      local x, ids = leaf({ROWS, CLASSES}, S(0)), labels({ROWS}, S(0))
      local used, loss = traffic(function() return dt.cross_entropy(x, ids, {weight = weight or nil}) end)
      assert.is_true(used.collectives <= 1 and used.bytes <= 8 * RANKS)
      assert.same({R}, loss.placements)
      expect.no_traffic(function() loss:backward() end)
    end
  end)
end)

describe("with a sharded batch, the weights' gradients stay Partial in", function()
  local function local_backward(name, shapes, fn)
    for _, dtype in ipairs({"float32", "bfloat16"}) do
      it(("%s of %s"):format(name, dtype), function()
        local weights = {}
        for i, shape in ipairs(shapes) do weights[i] = leaf(shape, R, dtype) end
        local y = fn(leaf({5, 3, 8}, S(0), dtype), unpack(weights))
        local gradient = gradient_for(y)
        expect.no_traffic(function() y:backward(gradient, {sync = false}) end)
        for _, weight in ipairs(weights) do assert.same({P}, take_gradient(weight).placements) end
      end)
    end
  end

  local_backward("layer_norm", {{8}, {8}}, dt.layer_norm)
  local_backward("rms_norm", {{8}}, dt.rms_norm)
  local_backward("linear", {{4, 8}, {4}}, dt.linear)
  local_backward("embedding", {{CLASSES, 8}}, function(_, weight) return dt.embedding(labels({5, 3}, S(0)), weight) end)
  local_backward("attention's mask", {{3, 3}}, function(x, mask)
    x = x:unsqueeze(1)
    return dt.attention(x, x, x, {mask = mask})
  end)
end)

describe("backward does not communicate in", function()
  local function attends(name, placement, heads, groups, options)
    it(name, function()
      local q = leaf({5, heads, 3, 4}, placement)
      local k, v = leaf({5, groups, 6, 4}, placement), leaf({5, groups, 6, 2}, placement)
      local y = dt.attention(q, k, v, options and options())
      local gradient = gradient_for(y)
      expect.no_traffic(function() y:backward(gradient) end)
      assert.same({{placement}, {placement}, {placement}}, {q.grad.placements, k.grad.placements, v.grad.placements})
    end)
  end

  attends("attention by batch", S(0), 4, 2)
  attends("attention by uneven heads", S(1), 5, 5, function() return {causal = true} end)
  attends("attention by groups of heads", S(1), 3 * RANKS, RANKS, function() return {causal = true} end)
  attends("masked attention by heads", S(1), 5, 5, function()
    return {mask = dt.rand({5, 3, 6}, {placements = {S(0)}}):gt(0.5)}
  end)

  it("dropout, rope or a norm over a sharded sequence", function()
    local y = dt.rms_norm(dt.rope(dt.dropout(leaf({2, 7, 4}, S(1)), 0.5)))
    local gradient = gradient_for(y)
    expect.no_traffic(function() y:backward(gradient) end)
  end)

  it("ops that only move, select or add a Partial gradient, which they pass on", function()
    local ids = dt.randint(0, 3, {2, 2, 3, 4}, {placements = {R}})
    for _, fn in ipairs({
      dt.sum, dt.neg,
      function(x) return x:transpose(0, 1):reshape({4, 12}):slice(1, 2, 9) end,
      function(x) return x:cumsum(1):gather(2, ids) end,
      function(x) return dt.where(ids:eq(0), x, 1) + x end,
    }) do
      local x = leaf({2, 2, 3, 4}, R)
      local y = fn(x)
      local gradient = dt.ones(y.shape, {placements = {P}})
      expect.no_traffic(function() y:backward(gradient, {sync = false}) end)
      assert.same({P}, take_gradient(x).placements)
    end
  end)

  it("the sum of a weight's Partial and replicated gradients, in one pass or in two", function()
    local w, x = leaf({4}, R), dt.ones({6, 4}, {placements = {S(0)}})
    local losses = {(x * w):sum() + w:sum(), (x * w):sum(), w:sum()}
    for _, loss in ipairs(losses) do
      expect.no_traffic(function() loss:backward({sync = false}) end)
    end
    assert.same({14, 14, 14, 14}, take_gradient(w):tolist())
  end)
end)

describe("a Partial gradient that must be multiplied", function()
  it("is reduced once for all the operands", function()
    local a, b = leaf({4}, R), leaf({4}, R)
    local loss = (dt.ones({6, 4}, {placements = {S(0)}}) * (a * b)):sum()
    assert.equal(RANKS > 1 and 1 or 0, traffic(function() loss:backward() end).collectives)
  end)
end)
