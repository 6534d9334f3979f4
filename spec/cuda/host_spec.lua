-- The CUDA device in one process: what makes the host wait, deferred faults, and memory.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"
local expect = require "spec.support.expect"

local function ids(list)
  return dt.tensor(list, {dtype = "int64"})
end

describe("the host", function()
  it("waits for no op, upload or free, but for a value #emulated", function()
    dt.synchronize()
    local total
    local counts = emulated.during({"waits", "launches"}, function()
      local x = dt.embedding(ids {2, 0}, dt.tensor {{1, 2}, {3, 4}, {5, 6}})
      local y = dt.cat({x, x:transpose(0, 1)}, 0):matmul(dt.ones {2, 3}) * dt.tensor(2, {device = "cpu"})
      y[0] = dt.randn {3}:softmax(0):sum()
      x:free()
      total = y:sum()
    end)
    assert.equal(0, counts.waits)
    assert.is_true(counts.launches > 5 and emulated.count "queued" >= counts.launches)
    assert.equal(1, emulated.during({"waits"}, function() assert.near(3 + 6 * 17, total:item(), 1e-4) end).waits)
  end)

  it("carries data larger than its pinned buffers both ways", function()
    local count = 5 * 2 ^ 20 + 3 -- over 20 MiB
    local ramp = dt.arange(0, count, {dtype = "int32", device = "cpu"})
    assert.is_true(ramp:to "cuda":to "cpu":eq(ramp):all():item())
  end)

  it("may change what it has uploaded before the GPU has read it", function()
    local x = dt.ones({3}, {device = "cpu"})
    local uploaded = x:to "cuda"
    x:zero_()
    assert.same({1, 1, 1}, uploaded:tolist())
  end)
end)

describe("a fault in a kernel", function()
  it("is raised once, at the next value, with the bad id", function()
    local rows = dt.embedding(ids {1, 7}, dt.ones {4, 2})
    expect.failure(function() rows:tolist() end, "index 7 is out of range for a dim of size 4", "earlier op")
    assert.same({{1, 1}}, dt.embedding(ids {3}, dt.ones {4, 2}):tolist())
  end)

  it("is not swallowed by tostring, which names a device other than the default", function()
    dt.embedding(ids {7}, dt.ones {4, 2})
    expect.failure(function() return (tostring(dt.ones {1})) end, "index 7")
    assert.equal("tensor([1], shape=[1], dtype=float32)", tostring(dt.ones {1}))
    assert.equal("tensor([1], shape=[1], dtype=float32, device=cpu)", tostring(dt.ones {1}:to "cpu"))
  end)

  it("is raised by synchronize", function()
    local _ = ids {5, 6} % ids {2, 0}
    expect.failure(function() dt.synchronize() end, "integer division by zero")
    dt.synchronize()
  end)
end)

describe("memory", function()
  if os.getenv "DTLUA_CUDA_CACHE" ~= "0" then
    it("is reused without asking the GPU again #emulated", function()
      local function step() dt.scope(function() return (dt.ones {300, 7} * 2):sum(0):free() end) end
      step()
      assert.same({cudaMalloc = 0, cudaFree = 0}, emulated.during({"cudaMalloc", "cudaFree"}, function()
        for _ = 1, 20 do step() end
      end))
    end)
  end

  it("is counted as live, and then as cached", function()
    collectgarbage()
    local x = dt.empty({3 * 2 ^ 20}, {dtype = "uint8"})
    local before = dt.memory_stats()
    x:free()
    local after = dt.memory_stats()
    assert.same({3 * 2 ^ 20, 3 * 2 ^ 20}, {before.live - after.live, after.cached - before.cached})
  end)

  it("reports the sizes when it runs out, and works afterwards", function()
    expect.failure(function() dt.empty {2 ^ 40} end, "out of cuda memory: needed 4 TiB, while tensors hold", "free of")
    assert.equal(3, dt.ones {3}:sum():item())
  end)
end)
