-- The standard layers, initialised as PyTorch's are.

local Module = require "dtlua.nn.module"
local arity = require "dtlua.base.arity"
local building = require "dtlua.nn.building"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local strict = require "dtlua.base.strict"
local unordered = require "dtlua.base.unordered"

local add_parameter, check_options, check_size = building.add_parameter, building.check_options, building.check_size

---A layer that applies `dt.linear`, with a weight of shape {out_features, in_features}.
local Linear = Module:extend("Linear")

---@param in_features integer
---@param out_features integer
---@param opts? {bias?: boolean, dtype?: dt.Dtype, device?: string}
function Linear:init(in_features, out_features, opts)
  self.in_features = check_size("Linear", "in_features", in_features)
  self.out_features = check_size("Linear", "out_features", out_features)
  opts = check_options("Linear", opts, {"bias", "dtype", "device"})
  local bound = in_features > 0 and 1 / math.sqrt(in_features) or 0
  add_parameter(self, "weight", {out_features, in_features}, opts, "uniform_", -bound, bound)
  if opts.bias ~= false then add_parameter(self, "bias", {out_features}, opts, "uniform_", -bound, bound) end
end

function Linear:forward(x)
  local state = fields.find_state(self)
  if state and state.quantized then
    return (state.quantized_linear or dt.quantized_linear)(x, self.codes, self.scales, self.bias, state.quantized)
  end
  return (state and state.linear or dt.linear)(x, self.weight, self.bias)
end

---A layer that looks ids up in a weight of shape {count, width}.
local Embedding = Module:extend("Embedding")

---@param count integer
---@param width integer
---@param opts? {padding_idx?: integer, dtype?: dt.Dtype, device?: string} that row starts as 0, and gets no gradient
function Embedding:init(count, width, opts)
  self.num_embeddings = check_size("Embedding", "the count", count)
  self.embedding_dim = check_size("Embedding", "the width", width)
  opts = check_options("Embedding", opts, {"padding_idx", "dtype", "device"})
  local padding = opts.padding_idx ~= nil and checks.integer("Embedding", "padding_idx", opts.padding_idx)
  if padding and (padding < -count or padding >= count) then
    errors.raise("Embedding", "padding_idx is %d, but the weight has %d rows", padding, count)
  end
  self.padding_idx = padding and padding % count or nil
  local slot = add_parameter(self, "weight", {count, width}, opts, "normal_", 0, 1)
  if padding then slot:zero_row(self.padding_idx) end
end

function Embedding:forward(ids)
  local state = fields.find_state(self)
  if not (state and state.quantized) then return dt.embedding(ids, self.weight, self.padding_idx) end
  -- Ranks add up the codes that they found, which a strict scope allows as it does a Rowwise layer's sum.
  local rows = strict.with(false, dt.quantized_embedding, ids, self.codes, self.scales, state.quantized)
  return rows:to(state.compute_dtype or state.by_name.scales.slot.stands_for.dtype)
end

-- Gives the shape, or false if the layer has no parameters.
local function read_norm(layer, name, width, opts)
  local shape = type(width) == "table" and building.per_dim(name, "the shape", width, math.max(#width, 1), 0)
    or {check_size(name, "the width", width)}
  local affine = checks.typed(name, "elementwise_affine", opts.elementwise_affine, "boolean", true)
  layer.normalized_shape = (#shape > 1 or not affine) and shape -- otherwise the weight checks the input
  if not affine then return false end
  add_parameter(layer, "weight", shape, opts, "fill_", 1)
  return shape
end

---A layer that applies `dt.layer_norm` over the last dim, or the last few.
local LayerNorm = Module:extend("LayerNorm")

---@param width integer|integer[]
---@param opts? {eps?: number, elementwise_affine?: boolean, bias?: boolean, dtype?: dt.Dtype, device?: string}
function LayerNorm:init(width, opts)
  opts = check_options("LayerNorm", opts, {"eps", "elementwise_affine", "bias", "dtype", "device"})
  self.eps = opts.eps or 1e-5
  local shape = read_norm(self, "LayerNorm", width, opts)
  if shape and opts.bias ~= false then add_parameter(self, "bias", shape, opts, "fill_", 0) end
end

function LayerNorm:forward(x)
  return dt.layer_norm(x, self.weight, self.bias, {eps = self.eps, normalized_shape = self.normalized_shape or nil})
end

---A layer that applies `dt.rms_norm` over the last dim, or the last few.
local RMSNorm = Module:extend("RMSNorm")

---@param width integer|integer[]
---@param opts? {eps?: number, elementwise_affine?: boolean, dtype?: dt.Dtype, device?: string}
function RMSNorm:init(width, opts)
  opts = check_options("RMSNorm", opts, {"eps", "elementwise_affine", "dtype", "device"})
  self.eps = opts.eps
  read_norm(self, "RMSNorm", width, opts)
end

function RMSNorm:forward(x)
  return dt.rms_norm(x, self.weight, {eps = self.eps, normalized_shape = self.normalized_shape or nil})
end

---A layer that applies `dt.dropout`, and does nothing after `eval()`.
local Dropout = Module:extend("Dropout")

---@param p? number default 0.5
function Dropout:init(p)
  if p ~= nil and not (type(p) == "number" and p >= 0 and p <= 1) then
    errors.raise("Dropout", "the probability must be a number from 0 to 1, got %s", checks.describe(p))
  end
  self.p = p or 0.5
end

function Dropout:forward(x)
  return self.training and self.p ~= 0 and dt.dropout(x, self.p) or x
end

---A layer that applies `dt.relu`.
local ReLU = Module:extend("ReLU")

function ReLU.forward(_, x)
  return dt.relu(x)
end

---A layer that applies `dt.gelu`.
local GELU = Module:extend("GELU")

---@param opts? {approximate?: "none"|"tanh"}
function GELU:init(opts)
  local approximate = checks.options("GELU", opts, {"approximate"}).approximate
  if approximate ~= nil and approximate ~= "none" and approximate ~= "tanh" then
    errors.raise("GELU", 'approximate must be "none" or "tanh", got %s', checks.describe(approximate))
  end
  self.approximate = approximate or "none"
end

function GELU:forward(x)
  return dt.gelu(x, {approximate = self.approximate})
end

---A layer that applies `dt.prelu`, with one slope or one for each channel.
local PReLU = Module:extend("PReLU")

---@param count? integer of the slopes; default 1
---@param opts? {init?: number, dtype?: dt.Dtype, device?: string} `init` is their first value, by default 0.25
function PReLU:init(count, opts)
  check_size("PReLU", "the count", count or 1)
  opts = check_options("PReLU", opts, {"init", "dtype", "device"})
  add_parameter(self, "weight", {count or 1}, opts, "fill_", checks.typed("PReLU", "init", opts.init, "number", 0.25))
end

function PReLU:forward(x)
  return dt.prelu(x, self.weight)
end

local layers = {
  Linear = Linear,
  Embedding = Embedding,
  LayerNorm = LayerNorm,
  RMSNorm = RMSNorm,
  Dropout = Dropout,
  ReLU = ReLU,
  GELU = GELU,
  PReLU = PReLU,
}

for name, class in unordered(layers) do
  arity.enforce(class, name)
end

return layers
