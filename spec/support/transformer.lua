-- A small transformer and its plans, for the specs of parallel training.

local dt = require "dtlua"
local nn, parallel = dt.nn, dt.parallel

local Block = nn.Module:extend("Block")

function Block:init(config)
  local width = config.width
  self.heads = config.heads
  self.norm1 = nn.LayerNorm(width)
  for _, name in ipairs(config.fused and {"qkv"} or {"q", "k", "v"}) do
    self[name] = nn.Linear(width, config.fused and 3 * width or width)
  end
  self.out = nn.Linear(width, width)
  self.norm2 = nn.RMSNorm(width, {eps = 1e-5})
  self.up = nn.Linear(width, 2 * width)
  self.down = nn.Linear(2 * width, width)
  self.drop = nn.Dropout(config.dropout or 0)
end

function Block:forward(x)
  local batch, time, width = unpack(x.shape)
  local h = self.norm1(x)
  local parts = self.qkv and self.qkv(h):chunk(3, -1) or {self.q(h), self.k(h), self.v(h)}
  for i, part in ipairs(parts) do
    parts[i] = part:reshape({batch, time, self.heads, width / self.heads}):transpose(1, 2)
  end
  local y = dt.attention(parts[1], parts[2], parts[3], {causal = true})
  x = x + self.drop(self.out(y:transpose(1, 2):reshape({batch, time, width})))
  return x + self.down(self.up(self.norm2(x)):gelu())
end

local Model = nn.Module:extend("Transformer")

function Model:init(config)
  self.recompute = config.recompute
  self.embed = nn.Embedding(config.vocabulary, config.width)
  self.positions = nn.Embedding(config.time, config.width)
  self.blocks = nn.ModuleList()
  for _ = 1, config.layers do
    self.blocks:append(Block(config))
  end
  self.norm = nn.LayerNorm(config.width)
  self.head = nn.Linear(config.width, config.vocabulary, {bias = false})
  self.head.weight = self.embed.weight
end

function Model:forward(ids)
  local x = self.embed(ids) + self.positions.weight:slice(0, 0, ids:size(1))
  for _, block in ipairs(self.blocks:children()) do
    x = self.recompute and dt.recompute(block, x) or block(x)
  end
  return self.head(self.norm(x))
end

local transformer = {Block = Block, Model = Model}

function transformer.block_plan(config, sequence, prefix)
  local plan = {}
  local function add(style, ...)
    for _, name in ipairs {...} do
      plan[(prefix or "") .. name] = style
    end
  end
  add(parallel.Colwise {fused = config.fused and 3 or 1}, unpack(config.fused and {"qkv"} or {"q", "k", "v"}))
  add(parallel.Colwise(), "up")
  add(parallel.Rowwise(), "out", "down")
  if sequence then add(parallel.SequenceParallel(), "norm1", "norm2") end
  return plan
end

function transformer.plan(config, sequence)
  local plan = transformer.block_plan(config, sequence, "blocks.*.")
  plan.embed, plan.head = parallel.Rowwise(), parallel.Colwise()
  plan.norm = sequence and parallel.SequenceParallel() or nil
  return plan
end

return transformer
