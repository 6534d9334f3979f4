-- Reading and loading an optimizer's settings and state.

local checks = require "dtlua.base.checks"
local conform = require "dtlua.nn.conform"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local next = require "dtlua.base.next"
local settings = require "dtlua.optim.settings"

local state_dict = {}

local OP = "load_state_dict"

---The parameter that an entry of `state` was collected for, by which a checkpoint checks their order.
---@type table<table, dt.Tensor>
state_dict.parameter_of = setmetatable({}, {__mode = "kv"})

---The state that an entry was collected from, which knows the tensors that it may have.
---@type table<table, dtlua.optim.State>
state_dict.state_of = setmetatable({}, {__mode = "kv"})

---The dtype that an entry's parameter had when it was saved, if that is known.
---@type table<table, dt.Dtype>
state_dict.dtype_of = setmetatable({}, {__mode = "k"})

---The tables that `collect` has given, by which a checkpoint knows an optimizer's state.
---@type table<any, true>
state_dict.is_collected = setmetatable({}, {__mode = "k"})

local HALF_DTYPES = {"bfloat16", "float16"}

---@param dtype dt.Dtype
---@return boolean
function state_dict.is_half(dtype)
  return dtype == "bfloat16" or dtype == "float16"
end

---@class dtlua.optim.StateDict
---@field algorithm string
---@field step integer
---@field param_groups dtlua.optim.Settings[] without the `lr` of a group that has a schedule
---@field state table[] for each parameter, in order: its `step`, and its tensors by name

local function collect_one(state, moments)
  local parameter = state:parameter(true)
  -- A fresh optimizer lists every tensor that it will have, so that a checkpoint can fill them in place.
  if parameter.requires_grad or next(state.tensors) then state:prepare("state_dict", parameter, moments) end
  local entry = {step = state.step}
  for _, name in ipairs(state.algorithm.tensors) do
    entry[name] = state.tensors[name]
  end
  state_dict.parameter_of[entry], state_dict.dtype_of[entry] = parameter, parameter.dtype
  state_dict.state_of[entry] = state
  return entry
end

---@param own dtlua.optim.Private
---@return dtlua.optim.StateDict
function state_dict.collect(own)
  local saved = {algorithm = own.algorithm.name, step = own.step, param_groups = {}, state = {}}
  for g, group in ipairs(own.groups) do
    saved.param_groups[g] = settings.merge("state_dict", own.algorithm, group)
    if type(group.lr) == "function" then saved.param_groups[g].lr = nil end
    for _, state in ipairs(own.members[g]) do
      table.insert(saved.state, collect_one(state, own.algorithm.moments(group)))
      if own.misses_skips then saved.state[#saved.state].step = nil end -- a checkpoint takes the other ranks'
    end
  end
  state_dict.is_collected[saved] = true
  return saved
end

local function check_length(what, list, needed)
  if checks.list(OP, what, list) ~= needed then
    errors.raise(OP, "%s has %d entries, but the optimizer has %d", what, #list, needed)
  end
end

local function check_step(what, step)
  if checks.integer(OP, what, step) < 0 then errors.raise(OP, "%s cannot be negative, got %d", what, step) end
end

---State is float32 unless its parameter is float64.
local function overflows(value, needed)
  if value.dtype ~= "float64" or needed.dtype == "float64" or value.mesh and not value.mesh:coordinate() then
    return false
  end
  return dt.scope(dt.no_grad, function()
    return dt.logical_and(value:abs():lt(math.huge), value:to("float32"):abs():eq(math.huge)):any():item()
  end)
end

local function check_entry(position, entry, state, moments)
  local what = ("state[%d]"):format(position)
  checks.options(OP, checks.typed(OP, what, entry, "table"), {"step", unpack(state.algorithm.tensors)})
  local parameter = state:parameter(true)
  local outside = parameter.mesh and not parameter.mesh:coordinate()
  if not (outside and entry.step == nil) then check_step(what .. ".step", entry.step) end
  for _, name in ipairs(state.algorithm.tensors) do
    local value = entry[name]
    if type(value) ~= "nil" and not dt.is_tensor(value) then
      errors.raise(OP, "%s.%s must be a tensor, got %s", what, name, checks.describe(value))
    end
    local needed = value and state:needed(name, parameter)
    if value and not conform.same_shape(value, needed) then
      errors.raise(OP, "%s.%s has shape [%s], but its parameter %s shape [%s]; parameters are matched by their "
        .. "order", what, name, table.concat(value.shape, ", "), dt.is_tensor(needed) and "needs" or "has",
        table.concat(needed.shape, ", "))
    elseif value and overflows(value, needed) then
      errors.raise(OP, "%s.%s has a value that does not fit float32; keep its parameter in float64", what, name)
    end
  end
  -- Adam's corrections assume that its moments have seen every step.
  for _, name in ipairs((entry.step or 0) > 0 and moments or {}) do
    if not entry[name] then
      errors.raise(OP, "%s has had steps, so it needs %s", what, table.concat(moments, " and "))
    end
  end
end

---A parameter that was saved in another, half dtype was loaded as a rounded copy of its master. It gets the master's
---digits back. Elements that are no such copy were written after the last step, and stay.
local function undo_rounding(entry, parameter)
  local saved = state_dict.dtype_of[entry]
  for _, half in ipairs(HALF_DTYPES) do
    if half ~= parameter.dtype and (half == saved or not saved and not state_dict.is_half(parameter.dtype)) then
      local master = conform.to_layout(entry.master, parameter)
      local is_copy = master:to(half):to(parameter.dtype):eq(parameter)
      parameter:copy_(dt.where(is_copy, master:to(parameter.dtype), parameter))
    end
  end
end

local function load_entry(entry, state)
  local parameter = state:parameter(true)
  if entry.master then undo_rounding(entry, parameter) end
  state:refit(OP, parameter)
  state.step = entry.step or state.step
  for _, name in ipairs(state.algorithm.tensors) do
    local value = entry[name]
    if not value or (name == "master" and not state.needs_master) then
      state.tensors[name] = nil
    elseif not rawequal(value, state.tensors[name]) then
      state:get(name):copy_(conform.to_layout(value, state:get(name)))
    end
  end
end

---Checks everything before it changes anything.
---@param own dtlua.optim.Private
---@param saved dtlua.optim.StateDict
function state_dict.load(own, saved)
  local algorithm, groups, states = own.algorithm, {}, {}
  if type(saved) ~= "table" or saved.algorithm ~= algorithm.name then
    errors.raise(OP, "needs the state_dict of an optimizer of the same kind, %s, got %s", algorithm.name,
      type(saved) == "table" and saved.algorithm and "one of " .. tostring(saved.algorithm) or checks.describe(saved))
  end
  check_step("step", saved.step)
  check_length("param_groups", saved.param_groups, #own.groups)
  for g, group in ipairs(own.groups) do
    groups[g] = settings.merge(OP, algorithm, group, checks.options(OP, saved.param_groups[g], algorithm.names))
    if type(group.lr) == "function" then groups[g].lr = group.lr end
    for _, state in ipairs(own.members[g]) do
      table.insert(states, state)
    end
  end
  check_length("state", saved.state, #states)
  for i, state in ipairs(states) do
    check_entry(i, saved.state[i], state, algorithm.moments(algorithm.defaults))
  end

  for i, state in ipairs(states) do
    dt.scope(dt.no_grad, load_entry, saved.state[i], state)
  end
  for g, group in ipairs(own.groups) do
    for _, name in ipairs(algorithm.names) do
      group[name] = groups[g][name]
    end
  end
  own.step = saved.step
end

return state_dict
