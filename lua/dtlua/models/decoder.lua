-- A causal language model: what comes before and after the blocks.

local Model = require "dtlua.models.model"
local block = require "dtlua.models.block"
local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local generation = require "dtlua.models.generation"
local layout = require "dtlua.models.layout"
local nn = dt.nn

---A causal language model. A call gives the logits [batch, time, vocabulary] of the token after each of its ids.
---@class dt.models.Decoder: dt.models.Model
local Decoder = Model:extend("Decoder")

Decoder.BEFORE, Decoder.AFTER = {"embed_tokens", "embed_positions"}, {"norm", "lm_head"}

---@param settings dt.models.Settings
function Decoder:init(settings)
  self.embed_tokens = nn.Embedding(settings.vocab_size, settings.width, {padding_idx = settings.padding_id})
  self.embed_positions = not settings.rope and nn.Embedding(settings.context, settings.width) or nil
  Model.init(self, settings)
  self.norm = block.norm(settings)
  self.lm_head = nn.Linear(settings.width, settings.vocab_size, {bias = false})
  if settings.tied then self.lm_head.weight = self.embed_tokens.weight end
end

---@param stage dtlua.nn.Module
---@param ids dt.Tensor
---@param inputs dtlua.models.Inputs
---@return dt.Tensor
function Decoder.embed(stage, ids, inputs)
  local x = stage.embed_tokens(ids)
  x = stage.embed_positions and x + stage.embed_positions(inputs.position_ids) or x
  return block.dropout(x, stage.settings.embedding_dropout, stage.embed_tokens.training)
end

---@param stage dtlua.nn.Module
---@param x dt.Tensor
---@param inputs dtlua.models.Inputs
---@return dt.Tensor
function Decoder.predict(stage, x, inputs)
  local kept, weight = inputs.logits_to_keep, stage.lm_head.weight or stage.lm_head.codes
  x = stage.norm(kept and kept < x:size(1) and x:slice(1, x:size(1) - kept, x:size(1)) or x)
  x = layout.move(x, weight.mesh) -- a tied head lies with the first stage of a pipeline
  if not inputs.labels then return stage.lm_head(x) end
  local labels, options = layout.move(inputs.labels, weight.mesh), {reduction = inputs.reduction}
  if stage.lm_head.codes then return dt.cross_entropy(stage.lm_head(x):to("float32"), labels, options) end
  return dt.linear_cross_entropy(x, weight, labels, options)
end

---What each position must predict: the label of the next, unless that begins another document.
---@param labels dt.Tensor
---@param starts? dt.Tensor whether each token begins a document
---@return dt.Tensor
function Decoder.targets(labels, starts)
  labels = starts and labels:masked_fill(starts, Model.IGNORED) or labels
  local last = dt.full_like(labels:slice(1, 0, 1), Model.IGNORED)
  return dt.cat({labels:slice(1, 1, labels:size(1)), last}, 1)
end

---Continues a prompt, or each of a list of prompts, greedily unless the options ask for sampling. Every rank of the
---model's mesh calls this, and gets the result.
---@param prompts integer[]|integer[][] token ids
---@param options? dt.models.GenerateOptions
---@return integer[]|integer[][] ids the new ones, with the end token if one came
---@return dt.models.Ending|dt.models.Ending[] endings why each text ended
function Decoder:generate(prompts, options, ...)
  checks.no_more("generate", ...)
  return generation.generate(self, prompts, options)
end

return Decoder
