-- dt.optim: the optimizers and their learning-rate schedules.

local new_optimizer = require "dtlua.optim.optimizer"
local settings = require "dtlua.optim.settings"

local optim = {schedules = require "dtlua.optim.schedules"}

---A module, a list of parameters, or a list of groups such as {params = list, lr = 0.1}.
---@alias dtlua.optim.Parameters dtlua.nn.Module|dt.Tensor[]|{params: any, [string]: any}[]

---Gradient descent, with optional momentum.
---@param params dtlua.optim.Parameters
---@param opts {lr: (number|dtlua.optim.Schedule)?, momentum: number?, weight_decay: number?}?
---@return dtlua.optim.Optimizer
function optim.SGD(params, opts)
  return new_optimizer(settings.SGD, params, opts --[[@as dtlua.optim.Settings]])
end

---Adam with decoupled weight decay.
---@param params dtlua.optim.Parameters
---@param opts {lr: (number|dtlua.optim.Schedule)?, betas: number[]?, eps: number?, weight_decay: number?}?
---@return dtlua.optim.Optimizer
function optim.AdamW(params, opts)
  return new_optimizer(settings.AdamW, params, opts --[[@as dtlua.optim.Settings]])
end

return optim
