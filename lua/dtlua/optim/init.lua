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

---Adam. Its weight decay is an L2 penalty, which is added to the gradient.
---@param params dtlua.optim.Parameters
---@param opts {lr: (number|dtlua.optim.Schedule)?, betas: number[]?, eps: number?, weight_decay: number?}?
---@return dtlua.optim.Optimizer
function optim.Adam(params, opts)
  return new_optimizer(settings.Adam, params, opts --[[@as dtlua.optim.Settings]])
end

---Adam with decoupled weight decay.
---@param params dtlua.optim.Parameters
---@param opts {lr: (number|dtlua.optim.Schedule)?, betas: number[]?, eps: number?, weight_decay: number?}?
---@return dtlua.optim.Optimizer
function optim.AdamW(params, opts)
  return new_optimizer(settings.AdamW, params, opts --[[@as dtlua.optim.Settings]])
end

---@class dtlua.optim.MuonOptions
---@field lr? number|dtlua.optim.Schedule by default 1e-3
---@field weight_decay? number decoupled; by default 0.1
---@field momentum? number by default 0.95
---@field nesterov? boolean by default true
---@field adjust_lr_fn? "original"|"match_rms_adamw"|"spectral_unclamped" how a matrix's shape scales the rate
---@field ns_steps? integer of the Newton-Schulz iteration; by default 5
---@field ns_coefficients? number[] by default {3.4445, -4.775, 2.0315}
---@field ns_dtype? "bfloat16"|"float32"|"float64" in which it runs; by default bfloat16
---@field eps? number by default 1e-7

---Momentum that is orthogonalized, for the weight matrices of hidden layers. One rank does that for each matrix.
---@param params dtlua.optim.Parameters
---@param opts dtlua.optim.MuonOptions?
---@return dtlua.optim.Optimizer
function optim.Muon(params, opts)
  return require "dtlua.optim.muon"(params, opts)
end

---Makes a kind of optimizer from a formula of ordinary ops.
---@param definition dtlua.optim.Definition
---@return fun(params: dtlua.optim.Parameters, opts: table?): dtlua.optim.Optimizer
function optim.define(definition)
  return require "dtlua.optim.define"(definition)
end

return optim
