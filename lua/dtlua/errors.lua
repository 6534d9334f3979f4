-- Raising errors at the user's own line.

local errors = {}

local library = debug.getinfo(1, "S").source:match("^(.*)errors%.lua$")

---@return string position "script.lua:14: ", or "" if the user's code is not on the stack
local function user_position()
  for level = 3, math.huge do
    local frame = debug.getinfo(level, "Sl")
    if not frame then
      break
    end
    if frame.currentline > 0 and not (library and frame.source:sub(1, #library) == library) then
      return ("%s:%d: "):format(frame.short_src, frame.currentline)
    end
  end
  return ""
end

---Throws "script.lua:14: op: text".
---@param op string
---@param format string
---@param ... any
function errors.raise(op, format, ...)
  error(("%s%s: %s"):format(user_position(), op, format:format(...)), 0)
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

---Calls `cleanup`, then passes on what `pcall` gave: the results, or the error as it was.
---@param cleanup fun()
---@param ok boolean
---@param ... any
---@return any ...
function errors.finally(cleanup, ok, ...)
  cleanup()
  if not ok then
    error((...), 0)
  end
  return ...
end

return errors
