-- How a rank makes known that its script has ended, which depends on who started it.

local system = require "dtlua.cli.system"

local report = {}

local exit, stderr = os.exit, io.stderr

---`fail` and `exit` end the job, and do not return.
---@class dtlua.cli.Reporter
---@field done fun()
---@field fail fun(message: string, callers: string)
---@field exit fun(status: integer, message: string)

local CONNECTION = "DTLUA_SUPERVISOR_FD"
local MAX_MESSAGE = 60000

---The supervisor of launcher/protocol.h merges the reports of all ranks, and ends the job.
---@param connection integer
---@return dtlua.cli.Reporter
local function supervised(connection)
  local function last_words(packet)
    system.flush()
    system.write(connection, packet)
    while true do
      system.sleep(60)
    end
  end
  return {
    done = function()
      system.flush()
      system.write(connection, "done ")
    end,
    fail = function(message, callers)
      if #message > MAX_MESSAGE then
        message = message:sub(1, MAX_MESSAGE) .. "..."
      end
      last_words("error " .. message:gsub("%z", "\\0") .. "\0" .. callers)
    end,
    exit = function(status, message)
      last_words(("exit %d %s"):format(status, message))
    end,
  }
end

---@class dtlua.cli.Runtime
---@field abort fun(status: integer)
---@field write_trace fun()
---@field claim_last_word fun(): boolean

---Under mpirun or srun, the first rank to fail speaks for the job and has MPI end it.
---@param runtime dtlua.cli.Runtime
---@param folder string? the job's, if the relay of launcher/protocol.h reads stderr
---@return dtlua.cli.Reporter
local function unsupervised(runtime, folder)
  local rank = os.getenv "OMPI_COMM_WORLD_RANK" or os.getenv "PMIX_RANK" or os.getenv "PMI_RANK" or "?"
  local function leave(status, text)
    system.flush()
    -- The others get a moment to print what comes before the failure. They speak only if the job goes on.
    system.sleep(runtime.claim_last_word() and 0.3 or 10)
    runtime.write_trace() -- the relay ends the job soon after the message
    stderr:write(text .. (folder and ("\30%s %d\n"):format(folder, status) or ""))
    system.flush()
    runtime.abort(status)
    exit(status)
  end
  return {
    done = function() end,
    fail = function(message, callers)
      leave(1, ("dtlua: rank %s: %s\n%s"):format(rank, message, callers))
    end,
    exit = function(status)
      leave(status, "")
    end,
  }
end

---@type dtlua.cli.Reporter
local alone = {
  done = function() end,
  fail = function(message, callers)
    system.flush()
    stderr:write("dtlua: " .. message .. "\n" .. callers)
    exit(1)
  end,
  exit = function(status)
    exit(status)
  end,
}

---Chooses the reporter, and the buffering of output that suits it.
---@param joining boolean whether this process is a rank of an MPI job
---@param runtime dtlua.cli.Runtime
---@param folder string? of a job that spans hosts
---@return dtlua.cli.Reporter
function report.open(joining, runtime, folder)
  local connection = tonumber(os.getenv(CONNECTION)) --[[@as integer?]]
  if joining and not connection then
    -- mpirun passes on each write as it comes, so a line has its best chance as one write.
    io.stdout:setvbuf "line"
    io.stderr:setvbuf "line"
    return unsupervised(runtime, folder)
  end
  -- Text that is not held back appears at once, and is not lost when the rank is killed.
  io.stdout:setvbuf "no"
  if not connection then
    return alone
  end
  system.setenv(CONNECTION, nil)
  system.hide_from_children(connection)
  return supervised(connection)
end

return report
