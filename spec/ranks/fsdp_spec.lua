-- What fully_shard sends and holds: its units, prefetching, and its options. plans_spec.lua has its basic behaviour.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local nn, R, S = dt.nn, dt.Replicate(), dt.Shard

local ranks, mesh = dt.world_size(), dt.mesh()
local WIDTH = 12 -- which every number of ranks up to 4 divides
local BLOCK_BYTES = 4 * (2 * WIDTH + 2 * WIDTH * WIDTH + 2 * WIDTH)

local Block = nn.Module:extend("Block")

function Block:init(width)
  width = width or WIDTH
  self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
end

function Block:forward(x)
  return x + self.down(self.up(self.norm(x)):tanh())
end

-- Calls its blocks in the order that it is given.
local Stack = nn.Module:extend("Stack")

function Stack:init(count, width)
  self.blocks = nn.ModuleList()
  for _ = 1, count do self.blocks:append(Block(width)) end
end

function Stack:forward(x, order, run)
  for i = 1, order and #order or self.blocks:size() do
    local block = self.blocks:get((order and order[i] or i) - 1)
    x = run and run(block, x) or block(x)
  end
  return x
end

local function build(...)
  dt.manual_seed(3)
  return Stack(...)
end

local function rows(on, placements, width)
  return dt.randn({5, width or WIDTH}, {generator = dt.generator(1), mesh = on, placements = placements})
end

local function step(model, x, ...)
  model(x, ...):to("float32"):pow(2):mean():backward()
end

local function traffic(fn, ...)
  local before = dt.comm_stats()
  fn(...)
  local after = dt.comm_stats()
  return after.collectives - before.collectives, after.bytes_received - before.bytes_received
end

local function assert_collectives(expected, fn, ...)
  assert.equal(ranks > 1 and expected or 0, (traffic(fn, ...)))
end

local function assert_same_grads(reference, model, tolerance)
  local expected = reference:state_dict()
  for name, parameter in model:named_parameters() do
    assert.equal(expected[name].grad == nil, parameter.grad == nil, name)
    if parameter.grad then
      assert.same({parameter.placements, parameter.dtype}, {parameter.grad.placements, parameter.grad.dtype}, name)
      assert.near(0, (parameter.grad:full_tensor() - expected[name].grad):abs():max():item(), tolerance or 1e-5, name)
    end
  end
end

describe("a fully sharded block #transport", function()
  local x = rows(mesh, {S(0)})
  local WAYS = {
    ["one call on the model"] = function(model) return dt.fully_shard(model) end,
    ["a call on each block"] = function(model)
      for _, block in ipairs(model.blocks:children()) do dt.fully_shard(block) end
      return model
    end,
    ["calls before the blocks have a parent"] = function()
      local model = build(0)
      for _ = 1, 4 do model.blocks:append(dt.fully_shard(Block())) end
      return model
    end,
  }

  for _, way in ipairs {"one call on the model", "a call on each block", "calls before the blocks have a parent"} do
    it("takes two gathers and a reduce-scatter, and is prefetched, after " .. way, function()
      local model, reference = WAYS[way](build(4)), build(4)
      for _ = 1, 2 do
        step(reference, rows())
        local count, bytes = traffic(function() model(x):pow(2):backward(dt.ones_like(x) / x:numel()) end)
        assert.same({ranks > 1 and 3 * 4 or 0, 3 * 4 * BLOCK_BYTES * (ranks - 1) / ranks}, {count, bytes})
      end
      assert_same_grads(reference, model)
      local start, started = dt.comm_stats().collectives, {}
      model(x, nil, function(block, input)
        local output = block(input)
        table.insert(started, dt.comm_stats().collectives - start)
        return output
      end)
      assert.same(ranks > 1 and {2, 3, 4, 4} or {0, 0, 0, 0}, started)
    end)
  end

  it("is prefetched in backward, and its gradients leave before backward ends", function()
    local model, start, started = dt.fully_shard(build(4)), nil, {}
    local note = dt.custom_op {
      forward = function(_, input) return input * 1 end,
      backward = function(_, grad)
        table.insert(started, dt.comm_stats().collectives - start)
        return grad
      end,
    }
    local y = model(x, nil, function(block, input) return note(block(input)) end)
    start = dt.comm_stats().collectives
    y:backward(dt.ones_like(y))
    -- Before each block, from the last: its gather, the next one's, and the reduce-scatters of those before.
    assert.same(ranks > 1 and {2, 3 + 1, 4 + 2, 4 + 3} or {0, 0, 0, 0}, started)
  end)

  it("is right when steps take other paths, and a wrong guess holds no memory", function()
    local model, reference = dt.fully_shard(build(4)), build(4)
    for _, order in ipairs {{1, 2, 3, 4}, {1, 3}, {4, 4, 2, 1, 2}, {4}, {2, 1}, {1, 2, 3, 4}} do
      step(reference, rows(), order)
      dt.scope(step, model, x, order)
      assert_same_grads(reference, model)
    end
    local before = expect.live_bytes()
    dt.scope(dt.no_grad, model, x, {1})
    assert.equal(before, expect.live_bytes())
  end)

  it("sees a write that comes after its prefetch", function()
    local model = dt.fully_shard(build(2))
    local weight, bias = model.blocks:get(1).down.weight, model.blocks:get(1).down.bias
    local expected = model(x, {1}):full_tensor():tolist()
    model(x)
    local y = model(x, nil, function(block, input)
      if block == model.blocks:get(1) then dt.no_grad(function() return weight:fill_(0), bias:fill_(0) end) end
      return block(input)
    end)
    assert.same(expected, y:full_tensor():tolist())
  end)

  it("is refused in backward if a bias that a recompute used has changed", function()
    local model = dt.fully_shard(build(2))
    local y = model(x, nil, function(block, input) return dt.recompute(function() return block(input) end) end)
    dt.no_grad(function() model.blocks:get(1).up.bias:add_(1) end)
    assert.error_matches(function() y:sum():backward() end, "dt.recompute needs for its gradient")
  end)

  it("may write to itself after the block before it was recomputed", function()
    local function run(block, input)
      for _, parameter in ipairs(block:parameters()) do dt.no_grad(parameter.mul_, parameter, 0.5) end
      return dt.recompute(function() return block(input) end)
    end
    local model, reference = dt.fully_shard(build(3)), build(3)
    for _ = 1, 2 do
      step(model, x, nil, run)
      step(reference, rows(), nil, run)
    end
    assert_same_grads(reference, model)
  end)

  it("is gathered only twice under recompute and under capture", function()
    local model, reference = dt.fully_shard(build(3)), build(3)
    local function run(input)
      local y = model(input, nil, function(block, h) return dt.recompute(function() return block(h) end) end)
      y:backward(y:detach() * (2 / y:numel()))
    end
    for _, call in ipairs {dt.capture(run), run} do
      for _ = 1, 3 do
        model:zero_grad()
        assert_collectives(3 * 3, call, x)
      end
      reference:zero_grad()
      step(reference, rows())
      assert_same_grads(reference, model)
    end
  end)

  it("is gathered once for all its layers when its parent calls those itself", function()
    local function run(block, input) return input + block.down(block.up(block.norm(input)):tanh()) end
    local function first_layer(block, input) return block.norm(input) end
    local model, reference = dt.fully_shard(build(4)), build(4)
    assert_collectives(4, dt.no_grad, model, x, nil, run)
    local before = expect.live_bytes()
    dt.scope(function() dt.no_grad(model, x, nil, first_layer) end)
    assert.equal(before, expect.live_bytes())
    step(model, x, nil, run)
    step(reference, rows())
    assert_same_grads(reference, model)
  end)

  it("is cast when it is first called inside nn.deferred", function()
    local expected = dt.fully_shard(build(2), mesh, {compute_dtype = "bfloat16"})(x)
    local y = nn.deferred(function() return dt.fully_shard(build(2), mesh, {compute_dtype = "bfloat16"})(x) end)
    assert.same(expected:tolist(), y:tolist())
  end)

  it("may be cut unevenly, or leave a rank nothing", function()
    for _, width in ipairs {1, 7} do
      local model, reference = dt.fully_shard(build(2, width)), build(2, width)
      step(model, rows(mesh, {S(0)}, width))
      step(reference, rows(nil, nil, width))
      assert_same_grads(reference, model)
    end
  end)

  it("is differentiated whole after the model is gone", function()
    local y = dt.fully_shard(build(2))(x)
    if dt.rank() == 0 then expect.live_bytes() end
    assert_collectives(2 * 2, y.backward, y, dt.ones_like(y))
  end)
end)

describe("one call of fully_shard on a whole model", function()
  it("gathers the layers around the blocks together, and a tied weight alone", function()
    local Model = nn.Module:extend("Model")
    function Model:init(tied)
      self.tokens, self.places = nn.Embedding(8, WIDTH), nn.Embedding(8, WIDTH)
      self.stack = Stack(2)
      self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8, {bias = false})
      if tied then self.head.weight = self.tokens.weight end
    end
    function Model:forward(ids) return self.head(self.norm(self.stack(self.tokens(ids) + self.places(ids)))) end
    local ids = dt.arange(0, 8, {placements = {S(0)}})
    assert_collectives(1 + 2 + 1, dt.fully_shard(Model()), ids)
    dt.manual_seed(1)
    local model = dt.fully_shard(Model(true))
    assert_collectives(2 + 2 + 2, model, ids)
    dt.manual_seed(1)
    local reference = Model(true)
    step(reference, dt.arange(0, 8))
    step(model, ids)
    assert_same_grads(reference, model)
  end)

  it("finds blocks that are fields, also in a model that has a parent", function()
    local Model = nn.Module:extend("Model")
    function Model:init() for i = 1, 5 do self["block" .. i] = Block() end end
    function Model:forward(x)
      for i = 1, 5 do x = self["block" .. i](x) end
      return x
    end
    local x = rows(mesh, {S(0)})
    assert_collectives(5, dt.fully_shard(Model()), x)
    assert_collectives(5, dt.fully_shard(nn.Sequential {Model()}), x)
    assert_collectives(5, nn.Sequential {dt.fully_shard(Model())}, x)
  end)

  it("frees a part that leaves a parameter unused", function()
    local Part, Model, most = nn.Module:extend("Part"), nn.Module:extend("Model"), 0
    function Part:init() self.used, self.unused = nn.Linear(512, 508, {bias = false}), nn.LayerNorm(4) end
    function Part:forward(x) return self.used(x) end
    function Model:init() for i = 1, 4 do self["part" .. i] = Part() end end
    function Model:forward(x)
      for i = 1, 4 do
        self["part" .. i](x)
        most = math.max(most, expect.live_bytes())
      end
    end
    local model = nn.deferred(function() return dt.fully_shard(Model()) end)
    local before = expect.live_bytes()
    dt.no_grad(model, rows(mesh, {S(0)}, 512))
    assert.is_true(most - before < 4 * 512 * 508)
  end)

  it("gathers a large one in parts though it has no list of blocks", function()
    local Model, most = nn.Module:extend("Model"), 0
    function Model:init() for i = 1, 8 do self["layer" .. i] = nn.Linear(256, 256, {bias = false}) end end
    function Model:forward(x)
      for i = 1, 8 do
        x = self["layer" .. i](x)
        most = math.max(most, expect.live_bytes())
      end
    end
    local model = nn.deferred(function() return dt.fully_shard(Model()) end)
    local before = expect.live_bytes()
    dt.no_grad(model, rows(mesh, {S(0)}, 256))
    assert.is_true(most - before < 5 * 4 * 256 * 256)
  end)
end)

describe("fully_shard beside tensor parallelism", function()
  expect.on_mesh(it, {2, 2}, "gathers whole blocks of features, and one bucket for each block", function()
    for _, names in ipairs {{"dp", "tp"}, {"tp", "dp"}} do
      for _, size in ipairs {4, 6} do
        local grid, model, reference = dt.mesh({2, 2}, {names = names}), build(2), build(2)
        dt.parallelize(model, grid, {
          ["blocks.*.up"] = dt.parallel.Colwise {block = size}, ["blocks.*.down"] = dt.parallel.Rowwise {block = size},
        }, {axis = "tp"})
        dt.fully_shard(model, grid, {axis = "dp"})
        local x = rows(grid, {dp = S(0)})
        if grid.device == "cpu" then assert_collectives(2 * (1 + 1), model, x) end
        step(model, x)
        step(reference, rows())
        assert_same_grads(reference, model)
      end
    end
  end)
end)

describe("parallelize's reduce_dtype", function()
  local function run(dtype, sequence, reduce_dtype)
    local model, x = build(1):to(dtype), dt.ones({ranks, WIDTH}, {dtype = dtype, mesh = mesh}):cumsum(1):sin()
    dt.parallelize(model, mesh, {
      ["blocks.*.up"] = dt.parallel.Colwise(), ["blocks.*.down"] = dt.parallel.Rowwise(),
      ["blocks.*.norm"] = sequence and dt.parallel.SequenceParallel() or nil,
    }, {reduce_dtype = reduce_dtype})
    local y
    local _, forward = traffic(function() y = model(x) end)
    local _, backward = traffic(y.backward, y, dt.ones_like(y))
    assert.equal(dtype, y.dtype)
    return {forward, backward}, y:full_tensor(), model.blocks:get(0).norm.weight.grad:full_tensor()
  end

  it("sends two bytes less for each term of a sum, forward and backward", function()
    for _, dtype in ipairs {"bfloat16", "float32"} do
      for _, sequence in ipairs {false, true} do
        local bytes, y, grad = run(dtype, sequence)
        local fewer, rounded_y, rounded_grad = run(dtype, sequence, "bfloat16")
        local saved = 2 * (ranks - 1) * WIDTH * (sequence and 1 or 2) -- an all-reduce also gathers
        assert.same({bytes[1] - saved, bytes[2] - saved}, fewer)
        assert.near(0, (y - rounded_y):abs():max():item(), 0.03)
        assert.near(0, (grad - rounded_grad):abs():max():item(), 0.03)
      end
    end
  end)
end)

describe("fully_shard's option", function()
  local x = rows(mesh, {S(0)})

  it("reshard_after_forward = false gathers once for all the micro-batches of a step", function()
    local model, reference = dt.fully_shard(build(3), mesh, {reshard_after_forward = false}), build(3)
    local optimizers = {dt.optim.SGD(model, {lr = 0.1}), dt.optim.SGD(reference, {lr = 0.1})}
    for _ = 1, 2 do
      for _, optimizer in ipairs(optimizers) do optimizer:zero_grad() end
      assert_collectives(3 + 3, function()
        for _, sync in ipairs {false, true} do
          local y = model(x)
          y:backward(y:detach() * (2 / y:numel()), {sync = sync})
          step(reference, rows())
        end
      end)
      assert_same_grads(reference, model)
      dt.no_grad(model, x) -- which leaves it gathered during the update
      for _, optimizer in ipairs(optimizers) do optimizer:step() end
    end
  end)

  it("reduce_dtype rounds each rank's term, and halves the bytes", function()
    for _, dtype in ipairs {"float32", "bfloat16"} do
      local term = dtype == "float32" and 257 or 256
      local layer = dt.fully_shard(nn.Linear(1, WIDTH, {bias = false}), mesh, {reduce_dtype = dtype})
      local y = layer(dt.full({ranks, 1}, 257, {dtype = "float32", placements = {S(0)}}))
      local _, bytes = traffic(y.backward, y, dt.ones_like(y))
      assert.equal((dtype == "float32" and 4 or 2) * WIDTH * (ranks - 1) / ranks, bytes)
      assert.same({"float32", term * ranks}, {layer.weight.grad.dtype, layer.weight.grad:min():item()})
    end
    expect.failure(function() dt.fully_shard(Block(), mesh, {reduce_dtype = "float16"}) end, "would become zero")
  end)

  it("compute_dtype holds no casts between forward and backward", function()
    local model = dt.fully_shard(build(2, 64), mesh, {compute_dtype = "bfloat16"})
    local before = expect.live_bytes()
    local y = model(dt.ones({1, 64}, {mesh = mesh}))
    assert.is_true(expect.live_bytes() - before < 64 * 64)
    assert.equal("bfloat16", y.dtype)
  end)

  it("cast_forward_inputs = false leaves inputs their precision", function()
    local Echo = nn.Linear:extend("Echo")
    function Echo:forward(input) return input, self.weight end
    local layer = dt.fully_shard(Echo(2, 2), mesh, {compute_dtype = "bfloat16", cast_forward_inputs = false})
    local input, weight = layer(dt.tensor({257.5}))
    assert.same({257.5, "bfloat16"}, {input:item(), weight.dtype})
  end)

  it("ignored_params leaves those replicated, and parameters that the axis cuts already stay so", function()
    local model, reference = build(1), build(1)
    local block = model.blocks:get(0)
    block.up.weight = nn.Parameter(dt.distribute_tensor(block.up.weight:detach(), mesh, {S(1)}))
    dt.fully_shard(model, mesh, {ignored_params = block.norm:parameters()})
    assert.same({{R}, {S(1)}, {S(0)}},
      {block.norm.bias.placements, block.up.weight.placements, block.down.weight.placements})
    step(model, x)
    step(reference, rows())
    assert_same_grads(reference, model)
    expect.failure(function() dt.fully_shard(Block(), mesh, {ignored_params = {x}}) end, "entry 1 is")
  end)

  expect.on_mesh(it, {2, 2}, "axis = one of two sends only shards across the other", function()
    local grid = dt.mesh({2, 2}, {names = {"replicate", "shard"}})
    local model, reference = dt.fully_shard(build(3), grid, {axis = "shard"}), build(3)
    local y = model(rows(grid, {S(0), S(0)}))
    -- For each block, half is gathered, half is reduce-scattered, and the two shards of a half are swapped.
    assert.same({3 + 3 + 1, 3 * 1.5 * BLOCK_BYTES}, {traffic(y.backward, y, y:detach() * (2 / y:numel()))})
    step(reference, rows())
    assert_same_grads(reference, model)
  end)

  expect.on_mesh(it, {2, 2}, "axis = a list shards over all of them, around one that cuts experts", function()
    local grid = dt.mesh({2, 2}, {names = {"dp", "cp"}})
    local model, reference = build(2), build(2)
    local block = model.blocks:get(0)
    block.up.weight = nn.Parameter(dt.distribute_tensor(block.up.weight:detach(), grid, {R, S(0)}))
    dt.fully_shard(model, grid, {axis = {"dp", "cp"}})
    assert.same({{S(1), S(0)}, {S(0), S(0)}}, {block.up.weight.placements, block.down.weight.placements})
    step(model, rows(grid, {S(0), S(0)}))
    step(reference, rows())
    assert_same_grads(reference, model)
    expect.failure(function() dt.fully_shard(Block(), grid, {axis = {"dp", 0}}) end, "twice")
  end)
end)
