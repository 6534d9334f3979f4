-- Puts an uncaught error in terms of the user's own code: a message at their line, and its callers.

local blame = {}

local getinfo = debug.getinfo

local MAX_CALLERS, MAX_DEPTH = 10, 200

-- What the names of dtlua's own chunks start with.
local LIBRARY = getinfo(1, "S").source:match "^(.*/)cli/blame%.lua$"

---The lines of the user's code that are running now, as "file:line", innermost first.
---@return string[] places
---@return string[] library_places
local function running_lines()
  local places, library_places = {}, {}
  for level = 2, MAX_DEPTH do
    local frame = getinfo(level, "Sl")
    if not frame then
      break
    elseif frame.currentline > 0 and not frame.short_src:find "^%[?builtin" then
      local list = frame.source:sub(1, #LIBRARY) == LIBRARY and library_places or places
      list[#list + 1] = frame.short_src .. ":" .. frame.currentline
    end
  end
  return places, library_places
end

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

---Starts a text with the user's innermost running line.
---@param text string
---@return string
function blame.locate(text)
  local place = running_lines()[1]
  return place and place .. ": " .. text or text
end

---For use as the handler of xpcall, while the stack still stands.
---@param value any what was raised
---@return {message: string, callers: string}
function blame.describe(value)
  local message = text_of(value)
  local places, library_places = running_lines()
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

return blame
