-- Optimizers written with dt.optim.define. The first two are PyTorch's, whose results are recorded.

local dt = require "dtlua"

local own = {}

-- It assigns its state, where the next writes to it.
own.RMSprop = dt.optim.define {
  name = "RMSprop",
  defaults = {lr = 0.01, alpha = 0.99, eps = 1e-8},
  state = {"square_avg"},
  update = function(weight, grad, state, settings)
    state.square_avg = settings.alpha * state.square_avg + (1 - settings.alpha) * grad * grad
    weight:sub_(settings.lr * grad / (state.square_avg:sqrt() + settings.eps))
  end,
}

own.Adamax = dt.optim.define {
  name = "Adamax",
  defaults = {lr = 0.002, betas = {0.9, 0.999}, eps = 1e-8},
  state = {"exp_avg", "exp_inf"},
  update = function(weight, grad, state, settings)
    local beta1, beta2 = unpack(settings.betas)
    state.exp_avg:mul_(beta1):add_((1 - beta1) * grad)
    state.exp_inf:copy_((beta2 * state.exp_inf):maximum(grad:abs() + settings.eps))
    weight:sub_(settings.lr / (1 - beta1 ^ state.step) * state.exp_avg / state.exp_inf)
  end,
}

-- Its state has other shapes than the weight, and does not start at zero.
own.Rowwise = dt.optim.define {
  name = "Rowwise",
  defaults = {lr = 0.1},
  state = {
    rows = function(weight) return dt.ones_like(weight:sum(-1, {keepdim = true})) end,
    total = function() return dt.tensor(1) end,
  },
  update = function(weight, grad, state, settings)
    state.rows:add_((grad * grad):sum(-1, {keepdim = true}))
    state.total:add_(grad:abs():mean())
    weight:sub_(settings.lr * grad / state.rows:sqrt() / state.total)
  end,
}

return own
