-- `next`, in a form that is safe to compile.
--
-- At a table's end, compiled `next` uses two results of a helper. If they are wanted in each other's registers, some
-- builds of LuaJIT for x86-64, Debian 12's among them, swap only their low halves, and the process crashes. That takes
-- a trace with no register to spare. A second call straight after the first leaves both registers free.

local next = next
local NOT_EMPTY = { true }

---@generic K, V
---@param subject table<K, V>
---@param key? K
---@return K?
---@return V?
return function(subject, key)
  local following, value = next(subject, key)
  local _ = next(NOT_EMPTY)
  return following, value
end
