-- dt.pipeline against the same model on one rank, in plain tensors.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local sampling = require "spec.support.sampling"
local transformer = require "spec.support.transformer"

local nn, size = dt.nn, dt.world_size()
local line = dt.mesh({ size }, { names = { "pp" } })
local function place(position) return line:select("pp", position % size) end

local function whole(x)
  return x.mesh and x:redistribute(line, {}):full_tensor() or x
end

local function assert_close(expected, actual, what)
  assert.same(expected.shape, actual.shape, what)
  assert.near(0, (expected - whole(actual)):abs():max():item(), 1e-5, what)
end

local function assert_same_grads(expected, actual)
  local others = actual:parameters()
  for i, parameter in ipairs(expected:parameters()) do
    assert.equal(parameter.grad == nil, others[i].grad == nil, "parameter " .. i)
    if parameter.grad then assert_close(parameter.grad, others[i].grad, "parameter " .. i) end
  end
end

local function linears(count)
  dt.manual_seed(3)
  local layers = {}
  for i = 1, count do
    layers[i] = nn.Linear(4, 4)
  end
  return layers
end

local function placed(layers)
  for i, layer in ipairs(layers) do
    dt.distribute_module(layer, place(i - 1))
  end
  return layers
end

describe("a pipelined transformer", function()
  local STEPS, LAYERS = math.max(sampling.count(4, 20), 2), 4

  local Ends = nn.Module:extend("Ends")
  function Ends:init(model, position, count)
    self.blocks, self.recompute = nn.Sequential(), model.recompute
    for i = (position - 1) * LAYERS / count, position * LAYERS / count - 1 do
      self.blocks:append(model.blocks:get(i))
    end
    for _, name in ipairs(({ { "embed", "positions" }, [count] = { "norm", "head" } })[position] or {}) do
      self[name] = model[name]
    end
  end
  function Ends:forward(x)
    if self.embed then x = self.embed(x) + self.positions.weight end
    local function rest(y) return self.head and self.head(self.norm(self.blocks(y))) or self.blocks(y) end
    return self.recompute and dt.recompute(rest, x) or rest(x)
  end

  local function build(setup)
    local config = { vocabulary = 11, width = 8, heads = 2, time = 4, layers = LAYERS, fused = true }
    config.dropout, config.recompute = setup.dropout, setup.recompute
    dt.manual_seed(1)
    return nn.deferred(function()
      local model = transformer.Model(config)
      local stages, count = { model }, setup.schedule == "interleaved" and 4 or 2
      for i = 1, setup.mesh and count or 0 do
        stages[i] = Ends(model, i, count)
      end
      for i, stage in ipairs(setup.mesh and stages or {}) do
        local mesh = setup.mesh:select("pp", (i - 1) % 2)
        local plan = transformer.block_plan(config, setup.sharded, "blocks.*.")
        plan.embed, plan.head = stage.embed and dt.parallel.Rowwise(), stage.head and dt.parallel.Colwise()
        dt.parallelize(stage, mesh, plan, { axis = "tp" })
        if setup.sharded then dt.fully_shard(stage, mesh, { axis = "dp" }) end
      end
      return model, dt.pipeline(stages, { microbatches = 3, schedule = setup.schedule, loss = dt.cross_entropy })
    end)
  end

  local function draw_batch(mesh)
    local ids = dt.randint(0, 11, { 7, 5 }, { mesh = mesh, placements = mesh and { dp = dt.Shard(0) } })
    return ids:slice(1, 0, 4), ids:slice(1, 1, 5)
  end

  --- The losses and gradient norms of some steps, and how often a captured step was recorded.
  local function train(setup)
    local model, pipeline = build(setup)
    local optimizer, numbers = dt.optim.SGD(model, { lr = 0.1, momentum = 0.5 }), {}
    local function step(x, y)
      optimizer:zero_grad()
      local loss, norm = pipeline:step(x, y), dt.clip_grad_norm(model, 2)
      optimizer:step()
      return loss, norm
    end
    step = setup.captured and dt.capture(step) or step
    for i = 1, STEPS do
      local loss, norm = step(draw_batch(setup.mesh))
      numbers[2 * i - 1], numbers[2 * i] = whole(loss):item(), whole(norm):item()
    end
    return numbers, setup.captured and step.recordings
  end

  local one_rank
  lazy_setup(function() one_rank = train { dropout = 0.2 } end)

  for _, shape in ipairs { { 2, 1, 1 }, { 2, 1, 2 }, { 2, 2, 1 }, { 2, 2, 2 } } do
    local ranks = shape[1] * shape[2] * shape[3]
    local mesh = (ranks == size or ranks == size - 1) and dt.mesh(shape, { names = { "pp", "dp", "tp" } })
    local where = ("on pp=%d, dp=%d, tp=%d"):format(unpack(shape))
    for _, setup in ipairs(mesh and {
      { name = "in GPipe's order", schedule = "gpipe" },
      { name = "in 1F1B's order", schedule = "1f1b" },
      { name = "when fully sharded and recomputed", sharded = true, recompute = true },
      { name = "when captured", captured = true },
      { name = "when interleaved", schedule = "interleaved" },
      { name = "when all of those", schedule = "interleaved", sharded = true, recompute = true, captured = true },
    } or {}) do
      it(("has one rank's losses and norms, with ties and dropout, %s, %s"):format(where, setup.name), function()
        setup.mesh, setup.dropout = mesh, 0.2
        local numbers, recordings = train(setup)
        for i, number in ipairs(one_rank) do
          assert.near(number, numbers[i], 1e-4)
        end
        assert.equal(setup.captured and 1, recordings)
      end)
    end

    if mesh then
      it("has the loss, gradients and outputs of the unpipelined model " .. where, function()
        local reference = build {}
        local x, y = draw_batch(nil)
        local loss = dt.cross_entropy(reference(x), y)
        loss:backward()
        local model, pipeline = build { mesh = mesh }
        local own = pipeline:step(draw_batch(mesh))
        assert.equal(mesh:coordinate() ~= nil, own.mesh:coordinate() ~= nil)
        assert_close(loss, own)
        assert_same_grads(reference, model)
        assert.equal(model.embed.weight, model.head.weight)
        assert_close(reference(x), pipeline(x))
      end)

      it("resumes from a checkpoint of the unpipelined model, which resumes from its own, " .. where, function()
        local folder = files.shared_folder()
        local function resume(setup, steps)
          local model, pipeline = build(setup)
          local optimizer, loss = dt.optim.AdamW(model, { lr = 0.01 }), nil
          local state = { model = model, optimizer = optimizer, random = dt.default_generator() }
          if setup.load then dt.checkpoint.load(folder, state) end
          for _ = 1, steps do
            optimizer:zero_grad()
            loss = pipeline:step(draw_batch(setup.mesh))
            optimizer:step()
          end
          dt.checkpoint.save(folder, state)
          return whole(loss):item()
        end
        local unbroken = resume({ dropout = 0.2 }, 3)
        resume({ dropout = 0.2 }, 1)
        resume({ dropout = 0.2, load = true, mesh = mesh, schedule = "interleaved" }, 1)
        assert.near(unbroken, resume({ dropout = 0.2, load = true }, 1), 1e-4)
      end)
    end
  end

  it("draws as the unpipelined model does with one micro-batch, and otherwise anew for each", function()
    local function masks(run)
      dt.manual_seed(5)
      return whole(run(dt.ones({ 2, 64 }))):tolist(), dt.default_generator():state().offset
    end
    local function pipeline(microbatches)
      return dt.pipeline({ { nn.Dropout(0.3), mesh = place(0) }, { nn.Dropout(0.3), mesh = place(1) } },
        { microbatches = microbatches })
    end
    assert.same({ masks(nn.Sequential { nn.Dropout(0.3), nn.Dropout(0.3) }) }, { masks(pipeline(1)) })
    local rows = masks(pipeline(2))
    assert.is_not.same(rows[1], rows[2])
    assert.is_not.same(rows[2], whole(pipeline(2)(dt.ones({ 2, 64 }))):tolist()[1])
    assert.equal(0, select(2, masks(pipeline(2):eval())))
  end)
end)

describe("a pipeline's stages", function()
  local x, y = dt.randn({ 5, 4 }), dt.randn({ 5, 4 })

  local function reference_of(count)
    local reference = nn.Sequential(linears(count))
    local loss = dt.mse_loss(reference(x), y)
    loss:backward()
    return reference, loss
  end

  it("may be one, or more than the meshes, with any number of micro-batches", function()
    for _, case in ipairs { { 1, 2 }, { 2, 1 }, { 3, 9 }, { 5, 3 }, { 8, 5 } } do
      local reference, loss = reference_of(case[1])
      for _, schedule in ipairs { "gpipe", "1f1b", "interleaved" } do
        local pipeline = dt.pipeline(placed(linears(case[1])),
          { microbatches = case[2], schedule = schedule, loss = dt.mse_loss })
        assert.near(loss:item(), whole(pipeline:step(x, y)):item(), 1e-5)
        assert_same_grads(reference, pipeline)
      end
    end
  end)

  it("may be interleaved with functions between them, and a loss that needs the whole batch", function()
    local function root(output, target) return dt.mse_loss(output, target):sqrt() end
    local function with_activations(layers)
      local list = {}
      for i, layer in ipairs(layers) do
        list[2 * i - 1], list[2 * i] = layer, nn.GELU()
      end
      return list
    end
    local reference = nn.Sequential(with_activations(linears(2 * size)))
    local loss = root(reference(x), y)
    loss:backward()
    local list = with_activations(placed(linears(2 * size)))
    local pipeline = dt.pipeline(list, { schedule = "interleaved", loss = root })
    assert_close(loss, pipeline:step(x, y))
    assert_same_grads(reference, pipeline)
    assert_close(reference(x), pipeline(x))
  end)

  it("take batches that are plain, or on any of the meshes", function()
    local reference, loss = reference_of(2)
    for _, mesh in ipairs { place(0), place(1), line } do
      local pipeline = dt.pipeline(placed(linears(2)), { loss = dt.mse_loss })
      local cut = { dt.Shard(0) }
      assert_close(loss, pipeline:step(dt.distribute_tensor(x, mesh, cut), dt.distribute_tensor(y, mesh, cut)))
      assert_same_grads(reference, pipeline)
    end
  end)

  it("give the batch's mean when ids are ignored, also all of a micro-batch's", function()
    local function own(logits, ids, count_per_row)
      return dt.cross_entropy(logits, ids, { reduction = "sum" }) / (count_per_row * ids:size(0))
    end
    local reference, ids = nn.Sequential(linears(2)), dt.tensor({ -100, -100, 3, -100, 1 }, { dtype = "int64" })
    local loss = dt.cross_entropy(reference(x), ids)
    loss:backward()
    for _, case in ipairs { { dt.cross_entropy, ids }, { own, { ids, ids:ne(-100):sum() / 5 } } } do
      local pipeline = dt.pipeline(placed(linears(2)), { microbatches = 3, loss = case[1] })
      assert_close(loss, pipeline:step(x, case[2]))
      assert_same_grads(reference, pipeline)
    end
  end)

  it("leave a plain batch to an input_fn, and may hold local code", function()
    local layers, cut = linears(2), { dt.Shard(0) }
    dt.distribute_module(layers[1], line, {
      input_fn = function(_, inputs, mesh) return dt.distribute_tensor(inputs[1], mesh, cut) end,
    })
    local double = dt.local_map(function(piece) return piece * 2 end, { out_placements = { cut } })
    local function same(h) return double(h) / 2 end
    dt.pipeline({ layers[1], { same, mesh = place(0) }, { layers[2], mesh = place(1) } },
      { loss = dt.mse_loss }):step(x, y)
    assert_same_grads(reference_of(2), nn.ModuleList(layers))
  end)

  it("may be functions, or plain modules with a mesh, and pass several values", function()
    local function parts()
      local a, b, unused = unpack(linears(3))
      return nn.ModuleList { a, b, unused }, function(input, scale)
        return a(input), { skip = input * scale, kept = input:gt(0) }, unused(input), 2
      end, function(h, extra, _, factor)
        return b(h:relu_()) * factor + extra.skip:masked_fill(extra.kept, 0)
      end
    end
    local leaves = { x:clone():requires_grad_(), x:clone():requires_grad_() }
    local reference, first, second = parts()
    dt.mse_loss(second(first(leaves[1]:exp(), 3)), y):backward()

    local model
    model, first, second = parts()
    for i, position in ipairs { 0, 1, 0 } do
      dt.distribute_module(model:get(i - 1), place(position))
    end
    dt.pipeline({ { first, mesh = place(0) }, { second, mesh = place(1) }, dt.clone },
      { microbatches = 2, loss = dt.mse_loss }):step({ leaves[2]:exp(), 3 }, y)
    assert_same_grads(reference, model)
    if place(0):coordinate() then assert_close(leaves[1].grad, leaves[2].grad) end

    local layers = linears(2)
    local pipeline = dt.pipeline({ { layers[1], mesh = line }, { layers[2], mesh = place(1) } }, { loss = dt.mse_loss })
    pipeline:step(x, y)
    assert_same_grads(reference_of(2), pipeline)
  end)

  it("may be frozen, add to earlier gradients, and leave them alone under no_grad", function()
    local reference, loss = reference_of(2)
    dt.mse_loss(reference(x), y):backward()
    reference:get(0):zero_grad()
    local pipeline = dt.pipeline(placed(linears(2)), { loss = dt.mse_loss })
    pipeline["0"]:requires_grad_(false)
    pipeline:step(x, y)
    pipeline:step(x, y)
    assert_close(loss, dt.no_grad(pipeline.step, pipeline, x, y))
    assert_same_grads(reference, pipeline)
  end)

  it("may share a whole module, and consist of a tied weight alone", function()
    local function tied()
      local a, b = unpack(linears(2))
      b.weight, b.bias = a.weight, nil
      return { a, b, a }
    end
    local reference, layers = nn.Sequential(tied()), tied()
    dt.mse_loss(reference(x), y):backward()
    placed { layers[1], layers[2] }
    layers[3] = { layers[3], mesh = place(2) }
    local pipeline = dt.pipeline(layers, { loss = dt.mse_loss })
    pipeline:step(x, y)
    assert_same_grads(reference, pipeline)
    assert.equal(place(1), dt.pipeline({ layers[1], layers[2] })(x).mesh)
  end)

  it("reduce data-parallel gradients once in a step, also when they share a mesh", function()
    local function collectives(microbatches)
      local layers = linears(2)
      local function make(ids)
        return dt.parallel.per_row(dt.ones({ ids:size(0) * size, 4 }, { placements = { pp = dt.Shard(0) } }))
      end
      local pipeline = dt.pipeline({ make, { layers[1], mesh = line }, { layers[2], mesh = line } },
        { microbatches = microbatches, loss = dt.sum })
      local before = dt.comm_stats().collectives
      pipeline:step(x)
      assert.same({ dt.Replicate() }, { unpack(layers[2].weight.grad.placements) })
      return dt.comm_stats().collectives - before
    end
    local expected = size > 1 and 2 or 0 -- one bucket, and the loss
    assert.same({ expected, expected }, { collectives(1), collectives(5) })
  end)
end)

describe("a pipeline's schedule", function()
  --- Each stage's order, such as "FFBFBB", and the most bytes that the first one held.
  local function observe(schedule, stages, microbatches, meshes)
    local orders, by_mesh, list, most, start = {}, {}, {}, 0, nil
    for i = 1, stages do
      local turn = (i - 1) % (meshes or stages)
      orders[i], by_mesh[turn + 1] = "", by_mesh[turn + 1] or {}
      local function ran(kind)
        orders[i] = orders[i] .. kind
        table.insert(by_mesh[turn + 1], kind .. i - 1)
      end
      local note = dt.custom_op {
        forward = function(ctx, x)
          ran "F"
          ctx:save(dt.zeros({ 2 ^ 14 }, { mesh = x.mesh }))
          most = math.max(most, dt.memory_stats().live - start)
          return x + 1
        end,
        backward = function(_, grad)
          ran "B"
          return grad
        end,
      }
      list[i] = { note, mesh = place(turn) }
    end
    local pipeline = dt.pipeline(list, { schedule = schedule, microbatches = microbatches, loss = dt.mean })
    collectgarbage()
    start = dt.memory_stats().live
    pipeline:step(dt.ones({ microbatches }, { requires_grad = true }))
    return orders, math.floor(most / 2 ^ 16), by_mesh
  end

  it("is GPipe's or 1F1B's on each stage", function()
    assert.same({ "FFFFBBBB", "FFFFBBBB", "FFFFBBBB" }, (observe("gpipe", 3, 4)))
    assert.same({ "FFFBFBBB", "FFBFBFBB", "FBFBFBFB" }, (observe("1f1b", 3, 4)))
  end)

  it("holds all micro-batches in GPipe, and in 1F1B only as many as there are stages from here on", function()
    assert.equal(8, (select(2, observe("gpipe", size, 8))))
    assert.equal(size - dt.rank(), (select(2, observe("1f1b", size, 8))))
  end)

  if size > 1 then
    it("has two stages inside their tasks at once, forward and backward", function()
      local folder, met = files.shared_folder(), {}
      local function meet(name)
        files.write(("%s/%s %d"):format(folder, name, dt.rank()), "")
        local other, deadline = ("%s/%s %d"):format(folder, name, 1 - dt.rank()), dt.clock() + 60
        repeat
          met[name] = os.remove(other)
        until met[name] or dt.clock() > deadline
      end
      local function stage(rank, meetings)
        local counts = { F = 0, B = 0 }
        local function pass(kind)
          return function(_, x)
            counts[kind] = counts[kind] + 1
            local name = meetings[kind .. counts[kind]]
            if name and dt.rank() == rank then meet(name) end
            return x + 1
          end
        end
        return { dt.custom_op { forward = pass "F", backward = pass "B" }, mesh = place(rank) }
      end
      dt.pipeline({ stage(0, { F2 = "fill", B1 = "steady", B2 = "drain" }),
        stage(1, { F1 = "fill", F2 = "steady", F3 = "drain" }) },
        { microbatches = 3, loss = dt.mean }):step(dt.ones({ 3 }, { requires_grad = true }))
      assert.same(dt.rank() < 2 and { fill = true, steady = true, drain = true } or {}, met)
    end)

    it("leaves only a rank's own stage in its captured program", function()
      local pipeline = dt.pipeline({ { dt.tanh, mesh = place(0) }, { dt.sin, mesh = place(1) } }, { loss = dt.mean })
      local program = dt.capture(function(x) return pipeline:step(x) end)
      program(dt.ones({ 4 }, { mesh = place(0), requires_grad = true }))
      local text = program:describe()
      assert.same({ dt.rank() == 0, dt.rank() == 1 }, { text:find "tanh" ~= nil, text:find "sin" ~= nil })
    end)
  end

  it("is Megatron's when it is interleaved", function()
    if size < 2 then return assert.same({ "FBFBFB", "FBFBFB" }, (observe("interleaved", 2, 3, 1))) end
    local _, most, by_mesh = observe("interleaved", 4, 4, 2)
    assert.equal("F0 F0 F2 F2 F0 B2 F0 B2 F2 B0 F2 B0 B2 B2 B0 B0", table.concat(by_mesh[1], " "))
    assert.equal("F1 F1 F3 B3 F3 B3 F1 B1 F1 B1 F3 B3 F3 B3 B1 B1", table.concat(by_mesh[2], " "))
    assert.equal(({ 5, 3, 0, 0 })[dt.rank() + 1] or 0, most)
    assert.equal(most, (select(2, observe("interleaved", 4, 12, 2))))
  end)
end)

describe("dt.pipeline", function()
  local x = dt.ones({ 4, 4 })
  local function pipeline(loss) return dt.pipeline(placed(linears(2)), { loss = loss }) end

  it("refuses bad stages and options", function()
    expect.failure(function() dt.pipeline({}) end, "at least one stage")
    expect.failure(function() dt.pipeline(nn.ReLU()) end, "the stages must be a list")
    expect.failure(function() dt.pipeline({ dt.relu, x }) end, "stage 1 must be a module", "a tensor")
    expect.failure(function() dt.pipeline({ { dt.relu, mseh = line } }) end, 'did you mean "mesh"')
    expect.failure(function() dt.pipeline({ { dt.relu, line } }) end, "{stage, mesh = mesh}")
    expect.failure(function() dt.pipeline({ { dt.relu, mesh = 0 } }) end, "needs a mesh")
    expect.failure(function() dt.pipeline({ dt.relu }, { microbatches = 0 }) end, "at least 1")
    expect.failure(function() dt.pipeline({ dt.relu }, { microbatches = 1.5 }) end, "whole number")
    expect.failure(function() dt.pipeline({ dt.relu }, { micro_batches = 2 }) end, 'did you mean "microbatches"')
    expect.failure(function() dt.pipeline({ dt.relu }, { schedule = "1F1B" }) end, '"gpipe" or "1f1b"')
    expect.failure(function() dt.pipeline({ dt.relu }, { loss = "mse" }) end, "loss: needs a function")
    expect.failure(function() dt.pipeline({ placed(linears(1))[1], nn.Linear(4, 4) }) end, '"weight" of stage 1 is')
    if size > 1 then
      expect.failure(function() dt.pipeline({ nn.Sequential(placed(linears(2))) }) end, "stage 0 has parts on")
    end
    if size > 2 then
      local list = {}
      for i, turn in ipairs { 0, 1, 2, 1, 0 } do
        list[i] = { dt.relu, mesh = place(turn) }
      end
      expect.failure(function() dt.pipeline(list, { schedule = "interleaved" }) end, "take turns", "stage 3 is on")
    end
  end)

  it("refuses bad batches and losses", function()
    expect.failure(function() pipeline(nil):step(x, x) end, "has no loss")
    expect.failure(function() pipeline(dt.mse_loss).step(x, x) end, "pipeline:step(...)")
    expect.failure(function() pipeline(dt.mse_loss):step(x, x, x) end, "as a list")
    expect.failure(function() pipeline(dt.mse_loss):step(nil, x) end, "needs an input")
    expect.failure(function() pipeline(dt.mse_loss):step(x, x:slice(0, 0, 3)) end, "4 rows and another 3")
    expect.failure(function() pipeline(dt.sum):step(x:slice(0, 0, 0)) end, "no rows")
    expect.failure(function() pipeline(dt.sub):step(x, x) end, "one element", "[2, 4]")
    expect.failure(function() pipeline(dt.sum):requires_grad_(false):step(x) end, "dt.no_grad")
    expect.failure(function() dt.pipeline({ dt.relu, dt.sum })(x) end, "joined along dim 0")
    expect.failure(function() dt.pipeline({ function() end })(x) end, "stage 0 returned nothing")
    expect.failure(function() dt.pipeline({ function(h) return h, dt.manual_seed(77) end })(x) end, "cannot seed")
  end)

  if size > 1 then
    it("refuses a write to a tied parameter's replica, and gives the field back after an error", function()
      local a, b = unpack(linears(2))
      b.weight = a.weight
      local tied = dt.pipeline(placed { a, b })
      local hook = b:register_forward_pre_hook(function() b.weight:zero_() end)
      expect.failure(function() tied(x) end, 'wrote to "weight"')
      hook:remove()
      b:register_forward_pre_hook(function() error("stop") end)
      expect.failure(function() tied(x) end, "stop")
      assert.equal(place(0), b.weight.mesh)
    end)
  end
end)
