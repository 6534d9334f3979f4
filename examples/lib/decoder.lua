-- What the language models share: a cache of past keys and values, and greedy decoding.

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

---A subclass has a `config`, an `lm_head`, and a method `hidden_states(ids, caches, start)`.
local Decoder = nn.Module:extend("Decoder")

---By the names that config.json gives them.
Decoder.ACTIVATIONS = {
  gelu_new = function(x) return x:gelu {approximate = "tanh"} end,
  gelu_pytorch_tanh = function(x) return x:gelu {approximate = "tanh"} end,
  gelu = dt.gelu,
  relu = dt.relu,
  silu = dt.silu,
  swish = dt.silu,
}

---[batch, time, heads * dim] as [batch, heads, time, dim].
function Decoder.split_heads(x, dim)
  return x:reshape({x:size(0), x:size(1), -1, dim}):transpose(1, 2)
end

---Causal attention over these keys and values, and those in the cache. Gives the heads side by side.
function Decoder.attend(q, k, v, cache, start, scale)
  if cache then k, v = cache.keys(k, start), cache.values(v, start) end
  return dt.attention(q, k, v, {causal = true, scale = scale}):transpose(1, 2):flatten(2, 3)
end

---The logits [batch, time, vocabulary] of the token after each of ids [batch, time]. With `caches`, one for
---each layer, the ids continue a text of `start` tokens, and only the last gets logits.
function Decoder:forward(ids, caches, start)
  local x = self:hidden_states(ids, caches or {}, start or 0)
  return self.lm_head(caches and x:slice(1, x:size(1) - 1, x:size(1)) or x)
end

---Iterates over the `count` most likely ids that follow a list of ids, one step at a time.
function Decoder:generate(prompt, count)
  local capacity = #prompt + count - 1 -- the last token is never read back
  local caches = {}
  for layer = 1, self.config.layer_count do
    caches[layer] = {keys = Cache(capacity), values = Cache(capacity)}
  end
  local unread, start = prompt, 0
  local function step()
    return self(dt.tensor({unread}, {dtype = "int64"}), caches, start):argmax(-1):item()
  end
  return function()
    if start + #unread > capacity then return nil end
    local id = dt.scope(dt.no_grad, step)
    unread, start = {id}, start + #unread
    return id
  end
end

return Decoder
