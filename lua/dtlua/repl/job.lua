-- The front end's side of the job: starting it, asking its ranks, passing on its output, and ending it.

local channel = require "dtlua.repl.channel"
local open_progress = require "dtlua.repl.progress"
local posix = require "dtlua.repl.posix"
local start_stopping = require "dtlua.repl.stopping"
local system = require "dtlua.cli.system"
local unordered = require "dtlua.base.unordered"

local STDIN = 0

---@class dtlua.repl.Job
---@field size integer
---@field ranks {socket: integer?, pid: integer}[] from 1
---@field child integer
---@field output? integer
---@field signals integer
---@field folder? string of the socket, until all ranks have connected
---@field progress dtlua.repl.Progress
---@field held string output that may be the start of a mark
---@field marks integer
---@field mid_line boolean whether the cursor is past the start of a line
---@field about {version: string, device: string}
---@field stop_signal? integer
---@field status? integer
---@field before_exit fun() puts the terminal back
local Job = {}
Job.__index = Job

---@param text string
function Job:write(text)
  if text ~= "" then
    io.stdout:write(text)
    io.stdout:flush()
    self.mid_line = text:sub(-1) ~= "\n"
  end
end

function Job:end_line()
  self:write(self.mid_line and "\n" or "")
end

function Job:relay()
  local text = posix.read(self.output)
  if not text then
    self.output = nil
    return self:write(self.held)
  end
  text = self.held .. text
  while text:find(channel.MARK, 1, true) do
    local first, last = text:find(channel.MARK, 1, true)
    self:write(text:sub(1, first - 1))
    self:end_line()
    self.marks, text = self.marks + 1, text:sub(last + 1)
  end
  local cut = math.max(#text - #channel.MARK, 0)
  while text:sub(cut + 1) ~= channel.MARK:sub(1, #text - cut) do
    cut = cut + 1
  end
  self:write(text:sub(1, cut))
  self.held = text:sub(cut + 1)
end

function Job:remove_folder()
  if self.folder then
    os.remove(self.folder .. channel.SOCKET)
    os.remove(self.folder .. channel.PROGRESS)
    os.remove(self.folder)
    self.folder = nil
  end
end

---Sends a signal to the ranks, and with `group` also to the programs that they have started.
function Job:signal(number, group)
  for _, rank in unordered(self.ranks) do
    if rank.socket then posix.kill(group and -rank.pid or rank.pid, number) end
  end
end

---Ends this process as the job has ended, or by the signal that ended the job.
function Job:exit(status, killer)
  self.before_exit()
  while self.output and posix.poll({ self.output }, 0)[self.output] do
    self:relay()
  end
  self:remove_folder()
  if self.stop_signal then
    system.restore_interrupt()
    posix.release_signals()
    posix.kill(posix.pid(), self.stop_signal)
  elseif killer then
    io.stderr:write(("dtlua: the job was killed by signal %d\n"):format(killer))
  end
  os.exit(self.status or status)
end

---Ends the job at once. This process then dies of the signal, as the launcher of a script does.
function Job:stop(signal)
  self.stop_signal = signal
  self:signal(posix.SIGTERM, self.size == 1)
  posix.kill(self.child, posix.SIGTERM)
  while true do
    self:wait {}
  end
end

function Job:suspend()
  self:signal(posix.SIGSTOP, true)
  posix.kill(posix.pid(), posix.SIGSTOP)
  self:signal(posix.SIGCONT, true)
end

---Waits for one of the descriptors or a signal, and passes on output meanwhile. Exits if the job ends.
---@param descriptors integer[]
---@param seconds? number
---@return table<integer, boolean> readable
---@return integer? signal SIGINT, SIGTSTP or SIGWINCH
function Job:wait(descriptors, seconds)
  descriptors[#descriptors + 1] = self.signals
  descriptors[#descriptors + 1] = self.output
  local readable = posix.poll(descriptors, seconds)
  if readable[self.output] then self:relay() end
  local signal = readable[self.signals] and posix.next_signal(self.signals) or nil
  if signal == posix.SIGCHLD then
    local status, killer = posix.reap(self.child)
    if status then self:exit(status, killer) end
  elseif signal == posix.SIGHUP or signal == posix.SIGTERM then
    if not self.stop_signal then self:stop(signal) end
  else
    return readable, signal
  end
  return readable
end

---@return string? bytes of stdin; nil at its end, and "" with a signal
---@return integer? signal
function Job:read_input()
  while true do
    local readable, signal = self:wait { STDIN }
    if signal then return "", signal end
    if readable[STDIN] then return posix.read(STDIN) end
  end
end

function Job:collect(count, replies, seconds)
  local sockets = {}
  for i = 1, count do
    sockets[#sockets + 1] = not replies[i] and self.ranks[i].socket or nil
  end
  local readable, signal = self:wait(sockets, seconds)
  for i = 1, count do
    local rank = self.ranks[i]
    if readable[rank.socket] then
      replies[i] = channel.receive(rank.socket)
      replies.count = replies.count + (replies[i] and 1 or 0)
      rank.socket = replies[i] and rank.socket -- otherwise the job is ending, and will say why
    end
  end
  return signal
end

---Gives the ranks a request, and waits for their replies and their output.
---@param request table
---@param count? integer how many ranks to ask; by default all
---@return table[] replies
---@return dtlua.repl.Stopping? stopping if there was a Ctrl-C
function Job:ask(request, count)
  count, self.marks = count or self.size, 0
  for i = 1, count do
    if self.ranks[i].socket then channel.send(self.ranks[i].socket, request) end
  end
  local replies, stopping = { count = 0 }, nil
  while replies.count < count or (request.prints and self.marks < count) do
    local signal = self:collect(count, replies, stopping and 0.1)
    if signal == posix.SIGTSTP then
      self:suspend()
    elseif signal == posix.SIGINT then
      self:write(system.is_terminal(1) and "\n" or "") -- after the terminal's ^C
      if stopping then stopping:insist() else stopping = start_stopping(self, request.prints) end
    elseif stopping then
      stopping:follow()
    end
  end
  return replies, stopping
end

---Lets the ranks finish as at the end of a script. Does not return.
---@param status? integer to exit with, in place of the job's
function Job:finish(status)
  self.status = status
  for _, rank in ipairs(self.ranks) do
    if rank.socket then posix.close(rank.socket) end
    rank.socket = nil
  end
  while true do
    if select(2, self:wait {}) == posix.SIGINT then self:stop(posix.SIGINT) end
  end
end

function Job:greet(listener)
  local greeted = 0
  while greeted < self.size do
    local readable, signal = self:wait { listener }
    if signal == posix.SIGINT then self:stop(signal) end
    local socket = readable[listener] and posix.accept(listener) or nil
    local greeting = socket and channel.receive(socket)
    if greeting then
      self.ranks[greeting.rank + 1], greeted = { socket = socket, pid = greeting.pid }, greeted + 1
      self.about = greeting.rank == 0 and greeting or self.about
    end
  end
end

---Forks. The child is to start the job; the parent waits until its ranks have connected.
---@param size integer
---@return dtlua.repl.Job? job nil in the child
local function start(size)
  local signals = posix.queue_signals {
    posix.SIGINT, posix.SIGHUP, posix.SIGTERM, posix.SIGTSTP, posix.SIGWINCH, posix.SIGCHLD,
  }
  local folder = posix.private_folder()
  local listener = posix.listen(folder .. channel.SOCKET, size)
  local progress = open_progress(folder .. channel.PROGRESS)
  local child, output = posix.fork_into_pipe()
  if not child then
    posix.close(listener)
    posix.close(signals)
    progress.file:close()
    system.setenv(channel.VARIABLE, folder)
    return nil
  end
  local job = setmetatable({
    size = size, ranks = {}, child = child, output = output, signals = signals, folder = folder, held = "", marks = 0,
    progress = progress, mid_line = false, before_exit = function() end,
  }, Job)
  job:greet(listener)
  posix.close(listener)
  job:remove_folder()
  return job
end

return { start = start }
