-- dt.pipeline: a model cut into stages on different meshes, which work on different micro-batches at the same time.

local Batch = require "dtlua.parallel.pipeline.batch"
local Module = require "dtlua.nn.module"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local schedule = require "dtlua.parallel.pipeline.schedule"
local stages = require "dtlua.parallel.pipeline.stages"
local strict = require "dtlua.base.strict"

local OP = "pipeline"

-- The first pipeline loads these, since they and the check of rows would add a tenth to every start.
---@module "dtlua.parallel.pipeline.run"
local passes

---@class dtlua.pipeline.Settings
---@field stages dtlua.pipeline.Stage[]
---@field span dt.Mesh? the ranks of all stages
---@field microbatches integer
---@field schedule string
---@field chunks dtlua.pipeline.Chunk[]
---@field workers integer
---@field loss function?
---@field mix_rows boolean

---A module whose children "0", "1", ... are the stages that are modules.
---@class dt.Pipeline: dtlua.nn.Module
local Pipeline = Module:extend("Pipeline")

---@return dtlua.pipeline.Settings
local function settings_of(op, pipeline)
  local state = fields.find_state(pipeline)
  if not (state and state.pipeline) then errors.raise(op, "needs a pipeline; call it as pipeline:%s(...)", op) end
  return state and state.pipeline --[[@as dtlua.pipeline.Settings]]
end

---Runs forward and backward, and adds to the parameters' gradients. Under `dt.no_grad` it runs only forward.
---@param inputs any the first stage's argument, or a list of them
---@param targets any what the loss takes after the last stage's outputs, or a list of that, or nil
---@return dt.Tensor loss of the batch, replicated on the ranks of all stages
function Pipeline:step(inputs, targets, ...)
  local settings = settings_of("step", self)
  if table.maxn({...}) > 0 then
    errors.raise("step", "takes inputs and targets; give several as a list, as in step({ids, mask}, targets)")
  elseif not settings.loss then
    errors.raise("step", "the pipeline has no loss; give dt.pipeline one, as in {loss = dt.cross_entropy}")
  end
  return deferred.suspend(dt.scope, strict.lenient, passes.step, settings, strict.is_on(), Batch.from(inputs),
    Batch.from(targets))
end

---The last stage's outputs for a whole batch, on its mesh. No gradient passes through them.
---@param ... any the first stage's arguments
---@return any ...
function Pipeline:forward(...)
  local settings = settings_of("forward", self)
  return dt.scope(dt.no_grad, strict.lenient, passes.forward, settings, strict.is_on(), Batch.new(...))
end

---@class dt.PipelineOptions
---@field microbatches integer? by default, as many as there are stages
---@field schedule "gpipe"|"1f1b"|"interleaved"|nil by default "1f1b"
---@field loss function? from the last stage's outputs and the targets to the loss, written as for the whole batch
---@field mix_rows boolean? whether a stage may combine the rows of its micro-batch, which changes the result

---Chains stages that live on different ranks, and runs a batch through them in micro-batches.
---@param list (dtlua.nn.Module|function|{[1]: dtlua.nn.Module|function, mesh: dt.Mesh})[]
---@param opts dt.PipelineOptions?
---@return dt.Pipeline
return function(list, opts)
  local options = checks.options(OP, opts, {"microbatches", "schedule", "loss", "mix_rows"})
  local count, name = options.microbatches, options.schedule == nil and "1f1b" or options.schedule
  if count ~= nil and checks.integer(OP, "microbatches", count) < 1 then
    errors.raise(OP, "microbatches must be at least 1, got %d", count)
  elseif not schedule.DEPTHS[name] then
    errors.raise(OP, 'the schedule must be "interleaved", "gpipe" or "1f1b", got %s', checks.describe(name))
  elseif type(options.loss) ~= "nil" then
    checks.callable(OP .. ": loss", options.loss)
  end
  passes = require "dtlua.parallel.pipeline.run"
  local own, pipeline = stages.read(list), Pipeline()
  local chunks, workers = stages.chunks(own, name == "interleaved")
  fields.state(OP, pipeline).pipeline = {
    stages = own, span = stages.span(own), microbatches = count or #own, schedule = name, loss = options.loss,
    mix_rows = checks.typed(OP, "mix_rows", options.mix_rows, "boolean", false), chunks = chunks, workers = workers,
  }
  for position, stage in ipairs(own) do
    if fields.find_state(stage.run) then pipeline[tostring(position - 1)] = stage.run end
  end
  return pipeline
end
