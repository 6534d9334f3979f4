-- What decoders and encoders share: running the blocks, whole or as the stages of a pipeline, and the loss.

local autograd = require "dtlua.autograd"
local block = require "dtlua.models.block"
local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local hooks = require "dtlua.nn.hooks"
local inputs = require "dtlua.models.inputs"
local layout = require "dtlua.models.layout"
local shallow_copy = require "dtlua.base.shallow_copy"
local nn = dt.nn

---A transformer from `dt.models`. It is a module, which is called as `model(ids [, options])`.
---@class dt.models.Model: dtlua.nn.Module
---@field config table the fields of its config.json
---@field generation_config table those of its generation_config.json
---@field mesh dt.Mesh? that it was loaded onto
---@field quantization ("int8"|"int4")? the format that it was loaded in
local Model = nn.Module:extend("Model")

-- A subclass lists its layers around the blocks in BEFORE and AFTER. Its functions `embed` and `predict` run those, for
-- a stage that holds them, and `targets` turns labels into what `predict` compares with.

Model.IGNORED = -100

---@param settings dt.models.Settings
function Model:init(settings)
  self.settings, self.is_last = settings, true
  self.layers = nn.ModuleList()
  for layer = 0, settings.layer_count - 1 do
    self.layers:append(block.Block(settings, layer))
  end
end

-- A stage has some of a model's layers, under the same names. Without a pipeline the model is its own only stage.
local function run(stage, x, given)
  x = stage.embed_tokens and stage.embed(stage, x, given) or x
  local rope, for_blocks = stage.settings.rope, given
  if rope and rope.frequencies then -- not a buffer, which a cast of the model would round
    for_blocks = shallow_copy(given)
    for_blocks.frequencies = dt.tensor(rope.frequencies, {dtype = "float64", mesh = x.mesh, device = x.device})
  end
  -- A scope frees a block's temporaries at once, so the peak does not depend on when garbage is collected.
  local through = hooks.any_from_user and hooks.apply or dt.scope
  local recompute = not given.cache and stage.recompute
  for _, layer in ipairs(stage.layers:children()) do
    x = recompute and through(dt.recompute, recompute, layer, x, for_blocks) or through(layer, x, for_blocks)
  end
  if stage.is_last then return stage.predict(stage, x, given) end
  return x, given
end

local Stage = nn.Module:extend("Stage")
Stage.forward = run

function Stage:init(model, index, count)
  self.settings, self.embed, self.predict, self.recompute = model.settings, model.embed, model.predict, model.recompute
  self.is_last = index == count - 1
  for _, name in ipairs(index == 0 and model.BEFORE or {}) do
    self[name] = model[name]
  end
  local layers = model.layers:children()
  self.layers = nn.ModuleList {unpack(layers, math.ceil(index * #layers / count) + 1,
    math.ceil((index + 1) * #layers / count))}
  for _, name in ipairs(self.is_last and model.AFTER or {}) do
    self[name] = model[name]
  end
end

-- Labels that are all ignored give 0, and not NaN. Float labels are values, of which none is ignored.
local function mean_loss(losses, labels)
  if labels.dtype:find("float") then return losses:sum() / labels:numel() end
  return losses:sum() / labels:ne(Model.IGNORED):sum():clamp(1)
end

---Lays a new model out on a mesh, as a pipeline if that has "pp" or if there are to be several micro-batches.
---@param model dt.models.Model
---@param options dt.models.LoadOptions
function Model.spread(model, options)
  local mesh, ranks = options.mesh, layout.size(options.mesh, "pp")
  model.mesh, model.recompute = mesh, options.recompute == true and {} or options.recompute
  if options.parallelize then return options.parallelize(model) end
  if ranks == 1 and (options.microbatches or 1) == 1 then
    return mesh and layout.spread(model, mesh, options)
  end
  local stages, count = {}, layout.stage_count(options)
  for index = 0, count - 1 do
    local stage = Stage(model, index, count)
    stages[index + 1], stage.mesh = stage, ranks > 1 and mesh --[[@as dt.Mesh]]:select("pp", index % ranks) or mesh
    if mesh then layout.spread(stage, stage.mesh, options) end
  end
  local pipeline = dt.pipeline(stages,
    {microbatches = options.microbatches, schedule = options.schedule, loss = mean_loss})
  function model.pipeline() return pipeline end -- in a field it would become a child
end

local function on_mesh(mesh, x, pooled)
  return layout.move(x, mesh), pooled and layout.move(pooled, mesh)
end

-- A pipeline's stages run in turn here, on the whole batch.
local function call(model, x, given)
  if not model.pipeline then return run(model, x, given) end
  local rest
  for _, stage in ipairs(model.pipeline():children()) do
    x, rest = stage(layout.move(x, stage.mesh), inputs.move(given, stage.mesh))
  end
  return on_mesh(model.mesh, x, rest)
end

-- How `loss` passes its labels through a call of the module, during which fully sharded parameters are gathered.
local Labelled = {}

---A decoder's logits, or an encoder's outputs. Call it as `model(ids [, options])`.
---@param ids dt.Tensor [batch, time]
---@param options? dt.models.CallOptions
---@return dt.Tensor
function Model:forward(ids, options, ...)
  if debug.getmetatable(options) == Labelled then return call(self, ids, options --[[@as table]].given) end
  checks.no_more("forward", ...)
  local cut_ids, given = inputs.prepare("forward", self, ids, options)
  if not given.cache then return call(self, cut_ids, given) end
  local logits = dt.no_grad(call, self, cut_ids, given) -- or the cache would keep the tape of every call alive
  given.cache:advance(ids:size(1))
  return logits
end

local function prepare_loss(op, model, ids, labels, options)
  if not dt.is_tensor(labels) then errors.raise(op, "labels must be a tensor, not %s", checks.describe(labels)) end
  return inputs.prepare(op, model, ids, options, labels)
end

local function whole_loss(model, ids, given)
  given.reduction = "sum"
  local through = hooks.any_from_user and hooks.apply or dt.scope -- so that backward can free what lay between blocks
  return mean_loss(through(model, ids, setmetatable({given = given}, Labelled)), given.labels)
end

---The mean loss over the labels that are not -100. A decoder's labels are the ids themselves: it shifts them.
---@param ids dt.Tensor [batch, time]
---@param labels dt.Tensor
---@param options? dt.models.CallOptions
---@return dt.Tensor loss
function Model:loss(ids, labels, options)
  return whole_loss(self, prepare_loss("loss", self, ids, labels, options))
end

---Computes `loss` and adds to the parameters' gradients, or under `dt.no_grad` only the first. In a pipeline, this is
---the call in which the stages work at the same time.
---@param ids dt.Tensor [batch, time]
---@param labels dt.Tensor
---@param options? dt.models.CallOptions
---@return dt.Tensor loss detached
function Model:forward_backward(ids, labels, options)
  if self.quantization and not (self.lora or self.classifier) and autograd.is_recording() then
    errors.raise("forward_backward", "a quantized model is frozen; to train it, load it with {lora = {rank = 8}} too")
  end
  local cut_ids, given = prepare_loss("forward_backward", self, ids, labels, options)
  if self.pipeline then
    given.reduction = "none"
    return self.pipeline():step({cut_ids, given}, given.labels)
  end
  local loss = whole_loss(self, cut_ids, given)
  if loss.requires_grad then loss:backward() end
  return loss:detach()
end

---Writes the model and its tokenizer as transformers does, with any LoRA merged in. Every rank of its mesh calls this.
---@param folder string
---@param options? dt.models.SaveOptions
function Model:save_pretrained(folder, options)
  require("dtlua.models.saving").model(self, folder, options)
end

---Writes the LoRA matrices alone, as an adapter for PEFT. Every rank of the model's mesh calls this.
---@param folder string
function Model:save_adapter(folder)
  require("dtlua.models.saving").adapter(self, folder)
end

return Model
