-- The log in which each rank records its tests as they run, and the merging of those logs.

local cjson = require "cjson"

local outcomes = {}

--- The exit status of a job that had to end because its ranks no longer run the same test.
outcomes.OUT_OF_STEP = 3

local function path_of(folder, rank)
  return ("%s/rank-%d.jsonl"):format(folder, rank)
end

--- A function that logs one event. It is on disk at once, so it survives a crash.
function outcomes.writer(folder, rank)
  local file = assert(io.open(path_of(folder, rank), "w"))
  return function(event)
    assert(file:write(cjson.encode(event) .. "\n"))
    assert(file:flush())
  end
end

--- One rank's log: its `tests` in order, each {key, name, status, message}; how many have `finished`; the
--- latest `file`; and whether the run is `complete`. A test that has not finished has the status "running".
--- An error outside any test counts as a failed test.
function outcomes.read(folder, rank)
  local log = {tests = {}, finished = 0}
  local seen, running = {}, nil
  local function add(name, status)
    seen[name] = (seen[name] or 0) + 1
    local test = {key = name .. "\0" .. seen[name], name = name, status = status}
    table.insert(log.tests, test)
    return test
  end

  local file = io.open(path_of(folder, rank))
  local text = file and file:read "*a" or ""
  if file then
    file:close()
  end
  for line in text:gmatch "([^\n]*)\n" do
    local entry = cjson.decode(line)
    if entry.event == "file" then
      log.file = entry.name
    elseif entry.event == "started" then
      running = add(entry.name, "running")
    elseif entry.event == "failed" then
      local test = running or add(entry.name)
      test.status = "failed"
      test.message = test.message or entry.message
      test.callers = test.callers or entry.callers
    elseif entry.event == "finished" then
      if running and running.status == "running" then
        running.status = ({success = "passed", pending = "skipped"})[entry.status] or "failed"
      end
      running, log.finished = nil, log.finished + 1
    elseif entry.event == "complete" then
      log.complete = true
    end
  end
  return log
end

local SEVERITY = {skipped = 1, passed = 2, running = 3, failed = 4}

--- All ranks' logs as one. A test has its worst status, and `problems`: a list of {ranks, message, callers}.
function outcomes.merge(folder, ranks)
  local merged, by_key = {tests = {}, complete = true, files = {}}, {}
  for rank = 0, ranks - 1 do
    local log = outcomes.read(folder, rank)
    merged.complete = merged.complete and log.complete
    merged.files[log.file or false] = true
    for _, own in ipairs(log.tests) do
      local test = by_key[own.key]
      if not test then
        test = {name = own.name, status = own.status, problems = {}}
        by_key[own.key] = test
        table.insert(merged.tests, test)
      elseif SEVERITY[own.status] > SEVERITY[test.status] then
        test.status = own.status
      end
      if own.status == "failed" then
        local message = own.message or "failed"
        if not test.problems[message] then
          test.problems[message] = {ranks = {}, message = message, callers = own.callers or ""}
          table.insert(test.problems, test.problems[message])
        end
        table.insert(test.problems[message].ranks, rank)
      end
    end
  end
  return merged
end

return outcomes
