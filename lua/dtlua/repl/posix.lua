-- The calls into the C library that the REPL needs beyond those of the command line. The numbers are Linux's.

local ffi = require "ffi"
local sys = require "dtlua.base.sys"

ffi.cdef [[
  struct dtlua_repl_poll { int fd; short events, revents; };
  struct dtlua_repl_address { unsigned short family; char path[108]; };
]]

local AF_UNIX, SOCK_STREAM, CLOEXEC, MSG_NOSIGNAL, POLLIN, EINTR = 1, 1, 0x80000, 0x4000, 1, 4
local SIG_BLOCK, SIG_SETMASK, SIGNAL_BYTES, PR_SET_PDEATHSIG, CLOCK_MONOTONIC = 0, 2, 128, 1, 1
local MAX_FOLDER = 80 -- leaves room for a name in a socket's address

local posix = {
  SIGHUP = 1, SIGINT = 2, SIGKILL = 9, SIGUSR1 = 10, SIGUSR2 = 12, SIGTERM = 15, SIGCHLD = 17, SIGCONT = 18,
  SIGSTOP = 19, SIGTSTP = 20, SIGWINCH = 28,
  close = sys.close,
  kill = sys.kill,
  pid = sys.getpid,
}

local function check(result, action)
  if result < 0 then
    error(("cannot %s: %s"):format(action, ffi.string(sys.strerror(ffi.errno()))), 0)
  end
  return result
end

---@return string path of a new folder that only this user can enter
function posix.private_folder()
  for _, parent in ipairs { os.getenv "TMPDIR" or "", "/tmp", "/dev/shm" } do
    local name = ffi.new("char[?]", #parent + 32, parent .. "/dtlua-repl.XXXXXX")
    if parent ~= "" and #parent < MAX_FOLDER and sys.mkdtemp(name) ~= nil then
      return ffi.string(name)
    end
  end
  return check(-1, "make a folder in $TMPDIR, /tmp or /dev/shm")
end

local function open_socket(attach, path, action)
  local socket = check(sys.socket(AF_UNIX, SOCK_STREAM + CLOEXEC, 0), action)
  local address = ffi.new("struct dtlua_repl_address", AF_UNIX, path)
  check(attach(socket, address, ffi.sizeof(address)), action)
  return socket
end

---@return integer listener
function posix.listen(path, backlog)
  local listener = open_socket(sys.bind, path, "listen for the ranks")
  check(sys.listen(listener, backlog), "listen for the ranks")
  return listener
end

---@return integer socket
function posix.accept(listener)
  return check(sys.accept4(listener, nil, nil, CLOEXEC), "accept a connection from a rank")
end

---@return integer socket
function posix.connect(path)
  return open_socket(sys.connect, path, "reach the prompt")
end

local scratch = ffi.new("char[65536]")

---@param descriptor integer
---@param most? integer
---@return string? bytes nil at the end
function posix.read(descriptor, most)
  local size
  repeat
    size = sys.read(descriptor, scratch, math.min(most or math.huge, ffi.sizeof(scratch) or 0))
  until size >= 0 or ffi.errno() ~= EINTR
  return size > 0 and ffi.string(scratch, size) or nil
end

---Gives up quietly if the other end has gone, which the next read will show.
function posix.send(socket, bytes)
  while #bytes > 0 do
    local size = tonumber(sys.send(socket, bytes, #bytes, MSG_NOSIGNAL)) --[[@as integer]]
    if size < 0 and ffi.errno() ~= EINTR then return end
    bytes = bytes:sub(math.max(size, 0) + 1)
  end
end

---@param descriptors integer[]
---@param seconds? number
---@return table<integer, boolean> readable
function posix.poll(descriptors, seconds)
  local events, readable = ffi.new("struct dtlua_repl_poll[?]", #descriptors), {}
  for i, descriptor in ipairs(descriptors) do
    events[i - 1].fd, events[i - 1].events = descriptor, POLLIN
  end
  sys.poll(events, #descriptors, seconds and math.ceil(1000 * math.max(seconds, 0)) or -1)
  for i, descriptor in ipairs(descriptors) do
    readable[descriptor] = events[i - 1].revents ~= 0
  end
  return readable
end

---@return number seconds monotonic
function posix.now()
  local time = ffi.new("long[2]")
  sys.clock_gettime(CLOCK_MONOTONIC, time)
  return tonumber(time[0]) + 1e-9 * tonumber(time[1])
end

local function signal_set(numbers)
  local set = ffi.new("uint64_t[16]")
  for _, number in ipairs(numbers) do
    sys.sigaddset(set, number)
  end
  return set
end

---From now on these signals do nothing but wait for `next_signal`.
---@param numbers integer[]
---@return integer descriptor
function posix.queue_signals(numbers)
  local set = signal_set(numbers)
  sys.sigprocmask(SIG_BLOCK, set, nil)
  return check(sys.signalfd(-1, set, CLOEXEC), "watch for signals")
end

---@return integer number
function posix.next_signal(descriptor)
  return ffi.cast("const uint32_t *", posix.read(descriptor, SIGNAL_BYTES))[0]
end

function posix.release_signals()
  sys.sigprocmask(SIG_SETMASK, signal_set {}, nil)
end

local function file_of(descriptor)
  local size = sys.readlink("/proc/self/fd/" .. descriptor, scratch, ffi.sizeof(scratch))
  return size > 0 and ffi.string(scratch, size)
end

---Forks. The child has no terminal and no input, ends with this process, and writes its stdout to a pipe. So
---it does its stderr, if that was the same file.
---@return integer? child nil in the child
---@return integer? output
function posix.fork_into_pipe()
  local ends = ffi.new("int[2]")
  check(sys.pipe2(ends, CLOEXEC), "make a pipe")
  local child = check(sys.fork(), "start a process")
  if child == 0 then
    sys.setsid()
    sys.prctl(PR_SET_PDEATHSIG, ffi.new("unsigned long", posix.SIGTERM))
    posix.release_signals()
    if file_of(1) == file_of(2) then sys.dup2(ends[1], 2) end
    sys.dup2(ends[1], 1)
    sys.dup2(sys.open("/dev/null", CLOEXEC), 0)
    posix.close(ends[0])
  end
  posix.close(ends[1])
  return child > 0 and child or nil, ends[0]
end

---@param child integer
---@return integer? status nil while it runs
---@return integer? signal the one that killed it
function posix.reap(child)
  local WNOHANG, status = 1, ffi.new("int[1]")
  if sys.waitpid(child, status, WNOHANG) ~= child then return nil end
  local signal = status[0] % 128
  return signal == 0 and math.floor(status[0] / 256) or 1, signal ~= 0 and signal or nil
end

return posix
