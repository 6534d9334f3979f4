-- The algorithms and their settings, with PyTorch's names and defaults.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"

local settings = {}

---@alias dtlua.optim.Schedule fun(step: integer): number

---The settings of a group of parameters. Each algorithm has only some of them.
---@class dtlua.optim.Settings
---@field lr (number|dtlua.optim.Schedule)?
---@field weight_decay number?
---@field momentum number?
---@field betas number[]?
---@field eps number?
---@field [string] any

---Without a `rule`, its step is the device's fused kernel.
---@class dtlua.optim.Algorithm
---@field name string
---@field names string[] of its settings
---@field defaults dtlua.optim.Settings
---@field tensors string[] all that it may keep for a parameter; in a fixed order, since moving them communicates
---@field moments fun(group: dtlua.optim.Settings?): string[] those that a step needs, apart from the master
---@field initial table<string, fun(weight: dt.Tensor): dt.Tensor>? for those that are not zeros like the parameter
---@field check fun(settings: dtlua.optim.Settings)?
---@field rule table? dtlua.optim.rule, which runs one of the next two
---@field update dtlua.optim.Formula?
---@field update_all fun(entries: dtlua.optim.Entry[])?
---@field as_tensors string[]? the numbers that those get as tensors
---@field is_tensor table<string, boolean>? the same as a set

local NONE, VELOCITY, ADAM = {}, {"momentum_buffer"}, {"exp_avg", "exp_avg_sq"}

---@type dtlua.optim.Algorithm
settings.SGD = {
  name = "SGD",
  names = {"lr", "momentum", "weight_decay"},
  defaults = {lr = 1e-3, momentum = 0, weight_decay = 0},
  tensors = {"momentum_buffer", "master"},
  moments = function(group) return group.momentum > 0 and VELOCITY or NONE end,
}

---@return dtlua.optim.Algorithm
local function adam(name, weight_decay)
  return {
    name = name,
    names = {"lr", "betas", "eps", "weight_decay"},
    defaults = {lr = 1e-3, betas = {0.9, 0.999}, eps = 1e-8, weight_decay = weight_decay},
    tensors = {"exp_avg", "exp_avg_sq", "master"},
    moments = function() return ADAM end,
  }
end

settings.Adam, settings.AdamW = adam("Adam", 0), adam("AdamW", 1e-2)

---@param op string
---@param what string
---@return number
function settings.check_amount(op, what, value)
  if not (type(value) == "number" and value >= 0 and value < math.huge) then
    errors.raise(op, "%s must be a finite number that is not negative, got %s", what, checks.describe(value))
  end
  return value
end

local function is_beta(value)
  return type(value) == "number" and value >= 0 and value < 1
end

local AMOUNTS = {lr = true, momentum = true, weight_decay = true, eps = true}

local function is_finite(value)
  return type(value) == "number" and math.abs(value) < math.huge
end

local function is_list_of(test, length, value)
  local fits = checks.is_plain_table(value) and #value == length
  for i = 1, length do
    fits = fits and test(value[i])
  end
  return fits
end

---The usual settings have their usual ranges, and any other has the type of its default.
---@param op string
---@param algorithm dtlua.optim.Algorithm
---@param name string
function settings.check_one(op, algorithm, name, value)
  local default = algorithm.defaults[name]
  if name == "lr" and type(value) == "function" then
    return
  elseif name == "lr" or AMOUNTS[name] and type(default) == "number" then
    settings.check_amount(op, name, value)
  elseif name == "betas" and type(default) == "table" and #default == 2 then
    if not is_list_of(is_beta, 2, value) then
      errors.raise(op, "betas must be a list of two numbers from 0 to below 1, such as {0.9, 0.999}")
    end
  elseif type(default) == "table" then
    if not is_list_of(is_finite, #default, value) then
      errors.raise(op, "%s must be a list of %d finite numbers", name, #default)
    end
  elseif type(checks.typed(op, name, value, type(default))) == "number" and not is_finite(value) then
    errors.raise(op, "%s must be finite, got %s", name, checks.describe(value))
  end
end

---@param op string
---@param algorithm dtlua.optim.Algorithm
---@param group dtlua.optim.Settings
function settings.check(op, algorithm, group)
  checks.options(op, group, algorithm.names)
  for _, name in ipairs(algorithm.names) do
    settings.check_one(op, algorithm, name, group[name])
  end
  if algorithm.check then algorithm.check(group) end
end

---A checked copy of `base`, with the values that `given` has in their place.
---@param op string
---@param algorithm dtlua.optim.Algorithm
---@param base dtlua.optim.Settings
---@param given table?
---@return dtlua.optim.Settings
function settings.merge(op, algorithm, base, given)
  local merged = {}
  for _, name in ipairs(algorithm.names) do
    local value = given and given[name]
    if type(value) == "nil" then value = base[name] end
    settings.check_one(op, algorithm, name, value)
    merged[name] = type(value) == "table" and {unpack(value)} or value
  end
  if algorithm.check then algorithm.check(merged) end
  return merged
end

---A group's learning rate at a step that counts from 0.
---@param op string
---@param group dtlua.optim.Settings
---@param step integer
---@return number
function settings.rate(op, group, step)
  local lr = group.lr
  if type(lr) ~= "function" then return lr --[[@as number]] end
  local rate = lr(step)
  return settings.check_amount(op, "the schedule's rate for step " .. step, rate)
end

return settings
