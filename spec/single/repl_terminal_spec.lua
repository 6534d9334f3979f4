-- The REPL and the pictures on a real pseudo-terminal.

local job = require "spec.support.job"
local sleep = require("dtlua.cli.system").sleep
local terminal = require "spec.support.terminal"

local LEFT, UP, CTRL_A, CTRL_C, CTRL_D = "\27[D", "\27[A", "\1", "\3", "\4"

describe("on a terminal", function()
  local history = job.temp_dir() .. "/history"
  local session

  local function open(ranks, env)
    session = terminal.start {ranks = ranks, env = "DTLUA_HISTORY=" .. job.quote(history) .. " " .. (env or "")}
    session:expect "Ctrl-D leaves"
    session:expect "> "
  end

  local function ends(keys, status)
    local processes = session:processes()
    session:type(keys)
    assert.equal(status, session:status())
    for _, pid in ipairs(processes) do
      assert.is_false(terminal.is_running(pid))
    end
    return #processes
  end

  -- Starts a line, and presses Ctrl-C once it runs, or has shown `sign`.
  local function interrupt(code, sign)
    session:type("dt.barrier() dt.print('under' .. 'way') " .. code .. "\r")
    session:expect(sign or "underway\n")
    session:type(CTRL_C)
  end

  after_each(function() session:close() end)

  it("keeps no history in a device or a pipe, and leaves its mode alone", function()
    local pipe = job.quote(job.temp_dir() .. "/pipe")
    assert.equal(0, job.shell("mkfifo -m 666 " .. pipe).status)
    open(1, "DTLUA_HISTORY=" .. pipe)
    assert.equal("2\n", session:enter "1 + 1")
    assert.equal("2\n", session:enter(UP))
    assert.equal("666\n", job.shell("stat -c %a " .. pipe).stdout)
  end)

  it("the prompt edits, completes, takes pasted blocks and remembers", function()
    open(1)
    assert.equal("124\n", session:enter("2 + 3" .. LEFT .. "11" .. CTRL_A .. "1" .. "\5\127" .. "2"))
    assert.equal("124\n", session:enter(UP))
    assert.equal('"é→"\t5\n', session:enter "'é→', #'é→'")
    assert.equal("1\n", session:enter "dt.world_s\t()")
    session:enter "model = dt.nn.Sequential{dt.nn.Linear(2, 3)} layer = model:get(0)"
    assert.equal("6\n", session:enter "lay\t.wei\t:nume\t()")
    assert.equal("2\n", session:enter "#mode\t:parame\t()")
    session:enter "opt = dt.optim.SGD(model, {lr = 0.5}) opt:zero_g\t()"
    assert.equal("0.5\n", session:enter "opt.param_g\t[1].lr")
    session:type "dt.ran\t"
    assert.matches("rand +randint +randn +randperm\nrand_like +randint_like +randn_like +rank\n",
      session:expect "rank\n")
    session:expect "dt> dt.ran"
    session:type(CTRL_C)
    session:expect "^C\n"
    session:expect "dt> "

    session:type "\27[200~local function twice(x)\r\treturn 2 * x\rend\rlocal y = twice(4)\r  + 1\ry * 111\27[201~\r"
    session:expect "999\n"
    session:type "\27[200~error 'first'\ry = 0\r\27[201~"
    session:expect "stdin:1: first"
    session:expect "dt> "
    session:type "if y then\r"
    session:expect "..> "
    session:type(CTRL_C)
    session:expect "dt> "
    assert.equal("9\n", session:enter "y")
    interrupt "while true do end"
    session:expect "interrupted at stdin:1"
    session:expect "dt> "
    session:enter "40 + 2"
    ends(CTRL_D, 0)

    open(1)
    assert.equal("42\n", session:enter(UP))
    ends(":q\r", 0)
  end)

  it("Ctrl-C cancels a line on all ranks, idle ranks rest, and Ctrl-D leaves no process", function()
    open(3)
    session:enter "x = dt.ones({5}, {placements = {dt.Shard(0)}})"
    for _, code in ipairs {
      "while true do pcall(function() while true do end end) end",
      "if dt.rank() == 1 then while true do end end x:full_tensor()",
      "while true do dt.scope(dt.no_grad, function() return (x + dt.rand_like(x)):sum():item() end) end",
      "while true do os.execute 'sleep 100' end",
    } do
      interrupt(code)
      session:expect "interrupted"
      session:expect "dt[3]> "
      assert.equal("10\n", session:enter "y = x + x:clone():requires_grad_() return y.requires_grad and y:sum():item()")
    end
    assert.matches("\27%[38;5;16;48;5;%d+m +2 +\27%[0m", session:enter ":sharding x")
    assert.equal(1, select(2, session:enter("dt.visualize_sharding(x)"):gsub("Shard%(0%)", "")))

    local processes, before = session:processes(), {}
    for i, pid in ipairs(processes) do
      before[i] = terminal.cpu_seconds(pid)
    end
    sleep(1)
    for i, pid in ipairs(processes) do
      assert.is_true(terminal.cpu_seconds(pid) - before[i] < 0.02)
    end
    assert.is_true(ends(CTRL_D, 0) > 3)
  end)

  it("Ctrl-C stops all ranks at the same step, however far apart they are", function()
    open(2)
    session:enter "rank, nap = dt.rank(), require('dtlua.cli.system').sleep"
    session:enter "model = dt.distribute_module(dt.nn.Linear(2, 2)) x = dt.ones({4, 2}, {placements = {dt.Shard(0)}})"
    session:enter "function rate() if rank == 1 then nap(0.002) end return 0.01 end"
    session:enter "opt, count = dt.optim.AdamW(model, {lr = rate}), dt.zeros({1}, {placements = {dt.Replicate()}})"
    for _, body in ipairs {
      "opt:zero_grad() model(x):sum():backward() if rank == 0 then local _ = x * 2 end opt:step() count:add_(1)",
      "count = count + 1 nap(0.001 + 0.003 * rank)", -- no message holds the faster rank back
    } do
      session:enter "step = 0 count:zero_();"
      interrupt(("dt.scope(function() while true do %s dt.keep(count) step = step + 1 "
        .. "if step == 20 and rank == 0 then print('go' .. 'ing') end end end)"):format(body), "going\n")
      assert.not_matches("different ops", session:expect "interrupted" .. session:expect "dt[2]> ")
      assert.matches("^%d+\t%d+\t[01]\n$", session:enter "step, opt:state_dict().step, count:item() - step")
      assert.equal("true\n", session:enter "model(x):sum():item() < 100")
    end
  end)

  it("NO_COLOR is respected, and a second Ctrl-C ends the job", function()
    open(2, "NO_COLOR=1")
    local shown = session:enter ":sharding dt.ones({2, 2}, {placements = {dt.Shard(1)}})"
      .. session:enter "dt.rank()" .. session:enter "error 'x'"
    assert.matches("┬.*rank 1: 1\nstdin:1: x\n", shown)
    assert.not_matches("\27", shown)
    -- One call of the C library, which takes years.
    session:type "dt.print('under' .. 'way') string.find(('a'):rep(99), ('a*'):rep(20) .. 'b')\r"
    session:expect "underway\n"
    sleep(0.3)
    session:type(CTRL_C)
    session:expect "Ctrl-C again"
    ends(CTRL_C, 130)
  end)

  it("a script's picture has colour, and through a pipe it is a table", function()
    local options = {ranks = 2, code = [[
      local dt = require "dtlua"
      dt.visualize_sharding(dt.ones({2}, {placements = {dt.Shard(0)}}))
    ]]}
    session = terminal.start(options)
    session:expect "\27[38;5;16;48;5;"
    assert.equal(0, session:status())
    assert.matches("^ +Held by\n[^\27]*$", job.run(options).stdout)
  end)
end)
