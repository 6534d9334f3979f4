-- dt.optim.define: reading the definition of an optimizer.

local arity = require "dtlua.base.arity"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local new_optimizer = require "dtlua.optim.optimizer"
local rule = require "dtlua.optim.rule"
local settings = require "dtlua.optim.settings"
local unordered = require "dtlua.base.unordered"

local OP = "define"

---Writes to `weight` and to the tensors of `state`. `state.step` counts the parameter's updates, with this one. It and
---`settings.lr` are 0-d tensors.
---@alias dtlua.optim.Formula fun(weight: dt.Tensor, grad: dt.Tensor, state: table<string, dt.Tensor>, settings: table)

---The arguments of `update` for one parameter.
---@class dtlua.optim.Entry
---@field weight dt.Tensor
---@field grad dt.Tensor
---@field state table<string, dt.Tensor>
---@field settings table<string, any>

---@class dtlua.optim.Definition
---@field name string by which messages and checkpoints know it
---@field defaults table<string, any> its settings, `lr` among them: numbers, lists of numbers, booleans or strings
---@field state? table the names of tensors that start as zeros like the weight, and by name, functions that make others
---from the weight
---@field update? dtlua.optim.Formula for one parameter
---@field update_all? fun(entries: dtlua.optim.Entry[]) in place of `update`, for all parameters at once
---@field as_tensors? string[] the numbers among the settings that the update gets as 0-d tensors, as it does `lr`
---@field check? fun(settings: table) raises an error for a group's settings, if they are bad

local FIELDS = {"name", "defaults", "state", "update", "update_all", "as_tensors", "check"}
local RESERVED = {step = true, master = true, parameter = true, params = true}
local SETTING_TYPES = {number = true, table = true, boolean = true, string = true}

local function check_name(what, name)
  if type(name) ~= "string" or not name:find "^[%a_][%w_]*$" or RESERVED[name] then
    errors.raise(OP, "%s cannot be named %s; use a word other than step, master, parameter and params", what,
      checks.describe(name))
  end
  return name
end

local function read_settings(algorithm, defaults)
  algorithm.names, algorithm.defaults = {}, defaults
  for name, value in unordered(checks.typed(OP, "defaults", defaults, "table")) do
    table.insert(algorithm.names, check_name("a setting", name))
    if not SETTING_TYPES[type(value)] then
      errors.raise(OP, "the default of %s must be a number, a list of numbers, a boolean or a string, not %s", name,
        checks.describe(value))
    end
  end
  settings.check_amount(OP, "the default of lr", defaults.lr)
  table.sort(algorithm.names)
  algorithm.defaults = settings.merge(OP, algorithm, defaults)
end

local function read_state(algorithm, state)
  local moments = {}
  algorithm.initial = {}
  for key, value in unordered(checks.typed(OP, "state", state, "table", {})) do
    local name = check_name("state", type(key) == "number" and value or key)
    if algorithm.initial[name] ~= nil then errors.raise(OP, 'the state "%s" is listed twice', name) end
    algorithm.initial[name] = name == key and checks.typed(OP, "state." .. name, value, "function")
    table.insert(moments, name)
  end
  table.sort(moments)
  algorithm.moments, algorithm.tensors = function() return moments end, {unpack(moments)}
  table.insert(algorithm.tensors, "master")
end

local function read_tensor_settings(algorithm, names)
  algorithm.as_tensors, algorithm.is_tensor = {"lr", "step"}, {lr = true}
  for i = 1, checks.list(OP, "as_tensors", names) do
    if type(algorithm.defaults[names[i]]) ~= "number" then
      errors.raise(OP, "as_tensors lists %s, which is no setting whose default is a number", checks.describe(names[i]))
    end
    algorithm.is_tensor[names[i]] = true
    table.insert(algorithm.as_tensors, names[i])
  end
end

---@param definition dtlua.optim.Definition
---@return fun(params: dtlua.optim.Parameters, opts: table?): dtlua.optim.Optimizer
return function(definition)
  checks.options(OP, checks.typed(OP, "the definition", definition, "table"), FIELDS)
  local algorithm = {name = checks.typed(OP, "name", definition.name, "string"), rule = rule}
  for _, field in ipairs {"update", "update_all", "check"} do
    algorithm[field] = definition[field] and checks.typed(OP, field, definition[field], "function") or nil
  end
  if (algorithm.update ~= nil) == (algorithm.update_all ~= nil) then
    errors.raise(OP, "give either update or update_all")
  end
  read_settings(algorithm, definition.defaults)
  read_state(algorithm, definition.state)
  read_tensor_settings(algorithm, definition.as_tensors or {})
  local function make(params, opts) return new_optimizer(algorithm, params, opts) end
  return arity.enforce({make = make}, algorithm.name).make
end
