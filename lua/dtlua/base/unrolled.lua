-- Work on short lists, in forms that LuaJIT compiles into its caller's trace.
--
-- A loop of a few rounds never becomes a trace of its own, and after some attempts LuaJIT refuses every trace
-- that runs through it. `unpack` and `table.maxn` end a trace. So hot paths use these, which are straight
-- code for up to four entries.

local next = require "dtlua.base.next"
local unrolled = {}

---Calls `fn(i, a, b, c, d)` for i from 1 to `count`, until it gives true.
---@param count integer
---@param fn fun(i: integer, a: any, b: any, c: any, d: any): boolean?
---@return boolean stopped
function unrolled.each(count, fn, a, b, c, d)
  if count >= 1 and fn(1, a, b, c, d) or count >= 2 and fn(2, a, b, c, d) or count >= 3 and fn(3, a, b, c, d)
    or count >= 4 and fn(4, a, b, c, d) then
    return true
  end
  for i = 5, count do
    if fn(i, a, b, c, d) then return true end
  end
  return false
end

---Passes a value through `fn(i, value, a, b, c)` for i from 1 to `count`.
---@generic T
---@param count integer
---@param fn fun(i: integer, value: T, a: any, b: any, c: any): T
---@param value T
---@return T
function unrolled.fold(count, fn, value, a, b, c)
  if count >= 1 then value = fn(1, value, a, b, c) end
  if count >= 2 then value = fn(2, value, a, b, c) end
  if count >= 3 then value = fn(3, value, a, b, c) end
  if count >= 4 then value = fn(4, value, a, b, c) end
  for i = 5, count do
    value = fn(i, value, a, b, c)
  end
  return value
end

---Like `table.maxn`.
---@param list table
---@return integer
function unrolled.maxn(list)
  local count, key = 0, next(list)
  if key == 1 then count, key = 1, next(list, 1) end
  if key == 2 and count == 1 then count, key = 2, next(list, 2) end
  if key == 3 and count == 2 then count, key = 3, next(list, 3) end
  if key == 4 and count == 3 then count, key = 4, next(list, 4) end
  return key == nil and count or table.maxn(list)
end

---The first `count` entries.
---@param list table
---@param count integer
---@return any ...
function unrolled.unpack(list, count)
  if count == 1 then
    return list[1]
  elseif count == 2 then
    return list[1], list[2]
  elseif count == 3 then
    return list[1], list[2], list[3]
  elseif count == 4 then
    return list[1], list[2], list[3], list[4]
  elseif count > 4 then
    return unpack(list, 1, count)
  end
end

return unrolled
