-- Captured programs on CUDA: runs of kernels become graphs, and transfers go between them.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"
local expect = require "spec.support.expect"
local transformer = require "spec.support.transformer"

local size = dt.world_size()
local mesh = dt.mesh({size % 2 == 0 and 2 or 1, -1}, {names = {"dp", "tp"}})
local CONFIG = {vocabulary = 11, width = 8, heads = 2, time = 4, layers = 1, fused = true, dropout = 0.1}
local COUNTS = {"cudaStreamBeginCapture", "cudaGraphLaunch", "launches", "ncclAllReduce", "waits"}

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

  it("raises a bad id that a graph meets", function()
    local rows, ids = dt.ones({3, 2}), dt.zeros({2}, {dtype = "int64"})
    local program = dt.capture(function() return (dt.embedding(ids + 1, rows) * 2):exp():sum() end)
    for _ = 1, 3 do
      assert.near(4 * math.exp(2), program():item(), 1e-4)
    end
    ids:fill_(2)
    expect.failure(function() program():item() end, "index 3 is out of range")
  end)
end)
