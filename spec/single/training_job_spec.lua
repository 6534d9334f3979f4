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

describe("the peak of a fully sharded training step #cpu", function()
  local function peak(dtype, form)
    local result = job.run {ranks = 2, args = {dtype, form}, code = [[
      local dt = require "dtlua"
      local nn, x = dt.nn, dt.randn({64, 64}, {placements = {dt.Shard(0)}})
      local model = nn.deferred(function()
        local layers = nn.Sequential()
        for _ = 1, 6 do layers:append(nn.Sequential {nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)}) end
        return dt.fully_shard(layers, nil, {compute_dtype = arg[1]})
      end)
      local optimizer = dt.optim.SGD(model)
      local function step()
        optimizer:zero_grad()
        model(x):sum():backward()
        optimizer:step()
      end
      local call = arg[2] == "captured" and dt.capture(step) or step
      for _ = 1, 3 do dt.scope(call) end
      dt.print(dt.memory_stats().peak)
    ]]}
    assert.equal(0, result.status, result.stderr)
    return tonumber(result.stdout)
  end

  it("is lower in bfloat16, and no higher when captured", function()
    local eager, half, captured = peak("float32", "eager"), peak("bfloat16", "eager"), peak("float32", "captured")
    assert.is_true(half < eager and captured <= eager, table.concat({eager, half, captured}, " "))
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
