-- The Llama family: the model as it would be written for one device, and a plan that shards it.

local Decoder = require "lib.decoder"
local dt = require "dtlua"
local nn = dt.nn

local Attention = nn.Module:extend("Attention")

function Attention:init(config)
  local width, options = config.hidden_size, {bias = config.attention_bias}
  self.head_dim, self.theta = config.head_dim, config.rope_theta
  self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, options)
  self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, options)
  self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, options)
  self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, options)
end

function Attention:forward(x, cache, span)
  local position = {offset = span.start, theta = self.theta}
  local q = Decoder.split_heads(self.q_proj(x), self.head_dim):rope(position)
  local k = Decoder.split_heads(self.k_proj(x), self.head_dim):rope(position)
  local v = Decoder.split_heads(self.v_proj(x), self.head_dim)
  return self.o_proj(Decoder.attend(q, k, v, cache, span))
end

local MLP = nn.Module:extend("MLP")

function MLP:init(config)
  local options = {bias = config.mlp_bias}
  self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, options)
  self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, options)
  self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, options)
  self.act = Decoder.ACTIVATIONS[config.hidden_act]
end

function MLP:forward(x)
  return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))
end

local Block = nn.Module:extend("Block")

function Block:init(config)
  self.input_layernorm = nn.RMSNorm(config.hidden_size, {eps = config.rms_norm_eps})
  self.self_attn = Attention(config)
  self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, {eps = config.rms_norm_eps})
  self.mlp = MLP(config)
end

function Block:forward(x, cache, span)
  x = x + self.self_attn(self.input_layernorm(x), cache, span)
  return x + self.mlp(self.post_attention_layernorm(x))
end

local Llama = Decoder:extend("Llama")

function Llama:init(config)
  self.config = config
  self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
  self.layers = nn.ModuleList()
  for _ = 1, config.num_hidden_layers do
    self.layers:append(Block(config))
  end
  self.norm = nn.RMSNorm(config.hidden_size, {eps = config.rms_norm_eps})
  self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, {bias = false})
  if config.tie_word_embeddings then self.lm_head.weight = self.embed_tokens.weight end
end

function Llama:hidden_states(ids, caches, span)
  local x = self.embed_tokens(ids)
  for layer, block in ipairs(self.layers:children()) do
    x = block(x, caches[layer], span)
  end
  return self.norm(x)
end

---Shards the model over a 1-D mesh. A key and value head serves several query heads, and cannot be cut. If the
---ranks do not divide those heads, every rank makes all keys and values, which takes a small part of the
---weights, and gathers the queries: a layer then has three collectives in place of two.
function Llama:parallelize(mesh)
  local Colwise, Rowwise = dt.parallel.Colwise, dt.parallel.Rowwise
  local whole_heads = self.config.num_key_value_heads % mesh:size() == 0
  return dt.parallelize(self, mesh, {
    ["embed_tokens"] = Rowwise(),
    ["layers.*.self_attn.q_proj"] = Colwise(),
    ["layers.*.self_attn.k_proj"] = whole_heads and Colwise() or nil,
    ["layers.*.self_attn.v_proj"] = whole_heads and Colwise() or nil,
    ["layers.*.self_attn.o_proj"] = Rowwise(),
    ["layers.*.mlp.gate_proj"] = Colwise(),
    ["layers.*.mlp.up_proj"] = Colwise(),
    ["layers.*.mlp.down_proj"] = Rowwise(),
    ["lm_head"] = Colwise(),
  })
end

return Llama
