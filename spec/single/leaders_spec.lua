-- Collectives through the leaders of hosts, on hosts that the ranks only pretend to be on.

local collectives = require "spec.support.collectives"

local function pretending(hosts) return {DTLUA_PRETEND_HOSTS = hosts, DTLUA_DEVICE = "cpu"} end

describe("collectives on pretended hosts #cpu", function()
  for _, case in ipairs {{ranks = 4, hosts = 2}, {ranks = 6, hosts = 5}} do
    it(("give one rank's values in few messages, with %d ranks on %d"):format(case.ranks, case.hosts), function()
      collectives.check({ranks = case.ranks, env = pretending(case.hosts)}, case.hosts, 2)
    end)
  end

  it("name the ranks that disagree, and work again in a new epoch", function()
    collectives.check_faults({ranks = 4, env = pretending(2)}, 4)
  end)
end)
