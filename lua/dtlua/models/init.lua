-- dt.models: published transformers, loaded into any layout. The first use of `dt.models` loads this library.

local Config = require "dtlua.models.config"
local Model = require "dtlua.models.model"
local arity = require "dtlua.base.arity"
local autograd = require "dtlua.autograd"
local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local files = require "dtlua.models.files"
local hub = require "dtlua.models.hub"
local json = require "dtlua.models.json"
local layout = require "dtlua.models.layout"
local lora = require "dtlua.models.lora"
local quantize = require "dtlua.nn.quantize"
local selection = require "dtlua.autograd.selection"
local shallow_copy = require "dtlua.base.shallow_copy"
local unordered = require "dtlua.base.unordered"
local weights = require "dtlua.models.weights"

---A kind of model, as its files describe it.
---@class dt.models.Family
---@field read fun(config: dt.models.Config): dt.models.Settings
---@field architecture string transformers' class
---@field classifier? string its class with a new classifier
---@field prefix string before the names of the weights, but for the head's
---@field names? table<string, string> the files' names for our layers, where they differ
---@field transposed? boolean whether the files have the blocks' matrices as [in, out]

---@class dt.models.LoadOptions
---@field mesh? dt.Mesh with axes named pp, dp, fsdp, ep, cp or tp; without one, the model is this rank's own
---@field dtype? dt.Dtype by default float32, whatever the files hold
---@field quantize? "int8"|"int4" stores the matrices in so many bits, and freezes the model but for LoRA
---@field revision? string a branch, tag or commit on the hub
---@field config? table fields that replace those of config.json
---@field num_labels? integer for a new classifier on an encoder
---@field lora? dt.models.LoraOptions
---@field recompute? boolean|{keep: any} whether backward runs each block again; or the options of `dt.recompute`
---@field sequence_parallel? boolean whether "tp" also cuts the sequence between layers
---@field reduce_dtype? dt.Dtype in which "tp" sends the terms of its sums
---@field fully_shard? table options for `dt.fully_shard`
---@field microbatches? integer parts of a batch for `forward_backward`; by default one for each stage
---@field schedule? "1f1b"|"gpipe"|"interleaved" of a pipeline
---@field stages? integer of a pipeline; by default one for each rank of "pp", or two if they are interleaved
---@field parallelize? fun(model: dt.models.Model) lays the model out, in place of `mesh`

---Where a model came from, which is what saving it needs.
---@class dtlua.models.Origin
---@field family dt.models.Family
---@field source? table of the hub
---@field name? string
---@field text string of config.json
---@field changes table<string, any> to that
---@field generation_text? string of generation_config.json
---@field generation table `model.generation_config` as it was at first

local OPTIONS = {"mesh", "dtype", "revision", "config", "num_labels", "lora", "recompute", "sequence_parallel",
  "fully_shard", "microbatches", "schedule", "parallelize", "reduce_dtype", "stages", "quantize"}
local MAX_LAYERS = 4096

local families = {}
for _, name in ipairs {"bert", "gpt2", "llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"} do
  families[name] = require("dtlua.models.families." .. name)
end

---@class dt.models
local models = {}

local function read_options(op, given)
  local options = shallow_copy(checks.options(op, given, OPTIONS))
  options.mesh = options.mesh ~= nil and layout.check_mesh(op, options.mesh) or nil
  options.dtype = checks.choice(op, "dtype", options.dtype or "float32", {"float32", "bfloat16", "float16", "float64"})
  if options.quantize ~= nil then checks.choice(op, "quantize", options.quantize, quantize.FORMATS) end
  options.config = shallow_copy(checks.typed(op, "config", options.config, "table", {}))
  options.schedule = checks.choice(op, "schedule", options.schedule or "1f1b", {"1f1b", "gpipe", "interleaved"})
  if checks.is_plain_table(options.recompute) then
    selection.read(checks.options(op .. ": recompute", options.recompute --[[@as table]], {"keep"}).keep)
  else
    checks.typed(op, "recompute", options.recompute, "boolean", false)
  end
  autograd.reduce_dtype_code(op, options.reduce_dtype)
  checks.typed(op, "sequence_parallel", options.sequence_parallel, "boolean", false)
  for _, name in ipairs {"microbatches", "num_labels", "stages"} do
    if options[name] ~= nil and checks.integer(op, name, options[name]) < 1 then
      errors.raise(op, "%s must be at least 1, got %d", name, options[name])
    end
  end
  local ranks = layout.size(options.mesh, "pp")
  if (options.stages or ranks) ~= ranks
    and (ranks == 1 or options.stages < ranks or options.schedule ~= "interleaved") then
    errors.raise(op, 'stages must be the %d ranks of "pp", or more with the schedule "interleaved"', ranks)
  end
  if options.parallelize ~= nil then checks.callable(op .. ": parallelize", options.parallelize) end
  if options.parallelize and (options.mesh or options.microbatches) then
    errors.raise(op, "takes parallelize or %s, not both", options.mesh and "a mesh" or "microbatches")
  elseif options.fully_shard ~= nil and not (options.mesh and layout.has(options.mesh, "fsdp")) then
    errors.raise(op, 'the option fully_shard needs a mesh with an axis "fsdp"')
  end
  return options
end

local function ask_for_classifier(changes, count, config, family)
  if not family.classifier then config:fail("num_labels is for encoders, and this is a %s", family.architecture) end
  changes.id2label, changes.label2id, changes.num_labels = {}, {}, config:get("num_labels") and count
  for id = 0, count - 1 do
    changes.id2label[tostring(id)], changes.label2id["LABEL_" .. id] = "LABEL_" .. id, id
  end
  if not tostring(config:table("architectures")[1]):find("Classification$") then
    changes.architectures = {family.classifier}
  end
end

---Gives the settings, and sets the origin's family and changes.
---@return dt.models.Settings
---@return dt.models.Config
local function read_config(origin, place, options)
  local config = Config.new(json.decode(origin.text, true) --[[@as table]], place)
  config.fields.model_type = options.config.model_type
  config:default {model_type = "gpt2"} -- the oldest files have none
  origin.family, origin.changes = config:choice("model_type", families), {}
  if options.num_labels then ask_for_classifier(origin.changes, options.num_labels, config, origin.family) end
  for name, value in unordered(options.config) do
    origin.changes[name] = value
  end
  for name, value in unordered(origin.changes) do
    config.fields[name] = value
  end
  for _, name in ipairs {"quantization_config", "pruned_heads", "per_layer_config"} do
    config:refuse(name)
  end
  local settings = origin.family.read(config)
  config:refuse("is_causal", not settings.bidirectional)
  local stages = layout.stage_count(options)
  if settings.layer_count > MAX_LAYERS then
    config:fail("a model can have at most %d layers, and this one has %d", MAX_LAYERS, settings.layer_count)
  elseif stages > settings.layer_count then
    config:fail("a pipeline of %d stages needs a layer for each, but the model has %d", stages, settings.layer_count)
  elseif layout.size(options.mesh, "ep") > 1 and not settings.experts then
    config:fail('the mesh has an axis "ep" for experts, but this model has none; use "dp" or "fsdp"')
  end
  return settings, config
end

-- As transformers does. Norms already start at 1, and LoRA has its own rule.
local function initialize(model, deviation)
  for name, parameter in model:named_parameters() do
    if name:find("%.bias$") then
      parameter:zero_()
    elseif parameter.ndim > 1 then
      parameter:normal_(0, deviation)
    end
  end
end

-- The head keeps 8 bits, because its errors go straight into the logits.
local function quantize_model(model, format, config)
  local count = quantize.layers(model, function(name, layer)
    return name == "lm_head" and "int8" or (name == "embed_tokens" or name:find("_proj$") or layer.router) and format
  end)
  if count == 0 then
    config:fail("quantize needs matrices whose width is a multiple of %d, and this model's is %d", quantize.SIDE,
      model.settings.width)
  end
  if not model.lora then model:requires_grad_(false) end
  if model.classifier then model.classifier:requires_grad_() end
  model.quantization = format
end

-- Under `deferred` a parameter gets memory only once it is laid out, and only for this rank's piece.
local function build(origin, settings, config, options, prepare, fill)
  return dt.nn.deferred(function()
    local model = require(settings.bidirectional and "dtlua.models.encoder" or "dtlua.models.decoder")(settings)
    dt.no_grad(initialize, model, settings.initializer_range)
    if prepare then prepare(model) end
    if options.lora ~= nil then
      lora.add(model, options.lora, function(name) return weights.stored_name(origin.family, name) end)
    end
    model.origin, model.config = origin, config:to_table()
    origin.generation = json.decode(origin.generation_text or "{}") --[[@as table]]
    origin.generation.eos_token_id = origin.generation.eos_token_id or model.config.eos_token_id
    model.generation_config = json.decode(json.encode(origin.generation)) --[[@as table]]
    model:to(options.dtype)
    if options.quantize then quantize_model(model, options.quantize, config) end
    Model.spread(model, options)
    if fill then fill(model) end
    return model
  end)
end

---Loads a model from a folder or from the Hugging Face hub. Each rank reads only its own part of the weights. The
---model is in eval mode.
---@param name string a folder, or a name such as "openai-community/gpt2"
---@param opts? dt.models.LoadOptions
---@return dt.models.Model
function models.from_pretrained(name, opts)
  local options = read_options("from_pretrained", opts)
  local source = hub.open(checks.typed("from_pretrained", "the name", name, "string"), {revision = options.revision})
  local path, generation_path = source:file("config.json"), source:optional_file("generation_config.json")
  local origin = {
    name = name, source = source, text = select(2, files.read_json(path)),
    generation_text = generation_path and select(2, files.read_json(generation_path)),
  }
  local settings, config = read_config(origin, path, options)
  local stored = weights.open(origin.family, source:weights())
  if settings.tied and stored:has_own_head(options.mesh) then
    settings.tied, origin.changes.tie_word_embeddings, config.fields.tie_word_embeddings = false, false, false
  end
  local function drop_pooler(model) -- a model that was saved for masked words has none
    if not (settings.head or stored:find("pooler.weight")) then model.pooler = nil end
  end
  local function is_new(parameter)
    return parameter:find("%.lora_[AB]%.") or options.num_labels
      and (parameter:find("^classifier%.") or (parameter:find("^pooler%.") and not stored:find(parameter)))
  end
  return build(origin, settings, config, options, drop_pooler, function(model) stored:load(model, is_new) end):eval()
end

---Makes a model with random weights, which are the same in every layout.
---@param config table|string the fields of a config.json, or a folder or hub name that has one
---@param opts? dt.models.LoadOptions
---@return dt.models.Model
function models.from_config(config, opts)
  local options, origin, place = read_options("from_config", opts), {}, "from_config"
  if type(config) == "string" then
    origin.name, origin.source = config, hub.open(config, {revision = options.revision})
    place = origin.source:file("config.json")
    origin.text = select(2, files.read_json(place))
  else
    origin.text = json.encode(checks.typed("from_config", "the config", config, "table"))
  end
  local settings, read = read_config(origin, place, options)
  return build(origin, settings, read, options)
end

---Adds a family of models.
---@param model_type string as config.json has it
---@param family dt.models.Family
function models.register(model_type, family)
  checks.options("register", checks.typed("register", "the family", family, "table"),
    {"read", "architecture", "classifier", "prefix", "names", "transposed"})
  checks.callable("register: read", family.read)
  checks.typed("register", "architecture", family.architecture, "string")
  checks.typed("register", "prefix", family.prefix, "string")
  families[checks.typed("register", "the model_type", model_type, "string")] = family
end

---The family of a `model_type`, from which another can start.
---@param model_type string
---@return dt.models.Family
function models.family(model_type)
  return Config.new({model_type = model_type}, "family"):choice("model_type", families)
end

arity.enforce(models)

models.KVCache = require "dtlua.models.cache"
models.Tokenizer = require "dtlua.models.tokenizer"

return models
