-- Going on after a failure, as the REPL does: the alarm, and new epochs.

local job = require "spec.support.job"

local SCRIPT = [[
local dt = require "dtlua"
local native = require "dtlua.base.native"
local sleep = require("dtlua.cli.system").sleep
local C, S, R, rank = native.C, dt.Shard(0), dt.Replicate(), dt.rank()

local function fails(fragment, fn, ...)
  local ok, message = pcall(fn, ...)
  assert(not ok and message:find(fragment, 1, true), ("wanted %s, got %s"):format(fragment, tostring(message)))
end
local function start_again()
  native.check(C.dt_start_epoch(), "epoch")
  assert(dt.arange(0, 1000, {placements = {S}}):full_tensor():sum():item() == 499500)
end

local old = dt.arange(0, 9, {placements = {S}})
start_again() -- with no failure

-- Rank 1 fails, while rank 0 waits for it and rank 2 is busy.
dt.barrier()
if rank == 1 then
  sleep(0.1)
  dt.zeros({2}, {placements = {S}})
  dt.rand {2}
  C.dt_raise_alarm "boom"
else
  sleep(rank * 0.1)
  fails("rank 1 has failed: boom", old.full_tensor, old)
  fails("earlier error", dt.barrier)
end
start_again()
assert(old:sum():item() == 36)
assert(dt.default_generator():state().offset == 0)
dt.rand({4}, {placements = {S}}):full_tensor()

-- Rank 0 is the one that fails, and it does not wait before it starts again.
local large = dt.ones({600000}, {mesh = dt.mesh({3}, {device = "cpu"}), placements = {S}})
local cut = rank > 0 and large:redistribute({R}, {async = true})
if rank == 0 then C.dt_raise_alarm "bang" else fails("rank 0 has failed: bang", dt.barrier) end
start_again()
if cut then
  fails("values were lost", cut.to_local, cut)
  fails("values were lost", cut.add_, cut, 1)
end
dt.synchronize()
assert(large:add_(1):sum():item() == 1200000)

-- A disagreement leaves frames on the links.
fails("ranks disagree", function() return rank == 2 and large:full_tensor() or dt.barrier() end)
C.dt_interrupt()
start_again()
dt.print "done"
]]

describe("a new epoch", function()
  for transport, shared_memory in pairs {["shared memory"] = "1", messages = "0"} do
    it("makes communication over " .. transport .. " work again after an alarm or a disagreement", function()
      local result = job.run {ranks = 3, code = SCRIPT, env = {DTLUA_SHARED_MEMORY = shared_memory}}
      assert.same({0, "done\n", ""}, {result.status, result.stdout, result.stderr})
    end)
  end

  it("can start on a lone rank", function()
    local result = job.run {code = [[
      local dt, C = require "dtlua", require("dtlua.base.native").C
      C.dt_raise_alarm "boom"
      print(C.dt_start_epoch(), dt.ones({4}, {placements = {dt.Shard(0)}}):sum():item())
    ]]}
    assert.same({0, "0\t4\n"}, {result.status, result.stdout})
  end)

  it("is waited for by a rank whose waits are unlimited", function()
    local result = job.run {ranks = 2, options = {"--timeout", "0.1"}, env = {DTLUA_WARN_AFTER = "0.05"}, code = [[
      local dt, C = require "dtlua", require("dtlua.base.native").C
      local function dawdle() require("dtlua.cli.system").sleep(0.2 * dt.rank()) end
      C.dt_set_unlimited_waits(1)
      dawdle() dt.barrier()
      dawdle() dt.print(C.dt_start_epoch())
    ]]}
    assert.same({0, "0\n"}, {result.status, result.stdout})
    assert.not_matches("waited", result.stderr)
  end)
end)
