-- Training under data, tensor, sequence and fully sharded parallelism, against one rank.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local sampling = require "spec.support.sampling"
local transformer = require "spec.support.transformer"
local nn, parallel, R, S = dt.nn, dt.parallel, dt.Replicate(), dt.Shard

local ranks, mesh = dt.world_size(), dt.mesh()
local NAMES = {names = {"dp", "tp"}}
local grids = {dt.mesh({1, ranks}, NAMES), ranks > 1 and dt.mesh({ranks, 1}, NAMES) or nil}
if ranks == 4 then grids[3], grids[4] = dt.mesh({2, 2}, NAMES), dt.mesh({2, 2}, {names = {"tp", "dp"}}) end

local function whole(x)
  return x.mesh and x:detach():full_tensor() or x:detach()
end

local function assert_close(expected, found, tolerance, what)
  assert.same(expected.shape, found.shape)
  assert.near(0, (whole(expected) - whole(found)):abs():max():item(), tolerance or 1e-12, what)
end

local function assert_same_grads(expected, found, tolerance)
  local reference = expected:state_dict()
  for name, parameter in found:named_parameters() do
    assert.same(parameter.placements, parameter.grad.placements, name)
    assert_close(reference[name].grad, parameter.grad, tolerance, name)
  end
end

-- What `fn` exchanges: the number of collectives, and the bytes that this rank receives.
local function traffic(fn)
  local before = dt.comm_stats()
  fn()
  local after = dt.comm_stats()
  return {after.collectives - before.collectives, after.bytes_received - before.bytes_received}
end

local live_bytes = expect.live_bytes

local function batch(config, size, grid)
  local opts = {generator = dt.generator(1), mesh = grid, placements = grid and {dp = S(0)}}
  local shape = {size, config.time}
  return dt.randint(0, config.vocabulary, shape, opts), dt.randint(0, config.vocabulary, shape, opts)
end

local function build(config, grid, steps)
  dt.manual_seed(5)
  return nn.deferred(function()
    local model = transformer.Model(config):to(config.dtype or "float64")
    for _, step in ipairs(steps or {}) do
      if step == "fully_shard" then
        dt.fully_shard(model, grid, {axis = "dp", compute_dtype = config.compute_dtype})
      else
        dt.parallelize(model, grid, transformer.plan(config, step == "sequence"), {axis = "tp"})
      end
    end
    return grid and dt.distribute_module(model, grid) or model
  end)
end

local function backward(model, ids, targets)
  local loss = dt.cross_entropy(model(ids), targets)
  loss:backward()
  return loss:item()
end

describe("a plan", function()
  -- Odd sizes make uneven and empty pieces.
  local function small(more)
    return setmetatable(more, {__index = {vocabulary = 7, time = 5, width = 8, heads = 2, layers = 1, dropout = 0.25}})
  end

  for _, case in ipairs {
    {{}, small {}},
    {{"tensor"}, small {fused = true}},
    {{"sequence"}, small {}},
    {{"fully_shard"}, small {recompute = true}},
    {{"tensor", "fully_shard"}, small {}},
    {{"fully_shard", "sequence"}, small {fused = true}},
    {{"sequence", "fully_shard"}, small {recompute = true}},
  } do
    local steps, config = unpack(case)
    it("gives one rank's loss and gradients: " .. table.concat({"data", unpack(steps)}, ", "), function()
      local reference = build(config)
      local expected = backward(reference, batch(config, 3))
      for g = #grids, #grids + 1 - sampling.count(#grids, #grids), -1 do
        local grid = grids[g]
        local model = build(config, grid, steps)
        assert.equal(#reference:parameters(), #model:parameters())
        assert.near(expected, backward(model, batch(config, 3, grid)), 1e-12)
        assert_same_grads(reference, model)
      end
    end)
  end

  it("gives one rank's weights after some steps", function()
    local config, models = small {}, {}
    for i, grid in ipairs {false, grids[#grids]} do
      models[i] = build(config, grid or nil, grid and {"sequence", "fully_shard"} or nil)
      local optimizer = dt.optim.AdamW(models[i], {lr = 0.01, eps = 1e-4})
      for _ = 1, 3 do
        optimizer:zero_grad()
        dt.scope(backward, models[i], batch(config, 3, grid or nil))
        dt.clip_grad_norm(models[i], 0.5)
        optimizer:step()
      end
    end
    local reference = models[1]:state_dict()
    for name, parameter in models[2]:named_parameters() do
      assert_close(reference[name], parameter, 1e-10, name)
    end
  end)

  it("gives the same layouts in either order of calls, deferred or not", function()
    local config, grid = small {fused = true}, grids[#grids]
    local expected = build(config, grid, {"tensor", "fully_shard"})
    dt.manual_seed(5)
    local model = dt.fully_shard(transformer.Model(config):to("float64"), grid, {axis = "dp"})
    dt.parallelize(model, grid, transformer.plan(config), {axis = "tp"})
    assert.equal(tostring(expected), tostring(model))
    assert_close(expected.head.weight, model.embed.weight, 0)
  end)

  it("passes a gradient back to a plain input", function()
    local layer, x = nn.Linear(2, 3), dt.ones({1, 2}, {requires_grad = true})
    local expected = layer.weight:sum(0, {keepdim = true})
    dt.parallelize(layer, mesh, {[""] = parallel.Colwise()})(x):sum():backward()
    assert_close(expected, x.grad, 1e-6)
  end)

  it("keeps the logits sharded through the loss", function()
    local config, grid = small {vocabulary = 1200, width = 4, dropout = 0}, grids[1]
    local model, ids, targets = build(config, grid, {"tensor"}), batch(config, 2, grid)
    assert.equal(S(2), model(ids).placements[2])
    local logit_bytes = 2 * config.time * config.vocabulary * 8
    assert.is_true(traffic(function() backward(model, ids, targets) end)[2] < logit_bytes / 8)
  end)
end)

if ranks > 1 then
  describe("a tensor-parallel block", function()
    local function measure(fused, sequence)
      local config = {width = 24, heads = 12, fused = fused}
      local block = dt.parallelize(transformer.Block(config), mesh, transformer.block_plan(config, sequence))
      local opts = {mesh = mesh, placements = {sequence and S(1) or R}}
      local x, grad, y = dt.randn({2, 12, 24}, opts):requires_grad_(), dt.randn({2, 12, 24}, opts), nil
      local forward = traffic(function() y = block(x) end)
      assert.same(x.placements, y.placements)
      return forward, traffic(function() y:backward(grad) end)
    end

    local function reduction(shape, goal)
      local terms = dt.zeros(shape, {mesh = mesh, placements = {dt.Partial()}})
      return traffic(function() terms:redistribute({goal}) end)[2]
    end

    it("reduces a half-precision Rowwise layer straight into the sequence's shards", function()
      local function make()
        dt.manual_seed(2)
        return nn.Sequential {nn.Linear(24, 6), nn.Dropout(0)}:to("bfloat16")
      end
      local reference = make()
      local model = dt.parallelize(make(), mesh, {["0"] = parallel.Rowwise(), ["1"] = parallel.SequenceParallel()})
      local x, grad = dt.randn({2, 12, 24}, {dtype = "bfloat16"}), dt.randn({2, 12, 6}, {dtype = "bfloat16"})
      local cut_x, cut_grad = dt.distribute_tensor(x, mesh, {S(2)}), dt.distribute_tensor(grad, mesh, {S(1)})
      local expected, y = reference(x:requires_grad_()), nil
      assert.same({1, reduction({2, 12, 6}, S(1))}, traffic(function() y = model(cut_x:requires_grad_()) end))
      local gather = traffic(function() cut_grad:redistribute({R}) end)
      assert.same(gather, traffic(function() y:backward(cut_grad) end))
      expected:backward(grad)
      assert_close(expected, y, 0.02)
      assert_close(x.grad, cut_x.grad, 0.02)
      assert_same_grads(reference, model, 0.1)
    end)

    for _, fused in ipairs {true, false} do
      local kind = fused and "fused" or "separate"
      it("makes two all-reduces each way, with " .. kind .. " q, k and v", function()
        local two = {2, 2 * reduction({2, 12, 24}, R)}
        assert.same({two, two}, {measure(fused, false)})
      end)

      it("gathers and scatters the sequence twice each way, with " .. kind .. " q, k and v", function()
        local forward, back = measure(fused, true)
        assert.same({4, 4 * reduction({2, 12, 24}, S(1))}, forward)
        assert.equal(5, back[1]) -- and one bucket, for the gradients of the norms
      end)
    end
  end)

  describe("data parallelism", function()
    it("reduces all gradients in one bucket, and none under sync = false", function()
      local config = {vocabulary = 7, time = 4, width = 8, heads = 2, layers = 2}
      local reference, model = build(config), build(config, grids[2])
      local ids, targets = batch(config, 4, grids[2])
      for _, sync in ipairs {false, false, true} do
        backward(reference, batch(config, 4))
        local loss = dt.cross_entropy(model(ids), targets)
        assert.equal(sync and 1 or 0, traffic(function() loss:backward({sync = sync}) end)[1])
      end
      assert_same_grads(reference, model)
    end)
  end)
end

describe("sibling Colwise layers", function()
  it("gather an input again once it has been written to, or its scope has ended", function()
    local Pair = nn.Module:extend("Pair")
    function Pair:init() self.a, self.b = nn.Linear(2, 3), nn.Linear(2, 3) end
    function Pair:forward(x)
      local first = dt.scope(self.a, x) + dt.no_grad(self.b, x) + self.b(x)
      x:mul_(2)
      return first + self.a(x)
    end
    local pair, x = Pair():requires_grad_(false), dt.randn({4, 2})
    local expected = pair(x:clone())
    dt.parallelize(pair, mesh, {["*"] = parallel.Colwise()})
    assert_close(expected, pair(dt.distribute_tensor(x, mesh, {S(0)})), 1e-6)
  end)
end)

describe("fully_shard", function()
  it("cuts a dim that every rank gets a part of, and leaves buffers whole", function()
    local module = nn.Module()
    module.rows, module.wide = nn.Parameter(dt.ones({4, 9})), nn.Parameter(dt.ones({1, 9}))
    module.gain = nn.Parameter(dt.tensor(2))
    module:register_buffer("table", dt.ones({4}))
    dt.fully_shard(module)
    assert.same({S(0), S(ranks > 1 and 1 or 0), R, R},
      {module.rows.placements[1], module.wide.placements[1], module.gain.placements[1], module.table.placements[1]})
  end)

  local Probe = nn.Linear:extend("Probe")

  function Probe:forward(x, action)
    return action(self, x)
  end

  it("shows forward the whole parameter, and frees it after, also on an error", function()
    local layer, x = dt.fully_shard(Probe(64, 64)), dt.ones({1, 64}, {mesh = mesh})
    local before, seen = live_bytes(), nil
    assert.has_error(function()
      layer(x, function(self)
        seen = self.weight
        assert.is_true(seen == self.weight)
        error("stop", 0)
      end)
    end, "stop")
    assert.same({R, S(0)}, {seen.placements[1], layer.weight.placements[1]})
    assert.equal(before, live_bytes())
  end)

  it("is right for a parameter that is returned, read under no_grad first, or used outside forward", function()
    local function run(layer)
      local returned = layer(nil, function(self)
        return dt.no_grad(function() return self.weight:sum() end) * self.weight, self.bias
      end)
      local bias = layer(nil, function(self) return self.bias end)
      local loss = returned:sum() + (bias * bias):sum() + (layer.weight ^ 2):sum()
      loss:backward()
      return layer
    end
    dt.manual_seed(1)
    local reference = run(Probe(3, 5):to("float64"))
    dt.manual_seed(1)
    assert_same_grads(reference, run(dt.fully_shard(Probe(3, 5):to("float64"))))
  end)

  it("gathers for a recomputed function that reads a parameter itself", function()
    local layer = dt.fully_shard(Probe(2, 3), mesh, {compute_dtype = "bfloat16"})
    layer(dt.tensor({{1, 2}}), function(self, x)
      return dt.recompute(function() return dt.linear(x, self.weight) end)
    end):sum():backward()
    assert.same({{1, 2}, {1, 2}, {1, 2}}, layer.weight.grad:tolist())
  end)

  it("passes a write in forward on to the shards, or refuses it if the parameter was cast", function()
    local function write(self) dt.no_grad(function() self.bias:fill_(7) end) end
    local layer = dt.fully_shard(Probe(2, 3))
    layer(nil, write)
    assert.same({7, 7, 7}, layer.bias:tolist())
    layer = dt.fully_shard(Probe(2, 3), mesh, {compute_dtype = "float16"})
    expect.failure(function() layer(nil, write) end, "cannot reach the shards")
  end)

  it("may be applied to layers first and then to the whole, and keeps frozen ones frozen", function()
    local model, x = nn.Sequential {nn.Linear(4, 4), nn.Linear(4, 4):requires_grad_(false)}, dt.randn({2, 4})
    local expected = model(x)
    dt.fully_shard(model:get(0))
    local y = dt.fully_shard(model)(x)
    assert_close(expected, y, 1e-6)
    y:sum():backward()
    assert.same({true, false}, {model:get(0).weight.grad ~= nil, model:get(1).weight.grad ~= nil})
  end)

  it("computes in bfloat16 over float32 shards", function()
    local config = {vocabulary = 7, time = 4, width = 8, heads = 2, layers = 1, dtype = "float32"}
    local reference, grid = build(config), grids[#grids]
    local expected = backward(reference, batch(config, 4))
    config.compute_dtype = "bfloat16"
    local model, ids, targets = build(config, grid, {"tensor", "fully_shard"}), batch(config, 4, grid)
    assert.equal("bfloat16", model(ids).dtype)
    assert.near(expected, backward(model, ids, targets), expected / 50)
    assert.same({"float32", "float32"}, {model.head.weight.dtype, model.head.weight.grad.dtype})
    assert_same_grads(reference, model, 0.05)
    assert.equal("bfloat16", dt.fully_shard(nn.Linear(2, 2), mesh, {compute_dtype = "bfloat16"})(dt.ones({2})).dtype)
  end)

  it("refuses an axis that is in use, and changes nothing", function()
    local layer = dt.parallelize(nn.Linear(2, 2), mesh, {[""] = parallel.Rowwise()})
    expect.failure(function() dt.fully_shard(layer) end, '"weight" is Shard(1) on this axis already')
    assert.equal(R, layer.bias.placements[1])
    layer = dt.fully_shard(nn.Linear(2, 2), grids[1], {axis = "dp"})
    expect.failure(function() dt.parallelize(layer, grids[1], {[""] = parallel.Colwise()}, {axis = "dp"}) end,
      "is fully sharded on this axis")
    expect.failure(function() dt.fully_shard(layer, grids[1], {axis = "tp"}) end, "on another axis")
    expect.failure(function() dt.fully_shard(layer, grids[1]) end, "{axis = ...}")
    expect.failure(function() dt.fully_shard(layer, mesh, {compute_dtype = "int8"}) end, "must be a float")
  end)

  if ranks == 4 then
    it("takes at most 30% of one rank's bytes between steps", function()
      local config = {vocabulary = 64, time = 4, width = 32, heads = 2, layers = 2, dtype = "float32"}
      local function held(grid)
        local ids, targets = batch(config, 4, grid)
        local before = live_bytes()
        local model = build(config, grid, grid and {"fully_shard"})
        local optimizer = dt.optim.AdamW(model)
        backward(model, ids, targets)
        optimizer:step()
        local bytes = live_bytes() - before
        optimizer:zero_grad()
        return bytes
      end
      assert.is_true(held(grids[2]) <= 0.3 * held())
    end)
  end
end)
