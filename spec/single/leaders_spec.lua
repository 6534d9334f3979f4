-- Collectives through the leaders of hosts, on hosts that the ranks only pretend to be on.

local collectives = require "spec.support.collectives"
local job = require "spec.support.job"

local function pretending(hosts) return {DTLUA_PRETEND_HOSTS = hosts, DTLUA_DEVICE = "cpu"} end

describe("collectives on pretended hosts #cpu", function()
  for _, case in ipairs {{ranks = 4, hosts = 2}, {ranks = 6, hosts = 5}} do
    it(("give one rank's values in few messages, with %d ranks on %d"):format(case.ranks, case.hosts), function()
      collectives.check({ranks = case.ranks, env = pretending(case.hosts)}, case.hosts, 2)
    end)
  end

  it("stage one slice of a long tensor at a time, and count that memory", function()
    local result = job.run {ranks = 4, env = pretending(2), code = [[
      local dt = require "dtlua"
      local terms = dt.from_local(dt.ones({2 ^ 24}, {dtype = "bfloat16"}), nil, {dt.Partial()})
      local sum = terms:redistribute {dt.Shard(0)}
      local memory = dt.memory_stats()
      local staged = dt.from_local(dt.tensor {(memory.peak - memory.live) / 2 ^ 20}, nil, {dt.Shard(0)})
      dt.print(sum:min():item(), sum:max():item(), unpack(staged:tolist()))]]}
    -- A leader has 4 MiB of the result, and their subtotal in float32.
    assert.same({0, "4\t4\t12\t0\t12\t0\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("name the ranks that disagree, and work again in a new epoch", function()
    collectives.check_faults({ranks = 4, env = pretending(2)}, 4)
  end)
end)
