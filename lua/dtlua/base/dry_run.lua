-- How the Lua layer takes part in the dry run of `dtlua plan`. In a real run, nothing here has any effect.

local errors = require "dtlua.base.errors"
local native = require "dtlua.base.native"

local dry_run = {}

---Adds to the report's list of assumptions, if this is a dry run.
---@param what string
---@return boolean is_dry
function dry_run.assumes(what)
  if native.is_dry then
    native.check(native.C.dt_dry_assume(what, errors.user_line() or "?"), "plan")
  end
  return native.is_dry
end

return dry_run
