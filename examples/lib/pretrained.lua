-- Builds a sharded GPT-2 from a Hugging Face folder, reading only this rank's piece of each weight.

local GPT2 = require "lib.gpt2"
local dt = require "dtlua"
local files = require "lib.files"

local pretrained = {}

-- What transformers assumes for a setting that config.json leaves out.
local DEFAULTS = {
  vocab_size = 50257, n_positions = 1024, n_embd = 768, n_layer = 12, n_head = 12, eos_token_id = 50256,
  activation_function = "gelu_new", layer_norm_epsilon = 1e-5, tie_word_embeddings = true,
  scale_attn_weights = true, scale_attn_by_inverse_layer_idx = false,
}

local function fail(format, ...)
  error(format:format(...), 0)
end

---The checked settings in a config.json, with defaults filled in. `end_ids` is the set that ends a text.
function pretrained.read_config(path)
  local config = files.read_json(path)
  if (config.model_type or "gpt2") ~= "gpt2" then
    fail('%s describes a "%s" model; only "gpt2" is supported', path, config.model_type)
  end
  for name, default in pairs(DEFAULTS) do
    if config[name] == nil then config[name] = default end
    if type(config[name]) ~= type(default) and name ~= "eos_token_id" then
      fail("%s: %s must be a %s, got a %s", path, name, type(default), type(config[name]))
    end
  end
  config.n_inner = config.n_inner or 4 * config.n_embd
  for _, name in ipairs {"vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner"} do
    local size = config[name]
    if type(size) ~= "number" or size < 1 or size % 1 ~= 0 then
      fail("%s: %s must be a positive whole number, got %s", path, name, size)
    end
  end
  if config.n_embd % config.n_head ~= 0 then
    fail("%s: n_head (%d) must divide n_embd (%d)", path, config.n_head, config.n_embd)
  end
  if not GPT2.ACTIVATIONS[config.activation_function] then
    fail('%s: the activation_function "%s" is not supported', path, config.activation_function)
  end
  config.end_ids = {}
  local ends = config.eos_token_id
  for _, id in ipairs(type(ends) == "table" and ends or {ends}) do
    config.end_ids[id] = true
  end
  return config
end

local function transpose_placement(placement)
  if not placement.dim then return placement end
  if placement.split_factor then return dt.StridedShard(1 - placement.dim, placement.split_factor) end
  return dt.Shard(1 - placement.dim)
end

local function load_parameter(file, name, parameter)
  local shape, placements = parameter.shape, parameter.placements
  -- The four projections of a block are stored as [in, out], the transpose of a Linear's weight.
  local transposed = name:match("%.c_%a+%.weight$")
  if transposed then shape, placements = {shape[2], shape[1]}, {transpose_placement(placements[1])} end
  local found, needed = table.concat(file:info(name).shape, " x "), table.concat(shape, " x ")
  if found ~= needed then fail("the weight %s is %s, but config.json makes it %s", name, found, needed) end
  local value = file:read(name, {mesh = parameter.mesh, placements = placements, dtype = parameter.dtype})
  parameter:copy_(transposed and value:transpose(0, 1) or value)
end

---The model in a folder, in float32, sharded over a 1-D mesh (by default, all ranks).
function pretrained.load(folder, mesh)
  local config = pretrained.read_config(folder .. "/config.json")
  local file = dt.safetensors.open(folder)
  local stored_names = {}
  for _, name in ipairs(file:names()) do
    stored_names[name:gsub("^transformer%.", "")] = name
  end
  if config.tie_word_embeddings then
    stored_names["wte.weight"] = stored_names["wte.weight"] or stored_names["lm_head.weight"]
  end
  -- Under `deferred`, a parameter gets memory when its piece is copied in, and draws no random values.
  return dt.nn.deferred(function()
    local model = dt.parallelize(GPT2(config), mesh, GPT2.PLAN)
    for name, parameter in model:named_parameters() do
      local stored_name = stored_names[name] or fail("the weights in %s have no %s", folder, name)
      dt.scope(load_parameter, file, stored_name, parameter)
    end
    file:close()
    return model:eval()
  end)
end

return pretrained
