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
    if system.name == "dtlua" then add(row.work) end
    if system.name == row.peer then add(row.peer_work or row.work) end
  end
  return works
end

local function run(system, ...)
  return (shell.output(...) or error(("the %s job failed"):format(system.name), 0)) .. "\n"
end

-- A job cannot time its own start and exit, so that is done here. The first start only fills the system's caches.
local function time_starts(system, seconds, warm)
  local command, output = system.start(), ""
  if not warm then run(system, command) end
  local deadline = clock() + seconds
  repeat
    local start = clock()
    output = output .. run(system, command) .. ("sample start %.9g\n"):format(clock() - start)
  until clock() >= deadline
  return output
end

local Jobs = {}
Jobs.__index = Jobs

---Gives a system its turn at a section's rows, which adds a round to `samples[system][work]` for each of its works.
function Jobs:run(system, section, round)
  local works = works_for(system, section.rows)
  if #works == 0 then return end
  io.stderr:write(("round %d, %s: %s\n"):format(round, section.name, system.name))
  local output = section.from_outside and time_starts(system, self.seconds, round > 1)
    or run(system, system.command(section.ranks or 2), self.seconds, system.native and "" or section.model,
      table.concat(works, " "))

  local samples = self.samples[system.name] or {}
  self.samples[system.name] = samples
  for _, work in ipairs(works) do
    local values = {}
    for name, value in output:gmatch("sample (%S+) (%S+)") do
      if name == work then values[#values + 1] = tonumber(value) end
    end
    if #values == 0 then error(("the %s job gave no time for %s"):format(system.name, work), 0) end
    samples[work] = samples[work] or {}
    samples[work][round] = values
  end
  for name, version in output:gmatch("version (%S+) (%S+)") do self.versions[name:gsub("_", " ")] = version end
end

---@param seconds number the least time for which a job samples each work
return function(seconds)
  return setmetatable({seconds = seconds, samples = {}, versions = {}}, Jobs)
end
