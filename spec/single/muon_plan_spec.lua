-- The FLOPs of Muon's step, as a dry run counts them.

local cjson = require "cjson"
local job = require "spec.support.job"

describe("Muon", function()
  it("orthogonalizes each matrix once, and shares them evenly, in any layout", function()
    local script = job.temp_dir() .. "/muon.lua"
    job.write_file(script, [[
local dt = require "dtlua"
local mesh, params = dt.mesh {2, 2}, {}
for _, placements in ipairs {{}, {dt.Shard(0), dt.Shard(1)}, {dt.Replicate(), dt.Shard(1)}} do
  for _, shape in ipairs {{16, 64}, {64, 16}, {16, 64}, {16, 64}} do
    local w = dt.zeros(shape, {mesh = mesh, placements = placements, requires_grad = true})
    w.grad, params[#params + 1] = dt.zeros_like(w), w
  end
end
dt.optim.Muon(params):step()
]])
    local result = job.shell("bin/dtlua plan --json -n 4 " .. job.quote(script), {cwd = job.root})
    assert.equal(0, result.status, result.stderr)
    local of_one = 5 * (2 * (2 * 16 * 16 * 64) + 2 * 16 * 16 * 16) -- five steps of three products
    for rank = 1, 4 do
      assert.equal(3 * of_one, cjson.decode(result.stdout).ranks[rank].flops)
    end
  end)
end)
