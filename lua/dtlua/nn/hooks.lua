-- Calling a module: its pre-hooks, its forward method, then its hooks.

local checks = require "dtlua.checks"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.errors"
local next = require "dtlua.next"
local tracing = require "dtlua.capture.tracing"
local unrolled = require "dtlua.unrolled"

local hooks = {}

---What registering a hook gives.
---@class dtlua.nn.HookHandle
---@field remove fun(self: dtlua.nn.HookHandle) stops the hook from being called

---Adds a hook. The list is replaced, never edited, so a hook may add or remove hooks while it runs.
---@param state dtlua.nn.State
---@param list "pre_hooks"|"hooks"
---@param fn function
---@return dtlua.nn.HookHandle
function hooks.add(state, list, fn)
  local entry, grown = {fn = fn}, {unpack(state[list])}
  table.insert(grown, entry)
  state[list] = grown
  return {
    remove = function()
      local rest = {}
      for _, other in ipairs(state[list]) do
        if other ~= entry then table.insert(rest, other) end
      end
      state[list] = rest
    end,
  }
end

local function unpack_list(list)
  return unrolled.unpack(list, unrolled.maxn(list))
end

-- What a hook returned in place of a list of values. One tensor counts as a list of one.
local function as_list(state, value, what)
  if dt.is_tensor(value) then return {value} end
  if type(value) ~= "table" or (unrolled.maxn(value) == 0 and next(value) ~= nil) then
    errors.raise(state.class_name, "a hook must return the list of %s, or nil, got %s", what,
      checks.describe(value))
  end
  return value
end

local function run_pre_hook(i, inputs, list, module, state)
  local result = list[i].fn(module, inputs)
  return type(result) == "nil" and inputs or as_list(state, result, "inputs")
end

local function run_hook(i, output, list, module, inputs)
  local result = list[i].fn(module, inputs, output)
  if type(result) == "nil" then return output end
  return result
end

---@return integer count
---@return any output a list, if there are several
local function gather(...)
  local count = select("#", ...)
  return count, count > 1 and {...} or (...)
end

local function call_with_hooks(module, state, forward, inputs)
  inputs = unrolled.fold(#state.pre_hooks, run_pre_hook, inputs, state.pre_hooks, module, state)
  local count, given = gather(forward(module, unpack_list(inputs)))
  local output = unrolled.fold(#state.hooks, run_hook, given, state.hooks, module, inputs)
  if count ~= 1 and rawequal(output, given) then -- a hook may still have added to the list
    return unrolled.unpack(output, count > 1 and math.max(count, unrolled.maxn(output)) or 0)
  end
  if count > 1 and type(output) == "table" and unrolled.maxn(output) > 0 then return unpack_list(output) end
  return output
end

local function call(module, state, ...)
  local forward = module.forward
  tracing.watch(state.values, "training")
  if not forward then errors.raise(state.class_name, "has no forward method, so it cannot be called") end
  if #state.pre_hooks == 0 and #state.hooks == 0 then return forward(module, ...) end
  return call_with_hooks(module, state, forward, {...})
end

---Runs `enter` before each call of a module and its hooks, and `leave` after it, even if it fails.
---@param state dtlua.nn.State
---@param enter fun()
---@param leave fun()
function hooks.surround(state, enter, leave)
  local inner = state.call or call
  state.call = function(...)
    enter()
    return errors.finally(leave, errors.attempt(inner, ...))
  end
end

---Carries out `module(...)`.
---@param state dtlua.nn.State
function hooks.call(module, state, ...)
  if deferred.is_active() then return deferred.suspend(state.call or call, module, state, ...) end
  return (state.call or call)(module, state, ...)
end

return hooks
