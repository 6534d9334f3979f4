-- Writing a model as transformers does, and its LoRA matrices as PEFT does.

local checks = require "dtlua.base.checks"
local dry_run = require "dtlua.base.dry_run"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local files = require "dtlua.models.files"
local first_rank = require "dtlua.models.first_rank"
local json = require "dtlua.models.json"
local lora = require "dtlua.models.lora"
local shallow_copy = require "dtlua.base.shallow_copy"
local system = require "dtlua.cli.system"
local tokenizer_files = require "dtlua.models.tokenizer.pretrained"
local unordered = require "dtlua.base.unordered"
local weights = require "dtlua.models.weights"

---@class dt.models.SaveOptions
---@field dtype? dt.Dtype by default the model's
---@field max_shard_size? integer the most bytes in a file, unless one tensor has more; by default 5e9

local OP = "save_pretrained"
local BYTES = {float16 = 2, bfloat16 = 2, float32 = 4, float64 = 8}
local METADATA = {metadata = {format = "pt"}}
local STAGING = "/.dtlua-saving"

local saving = {}

local function cuts_experts(parameter)
  for _, placement in ipairs(parameter.placements or {}) do
    if placement.dim == 0 then return true end
  end
  return false
end

-- Selecting from a cut dim gives the expert to every rank, and a file's worth of those would be most of the model.
local function select_expert(parameter, expert)
  local value, rows = parameter:select(0, expert), {}
  if not cuts_experts(parameter) then return value end
  for axis = 1, value.mesh.ndim do
    rows[axis] = dt.Shard(0)
  end
  return value:redistribute(rows)
end

-- What the files will hold: for each tensor its name, its number of elements, a function that makes it, and whether
-- that takes new memory.
local function list_tensors(model)
  local family, tensors, changed = model.origin.family, {}, {}
  local prefix = model.settings.bidirectional and not model.settings.head and "" or nil
  for name, module in model:named_modules() do
    changed[name .. ".weight"] = module.lora_A and module
  end
  for name, parameter in model:named_parameters() do
    local stored = weights.stored_name(family, name, prefix)
    for expert = 0, parameter.ndim == 3 and parameter:size(0) - 1 or -1 do
      tensors[#tensors + 1] = {
        name = stored:gsub("%*", expert), count = parameter:numel() / parameter:size(0),
        make = function() return select_expert(parameter, expert) end, is_new = cuts_experts(parameter),
      }
    end
    if parameter.ndim < 3 and not name:find("%.lora_[AB]%.") then
      tensors[#tensors + 1] = {name = stored, count = parameter:numel(), is_new = changed[name], make = function()
        local value = changed[name] and lora.merged_weight(changed[name]) or parameter
        return weights.is_transposed(family, name) and value:transpose(0, 1) or value
      end}
    end
  end
  return tensors
end

local function cut_into_shards(tensors, element_bytes, most)
  local shards, room, total = {}, 0, 0
  for _, tensor in ipairs(tensors) do
    local bytes = tensor.count * element_bytes
    if bytes > room then shards[#shards + 1], room = {}, most end
    table.insert(shards[#shards], tensor)
    room, total = room - bytes, total + bytes
  end
  return shards, total
end

-- New tensors wait for their file on the CPU, since a GPU that could train the model may have no room for them.
local function write_shard(path, shard, dtype)
  local values = {}
  for _, tensor in ipairs(shard) do
    values[tensor.name] = dt.scope(function()
      local value = tensor.make()
      return (tensor.is_new or value.dtype ~= dtype) and value:to(dtype):to("cpu") or value
    end)
  end
  dt.safetensors.save(path, values, METADATA)
end

-- The text of generation_config.json with what the user has changed since, or nil if there is nothing to write.
local function generation_text(model)
  local origin, now, changes = model.origin, model.generation_config, nil
  for _, config in ipairs {origin.generation, now} do
    for name in unordered(config) do
      if json.encode {origin.generation[name]} ~= json.encode {now[name]} then
        changes = changes or {eos_token_id = now.eos_token_id} -- which may have come from config.json
        changes[name] = now[name] == nil and json.removed or now[name]
      end
    end
  end
  return changes and json.update(origin.generation_text or "{}", changes) or origin.generation_text
end

local function write_config(model, folder, dtype)
  local origin = model.origin
  local changes = shallow_copy(origin.changes)
  changes.dtype, changes.torch_dtype, changes.model_type = dtype, dtype, model.config.model_type
  if not model.settings.head then changes.architectures = {origin.family.architecture} end
  files.write(folder .. "/config.json", files.update_json(origin.text, changes))
  local generation = generation_text(model)
  if generation then files.write(folder .. "/generation_config.json", generation) end
end

-- Says whether the source has a tokenizer.
local function copy_tokenizer(source, folder)
  local found = false
  for _, name in ipairs(source:optional_file "tokenizer.json" and tokenizer_files.FILES or tokenizer_files.ALL_FILES) do
    local path = source:optional_file(name)
    if path then files.copy(path, folder .. "/" .. name) end
    found = found or path ~= nil
  end
  return found
end

-- A mix of an old model's files with the new ones would load. Those that are about to be replaced stay until then.
local function remove_old_files(folder, staging, has_tokenizer)
  local is_old = {["model.safetensors"] = true, ["model.safetensors.index.json"] = true,
    ["generation_config.json"] = true}
  for _, name in ipairs(has_tokenizer and tokenizer_files.FILES or {}) do
    is_old[name] = true
  end
  for _, name in ipairs(files.list(folder)) do
    if name:find("^model%-%d+%-of%-%d+%.safetensors$") or is_old[name] and not files.exists(staging .. "/" .. name) then
      assert(os.remove(folder .. "/" .. name))
    end
  end
end

-- Everything is written beside the folder's old files first, so a save that fails leaves those whole.
local function save_staged(op, model, folder, write_weights, write_rest)
  if checks.typed(op, "the folder", folder, "string") == "" then errors.raise(op, "the folder's name is empty") end
  if dry_run.assumes "the model was not written" then return end
  local staging, mesh = folder .. STAGING, model.mesh or model:parameters()[1].mesh
  first_rank(mesh, function()
    files.remove_folder(staging)
    files.make_folder(staging)
  end)
  dt.no_grad(write_weights, staging)
  first_rank(mesh, function()
    write_rest(staging)
    for _, name in ipairs(files.list(staging)) do
      files.rename(staging .. "/" .. name, folder .. "/" .. name)
    end
    files.remove_folder(staging)
  end)
end

---@param model dt.models.Model
---@param folder string
---@param opts? dt.models.SaveOptions
function saving.model(model, folder, opts)
  local options = checks.options(OP, opts, {"dtype", "max_shard_size"})
  fields.walk(OP, model, function(_, _, state)
    if state.quantized then
      errors.raise(OP, "transformers cannot read a quantized model; use %sdt.checkpoint.save",
        model.lora and "save_adapter or " or "")
    end
  end)
  local dtype = checks.choice(OP, "dtype", options.dtype or model.embed_tokens.weight.dtype,
    {"float32", "bfloat16", "float16", "float64"})
  local most = checks.integer(OP, "max_shard_size", options.max_shard_size or 5e9)
  local shards, total = cut_into_shards(list_tensors(model), BYTES[dtype], most)
  local file_of = {}
  save_staged(OP, model, folder, function(staging)
    for i, shard in ipairs(shards) do
      local file = #shards == 1 and "model.safetensors" or ("model-%05d-of-%05d.safetensors"):format(i, #shards)
      dt.scope(write_shard, staging .. "/" .. file, shard, dtype)
      for _, tensor in ipairs(shard) do
        file_of[tensor.name] = file
      end
    end
  end, function(staging)
    if #shards > 1 then
      files.write_json(staging .. "/model.safetensors.index.json",
        {metadata = {total_size = total}, weight_map = file_of})
    end
    write_config(model, staging, dtype)
    local source = not tokenizer_files.was_written_to(folder) and model.origin.source
    remove_old_files(folder, staging, source and copy_tokenizer(source, staging))
  end)
end

local TASKS = {sequence = "SEQ_CLS", token = "TOKEN_CLS"}

---@param model dt.models.Model
---@param folder string
function saving.adapter(model, folder)
  local settings = model.lora or errors.raise("save_adapter", "the model has no LoRA; load it with {lora = {rank = 8}}")
  local parameters, values, targets, head = model:state_dict(), {}, {}, model.settings.head
  local function add(stored, name)
    values["base_model.model." .. stored] = parameters[name]
      or errors.raise("save_adapter", "PEFT needs %s in floats, but it is quantized; use dt.checkpoint.save", name)
  end
  for i, layer in ipairs(settings.layers) do
    targets[i] = model.settings.bidirectional and not head and layer.stored:sub(#model.origin.family.prefix + 1)
      or layer.stored
    for _, matrix in ipairs {".lora_A.weight", ".lora_B.weight"} do
      add(targets[i] .. matrix, layer.name .. matrix)
    end
  end
  for _, name in ipairs(head and {"classifier.weight", "classifier.bias"} or {}) do
    add(name, name)
  end
  local source = model.origin.source
  local base = source and not source.remote and system.resolve(source.folder) or model.origin.name
  save_staged("save_adapter", model, folder, function(staging)
    dt.safetensors.save(staging .. "/adapter_model.safetensors", values, METADATA)
  end, function(staging)
    files.write_json(staging .. "/adapter_config.json", {
      peft_type = "LORA",
      task_type = TASKS[head] or model.settings.bidirectional and "FEATURE_EXTRACTION" or "CAUSAL_LM",
      base_model_name_or_path = base, revision = source and source.commit,
      r = settings.rank, lora_alpha = settings.alpha, lora_dropout = settings.dropout, bias = "none",
      target_modules = targets, fan_in_fan_out = model.origin.family.transposed == true,
    })
  end)
end

return saving
