-- Builds a sharded model from a Hugging Face folder, reading only this rank's piece of each weight.

local configs = require "lib.configs"
local dt = require "dtlua"

local pretrained = {}

-- By model_type: the class, what a file may put before its names, and the weight that the head may be tied to.
local FAMILIES = {
  gpt2 = {class = require "lib.gpt2", prefix = "^transformer%.", embedding = "wte.weight"},
  llama = {class = require "lib.llama", prefix = "^model%.", embedding = "embed_tokens.weight"},
}

local function fail(format, ...)
  error(format:format(...), 0)
end

local function transpose_placement(placement)
  if not placement.dim then return placement end
  if placement.split_factor then return dt.StridedShard(1 - placement.dim, placement.split_factor) end
  return dt.Shard(1 - placement.dim)
end

local function load_parameter(file, name, parameter)
  local shape, placements = parameter.shape, parameter.placements
  -- The four projections of a GPT-2 block are stored as [in, out], the transpose of a Linear's weight.
  local transposed = name:match("%.c_%a+%.weight$")
  if transposed then shape, placements = {shape[2], shape[1]}, {transpose_placement(placements[1])} end
  local found, needed = table.concat(file:info(name).shape, " x "), table.concat(shape, " x ")
  if found ~= needed then fail("the weight %s is %s, but config.json makes it %s", name, found, needed) end
  local value = file:read(name, {mesh = parameter.mesh, placements = placements, dtype = parameter.dtype})
  parameter:copy_(transposed and value:transpose(0, 1) or value)
end

---The model in a folder, sharded over a 1-D mesh (by default, all ranks), in a dtype (by default, float32).
function pretrained.load(folder, mesh, dtype)
  local config = configs.read(folder .. "/config.json")
  local family, file = FAMILIES[config.model_type], dt.safetensors.open(folder)
  local stored_names = {}
  for _, name in ipairs(file:names()) do
    stored_names[name:gsub(family.prefix, "")] = name
  end
  if config.tie_word_embeddings then
    stored_names[family.embedding] = stored_names[family.embedding] or stored_names["lm_head.weight"]
  end
  -- Under `deferred`, a parameter gets memory when its piece is copied in, and draws no random values.
  return dt.nn.deferred(function()
    local model = family.class(config):to(dtype or "float32"):parallelize(mesh or dt.mesh())
    for name, parameter in model:named_parameters() do
      local stored_name = stored_names[name] or fail("the weights in %s have no %s", folder, name)
      dt.scope(load_parameter, file, stored_name, parameter)
    end
    file:close()
    return model:eval()
  end)
end

return pretrained
