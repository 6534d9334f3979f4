-- A small GPT over bytes: the model as it would be written for one device, and a plan that shards it.

local dt = require "dtlua"
local nn = dt.nn

local SYMBOLS = 256

local Input = nn.Module:extend("Input")

function Input:init(config)
  self.bytes = nn.Embedding(SYMBOLS, config.width)
  self.positions = nn.Embedding(config.context, config.width)
  self.dropout = nn.Dropout(config.dropout)
end

function Input:forward(ids)
  return self.dropout(self.bytes(ids) + self.positions.weight:slice(0, 0, ids:size(1)))
end

local Block = nn.Module:extend("Block")

function Block:init(config)
  local width = config.width
  self.heads = config.heads
  self.norm1 = nn.LayerNorm(width)
  self.qkv = nn.Linear(width, 3 * width)
  self.out = nn.Linear(width, width)
  self.norm2 = nn.LayerNorm(width)
  if config.experts then
    local options = {experts = config.experts, capacity_factor = config.capacity_factor, balance = "sequence"}
    self.moe = nn.MoE(width, 2 * width, options)
  else
    self.up = nn.Linear(width, 4 * width)
    self.down = nn.Linear(4 * width, width)
  end
  self.dropout = nn.Dropout(config.dropout)
end

function Block:attend(x)
  local qkv = self.qkv(x):reshape({x:size(0), x:size(1), 3, self.heads, -1})
  local function part(i) return qkv:select(2, i):transpose(1, 2) end -- [batch, heads, time, dim]
  local mixed = dt.attention(part(0), part(1), part(2), {causal = true})
  return self.out(mixed:transpose(1, 2):flatten(2, 3))
end

---With experts, each block also adds its balancing loss to that of the blocks before it.
function Block:forward(x, balance)
  x = x + self.dropout(self:attend(self.norm1(x)))
  if not self.moe then return x + self.dropout(self.down(self.up(self.norm2(x)):gelu())) end
  local output, own = self.moe(self.norm2(x))
  return x + self.dropout(output), balance and balance + own or own
end

local function predict(model, x, ...)
  return model.head(model.norm(x)):to("float32"), ...
end

---`GPT{layers=, width=, heads=, context=, dropout= [, experts=, capacity_factor=]}`
local GPT = nn.Module:extend("GPT")

function GPT:init(config)
  self.context = config.context
  self.input = Input(config)
  self.blocks = nn.Sequential()
  for _ = 1, config.layers do
    self.blocks:append(Block(config))
  end
  self.norm = nn.LayerNorm(config.width)
  self.head = nn.Linear(config.width, SYMBOLS, {bias = false})
end

---The float32 logits [batch, time, 256] of the byte after each of ids [batch, time], and then any balancing loss.
function GPT:forward(ids)
  return predict(self, self.blocks(self.input(ids)))
end



---Some blocks of a GPT. The first stage also has its input, and the last its head.
local Stage = nn.Module:extend("Stage")

function Stage:forward(x, ...)
  x = self.input and self.input(x) or x
  if self.head then return predict(self, self.blocks(x, ...)) end
  return self.blocks(x, ...)
end

---For `dt.pipeline`: a list of modules that hold this one's layers, and in turn compute what it does.
function GPT:stages(count)
  local stages, blocks = {}, self.blocks:children()
  for i = 1, count do
    stages[i] = Stage()
    stages[i].blocks = nn.Sequential {unpack(blocks, math.ceil((i - 1) * #blocks / count) + 1,
      math.ceil(i * #blocks / count))}
  end
  stages[1].input, stages[count].norm, stages[count].head = self.input, self.norm, self.head
  return stages
end

---Draws `count` bytes that could follow a text. A lower temperature favours the likelier ones. `forward` stands in
---for the model's own.
function GPT:sample(prompt, count, temperature, forward)
  local function draw(text)
    local ids = dt.tensor({{text:byte(-self.context, -1)}}, {dtype = "int64"})
    local weights = ((forward or self)(ids)[{0, -1}] / temperature):softmax(0)
    -- Of clocks that ring at exponential times, each is the first in proportion to its rate.
    return (weights / -dt.rand({SYMBOLS}, {mesh = weights.mesh}):log()):argmax():item()
  end
  local text = prompt
  for _ = 1, count do
    text = text .. string.char(dt.no_grad(dt.scope, draw, text))
  end
  return text:sub(#prompt + 1)
end

---For `dt.parallelize`: attention is sharded by head, the MLP by its hidden units, and the head by symbol.
---With `config.sequence_parallel`, what lies between them is sharded by position. `headless` is for a stage without
---the head.
function GPT.plan(config, headless)
  local Colwise, Rowwise, head = dt.parallel.Colwise, dt.parallel.Rowwise, config.width / config.heads
  local by_position = config.sequence_parallel and dt.parallel.SequenceParallel() or nil
  local plan = {
    ["blocks.*.norm1"] = by_position,
    ["blocks.*.qkv"] = Colwise {fused = 3, block = head},
    ["blocks.*.out"] = Rowwise {block = head},
    ["blocks.*.norm2"] = by_position,
    ["norm"] = not headless and by_position or nil,
    ["head"] = not headless and Colwise() or nil,
  }
  if config.experts then
    plan["blocks.*.moe"] = dt.parallel.ExpertTensorParallel()
  else
    plan["blocks.*.up"], plan["blocks.*.down"] = Colwise(), Rowwise()
  end
  return plan
end

return GPT
