-- PyTorch's layer for attention with several heads.

local Module = require "dtlua.nn.module"
local arity = require "dtlua.base.arity"
local building = require "dtlua.nn.building"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local layers = require "dtlua.nn.layers"
local shallow_copy = require "dtlua.base.shallow_copy"

local NAME = "MultiheadAttention"
local OPTIONS = {"dropout", "bias", "add_bias_kv", "add_zero_attn", "kdim", "vdim", "batch_first", "dtype", "device"}
local CALL_OPTIONS = {"key_padding_mask", "attn_mask", "is_causal", "need_weights", "average_attn_weights"}

local add_parameter = building.add_parameter

-- Xavier's uniform initialization.
local function add_projection(layer, name, rows, columns, opts)
  local bound = math.sqrt(6 / (rows + columns))
  add_parameter(layer, name, {rows, columns}, opts, "uniform_", -bound, bound)
end

---@class dt.nn.MultiheadAttentionOptions
---@field dropout? number the share of the attention weights to drop in training
---@field bias? boolean default true
---@field add_bias_kv? boolean whether to learn one more key and value
---@field add_zero_attn? boolean whether to add a key and a value of zeros
---@field kdim? integer the width of the keys, if it is another
---@field vdim? integer the same for the values
---@field batch_first? boolean whether tensors are [batch, time, width], and not [time, batch, width]
---@field dtype? dt.Dtype
---@field device? string

---A layer that projects queries, keys and values, attends with several heads, and projects the result. Its parameters
---have PyTorch's names and shapes.
local MultiheadAttention = Module:extend(NAME)

---@param width integer
---@param heads integer
---@param opts? dt.nn.MultiheadAttentionOptions
function MultiheadAttention:init(width, heads, opts)
  self.embed_dim = building.check_size(NAME, "the width", width)
  self.num_heads = building.check_size(NAME, "the number of heads", heads)
  if width == 0 or width % heads ~= 0 then
    errors.raise(NAME, "a width of %d does not cut into %d heads", width, heads)
  end
  opts = building.check_options(NAME, opts, OPTIONS)
  self.dropout = checks.typed(NAME, "dropout", opts.dropout, "number", 0)
  self.batch_first = checks.typed(NAME, "batch_first", opts.batch_first, "boolean", false)
  self.add_zero_attn = checks.typed(NAME, "add_zero_attn", opts.add_zero_attn, "boolean", false)
  self.kdim = building.check_size(NAME, "kdim", opts.kdim or width)
  self.vdim = building.check_size(NAME, "vdim", opts.vdim or width)
  if self.kdim == width and self.vdim == width then
    add_projection(self, "in_proj_weight", 3 * width, width, opts)
  else
    add_projection(self, "q_proj_weight", width, width, opts)
    add_projection(self, "k_proj_weight", width, self.kdim, opts)
    add_projection(self, "v_proj_weight", width, self.vdim, opts)
  end
  if opts.bias ~= false then add_parameter(self, "in_proj_bias", {3 * width}, opts, "zero_") end
  if checks.typed(NAME, "add_bias_kv", opts.add_bias_kv, "boolean", false) then
    add_parameter(self, "bias_k", {1, 1, width}, opts, "normal_", 0, 1 / math.sqrt(width))
    add_parameter(self, "bias_v", {1, 1, width}, opts, "normal_", 0, 1 / math.sqrt(width))
  end
  self.out_proj = layers.Linear(width, width, {bias = false, dtype = opts.dtype, device = opts.device})
  if opts.bias ~= false then add_parameter(self.out_proj, "bias", {width}, opts, "zero_") end
end

local function attend(self, query, key, value, opts)
  local function swap(x) return self.batch_first and dt.is_tensor(x) and x.ndim == 3 and x:transpose(0, 1) or x end
  local options = shallow_copy(checks.options(NAME, opts, CALL_OPTIONS))
  options.training, options.use_separate_proj_weight = self.training, not self.in_proj_weight
  options.q_proj_weight, options.k_proj_weight = self.q_proj_weight, self.k_proj_weight
  options.v_proj_weight = self.v_proj_weight
  -- `out_proj` is called, and not only read, so that its hooks and its parallel style apply.
  local mixed, weights = dt.multi_head_attention_forward(swap(query), swap(key), swap(value), self.embed_dim,
    self.num_heads, self.in_proj_weight, self.in_proj_bias, self.bias_k, self.bias_v, self.add_zero_attn, self.dropout,
    false, false, options)
  return swap(mixed), weights
end

---Gives the result, and the attention weights unless `need_weights` is false.
---@param query dt.Tensor
---@param key dt.Tensor
---@param value dt.Tensor
---@param opts? table the masks and the choice of weights, as for `dt.multi_head_attention_forward`
---@return dt.Tensor result
---@return dt.Tensor? weights
function MultiheadAttention:forward(query, key, value, opts)
  local mixed, weights = errors.as_op(NAME, attend, self, query, key, value, opts)
  return self.out_proj(mixed), weights
end

return arity.enforce(MultiheadAttention, NAME)
