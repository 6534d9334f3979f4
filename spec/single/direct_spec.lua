-- Direct transfers: ranks of one host read a tensor that is sent often where it lies.

local job = require "spec.support.job"

local PRELUDE = [[
local dt, ffi, native = require "dtlua", require "ffi", require "dtlua.base.native"
local C, S, R, rank, size = native.C, dt.Shard, dt.Replicate(), dt.rank(), dt.world_size()
local mesh = dt.mesh({size}, {device = "cpu"})

local function counting(rows, columns)
  return dt.arange(0, rows * columns, {device = "cpu"}):to("float32"):reshape {rows, columns}
end
local function spread(whole, placement) return dt.distribute_tensor(whole, mesh, {placement}):clone() end
local function same(a, b) assert(a:eq(b):all():item(), "wrong values") end

-- The share of the received bytes that did not pass through a ring, once the sources have been sent often.
local function direct_share(fn)
  local before, after = ffi.new "dt_statistics", ffi.new "dt_statistics"
  for _ = 1, 24 do dt.scope(fn) end
  C.dt_get_statistics(before)
  dt.scope(fn)
  C.dt_get_statistics(after)
  return (after.direct_bytes - before.direct_bytes) / (after.bytes_received - before.bytes_received)
end
]]

local function run(ranks, code, set_up)
  local result = job.shell((set_up or "") .. job.command {ranks = ranks, code = code, args = {job.temp_dir()}})
  assert.same({0, "done\n", ""}, {result.status, result.stdout, result.stderr})
end

describe("a tensor that is sent often #cpu", function()
  it("is read where it lies, in any layout", function()
    run(3, PRELUDE .. [[
      local function check(x, placement, whole)
        local expected = spread(whole, placement):to_local()
        assert(direct_share(function() same(x:redistribute({placement}):to_local(), expected) end) == 1)
      end
      local whole = counting(601, 610)
      check(spread(whole, S(0)), R, whole)
      check(spread(whole, S(0)), S(1), whole)
      check(spread(whole, dt.StridedShard(1, 2)), R, whole)
      check(spread(whole, S(0)):transpose(0, 1), S(0), whole:transpose(0, 1))
      local small = counting(301, 400)
      check(dt.from_local(small * (rank + 1), mesh, {dt.Partial()}), S(0), small * 6)

      -- A write waits for the readers.
      local x = spread(whole, S(0))
      assert(direct_share(function()
        local gathered = x:redistribute({R}, {async = true})
        x:add_(1)
        same(gathered:to_local(), whole)
        whole:add_(1)
      end) == 1)

      -- A temporary is packed, though its block is sent as often.
      assert(direct_share(function() same(x:clone():redistribute({R}):to_local(), whole) end) == 0)

      -- FSDP sends these as a bucket. A bias makes its chunk packed.
      local model = dt.nn.Sequential {dt.nn.Linear(601, 450), dt.nn.Linear(450, 900)}
      local input = counting(6, 601) / 1000
      local expected = spread(dt.no_grad(model, input), S(0)):to_local()
      dt.fully_shard(model, mesh)
      local rows = spread(input, S(0))
      local share = direct_share(function()
        assert((dt.no_grad(model, rows):to_local() - expected):abs():max():item() < 1e-4)
      end)
      assert(share > 0.7 and share < 1, share)
      dt.print "done"
    ]])
  end)

  it("gives a peer no values once its sender has failed and overwritten it", function()
    run(2, PRELUDE .. [[
      local sleep = require("dtlua.cli.system").sleep
      local function announce(name) assert(io.open(arg[1] .. name, "w")):close() end
      local function await(name) while not io.open(arg[1] .. name) do sleep(0.005) end end
      local from, to = dt.mesh({1}, {ranks = {0}, device = "cpu"}), dt.mesh({1}, {ranks = {1}, device = "cpu"})
      local whole = counting(256, 256) -- all its frames fit the ring
      local x = dt.distribute_tensor(whole, from, {R}):clone()
      local function send()
        local moved = x:redistribute(to, {R})
        if rank == 1 then same(moved:to_local(), whole) end
      end
      assert(direct_share(send) == 1 or rank == 0)

      if rank == 0 then
        C.dt_interrupt()
        assert(select(2, pcall(send)):find "interrupted")
        x:to_local():fill_(-1)
        announce "/overwritten"
        await "/reading"
        sleep(0.1)
        C.dt_raise_alarm "stopped"
      else
        await "/overwritten"
        announce "/reading"
        local ok, message = pcall(send)
        assert(not ok and message:find "rank 0 has failed: stopped", tostring(message))
      end
      native.check(C.dt_start_epoch(), "epoch")
      x = dt.distribute_tensor(whole, from, {R}):clone()
      assert(direct_share(send) == 1 or rank == 0)
      dt.print "done"
    ]])
  end)

  it("passes through the rings where the system's limits do not allow that", function()
    run(2, PRELUDE .. [[
      local whole = counting(512, 256)
      local x = spread(whole, S(0))
      assert(direct_share(function() same(x:redistribute({R}):to_local(), whole) end) == 0)
      dt.print "done"
    ]], "ulimit -f 262144; ")
  end)
end)
