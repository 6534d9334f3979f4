-- Sums, means and maxima of bags of embeddings.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local named = require "dtlua.ops.named"
local target = require "dtlua.tensor.target"
local flat = require("dtlua.ops").flat

---@class dt.BagOps
local ops = {}

local OP = "embedding_bag"
local OPTIONS = {
  "offsets", "max_norm", "norm_type", "scale_grad_by_freq", "mode", "sparse", "per_sample_weights",
  "include_last_offset", "padding_idx",
}

-- `rows` is [bags, ids, width], and `counted` is [bags, ids, 1].
local function reduce_even_bags(rows, counted, mode)
  if mode == "max" and rows:size(1) > 0 then
    return rows:masked_fill(counted:logical_not(), -math.huge):max(1):masked_fill(counted:any(1):logical_not(), 0)
  end
  local sums = rows:masked_fill(counted:logical_not(), 0):sum(1)
  return mode == "mean" and sums / counted:sum(1):maximum(1) or sums
end

-- Ids that do not count go to one more bag, which is then dropped.
local function reduce_bags(rows, counted, mode, offsets, include_last)
  if handles.info(OP, offsets).ndim ~= 1 or not offsets.dtype:find "int" or include_last and offsets:size(0) == 0 then
    errors.raise(OP, "offsets must be a vector of integers, with the start of each bag")
  end
  local first = factories.arange(0, offsets:size(0), target.beside(offsets, "int64")):eq(0)
  local ascends = flat.where(OP, false, first, offsets:eq(0), offsets:ge(offsets:roll(1, 0)))
  offsets = flat.require(OP, false, offsets, ascends:logical_and(offsets:le(rows:size(0))), offsets, "offsets")
  local count = offsets:size(0) - (include_last and 1 or 0)
  local places = factories.arange(0, rows:size(0), target.beside(rows, "int64"))
  local bags = flat.count_below(OP, false, offsets, places, true) - 1
  bags = bags:masked_fill(counted:squeeze(1):logical_not():logical_or(bags:lt(0)), count)
  local zeros = factories.zeros({count + 1, rows:size(1)}, target.beside(rows))
  if mode == "max" then return zeros:index_reduce(0, bags, rows, "amax", {include_self = false}):slice(0, 0, count) end
  local sums = zeros:index_add(0, bags, rows)
  if mode == "mean" then
    local sizes = factories.zeros({count + 1, 1}, target.beside(rows, "int64"))
    sums = sums / sizes:index_add(0, bags, counted:to("int64")):maximum(1)
  end
  return sums:slice(0, 0, count)
end

---The mean, sum or max of the rows of `weight` that each bag of ids names. An empty bag gives zeros.
---The options are `mode` ("mean", "sum" or "max"), `per_sample_weights` for a sum, `include_last_offset`, and those
---of `embedding`. Ids that equal `padding_idx` are left out.
---@param ids dt.Tensor [bags, count], or a vector that `offsets` cuts into bags
---@param weight dt.Tensor
---@param ... dt.Tensor|table the offsets at which the bags start, and the options
---@return dt.Tensor
function ops.embedding_bag(ids, weight, ...)
  local given = named(OP, OPTIONS, ...)
  local mode, scales, padding = given.mode or "mean", given.per_sample_weights, given.padding_idx
  checks.choice(OP, "mode", mode, {"mean", "sum", "max"})
  if handles.info(OP, ids).ndim ~= (given.offsets and 1 or 2) then
    errors.raise(OP, "needs 1-D ids with offsets, or 2-D ids without, but their shape is %s", ids.shape)
  end
  if scales and (mode ~= "sum" or handles.info(OP, scales) and tostring(scales.shape) ~= tostring(ids.shape)) then
    errors.raise(OP, 'per_sample_weights needs the mode "sum", and the shape of the ids, %s', ids.shape)
  end
  local rows = flat.embedding(OP, false, ids, weight, padding, given.max_norm, given.norm_type,
    given.scale_grad_by_freq, given.sparse)
  rows = scales and rows * scales:unsqueeze(-1) or rows
  local counted = ids:ne(padding and padding % weight:size(0) or -1):unsqueeze(-1)
  if not given.offsets then return reduce_even_bags(rows, counted, mode) end
  return reduce_bags(rows, counted, mode, given.offsets, given.include_last_offset)
end

return composite(ops)
