-- The calls into the C library that the command line needs.

local ffi = require "ffi"

-- Each has a private name, so that a script may declare the same function in its own way.
ffi.cdef [[
  extern char **dtlua_cli_environ __asm__("environ");
  extern void *dtlua_cli_stdout __asm__("stdout");
  int dtlua_cli_setenv(const char *, const char *, int) __asm__("setenv");
  int dtlua_cli_unsetenv(const char *) __asm__("unsetenv");
  int dtlua_cli_execv(const char *, const char **) __asm__("execv");
  char *dtlua_cli_realpath(const char *, char *) __asm__("realpath");
  const char *dtlua_cli_strerror(int) __asm__("strerror");
  int dtlua_cli_access(const char *, int) __asm__("access");
  int dtlua_cli_isatty(int) __asm__("isatty");
  int dtlua_cli_fcntl(int, int, ...) __asm__("fcntl");
  intptr_t dtlua_cli_write(int, const char *, size_t) __asm__("write");
  int dtlua_cli_memfd_create(const char *, unsigned) __asm__("memfd_create");
  int dtlua_cli_poll(void *, unsigned long, int) __asm__("poll");
  int dtlua_cli_fflush(void *) __asm__("fflush");
  int dtlua_cli_ferror(void *) __asm__("ferror");
  int dtlua_cli_prctl(int, ...) __asm__("prctl");
  void *dtlua_cli_signal(int, void *) __asm__("signal");
]]
local C = ffi.C

local PATH_MAX, R_OK, SIGINT, F_SETFD, FD_CLOEXEC = 4096, 4, 2, 2, 1
local PR_SET_PDEATHSIG, SIGKILL = 1, 9

local system = {}

local function last_error()
  return ffi.string(C.dtlua_cli_strerror(ffi.errno()))
end

---A variable that is empty counts as unset.
---@param name string
---@return string?
function system.getenv(name)
  local value = os.getenv(name)
  return value ~= "" and value or nil
end

---@param name string
---@param value string? nil unsets it
function system.setenv(name, value)
  if value then
    C.dtlua_cli_setenv(name, value, 1)
  else
    C.dtlua_cli_unsetenv(name)
  end
end

---@return string[]
function system.variable_names()
  local names, entries = {}, C.dtlua_cli_environ
  while entries[#names] ~= nil do
    names[#names + 1] = ffi.string(entries[#names]):match "^[^=]*"
  end
  return names
end

---Replaces this process. Returns only if that fails.
---@param command string[]
---@return string reason
function system.execute(command)
  local words = ffi.new("const char *[?]", #command + 1)
  for i, word in ipairs(command) do
    words[i - 1] = word
  end
  C.dtlua_cli_execv(command[1], words)
  return last_error()
end

---The absolute path without links, or nil if there is no such file.
---@param path string
---@return string?
function system.resolve(path)
  local resolved = ffi.new("char[?]", PATH_MAX)
  return C.dtlua_cli_realpath(path, resolved) ~= nil and ffi.string(resolved) or nil
end

---@param path string
---@param pipe_allowed boolean
---@return string? reason nil if the file can be read
function system.why_unreadable(path, pipe_allowed)
  if C.dtlua_cli_access(path, R_OK) ~= 0 then
    return last_error()
  elseif system.resolve(path .. "/.") then
    return "it is a folder"
  elseif not pipe_allowed and (path == "/dev/stdin" or path:find "^/dev/fd/" or not system.resolve(path)) then
    return "every rank reads the script, so it must be a file and not a pipe"
  end
end

---@param descriptor integer
---@return boolean
function system.is_terminal(descriptor)
  return C.dtlua_cli_isatty(descriptor) == 1
end

---@param descriptor integer
function system.hide_from_children(descriptor)
  C.dtlua_cli_fcntl(descriptor, F_SETFD, ffi.new("int", FD_CLOEXEC))
end

---@param descriptor integer
---@param text string
function system.write(descriptor, text)
  C.dtlua_cli_write(descriptor, text, #text)
end

---A file that lasts as long as this process, also after `execute`, and that its children can open.
---@param text string
---@return string? path
---@return string? reason
function system.memory_file(text)
  local descriptor = C.dtlua_cli_memfd_create("dtlua", 0)
  if descriptor < 0 or C.dtlua_cli_write(descriptor, text, #text) ~= #text then
    return nil, last_error()
  end
  return ("%s/fd/%d"):format(system.resolve "/proc/self", descriptor)
end

---@param seconds number
function system.sleep(seconds)
  C.dtlua_cli_poll(nil, 0, seconds * 1000)
end

---Flushes every open file.
function system.flush()
  C.dtlua_cli_fflush(nil)
end

---Whether a write to stdout has ever failed.
---@return boolean
function system.stdout_failed()
  return C.dtlua_cli_ferror(C.dtlua_cli_stdout) ~= 0
end

---Lets Ctrl-C end the process. LuaJIT's own handler cannot stop a compiled loop or a C call.
function system.restore_interrupt()
  C.dtlua_cli_signal(SIGINT, nil)
end

function system.die_with_parent()
  C.dtlua_cli_prctl(PR_SET_PDEATHSIG, ffi.new("unsigned long", SIGKILL))
end

return system
