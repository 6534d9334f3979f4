-- The variables of a session: globals, and the top-level locals of earlier lines.

local source = require "dtlua.repl.source"
local unordered = require "dtlua.base.unordered"

local variables = {}

---@type table<string, {get: function, set: function}>
local locals = {}

local function keep(name, get, set)
  locals[name] = { get = get, set = set }
end

---Makes a variable that only the session's code sees.
---@param name string
---@param value any
function variables.define(name, value)
  keep(name, function() return value end, function(new) value = new end)
end

-- `table = dt.randn(...)` must not take the standard library away from dtlua.
local standard = {}
for name in unordered(_G) do
  standard[name] = true
end

variables.environment = setmetatable({}, {
  __index = function(_, name)
    if locals[name] then return (locals[name].get()) end
    return _G[name]
  end,
  __newindex = function(_, name, value)
    if locals[name] then
      locals[name].set(value)
    elseif standard[name] then
      variables.define(name, value)
    else
      _G[name] = value
    end
  end,
})

---@return table[] tables whose keys are the names in use
function variables.scopes()
  return { locals, _G }
end

local function pack(...)
  return { count = select("#", ...), ... }
end

---@param text string
---@param name? string of a file's chunk, which is never taken for an expression
---@return fun(...): table code gives its results as a list with a `count`
function variables.compile(text, name)
  if not name and source.is_expression(text) then
    -- No tail call, so that an error has a line. LuaJIT may name that of the bracket, so only a comment moves it down.
    text = "return __pass(" .. text .. (text:find "%-%-" and "\n)" or ")")
  else
    local chunk, problem = loadstring(text, name or source.CHUNK_NAME)
    text = chunk and source.keeping_locals(text) or error(problem, 0)
  end
  local wrapped = "local __keep, __pass = ... return function(...) " .. text .. "\nend"
  local maker = assert(loadstring(wrapped, name or source.CHUNK_NAME))
  local code = setfenv(maker, variables.environment)(keep, function(...) return ... end)
  return function(...) return pack(code(...)) end
end

return variables
