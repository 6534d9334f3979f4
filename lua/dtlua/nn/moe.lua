-- A mixture of experts, written for one device. dt.parallel.ExpertParallel only shards its weights.

local Module = require "dtlua.nn.module"
local arity = require "dtlua.base.arity"
local building = require "dtlua.nn.building"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local layers = require "dtlua.nn.layers"
local strict = require "dtlua.base.strict"

local OP = "MoE"
local OPTIONS = {"experts", "top_k", "normalize", "capacity", "capacity_factor", "balance", "dtype", "device"}

---A layer that sends each token to `top_k` of its experts, which are SwiGLU networks. It gives the weighted sum of
---their outputs, and then a loss that is 1 when all are chosen equally often, and more otherwise.
local MoE = Module:extend("MoE")

local function check_count(what, value, most)
  if checks.integer(OP, what, value) < 1 or value > (most or value) then
    local range = most and "from 1 to the " .. most .. " experts" or "at least 1"
    errors.raise(OP, "%s must be %s, got %d", what, range, value)
  end
  return value
end

local function check_capacity(opts)
  local factor = opts.capacity_factor
  if factor ~= nil and not (type(factor) == "number" and factor > 0 and factor < math.huge) then
    errors.raise(OP, "capacity_factor must be a positive number, got %s", checks.describe(factor))
  elseif factor and opts.capacity then
    errors.raise(OP, "takes a capacity or a capacity_factor, not both")
  end
  return opts.capacity ~= nil and check_count("capacity", opts.capacity) or nil, factor
end

local function add_matrices(layer, name, rows, columns, opts)
  local bound = 1 / math.sqrt(columns)
  building.add_parameter(layer, name, {layer.experts, rows, columns}, opts, "uniform_", -bound, bound)
end

---@class dt.MoEOptions
---@field experts integer
---@field top_k? integer default 2, or 1 for one expert
---@field normalize? boolean whether a token's weights are scaled to add up to 1; by default if top_k is above 1
---@field capacity? integer the most tokens that an expert takes from one sequence; by default all
---@field capacity_factor? number that capacity, as a multiple of an even share
---@field balance? "batch"|"sequence"|"none" over what the loss counts the choices; default "batch"
---@field dtype? dt.Dtype
---@field device? string

---@param width integer
---@param hidden integer of each expert
---@param opts dt.MoEOptions
function MoE:init(width, hidden, opts)
  check_count("the width", width)
  check_count("the hidden size", hidden)
  opts = building.check_options(OP, opts, OPTIONS)
  self.experts = check_count("experts", opts.experts)
  self.top_k = check_count("top_k", opts.top_k or math.min(2, self.experts), self.experts)
  self.normalize = checks.typed(OP, "normalize", opts.normalize, "boolean", self.top_k > 1)
  self.capacity, self.capacity_factor = check_capacity(opts)
  self.balance = checks.choice(OP, "balance", opts.balance or "batch", {"batch", "sequence", "none"})
  self.router = layers.Linear(width, self.experts, {bias = false, dtype = opts.dtype, device = opts.device})
  add_matrices(self, "gate", hidden, width, opts)
  add_matrices(self, "up", hidden, width, opts)
  add_matrices(self, "down", width, hidden, opts)
end

---The Switch Transformer's: the experts' shares of the choices, times their mean probabilities.
local function balancing_loss(self, probabilities, ids)
  local ones = dt.ones_like(ids, {dtype = probabilities.dtype})
  local choices = dt.zeros_like(probabilities):scatter_add(-1, ids, ones)
  local dims = {-2}
  for dim = 0, self.balance == "batch" and ids.ndim - 2 or -1 do
    dims[#dims + 1] = dim
  end
  local products = choices:unsqueeze(0):mean(dims) * probabilities:unsqueeze(0):mean(dims)
  return products:mean() * (self.experts ^ 2 / self.top_k)
end

local function capacity_for(self, x)
  local share = self.capacity_factor and (x.ndim > 1 and x:size(-2) or 1) * self.top_k / self.experts
  return share and math.max(math.ceil(self.capacity_factor * share), 1) or self.capacity
end

local function route_and_apply(self, x, capacity)
  local logits = self.router(x)
  local probabilities = (logits.dtype == "float64" and logits or logits:to("float32")):softmax(-1)
  local weights, ids = probabilities:topk(self.top_k)
  if self.normalize then weights = weights / weights:sum(-1, {keepdim = true}) end

  local rows, ends = dt.moe_dispatch(x, ids, self.up or self.up_codes, {capacity = capacity or capacity_for(self, x)})
  local function apply(input, matrices, codes, scales)
    if not matrices then return dt.quantized_grouped_matmul(input, codes, scales, ends) end
    return dt.grouped_matmul(input, matrices:transpose(1, 2), ends)
  end
  local gate = apply(rows, self.gate, self.gate_codes, self.gate_scales)
  local up = apply(rows, self.up, self.up_codes, self.up_scales)
  rows = apply(gate:swiglu(up), self.down, self.down_codes, self.down_scales)
  local output = dt.moe_combine(rows, ends, ids, weights)
  if self.balance == "none" then return output end
  return output, balancing_loss(self, probabilities, ids)
end

---What it moves belongs to its parallel style, so a strict scope allows that.
---@param x dt.Tensor [..., time, width]
---@param opts? {capacity: integer?} for this call, in place of the layer's
---@return dt.Tensor output
---@return dt.Tensor? loss
function MoE:forward(x, opts)
  local capacity = opts ~= nil and check_capacity(checks.options(OP, opts, {"capacity"})) or nil
  return strict.with(false, route_and_apply, self, x, capacity)
end

arity.enforce(MoE, OP)

return MoE
