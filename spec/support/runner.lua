-- Runs test programs and specs, each run under a time limit, and prints one report for them all.
--
--     bin/dtlua spec/support/runner.lua [--on cpu|emulated|gpu] [--ranks 2,3] [--filter PATTERN]
--       [--timeout SECONDS] PATH...
--
-- A path is a test program, a spec file or a folder of spec files. Files in a folder named `ranks` run on
-- several numbers of ranks, as runs.lua lists them. Others run once. Those mostly wait for the jobs
-- that they start, so a second runner takes them meanwhile, and hands back its `--results`.

local support = arg[0]:match "^(.*)runner%.lua$"
package.path = support .. "../../?.lua;" .. package.path

local cjson = require "cjson"
local job = require "spec.support.job"
local runs = require "spec.support.runs"
local outcomes = require "spec.support.outcomes"
local system = require "dtlua.cli.system"

local TIMED_OUT = 124

local function usage(problem)
  io.stderr:write("runner: ", problem, "\n")
  os.exit(2)
end

local function parse(words)
  local settings = {paths = {}, on = "cpu", timeout = system.getenv "DTLUA_TEST_FULL" == "1" and 3600 or 600}
  while #words > 0 do
    local word = table.remove(words, 1)
    local name = word:match "^%-%-(.*)"
    if name == "on" or name == "ranks" or name == "filter" or name == "timeout" or name == "results" then
      settings[name] = table.remove(words, 1) or usage(word .. " needs a value")
    elseif name then
      usage("unknown option " .. word)
    else
      table.insert(settings.paths, word)
    end
  end
  return settings
end

local settings = parse {...}
local plan = runs.of(settings.on, settings.ranks) or usage("--on needs cpu, emulated or gpu")
local totals, failures = {passed = 0, failed = 0, skipped = 0}, {}

local function indent(text)
  return (text:gsub("%s+$", ""):gsub("[^\n]+", "    %0"))
end

local function count(tally, status, title, details)
  tally[status], totals[status] = tally[status] + 1, totals[status] + 1
  if status == "failed" then
    table.insert(failures, ("FAILED %s\n%s\n"):format(title, indent(details)))
  end
end

local function how_it_ended(result)
  local ending = result.status == TIMED_OUT and ("timed out after %s s"):format(settings.timeout)
    or ("ended with status %d"):format(result.status)
  return ending .. "\n" .. result.stdout .. result.stderr
end

--- Runs `body` with a tally of its own, and prints that as one line.
local function stage(title, body)
  local tally = {passed = 0, failed = 0, skipped = 0, seconds = 0}
  io.write(("%-40s"):format(title))
  body(tally)
  print(("%4d ok, %d not ok%s (%.1f s)"):format(tally.passed, tally.failed,
    tally.skipped > 0 and (", %d skipped"):format(tally.skipped) or "", tally.seconds))
end

--- The time limit covers all the jobs of a run.
local function time_left(tally)
  return math.max(settings.timeout - tally.seconds, 0.01)
end

local function run_programs(run, programs)
  stage(run.title, function(tally)
    for _, program in ipairs(programs) do
      local command = "exec " .. job.quote(system.resolve(program))
      local result = job.shell(command, {env = run.env, timeout = time_left(tally)})
      tally.seconds = tally.seconds + result.seconds
      count(tally, result.status == 0 and "passed" or "failed", ("[%s] %s"):format(run.title, program),
        how_it_ended(result))
    end
  end)
end

local function describe_problems(test, ranks)
  local parts = {}
  for i, problem in ipairs(test.problems) do
    local where = ""
    if #problem.ranks < ranks then
      where = ("on rank%s %s: "):format(#problem.ranks > 1 and "s" or "", table.concat(problem.ranks, ", "))
    end
    -- A traceback of one frame only repeats the message's own line.
    local callers = select(2, problem.callers:gsub("\n\t", "")) > 1 and problem.callers or ""
    parts[i] = where .. problem.message .. callers
  end
  return table.concat(parts, "\n")
end

--- Runs the files in one job. Returns those that it did not reach, if it ended early.
local function run_job(run, files, tally)
  local folder = job.temp_dir()
  local arguments = {folder, run.tag and "--tags=" .. run.tag or nil}
  if run.without then
    table.insert(arguments, "--exclude-tags=" .. run.without)
  end
  if settings.filter then
    table.insert(arguments, "--filter=" .. settings.filter)
  end
  for _, file in ipairs(files) do
    table.insert(arguments, file)
  end
  local result = job.run {
    ranks = run.ranks, script = support .. "suite.lua", args = arguments, env = run.env,
    timeout = time_left(tally),
  }
  tally.seconds = tally.seconds + result.seconds

  local merged = outcomes.merge(folder, run.ranks)
  local sound = merged.complete and result.status == 0
  local timed_out = result.status == TIMED_OUT
  local ending = not sound and "the job " .. how_it_ended(result) or nil
  for i, test in ipairs(merged.tests) do
    local details = describe_problems(test, run.ranks)
    local status = test.status == "running" and "failed" or test.status
    if ending and status == "failed" and i == #merged.tests then
      details = ("%s\nThe rest of %s did not run: %s"):format(details, timed_out and "the files" or "this file", ending)
      ending = nil
    end
    count(tally, status, ("[%s] %s"):format(run.title, test.name), (details:gsub("^\n", "")))
  end

  local reached = 0
  for i, file in ipairs(files) do
    reached = merged.files[file] and i or reached
  end
  if ending then
    count(tally, "failed", ("[%s] %s"):format(run.title, files[reached] or "starting the job"), ending)
  elseif sound and result.stdout .. result.stderr ~= "" then
    io.write("\n", indent(result.stdout .. result.stderr), "\n", (" "):rep(40))
  end
  local remaining = {}
  for i = reached + 1, (sound or reached == 0 or timed_out) and 0 or #files do
    -- busted compiles every file before it runs any, so one that does not compile has been reported.
    remaining[#remaining + 1] = loadfile(files[i]) and files[i] or nil
  end
  return remaining
end

local function run_specs(run, files)
  if #files > 0 then
    stage(run.title, function(tally)
      while #files > 0 do
        files = run_job(run, files, tally)
      end
    end)
  end
end

local function sort_paths()
  local programs, once, on_ranks = {}, {}, {}
  for _, path in ipairs(settings.paths) do
    if not system.resolve(path) then
      usage(path .. " does not exist")
    elseif path:find "%.lua$" or system.resolve(path .. "/.") then
      local listing = job.shell(("find %s -name '*_spec.lua' | LC_ALL=C sort"):format(job.quote(path))).stdout
      for file in listing:gmatch "[^\n]+" do
        if plan.wants(file) then
          table.insert(("/" .. file):find "/ranks/" and on_ranks or once, file)
        end
      end
    else
      table.insert(programs, path)
    end
  end
  return programs, once, on_ranks
end

--- Gives a function that waits for the other runner, and takes over its results.
local function start_second_runner(files, results)
  local arguments = {"--on", settings.on, "--timeout", settings.timeout, "--results", results, unpack(files)}
  if settings.filter then
    table.insert(arguments, "--filter")
    table.insert(arguments, settings.filter)
  end
  local pipe = assert(io.popen(job.command {script = arg[0], options = {"--device", "cpu"}, args = arguments}))
  return function()
    io.write(pipe:read "*a")
    pipe:close()
    local theirs = cjson.decode(job.read_file(results))
    for status, number in pairs(theirs.totals) do
      totals[status] = totals[status] + number
    end
    for _, failure in ipairs(theirs.failures) do
      table.insert(failures, failure)
    end
  end
end

local scratch = job.temp_dir()
system.setenv("TMPDIR", scratch)
system.setenv("DTLUA_DEVICE", plan.device)

local programs, once, on_ranks = sort_paths()
local join = #once > 0 and #on_ranks > 0 and start_second_runner(once, scratch .. "/results.json")
for _, run in ipairs(#programs > 0 and plan.programs or {}) do
  run_programs(run, programs)
end
run_specs(plan.once, join and {} or once)
for _, run in ipairs(plan.on_ranks) do
  run_specs(run, on_ranks)
end
if join then
  join()
end
os.execute("rm -rf " .. job.quote(scratch))
if settings.results then
  job.write_file(settings.results, cjson.encode {totals = totals, failures = failures})
  os.exit(0)
end

print()
for _, failure in ipairs(failures) do
  print(failure)
end
if totals.passed + totals.failed == 0 then
  print "No test ran."
end
print(("%d passed, %d failed"):format(totals.passed, totals.failed))
os.exit(totals.failed == 0 and totals.passed > 0)
