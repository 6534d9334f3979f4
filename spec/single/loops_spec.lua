-- That the library's walks over tables miss nothing, though LuaJIT miscompiles the usual ways to write them.

local flatten = require "dtlua.checkpoint.flatten"
local job = require "spec.support.job"

describe("a walk over a table #cpu", function()
  it("finds every key of a deep state, however it is compiled", function()
    local state = {step = 1}
    for _ = 1, 30 do state = {state} end
    for round = 1, 500 do
      if round % 10 == 0 then jit.flush() end
      assert.equal(1, #flatten("save", state).leaves)
    end
  end)

  it("is never written with next or pairs in the library", function()
    local found = job.shell([[grep -rnE ' in (next|pairs)\b' lua/dtlua]], {cwd = job.root})
    assert.same({"", 1}, {found.stdout, found.status})
  end)
end)
