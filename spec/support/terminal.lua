-- Runs bin/dtlua on a real pseudo-terminal, as a user at a keyboard does.

local ffi = require "ffi"
local job = require "spec.support.job"
local monotime = require("system").monotime
local posix = require "dtlua.repl.posix"
local system = require "dtlua.cli.system"

ffi.cdef [[
  int posix_openpt(int);
  int unlockpt(int);
  const char *ptsname(int);
  int spec_ioctl(int, unsigned long, ...) __asm__("ioctl");
]]
local C = ffi.C

local OPEN_FLAGS, TIOCSWINSZ, PATIENCE = 0x80102, 0x5414, 30 -- O_RDWR, O_NOCTTY and O_CLOEXEC

local Terminal = {}
Terminal.__index = Terminal

function Terminal:type(keys)
  system.write(self.master, keys)
end

--- Waits for a text, and returns what came up to its end, without carriage returns.
function Terminal:expect(text)
  local deadline = monotime() + PATIENCE
  while not self.unread:find(text, 1, true) do
    local bytes = posix.poll({self.master}, deadline - monotime())[self.master] and posix.read(self.master)
    assert(bytes, ("the terminal never showed %q, but:\n%s"):format(text, self.unread))
    self.unread = self.unread .. bytes:gsub("\r", "")
  end
  local _, last = self.unread:find(text, 1, true)
  local seen = self.unread:sub(1, last)
  self.unread = self.unread:sub(last + 1)
  return seen
end

--- Types keys and Enter, and returns what is shown between that line and the next prompt.
function Terminal:enter(keys)
  self:type(keys .. "\r")
  self:expect "\27[?2004l"
  local shown = self:expect "\27[?2004h"
  self:expect "> "
  return (shown:gsub("\27%[%?2004h$", ""))
end

local function stat_of(pid)
  local file = io.open("/proc/" .. pid .. "/stat")
  local text = file and file:read "*a"
  if file then file:close() end
  return text and text:match "%) (.*)"
end

--- The command's process and all that descend from it.
function Terminal:processes()
  local list = {self.pid}
  for _, pid in ipairs(list) do
    local children = assert(io.popen(("cat /proc/%d/task/*/children 2>/dev/null"):format(pid)))
    for child in children:read("*a"):gmatch "%d+" do
      list[#list + 1] = tonumber(child)
    end
    children:close()
  end
  return list
end

--- Waits for the command to end, and returns its status as a shell gives it.
function Terminal:status()
  local text = self.shell:read "*l"
  self.shell:close()
  posix.close(self.master)
  self.shell = nil
  return tonumber(text)
end

--- For after a failure.
function Terminal:close()
  if self.shell then
    posix.kill(self.pid, posix.SIGTERM)
    self:status()
  end
end

local terminal = {}

function terminal.is_running(pid)
  local stat = stat_of(pid)
  return stat ~= nil and not stat:find "^Z"
end

--- The processor time of all a process's threads.
function terminal.cpu_seconds(pid)
  local pipe, nanoseconds = assert(io.popen(("cat /proc/%d/task/*/schedstat"):format(pid))), 0
  for line in pipe:lines() do
    nanoseconds = nanoseconds + tonumber(line:match "%d+")
  end
  pipe:close()
  return nanoseconds / 1e9
end

--- Takes the options of job.command, and `env` as words for env(1).
function terminal.start(options)
  local master = C.posix_openpt(OPEN_FLAGS)
  assert(master >= 0 and C.unlockpt(master) == 0, "there is no pseudo-terminal")
  C.spec_ioctl(master, TIOCSWINSZ, ffi.new("unsigned short[4]", 50, 100))
  local name = ffi.string(C.ptsname(master))
  local inner = ("echo $$ >&3; exec env -u NO_COLOR TERM=xterm %s %s 3>&-")
    :format(options.env or "", job.command(options))
  local command = ("timeout --foreground -k 5 120 setsid -c sh -c %s 3>&1 <>%s >&0 2>&0"):format(job.quote(inner), name)
  local shell = assert(io.popen(("exec 2>/dev/null; (exec %s); echo $?"):format(command)))
  return setmetatable({master = master, shell = shell, pid = tonumber(shell:read "*l"), unread = ""}, Terminal)
end

return terminal
