-- Running a step that may fail on some ranks only.

local ffi = require "ffi"
local native = require "dtlua.base.native"

local C = native.C

---Calls `fn` on every rank and gives its result. If it fails on any, all raise the error of the first.
---@param op string
---@param fn function
---@param ... any
---@return any
return function(op, fn, ...)
  local ok, result = pcall(fn, ...)
  local status = C.dt_checkpoint_agree(op, not ok and tostring(result) or nil)
  if status == C.DT_ERROR_ARGUMENT then
    error(ffi.string(C.dt_last_error()), 0) -- it names its line already
  end
  native.check(status, op)
  return result
end
