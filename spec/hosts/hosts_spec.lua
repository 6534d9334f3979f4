-- Jobs of 2 ranks on each of 2 hosts. `make test-hosts` makes the hosts, and runs this on the first.

local cjson = require "cjson"
local job = require "spec.support.job"
local outcomes = require "spec.support.outcomes"

assert(os.getenv "HOSTS_FOLDER", "run this with make test-hosts")

local HOSTS = {"--hosts", "dtlua-a:2,dtlua-b:2"}
local PRELUDE = [[local dt = require "dtlua"; local rank = dt.rank(); ]]
local ON_B = job.quote(job.root .. "/spec/hosts/agent") .. " dtlua-b "

local function run(options)
  options.options = options.options or HOSTS
  options.timeout = options.timeout or 120
  return job.run(options)
end

-- Waits until the processes that are listed in a file are gone, and both hosts' shared memory is empty.
local function assert_nothing_remains(path)
  assert.equal(8, #job.sorted_lines(job.read_file(path)))
  local remains = ([[remains() {
    for pid in $(cat %s); do readlink /proc/$pid/exe; done; ls -A /dev/shm; %s ls -A /dev/shm; }
    for _ in $(seq 200); do [ -z "$(remains)" ] && break; sleep 0.1; done; remains]]):format(job.quote(path), ON_B)
  assert.equal("", job.shell(remains).stdout)
end

-- Each rank lists itself and its parent, which is mpirun or its daemon.
local NOTE_PROCESSES = PRELUDE .. [[local ffi = require "ffi"; ffi.cdef "int getpid(), getppid(), raise(int);"; ]]
  .. [[local list = io.open(arg[1], "a"); list:write(ffi.C.getpid(), "\n", ffi.C.getppid(), "\n"); list:close(); ]]
  .. "dt.barrier(); "

describe("a job on two hosts", function()
  it("gives each rank the working folder, the settings and the arguments, from a host file", function()
    local folder = job.temp_dir()
    job.write_file(folder .. "/hosts", "\239\187\191dtlua-a slots=2\r\ndtlua-b slots=2\r\n")
    job.write_file(folder .. "/main.lua", PRELUDE .. [[
      local host = io.open "/proc/sys/kernel/hostname":read "*l"
      print(rank, host, os.getenv "DTLUA_THREADS", os.getenv "CUDA_VISIBLE_DEVICES", os.getenv "DTLUA_CHUNK_BYTES",
        io.read "*a", table.concat(arg, "|"))
    ]])
    local result = run {
      options = {"--hostfile", "hosts", "-n", "3", "--threads", "3"},
      env = {CUDA_VISIBLE_DEVICES = "4,5", DTLUA_CHUNK_BYTES = "8192"},
      cwd = folder, script = "main.lua", args = {":", "--mca", "", "a,é %41"}, stdin = "in",
    }
    assert.same({0, ""}, {result.status, result.stderr})
    local line = "%d\tdtlua-%s\t3\t4,5\t8192\t%s\t:|--mca||a,é %%41"
    assert.same({line:format(0, "a", "in"), line:format(1, "a", ""), line:format(2, "b", "")},
      job.sorted_lines(result.stdout))
  end)

  it("sends over the network only what is for the other host, also under plain mpirun", function()
    local code = PRELUDE .. [[
      local function sent() return tonumber(io.open "/proc/net/dev":read "*a":match "wire:%s*(%d+)") end
      for _, ranks in ipairs {{0, 1}, {0, 2}} do
        local before = sent()
        local x = dt.ones({2 ^ 22}, {mesh = dt.mesh({2}, {ranks = ranks}), placements = {dt.Shard(0)}})
        x:redistribute {dt.Replicate()}
        dt.barrier()
        dt.print(math.floor((sent() - before) / 2 ^ 20))
      end]]
    local script = job.write_file(job.temp_dir() .. "/main.lua", code)
    local result = job.shell("mpirun --allow-run-as-root --host dtlua-a:2,dtlua-b:2 --bind-to none -x DTLUA_LIBRARY "
      .. job.command {script = script})
    assert.same({0, "0\n8\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("passes the specs of redistribution and of training", function()
    local folder = job.temp_dir()
    local result = run {
      script = job.root .. "/spec/support/suite.lua", cwd = job.root, env = {DTLUA_TEST_SHARE = "0.1"}, timeout = 500,
      args = {folder, "--exclude-tags=direct", "spec/ranks/redistribute_spec.lua", "spec/ranks/parallel_spec.lua"},
    }
    local merged = outcomes.merge(folder, 4)
    for _, test in ipairs(merged.tests) do
      assert.same({test.name, "passed", {}}, {test.name, test.status, {unpack(test.problems)}})
    end
    assert.same({0, true, true}, {result.status, merged.complete, #merged.tests > 20}, result.stderr)
  end)

  it("trains to PyTorch's losses", function()
    local recorded = cjson.decode(job.read_file(job.root .. "/spec/fixtures/train/losses.json")).small
    local args = {"--mesh=dp=2,tp=2", "--fsdp", "--dropout=0", "--sample=0", "--steps=" .. #recorded.losses}
    for name, size in pairs(recorded.sizes) do
      table.insert(args, ("--%s=%d"):format(name, size))
    end
    local result = run {script = job.root .. "/examples/train.lua", args = args}
    assert.equal(0, result.status, result.stderr)
    for step, loss in ipairs(recorded.losses) do
      assert.near(loss, tonumber(result.stdout:match("step " .. step .. " loss (%S+)")), 1e-4)
    end
  end)

  it("ends with one message and the script's status", function()
    local list = job.temp_dir() .. "/processes"
    local result = run {code = NOTE_PROCESSES .. 'if rank > 1 then error "broken" end dt.barrier()', args = {list}}
    assert.equal(1, result.status)
    assert.matches("^dtlua: rank [23]: %(command line%):1: broken\n$", result.stderr)
    assert_nothing_remains(list)
    result = run {code = PRELUDE .. "if rank == 3 then os.exit(5) end dt.barrier()"}
    assert.same({5, ""}, {result.status, result.stderr})
  end)

  it("writes the trace of all ranks when one of them fails", function()
    local path = job.temp_dir() .. "/trace.json"
    local result = run {options = {"--trace", path, unpack(HOSTS)},
      code = PRELUDE .. 'dt.ones {2}:exp() dt.barrier() if rank == 3 then error "broken" end dt.barrier()'}
    assert.equal(1, result.status, result.stderr)
    local ranks = {}
    for _, event in ipairs(cjson.decode(job.read_file(path)).traceEvents) do
      ranks[#ranks + 1] = event.name == "exp" and event.pid or nil
    end
    assert.same({0, 1, 2, 3}, ranks)
  end)

  it("leaves nothing behind when a rank is killed", function()
    local list = job.temp_dir() .. "/processes"
    local result = run {code = NOTE_PROCESSES .. "if rank == 2 then ffi.C.raise(9) end dt.barrier()", args = {list}}
    assert.equal(1, result.status)
    assert.matches("rank 2 .* on node dtlua%-b exited on signal 9", result.stderr)
    assert_nothing_remains(list)
  end)

  for name, status in pairs {INT = 130, TERM = 143, KILL = 137} do
    it("leaves nothing behind when the launcher gets SIG" .. name, function()
      local folder = job.temp_dir()
      local code = NOTE_PROCESSES .. [[io.open("started", "w"):close(); require("dtlua.cli.system").sleep(100)]]
      local command = job.command {options = HOSTS, code = code, args = {"processes"}}
      local result = job.shell(("env --default-signal %s & until [ -e started ] || ! kill -0 $!; do sleep 0.05; done; "
        .. "kill -%s $!; wait $!"):format(command, name), {cwd = folder})
      assert.equal(status, result.status)
      assert_nothing_remains(folder .. "/processes")
    end)
  end

  it("is measured by dtlua doctor --cluster, whose network has the rate of the wire", function()
    local limit = "tc qdisc replace dev wire root tbf rate 40mbit burst 16kb latency 500ms"
    finally(function() job.shell(("tc qdisc del dev wire root; %s tc qdisc del dev wire root"):format(ON_B)) end)
    assert.equal(0, job.shell(("%s && %s %s"):format(limit, ON_B, limit)).status)
    local path = job.temp_dir() .. "/cluster.json"
    local result = run {options = {"doctor", "--cluster", path, "--sample", "0.1", "--device", "cpu", unpack(HOSTS)}}
    assert.equal(0, result.status, result.stderr)
    local cluster = cjson.decode(job.read_file(path))
    assert.matches("^Measured on 2 hosts, with 2 ranks on each and %d+ threads? for a rank%.$", cluster.note)
    assert.is_true(cluster.network_bandwidth < 1.5 * 5e6 / 2 and cluster.node_bandwidth > cluster.network_bandwidth)

    result = run {options = {"doctor", "--cluster", path, "--hosts", "dtlua-a:2,dtlua-b:1"}}
    assert.equal(1, result.status)
    assert.matches("hosts must all have the same number of ranks", result.stderr)
    assert.same(cluster, cjson.decode(job.read_file(path)))
  end)

  it("names the ranks that it cannot reach when the link is cut, and ends", function()
    finally(function() job.shell "ip link set wire up" end)
    local list = job.temp_dir() .. "/processes"
    local result = run {
      options = {"--timeout", "6", unpack(HOSTS)}, env = {DTLUA_WARN_AFTER = "4"},
      args = {list}, code = NOTE_PROCESSES .. [[
        local x = dt.ones({2 ^ 18}, {placements = {dt.Shard(0)}})
        for step = 1, math.huge do
          if step == 5 and rank == 1 then os.execute "ip link set wire down" end
          x:full_tensor():free()
        end]],
    }
    assert.equal(1, result.status, result.stderr)
    local lost = "ranks 2, 3 on host dtlua%-b are unreachable"
    assert.matches("dtlua: warning: .*" .. lost .. ".*\ndtlua: rank [01]: [^\n]*waited 6 s.*" .. lost, result.stderr)
    assert.is_true(result.seconds < 40)
    job.shell "ip link set wire up"
    assert_nothing_remains(list)
  end)
end)
