-- What the front end of the REPL and its ranks say to each other.
--
--     front end -> the job, started as for a script -> the ranks
--
-- Each rank connects to the front end's socket and says {rank=, pid=}. It then answers one request at a time, and
-- sleeps in between. None of this goes through MPI, so it works whatever state the ranks' own links are in.
-- What a line prints travels as a script's output does; every rank ends it with MARK, and the prompt waits for those.

local buffer = require "string.buffer"
local posix = require "dtlua.repl.posix"

local channel = {
  VARIABLE = "DTLUA_REPL_FOLDER", -- which holds these two until all ranks have connected
  SOCKET = "/socket",
  PROGRESS = "/progress",
  MARK = "\30dtlua: end of the line\30\n",
}

local LENGTH_DIGITS = 10

---@param socket integer
---@param message table
function channel.send(socket, message)
  local body = buffer.encode(message)
  posix.send(socket, ("%0" .. LENGTH_DIGITS .. "d"):format(#body) .. body)
end

local function read_exactly(socket, size)
  local parts = {}
  while size > 0 do
    local part = posix.read(socket, size)
    if not part then return nil end
    parts[#parts + 1], size = part, size - #part
  end
  return table.concat(parts)
end

---@param socket integer
---@return table? message nil once the other end has gone
function channel.receive(socket)
  local length = read_exactly(socket, LENGTH_DIGITS)
  local body = length and read_exactly(socket, tonumber(length))
  return body and buffer.decode(body) --[[@as table]]
end

return channel
