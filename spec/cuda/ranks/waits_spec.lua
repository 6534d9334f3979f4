-- That making tensors does not wait for the GPU.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"
local job = require "spec.support.job"

local SHARDED = {placements = {dt.Shard(0)}}

--- Runs `make` behind unfinished work, and gives its result.
local function without_waiting(make)
  make() -- which may make a communicator
  dt.synchronize()
  local made = dt.ones({8}) + 1
  assert.same({waits = 0}, emulated.during({"waits"}, function() made = make() end))
  return made
end

describe("the host does not wait for the GPU #emulated", function()
  it("to fill a tensor with the value of another", function()
    for _, value in ipairs {dt.tensor(6), dt.arange(0, 4, SHARDED):sum()} do
      for _, options in ipairs {{}, SHARDED} do
        assert.same({6, 6, 6}, without_waiting(function() return dt.full({3}, value, options) end):tolist())
      end
    end
  end)

  it("to take a batch from a file or a tensor", function()
    local path = job.temp_dir() .. "/samples.npy"
    dt.npy.save(path, dt.arange(0, 12))
    for _, source in ipairs {path, dt.arange(0, 12), dt.arange(0, 12, SHARDED)} do
      local loader = dt.data.loader(source, {batch_size = 4, placements = SHARDED.placements})
      assert.same({4, 5, 6, 7}, without_waiting(function() return loader:next() end):tolist())
    end
  end)
end)
