-- Lua drops the arguments that a function does not name. The public functions refuse them instead.

local checks = require "dtlua.base.checks"
local unordered = require "dtlua.base.unordered"

local arity = {}

local originals = setmetatable({}, { __mode = "k" })
local finders = setmetatable({}, { __mode = "k" })
local no_more, select = checks.no_more, select

-- One form for each number of parameters, since LuaJIT cannot compile a call that unpacks them.
local FORMS = {
  [0] = function(op, fn)
    return function(...) if select("#", ...) > 0 then no_more(op, ...) end return fn() end
  end,
  function(op, fn)
    return function(a, ...) if select("#", ...) > 0 then no_more(op, ...) end return fn(a) end
  end,
  function(op, fn)
    return function(a, b, ...) if select("#", ...) > 0 then no_more(op, ...) end return fn(a, b) end
  end,
  function(op, fn)
    return function(a, b, c, ...) if select("#", ...) > 0 then no_more(op, ...) end return fn(a, b, c) end
  end,
  function(op, fn)
    return function(a, b, c, d, ...) if select("#", ...) > 0 then no_more(op, ...) end return fn(a, b, c, d) end
  end,
  function(op, fn)
    return function(a, b, c, d, e, ...) if select("#", ...) > 0 then no_more(op, ...) end return fn(a, b, c, d, e) end
  end,
}

---Notes that one function stands for another, whose annotations describe it.
---@param wrapper function
---@param fn function
---@return function wrapper
function arity.wraps(wrapper, fn)
  originals[wrapper] = fn
  return wrapper
end

---The same for a function that is loaded only when it is needed.
---@param wrapper function
---@param find fun(): function
---@return function wrapper
function arity.defers(wrapper, find)
  finders[wrapper] = find
  return wrapper
end

---Makes the functions of a table refuse arguments past their last. Those that take `...` are left as they are.
---@generic T
---@param functions T
---@param op? string what errors name; by default each function's key
---@return T functions
function arity.enforce(functions, op)
  for name, fn in unordered(functions) do
    local info = type(fn) == "function" and not name:find "^__" and debug.getinfo(fn, "u")
    if info and not info.isvararg then
      functions[name] = arity.wraps(FORMS[info.nparams](op or name, fn), fn)
    end
  end
  return functions
end

---@param fn function
---@return function original as it was before `enforce`
function arity.original(fn)
  return originals[fn] or finders[fn] and finders[fn]() or fn
end

return arity
