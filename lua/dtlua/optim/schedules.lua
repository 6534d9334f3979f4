-- dt.optim.schedules: learning rates as functions of the step, which counts from 0.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local settings = require "dtlua.optim.settings"

local schedules = {}

local function count(op, name, value, least)
  if checks.integer(op, name, value) < least then
    errors.raise(op, "%s must be at least %d, got %d", name, least, value)
  end
  return value
end

-- Rises from 0 to `lr` over the warm-up, and then follows after(steps since, its length).
local function warm_up(op, lr, opts, after)
  settings.check_amount(op, "the rate", lr)
  local warmup = opts.warmup == nil and 0 or count(op, "warmup", opts.warmup, 0)
  return function(step)
    count(op, "the step", step, 0)
    return step < warmup and lr * step / warmup or after(step - warmup, warmup)
  end
end

-- `share` takes the progress, from 0 to 1, and gives how much of the way down is left.
local function decay(op, lr, opts, share)
  opts = checks.options(op, opts, {"steps", "warmup", "final"})
  local final = opts.final == nil and 0 or settings.check_amount(op, "final", opts.final)
  local steps = count(op, "steps", opts.steps, 0)
  return warm_up(op, lr, opts, function(step, warmup)
    local length = steps - warmup
    return step < length and final + (lr - final) * share(step / length) or final
  end)
end

---`lr`, after a warm-up.
---@param lr number
---@param opts {warmup: integer?}?
---@return dtlua.optim.Schedule
function schedules.constant(lr, opts)
  return warm_up("constant", lr, checks.options("constant", opts, {"warmup"}), function() return lr end)
end

---After a warm-up, a straight line from `lr` to `final` (0 by default), which it reaches at `steps`.
---@param lr number
---@param opts {steps: integer, warmup: integer?, final: number?}
---@return dtlua.optim.Schedule
function schedules.linear(lr, opts)
  return decay("linear", lr, opts, function(progress) return 1 - progress end)
end

---After a warm-up, half a cosine from `lr` to `final` (0 by default), which it reaches at `steps`.
---@param lr number
---@param opts {steps: integer, warmup: integer?, final: number?}
---@return dtlua.optim.Schedule
function schedules.cosine(lr, opts)
  return decay("cosine", lr, opts, function(progress) return (1 + math.cos(math.pi * progress)) / 2 end)
end

---After a warm-up, `lr` multiplied by `gamma` (0.1 by default) once for every `every` steps.
---@param lr number
---@param opts {every: integer, gamma: number?, warmup: integer?}
---@return dtlua.optim.Schedule
function schedules.step(lr, opts)
  opts = checks.options("step", opts, {"every", "gamma", "warmup"})
  local every = count("step", "every", opts.every, 1)
  local gamma = opts.gamma == nil and 0.1 or settings.check_amount("step", "gamma", opts.gamma)
  return warm_up("step", lr, opts, function(step) return lr * gamma ^ math.floor(step / every) end)
end

return schedules
