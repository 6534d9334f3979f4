-- Telling the user that a result is right, but costs more than it should.

local errors = require "dtlua.base.errors"
local meshes = require "dtlua.layout.mesh"
local C = require("dtlua.base.native").C

local given = {}

---Writes a warning at the user's line, unless it has been written there, from the first rank of the default mesh.
---@param op string
---@param text string
return function(op, text)
  local line = errors.locate(("%s: warning: %s\n"):format(op, text))
  if not given[line] and C.dt_rank() == meshes.resolve(op, nil).ranks[1] then
    io.stderr:write(line)
  end
  given[line] = true
end
