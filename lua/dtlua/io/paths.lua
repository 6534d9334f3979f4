-- Checking the strings that reach the file system and file headers.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"

local paths = {}

--- Checks a string for C, which would silently cut it at a NUL byte.
---@param op_name string
---@param what string
---@param value any
---@return string
function paths.check_text(op_name, what, value)
  if checks.typed(op_name, what, value, "string"):find("\0", 1, true) then
    errors.raise(op_name, "%s must not hold a NUL byte", what)
  end
  return value
end

---@param op_name string
---@param path any
---@return string
function paths.check(op_name, path)
  if paths.check_text(op_name, "the path", path) == "" then
    errors.raise(op_name, "the path is empty")
  end
  return path
end

return paths
