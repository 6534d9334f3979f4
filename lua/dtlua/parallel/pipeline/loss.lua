-- Each micro-batch's share of the batch's loss.

local autograd = require "dtlua.autograd"
local checks = require "dtlua.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.errors"

local OP = "pipeline"
local CLASS_LOSSES, IGNORED = {[dt.cross_entropy] = true, [dt.nll_loss] = true}, -100
local HALF = {float16 = true, bfloat16 = true}

local function widen(x)
  return HALF[x.dtype] and x:to("float32") or x
end

local function by_rows(loss, total_rows)
  return function(rows, ...)
    local mean = loss(...)
    if not dt.is_tensor(mean) or mean:numel() ~= 1 then
      errors.raise(OP, "the loss must give a tensor of one element, the mean over its micro-batch; got %s",
        dt.is_tensor(mean) and ("the shape [%s]"):format(table.concat(mean.shape, ", ")) or checks.describe(mean))
    end
    return widen(mean):reshape({}) * (rows / total_rows)
  end
end

-- The mean of these is over the ids that are not ignored, of which a micro-batch may have few or none.
local function by_counted_ids(loss, all_ids)
  local count = all_ids:to("int64"):ne(IGNORED):sum()
  count = count.mesh and count:redistribute({}) or count
  return function(_, scores, ids, extra)
    if extra ~= nil then errors.raise(OP, "this loss takes one output, but the last stage gave several") end
    return widen(loss(scores, ids, {reduction = "none"})):sum() / count
  end
end

---@param loss function the user's
---@param targets dtlua.pipeline.Batch on the last stage's mesh
---@param total_rows integer
---@return fun(rows: integer, ...: any): dt.Tensor share from a micro-batch's rows, outputs and targets
return function(loss, targets, total_rows)
  local ids = CLASS_LOSSES[loss] and #targets.outlines == 1 and targets.tensors[1]
  local weigh = ids and by_counted_ids(loss, ids) or by_rows(loss, total_rows)
  return function(...)
    local share = weigh(...)
    if autograd.is_recording() and not share.requires_grad then
      errors.raise(OP, "the loss depends on no tensor that requires a gradient; to only measure it, call step inside "
        .. "dt.no_grad")
    end
    return share
  end
end
