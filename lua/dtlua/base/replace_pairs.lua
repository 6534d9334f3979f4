-- Gives the launcher's ordered `pairs` to a rank that plain luajit runs. Code that ran before dtlua was loaded may
-- have kept the built-in one, as in `local pairs = pairs`, so every reference that Lua code can reach is replaced.

local ordered_pairs = require "dtlua.cli.ordered_pairs"
local unordered = require "dtlua.base.unordered"

local CONTAINERS = { table = true, ["function"] = true, thread = true, userdata = true }

---@alias dtlua.Visit fun(value: any): boolean notes a value for a later visit, and says whether to replace it

---@param visit dtlua.Visit
local function replace_fields(subject, visit)
  for key, value in unordered(subject) do
    visit(key)
    if visit(value) then rawset(subject, key, ordered_pairs) end
  end
end

---@param visit dtlua.Visit
local function replace_upvalues(fn, visit)
  visit(debug.getfenv(fn))
  for index = 1, debug.getinfo(fn, "u").nups do
    local _, value = debug.getupvalue(fn, index)
    if visit(value) then debug.setupvalue(fn, index, ordered_pairs) end
  end
end

---@param thread thread? nil for the running one
---@param level integer of the innermost frame to look at
---@param visit dtlua.Visit
local function replace_locals(thread, level, visit)
  -- The main thread has no value that could be passed. A tail call keeps the levels as they are.
  local function ask(fn, ...)
    if thread then return fn(thread, ...) end
    return fn(...)
  end
  while ask(debug.getinfo, level, "f") do
    visit(ask(debug.getinfo, level, "f").func)
    for index = 1, math.huge do
      local name, value = ask(debug.getlocal, level, index)
      if not name then break end
      if visit(value) then ask(debug.setlocal, level, index, ordered_pairs) end
    end
    level = level + 1
  end
end

return function()
  local built_in = rawget(_G, "pairs")
  if built_in == ordered_pairs then return end
  local pending, seen = {}, { [ordered_pairs] = true, [coroutine.running() or true] = true }
  local function visit(value)
    if CONTAINERS[type(value)] and not seen[value] then
      seen[value], pending[#pending + 1] = true, value
    end
    return type(value) == "function" and value == built_in
  end
  visit(_G)
  visit(debug.getregistry())
  replace_locals(nil, 3, visit) -- from this function's caller
  while #pending > 0 do
    local value = table.remove(pending)
    visit(debug.getmetatable(value))
    if type(value) == "table" then
      replace_fields(value, visit)
    elseif type(value) == "function" then
      replace_upvalues(value, visit)
    elseif type(value) == "thread" then
      replace_locals(value, 0, visit)
    end
  end
  jit.flush() -- compiled code holds upvalues as constants
end
