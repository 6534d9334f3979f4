-- Writes a tiny GPT-2 or Llama as a Hugging Face folder. Its weights come from a formula, which the record.py
-- beside its fixtures also gave to transformers to record what the model must say.

local cjson = require "cjson"
local ffi = require "ffi"
local job = require "spec.support.job"

-- Multiples of 1/256 with at most seven significant bits, which both half types hold exactly.
local function values(name, count)
  local state, list = 1, {}
  for i = 1, #name do
    state = (state * 131 + name:byte(i)) % 2147483647
  end
  for i = 1, count do
    state = state * 48271 % 2147483647
    list[i] = (state % 255 - 127) / 256
    if name:match("ln_.*weight$") or name:match("norm%.weight$") then list[i] = math.floor(list[i] * 8) / 8 + 1 end
  end
  return list
end

local function encode(list, dtype)
  if dtype == "F32" then return ffi.string(ffi.new("float[?]", #list, list), 4 * #list) end
  local fraction_bits = dtype == "F16" and 10 or 7
  local bias = dtype == "F16" and 15 or 127
  local words = ffi.new("uint16_t[?]", #list)
  for i, value in ipairs(list) do
    if value ~= 0 then
      local fraction, exponent = math.frexp(math.abs(value))
      local magnitude = (exponent - 1 + bias + (fraction * 2 - 1)) * 2 ^ fraction_bits
      words[i - 1] = (value < 0 and 0x8000 or 0) + magnitude
    end
  end
  return ffi.string(words, 2 * #list)
end

-- The names and shapes of the stored tensors, as transformers writes them.
local list_tensors = {}

function list_tensors.gpt2(config)
  local width, inner, tensors = config.n_embd, config.n_inner or 4 * config.n_embd, {}
  local function add(name, shape, bias)
    table.insert(tensors, {name = name .. ".weight", shape = shape})
    if bias then table.insert(tensors, {name = name .. ".bias", shape = {shape[#shape]}}) end
  end
  add("wte", {config.vocab_size, width})
  add("wpe", {config.n_positions, width})
  for layer = 0, config.n_layer - 1 do
    local prefix = "h." .. layer .. "."
    add(prefix .. "ln_1", {width}, true)
    add(prefix .. "attn.c_attn", {width, 3 * width}, true)
    add(prefix .. "attn.c_proj", {width, width}, true)
    add(prefix .. "ln_2", {width}, true)
    add(prefix .. "mlp.c_fc", {width, inner}, true)
    add(prefix .. "mlp.c_proj", {inner, width}, true)
    table.insert(tensors, {name = prefix .. "attn.bias", shape = {1, 1, 2, 2}}) -- a mask, to be skipped
  end
  add("ln_f", {width}, true)
  if config.tie_word_embeddings == false then add("lm_head", {config.vocab_size, width}) end
  return tensors
end

function list_tensors.llama(config)
  local width, inner, tensors = config.hidden_size, config.intermediate_size, {}
  local head_dim = config.head_dim or width / config.num_attention_heads
  local queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
  local function add(name, shape, bias)
    table.insert(tensors, {name = name .. ".weight", shape = shape})
    if bias then table.insert(tensors, {name = name .. ".bias", shape = {shape[1]}}) end
  end
  add("embed_tokens", {config.vocab_size, width})
  for layer = 0, config.num_hidden_layers - 1 do
    local prefix = "layers." .. layer .. "."
    add(prefix .. "input_layernorm", {width})
    add(prefix .. "self_attn.q_proj", {queries, width}, config.attention_bias)
    add(prefix .. "self_attn.k_proj", {keys, width}, config.attention_bias)
    add(prefix .. "self_attn.v_proj", {keys, width}, config.attention_bias)
    add(prefix .. "self_attn.o_proj", {width, queries}, config.attention_bias)
    add(prefix .. "post_attention_layernorm", {width})
    add(prefix .. "mlp.gate_proj", {inner, width}, config.mlp_bias)
    add(prefix .. "mlp.up_proj", {inner, width}, config.mlp_bias)
    add(prefix .. "mlp.down_proj", {width, inner}, config.mlp_bias)
  end
  add("norm", {width})
  if not config.tie_word_embeddings then add("lm_head", {config.vocab_size, width}) end
  return tensors
end

local function write_safetensors(path, tensors, dtype)
  local header, blocks, offset = {}, {}, 0
  for i, tensor in ipairs(tensors) do
    local count = 1
    for _, size in ipairs(tensor.shape) do
      count = count * size
    end
    blocks[i] = encode(values(tensor.name, count), dtype)
    header[tensor.stored_name] = {
      dtype = dtype, shape = tensor.shape, data_offsets = {offset, offset + #blocks[i]},
    }
    offset = offset + #blocks[i]
  end
  local text = cjson.encode(header)
  job.write_file(path, ffi.string(ffi.new("uint64_t[1]", #text), 8) .. text .. table.concat(blocks))
end

---Writes the model and returns its folder. Options: `folder`; `config`, settings to change; `dtype`, as
---safetensors names it; `prefix` for the names; `shards`, how many files; `omit`, a tensor to leave out.
local function make(tiny, options)
  options = options or {}
  local folder, config = options.folder or job.temp_dir(), {}
  os.execute("mkdir -p " .. job.quote(folder))
  for _, settings in ipairs {tiny.recorded.config, options.config or {}} do
    for name, value in pairs(settings) do
      config[name] = value
    end
  end
  job.write_file(folder .. "/config.json", cjson.encode(config))
  job.write_file(folder .. "/tokenizer.json", job.read_file(tiny.fixtures .. "tiny_tokenizer.json"))

  local shards, contents, weight_map = options.shards, {}, {}
  for i, tensor in ipairs(list_tensors[tiny.recorded.config.model_type](config)) do
    local file = shards and ("model-%05d-of-%05d.safetensors"):format(i % shards + 1, shards)
      or "model.safetensors"
    tensor.stored_name = (not tensor.name:match("^lm_head") and options.prefix or "") .. tensor.name
    if tensor.name ~= options.omit then
      contents[file] = contents[file] or {}
      table.insert(contents[file], tensor)
      weight_map[tensor.stored_name] = file
    end
  end
  for file, tensors in pairs(contents) do
    write_safetensors(folder .. "/" .. file, tensors, options.dtype or "F32")
  end
  if shards then
    job.write_file(folder .. "/model.safetensors.index.json", cjson.encode {weight_map = weight_map})
  end
  return folder
end

local function family(name)
  local tiny = {fixtures = job.root .. "/spec/fixtures/" .. name .. "/"}
  tiny.recorded = cjson.decode(job.read_file(tiny.fixtures .. "tiny.json"))
  function tiny.make(options) return make(tiny, options) end
  return tiny
end

return {gpt2 = family "gpt2", llama = family "llama"}
