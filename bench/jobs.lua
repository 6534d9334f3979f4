-- Starts the benchmark's jobs, and gathers what they print.

local ffi = require "ffi"
local shell = require "shell"

ffi.cdef [[
  struct bench_time { long seconds, nanoseconds; };
  int clock_gettime(int clock, struct bench_time *time);
]]

local CLOCK_MONOTONIC = 1

local function clock()
  local time = ffi.new("struct bench_time")
  ffi.C.clock_gettime(CLOCK_MONOTONIC, time)
  return tonumber(time.seconds) + tonumber(time.nanoseconds) * 1e-9
end

-- The work that the rows ask of a system, each piece once.
local function works_for(system, rows)
  local works, seen = {}, {}
  local function add(work)
    if not seen[work] then seen[work], works[#works + 1] = true, work end
  end
  for _, row in ipairs(rows) do
    if system.name == (row.system or "dtlua") then add(row.work) end
    if system.name == row.peer then add(row.peer_work or row.work) end
  end
  return works
end

-- A job cannot time its own start and exit, so that is done here. The first start only fills the system's caches.
local function time_starts(system, seconds, warm)
  local command, outputs = system.start(), {}
  if not (warm or shell.output(command)) then return "", false end
  local deadline = clock() + seconds
  repeat
    local start = clock()
    local output = shell.output(command)
    if not output then return "", false end
    outputs[#outputs + 1] = ("%s\nsample start %.9g\n"):format(output, clock() - start)
  until clock() >= deadline
  return table.concat(outputs), true
end

local Jobs = {}
Jobs.__index = Jobs

-- Keeps what a job has reported, even if it failed later.
function Jobs:keep(system, works, output, ok)
  local samples, found = self.samples[system.name], {}
  for work, value in output:gmatch("sample (%S+) (%S+)\n") do
    found[work] = found[work] or {}
    table.insert(found[work], tonumber(value))
  end
  for work, values in pairs(found) do
    samples[work] = samples[work] or {}
    table.insert(samples[work], values)
  end
  for name, version in output:gmatch("version (%S+) (%S+)") do self.versions[name:gsub("_", " ")] = version end

  for _, work in ipairs(works) do ok = ok and found[work] ~= nil end
  if not ok then
    table.insert(self.failures, ("the %s job for %s failed"):format(system.name, table.concat(works, " ")))
  end
  self.on_result()
end

function Jobs:run_job(system, section, works)
  local limit = self.timeout and "timeout --foreground -k 2 " .. self.timeout .. " env" or ""
  self:keep(system, works, shell.run(limit, system.command(section.ranks or 2), self.seconds,
    system.native and "" or section.model, table.concat(works, " ")))
end

---Gives a system its turn at a section's rows, which adds a round to `samples[system][work]` for each of its works.
---If the section keeps them `apart`, each work has a job of its own, which also reports any WORK:memory.
function Jobs:run(system, section, round)
  local works = works_for(system, section.rows)
  if #works == 0 or section.once and round > 1 then return end
  io.stderr:write(("round %d, %s: %s\n"):format(round, section.name, system.name))
  if section.from_outside then return self:keep(system, works, time_starts(system, self.seconds, round > 1)) end
  if not section.apart then return self:run_job(system, section, works) end
  local done = {}
  for _, work in ipairs(works) do
    local timed = work:gsub(":memory.*", "")
    if not done[timed] then self:run_job(system, section, {timed}) end
    done[timed] = true
  end
end

---`seconds` is the least time for which a job samples each work, and `timeout` the most that a job may take.
---`on_result` is called after each job.
---@param settings {seconds: number, timeout: number?, on_result: fun()}
return function(systems, settings)
  local jobs = {samples = {}, versions = {}, failures = {}}
  jobs.seconds, jobs.timeout, jobs.on_result = settings.seconds, settings.timeout, settings.on_result
  for _, system in ipairs(systems) do jobs.samples[system.name] = {} end
  return setmetatable(jobs, Jobs)
end
