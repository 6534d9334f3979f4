-- How this library walks a table: `for key, value in unordered(t)`.
--
-- LuaJIT has a special bytecode for a loop that names `next` or `pairs`. Once compiled, such a loop can end early
-- without a word (LuaJIT issues 827 and 1510; Debian 12's build has both). Under another name it is an ordinary loop.

local next = require "dtlua.base.next"

---Visits the raw fields, in an order that differs from process to process.
---@generic K, V
---@param subject table<K, V>
---@return fun(subject: table<K, V>, key?: K): K, V
---@return table<K, V>
return function(subject)
  return next, subject
end
