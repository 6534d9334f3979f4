-- bin/dtlua as a user meets it: the command line, what a script gets, its output, and how a job ends.

local job = require "spec.support.job"

local quote = job.quote

-- Scripts start with this, on their first line, so that line numbers are as written.
local PRELUDE = 'local ffi = require "ffi"; local C = require("dtlua.base.native").C; local rank = C.dt_rank(); '
  .. 'local sleep = require("dtlua.cli.system").sleep; local function barrier() C.dt_barrier(nil) end; '
  .. 'ffi.cdef "int getpid(void); int getppid(void); int raise(int); void _exit(int);"; '

local function script(text)
  return job.write_file(job.temp_dir() .. "/main.lua", PRELUDE .. text)
end

local function run(ranks, text, options)
  options = options or {}
  options.ranks, options.script = ranks, "main.lua"
  options.cwd = script(text):match "^(.*)/"
  return job.run(options)
end

local function expect(result, status, stdout, stderr)
  assert.same({status = status, stdout = stdout, stderr = stderr},
    {status = result.status, stdout = result.stdout, stderr = result.stderr})
end

describe("the command line", function()
  it("prints its version and its options", function()
    assert.matches("^dtlua %d+%.%d+%.%d+\n$", job.run {options = {"--version"}}.stdout)
    local help = job.run {options = {"--help"}}
    assert.equal(0, help.status)
    assert.matches("%-%-threads T[^\n]*DTLUA_THREADS", help.stdout)
  end)

  it("answers bad usage with status 2 and the reason", function()
    for _, case in ipairs {
      {{"plan"}, "name a script"},
      {{"--hosts", "a"}, "the REPL runs on one host"},
      {{"-n"}, "-n needs a whole number"},
      {{"-n", "0", "-e", ""}, 'not "0"'},
      {{"-n", "1.5", "-e", ""}, 'not "1.5"'},
      {{"--thread", "2", "-e", ""}, 'did you mean "--threads"'},
      {{"--timeout=nan", "-e", ""}, "--timeout needs seconds"},
      {{"--device", "tpu", "-e", ""}, "auto, cpu or cuda"},
      {{"--check=1", "-e", ""}, "takes no value"},
      {{"--hosts", "a:0", "-e", ""}, "--hosts needs names with numbers of ranks"},
      {{"--hosts", "a,,b", "-e", ""}, 'not "a,,b"'},
      {{"--hostfile", "missing", "-e", ""}, "cannot read missing"},
      {{"--hosts", "a", "--hostfile", "b", "-e", ""}, "not both"},
      {{"-e", "", "-e", ""}, "only once"},
      {{"-n", "2", "missing.lua"}, "cannot run missing.lua"},
      {{"-n", "2", "/dev/stdin"}, "not a pipe"},
      {{job.root}, "it is a folder"},
      {{"-e", ""}, 'DTLUA_THREADS needs a whole number from 1 to 4096, not "x"', {DTLUA_THREADS = "x"}},
    } do
      local result = job.run {options = case[1], env = case[3]}
      assert.matches(case[2], result.stderr, 1, true)
      assert.same({2, ""}, {result.status, result.stdout})
    end
  end)

  it("takes each option from its flag, or else from its variable", function()
    local code = [[local get = os.getenv
      print(get "DTLUA_THREADS", get "DTLUA_TIMEOUT", get "DTLUA_CHECK", get "DTLUA_DEVICE")]]
    local env = {DTLUA_RANKS = "2", DTLUA_THREADS = "3", DTLUA_TIMEOUT = "7"}
    local result = job.run {code = code, options = {"--threads=1", "--check", "--device", "cpu"}, env = env}
    expect(result, 0, ("1\t7\t1\tcpu\n"):rep(2), "")
  end)

  it("hands arguments to the script untouched", function()
    local args = {"-n", "", ":", "--mca", "a b", "it's", "*", "é\n", "--"}
    local joined = table.concat(args, "|")
    for ranks = 1, 2 do
      local result = run(ranks, [[
        if rank == 0 then io.write(arg[0], "|", table.concat(arg, "|"), "|", table.concat({...}, "|")) end
      ]], {args = args})
      expect(result, 0, "main.lua|" .. joined .. "|" .. joined, "")
    end
  end)

  it("works through a symlink, from another folder, with more ranks than cores", function()
    local folder = job.temp_dir() .. "/a b"
    local ranks = math.min(tonumber(job.shell("nproc").stdout) + 1, 9)
    local result = job.shell(("mkdir %s && cd %s && ln -s %s link && ln -s link dtlua && ./dtlua -n %d %s")
      :format(quote(folder), quote(folder), quote(job.root .. "/bin/dtlua"), ranks,
        quote(script "if rank == 0 then print(C.dt_world_size()) end")))
    expect(result, 0, ranks .. "\n", "")
  end)

  it("says so when the library is not built", function()
    local folder = job.temp_dir()
    local result = job.shell(("cp -r %s/bin %s/lua . && bin/dtlua -n 2 -e ''")
      :format(quote(job.root), quote(job.root)), {cwd = folder, env = {DTLUA_LIBRARY = false}})
    assert.equal(1, result.status)
    assert.matches("not built yet: run `make`", result.stderr)
  end)

  it("keeps the user's settings of Open MPI, and passes on its complaints", function()
    local code = 'print(os.getenv "OMPI_MCA_btl", os.getenv "OPENBLAS_NUM_THREADS")'
    local env = {OMPI_MCA_btl = "vader,self", OPENBLAS_NUM_THREADS = false}
    expect(job.run {ranks = 2, code = code, env = env}, 0, ("vader,self\t1\n"):rep(2), "")
    env = {OMPI_MCA_rmaps = "unheard_of", PRTE_MCA_rmaps = "unheard_of"}
    local result = job.run {ranks = 2, code = code, env = env}
    assert.equal(1, result.status)
    assert.matches("unheard_of", result.stderr)
  end)

  it("lets a rank start a job of its own", function()
    local inner = job.command {ranks = 3, script = script "print(C.dt_world_size())"}
    expect(run(2, ("if rank == 1 then os.execute(%q) end"):format(inner)), 0, "3\n3\n3\n", "")
  end)
end)

describe("under mpirun, dtlua", function()
  local function mpirun(options)
    return job.shell("mpirun -n 2 --oversubscribe " .. job.command(options), {
      env = {OMPI_ALLOW_RUN_AS_ROOT = "1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1", OMPI_MCA_pml = "ob1",
        OMPI_MCA_odls_base_sigkill_timeout = "0", OMPI_MCA_btl_vader_backing_directory = job.temp_dir()},
    })
  end

  it("joins the job", function()
    local result = mpirun {script = script "print(rank, C.dt_world_size())"}
    assert.equal(0, result.status)
    assert.same({"0\t2", "1\t2"}, job.sorted_lines(result.stdout))
  end)

  it("ends the job on an error", function()
    local result = mpirun {script = script 'if rank == 1 then error "broken" end barrier()'}
    assert.equal(1, result.status)
    assert.matches("dtlua: rank 1: [^\n]*main.lua:1: broken\n", result.stderr)
  end)

  it("refuses another number of ranks", function()
    local result = mpirun {ranks = 3, code = ""}
    assert.equal(2, result.status)
    assert.matches("which has 2 ranks", result.stderr)
  end)
end)

describe("a script", function()
  it("finds the modules beside it, and sees no new globals", function()
    local code = "local names = {} for name in next, _G do names[#names + 1] = name end "
      .. 'table.sort(names) print(table.concat(names, " "))'
    local folder = job.temp_dir()
    job.write_file(folder .. "/beside.lua", code)
    job.write_file(folder .. "/main.lua", 'require "dtlua" require "beside"')
    local plain = job.shell("luajit beside.lua", {cwd = folder}).stdout
    expect(job.run {ranks = 2, script = folder .. "/main.lua"}, 0, plain:rep(2), "")
  end)

  it("may have a byte order mark, a #! line and CRLF", function()
    local folder = job.temp_dir()
    job.write_file(folder .. "/main.lua", '\239\187\191#!/usr/bin/env dtlua\r\nprint "ran"\r\nerror "x"\r\n')
    expect(job.run {script = "main.lua", cwd = folder}, 1, "ran\n", "dtlua: main.lua:3: x\n")
  end)

  it("reads stdin on rank 0 only", function()
    local result = run(2, 'print(rank, #io.read "*a")', {stdin = ("x"):rep(300000)})
    assert.same({"0\t300000", "1\t0"}, job.sorted_lines(result.stdout))
  end)

  it("can tell whether the real streams are terminals", function()
    local options = {ranks = 2, code = 'print(os.getenv "DTLUA_STDOUT_TTY", os.getenv "DTLUA_STDERR_TTY")'}
    local command = job.command(options) .. " 2>/dev/null"
    local on_terminal = job.shell(("script -qec %s /dev/null"):format(quote(command)))
    assert.equal(("1\tnil\r\n"):rep(2), on_terminal.stdout)
    options.env = {DTLUA_STDOUT_TTY = "1"}
    expect(job.run(options), 0, ("nil\tnil\n"):rep(2), "")
  end)

  it("walks a table in the same order on every rank", function()
    local result = run(3, [[
      local keys = {"b", 2, true, "a", -1.5, false, 1, "B", 10, "ab"}
      local subject, seen = {}, {}
      for i = 1, #keys do subject[keys[(i + 3 * rank) % #keys + 1] ] = false end
      for key in pairs(subject) do seen[#seen + 1] = tostring(key) end
      print(table.concat(seen, " "))
    ]])
    expect(result, 0, ("-1.5 1 2 10 B a ab b false true\n"):rep(3), "")
  end)

  it("may change and clear fields while it walks a table", function()
    local result = run(1, [[
      local subject = {a = 1, b = 2, c = 3, [print] = 4}
      for key, value in pairs(subject) do
        io.write(value, " ")
        subject[key], subject.b = nil, nil
        if subject.c then subject.c = 30 end
      end
      pairs(nil)
    ]])
    expect(result, 1, "1 30 4 ", "dtlua: main.lua:7: bad argument #1 to 'pairs' (table expected, got nil)\n")
  end)
end)

describe("output", function()
  it("never splices lines, however they are written", function()
    local path = script [[
      local letter = string.char(65 + rank)
      for i = 1, 300 do
        local half = letter:rep(i % 100 == 0 and 200000 or i % 10 == 0 and 3000 or 20)
        print(half .. half)
        io.write(half) io.flush() io.write(half, "\n")
        io.stderr:write(half) io.stderr:write(half, "\n")
      end
    ]]
    for _, redirection in ipairs {"", " 2>&1"} do
      local result = job.shell(job.command {ranks = 4, script = path} .. redirection)
      local counts = {}
      for line in (result.stdout .. result.stderr):gmatch "([^\n]*)\n" do
        local key = line == line:sub(1, 1):rep(#line) and line:sub(1, 1) .. #line or "spliced"
        counts[key] = (counts[key] or 0) + 1
      end
      local expected = {}
      for letter in ("ABCD"):gmatch "." do
        expected[letter .. 40], expected[letter .. 6000], expected[letter .. 400000] = 810, 81, 9
      end
      assert.same(expected, counts)
    end
  end)

  it("keeps the order that barriers impose", function()
    local result = run(3, "for i = 1, 300 do if i * 2 % 3 == rank then print(i) end barrier() end")
    expect(result, 0, job.shell("seq 300").stdout, "")
  end)

  it("shows an unfinished line at once, and holds other ranks' lines until it ends", function()
    -- The script cannot finish its line until the reader has seen the start of it.
    local seen = job.temp_dir() .. "/seen"
    local path = script [[
      if rank == 0 then
        io.write "first"
        while not io.open(arg[1]) do sleep(0.01) end
      end
      barrier()
      if rank == 1 then print "other" end
      barrier()
      if rank == 0 then print " second" end
    ]]
    local command = job.command {ranks = 2, script = path, args = {seen}}
    local reader = (" | { head -c 5; touch %s; cat; }"):format(quote(seen))
    local result = job.shell(command .. reader, {timeout = 20})
    expect(result, 0, "first second\nother\n", "")
  end)

  it("keeps last lines apart when they have no newline", function()
    expect(run(2, 'io.write "x"'), 0, "x\nx", "")
  end)

  it("that cannot be written fails the job", function()
    for ranks = 1, 2 do
      local result = job.shell(job.command {ranks = ranks, code = "print(1)"} .. " >/dev/full")
      assert.equal(1, result.status)
      assert.matches("^dtlua: cannot write the job's output", result.stderr)
    end
  end)
end)

describe("a failure", function()
  it("on all ranks prints once, after their output", function()
    for _, ranks in ipairs {1, 3} do
      local result = run(ranks, 'print "before"\nlocal function f() error "broken" end\nf()')
      expect(result, 1, ("before\n"):rep(ranks), "dtlua: main.lua:2: broken\n  called from main.lua:3\n")
    end
  end)

  it("on some ranks names them, and ends the job within 2 s whatever the others do", function()
    local result = run(4, [[
      barrier()
      if rank == 0 then print(require("system").gettime()) barrier() end
      if rank == 2 then while true do end end
      error "broken"
    ]])
    assert.is_true(require("system").gettime() - tonumber(result.stdout) < 2)
    assert.same({1, "dtlua: ranks 1, 3: main.lua:4: broken\n"}, {result.status, result.stderr})
  end)

  it("is reported by its cause when others follow", function()
    local result = run(3, 'barrier() if rank == 1 then error "cause" end\nsleep(0.25) error("on " .. rank)')
    expect(result, 1, "", "dtlua: rank 1: main.lua:1: cause\n  (ranks 0, 2 failed too, at main.lua:2)\n")
  end)

  it("is placed at the script's line, whatever was raised", function()
    for text, message in pairs {
      ['\nerror("bare", 0)'] = "main.lua:2: bare",
      ["\nerror {}"] = "main.lua:2: an error was raised with a table value in place of a message",
      ['\nerror(setmetatable({}, {__tostring = function() return "own" end}))'] = "main.lua:2: own",
      ["\nx = = 1"] = "main.lua:2: unexpected symbol near '='",
    } do
      expect(run(2, text), 1, "", "dtlua: " .. message .. "\n")
    end
    -- At some depths LuaJIT drops an overflowed stack without calling the handler, and the line goes with it.
    local overflow = run(1, "\nlocal function f() return 1 + f() end f()")
    assert.equal(1, overflow.status)
    assert.equal("dtlua: main.lua: stack overflow\n", (overflow.stderr:gsub("^dtlua: main.lua:2:", "dtlua: main.lua:")))
  end)

  it("may be a crash, a kill or an exit behind Lua's back", function()
    for action, message in pairs {
      ["ffi.C.raise(6)"] = "killed by signal 6 (Aborted)",
      ["ffi.C.raise(9)"] = "killed by signal 9 (by hand, or for want of memory)",
      ["ffi.C._exit(0)"] = "the process ended unexpectedly, with status 0",
    } do
      local result = run(2, ('if rank == 1 then io.write "last" %s end barrier()'):format(action))
      expect(result, 1, "last", "dtlua: rank 1: " .. message .. "\n")
    end
  end)

  it("follows when a rank ends while another waits for it", function()
    local result = run(2, 'if rank == 1 then require("dtlua").barrier() end')
    assert.equal(1, result.status)
    assert.equal(1, select(2, result.stderr:gsub("dtlua: ", "")))
    assert.matches("^dtlua: rank 1: main.lua:1: barrier: ", result.stderr)
  end)
end)

describe("os.exit", function()
  it("gives the job its status, silently when all ranks agree", function()
    for ranks = 1, 2 do
      for code, status in pairs {[""] = 0, ["7"] = 7, ["false"] = 1, ["256"] = 1} do
        expect(run(ranks, ('print "before" os.exit(%s) print "after"'):format(code)), status,
          ("before\n"):rep(ranks), "")
      end
    end
  end)

  it("on one rank ends the job, with that rank's files flushed", function()
    local path = job.temp_dir() .. "/log"
    local result = run(2, 'if rank == 1 then io.open(arg[1], "w"):write "kept" os.exit(5) end barrier()',
      {args = {path}})
    expect(result, 5, "", "dtlua: rank 1: main.lua:1: the script exited with status 5\n")
    assert.equal("kept", job.read_file(path))
  end)
end)

describe("a job that is stopped", function()
  -- Each rank notes itself, its keeper and the job's folder, and then goes on for ever.
  local ENDLESS = [[
    local file = io.open(arg[1], "a")
    file:write(("/proc/%d/cwd\n/proc/%d/cwd\n%s\n"):format(ffi.C.getpid(), ffi.C.getppid(),
      os.getenv "OMPI_MCA_btl_vader_backing_directory"))
    file:close()
    barrier()
    assert(rank == 0 or arg[2] ~= "fail")
    while true do io.write(arg[2] ~= "fail" and arg[2] or "") end
  ]]
  local UNTIL_STARTED = 'until [ "$(cat traces 2>/dev/null | wc -l)" = 6 ]; do sleep 0.02; done; '
  local STATUS = "; wait $!; echo $?"
  local UNTIL_GONE = '; for trace in $(cat traces); do while [ -e "$trace" ]; do sleep 0.02; done; done'

  local function stop(text, steps)
    local command = job.command {ranks = 2, script = script(ENDLESS), args = {"traces", text}}
    local result = job.shell(steps:format(command) .. UNTIL_GONE, {cwd = job.temp_dir(), timeout = 20})
    assert.equal(0, result.status)
    return result.stdout
  end

  for name, status in pairs {INT = 130, TERM = 143, KILL = 137} do
    it("by SIG" .. name .. " leaves nothing behind", function()
      local steps = "env --default-signal %s & " .. UNTIL_STARTED .. "kill -" .. name .. " $!" .. STATUS
      assert.equal(status .. "\n", stop(nil, steps))
    end)
  end

  it("by SIGKILL or an error in one rank leaves nothing behind", function()
    assert.equal("1\n", stop(nil, "%s & " .. UNTIL_STARTED .. "kill -KILL $(head -n 1 traces | tr -dc 0-9)" .. STATUS))
    assert.equal("1\n", stop("fail", "%s; echo $?"))
  end)

  it("by a closed pipe leaves nothing behind", function()
    assert.equal("y\n141\n", stop("y\n", "%s | head -n 1; echo ${PIPESTATUS[0]}"))
  end)

  it("while its reader is stalled still ends", function()
    local steps = "mkfifo pipe; exec 3<>pipe; %s >pipe & " .. UNTIL_STARTED .. "sleep 0.3; kill $!" .. STATUS
    assert.equal("143\n", stop(("y"):rep(999) .. "\n", steps))
  end)
end)

describe("examples/poisson.lua", function()
  it("finds the known solution, and receives only a halo", function()
    local result = job.run {ranks = 3, script = job.root .. "/examples/poisson.lua", args = {"20"}}
    assert.is_true(tonumber(result.stdout:match("largest error is (%S+)%.\n")) < 1e-10, result.stdout)
    assert.matches("receives for a stencil: 1\n", result.stdout)
  end)
end)

describe("examples/sharded.lua", function()
  it("finds the same sum on any number of ranks", function()
    for ranks = 1, 3 do
      local result = job.run {ranks = ranks, script = job.root .. "/examples/sharded.lua"}
      assert.same({0, ""}, {result.status, result.stderr})
      assert.matches(("elements is %d.\n$"):format(3 * 23 * 24 / 2), result.stdout)
    end
  end)
end)
