-- Puts an uncaught error in terms of the user's own code: a message at their line, and its callers.

local errors = require "dtlua.base.errors"

local blame = {}

local MAX_CALLERS = 10

---@param value any
---@return string
local function text_of(value)
  if type(value) == "string" or type(value) == "number" then
    return tostring(value)
  end
  local metatable = debug.getmetatable(value)
  if metatable and rawget(metatable, "__tostring") then
    local ok, text = pcall(tostring, value)
    if ok and type(text) == "string" then
      return text
    end
  end
  return ("an error was raised with a %s value in place of a message"):format(type(value))
end

---@param value any
---@return {message: string, callers: string}
local function describe(value)
  local message = text_of(value)
  local places, library_places = errors.origin(value)
  local place = message:match "^([^\n]-:%d+): "
  for _, library_place in ipairs(library_places) do
    place = place ~= library_place and place or nil
  end
  if not place and places[1] then
    place = places[1]
    message = place .. ": " .. message
  end

  local callers = {}
  for _, caller in ipairs(places) do
    if #callers == MAX_CALLERS then
      callers[#callers + 1] = "  ...\n"
      break
    elseif caller ~= place then
      callers[#callers + 1] = "  called from " .. caller .. "\n"
      place = caller
    end
  end
  return {message = message, callers = table.concat(callers)}
end

---For use as the handler of xpcall, while the stack still stands.
---@param value any what was raised
---@return {message: string, callers: string}
function blame.describe(value)
  -- After an overflow there is room for only a few small frames.
  if value == "stack overflow" then
    return {message = (errors.user_line() or "?") .. ": stack overflow", callers = ""}
  elseif type(value) == "string" and value:sub(-16) == ": stack overflow" then
    return {message = value, callers = ""}
  end
  return describe(value)
end

return blame
