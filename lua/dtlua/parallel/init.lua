-- dt.parallel: the styles that a plan for dt.parallelize gives to layers, and the marks for a pipeline's inputs.

local Batch = require "dtlua.parallel.pipeline.batch"
local Style = require "dtlua.parallel.style"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local layers = require "dtlua.nn.layers"

local parallel = {}

---Shards a Linear by its output features, or an Embedding by its width. The output is sharded on its last
---dim. With `fused = n` the output is n equal parts side by side, such as Q, K and V, and each is sharded
---separately, so that `chunk(n, -1)` needs no communication.
---@param opts {fused: integer?}?
---@return dtlua.parallel.Style
function parallel.Colwise(opts)
  local fused = checks.options("Colwise", opts, {"fused"}).fused
  local parts = fused == nil and 1 or checks.integer("Colwise", "fused", fused)
  if parts < 1 then errors.raise("Colwise", "fused must be at least 1, got %d", parts) end
  local rows = parts > 1 and dt.StridedShard(0, parts) or dt.Shard(0)
  return setmetatable({
    name = "Colwise",
    parts = parts,
    placements = {
      [layers.Linear] = {weight = rows, bias = rows},
      [layers.Embedding] = parts == 1 and {weight = dt.Shard(1)} or nil,
    },
  }, Style)
end

---Shards a Linear by its input features, or an Embedding by its vocabulary. The output is reduced: into shards
---of the sequence if the plan has a SequenceParallel, and otherwise onto every rank.
---@param opts {}? there are no options yet
---@return dtlua.parallel.Style
function parallel.Rowwise(opts)
  checks.options("Rowwise", opts, {})
  return setmetatable({
    name = "Rowwise",
    parts = 1,
    placements = {
      [layers.Linear] = {weight = dt.Shard(1), bias = dt.Replicate()},
      [layers.Embedding] = {weight = dt.Shard(0)},
    },
  }, Style)
end

---Gives a module, such as a norm, its input in shards of the sequence. Its parameters stay replicated.
---@param opts {sequence_dim: integer?}? by default -2, the dim before the features
---@return dtlua.parallel.Style
function parallel.SequenceParallel(opts)
  local dim = checks.options("SequenceParallel", opts, {"sequence_dim"}).sequence_dim
  return setmetatable({
    name = "SequenceParallel",
    parts = 1,
    sequence_dim = dim == nil and -2 or checks.integer("SequenceParallel", "sequence_dim", dim),
  }, Style)
end

---Marks an input or target of a pipeline as one that all rows share, such as a [time, time] mask. Every micro-batch
---gets all of it. A stage may mark a tensor that it makes in the same way. Anywhere else the result works as x does.
---@param x dt.Tensor
---@return dt.Tensor
function parallel.shared(x)
  return Batch.mark("shared", x)
end

---Marks a pipeline's input, or a tensor in a stage, as one whose dim 0 is the batch, where the pipeline cannot tell.
---@param x dt.Tensor
---@return dt.Tensor
function parallel.per_row(x)
  return Batch.mark("per_row", x)
end

return parallel
