-- Calling a module: its pre-hooks, its forward method, then its hooks.

local autograd = require "dtlua.autograd"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local dry_run = require "dtlua.base.dry_run"
local dt = require "dtlua.core"
local edits = require "dtlua.capture.edits"
local errors = require "dtlua.base.errors"
local native = require "dtlua.base.native"
local next = require "dtlua.base.next"
local tracing = require "dtlua.capture.tracing"
local unrolled = require "dtlua.base.unrolled"

local hooks = {
  any_from_user = false, -- whether the program has ever registered a hook, which may keep the tensors that it is shown
}

---What registering a hook gives.
---@class dtlua.nn.HookHandle
---@field remove fun(self: dtlua.nn.HookHandle) stops the hook from being called

---@class dtlua.nn.Hook
---@field fn function
---@field reach "forward"? a plan's hook also runs for `module:forward(...)`

---A list that a call or a snapshot has used never changes, so a hook may add or remove hooks while it runs.
---@class dtlua.nn.HookList
---@field [integer] dtlua.nn.Hook
---@field used boolean?
---@field removed table<dtlua.nn.Hook, true>? those that no longer count, and that its next use takes out

---@param list dtlua.nn.HookList
local function take_out_removed(list)
  local count, removed = 0, list.removed or {}
  for i = 1, #list do
    local hook = list[i]
    list[i] = nil
    if not removed[hook] then count, list[count + 1] = count + 1, hook end
  end
  list.removed = nil
end

---@param list dtlua.nn.HookList
---@return dtlua.nn.HookList
local function use(list)
  if list.removed then take_out_removed(list) end
  list.used = true
  return list
end

---@return dtlua.nn.HookList
local function editable(state, name)
  edits.note()
  if state[name].used then
    local copy = {}
    for i, hook in ipairs(use(state[name])) do copy[i] = hook end
    state[name] = copy
  end
  return state[name]
end

---Adds a hook.
---@param state dtlua.nn.State
---@param list "pre_hooks"|"hooks"
---@param fn function
---@param reach "forward"?
---@return dtlua.nn.HookHandle
function hooks.add(state, list, fn, reach)
  local hook = {fn = fn, reach = reach}
  table.insert(editable(state, list), hook)
  return {
    remove = function()
      local edited = editable(state, list)
      edited.removed = edited.removed or {}
      edited.removed[hook] = true
      -- A hook that is removed at once, as in a loop, must not pile up.
      while edited.removed[edited[#edited]] do edited.removed[table.remove(edited)] = nil end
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

---@param lists {pre_hooks: dtlua.nn.HookList, hooks: dtlua.nn.HookList}
local function call_with_hooks(module, state, lists, forward, inputs)
  inputs = unrolled.fold(#use(lists.pre_hooks), run_pre_hook, inputs, lists.pre_hooks, module, state)
  local count, given = gather(forward(module, unpack_list(inputs)))
  local output = unrolled.fold(#use(lists.hooks), run_hook, given, lists.hooks, module, inputs)
  if count ~= 1 and rawequal(output, given) then -- a hook may still have added to the list
    return unrolled.unpack(output, count > 1 and math.max(count, unrolled.maxn(output)) or 0)
  end
  if count > 1 and type(output) == "table" and unrolled.maxn(output) > 0 then return unpack_list(output) end
  return output
end

local function call(module, state, ...)
  local forward = state.values.forward or state.class.forward -- not what a sharded module wraps it in
  tracing.use_module(state, "forward")
  if not forward then errors.raise(state.class_name, "has no forward method, so it cannot be called") end
  if #state.pre_hooks == 0 and #state.hooks == 0 then return forward(module, ...) end
  return call_with_hooks(module, state, state, forward, {...})
end

---Calls `fn`, with nothing around it.
---@param fn function
function hooks.apply(fn, ...)
  return fn(...)
end

---Runs `enter` before each call of a module and its hooks, and `leave` after it, even if it fails.
---@param state dtlua.nn.State
---@param enter fun()
---@param leave fun()
function hooks.surround(state, enter, leave)
  local inner = state.around or hooks.apply
  state.around = function(...)
    enter()
    return errors.finally(leave, errors.attempt(inner, ...))
  end
end

---Has each call of a module go to `fn(proceed, module, ...)`, outside all its hooks, also those that are added later.
---@param module dtlua.nn.Module
---@param fn function
function hooks.intercept(module, fn)
  local metatable = debug.getmetatable(module)
  local proceed = metatable.__call
  function metatable.__call(...) return fn(proceed, ...) end
end

---Carries out `module(...)`.
---@param state dtlua.nn.State
function hooks.call(module, state, ...)
  if native.is_dry then dry_run.note_call(module, autograd.is_recording()) end
  if deferred.is_active() then return deferred.suspend(state.around or hooks.apply, call, module, state, ...) end
  if state.around then return state.around(call, module, state, ...) end
  return call(module, state, ...)
end

---Carries out `module:forward(...)` for a sharded module, which runs only the hooks of its plans.
---@param state dtlua.nn.State
---@param method function
function hooks.call_forward(module, state, method, ...)
  local lists = {pre_hooks = {}, hooks = {}}
  for _, name in ipairs {"pre_hooks", "hooks"} do
    for _, hook in ipairs(use(state[name])) do
      if hook.reach then table.insert(lists[name], hook) end
    end
  end
  return deferred.suspend(state.around or hooks.apply, call_with_hooks, module, state, lists, method, {...})
end

return hooks
