-- For ops that are written in Lua as formulas of other ops.

local arity = require "dtlua.base.arity"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local unordered = require "dtlua.base.unordered"

local as_op, scope = errors.as_op, handles.scope

---Makes each function of a table an op: its errors name it, and its temporaries are freed when it returns.
---@generic T
---@param functions T
---@param prefix? string of their names, as "linalg."
---@return T functions
return function(functions, prefix)
  for key, fn in unordered(functions) do
    local op = (prefix or "") .. key
    local checked = arity.enforce({ fn = fn }, op).fn
    functions[key] = arity.wraps(function(...) return as_op(op, scope, checked, ...) end, fn)
  end
  return functions
end
