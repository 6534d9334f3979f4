-- One training step of a Llama with 70 billion parameters, with data, pipeline and tensor parallelism.
-- It is an ordinary script, but one to plan before you run it:
--
--     dtlua plan -n 1024 examples/plan_llama.lua

local dt = require "dtlua"
local Llama = require "lib.llama"
local nn, parallel = dt.nn, dt.parallel

local PP, TP, MICROBATCHES, TOKENS = 8, 8, 16, 4096
local CONFIG = {
  vocab_size = 128256, hidden_size = 8192, intermediate_size = 28672, num_hidden_layers = 80, hidden_act = "silu",
  num_attention_heads = 64, num_key_value_heads = 8, head_dim = 128, rope_theta = 500000, rms_norm_eps = 1e-5,
  attention_bias = false, mlp_bias = false,
}

if dt.world_size() % (PP * TP) ~= 0 then
  error(("this needs a multiple of %d ranks; try dtlua plan -n 1024 %s"):format(PP * TP, arg[0]), 0)
end
local mesh = dt.mesh({-1, PP, TP}, {names = {"dp", "pp", "tp"}})

local Stage = nn.Module:extend("Stage")

function Stage:init(model, index)
  local depth = CONFIG.num_hidden_layers / PP
  self.layers = nn.ModuleList()
  for layer = index * depth, (index + 1) * depth - 1 do
    self.layers:append(model.layers:get(layer))
  end
  local plan = {["layers.*.self_attn.o_proj"] = parallel.Rowwise(), ["layers.*.mlp.down_proj"] = parallel.Rowwise()}
  for _, name in ipairs {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"} do
    plan["layers.*." .. name] = parallel.Colwise()
  end
  for _, name in ipairs {"input_layernorm", "post_attention_layernorm"} do
    plan["layers.*." .. name] = parallel.SequenceParallel()
  end
  self.first, self.last = index == 0, index == PP - 1
  if self.first then
    self.embed, plan.embed = model.embed_tokens, parallel.Rowwise()
  elseif self.last then
    self.norm, self.head = model.norm, model.lm_head
    plan.norm, plan.head = parallel.SequenceParallel(), parallel.Colwise()
  end
  dt.parallelize(self, mesh:select("pp", index), plan, {axis = "tp"})
end

function Stage:forward(x)
  x = self.first and self.embed(x) or x
  for _, block in ipairs(self.layers:children()) do
    x = block(x, nil, {start = 0})
  end
  return self.last and self.head(self.norm(x)) or x
end

local stages = dt.nn.deferred(function()
  local model, list = Llama(CONFIG):to("bfloat16"), nn.ModuleList()
  for index = 0, PP - 1 do
    list:append(Stage(model, index))
  end
  return list
end)
local pipeline = dt.pipeline(stages:children(), {microbatches = MICROBATCHES, loss = dt.cross_entropy})
local optimizer = dt.optim.AdamW(stages, {lr = 1.5e-4})

local function batch_on(stage)
  local shape = {mesh:size("dp") * MICROBATCHES, TOKENS}
  return dt.randint(0, CONFIG.vocab_size, shape, {mesh = mesh:select("pp", stage), placements = {dp = dt.Shard(0)}})
end

dt.scope(function()
  pipeline:step(batch_on(0), batch_on(PP - 1))
  dt.clip_grad_norm(stages, 1)
  optimizer:step()
end)
