-- The transformer block that all families share, written for one device, and its tensor-parallel plan.

local dt = require "dtlua"
local tracing = require "dtlua.capture.tracing"
local nn = dt.nn

---What a family makes of its config. Fields that it leaves out are false or zero.
---@class dt.models.Settings
---@field vocab_size integer
---@field context integer the most tokens in a text
---@field width integer
---@field layer_count integer
---@field heads integer
---@field key_heads integer
---@field head_dim integer
---@field inner integer the MLP's hidden units
---@field activation fun(x: dt.Tensor): dt.Tensor
---@field eps number
---@field initializer_range number the deviation of new weights
---@field rope? dtlua.models.Rope without it, each position has an embedding
---@field rms_norm? boolean in place of layer norm
---@field post_norm? boolean whether a norm follows each residual sum, and does not precede the branch
---@field bidirectional? boolean whether a token sees those after it
---@field gated? boolean whether the activation of a gate multiplies the hidden units
---@field fused_qkv? boolean whether one matrix makes the queries, keys and values
---@field qk_norm? boolean whether each head's query and key is normalized
---@field qkv_bias? boolean
---@field output_bias? boolean
---@field mlp_bias? boolean
---@field tied? boolean whether the head is the embedding
---@field padding_id? integer
---@field embedding_dropout? number
---@field attention_dropout? number
---@field residual_dropout? number
---@field window? fun(layer: integer): integer? how many keys a query sees; layers count from 0
---@field scale? fun(layer: integer): number of attention's scores; by default head_dim ^ -0.5
---@field experts? fun(layer: integer): {experts: integer, top_k: integer, inner: integer, normalize: boolean}?
---@field refuse_training? fun() raises if the config asks for something in training that is not implemented
---@field token_types? integer of an encoder
---@field head? "sequence"|"token" what an encoder classifies
---@field labels? string[] the names of its classes
---@field problem? "regression"|"one class"|"many classes" which decides its loss; by default the labels do
---@field head_dropout? number

local block = {}

local function gelu_tanh(x)
  return x:gelu {approximate = "tanh"}
end

---By the names that config.json gives them.
---@type table<string, fun(x: dt.Tensor): dt.Tensor>
block.ACTIVATIONS = {
  gelu = dt.gelu, gelu_new = gelu_tanh, gelu_pytorch_tanh = gelu_tanh, relu = dt.relu, silu = dt.silu, swish = dt.silu,
}

---@param settings dt.models.Settings
---@param width? integer
---@return dtlua.nn.Module
function block.norm(settings, width)
  return (settings.rms_norm and nn.RMSNorm or nn.LayerNorm)(width or settings.width, {eps = settings.eps})
end

---@param x dt.Tensor
---@param p? number
---@param training boolean
---@return dt.Tensor
function block.dropout(x, p, training)
  return training and p and p > 0 and dt.dropout(x, p) or x
end

local Attention = nn.Module:extend("Attention")

---@param settings dt.models.Settings
---@param layer integer
function Attention:init(settings, layer)
  local width, dim, options = settings.width, settings.head_dim, {bias = settings.qkv_bias == true}
  self.layer, self.head_dim, self.causal = layer, dim, not settings.bidirectional
  self.dropout, self.window = settings.attention_dropout, settings.window and settings.window(layer)
  self.theta = settings.rope and settings.rope.theta
  self.scale = settings.scale and settings.scale(layer) or dim ^ -0.5
  self.scale = self.scale * (settings.rope and settings.rope.score_factor or 1)
  if settings.fused_qkv then
    self.qkv_proj = nn.Linear(width, 3 * settings.heads * dim, options)
  else
    self.q_proj = nn.Linear(width, settings.heads * dim, options)
    self.k_proj = nn.Linear(width, settings.key_heads * dim, options)
    self.v_proj = nn.Linear(width, settings.key_heads * dim, options)
  end
  self.o_proj = nn.Linear(settings.heads * dim, width, {bias = settings.output_bias == true})
  if settings.qk_norm then self.q_norm, self.k_norm = block.norm(settings, dim), block.norm(settings, dim) end
end

local function project(self, x)
  if not self.qkv_proj then return self.q_proj(x), self.k_proj(x), self.v_proj(x) end
  local parts = self.qkv_proj(x):chunk(3, -1)
  return parts[1], parts[2], parts[3]
end

-- [batch, time, heads * dim] as [batch, heads, time, dim].
local function split_heads(x, dim, norm)
  x = x:reshape({x:size(0), x:size(1), x:size(2) / dim, dim})
  return (norm and norm(x) or x):transpose(1, 2)
end

---@param x dt.Tensor [batch, time, width]
---@param inputs dtlua.models.Inputs
---@return dt.Tensor
function Attention:forward(x, inputs)
  local dim, q, k, v = self.head_dim, project(self, x)
  q, k, v = split_heads(q, dim, self.q_norm), split_heads(k, dim, self.k_norm), split_heads(v, dim)
  if self.theta then
    local turn = {position_ids = inputs.position_ids, frequencies = inputs.frequencies}
    turn.theta = not turn.frequencies and self.theta or nil
    q, k = q:rope(turn), k:rope(turn)
  end
  if inputs.cache then k, v = inputs.cache:update(self.layer, k, v, inputs.cache_position) end
  local mixed = dt.attention(q, k, v, {
    causal = self.causal, window = self.window, scale = self.scale, dropout_p = self.training and self.dropout or nil,
    documents = inputs.documents, mask = inputs.attention_mask, length = inputs.length,
  })
  return self.o_proj(mixed:transpose(1, 2):flatten(2, 3))
end

local MLP = nn.Module:extend("MLP")

---@param settings dt.models.Settings
function MLP:init(settings)
  local options = {bias = settings.mlp_bias == true}
  self.activation = settings.activation
  self.gate_proj = settings.gated and nn.Linear(settings.width, settings.inner, options) or nil
  self.up_proj = nn.Linear(settings.width, settings.inner, options)
  self.down_proj = nn.Linear(settings.inner, settings.width, options)
end

---@param x dt.Tensor
---@return dt.Tensor
function MLP:forward(x)
  if not self.gate_proj then return self.down_proj(self.activation(self.up_proj(x))) end
  local gate, up = self.gate_proj(x), self.up_proj(x)
  return self.down_proj(self.activation == dt.silu and gate:swiglu(up) or self.activation(gate) * up)
end

local Block = nn.Module:extend("Block")
block.Block = Block

---@param settings dt.models.Settings
---@param layer integer
function Block:init(settings, layer)
  local moe = settings.experts and settings.experts(layer)
  self.post_norm, self.dropout = settings.post_norm, settings.residual_dropout
  self.input_layernorm = block.norm(settings)
  self.self_attn = Attention(settings, layer)
  self.post_attention_layernorm = block.norm(settings)
  self.mlp = moe and nn.MoE(settings.width, moe.inner,
    {experts = moe.experts, top_k = moe.top_k, normalize = moe.normalize, balance = "none"}) or MLP(settings)
end

local function add_branch(self, x, norm, branch, ...)
  local sum = x + block.dropout(branch(self.post_norm and x or norm(x), ...), self.dropout, self.training)
  return self.post_norm and norm(sum) or sum
end

local function is_cut(x, last_dim)
  for axis, placement in ipairs(x.placements or {}) do
    if placement.dim and placement.dim <= last_dim and x.mesh.shape[axis] > 1 then return true end
  end
  return false
end

-- Whether the host has to read the tokens' choices, which a recording cannot repeat.
local function routes_on_host(moe, x)
  return x.device ~= "cpu" or is_cut(x, 1) or is_cut(moe.up or moe.up_codes, 0)
end

---@param x dt.Tensor [batch, time, width]
---@param inputs dtlua.models.Inputs
---@return dt.Tensor
function Block:forward(x, inputs)
  x = add_branch(self, x, self.input_layernorm, self.self_attn, inputs)
  if inputs.cache and self.mlp.router and routes_on_host(self.mlp, x) then
    inputs.cache.routes_on_host = true
    local fixed_sizes = tracing.notes and {capacity = x:size(1)} or nil -- these drop no token
    return add_branch(self, x, self.post_attention_layernorm, self.mlp, fixed_sizes)
  end
  return add_branch(self, x, self.post_attention_layernorm, self.mlp)
end

---The styles of a block's layers, by their own names. A rank gets whole key heads, with the query heads that share
---them, so a block needs two all-reduces on any number of ranks.
---@param settings dt.models.Settings
---@return table<string, dtlua.parallel.Style>
function block.styles(settings)
  local Colwise, Rowwise = dt.parallel.Colwise, dt.parallel.Rowwise
  local head, group = {block = settings.head_dim}, {block = settings.head_dim * settings.heads / settings.key_heads}
  return {
    qkv_proj = Colwise {fused = 3, block = settings.head_dim},
    q_proj = Colwise(group), k_proj = Colwise(head), v_proj = Colwise(head), o_proj = Rowwise(group),
    gate_proj = Colwise(), up_proj = Colwise(), down_proj = Rowwise(),
  }
end

return block
