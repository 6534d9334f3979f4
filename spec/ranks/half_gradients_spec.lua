-- Gradients of half types: long sums, values too small for float16, and steps that overflow. Expected values are
-- worked by hand, or come from the same program in float32.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"

local nn, SGD, AdamW = dt.nn, dt.optim.SGD, dt.optim.AdamW
local S, R = dt.Shard, dt.Replicate()
local mesh, size = dt.mesh(), dt.world_size()
local first, last = mesh:select(0, 0), mesh:select(0, -1)

-- Where a weight and its data lie: plain, replicated, data-parallel and tensor-parallel.
local LAYOUTS = {{}, {weight = R, data = R}, {weight = R, data = S(0)}, {weight = S(0), data = R}}

local function full(shape, value, dtype, placement)
  return dt.full(shape, value, {dtype = dtype, placements = placement and {placement}})
end

local function whole(x)
  x = x:detach()
  return x.mesh and x:redistribute(mesh, {R}):to_local() or x
end

local function assert_all(expected, x)
  assert.same({expected, expected}, {whole(x):min():item(), whole(x):max():item()})
end

local function collectives(fn)
  local before = dt.comm_stats().collectives
  fn()
  return dt.comm_stats().collectives - before
end

describe("a bfloat16 gradient", function()
  -- 256 + 1 is 256 in bfloat16, so a sum of equal terms stalls there. 264 is exact.
  local TERMS = 264

  local function sum_of_terms(term)
    local total = term():to("float32"):sum()
    for _ = 2, TERMS do
      total = total + term():to("float32"):sum()
    end
    return total
  end

  it("is summed in float32 at a leaf and at an intermediate tensor, in every layout", function()
    for _, layout in ipairs(LAYOUTS) do
      local x = full({2, 3}, 1, "bfloat16", layout.data)
      local w = full({3, 3}, 1, "bfloat16", layout.weight):requires_grad_()
      local v = full({3, 3}, 1, "bfloat16", layout.weight):requires_grad_()
      local doubled = v * 2
      sum_of_terms(function() return dt.linear(x, w) + dt.linear(x, doubled) end):backward()
      assert.same({"bfloat16", "bfloat16"}, {w.grad.dtype, v.grad.dtype})
      assert_all(2 * TERMS, w.grad)
      assert_all(4 * TERMS, v.grad)
    end
  end)

  it("is summed in float32 where slices overlap and where ids repeat", function()
    local ids = dt.zeros({TERMS}, {dtype = "int64", placements = {R}})
    for _, take in ipairs {
      function(w) return sum_of_terms(function() return w:slice(0, -4, -2) * 1 end) end,
      function(w) return sum_of_terms(function() return w[0] * 1 + w[{-3}] * 1 end) end,
      function(w) return (dt.embedding(ids, w) + w:index_select(0, ids + 1)):sum() end,
    } do
      local w = full({4, 1}, 1, "bfloat16", S(0)):requires_grad_()
      take(w):backward()
      assert.same({{TERMS}, {TERMS}, {0}, {0}}, w.grad:tolist())
    end
  end)

  it("of a gathered weight reaches its float32 shards unrounded", function()
    local Twice = nn.Linear:extend("Twice")
    function Twice:forward(x) return dt.linear(x, self.weight) + dt.linear(x / 512, self.weight) end
    local layer = dt.fully_shard(Twice(1, 2), mesh, {compute_dtype = "bfloat16"})
    layer(full({1, 1}, 1, "float32", R)):sum():backward()
    assert_all(1 + 1 / 512, layer.weight.grad)
  end)

  it("is float32 until an ordinary backward, also one that does not reach it", function()
    for _, layout in ipairs(LAYOUTS) do
      local w = full({3, 3}, 1, "bfloat16", layout.weight):requires_grad_()
      for _, value in ipairs {128, 0.5, 0.5} do
        dt.linear(full({2, 3}, value, "bfloat16", layout.data), w):sum():backward {sync = false}
      end
      assert.equal("float32", w.grad.dtype)
      w.grad = w.grad * 2
      full({}, 1, "float32", layout.weight and R):requires_grad_():backward()
      assert.equal("bfloat16", w.grad.dtype)
      assert_all(516, w.grad)
    end
  end)

  it("from local code stays Partial while it accumulates", function()
    local w = full({2}, 1, "bfloat16", R):requires_grad_()
    assert.equal(0, collectives(function()
      for _, value in ipairs {256, 1} do
        local piece = w:to_local {grad_placements = {dt.Partial()}}
        piece:backward(full({2}, value, "bfloat16"), {sync = false})
      end
    end))
    assert_all(257 * size, w.grad)
    w.grad = nil
  end)

  it("is summed in float32 by replays", function()
    local w = full({3}, 1, "bfloat16", S(0)):requires_grad_()
    local add = dt.capture(function(x, sync) (w * x):sum():backward {sync = sync} end)
    for _ = 1, 2 do
      w.grad = nil
      for i, value in ipairs {256, 1, 1, 1, 1} do
        add(full({3}, value, "bfloat16", S(0)), i == 5)
      end
      assert.same({"bfloat16", {260, 260, 260}}, {w.grad.dtype, w.grad:tolist()})
    end
  end)

  it("is summed in float32 over micro-batches, also in the copy of a tied weight", function()
    local model = nn.Sequential {nn.Linear(1, 1, {bias = false}), nn.Linear(1, 1, {bias = false})}:to("bfloat16")
    model:get(1).weight = model:get(0).weight
    dt.no_grad(function() model:get(0).weight:fill_(1) end)
    dt.distribute_module(model:get(0), first)
    local stages = {model:get(0), {model:get(1), mesh = last}}
    local x = dt.tensor({256, 1, 1, 1, 1, 1, 1, 2}, {dtype = "bfloat16"}):reshape({8, 1})
    dt.pipeline(stages, {microbatches = 8, loss = function(y) return y:mean() end}):step(x)
    assert_all(2 * 264 / 8, model:get(0).weight.grad)
  end)

  it("is never widened for one use, a split or a residual sum", function()
    local w, x = dt.ones({6, 2}, {dtype = "bfloat16", requires_grad = true}), dt.ones({2, 2}, {dtype = "bfloat16"})
    local program = dt.capture(function(grad)
      local q, k, v = unpack(dt.linear(x, w):chunk(3, 1))
      local h = q * k * v
      ;(h + h:relu()):backward(grad)
    end)
    program(x)
    assert_all(16, w.grad)
    assert.is_nil(program:describe():find("float32"))
  end)
end)

describe("a float16 gradient", function()
  local TINY = 2 ^ -40

  it("is right however small or large it is, in every layout", function()
    for _, layout in ipairs(LAYOUTS) do
      for _, factor in ipairs {2 ^ -120, TINY, 1000, 2 ^ 100} do
        local x = full({4, 3}, 0.5, "float16", layout.data):requires_grad_()
        local w = full({2, 3}, 3, "float16", layout.weight):requires_grad_()
        ;(dt.linear(x, w):relu():to("float32"):sum() * factor):backward()
        assert_all(2 * factor, w.grad)
        assert_all(6 * factor, x.grad)
      end
    end
  end)

  it("keeps its finite rows beside one that is infinite", function()
    local x = dt.tensor({{0}, {4}}, {dtype = "float16", requires_grad = true})
    x:matmul(dt.ones({1, 1}, {dtype = "float16"})):sqrt():sum():backward()
    assert.same({{math.huge}, {0.25}}, x.grad:tolist())
  end)

  it("passes hand-written casts, custom ops, recomputation and local code", function()
    local matrix = full({3, 3}, 1, "float16", R)
    local function product(x) return x:matmul(matrix) end
    local custom = dt.custom_op {
      forward = function(_, x) return product(x) end,
      backward = function(_, grad) return product(grad) end,
    }
    for _, through in ipairs {
      custom,
      function(x) return dt.recompute(product, x) end,
      function(x) return dt.from_local(x:to_local():matmul(matrix:to_local()), mesh, {S(0)}, {shape = x.shape}) end,
    } do
      local w = full({4, 3}, 1, "float32", S(0)):requires_grad_()
      ;(through(w:to("float16")):to("float32"):sum() * TINY):backward()
      assert_all(3 * TINY, w.grad)
    end
    expect.failure(function() product(matrix:to("float32")) end, "one dtype, not float32 and float16")
  end)

  it("is near float32's through a network, by either way of training", function()
    local function gradients(spread, dtype)
      dt.manual_seed(3)
      local model = spread(nn.Sequential {nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 5)})
      local x = dt.randn({6, 4}, {placements = {S(0)}}):to(dtype)
      ;(dt.cross_entropy(model(x), dt.randint(0, 5, {6}, {placements = {S(0)}})):to("float32") * TINY):backward()
      return model:get(0).weight.grad
    end
    local expected = whole(gradients(dt.fully_shard, "float32"))
    for _, spread in ipairs {
      function(model) return dt.distribute_module(model:to("float16"), mesh) end,
      function(model) return dt.fully_shard(model, mesh, {compute_dtype = "float16"}) end,
    } do
      assert.near(0, ((whole(gradients(spread, "float16")) - expected):norm() / expected:norm()):item(), 0.01)
    end
  end)

  it("crosses pipeline stages, and returns from the copy of a tied weight", function()
    local model = nn.Sequential {nn.Linear(1, 1, {bias = false}), nn.Linear(1, 1, {bias = false})}:to("float16")
    model:get(1).weight = model:get(0).weight
    dt.no_grad(function() model:get(0).weight:fill_(3) end)
    dt.distribute_module(model:get(0), first)
    local function loss(y) return y:to("float32"):mean() * TINY end
    dt.pipeline({model:get(0), {model:get(1), mesh = last}}, {loss = loss}):step(full({4, 1}, 1, "float16"))
    assert_all(6 * TINY, model:get(0).weight.grad)
  end)

  it("reaches clipping and the master weights unscaled", function()
    local w = full({4}, 0, "float16", S(0)):requires_grad_()
    local optimizer = SGD({w}, {lr = 1})
    ;(w:to("float32"):sum() * TINY):backward()
    assert.equal(2 * TINY, dt.clip_grad_norm(w, 1):item())
    optimizer:step()
    assert_all(-TINY, optimizer:state_dict().state[1].master)
  end)
end)

describe("a step that overflows in float16", function()
  -- A factor of 1e5 makes the gradient of the last element alone infinite. So other ranks' shards are finite.
  local function new_run(dtype)
    local w = full({size}, 1, dtype, S(0)):requires_grad_()
    local optimizer = AdamW({w}, {lr = 0.1})
    local function step(x)
      optimizer:zero_grad()
      ;(w:to("float16") * x:to("float16")):sum():backward()
      optimizer:step()
    end
    return step, optimizer, w
  end

  local function batch(factor)
    local x = full({size}, 2, "float32", S(0))
    x[-1] = factor
    return x
  end

  local function state_of(optimizer, w)
    local state = optimizer:state_dict().state[1]
    return {w:tolist(), state.step, state.exp_avg:tolist(), state.exp_avg_sq:tolist(), (state.master or w):tolist()}
  end

  it("leaves weights, moments and counts as they were, also inside a replay of several steps", function()
    for _, dtype in ipairs {"float16", "float32"} do
      local step, optimizer, w = new_run(dtype)
      for _, factor in ipairs {1, 3, 5, 7} do
        step(batch(factor))
      end
      local expected = state_of(optimizer, w)
      for _, wrap in ipairs {function(fn) return fn end, dt.capture} do
        step, optimizer, w = new_run(dtype)
        local two_steps = wrap(function(a, b) step(a) step(b) end)
        for _, pair in ipairs {{1e5, 1}, {1e5, 3}, {1e5, 1e5}, {5, 7}} do
          two_steps(batch(pair[1]), batch(pair[2]))
        end
        assert.same(expected, state_of(optimizer, w))
        assert.same({4, 8}, {optimizer.skipped_steps, optimizer:state_dict().step})
      end
    end
  end)

  it("is skipped if the float16 part is frozen, and only its float32 result meets the weights", function()
    for _, layout in ipairs(LAYOUTS) do
      for _, wrap in ipairs {function(fn) return fn end, dt.capture} do
        local w = full({size}, 1, "float32", layout.weight):requires_grad_()
        local optimizer = SGD({w}, {lr = 1})
        local step = wrap(function(x)
          local features = dt.no_grad(function() return (x * 2):to("float32") + 1 end)
          optimizer:zero_grad()
          dt.sum(features * w):backward()
          optimizer:step()
        end)
        for _, value in ipairs {60000, 1, 60000} do
          step(full({size}, value, "float16", layout.data))
        end
        assert_all(-2, w)
        assert.equal(2, optimizer.skipped_steps)
      end
    end
  end)

  it("is skipped when a pipeline's frozen stage overflows", function()
    local body, head = nn.Linear(1, 1):to("float16"):requires_grad_(false), nn.Linear(1, 1)
    local model = nn.Sequential {dt.distribute_module(body, first), dt.distribute_module(head, last)}
    local stages = {body, {function(h) return h:to("float32") end, mesh = first}, head}
    local optimizer, before = SGD(model, {lr = 1}), whole(head.weight):item()
    dt.pipeline(stages, {loss = function(y) return y:mean() end}):step(full({2, 1}, math.huge, "float16"))
    optimizer:step()
    local member = (first:coordinate() or last:coordinate()) and 1 or 0
    assert.same({member, before}, {optimizer.skipped_steps, whole(head.weight):item()})
  end)

  it("is skipped by every stage of a pipeline", function()
    local model = nn.Sequential {nn.Linear(1, 1), nn.Linear(1, 1)}
    dt.no_grad(function() model:get(0).weight:fill_(0) end)
    dt.fully_shard(model:get(0), first, {compute_dtype = "float16"})
    dt.distribute_module(model:get(1), last)
    local stages = {model:get(0), {function(h) return h:to("float32") end, mesh = last}, model:get(1)}
    local optimizer, before = SGD(model, {lr = 1}), whole(model:get(1).bias):item()
    dt.pipeline(stages, {loss = function(y) return y:mean() end}):step(dt.ones({2, 1}))
    model:get(0).weight.grad:fill_(math.huge)
    local member = (first:coordinate() or last:coordinate()) and 1 or 0
    assert.equal(size > 1 and member or 0, collectives(function() optimizer:step() end))
    assert.same({member, before}, {optimizer.skipped_steps, whole(model:get(1).bias):item()})
  end)

  it("is counted in a checkpoint as the parameters' ranks count it", function()
    local w = dt.ones({1}, {dtype = "float16", mesh = last, requires_grad = true})
    local optimizer, resumed, folder = AdamW({w}), AdamW({w}), files.shared_folder()
    for _, factor in ipairs {1, math.huge} do
      dt.sum(w * factor):backward()
      optimizer:step()
    end
    dt.checkpoint.save(folder .. "/run", {optimizer = optimizer})
    dt.checkpoint.load(folder .. "/run", {optimizer = resumed})
    assert.same({2, 1}, {resumed:state_dict().step, resumed:state_dict().state[1].step})
  end)

  it("ends in an error if it is the tenth in a row", function()
    for _, wrap in ipairs {function(fn) return fn end, dt.capture} do
      local step, optimizer, w = new_run("float16")
      step = wrap(step)
      expect.failure(function()
        for _ = 1, 11 do step(batch(1e5)) end
      end, "the last 10 steps were all skipped", "bfloat16")
      step(batch(1))
      assert.same({10, 1}, {optimizer.skipped_steps, state_of(optimizer, w)[2]})
    end
  end)

  it("is looked for with one collective, and with none in other dtypes", function()
    for _, dtype in ipairs {"float16", "bfloat16", "float32"} do
      local params = {full({4}, 1, dtype, S(0)):requires_grad_(), full({4}, 1, dtype, S(0)):requires_grad_()}
      local optimizer = SGD(params)
      ;(params[1] * params[2]):sum():backward()
      assert.equal(dtype == "float16" and size > 1 and 1 or 0, collectives(function() optimizer:step() end))
    end
  end)
end)
