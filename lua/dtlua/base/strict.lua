-- The strict scope, in which ops may not communicate by themselves. runtime/dispatch/strict.c has the check.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local C = require("dtlua.base.native").C

local strict = {}

local function restore(previous, ok, ...)
  C.dt_restore_strict(previous)
  return errors.rethrow(ok, ...)
end

---@return boolean
function strict.is_on()
  return C.dt_is_strict() ~= 0
end

---Calls `fn` with the scope on or off.
---@param on boolean
---@param fn function
---@param ... any
---@return any ...
function strict.with(on, fn, ...)
  local previous = C.dt_set_strict(on)
  return restore(previous, errors.attempt(fn, ...))
end

---Calls `fn`, in which an op that would move data between ranks by itself is an error.
---@param fn function
---@param ... any
---@return any ...
function strict.strict(fn, ...)
  checks.callable("strict", fn)
  return strict.with(true, fn, ...)
end

---Calls `fn`, in which ops may move data between ranks, also inside `dt.strict`.
---@param fn function
---@param ... any
---@return any ...
function strict.lenient(fn, ...)
  checks.callable("lenient", fn)
  return strict.with(false, fn, ...)
end

return strict
