-- The calls of sharded modules that are running, and their methods other than forward.
--
-- A call converts its inputs beforehand. Another method gets them as they are, and its ops convert what they must
-- (mixing.lua). Inside a call of the module, a method is an ordinary function.

local Module = require "dtlua.nn.module"
local ModuleList = require("dtlua.nn.containers").ModuleList
local autograd = require "dtlua.autograd"
local deferred = require "dtlua.nn.deferred"
local errors = require "dtlua.base.errors"
local hooks = require "dtlua.nn.hooks"
local inputs = require "dtlua.parallel.inputs"
local layers = require "dtlua.nn.layers"
local mixing = require "dtlua.parallel.mixing"

local calls = {}

---@class dtlua.parallel.Call
---@field state dtlua.nn.State? nil for a method
---@field method_of dtlua.nn.State? the module for whose method the ops convert their operands
---@field in_forward boolean? whether this or an outer one is a call of a module
---@field outer dtlua.parallel.Call?
---@field replay function? that of the innermost state that has one
---@field copies dtlua.parallel.Copy[]? that it was given in place of the caller's tables
local Call = {}

local current ---@type dtlua.parallel.Call?

local function set_current(call)
  current, autograd.surround_replay = call, call --[[@as function]]
  mixing.set(call and call.method_of)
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

-- Inside another module's forward, parameters read as gathered, and `around` frees them when the method returns.
local function call_method(state, method, ...)
  local outer = current
  local in_forward, replay = outer and outer.in_forward, outer and outer.replay
  set_current(setmetatable({method_of = state, outer = outer, in_forward = in_forward, replay = replay}, Call))
  return errors.finally(leave, errors.attempt(in_forward and state.around or hooks.apply, method, ...))
end

local function wrap(state, name, method)
  return function(module, ...)
    if rawequal(module, state.module) and not is_running(state) and not state.values[name] then
      if name == "forward" then return hooks.call_forward(module, state, method, ...) end
      if not deferred.is_active() then return call_method(state, method, module, ...) end
    end
    return method(module, ...)
  end
end

local function enter(state)
  local outer = current
  local call = {state = state, outer = outer, in_forward = true, replay = state.replay or outer and outer.replay}
  -- A module that converts its own inputs runs as it would outside any method.
  if outer and not (state.replicates_inputs and not outer.in_forward) then call.method_of = outer.method_of end
  set_current(setmetatable(call, Call))
end

---Keeps track of a module's calls, and of its methods.
---@param state dtlua.nn.State
function calls.track(state)
  if state.method then return end
  local wrappers = {}
  function state.method(name, method)
    if Module[name] ~= nil or ModuleList[name] == method or state.pipeline then return method end
    local known = wrappers[name]
    if not known or known.method ~= method then
      known = {method = method, wrapper = wrap(state, name, method)}
      wrappers[name] = known
    end
    return known.wrapper
  end
  -- The standard layers call no methods and take no tables, and are the calls that must cost least.
  if layers[state.class_name] == state.class then return end
  hooks.surround(state, function() enter(state) end, leave)
end

---Converts some of the tensors that a module is called with, also those inside plain tables.
---@param state dtlua.nn.State
---@param conversion dtlua.parallel.Conversion
function calls.convert_inputs(state, conversion)
  calls.track(state)
  hooks.add(state, "pre_hooks", function(_, list) inputs.convert(list, conversion, current or {}) end, "forward")
end

return calls
