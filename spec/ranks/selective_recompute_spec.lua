-- dt.recompute with `keep`: the same bits as a plain call, for less memory, and with less done twice.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local sampling = require "spec.support.sampling"
local transformer = require "spec.support.transformer"

local S, size = dt.Shard, dt.world_size()

local function plainly(fn, ...) return fn(...) end

local function keeping(keep)
  return function(fn, ...) return dt.recompute({keep = keep}, fn, ...) end
end

local function gradients_of(tensors)
  local all = {}
  for i, x in ipairs(tensors) do all[i] = x.grad:tolist() end
  return all
end

describe("selective recomputation", function()
  local ROWS = 16 * size
  local UNIT = 16 * 8 * 4 -- a rank's bytes of one activation

  --- The gradients, and how many activations were held between forward and backward.
  local function run(call, fn, backwards)
    dt.manual_seed(4)
    local x = dt.randn({ROWS, 8}, {placements = {S(0)}, requires_grad = true})
    local w = dt.randn({8, 8}, {mesh = dt.mesh(), requires_grad = true})
    local before = expect.live_bytes()
    local loss = dt.scope(function() return call(fn, x, w):sum() end)
    local held = math.floor((expect.live_bytes() - before) / UNIT)
    for i = backwards or 1, 1, -1 do loss:backward({retain_graph = i > 1}) end
    local gradients = gradients_of {x, w}
    x.grad, w.grad = nil, nil
    assert.is_true(expect.live_bytes() - before < UNIT)
    return gradients, held
  end

  local function layers(x, w) return x:matmul(w):sin():dropout(0.3):matmul(w):exp():softmax(1):tanh() end

  -- These collect garbage so often that the usual sample has them on few ranks only.
  local it_on_few_ranks = (size <= 2 or sampling.full) and it or function() end

  it_on_few_ranks("holds only what it is asked to keep", function()
    local expected = run(plainly, layers)
    for _, case in ipairs {
      {false, 0}, {{}, 0}, {"collectives", 0}, {true, 2}, {"products", 2}, {{"sin"}, 1}, {{"softmax", "matmul"}, 3},
    } do
      assert.same({expected, case[2]}, {run(keeping(case[1]), layers)})
    end
    assert.same((run(plainly, layers, 2)), (run(keeping(true), layers, 2)))
  end)

  it("keeps a product that no gradient passes through", function()
    local function gated(x, w)
      local heads = x:detach():reshape({ROWS, 1, 2, 4})
      return (x * dt.attention(heads, heads, heads):reshape({ROWS, 8})):matmul(w):sin()
    end
    assert.same((run(plainly, gated)), (run(keeping(true), gated)))
  end)

  it("computes a result again if it has been written to", function()
    local function writes(x, w) return x:matmul(w):mul_(0.5):sin():matmul(w):sin() end
    assert.same({run(plainly, writes), 1}, {run(keeping(true), writes)})
    local function scaling_afterwards(call)
      return function(fn, ...) return call(fn, ...):mul_(3) end
    end
    local function ends_in_product(x, w) return x:sin():sin():matmul(w) end
    assert.same((run(scaling_afterwards(plainly), ends_in_product)),
      (run(scaling_afterwards(keeping(true)), ends_in_product)))
  end)

  it_on_few_ranks("nests, and leaves an inner call to its own options", function()
    for _, case in ipairs {{true, false, 1}, {false, true, 2}, {true, true, 3}} do
      local function nested(inner)
        return function(x, w) return inner(layers, x:cos(), w):matmul(w):sin() end
      end
      local gradients, held = run(keeping(case[1]), nested(keeping(case[2])))
      assert.same((run(plainly, nested(plainly))), gradients)
      assert.is_true(held >= case[3] and held <= case[3] + 1) -- and the inner call's argument
    end
  end)

  it("does not communicate again for what it has kept", function()
    local function bytes(call)
      local x = dt.ones({ROWS, 8}, {placements = {S(0)}, requires_grad = true})
      local w = dt.ones({8, 8}, {placements = {S(0)}, dtype = "bfloat16"})
      local loss = call(function()
        local h = x:sin():redistribute {S(1)}:sin():softmax(1):to("bfloat16"):matmul(w):to("float32"):sin()
        return (h * x:redistribute({}, {async = true}):layer_norm()):sum(0):sin()
      end):sum()
      local before = dt.comm_stats().bytes_received
      loss:backward()
      return dt.comm_stats().bytes_received - before, x.grad:tolist()
    end
    assert.same({bytes(plainly)}, {bytes(keeping "collectives")})
    assert.is_true(size == 1 or bytes(dt.recompute) > bytes(plainly))
  end)

  it("sends neither a ring's keys nor the experts' tokens again", function()
    local function bytes(call)
      dt.manual_seed(6)
      local moe = dt.parallelize(dt.nn.MoE(4, 6, {experts = 5}), dt.mesh(), {[""] = dt.parallel.ExpertParallel()})
      local x = dt.randn({2, 1, 13, 4}, {placements = {S(2)}, requires_grad = true})
      local loss = call(function()
        local h = dt.attention(x:sin(), x:cos(), x * 2, {causal = true, dropout_p = 0.2}):dropout(0.2)
        return moe(h:squeeze(1)):sin()
      end):sum()
      local before = dt.comm_stats().bytes_received
      loss:backward()
      return dt.comm_stats().bytes_received - before, gradients_of {x, moe.up}
    end
    assert.same({bytes(plainly)}, {bytes(keeping(true))})
    assert.same(select(2, bytes(plainly)), (select(2, bytes(keeping {"attention", "grouped_matmul"}))))
  end)

  it("trains a sharded transformer with dropout to the same bits, also when captured", function()
    local mesh = dt.mesh({size % 2 == 0 and size / 2 or size, size % 2 == 0 and 2 or 1}, {names = {"dp", "tp"}})
    local config = {vocabulary = 11, width = 8, heads = 2, time = 4, layers = 2, dropout = 0.2}
    local function train(call, dtype, captured)
      dt.manual_seed(1)
      local model = transformer.Model(config)
      dt.parallelize(model, mesh, transformer.plan(config, true), {axis = "tp"})
      for _, block in ipairs(model.blocks:children()) do
        dt.fully_shard(block, mesh, {axis = "dp", compute_dtype = dtype})
      end
      local optimizer, losses = dt.optim.SGD(model, {lr = 0.1}), {}
      local function step(h)
        optimizer:zero_grad()
        for _, block in ipairs(model.blocks:children()) do h = call(block, h) end
        local loss = h:to("float32"):pow(2):mean()
        loss:backward()
        optimizer:step()
        return loss
      end
      step = captured and dt.capture(step) or step
      for i = 1, 3 do
        losses[i] = step(dt.randn({5, 4, 8}, {mesh = mesh, placements = {S(0), S(1)}})):item()
      end
      return losses
    end
    for _, dtype in ipairs {"float32", "bfloat16"} do
      local expected = train(plainly, dtype)
      assert.same(expected, train(keeping(true), dtype))
      assert.same(expected, train(keeping {"to", "linear", "dropout", "redistribute"}, dtype))
      assert.same(train(dt.recompute, dtype, true), train(keeping(true), dtype, true))
    end
  end)

  it("refuses names that it does not know", function()
    expect.failure(function() dt.recompute({keep = {"matmull"}}, print) end, 'did you mean "matmul"')
    expect.failure(function() dt.recompute({keep = 1}, print) end, "keep takes true")
    expect.failure(function() dt.recompute({kep = true}, print) end, 'did you mean "keep"')
    expect.failure(function() dt.recompute({keep = true}) end, "needs a function")
  end)
end)
