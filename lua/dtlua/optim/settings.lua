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

---@class dtlua.optim.Algorithm
---@field name string
---@field names string[] of its settings
---@field defaults dtlua.optim.Settings
---@field moments fun(group: dtlua.optim.Settings): string[] the state that it keeps for each parameter

local NONE, VELOCITY, ADAM = {}, {"momentum_buffer"}, {"exp_avg", "exp_avg_sq"}

---@type dtlua.optim.Algorithm
settings.SGD = {
  name = "SGD",
  names = {"lr", "momentum", "weight_decay"},
  defaults = {lr = 1e-3, momentum = 0, weight_decay = 0},
  moments = function(group) return group.momentum > 0 and VELOCITY or NONE end,
}

---@type dtlua.optim.Algorithm
settings.AdamW = {
  name = "AdamW",
  names = {"lr", "betas", "eps", "weight_decay"},
  defaults = {lr = 1e-3, betas = {0.9, 0.999}, eps = 1e-8, weight_decay = 1e-2},
  moments = function() return ADAM end,
}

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

---@param op string
---@param name string
function settings.check_one(op, name, value)
  if name == "betas" then
    if not (type(value) == "table" and #value == 2 and is_beta(value[1]) and is_beta(value[2])) then
      errors.raise(op, "betas must be a list of two numbers from 0 to below 1, such as {0.9, 0.999}")
    end
  elseif not (name == "lr" and type(value) == "function") then
    settings.check_amount(op, name, value)
  end
end

---@param op string
---@param algorithm dtlua.optim.Algorithm
---@param group dtlua.optim.Settings
function settings.check(op, algorithm, group)
  checks.options(op, group, algorithm.names)
  for _, name in ipairs(algorithm.names) do
    settings.check_one(op, name, group[name])
  end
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
    settings.check_one(op, name, value)
    merged[name] = type(value) == "table" and {unpack(value)} or value
  end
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
