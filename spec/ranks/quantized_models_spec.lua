-- Models that are quantized as they load, against float models that hold the weights which their codes stand for.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local families = require "spec.support.families"
local files = require "spec.support.files"
local sampling = require "spec.support.sampling"

local RANKS = dt.world_size()
local LLAMA = {vocab_size = 75, hidden_size = 64, intermediate_size = 96, num_hidden_layers = 2,
  num_attention_heads = 4, num_key_value_heads = 2, initializer_range = 0.1}

local function with(base, changes)
  for name, value in pairs(base) do changes[name] = changes[name] or value end
  return changes
end

local CONFIGS = {
  {model_type = "gpt2", vocab_size = 75, n_embd = 96, n_layer = 2, n_head = 3, n_positions = 16},
  with(LLAMA, {model_type = "llama", tie_word_embeddings = true}),
  with(LLAMA, {model_type = "qwen2", intermediate_size = 80}),
  with(LLAMA, {model_type = "mixtral", num_local_experts = 3, num_experts_per_tok = 3}),
  with(LLAMA, {model_type = "bert", max_position_embeddings = 16}),
}

local MESHES = ({
  {false}, {"tp=2", "fsdp=2", "pp=2", "cp=2", "ep=2"}, {"tp=3", "fsdp=3"}, {"fsdp=2,tp=2", "pp=2,tp=2", "ep=2,tp=2"},
})[RANKS] or {}

local function ids() return (dt.arange(24):reshape {2, 12} ^ 2 * 7) % 75 end
local function whole(x) return x.mesh and x:full_tensor() or x end

local function assert_close(expected, actual)
  assert.is_true((whole(expected) - whole(actual)):abs():max():item() < 0.03 * whole(expected):abs():max():item())
end

-- Gives the folder, which all ranks share.
local function save(config)
  local folder = files.shared_folder()
  dt.manual_seed(1)
  dt.models.from_config(config, {mesh = families.mesh("dp=" .. RANKS)}):save_pretrained(folder)
  return folder
end

local function dequantized(folder, format)
  local model = dt.models.from_pretrained(folder)
  for name, weight in model:named_parameters() do
    local is_head = name == "lm_head.weight" or name == "embed_tokens.weight" and model.settings.tied
    local is_matrix = name:find "_proj%.weight" or name == "embed_tokens.weight" or weight.ndim == 3
    if (is_head or is_matrix) and weight:size(-1) % 32 == 0 then
      local codes, scales = dt.quantize(weight, is_head and "int8" or format)
      dt.no_grad(weight.copy_, weight, dt.dequantize(codes, scales, {rows = weight:size(-2)}))
    end
  end
  return model
end

describe("a quantized model", function()
  for i, config in ipairs(CONFIGS) do
    for j, mesh in ipairs(MESHES) do
      local format = (i + j) % 2 == 0 and "int4" or "int8"
      local cuts_experts = (mesh or ""):find "ep="
      local every = sampling.every((RANKS == 1 or cuts_experts) and 1 or RANKS + 1)
      if (config.num_local_experts or not cuts_experts) and (i + 5 * j - 7) % every == 0 then -- always Llama on tp
        it(("computes with its codes: %s in %s on %s"):format(config.model_type, format, mesh or "no mesh"), function()
          local folder = save(config)
          local options = {quantize = format, mesh = mesh and families.mesh(mesh) or nil}
          local expected, model = dequantized(folder, format), dt.models.from_pretrained(folder, options)
          assert_close(expected(ids()), (model(ids())))
          if config.model_type == "bert" then return end
          assert.near(expected:loss(ids(), ids()):item(), model:loss(ids(), ids()):item(), 0.02)
          dt.manual_seed(1)
          assert.is_true(dt.equal(whole(model(ids())), whole(dt.models.from_config(config, options):eval()(ids()))))
        end)
      end
    end
  end

  if RANKS > 2 and not sampling.full then return end

  local function across(axis) return families.mesh(axis .. "=" .. RANKS) end

  for _, config in ipairs {CONFIGS[2], CONFIGS[4]} do
    it("generates the tokens that its logits favour: " .. config.model_type, function()
      dt.manual_seed(1)
      local model, text = dt.models.from_config(config, {quantize = "int8", mesh = across "tp"}):eval(), {5, 9, 70}
      for _, id in ipairs((model:generate(text, {max_new_tokens = 6, eos_token_id = {}}))) do text[#text + 1] = id end
      local logits = whole(model(dt.tensor({text}, {dtype = "int64"})))[0]
      for t = 3, #text - 1 do
        assert.near(logits[t - 1]:max():item(), logits[{t - 1, text[t + 1]}]:item(), 0.05)
      end
    end)
  end

  it("trains only with LoRA, whose gradients are those over the float weights #cpu", function()
    local folder = save(CONFIGS[2])
    local frozen = dt.models.from_pretrained(folder, {quantize = "int8"})
    expect.failure(function() frozen:forward_backward(ids(), ids()) end, "a quantized model is frozen", "lora")
    expect.failure(function() frozen:save_pretrained(folder) end, "cannot read a quantized model")
    local gradients, mesh = {}, across(RANKS == 2 and "pp" or RANKS == 3 and "tp" or "fsdp")
    for i, format in ipairs {false, "int8"} do
      dt.manual_seed(2)
      local model = dt.models.from_pretrained(folder, {quantize = format or nil, lora = {rank = 2}, mesh = mesh})
      model:forward_backward(ids(), ids())
      gradients[i] = model.layers:get(0).mlp.up_proj.lora_B.weight.grad:redistribute(dt.mesh(), {dt.Replicate()})
      model:save_adapter(files.shared_folder())
    end
    assert.is_true((gradients[1] - gradients[2]):norm():item() < 0.1 * gradients[1]:norm():item())
  end)

  it("keeps its LoRA in floats under dt.nn.quantize, and is never saved with weights missing", function()
    local folder = save(CONFIGS[2])
    local model = dt.models.from_pretrained(folder, {lora = {rank = 32}, mesh = across "dp"})
    local layer = dt.nn.quantize(model, "int8").layers:get(0).mlp.up_proj
    assert.same({"int8", true, true},
      {layer.codes.dtype, layer.lora_A.weight.requires_grad, layer.lora_B.weight.requires_grad})
    expect.failure(function() model:save_pretrained(folder) end, "cannot read a quantized model")
    dt.nn.quantize(layer.lora_A, "int8")
    expect.failure(function() model:save_adapter(folder) end, "up_proj.lora_A.weight in floats")
  end)

  it("refuses a model that has nothing to quantize", function()
    expect.failure(function() dt.models.from_config(with(CONFIGS[1], {n_embd = 6}), {quantize = "int8"}) end,
      "a multiple of 32")
    expect.failure(function() dt.models.from_config(CONFIGS[1], {quantize = true}) end, "quantize", "int4")
  end)

  it("loads a large matrix in slices, of which each rank reads only its part #cpu", function()
    local config = with(CONFIGS[2], {vocab_size = 66003, num_hidden_layers = 1})
    local folder, float_bytes = files.shared_folder(), 66003 * 64 * 4
    dt.scope(function() dt.models.from_config(config, {mesh = across "tp"}):save_pretrained(folder) end)
    local ballast = dt.empty({dt.memory_stats().peak - expect.live_bytes()}, {dtype = "uint8"})
    local before, read = dt.memory_stats().live, files.reads_so_far()
    local model = dt.models.from_pretrained(folder, {quantize = "int4", mesh = across "tp"})
    local share, slice = float_bytes / RANKS, 2 ^ 20 * (4 + 34 / 32)
    assert.near(share * 34 / 128, dt.memory_stats().live - before, 50000)
    assert.is_true(dt.memory_stats().peak - dt.memory_stats().live < 1.1 * slice)
    assert.is_true(files.reads_so_far() - read < share + 2 ^ 21)
    ballast:free()
    local stored = dt.safetensors.open(folder):read("model.embed_tokens.weight")
    assert.is_true(dt.equal(dt.quantize(stored, "int8"), whole(model.lm_head.codes)))
  end)
end)
