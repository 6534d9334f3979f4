-- Linear algebra on CUDA goes through the host, so a captured program runs it between its graphs.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"

describe("a captured solve #emulated", function()
  it("reads each replay's matrices, while the kernels around it are graphs", function()
    local program = dt.capture(function(a)
      local inverse = dt.linalg.inv(((a * 2 + 1) * 2 + 2) / 4 - 1)
      return ((inverse * 2 + 1) * 2 + 2) / 4 - 1
    end, {fuse = false}) -- so that there are enough kernels for graphs
    for call = 1, 4 do
      local a, inverse = dt.full({4, 1, 1}, 2 ^ call, {placements = {dt.Shard(0)}}), nil
      local counts = emulated.during({"cudaGraphLaunch"}, function() inverse = program(a) end)
      assert.same({2 ^ -call, 2 ^ -call}, {inverse:min():item(), inverse:max():item()})
      assert.is_true(call < 4 or counts.cudaGraphLaunch >= 2)
    end
  end)
end)
