-- What the front end does after Ctrl-C, in stages of growing force.

local posix = require "dtlua.repl.posix"

local NOTICE_SECONDS = 1
local STANDSTILL_SECONDS = 2 -- with no op on any rank, after which they will not meet
local GRACE_SECONDS = 0.5 -- for ranks to stop between ops, before the waits that remain are cut

---@class dtlua.repl.Stopping
---@field job dtlua.repl.Job
---@field stage "meeting"|"forced"|"final" at the last, another Ctrl-C ends the job
---@field since number when the stage began
---@field moved_at number
---@field has_told? boolean
local Stopping = {}
Stopping.__index = Stopping

function Stopping:say(text)
  self.job:end_line()
  io.stderr:write(text .. "\n")
end

---SIGINT is for the programs that a rank has started. Its os.execute ignores that, so it gets another signal too.
function Stopping:signal(number)
  self.job:signal(number)
  self.job:signal(posix.SIGINT, true)
end

function Stopping:force()
  self.stage, self.since = "forced", posix.now()
  self.job.progress:stop_anywhere()
  self:signal(posix.SIGUSR2)
end

---For another Ctrl-C.
function Stopping:insist()
  if self.stage == "meeting" then
    self:force()
  elseif self.stage == "final" then
    self.job:stop(posix.SIGINT)
  end
end

---Call it several times a second.
function Stopping:follow()
  local now = posix.now()
  if self.stage == "meeting" then
    self.moved_at = self.job.progress:has_moved() and now or self.moved_at
    if now > self.moved_at + STANDSTILL_SECONDS then
      self:force()
    elseif now > self.since + NOTICE_SECONDS and not self.has_told then
      self.has_told = true
      self:say "waiting for all ranks to reach the same op; another Ctrl-C stops them where they are"
    end
  elseif self.stage == "forced" and now > self.since + GRACE_SECONDS then
    self.stage = "final"
    self:signal(posix.SIGUSR1)
    self:say "stopping; Ctrl-C again ends the job"
  end
end

---@param job dtlua.repl.Job
---@param runs_code boolean whether the ranks are running a line, which can be stopped
---@return dtlua.repl.Stopping
return function(job, runs_code)
  local now = posix.now()
  local stopping = setmetatable({ job = job, stage = runs_code and "meeting" or "final", since = now, moved_at = now },
    Stopping)
  if runs_code then stopping:signal(posix.SIGUSR2) end
  return stopping
end
