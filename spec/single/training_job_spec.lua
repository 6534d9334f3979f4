-- What only a fresh job can show about training: the peak of its memory, and ranks that step differently.

local job = require "spec.support.job"

describe("a fully sharded, deferred model", function()
  it("is never whole on a rank, while it is built, run and differentiated", function()
    local result = job.run {ranks = 4, code = [[
      local dt = require "dtlua"
      local model = dt.nn.deferred(function()
        local layers = dt.nn.Sequential()
        for _ = 1, 32 do layers:append(dt.nn.Linear(128, 128, {bias = false})) end
        return dt.fully_shard(layers)
      end)
      local function peak_in_layers() return dt.memory_stats().peak / (128 * 128 * 4) end
      local built = peak_in_layers()
      local loss = model(dt.ones({4, 128}, {placements = {dt.Shard(0)}})):sum()
      local forward = peak_in_layers()
      loss:backward()
      dt.print(built, forward, peak_in_layers())
    ]]}
    assert.equal(0, result.status, result.stderr)
    local built, forward, backward = result.stdout:match "(%S+)%s+(%S+)%s+(%S+)"
    -- The shards of 32 layers take as much as 8 whole ones, and so do those of their gradients.
    assert.is_true(tonumber(built) < 8 + 1, built)
    assert.is_true(tonumber(forward) < 8 + 2, forward)
    assert.is_true(tonumber(backward) < 16 + 4, backward)
  end)
end)

describe("ranks that step at different rates", function()
  it("are told when they next exchange the parameter", function()
    local result = job.run {ranks = 2, code = [[
      local dt = require "dtlua"
      local w = dt.ones({2}, {placements = {dt.Shard(0)}, requires_grad = true})
      w:sum():backward()
      dt.optim.SGD({w}, {lr = 1 + dt.rank()}):step()
      print(w:tolist()[1])
    ]]}
    assert.same({1, ""}, {result.status, result.stdout})
    assert.matches("disagree", result.stderr, 1, true)
  end)
end)
