-- Ranks that disagree, wait for each other, dawdle or freeze; and correct programs that only look so.

local job = require "spec.support.job"

-- Scripts start with this, on their first line, so that line numbers are as written.
local PRELUDE = [[local dt, ffi = require "dtlua", require "ffi"; local sleep = require("dtlua.cli.system").sleep; ]]
  .. [[local S, R, rank = dt.Shard(0), dt.Replicate(), dt.rank(); ]]
  .. [[ffi.cdef "int raise(int), kill(int, int), getpid();"; local SIGCONT, SIGSTOP = 18, 19; ]]
  .. [[local function pair(a, b) return dt.mesh({2}, {ranks = {a, b}}) end; ]]

-- Runs a function that fails, prints rank 0's message, and starts again. So one job can show many faults.
local SHOW = [[local function show(fn) dt.barrier(); local start = dt.clock(); local ok, message = pcall(fn); ]]
  .. [[assert(dt.clock() - start < 5); assert(require("dtlua.base.native").C.dt_start_epoch() == 0); ]]
  .. [[dt.print((ok and "no error" or message) .. "\n---") end; ]]

local function write_script(code)
  return job.write_file(job.temp_dir() .. "/main.lua", PRELUDE .. SHOW .. code):match "^(.*)/"
end

local function run(ranks, code, options, env)
  return job.run {ranks = ranks, script = "main.lua", cwd = write_script(code), options = options, env = env}
end

local function contains(text, ...)
  for _, fragment in ipairs {...} do
    assert.matches(fragment, text, 1, true)
  end
end

local function count(text, fragment)
  return select(2, text:gsub(fragment, ""))
end

-- The messages that `show` has printed.
local function shown(result)
  assert.same({0, ""}, {result.status, result.stderr})
  local messages = {}
  for message in result.stdout:gmatch "(.-)\n%-%-%-\n" do
    messages[#messages + 1] = message
  end
  return messages
end

describe("ranks that disagree", function()
  local LONE_ITEM = [[local loss = dt.ones({4}, {placements = {S}}):sum()
    if rank == 0 then print(loss:item()) end
    dt.barrier()]]

  it("end the job with one message, which has each group's call and line", function()
    local result = run(4, LONE_ITEM)
    assert.same({1, ""}, {result.status, result.stdout})
    assert.matches("^dtlua: ranks? [%d-]+: main.lua:%d: %a+: ranks disagree about what comes next\n"
      .. "  rank 0: all%-reduce[^\n]*\n    in item at main.lua:2\n"
      .. "  ranks 1%-3: barrier on mesh%(4%)\n    in barrier at main.lua:3\n"
      .. "Only one rank called item, [^\n]*\n  local value = x:item%(%); if dt.rank%(%) == 0 [^\n]*\n$", result.stderr)
  end)

  it("get one message under plain mpirun too", function()
    local result = job.shell("mpirun -n 3 --oversubscribe " .. job.command {script = "main.lua"}, {
      cwd = write_script(LONE_ITEM),
      env = {OMPI_ALLOW_RUN_AS_ROOT = "1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1", OMPI_MCA_pml = "ob1",
        OMPI_MCA_btl = "self,vader", OMPI_MCA_odls_base_sigkill_timeout = "0",
        OMPI_MCA_btl_vader_backing_directory = job.temp_dir()},
    })
    assert.same({1, 1}, {result.status, count(result.stderr, "dtlua: ")})
    contains(result.stderr, "in item at main.lua:2", "ranks 1, 2: barrier")
  end)

  it("are told how to ask for a global value, and where the others have ended", function()
    local result = run(2, [[local x = dt.ones({4}, {placements = {S}})
      if rank == 1 then dt.print(x) end]])
    contains(result.stderr, "rank 0: the end of the program", "at the end of main.lua", "at main.lua:2",
      "Only one rank called dt.print")
  end)

  it("are told of each kind of difference", function()
    local messages = shown(run(2, [[
      local function make(options, size)
        options.placements = options.placements or {S}
        return dt.ones({size or 4}, options)
      end
      show(function() make({}, 4 + rank):full_tensor() end)
      show(function() make {dtype = rank == 0 and "int32" or "float32"}:full_tensor() end)
      show(function() make {placements = {dt.Partial(rank == 0 and "sum" or "max")}}:full_tensor() end)
      show(function() make {mesh = pair(rank, 1 - rank)}:full_tensor() end)
      show(function() local a, b = make {}, make {}; (rank == 0 and a or b):full_tensor() end)
      show(function() local x = make {}; if rank == 0 then x:tolist() end dt.barrier() end)
      show(function() local x = make {}; if rank == 1 then x:full_tensor() end dt.barrier() end)
      show(function()
        local y = make({}, 4 + rank):redistribute({R}, {async = true})
        make {}:add_(1)
        y:wait()
      end)
    ]]))
    contains(messages[1], "[4]", "[5]", "Every rank of a mesh must")
    contains(messages[2], "int32", "float32")
    contains(messages[3], "Partial(sum)", "Partial(max)")
    contains(messages[4], "mesh(2; ranks 1, 0)")
    contains(messages[5], "different tensors", "rank 0: all-gather", "rank 1: all-gather")
    contains(messages[6], "Only one rank called tolist")
    contains(messages[7], "Only one rank called full_tensor")
    contains(messages[8], "[4]", "[5]")
  end)
end)

describe("a cycle of waits", function()
  it("across sub-meshes is reported with who waits for whom, whatever other ranks do", function()
    local result = run(4, [[
      if rank == 3 then sleep(100) end
      if rank == 0 then dt.barrier(pair(0, 1)) end
      if rank == 1 then dt.ones({2}, {mesh = pair(1, 2), placements = {S}}):sum():item() end
      if rank == 2 then sleep(0.3); print(os.time()); dt.barrier(pair(2, 0)) end
    ]])
    assert.is_true(os.time() - tonumber(result.stdout) <= 6)
    assert.same({1, 1}, {result.status, count(result.stderr, "dtlua: ")})
    contains(result.stderr, "ranks wait for each other in a cycle", "in barrier at main.lua:2, waiting for rank 1\n",
      "in item at main.lua:3, waiting for rank 2\n", "in barrier at main.lua:4, waiting for rank 0\n",
      "rank 3: busy with other work")
  end)

  it("is found through the second step of a transfer, and over messages", function()
    -- Rank 0 has done its part of the sum with rank 1, and waits for ranks 2 and 3 to do theirs.
    local messages = shown(run(5, [[
      local grid = dt.mesh({2, 2}, {ranks = {0, 1, 2, 3}})
      show(function()
        if rank == 4 then dt.barrier(pair(0, 4)) end
        if rank == 3 then dt.barrier(pair(3, 4)) end
        dt.ones({2 ^ 16}, {mesh = grid, placements = {S, dt.Partial()}}):full_tensor()
      end)
    ]], nil, {DTLUA_SHARED_MEMORY = "0"}))
    contains(messages[1], "in a cycle", "main.lua:3, waiting for rank 0", "main.lua:4, waiting for rank 4")
  end)
end)

describe("a rank that does not come", function()
  local SOON = {DTLUA_WARN_AFTER = "1.5"}

  it("is named in one warning while it computes, and the job goes on #cpu", function()
    local result = run(3, [[
      dt.barrier()
      if rank == 2 then local stop = dt.clock() + 2.5; while dt.clock() < stop do end end
      if rank > 0 then dt.barrier(pair(1, 2)) end
      dt.print "done"
    ]], nil, SOON)
    assert.same({0, "done\n", 1}, {result.status, result.stdout, count(result.stderr, "warning")})
    contains(result.stderr, "has waited 1.5 s", "rank 2: busy with other work")
  end)

  it("is called frozen if it is stopped, and ends the job at the timeout", function()
    local result = run(3, [[dt.barrier(); if rank == 1 then ffi.C.raise(SIGSTOP) end
      dt.barrier()]], {"--timeout", "2"}, SOON)
    assert.equal(1, result.status)
    assert.matches("^dtlua: warning: .*rank 1 on host %S+ is stopped or frozen.*\ndtlua: .*waited 2 s for rank 1\n"
      .. "  rank 1 on host %S+ is stopped or frozen.*in barrier at main.lua:2", result.stderr)
  end)

  it("may be rank 0, which hosts the coordinator #cpu", function()
    local result = run(2, "dt.barrier(); if rank == 0 then ffi.C.raise(SIGSTOP) end dt.barrier()",
      {"--timeout", "1"}, {DTLUA_WARN_AFTER = "0.5"})
    assert.equal(1, result.status)
    assert.matches("^dtlua: warning: rank 0 on host %S+ is stopped.*waited 1 s for rank 0.*is stopped", result.stderr)
  end)

  it("costs those that wait, and itself, under 2% of a core #cpu", function()
    local result = run(2, [[
      dt.barrier()
      local used, start = os.clock(), dt.clock()
      if rank == 1 then sleep(2) end
      dt.barrier()
      print((os.clock() - used) / (dt.clock() - start))
    ]])
    local first, second = result.stdout:match "^(%S+)\n(%S+)\n$"
    -- The first 10 ms of a wait are spent awake, which is 0.5% of this one.
    assert.is_true(math.max(first, second) < (job.sanitized and 0.1 or 0.025), result.stdout)
  end)
end)

describe("no alarm is raised", function()
  it("by waits that would form a cycle if they were at one time", function()
    -- A token goes round, so each rank in turn is late, and reports are made and withdrawn all the while.
    local result = run(3, [[
      for turn = 0, 8 do
        local from, to = turn % 3, (turn + 1) % 3
        if rank == from then sleep(0.07 + turn / 100) end
        dt.barrier(pair(from, to))
      end
      for _ = 1, rank do dt.ones {3}:sum():item() end
      local x = dt.ones({2 ^ 19}, {placements = {S}}):redistribute({R}, {async = true})
      if rank == 0 then sleep(0.3) else dt.barrier(pair(1, 2)) end
      dt.print(x:sum())
    ]])
    assert.same({0, "524288\n", ""}, {result.status, result.stdout, result.stderr})
  end)

  it("by a long time between collectives, or by stopping the whole job for longer than the timeout #cpu", function()
    local code = [[
      dt.barrier()
      if rank == 0 then io.open("started", "w"):close() end
      if rank == 1 then while not io.open "resumed" do sleep(0.02) end end
      dt.barrier()
      sleep(2.2)
      dt.print "done"]]
    local result = job.shell(job.command {ranks = 2, script = "main.lua", options = {"--timeout", "2"}}
      .. " & until [ -e started ]; do sleep 0.02; done; kill -TSTP $!; sleep 2.2; touch resumed; kill -CONT $!; "
      .. "wait $!", {cwd = write_script(code), env = {DTLUA_WARN_AFTER = "2"}})
    assert.same({0, "done\n", ""}, {result.status, result.stdout, result.stderr})
  end)
end)

describe("--check", function()
  local DIVERGING = [[
    local function whole() return dt.ones({2}, {placements = {R}}) end
    show(function() return whole() + dt.tensor(rank) end)
    show(function() local x = whole(); x:to_local():fill_(rank); x:sum() end)
    show(function() whole():mul_(rank) end)
    show(function() whole()[0] = rank end)
    show(function() if rank == 0 then dt.barrier()
      else dt.barrier() end end)
  ]]

  it("finds replicas that differ, and calls from different lines", function()
    local messages = shown(run(2, DIVERGING, {"--check"}))
    contains(messages[1], "main.lua:2: add: ranks 0 and 1 are replicas of the result", "values differ")
    contains(messages[2], "main.lua:3: sum: ranks 0 and 1 are replicas of an operand")
    contains(messages[3], "main.lua:4: mul_", "values differ")
    contains(messages[4], "main.lua:5: ", "values differ")
    contains(messages[5], "from different lines", "in barrier at main.lua:6", "in barrier at main.lua:7")
  end)

  it("is needed for that", function()
    assert.equal(("no error"):rep(5), table.concat(shown(run(2, DIVERGING))))
  end)

  it("accepts training, captures, unset tensors, and local work that differs", function()
    local result = run(4, [[
      local mesh = dt.mesh({2, 2}, {names = {"dp", "tp"}})
      for _ = 1, rank do dt.full({3}, rank):add_(1):free() end
      dt.empty({3}, {placements = {R}})[0] = 1
      local model = dt.nn.Sequential {dt.nn.Linear(3, 5), dt.nn.Linear(5, 3)}
      dt.distribute_module(model, mesh)
      local optimizer = dt.optim.AdamW(model, {lr = 0.1})
      for _ = 1, 2 do
        optimizer:zero_grad()
        model(dt.rand({5, 3}, {mesh = mesh, placements = {S, R}})):sum():backward()
        dt.clip_grad_norm(model, 1)
        optimizer:step()
      end
      dt.capture(function(x) return dt.from_local(x:to_local(), mesh, x.placements, {shape = {2}}) * 2 end)(
        dt.ones({2}, {mesh = mesh, placements = {R, R}}))
      dt.print "done"
      if rank == 0 then os.exit(0) end
    ]], {"--check"})
    assert.same({0, "done\n", ""}, {result.status, result.stdout, result.stderr})
  end)
end)
