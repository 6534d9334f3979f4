-- What the language models share: a cache of past keys and values, and greedy decoding.

local dt = require "dtlua"
local nn = dt.nn

-- The keys or values of one layer's past tokens, in room that is made once.
local Cache = nn.Module:extend("Cache")

function Cache:init(capacity)
  self.capacity = capacity
end

-- Stores x [batch, heads, time, dim] at the positions, and returns the whole cache, whose shape never changes.
function Cache:forward(x, positions)
  if not self.past then
    local shape = {x:size(0), x:size(1), self.capacity, x:size(3)}
    self.past = dt.zeros(shape, {dtype = x.dtype, mesh = x.mesh, placements = x.placements})
  end
  return self.past:index_copy_(2, positions, x)
end

---A subclass has a `config`, an `lm_head`, and a method `hidden_states(ids, caches, span)`. The span says where
---the ids are in the text: their `start`, and with caches also their `stop` and a tensor of their `positions`.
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
function Decoder.attend(q, k, v, cache, span, scale)
  if cache then k, v = cache.keys(k, span.positions), cache.values(v, span.positions) end
  return dt.attention(q, k, v, {causal = true, scale = scale, length = span.stop}):transpose(1, 2):flatten(2, 3)
end

---The logits [batch, time, vocabulary] of the token after each of ids [batch, time]. With `caches`, one for
---each layer, the ids continue a text of `start` tokens, and only the last gets logits. `start` may be a 0-d tensor.
function Decoder:forward(ids, caches, start)
  if not caches then return self.lm_head(self:hidden_states(ids, {}, {start = 0})) end
  local time = ids:size(1)
  local positions = dt.arange(time, {mesh = self.lm_head.weight.mesh}) + start
  local x = self:hidden_states(ids, caches, {start = start, stop = start + time, positions = positions})
  return self.lm_head(x:slice(1, time - 1, time))
end

---Iterates over the `count` most likely ids that follow a list of ids, one step at a time. Also gives the
---program that makes each id after the first.
function Decoder:generate(prompt, count)
  local capacity = #prompt + count - 1 -- the last token is never read back
  local caches = {}
  for layer = 1, self.config.layer_count do
    caches[layer] = {keys = Cache(capacity), values = Cache(capacity)}
  end
  -- The position is a tensor, so that one recording serves every token after the prompt. It is replicated,
  -- since the ranks would have to read a plain one at each step, to see that they agree.
  local position = dt.keep(dt.tensor(#prompt, {dtype = "int64", mesh = self.lm_head.weight.mesh}))
  local continue = dt.capture(function(ids)
    local best = self(ids, caches, position):argmax(-1)
    position:add_(1)
    return best
  end)
  local function step(id)
    if id then return continue(dt.tensor({{id}}, {dtype = "int64"})):item() end
    return self(dt.tensor({prompt}, {dtype = "int64"}), caches, 0):argmax(-1):item()
  end
  local made, id = 0, nil
  return function()
    if made == count then return nil end
    made, id = made + 1, dt.scope(dt.no_grad, step, id)
    return id
  end, continue
end

return Decoder
