-- That the library's walks over tables miss nothing, though LuaJIT miscompiles the usual ways to write them.

local dt = require "dtlua"
local flatten = require "dtlua.io.checkpoint.flatten"
local job = require "spec.support.job"

-- Compiles loops that walk tables to their ends while up to 16 other values want a register.
local CROWDED_LOOPS = [[
  local next = require "dtlua.base.next"
  local WRONG = {"next(empty)", "next(full, 16)", "next(full) ~= 1", "next(named, (next(named)))"}
  local cases = {}
  for i = 1, 4 do
    cases[i] = {{}, {}, {name = 1}}
    for j = 1, 16 do cases[i][2][j] = {link = false} end
  end
  math.randomseed(1)
  local mistakes = 0
  for _ = 1, 1000 do
    local lines, live = {}, math.random(16)
    local function add(line, ...) lines[#lines + 1] = line:format(...) end
    add "local next, cases, mistakes = ... for i = 1, 200 do"
    add "local case = cases[i %% 4 + 1] local empty, full, named = case[1], case[2], case[3]"
    for j = 1, live do add("local v%d = full[%d]", j, j) end
    for _ = 1, math.random(3) do
      add("if %s then mistakes = mistakes + 1 end", WRONG[math.random(#WRONG)])
      for j = 1, live do add("v%d.link = v%d", j, math.random(live)) end
    end
    add "end return mistakes"
    mistakes = assert(loadstring(table.concat(lines, "\n")))(next, cases, mistakes)
  end
  print(mistakes)
]]

describe("a walk over a table #cpu", function()
  it("finds every key of a deep state, however it is compiled", function()
    local state = {step = 1}
    for _ = 1, 30 do state = {state} end
    for round = 1, 500 do
      if round % 10 == 0 then jit.flush() end
      assert.equal(1, #flatten("save", state).leaves)
    end
  end)

  it("reaches the end in a trace with no register to spare", function()
    local result = job.run {code = CROWDED_LOOPS}
    assert.same({0, "0\n"}, {result.status, result.stdout})
  end)

  it("never calls the built-in next in the library", function()
    local callers = [=[grep -rlE '(^|[^:._[:alnum:]])next\(' lua/dtlua]=]
    local found = job.shell(callers .. [[ | xargs grep -L '^local next = require "dtlua.base.next"']], {cwd = job.root})
    assert.equal("lua/dtlua/base/next.lua\n", found.stdout)
  end)

  it("is never written with next or pairs in the library", function()
    local found = job.shell([[grep -rnE ' in (next|pairs)\b' lua/dtlua]], {cwd = job.root})
    assert.same({"", 1}, {found.stdout, found.status})
  end)
end)

describe("a compiled loop", function()
  it("keeps apart the values that two C calls give through one buffer", function()
    local scalar, matrix, wrong = dt.ones {}, dt.ones {1, 1}, 0
    for _ = 1, 300 do
      wrong = wrong + scalar.ndim * matrix.ndim
    end
    assert.equal(0, wrong)
  end)
end)
