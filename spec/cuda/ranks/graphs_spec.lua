-- Captured programs on CUDA: runs of kernels become graphs, and transfers go between them.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local transformer = require "spec.support.transformer"

local size = dt.world_size()
local mesh = dt.mesh({size % 2 == 0 and 2 or 1, -1}, {names = {"dp", "tp"}})
local CONFIG = {vocabulary = 11, width = 8, heads = 2, time = 4, layers = 1, fused = true, dropout = 0.1}
local COUNTS = {"cudaStreamBeginCapture", "cudaGraphLaunch", "launches", "ncclAllReduce", "waits"}
local UNFUSED = {fuse = false} -- leaves a small program enough kernels for a graph

local function eagerly(fn) return fn end
local function captured(fn) return dt.capture(fn, {fold = false, merge = false}) end

--- Gives the losses with the final weights, and each step's counts of `counted`, if that is given. The host reads
--- nothing until the end.
local function train(wrap, counted)
  dt.manual_seed(1)
  local model = transformer.Model(CONFIG)
  dt.parallelize(model, mesh, transformer.plan(CONFIG), {axis = "tp"})
  local optimizer, losses, counts = dt.optim.AdamW(model, {lr = 0.01}), {}, {}
  local step = wrap(function(x, y)
    optimizer:zero_grad()
    local loss = dt.cross_entropy(model(x), y)
    loss:backward()
    optimizer:step()
    return loss
  end)
  for i = 1, 5 do
    local ids = dt.randint(0, 11, {4, 5}, {mesh = mesh, placements = {dp = dt.Shard(0)}})
    local x, y = ids:slice(1, 0, 4), ids:slice(1, 1, 5)
    counts[i] = emulated.during(counted or {}, function() losses[i] = step(x, y) end)
  end
  for i, loss in ipairs(losses) do
    losses[i] = loss:item()
  end
  return {losses, model.embed.weight:tolist()}, counts
end

describe("a replayed program", function()
  it("trains as the eager step does #transport", function()
    assert.same(train(eagerly), (train(captured)))
  end)

  it("launches graphs from its second replay on, and never waits for the GPU #emulated", function()
    local _, eager = train(eagerly, COUNTS)
    local _, counts = train(captured, COUNTS)
    local graphs, last = counts[3].cudaStreamBeginCapture, counts[5]
    assert.same({0, 0}, {counts[1].cudaGraphLaunch, counts[2].cudaGraphLaunch})
    assert.is_true(graphs > 0)
    assert.same({graphs, 0, 0}, {last.cudaGraphLaunch, last.cudaStreamBeginCapture, last.waits})
    assert.equal(eager[5].ncclAllReduce, last.ncclAllReduce)
    assert.is_true(last.launches < eager[5].launches / 2)
  end)

  it("keeps the gradients and results that the script holds, also when it is gone itself", function()
    local w = dt.ones({3}, {requires_grad = true})
    local program = dt.capture(function(x)
      w.grad = nil
      local loss = (w * x * 2):sum()
      loss:backward()
      return loss
    end, UNFUSED)
    local losses, grads, pointer = {}, {}, nil
    for i = 1, 6 do
      losses[i], grads[i] = program(dt.full({3}, i)), w.grad
      pointer = i == 4 and grads[4]:data_ptr() or pointer
    end
    program = nil -- luacheck: no unused
    collectgarbage()
    collectgarbage()
    assert.is_true(pointer == grads[4]:data_ptr())
    for i = 1, 6 do
      assert.same({6 * i, {2 * i, 2 * i, 2 * i}}, {losses[i]:item(), grads[i]:tolist()})
    end
  end)

  it("adds to gradients wherever they lie, in a graph while they stay there #emulated", function()
    local w, kept = dt.ones({2}, {requires_grad = true}), {}
    local program = dt.capture(function(x) (w * x * 2):sum():backward() end, UNFUSED)
    for round = 1, 2 do
      w.grad, kept[round] = dt.zeros {2}, w.grad
      local counts
      for i = 1, 4 do
        counts = emulated.during({"cudaGraphLaunch"}, function() program(dt.full({2}, i * round)) end)
      end
      assert.same({{20 * round, 20 * round}, 1}, {w.grad:tolist(), counts.cudaGraphLaunch})
    end
    assert.same({20, 20}, kept[2]:tolist())
  end)

  it("reads an argument that is a view, after what it has written to the same memory", function()
    local state, rows = dt.zeros {4}, dt.arange(0, 40):to("float32"):reshape {10, 4}
    local program = dt.capture(function(own, column)
      state:add_(1)
      return (own * 2 + 1):sum() + (column * 2):sum()
    end, UNFUSED)
    for i = 1, 4 do
      local sum = program(state:slice(0, 1, 3), rows:slice(0, 1, 4):select(1, i - 1))
      assert.equal(4 * i + 2 + 2 * (3 * (i - 1) + 24), sum:item())
    end
    assert.equal(1, program.recordings)
  end)

  it("sees its own writes through an argument that was made from their address", function()
    local state = dt.zeros {2}
    local same = dt.from_pointer(ffi.cast("float *", state:data_ptr()), {2}, {device = "cuda"})
    local program = dt.capture(function(x)
      state:add_(1)
      return (x * 2 + 1):sum()
    end, UNFUSED)
    for i = 1, 4 do
      assert.equal(4 * i + 2, program(same):item())
    end
  end)

  it("runs without a graph the kernels that read a value, as a float mask's gradient with dropout does", function()
    local function gradients(wrap)
      dt.manual_seed(1)
      local x, mask, all = dt.randn {1, 1, 3, 4}, dt.zeros({3, 3}, {requires_grad = true}), {}
      local step = wrap(function()
        mask.grad = nil
        dt.attention(x, x, x, {mask = mask, dropout_p = 0.5}):sum():backward()
      end)
      for i = 1, 4 do
        step()
        all[i] = mask.grad:tolist()
      end
      return all
    end
    assert.same(gradients(eagerly), gradients(captured))
  end)

  it("raises a bad id that a graph meets", function()
    local rows, ids = dt.ones({3, 2}), dt.zeros({2}, {dtype = "int64"})
    local program = dt.capture(function() return (dt.embedding(ids + 1, rows) * 2):exp():sum() end, UNFUSED)
    for _ = 1, 3 do
      assert.near(4 * math.exp(2), program():item(), 1e-4)
    end
    ids:fill_(2)
    expect.failure(function() program():item() end, "index 3 is out of range")
  end)
end)
