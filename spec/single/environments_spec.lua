-- dtlua under other launchers and batch systems, and with text that was saved on other systems.

local job = require "spec.support.job"

local BOM = "\239\187\191"
local SIZE = 'local dt = require "dtlua"; dt.print(dt.world_size())'
local LUA_PATH = ("%s/lua/?.lua;%s/lua/?/init.lua;./?.lua"):format(job.root, job.root)

local function utf16(text)
  return "\255\254" .. text:gsub(".", "%0\0")
end

local function saved(text)
  return job.write_file(job.temp_dir() .. "/file", text)
end

-- Runs the launcher with a shell script in place of mpirun, and gives what that prints.
local function mpirun_says(script, options, env)
  local folder = job.temp_dir()
  job.write_file(folder .. "/mpirun", "#!/bin/sh\nexec >&2\n" .. script)
  assert.equal(0, job.shell("chmod +x mpirun", {cwd = folder}).status)
  env.PATH = folder .. ":" .. os.getenv "PATH"
  return job.run {options = options, code = "", env = env}.stderr
end

describe("a process that another launcher has started #cpu", function()
  it("fails if it would be one of several jobs of one rank", function()
    local result = job.run {code = SIZE, env = {PMI_SIZE = "3", PMI_RANK = "0", OMPI_MCA_pml = "ob1"}}
    assert.same({1, ""}, {result.status, result.stdout})
    assert.matches("3 processes were started, but only 1 joined.*srun %-%-mpi=pmix", result.stderr)
    result = job.shell("luajit -e " .. job.quote(SIZE), {env = {LUA_PATH = LUA_PATH, SLURM_STEP_NUM_TASKS = "4"}})
    assert.same({1, ""}, {result.status, result.stdout})
    assert.matches("SLURM_STEP_NUM_TASKS says that 4 processes", result.stderr)
  end)

  it("starts its own job, or the REPL, in a Slurm step of one task", function()
    local result = job.run {ranks = 2, code = SIZE .. '; dt.print(os.getenv "PMIX_MCA_mine")', env = {
      SLURM_STEP_NUM_TASKS = "1", PMIX_RANK = "0", PMIX_NAMESPACE = "slurm.pmix.7.0", PMIX_MCA_mine = "kept",
    }}
    assert.same({0, "2\nkept\n"}, {result.status, result.stdout}, result.stderr)
    result = job.run {stdin = "6 * 7\n", env = {SLURM_STEP_NUM_TASKS = "1", PMI_SIZE = "1", PMI_RANK = "0"}}
    assert.same({0, "42\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("walks tables in one order under plain luajit, also with a pairs that it kept earlier", function()
    local folder = job.temp_dir()
    job.write_file(folder .. "/early.lua", "local pairs = pairs; return function(t) return pairs(t) end")
    job.write_file(folder .. "/main.lua", [[
      local pairs, early, kept = pairs, require "early", {walk = pairs}
      local paused = coroutine.wrap(function(own) coroutine.yield() return own end)
      paused(_G.pairs)
      require "dtlua"
      local letters, seen = {}, {}
      for letter in ("qwertyuiop"):gmatch "." do letters[letter] = true end
      for _, walk in ipairs {_G.pairs, pairs, early, kept.walk, paused()} do
        for letter in walk(letters) do seen[#seen + 1] = letter end
      end
      io.write(table.concat(seen) .. "\n")
    ]])
    local result = job.shell("mpirun --allow-run-as-root --oversubscribe -n 2 luajit main.lua",
      {cwd = folder, env = {LUA_PATH = LUA_PATH, OMPI_MCA_pml = "ob1"}})
    assert.same({0, (("eiopqrtuwy"):rep(5) .. "\n"):rep(2)}, {result.status, result.stdout}, result.stderr)
  end)
end)

describe("mpirun #cpu", function()
  local TWO_HOSTS = {"--hosts", "a,b"}

  it("gets the settings for starting ranks under the names of Open MPI 5 too", function()
    local show = 'echo "$PRTE_MCA_ras|$PRTE_MCA_plm_ssh_agent|$PRTE_MCA_plm_ssh_no_tree_spawn"'
    assert.matches("^%^slurm[^|]*|false|\n", mpirun_says(show, {"-n", "2"}, {}))
    assert.equal("|my ssh|1\n", mpirun_says(show, TWO_HOSTS, {OMPI_MCA_plm_rsh_agent = "my ssh"}))
    assert.equal("|own|1\n",
      mpirun_says(show, TWO_HOSTS, {OMPI_MCA_plm_rsh_agent = "x", PRTE_MCA_plm_ssh_agent = "own"}))
    local home = job.temp_dir()
    assert.equal(0, job.shell("mkdir .openmpi && echo 'plm_rsh_agent = rsh -x ' >.openmpi/mca-params.conf",
      {cwd = home}).status)
    assert.equal("|rsh -x|1\n", mpirun_says(show, TWO_HOSTS, {HOME = home}))
  end)

  it("passes the choice of GPUs to other hosts, unless Slurm has made it for each", function()
    local env = {CUDA_VISIBLE_DEVICES = "4,5", HF_HOME = "/models", XDG_CACHE_HOME = "/cache", no_proxy = "*"}
    local words = mpirun_says('echo "$@"', TWO_HOSTS, env)
    for _, name in ipairs {"CUDA_VISIBLE_DEVICES", "HF_HOME", "XDG_CACHE_HOME", "no_proxy"} do
      assert.matches(" -x " .. name .. " ", words, 1, true)
    end
    env.SLURM_JOB_ID = "7"
    assert.not_matches("CUDA_VISIBLE_DEVICES", mpirun_says('echo "$@"', TWO_HOSTS, env))
  end)

  it("gets a host file without carriage returns or a byte-order mark", function()
    local show = 'while [ "$1" != --hostfile ]; do shift; done; cat "$2" "$2"'
    assert.equal(("a slots=2\nb\n"):rep(2), mpirun_says(show, {"--hostfile", saved(BOM .. "a slots=2\r\nb\r\n")}, {}))
  end)
end)

describe("text from Windows #cpu", function()
  local SCRIPT = BOM .. "#!/usr/bin/env dtlua\r\nlocal lines = [[a\r\nb]] -- two\r\nprint(#lines)\r\n"

  it("runs as a script, through a pipe and at the prompt", function()
    for _, options in ipairs {
      {script = saved(SCRIPT)}, {script = "/dev/stdin", stdin = SCRIPT}, {script = saved(SCRIPT), options = {"-i"}},
      {stdin = SCRIPT}, {stdin = BOM .. "1 + 2\r\n:quit\r\n"},
    } do
      local result = job.run(options)
      assert.same({0, "3\n", ""}, {result.status, result.stdout, result.stderr})
    end
  end)

  it("is refused by name if it is UTF-16", function()
    local text = utf16 "print(1)\r\n"
    for _, options in ipairs {
      {script = saved(text)}, {stdin = text}, {options = {"--hostfile", saved(text)}, code = ""},
    } do
      local result = job.run(options)
      assert.not_equal(0, result.status)
      assert.matches("^dtlua: cannot [^\n]*: it is UTF%-16 text; save it as UTF%-8[^\n]*\n$", result.stderr)
    end
  end)
end)
