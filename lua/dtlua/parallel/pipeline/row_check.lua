-- Following the rows of the first micro-batch through the stages.
--
-- Micro-batches give the whole batch's result only if each row's outputs come from that row's inputs. This refuses
-- stages for which that is not so, and finds where the last stage's outputs have their rows.

local dims = require "dtlua.parallel.pipeline.dims"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local observe = require "dtlua.parallel.pipeline.observe"

local OP = "pipeline"
local CONSTANT, TOTAL, UNKNOWN = observe.CONSTANT, observe.TOTAL, observe.UNKNOWN
local FRONT = {dim = 0, outer = 1}
local MARKS = "in the call of the pipeline, write dt.parallel.shared(x) if all rows share it, or "
  .. "dt.parallel.per_row(x) if dim 0 is the batch"

---A fact of the kind "rows" has the `input` that it comes from, and a "mixed" one the `op` and `line` that mixed.
---A "total" is a mean here, since a stage could divide a sum by the size of its micro-batch unseen.
---@class dtlua.pipeline.RowCheck: dtlua.pipeline.Observer
---@field rows integer of the micro-batch
---@field strict boolean whether mixing rows is an error
---@field doubts table<integer, string> the inputs that all rows may share, described, until they line up with another
---@field inputs integer how many tensors they are
---@field passed dtlua.pipeline.Fact[] of the tensors that the latest stage gave
---@field stage integer the running one, from 0
---@field lost string? an op through which the rows could not be followed
local RowCheck = {}
RowCheck.__index = RowCheck

---@param inputs dtlua.pipeline.Batch
---@param rows integer
---@param strict boolean
---@return dtlua.pipeline.RowCheck
function RowCheck.new(inputs, rows, strict)
  local passed = {}
  for i = 1, #inputs.tensors do
    passed[i] = inputs.shared[i] and CONSTANT or {kind = "rows", place = FRONT, input = i}
  end
  return setmetatable({rows = rows, strict = strict, doubts = inputs:doubts(), inputs = #passed, passed = passed},
    RowCheck)
end

-- An input that is cut by mistake often breaks the shapes too, so this speaks before the op does.
function RowCheck:mix(op)
  for _, fact in ipairs(op.facts) do
    if self.doubts[fact.input] then
      errors.raise(OP, "%s was cut into micro-batches, but %s in stage %d does not use its dim 0 as the batch; %s",
        self.doubts[fact.input], op.name, self.stage, MARKS)
    end
  end
  return {kind = "mixed", op = op.name, line = errors.user_line()}
end

-- The input that the result counts as coming from. Inputs whose rows line up are no longer in doubt.
function RowCheck:merge_inputs(op)
  local input
  for _, fact in ipairs(op.facts) do
    if input and fact.input and fact.input ~= input then self.doubts[input], self.doubts[fact.input] = nil, nil end
    input = input or fact.input
  end
  return input
end

-- Whether a micro-batch of one row is broadcast against something with more, such as a mask for the whole batch.
local function stretches(op, place)
  local single, several = false, false
  for i, shape in ipairs(op.shapes) do
    for d, size in ipairs(shape) do
      if dims.target(op, i, d - 1) == place.dim then
        single = single or size == 1 and op.facts[i].place ~= nil
        several = several or size > 1 and not op.facts[i].place
      end
    end
  end
  return single and several
end

function RowCheck:of_rows(op)
  local place, unclear = dims.follow(op, self.rows)
  if unclear then
    self.lost = op.name
    return UNKNOWN
  elseif not place or stretches(op, place) then
    return self:mix(op)
  end
  local input = self:merge_inputs(op)
  if op.family == "loss" and op.attributes.reduction ~= "none" then
    return op.name == "mse_loss" and op.attributes.reduction == "mean" and TOTAL or self:mix(op)
  elseif place.dim == dims.REDUCED then
    return op.name == "mean" and TOTAL or self:mix(op)
  end
  return {kind = "rows", place = place, input = input}
end

function RowCheck:of_write(op)
  local target, value = unpack(op.facts)
  if target.place and not dims.target(op, 1, target.place.dim) then return self:mix(op) end
  self.lost = value.place and "an assignment" or self.lost
  return target.kind == "constant" and value.kind ~= "constant" and UNKNOWN or target
end

---@param op dtlua.pipeline.Op
---@return dtlua.pipeline.Fact of its result
function RowCheck:of_result(op)
  local mixed, rows = observe.find(op, "mixed"), observe.find(op, "rows")
  if op.family == "opaque" then
    self.lost = op.name -- always, since ranks outside a local_map's mesh do not see what goes into it
    return UNKNOWN
  elseif mixed or op.family == "copy" then
    return mixed or op.facts[1]
  elseif observe.find(op, "total") then
    return observe.is_linear(op) and TOTAL or {kind = "mixed", op = op.name .. " of a mean", line = errors.user_line()}
  elseif op.family == "write" then
    return self:of_write(op)
  elseif rows then
    return self:of_rows(op)
  end
  return (op.family == "factory" or op.name == "expand" or observe.find(op, "unknown")) and UNKNOWN or CONSTANT
end

---@param op dtlua.pipeline.Op
function RowCheck:see(op)
  if op.family == "read" or op.name == "callback" then return op.run() end
  local fact = self:of_result(op)
  if op.written then observe.note(self, op.written, fact) end
  return observe.note_all(self, fact, op.run())
end

---Runs a stage on the first micro-batch.
---@param position integer
---@param tensors dt.Tensor[] those among its arguments
---@param fn function
---@param ... any
---@return any ...
function RowCheck:run(position, tensors, fn, ...)
  self.facts, self.stage = {}, position - 1
  for i, x in ipairs(tensors) do
    observe.note(self, x, self.passed[i])
  end
  return observe.run(self, fn, ...)
end

local ADVICE = "micro-batches are cut and joined along dim 0, so a stage sees only some rows. Do that in the loss, "
  .. "which sees the whole batch, or give {mix_rows = true} if each micro-batch's own result is what you mean"

---@param tensors dt.Tensor[] those among the results of the stage that ran
function RowCheck:pass_on(tensors)
  self.passed = {}
  for i, x in ipairs(tensors) do
    local fact = observe.fact(self, x)
    if fact.kind == "mixed" and self.strict then
      errors.raise(OP, "stage %d combines the rows of the batch, in %s%s; %s", self.stage, fact.op,
        fact.line and " at " .. fact.line or "", ADVICE)
    end
    self.passed[i] = fact
  end
end

-- Where the rows could not be followed, the rule for inputs holds: they are in dim 0.
function RowCheck:resolve(fact, x)
  if fact.kind ~= "unknown" and fact.kind ~= "mixed" then return {kind = fact.kind, place = fact.place} end
  local info = handles.info(OP, x)
  if info.ndim > 0 and info.shape[0] % self.rows == 0 then return {kind = "rows", place = FRONT} end
  if fact.kind == "unknown" and not self.lost then return CONSTANT end
  if self.strict then
    errors.raise(OP, "the last stage gives a tensor of shape %s, which may combine the rows of the batch, since they "
      .. "cannot be followed through %s; %s", tostring(x.shape), self.lost, ADVICE)
  end
  return TOTAL
end

---@param tensors dt.Tensor[] the last stage's, after `pass_on`
---@return dtlua.pipeline.Fact[] facts each of the kind "rows", "total" or "constant"
function RowCheck:finish(tensors)
  for i = 1, self.lost and self.inputs or 0 do
    if self.doubts[i] then
      errors.raise(OP, "%s may be one that all rows share, and its use cannot be followed through %s; %s",
        self.doubts[i], self.lost, MARKS)
    end
  end
  local facts = {}
  for i, x in ipairs(tensors) do
    facts[i] = self:resolve(self.passed[i], x)
  end
  return facts
end

return RowCheck
