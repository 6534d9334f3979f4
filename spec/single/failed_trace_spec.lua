-- What --trace leaves when the job does not end well.

local cjson = require "cjson"
local job = require "spec.support.job"

local EARLIER = "an earlier trace"
local PRELUDE = [[
  local dt, ffi = require "dtlua", require "ffi"
  ffi.cdef "int raise(int);"
  local rank, x = dt.rank(), dt.ones({4}, {placements = {dt.Shard(0)}}):exp()
  dt.barrier()
]]
local SLEEP = [[while true do require("dtlua.cli.system").sleep(1) end]]

-- Gives the result, and the file's text. `shell` makes a shell command of the launcher's.
local function run(ranks, code, shell)
  local folder = job.temp_dir()
  job.write_file(folder .. "/trace.json", EARLIER)
  local command = job.command {ranks = ranks, options = {"--trace", "trace.json"}, code = PRELUDE .. code}
  local result = job.shell((shell or "%s"):format(command), {cwd = folder})
  assert.equal("trace.json\n", job.shell("rm -f started; ls -A", {cwd = folder}).stdout)
  return result, job.read_file(folder .. "/trace.json")
end

-- Each rank's name, its exp, and what it left unfinished.
local function outline(text)
  local parts = {}
  for _, event in ipairs(cjson.decode(text).traceEvents) do
    parts[#parts + 1] = event.ph == "M" and event.args.name .. ":" or event.name == "exp" and "exp"
      or event.cat == "unfinished" and "in " .. event.name or nil
  end
  return table.concat(parts, " ")
end

local function expect(status, expected, result, text)
  assert.equal(status, result.status, result.stderr)
  assert.equal(expected, outline(text))
end

describe("a job with --trace", function()
  local INTERRUPT = "env --default-signal %s & until [ -e started ] || ! kill -0 $!; do sleep 0.02; done; "
    .. "kill -INT $!; wait $!"

  it("writes it after an error, on one rank or several", function()
    expect(1, "rank 0: exp", run(1, "error 'broken'"))
    expect(1, "rank 0: exp rank 1: exp", run(2, "error 'broken'"))
    expect(1, "rank 0: exp in all-gather rank 1: exp", run(2, "assert(rank == 0) x:full_tensor()"))
  end)

  it("writes it when ranks disagree, also under plain mpirun", function()
    expect(1, "rank 0: exp in all-gather rank 1: exp", run(2, "if rank == 0 then x:full_tensor() end",
      "OMPI_MCA_pml=ob1 OMPI_MCA_odls_base_sigkill_timeout=0 mpirun --allow-run-as-root --oversubscribe -n 2 %s"))
  end)

  it("writes it at the timeout, with the rank that never came", function()
    expect(1, "rank 0: exp rank 1: exp in all-gather",
      run(2, "if rank == 0 then " .. SLEEP .. " end x:full_tensor()", "DTLUA_TIMEOUT=1 %s"))
  end)

  it("writes it on Ctrl-C, and still dies of the signal", function()
    local code = "if rank == 0 then io.open('started', 'w'):close() end while true do end"
    expect(130, "rank 0: exp", run(1, code, INTERRUPT))
    expect(130, "rank 0: exp rank 1: exp", run(2, code, INTERRUPT))
  end)

  it("keeps the earlier file if no rank is left to write", function()
    local result, text = run(1, "ffi.C.raise(9)", "%s; exit $?")
    assert.same({137, EARLIER}, {result.status, text})
  end)
end)
