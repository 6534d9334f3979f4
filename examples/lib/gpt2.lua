-- GPT-2: the model as it would be written for one device, and a plan that shards it.

local dt = require "dtlua"
local nn = dt.nn

-- The keys or values of one layer's past tokens, in room that is made once.
local Cache = nn.Module:extend("Cache")

function Cache:init(capacity)
  self.capacity = capacity
end

-- Stores x [batch, heads, time, dim] at `start`, and returns everything up to its end.
function Cache:forward(x, start)
  if not self.past then
    local shape = {x:size(0), x:size(1), self.capacity, x:size(3)}
    self.past = dt.zeros(shape, {dtype = x.dtype, mesh = x.mesh, placements = x.placements})
  end
  local stop = start + x:size(2)
  self.past[{{}, {}, {start, stop}}] = x
  return self.past:slice(2, 0, stop)
end

local Attention = nn.Module:extend("Attention")

function Attention:init(config, layer)
  self.heads = config.n_head
  self.scale = (config.scale_attn_weights and (config.n_embd / config.n_head) ^ -0.5 or 1)
    / (config.scale_attn_by_inverse_layer_idx and layer or 1)
  self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
  self.c_proj = nn.Linear(config.n_embd, config.n_embd)
end

function Attention:forward(x, cache, start)
  local batch, time, width = x:size(0), x:size(1), x:size(2)
  local parts = self.c_attn(x):chunk(3, -1)
  for i, part in ipairs(parts) do
    parts[i] = part:reshape({batch, time, self.heads, width / self.heads}):transpose(1, 2)
  end
  local q, k, v = unpack(parts)
  if cache then k, v = cache.keys(k, start), cache.values(v, start) end
  local y = dt.attention(q, k, v, {causal = true, scale = self.scale})
  return self.c_proj(y:transpose(1, 2):reshape({batch, time, width}))
end

local ACTIVATIONS = {
  gelu_new = function() return nn.GELU {approximate = "tanh"} end,
  gelu_pytorch_tanh = function() return nn.GELU {approximate = "tanh"} end,
  gelu = nn.GELU,
  relu = nn.ReLU,
}

local MLP = nn.Module:extend("MLP")

function MLP:init(config)
  self.c_fc = nn.Linear(config.n_embd, config.n_inner)
  self.act = ACTIVATIONS[config.activation_function]()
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

function Block:forward(x, cache, start)
  x = x + self.attn(self.ln_1(x), cache, start)
  return x + self.mlp(self.ln_2(x))
end

local GPT2 = nn.Module:extend("GPT2")

GPT2.ACTIVATIONS = ACTIVATIONS

-- Decoding reads every weight once for each token, so all the large ones are sharded: the tied embedding
-- and head by vocabulary, attention by head, and the MLP by its hidden units.
GPT2.PLAN = {
  ["wte"] = dt.parallel.Rowwise(),
  ["h.*.attn.c_attn"] = dt.parallel.Colwise {fused = 3},
  ["h.*.attn.c_proj"] = dt.parallel.Rowwise(),
  ["h.*.mlp.c_fc"] = dt.parallel.Colwise(),
  ["h.*.mlp.c_proj"] = dt.parallel.Rowwise(),
  ["lm_head"] = dt.parallel.Colwise(),
}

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

---The logits [batch, vocabulary] of the token that follows ids [batch, time]. With `caches`, one for each
---layer, the ids continue a text of `start` tokens.
function GPT2:forward(ids, caches, start)
  start = start or 0
  local x = self.wte(ids) + self.wpe.weight:slice(0, start, start + ids:size(1))
  for layer, block in ipairs(self.h:children()) do
    x = block(x, caches and caches[layer], start)
  end
  return self.lm_head(self.ln_f(x:select(1, -1)))
end

---Iterates over the `count` most likely ids that follow a list of ids, one step at a time.
function GPT2:generate(prompt, count)
  local capacity = #prompt + count - 1 -- the last token is never read back
  local caches = {}
  for layer = 1, self.h:size() do
    caches[layer] = {keys = Cache(capacity), values = Cache(capacity)}
  end
  local unread, start = prompt, 0
  local function step()
    return self(dt.tensor({unread}, {dtype = "int64"}), caches, start):argmax(-1):item()
  end
  return function()
    if start + #unread > capacity then return nil end
    local id = dt.scope(step)
    unread, start = {id}, start + #unread
    return id
  end
end

return GPT2
