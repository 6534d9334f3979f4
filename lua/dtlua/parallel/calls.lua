-- The calls of sharded modules that are running, and their methods other than forward.
--
-- A method that is given tensors from outside the module is a call too: its inputs are prepared, and fully sharded
-- parameters are gathered. Inside a call of the module, a method is an ordinary function, since its arguments are
-- the module's own business.

local Module = require "dtlua.nn.module"
local autograd = require "dtlua.autograd"
local deferred = require "dtlua.nn.deferred"
local errors = require "dtlua.base.errors"
local hooks = require "dtlua.nn.hooks"
local inputs = require "dtlua.parallel.inputs"
local layers = require "dtlua.nn.layers"

local calls = {}

---@class dtlua.parallel.Call
---@field state dtlua.nn.State
---@field outer dtlua.parallel.Call?
---@field replay function? that of the innermost state that has one
---@field copies dtlua.parallel.Copy[]? that it was given in place of the caller's tables
local Call = {}

local current ---@type dtlua.parallel.Call?

local function set_current(call)
  current, autograd.surround_replay = call, call --[[@as function]]
end

-- What a module gave to dt.recompute must run inside the same calls the second time.
function Call:__call(fn, ...)
  local outer = current
  set_current(self)
  errors.finally(function() set_current(outer) end, errors.attempt(self.replay or hooks.apply, fn, ...))
end

local function leave()
  local call = current --[[@as dtlua.parallel.Call]]
  set_current(call.outer)
  if call.copies then inputs.write_back(call.copies) end
end

local function is_running(state)
  local call = current
  while call and call.state ~= state do
    call = call.outer
  end
  return call ~= nil
end

local function wrap(state, name, method)
  return function(module, ...)
    local is_call = rawequal(module, state.module) and not is_running(state) and not state.values[name]
      and (name == "forward" or not deferred.is_active() and inputs.has_tensor({...}))
    if not is_call then return method(module, ...) end
    return hooks.call_method(module, state, name == "forward", method, ...)
  end
end

---Keeps track of a module's calls, and makes its methods into calls.
---@param state dtlua.nn.State
function calls.track(state)
  if state.method then return end
  local wrappers = {}
  function state.method(name, method)
    if Module[name] ~= nil or state.pipeline then return method end
    local known = wrappers[name]
    if not known or known.method ~= method then
      known = {method = method, wrapper = wrap(state, name, method)}
      wrappers[name] = known
    end
    return known.wrapper
  end
  -- The standard layers call no methods and take no tables, and are the calls that must cost least.
  if layers[state.class_name] == state.class then return end
  hooks.surround(state, function()
    local replay = state.replay or current and current.replay
    set_current(setmetatable({state = state, outer = current, replay = replay}, Call))
  end, leave)
end

---Converts some of the tensors that a module is called with, also those inside plain tables.
---@param state dtlua.nn.State
---@param conversion dtlua.parallel.Conversion
function calls.convert_inputs(state, conversion)
  calls.track(state)
  hooks.add(state, "pre_hooks", function(_, list) inputs.convert(list, conversion, current or {}) end, "methods")
end

return calls
