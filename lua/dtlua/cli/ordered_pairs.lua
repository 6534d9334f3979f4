-- A `pairs` whose order depends only on the keys, so that every rank walks a table alike.
--
-- LuaJIT's own order differs from process to process. Here numbers come first, ascending; then strings,
-- by bytes; then false and true; then all other keys, in no fixed order.

local unordered = require "dtlua.base.unordered"

local native_pairs, next, rawget, type, sort = pairs, next, rawget, type, table.sort

local function append(list, count, more)
  for i = 1, #more do
    list[count + i] = more[i]
  end
  return count + #more
end

local function ordered_keys(subject)
  local keys, count, ascending = {}, 0, true
  local strings, others
  for key in unordered(subject) do
    local kind = type(key)
    if kind == "number" then
      ascending = ascending and (count == 0 or keys[count] < key)
      count = count + 1
      keys[count] = key
    elseif kind == "string" then
      strings = strings or {}
      strings[#strings + 1] = key
    elseif kind ~= "boolean" then
      others = others or {}
      others[#others + 1] = key
    end
  end
  if not ascending then
    sort(keys)
  end
  if strings then
    sort(strings)
    count = append(keys, count, strings)
  end
  if rawget(subject, false) ~= nil then
    count = append(keys, count, {false})
  end
  if rawget(subject, true) ~= nil then
    count = append(keys, count, {true})
  end
  return keys, others and append(keys, count, others) or count
end

---As with the built-in, a loop may change or clear fields. Fields that it adds are not visited.
---@param subject any
---@return function, any, any
return function(subject)
  local kind = type(subject)
  if kind ~= "table" and kind ~= "cdata" and kind ~= "userdata" then
    error(("bad argument #1 to 'pairs' (table expected, got %s)"):format(kind), 2)
  end
  local step, state, first = native_pairs(subject)
  if step ~= next or not rawequal(state, subject) then
    return step, state, first -- a __pairs metamethod has chosen the order
  end
  local keys, count = ordered_keys(subject)
  local position = 0
  return function()
    while position < count do
      position = position + 1
      local key = keys[position]
      local value = rawget(subject, key)
      if value ~= nil then
        return key, value
      end
    end
    return nil
  end, subject, nil
end
