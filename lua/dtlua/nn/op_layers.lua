-- The layers that only apply an op: activations, dropouts, pools and losses.
--
-- The op's settings become fields of the layer, and its tensors buffers. So `dt.nn.LeakyReLU(0.2)` and
-- `dt.nn.LeakyReLU{negative_slope = 0.2}` both apply `dt.leaky_relu(x, self.negative_slope)`. An op's `training` is the
-- layer's own.

local Module = require "dtlua.nn.module"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local is_options = require("dtlua.ops.call").is_options
local is_tensor = require("dtlua.base.handles").is_tensor
local rows = require "dtlua.ops.rows"
local unordered = require "dtlua.base.unordered"
local flat = require("dtlua.ops").flat

local OPS = {
  CELU = "celu", ELU = "elu", GLU = "glu", Hardshrink = "hardshrink", Hardsigmoid = "hardsigmoid",
  Hardswish = "hardswish", Hardtanh = "hardtanh", LeakyReLU = "leaky_relu", LogSigmoid = "logsigmoid",
  LogSoftmax = "log_softmax", Mish = "mish", ReLU6 = "relu6", RReLU = "rrelu", SELU = "selu", SiLU = "silu",
  Sigmoid = "sigmoid", Softmax = "softmax", Softmin = "softmin", Softplus = "softplus", Softshrink = "softshrink",
  Softsign = "softsign", Tanh = "tanh", Tanhshrink = "tanhshrink", Threshold = "threshold",

  AlphaDropout = "alpha_dropout", Dropout1d = "dropout1d", Dropout2d = "dropout2d", Dropout3d = "dropout3d",

  CosineSimilarity = "cosine_similarity", PairwiseDistance = "pairwise_distance",
  LocalResponseNorm = "local_response_norm", Unfold = "im2col", Fold = "fold",
  PixelShuffle = "pixel_shuffle", PixelUnshuffle = "pixel_unshuffle",

  BCELoss = "binary_cross_entropy", BCEWithLogitsLoss = "binary_cross_entropy_with_logits", CTCLoss = "ctc_loss",
  CosineEmbeddingLoss = "cosine_embedding_loss", CrossEntropyLoss = "cross_entropy",
  GaussianNLLLoss = "gaussian_nll_loss", HingeEmbeddingLoss = "hinge_embedding_loss", HuberLoss = "huber_loss",
  KLDivLoss = "kl_div", L1Loss = "l1_loss", MSELoss = "mse_loss", MarginRankingLoss = "margin_ranking_loss",
  NLLLoss = "nll_loss", PoissonNLLLoss = "poisson_nll_loss", SmoothL1Loss = "smooth_l1_loss",
  SoftMarginLoss = "soft_margin_loss", TripletMarginLoss = "triplet_margin_loss",
}

for name, op in unordered {
  MaxPool = "max_pool", AvgPool = "avg_pool", LPPool = "lp_pool", AdaptiveMaxPool = "adaptive_max_pool",
  AdaptiveAvgPool = "adaptive_avg_pool",
} do
  for dims = 1, 3 do
    OPS[name .. dims .. "d"] = op .. dims .. "d"
  end
end

local function is_input(parameter)
  return parameter.is_operand and not parameter.optional
end

---The parameters that a layer is made with, and their names.
local function settings_of(op)
  local settings, names = {}, {}
  for _, parameter in ipairs(assert(rows.find(op)).parameters) do
    if not is_input(parameter) and parameter.name ~= "training" then
      table.insert(settings, parameter)
      table.insert(names, parameter.name)
    end
  end
  return settings, names
end

local function configure(layer, name, op, ...)
  local settings, names = settings_of(op)
  local given, count = { ... }, select("#", ...)
  local options = checks.options(name, is_options(given[count]) and table.remove(given, count) or nil, names)
  local positional = 0
  for i, setting in ipairs(settings) do
    local value = options[setting.name]
    if setting.positional then
      positional = i
      if type(value) == "nil" then value = given[i] end
    end
    if type(value) == "nil" and not setting.optional then errors.raise(name, "needs its %s", setting.name) end
    if is_tensor(value) then
      layer:register_buffer(setting.name, value)
    else
      layer[setting.name] = type(value) == "nil" and setting.default or value
    end
  end
  checks.no_more(name, unpack(given, positional + 1, count))
end

local function argument(layer, parameter, input)
  if not parameter then return nil end
  if is_input(parameter) then return input end
  return layer[parameter.name]
end

local function refuse_surplus(name, parameter, input)
  if not (parameter and is_input(parameter)) then checks.no_more(name, input) end
end

-- It is straight code, to be compiled into the caller's trace. No op here has more than 4 inputs or 8 parameters.
local function apply(layer, name, op, a, b, c, d, ...)
  local p = assert(rows.find(op)).parameters
  refuse_surplus(name, p[2], b)
  refuse_surplus(name, p[3], c)
  refuse_surplus(name, p[4], d)
  checks.no_more(name, ...)
  return flat[op](name, false, a, argument(layer, p[2], b), argument(layer, p[3], c), argument(layer, p[4], d),
    argument(layer, p[5]), argument(layer, p[6]), argument(layer, p[7]), argument(layer, p[8]))
end

---@type table<string, dtlua.nn.Module>
local layers = {}

for name, op in unordered(OPS) do
  local class = Module:extend(name)
  debug.getmetatable(class).about = ("A layer that applies `dt.%s`, and is made with that op's settings."):format(op)
  function class:init(...) configure(self, name, op, ...) end
  function class:forward(...) return apply(self, name, op, ...) end
  layers[name] = class
end

return layers
