-- Collectives through the leaders of up to 8 hosts. `make test-hosts` makes the hosts, and runs this on the first.

local collectives = require "spec.support.collectives"
local job = require "spec.support.job"

assert(os.getenv "HOSTS_FOLDER", "run this with make test-hosts")

local PRELUDE = [[local dt = require "dtlua"; local rank, S, R = dt.rank(), dt.Shard(0), dt.Replicate(); ]]

-- Options for job.run, from each host's count of ranks. The hosts share cores, which no rank can tell.
local function on_hosts(counts, options)
  local hosts = {}
  for i, count in ipairs(counts) do hosts[i] = ("dtlua-%c:%d"):format(96 + i, count) end
  options = options or {}
  options.options = {"--hosts", table.concat(hosts, ","), "--threads", "1", unpack(options.options or {})}
  options.env, options.timeout = {OMPI_MCA_mpi_yield_when_idle = "1"}, 120
  return options
end

describe("collectives on many hosts", function()
  for _, counts in ipairs {{3, 1, 2}, {2, 1, 1, 1, 2, 1}, {1, 1, 1, 1, 1, 1, 1, 1}} do
    it("give one rank's values in few messages, with " .. table.concat(counts, "+") .. " ranks", function()
      collectives.check(on_hosts(counts), #counts, counts[1])
    end)
  end

  it("bring each byte into a host once, and spare a broadcast's source most copies", function()
    local result = job.run(on_hosts({2, 2, 2, 2, 2}, {code = PRELUDE .. [[
      local function on_wire()
        local numbers = {}
        for number in io.open "/proc/net/dev":read "*a":match "wire:([^\n]*)":gmatch "%d+" do
          numbers[#numbers + 1] = number / 2 ^ 20
        end
        return numbers[1], numbers[9]
      end
      local function show(x)
        dt.barrier()
        local received, sent = on_wire()
        dt.barrier()
        x:redistribute(dt.mesh(), {R})
        dt.barrier()
        local now_received, now_sent = on_wire()
        dt.print(math.floor(now_received - received), math.floor(now_sent - sent))
      end
      local count = 5 * 2 ^ 18 -- 5 MiB
      show(dt.ones({count}, {placements = {S}}))
      show(dt.ones({count}, {placements = {dt.Partial()}}))
      show(dt.ones({count}, {mesh = dt.mesh {1}}))]]}))
    assert.same({0, "4\t4\n8\t8\n0\t15\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("name the ranks that disagree, and work again in a new epoch", function()
    collectives.check_faults(on_hosts {2, 1, 2}, 5)
  end)

  it("name the late rank at the timeout, and not its leader", function()
    local result = job.run(on_hosts({2, 1, 1, 2}, {options = {"--timeout", "2"}, code = PRELUDE .. [[
      dt.barrier()
      if rank == 5 then require("dtlua.cli.system").sleep(100) end
      dt.ones({8}, {placements = {dt.Partial()}}):full_tensor()]]}))
    assert.equal(1, result.status)
    assert.matches("waited 2 s for rank 5\n  ranks 0%-4: all%-reduce.*\n  rank 5: busy with other work", result.stderr)
  end)

  it("end when a leader dies in the middle of one", function()
    local result = job.run(on_hosts({2, 1, 2}, {code = PRELUDE .. [[
      local ffi = require "ffi"; ffi.cdef "int raise(int);"
      local whole = dt.ones({2 ^ 23}, {placements = {S}}):redistribute({R}, {async = true})
      if rank == 3 then ffi.C.raise(9) end
      whole:wait()
      print "finished"]]}))
    assert.same({1, ""}, {result.status, result.stdout})
    assert.is_true(result.seconds < 30)
  end)

  it("do not time out on a rank whose leader is still moving data", function()
    finally(function() job.shell "tc qdisc del dev wire root" end)
    assert.equal(0, job.shell("tc qdisc replace dev wire root tbf rate 80mbit burst 64kb latency 100ms").status)
    local result = job.run(on_hosts({2, 2}, {options = {"--timeout", "3"}, code = PRELUDE .. [[
      local x, start = dt.ones({10 * 2 ^ 21}, {placements = {S}}), dt.clock()
      x:redistribute {R}
      dt.print(dt.clock() - start > 4)]]}))
    assert.same({0, "true\n", ""}, {result.status, result.stdout, result.stderr})
  end)
end)
