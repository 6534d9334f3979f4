-- What the user's own stdout can show. A rank's is a socket, or a terminal that mpirun made, so the launcher says.

local ffi = require "ffi"
local sys = require "dtlua.base.sys"

local STDOUT, TIOCGWINSZ, USUAL_COLUMNS = 1, 0x5413, 80

local terminal = {}

---@return boolean
function terminal.is_present()
  if os.getenv "DTLUA_STDOUT_TTY" == "1" then return true end
  local is_rank = os.getenv "OMPI_COMM_WORLD_SIZE" or os.getenv "PMIX_RANK" or os.getenv "PMI_SIZE"
  return not is_rank and sys.isatty(STDOUT) == 1
end

---@return boolean
function terminal.has_colour()
  return terminal.is_present() and (os.getenv "NO_COLOR" or "") == "" and os.getenv "TERM" ~= "dumb"
end

---@return integer
function terminal.columns()
  local size = ffi.new "unsigned short[4]"
  sys.ioctl(STDOUT, TIOCGWINSZ, size)
  local columns = size[1] > 0 and size[1] or tonumber(os.getenv "COLUMNS" or "") or USUAL_COLUMNS
  return math.floor(math.max(20, math.min(columns, 1000)))
end

---@param style string the numbers of an ANSI style, such as "1;31"
---@param text string
---@return string
function terminal.paint(style, text)
  return terminal.has_colour() and ("\27[%sm%s\27[0m"):format(style, text) or text
end

return terminal
