-- Raising errors at the user's own line.

local errors = {
  ---What the user called, while that runs other ops.
  ---@type string|false
  outer_op = false,
  ---The user's line, while the library records a function of its own. That saves a search at each of its ops.
  ---@type string|false
  outer_line = false,
}

local library = debug.getinfo(1, "S").source:match("^(.*)base/errors%.lua$")

local MAX_DEPTH = 200

local function has_line(frame)
  return frame.currentline > 0 and not frame.short_src:find "^%[?builtin"
end

local function is_library(frame)
  return library and frame.source:sub(1, #library) == library
end
errors.is_library = is_library

---The lines that are running now, as "file:line", innermost first.
---@return string[] places of the user's code
---@return string[] library_places
function errors.running_lines()
  local places, library_places = {}, {}
  for level = 2, MAX_DEPTH do
    local frame = debug.getinfo(level, "Sl")
    if not frame then
      break
    elseif has_line(frame) then
      local list = is_library(frame) and library_places or places
      list[#list + 1] = frame.short_src .. ":" .. frame.currentline
    end
  end
  return places, library_places
end

---@return string? line the user's innermost running one, as "file:line"
---@return integer? level of its frame, as the caller counts
local function find_user_frame()
  for level = 2, MAX_DEPTH do
    local frame = debug.getinfo(level, "Sl")
    if not frame then
      break
    elseif has_line(frame) and not is_library(frame) then
      return frame.short_src .. ":" .. frame.currentline, level - 1
    end
  end
end

---The user's innermost running line, as "file:line".
---@return string?
function errors.user_line()
  return (find_user_frame())
end

local places_by_stack = {} ---@type table<string, {line: string?, level: integer?}>

---The same, and the name by which that line called the library. A dry run asks at every op, so this remembers stacks.
---@return string?
---@return string? call
function errors.user_call()
  local stack = require("jit.profile").dumpstack("pl;", MAX_DEPTH) --[[@as string]]
  local place = places_by_stack[stack]
  if not place then
    place = {}
    place.line, place.level = find_user_frame()
    places_by_stack[stack] = place
  end
  if place.line then return place.line, debug.getinfo(place.level - 1, "n").name end
end

---Starts a text with that line.
---@param text string
---@return string
function errors.locate(text)
  local place = errors.user_line()
  return place and place .. ": " .. text or text
end

---Throws a text as it is, for code that does not know which call of the user's it serves.
---@param format string
---@param ... any
function errors.fail(format, ...)
  error(format:format(...), 0)
end

---Throws "script.lua:14: text".
---@param format string
---@param ... any
function errors.fail_at_line(format, ...)
  error(errors.locate(format:format(...)), 0)
end

---Throws "script.lua:14: op: text".
---@param op string
---@param format string
---@param ... any
function errors.raise(op, format, ...)
  error(errors.locate((errors.outer_op or op) .. ": " .. format:format(...)), 0)
end

---The number of insertions, deletions, replacements and swaps of neighbours between two words.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    rows[i] = { [0] = i }
    for j = 1, #b do
      local best = j
      if i > 0 then
        local replace = rows[i - 1][j - 1] + (a:byte(i) == b:byte(j) and 0 or 1)
        best = math.min(replace, rows[i - 1][j] + 1, rows[i][j - 1] + 1)
        if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
          best = math.min(best, rows[i - 2][j - 2] + 1)
        end
      end
      rows[i][j] = best
    end
  end
  return rows[#a][#b]
end

---@param word any
---@param names string[]
---@return string hint ' (did you mean "x"?)', or "" if no name is close
function errors.suggest(word, names)
  word = tostring(word):sub(1, 64):lower()
  local best, least = nil, math.floor(#word / 3) + 2
  for _, name in ipairs(names) do
    local cost = distance(word, name:lower())
    if #word > 2 and #name > 2 and (word:find(name, 1, true) or name:find(word, 1, true)) then
      cost = math.min(cost, 2)
    end
    if cost < math.max(#word, 2) and (cost < least or (cost == least and best and name < best)) then
      best, least = name, cost
    end
  end
  return best and (' (did you mean "%s"?)'):format(best) or ""
end

local origin = { rethrown = false } -- of the latest error that `attempt` caught

---Like `running_lines`, for a message handler, but of the place where the error was first raised.
---@param value any
---@return string[] places
---@return string[] library_places
function errors.origin(value)
  if not (origin.rethrown and rawequal(origin.value, value)) then
    origin.value, origin.places, origin.library_places = value, errors.running_lines()
  end
  origin.rethrown = false
  return origin.places, origin.library_places
end

local function note_origin(value)
  errors.origin(value)
  return value
end

---Like pcall, for code that cleans up and then calls `rethrow`.
---@param fn function
---@param ... any
---@return boolean ok
---@return any ...
function errors.attempt(fn, ...)
  return xpcall(fn, note_origin, ...)
end

---Passes on what `attempt` gave: the results, or the error as it was.
---@param ok boolean
---@param ... any
---@return any ...
function errors.rethrow(ok, ...)
  if not ok then
    origin.rethrown = true
    error((...), 0)
  end
  return ...
end

---The same, after calling `cleanup`.
---@param cleanup fun()
---@param ok boolean
---@param ... any
---@return any ...
function errors.finally(cleanup, ok, ...)
  cleanup()
  return errors.rethrow(ok, ...)
end

local function forget_outer_op()
  errors.outer_op = false
end

---Calls `fn`, and has its errors name `op` in place of the ops that it uses. The outermost name holds.
---@param op string
---@param fn function
---@param ... any
---@return any ...
function errors.as_op(op, fn, ...)
  if errors.outer_op then return fn(...) end
  errors.outer_op = op
  return errors.finally(forget_outer_op, errors.attempt(fn, ...))
end

return errors
