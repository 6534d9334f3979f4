-- Saves that are killed, that cannot write, or that meet another.

local arrays = require "spec.support.arrays"
local checkpoints = require "spec.support.checkpoints"
local dt = require "dtlua"
local files = require "spec.support.files"
local job = require "spec.support.job"
local sampling = require "spec.support.sampling"

local PRELUDE = [[
local dt = require "dtlua"
local ffi = require "ffi"
ffi.cdef [=[
  int setrlimit(int, const uint64_t *); void *signal(int, uintptr_t); int usleep(unsigned);
  int timer_create(int, const int *event, void **); int timer_settime(void *, int, const long *, void *);
]=]
local path = arg[1]
local function state_at(step)
  return {step = step, a = dt.full({300000}, step, {placements = {dt.Shard(0)}}), b = dt.full({1000}, -step)}
end
-- From now on, this rank's writes fail once a file has so many bytes.
local function limit_files(bytes)
  local RLIMIT_FSIZE, SIGXFSZ, SIG_IGN = 1, 25, 1
  ffi.C.signal(SIGXFSZ, SIG_IGN)
  assert(ffi.C.setrlimit(RLIMIT_FSIZE, ffi.new("uint64_t[2]", bytes, 2 ^ 40)) == 0)
end
local function kill_in(seconds)
  local CLOCK_MONOTONIC, SIGKILL, timer = 1, 9, ffi.new("void *[1]")
  local rt = ffi.load "librt.so.1"
  assert(rt.timer_create(CLOCK_MONOTONIC, ffi.new("int[16]", {0, 0, SIGKILL}), timer) == 0)
  local when = ffi.new("long[4]", {0, 0, math.floor(seconds), seconds % 1 * 1e9 + 1})
  assert(rt.timer_settime(timer[0], 0, when, nil) == 0)
end
]]

describe("saving a checkpoint", function()
  local folder, path
  before_each(function()
    folder = job.temp_dir()
    path = folder .. "/checkpoint"
  end)

  local function run(ranks, code, ...)
    local script = files.write(folder .. "/script.lua", PRELUDE .. code)
    return job.run {ranks = ranks, script = script, args = {path, ...}}
  end

  -- The step that the checkpoint holds, all of whose tensors must be of that step.
  local function saved_step()
    local state = {step = 0, a = dt.zeros({300000}), b = dt.zeros({1000})}
    dt.checkpoint.load(path, state)
    assert.is_true(state.a:eq(state.step):all():item() and state.b:eq(-state.step):all():item())
    return state.step
  end

  local function assert_tidy()
    assert.equal(".dtlua-checkpoint " .. checkpoints.manifest(path).generation .. " manifest.json", files.list(path))
  end

  local function occurrences(text, pattern)
    return select(2, text:gsub(pattern, ""))
  end

  it("loses nothing when a rank is killed at any moment", function()
    local draw, step = arrays.generator("kills"), 0
    for kill = 1, sampling.count(10, 100) do
      -- The first save is timed, so that the kill falls within the next two on a disk of any speed.
      local result = run(2, [[
        local step, victim, moment, async = tonumber(arg[2]), tonumber(arg[3]), tonumber(arg[4]), arg[5] == "1"
        local function save()
          step = step + 1
          local saving = dt.checkpoint.save(path, state_at(step), {async = async})
          if saving then saving:wait() end
          print("saved " .. step)
        end
        local start = dt.clock()
        save()
        if dt.rank() == victim then kill_in(2 * moment * (dt.clock() - start)) end
        while true do save() end]], step, draw(0, 1), draw(0, 1000) / 1000, kill % 2)
      assert.matches("signal 9", result.stderr)
      for reported in result.stdout:gmatch "saved (%d+)" do step = math.max(step, tonumber(reported)) end
      local found = saved_step()
      assert.is_true(found == step or found == step + 1, ("step %d was saved, and %d found"):format(step, found))
      assert.is_true(occurrences(files.list(path), "data%-") <= 2)
      step = found
    end
    dt.checkpoint.save(path, {step = 0})
    assert_tidy()
  end)

  it("accepts the folder of a first save that was killed", function()
    local result = run(1, [[
      limit_files(1000)
      ffi.C.signal(25, 0) -- so that passing the limit is fatal
      ffi.C.setrlimit(4, ffi.new("uint64_t[2]")) -- with no core dump
      dt.checkpoint.save(path, state_at(1))]])
    assert.equal(128 + 25, result.status)
    assert.is_false(dt.checkpoint.exists(path))
    assert.matches("no save to it has finished", files.failure(saved_step))
    assert.equal(0, run(1, "dt.checkpoint.save(path, state_at(2))").status)
    assert.equal(2, saved_step())
    assert_tidy()
  end)

  it("keeps the old one, and tells every rank, when one rank cannot write", function()
    local result = run(2, [[
      dt.checkpoint.save(path, state_at(1))
      local function report(label, ...) print(label, select(2, pcall(...))) end
      if dt.rank() == 1 then limit_files(100000) end
      report("sync", dt.checkpoint.save, path, state_at(2))
      local saving = dt.checkpoint.save(path, state_at(3), {async = true})
      report("wait", saving.wait, saving)
      saving = dt.checkpoint.save(path, state_at(4), {async = true})
      report("load", dt.checkpoint.load, path, state_at(0))
      report("late", saving.wait, saving)
      limit_files(dt.rank() == 0 and 100000 or 2 ^ 40)
      report("manifest", dt.checkpoint.save, path, {text = ("x"):rep(200000)})
      dt.checkpoint.save(path, state_at(5), {async = true})]])
    for _, label in ipairs {"sync", "wait", "load", "late"} do
      assert.equal(2, occurrences(result.stdout, label .. '\t[^\n]*rank%-1.safetensors": cannot write it'))
    end
    assert.equal(2, occurrences(result.stdout, "load\t[^\n]*an earlier async save failed"))
    assert.equal(2, occurrences(result.stdout, 'manifest.json": cannot write it: File too large'))
    assert.equal(1, result.status)
    assert.matches("async checkpoint.save failed[^\n]*rank%-0.safetensors", result.stderr)
    assert.equal(1, saved_step())
  end)

  it("completes in the background with no help from the script, and before the program ends", function()
    local result = run(2, [[
      dt.checkpoint.save(path, state_at(1), {async = true})
      while not dt.checkpoint.exists(path) do ffi.C.usleep(1000) end
      dt.checkpoint.save(path, state_at(2), {async = true})]])
    assert.equal(0, result.status, result.stderr)
    assert.equal(2, saved_step())
    assert_tidy()
  end)

  it("waits at the end under plain luajit too, and fails the program", function()
    local function run_plain(code)
      files.write(folder .. "/script.lua", PRELUDE .. code)
      return job.shell("luajit script.lua checkpoint",
        {cwd = folder, env = {LUA_PATH = ("%s/lua/?.lua;%s/lua/?/init.lua"):format(job.root, job.root)}})
    end
    assert.equal(0, run_plain("dt.checkpoint.save(path, state_at(1), {async = true})").status)
    local result = run_plain("limit_files(1000) dt.checkpoint.save(path, state_at(2), {async = true})")
    assert.equal(1, result.status)
    assert.matches("File too large", result.stderr)
    assert.equal(1, saved_step())
    assert_tidy()
    assert.matches("a slip", run_plain("dt.checkpoint.save(path, state_at(3), {async = true}) error 'a slip'").stderr)
    assert.equal(3, saved_step())
  end)

  it("lets only one of two jobs save at a time", function()
    local script = files.write(folder .. "/script.lua", PRELUDE .. [[
      local deadline = dt.clock() + 0.3
      repeat
        local ok, failure = pcall(dt.checkpoint.save, path, state_at(tonumber(arg[2])))
        assert(ok or failure:find "another job is saving", failure)
        if not ok then io.open(path .. ".met", "w"):close() end
      until dt.clock() > deadline and io.open(path .. ".met")]])
    local result = job.shell(("%s & %s && wait $!"):format(job.command {script = script, args = {path, 1}},
      job.command {script = script, args = {path, 2}}))
    assert.equal(0, result.status, result.stderr)
    assert.is_true(saved_step() == 1 or saved_step() == 2)
    assert_tidy()
  end)

  it("completes in the background though the job fails", function()
    for step, case in ipairs {
      {1, "error 'a slip'", "a slip"},
      {2, "if dt.rank() == 0 then error 'a slip' end dt.barrier()", "a slip"},
      {2, "if dt.rank() == 1 then os.exit(3) end dt.barrier()", "status 3"},
      {2, "if dt.rank() == 1 then dt.barrier() end", "ranks disagree"},
    } do
      local result = run(case[1], [[
        local state = state_at(tonumber(arg[2]))
        state.ballast = dt.ones({4000000}, {mesh = dt.mesh({1}, {ranks = {0}})})
        dt.checkpoint.save(path, state, {async = true})
      ]] .. case[2], step)
      assert.matches(case[3], result.stderr)
      assert.not_matches("dropped", result.stderr)
      assert.equal(step, saved_step())
    end
  end)

  it("is said to be dropped if the job fails and another rank cannot write", function()
    local result = run(3, [[
      dt.checkpoint.save(path, state_at(1))
      if dt.rank() == 2 then limit_files(1000) end
      dt.checkpoint.save(path, state_at(2), {async = true})
      if dt.rank() == 1 then error "a slip" end
      dt.barrier()]])
    assert.matches('a slip.*the async save of the checkpoint ".*" was dropped', result.stderr)
    assert.equal(1, saved_step())
  end)

  it("fails if the ranks do not share the folder", function()
    local result = run(2, [[
      ffi.cdef "int chdir(const char *);"
      assert(os.execute(("mkdir '%s%d'"):format(path, dt.rank())) and ffi.C.chdir(path .. dt.rank()) == 0)
      dt.checkpoint.save("same name", state_at(1))]])
    assert.equal(1, result.status)
    assert.matches("rank 1 does not see the folder that rank 0 made", result.stderr)
  end)
end)
