-- GPT-2: the model as it would be written for one device, and a plan that shards it.

local Decoder = require "lib.decoder"
local dt = require "dtlua"
local nn = dt.nn

local Attention = nn.Module:extend("Attention")

function Attention:init(config, layer)
  self.head_dim = config.n_embd / config.n_head
  self.scale = (config.scale_attn_weights and self.head_dim ^ -0.5 or 1)
    / (config.scale_attn_by_inverse_layer_idx and layer or 1)
  self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
  self.c_proj = nn.Linear(config.n_embd, config.n_embd)
end

function Attention:forward(x, cache, span)
  local parts = self.c_attn(x):chunk(3, -1)
  for i, part in ipairs(parts) do
    parts[i] = Decoder.split_heads(part, self.head_dim)
  end
  local q, k, v = unpack(parts)
  return self.c_proj(Decoder.attend(q, k, v, cache, span, self.scale))
end

local MLP = nn.Module:extend("MLP")

function MLP:init(config)
  self.c_fc = nn.Linear(config.n_embd, config.n_inner)
  self.act = Decoder.ACTIVATIONS[config.activation_function]
  self.c_proj = nn.Linear(config.n_inner, config.n_embd)
end

function MLP:forward(x)
  return self.c_proj(self.act(self.c_fc(x)))
end

local Block = nn.Module:extend("Block")

function Block:init(config, layer)
  self.ln_1 = nn.LayerNorm(config.n_embd, {eps = config.layer_norm_epsilon})
  self.attn = Attention(config, layer)
  self.ln_2 = nn.LayerNorm(config.n_embd, {eps = config.layer_norm_epsilon})
  self.mlp = MLP(config)
end

function Block:forward(x, cache, span)
  x = x + self.attn(self.ln_1(x), cache, span)
  return x + self.mlp(self.ln_2(x))
end

local GPT2 = Decoder:extend("GPT2")

function GPT2:init(config)
  self.config = config
  self.wte = nn.Embedding(config.vocab_size, config.n_embd)
  self.wpe = nn.Embedding(config.n_positions, config.n_embd)
  self.h = nn.ModuleList()
  for layer = 1, config.n_layer do
    self.h:append(Block(config, layer))
  end
  self.ln_f = nn.LayerNorm(config.n_embd, {eps = config.layer_norm_epsilon})
  self.lm_head = nn.Linear(config.n_embd, config.vocab_size, {bias = false})
  if config.tie_word_embeddings then self.lm_head.weight = self.wte.weight end
end

function GPT2:hidden_states(ids, caches, span)
  local x = self.wte(ids) + (span.positions and self.wpe(span.positions) or self.wpe.weight:slice(0, 0, ids:size(1)))
  for layer, block in ipairs(self.h:children()) do
    x = block(x, caches[layer], span)
  end
  return self.ln_f(x)
end

---Shards the model over a 1-D mesh. Decoding reads every weight once for each token, so all the large ones are
---sharded: the tied embedding and head by vocabulary, attention by head, and the MLP by its hidden units.
function GPT2:parallelize(mesh)
  local Colwise, Rowwise = dt.parallel.Colwise, dt.parallel.Rowwise
  return dt.parallelize(self, mesh, {
    ["wte"] = Rowwise(),
    ["h.*.attn.c_attn"] = Colwise {fused = 3},
    ["h.*.attn.c_proj"] = Rowwise(),
    ["h.*.mlp.c_fc"] = Colwise(),
    ["h.*.mlp.c_proj"] = Rowwise(),
    ["lm_head"] = Colwise(),
  })
end

return GPT2
