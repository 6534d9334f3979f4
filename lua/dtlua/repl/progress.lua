-- The front end's view of the file in which the ranks keep their progress. See runtime/api/stopping.c.

local ffi = require "ffi"

local Header = ffi.typeof "struct { int stop, ended, kernels; unsigned events; }"

---@class dtlua.repl.Progress
---@field file file*
---@field events? integer at the last look
local Progress = {}
Progress.__index = Progress

---Whether the ranks have come closer to a common op since the last call. Once one has left the line, there is none.
---@return boolean
function Progress:has_moved()
  local header = Header() --[[@as any]]
  self.file:seek "set"
  ffi.copy(header, assert(self.file:read(ffi.sizeof(header))), ffi.sizeof(header) or 0)
  local moved = header.events ~= self.events or header.kernels > 0
  self.events = header.events
  return moved and header.ended == 0
end

---Has each rank stop at its next instruction of the user's code.
function Progress:stop_anywhere()
  self.file:seek "set"
  self.file:write(ffi.string(ffi.new("int[1]", 1), ffi.sizeof "int"))
end

---@param path string
---@return dtlua.repl.Progress
return function(path)
  local file = assert(io.open(path, "w+b"))
  file:setvbuf "no"
  return setmetatable({ file = file }, Progress)
end
