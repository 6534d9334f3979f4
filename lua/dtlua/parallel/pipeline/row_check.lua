-- Following the rows of the first micro-batch through the stages.
--
-- Micro-batches give the whole batch's result only if each row's outputs come from that row's inputs. This refuses
-- stages for which that is not so, and finds where the last stage's outputs have their rows. It runs in every step,
-- since a stage is Lua code that may take another path at any time.

local Views = require "dtlua.parallel.pipeline.views"
local dims = require "dtlua.parallel.pipeline.dims"
local errors = require "dtlua.base.errors"
local observe = require "dtlua.parallel.pipeline.observe"

local OP = "pipeline"
local CONSTANT, TOTAL = observe.CONSTANT, observe.TOTAL
local FRONT = {dim = 0, outer = 1}

-- Made once a stage has read a size that depends on the batch, so any dim may have that size. The entries along that
-- dim are alike in `zeros` or after `expand`, but tell the rows apart in `arange` or a slice of a table.
local SIZED_ALIKE, SIZED_BY_POSITION = {kind = "sized"}, {kind = "sized"}
local BY_POSITION = {arange = true, linspace = true, logspace = true, eye = true, tensor = true}
local KEEPS_SHAPE = {
  softmax = true, log_softmax = true, softmin = true, normalize = true, cumsum = true, cumprod = true, sort = true,
  batch_norm = true, instance_norm = true,
}
local READS = {item = true, tolist = true}
local WITHOUT_SIZES = {ndim = true, dtype = true, device = true, mesh = true, placements = true, to = true}

local MARKS = "write dt.parallel.shared(x) if all rows share it, or dt.parallel.per_row(x) if dim 0 is the batch"
local ONE_ROW = "a micro-batch of one row fits into several dims of the new shape; use flatten or unsqueeze, which "
  .. "name their dims, or fewer micro-batches"
local IN_THE_LOSS = "micro-batches are cut and joined along dim 0, so a stage sees only some rows. Do that in the "
  .. "loss, which sees the whole batch"
local ADVICE = IN_THE_LOSS .. ", or give {mix_rows = true} if each micro-batch's own result is what you mean"

---A fact of the kind "rows" has the `input` that it comes from, and inside a local_map perhaps its `piece`.
---A "mixed" one has the `op` and `line` that mixed, and may be `lost` (the op hid the rows), `reduced` (it has no rows
---left) and `summed` (a mean of the micro-batches' values is not the batch's).
---A "total" is a mean here, since a stage could divide a sum by the size of its micro-batch unseen.
---@class dtlua.pipeline.RowCheck: dtlua.pipeline.Observer
---@field rows integer of the micro-batch
---@field strict boolean whether mixing rows is an error
---@field doubts table<integer, string> the inputs that all rows may share, described, until they line up with another
---@field inputs integer how many tensors they are
---@field passed dtlua.pipeline.Fact[] of the tensors that the latest stage gave
---@field stage integer the running one, from 0
---@field views dtlua.pipeline.Views
---@field lost string? an op through which the rows could not be followed
---@field knows_size boolean? whether a stage may hold the size of the micro-batch as a Lua number
---@field like dtlua.pipeline.Fact? of the tensor whose shape the next factory copies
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

local function mixed_in(name, reduced, summed)
  return {kind = "mixed", op = name, line = errors.user_line(), reduced = reduced, summed = summed}
end

local function where(fact)
  return fact.op .. (fact.line and " at " .. fact.line or "")
end

---@param name string of what the rows cannot be followed through
---@param advice string? if a mark is not the way out
---@return dtlua.pipeline.Fact
function RowCheck:lose(name, advice)
  self.lost = name
  return {kind = "mixed", op = name, line = errors.user_line(), lost = true, advice = advice}
end

-- An input that is cut by mistake often breaks the shapes too, so this speaks before the op does.
function RowCheck:mix(op, reduced, summed)
  for _, fact in ipairs(op.facts) do
    if self.doubts[fact.input] then
      errors.raise(OP, "%s was cut into micro-batches, but %s in stage %d does not use its dim 0 as the batch; in the "
        .. "call of the pipeline, %s", self.doubts[fact.input], op.name, self.stage, MARKS)
    end
  end
  return mixed_in(op.name, reduced, summed)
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

-- Whether the rows meet entries that are meant for other rows: those of `arange(0, x:size(0))`, or those of a mask
-- for the whole batch, against which a micro-batch of one row is broadcast.
local function misaligned(op, place)
  local single, several = false, false
  for i, shape in ipairs(op.shapes) do
    for d, size in ipairs(shape) do
      if dims.target(op, i, d - 1) == place.dim then
        if size > 1 and op.facts[i] == SIZED_BY_POSITION then return true end
        single = single or size == 1 and op.facts[i].place ~= nil
        several = several or size > 1 and not op.facts[i].place
      end
    end
  end
  return single and several
end

local SUMS = {sum = true, nansum = true, count_nonzero = true}

-- The mean of cross_entropy is over the ids that count, of which each micro-batch has another number.
local function sums_all(op)
  local reduction = op.family == "loss" and op.attributes.reduction or "none"
  return SUMS[op.name] and #op.attributes.dim == 0
    or reduction ~= "none" and (reduction ~= "mean" or dims.counts_ids(op))
end

function RowCheck:of_rows(op, first)
  local piece = first.piece
  local place, unclear = dims.follow(op, piece and piece.rows or self.rows, self.knows_size)
  if unclear then return self:lose(op.name, not piece and ONE_ROW or nil) end
  if not place or misaligned(op, place) then
    local fact = self:mix(op)
    return not self.strict and KEEPS_SHAPE[op.name] and op.facts[1].place and op.facts[1] or fact
  end
  local input = self:merge_inputs(op)
  if place.dim == dims.REDUCED or op.family == "loss" and op.attributes.reduction ~= "none" then
    local summed = SUMS[op.name] or sums_all(op)
    local is_mean = op.name == "mean" or op.family == "loss" and not summed
    return is_mean and not piece and TOTAL or self:mix(op, true, summed)
  end
  return {kind = "rows", place = place, input = input, piece = piece}
end

-- A result of mixed operands is what the worst of them is.
local function worst_mixed(op)
  local worst
  for _, fact in ipairs(op.facts) do
    if fact.kind == "mixed" and (not worst or worst.reduced and (fact.summed or not fact.reduced)) then worst = fact end
  end
  return worst
end

local function is_sharded(x, dim)
  for axis, placement in ipairs(x.placements or {}) do
    if placement.dim == dim and x.mesh.shape[axis] > 1 then return true end
  end
  return false
end

-- In a local_map, each entry that this rank has of a dim that is sharded counts as a row.
function RowCheck:of_piece(op)
  local fact, whole, own = op.facts[1], op.shapes[1], op.shapes[2]
  self.knows_size = true -- as it is on the ranks outside the mesh, which read the shapes
  if fact.kind == "constant" then return fact end
  if #own ~= #whole then return self:lose(op.name) end
  local dim = fact.place and fact.place.dim
  if not (dim and is_sharded(op.operands[1], dim)) then return fact end
  local piece = {rows = own[dim + 1], outer = fact.place.outer}
  return {kind = "rows", place = {dim = dim, outer = 1}, input = fact.input, piece = piece}
end

function RowCheck:of_whole(fact, x)
  local place, piece = fact.place, fact.piece
  if not place then return fact end
  -- What is merged in front of the rows may have been sharded too, and is then larger in the whole.
  local unclear = is_sharded(x, place.dim) ~= (piece ~= nil) or piece and place.outer > 1
  if unclear then return self:lose "from_local" end
  return piece and {kind = "rows", place = {dim = place.dim, outer = piece.outer}, input = fact.input} or fact
end

-- The user's word counts where the ops do not tell.
function RowCheck:of_copy(op)
  local fact = op.facts[1]
  local is_open = fact.kind == "constant" or fact.kind == "sized" or fact.lost
  if op.name == "per_row" and (is_open or fact.kind == "mixed" and not self.strict) then
    return {kind = "rows", place = FRONT}
  end
  return op.name == "shared" and is_open and CONSTANT or fact
end

function RowCheck:of_constants(op)
  local like = self.like
  self.like = nil
  if op.family == "factory" and like then return like end
  if op.family == "factory" or op.family == "opaque" or op.name == "expand" then
    return not self.knows_size and CONSTANT or BY_POSITION[op.name] and SIZED_BY_POSITION or SIZED_ALIKE
  end
  local result = self.knows_size and (op.name == "slice" or op.name == "index") and SIZED_BY_POSITION or CONSTANT
  for _, fact in ipairs(op.facts) do
    result = fact.kind == "sized" and result ~= SIZED_ALIKE and fact or result
  end
  return result
end

---@param op dtlua.pipeline.Op
---@return dtlua.pipeline.Fact of its result
function RowCheck:of_result(op)
  local mixed, rows, total = worst_mixed(op), observe.find(op, "rows"), observe.find(op, "total")
  if op.family == "piece" then
    return self:of_piece(op)
  elseif op.family == "copy" or op.family == "whole" then
    return self:of_copy(op)
  elseif op.family == "opaque" and (mixed or rows or total) then
    return self:lose(op.name)
  elseif rows and not (self.strict and (mixed or total)) then
    return self:of_rows(op, rows)
  elseif mixed then
    return not (self.strict or mixed.reduced) and sums_all(op) and mixed_in(op.name, true, true) or mixed
  elseif total then
    return observe.is_linear(op) and TOTAL or mixed_in(op.name .. " of a mean", not rows)
  end
  return self:of_constants(op)
end

---@param name string of what asks for a tensor's metadata
---@param fact dtlua.pipeline.Fact the tensor's
function RowCheck:see_info(name, fact)
  self.knows_size = self.knows_size or fact.kind ~= "constant" and not WITHOUT_SIZES[name]
  if name:find "_like$" then self.like = fact.place and fact or nil end
end

function RowCheck:see_read(op)
  local kind = op.facts[1] and op.facts[1].kind
  if self.strict and READS[op.name] and kind ~= "constant" and kind ~= "sized" then
    errors.raise(OP, "stage %d reads a value of its micro-batch with %s; %s", self.stage, op.name, ADVICE)
  end
  return op.run()
end

---@param op dtlua.pipeline.Op
function RowCheck:see(op)
  if op.family == "read" or op.name == "callback" then return self:see_read(op) end
  local fact = self:of_result(op)
  if op.family == "whole" then
    local x = op.run()
    return observe.note(self, x, self:of_whole(fact, x))
  elseif op.written then
    self.views:write(op.written, fact)
    return op.run()
  end
  return self.views:add(op, observe.note_all(self, fact, op.run()))
end

---Runs a stage on the first micro-batch.
---@param position integer
---@param tensors dt.Tensor[] those among its arguments
---@param fn function
---@param ... any
---@return any ...
function RowCheck:run(position, tensors, fn, ...)
  self.facts, self.stage, self.views = {}, position - 1, Views.new(self)
  for i, x in ipairs(tensors) do
    observe.note(self, x, self.passed[i])
  end
  return observe.run(self, fn, ...)
end

function RowCheck:refuse(fact)
  if fact.lost then
    errors.raise(OP, "in stage %d, the rows of the batch cannot be followed through %s; %s", self.stage,
      where(fact), fact.advice or ("for the result x, " .. MARKS))
  end
  local advice = fact.summed and IN_THE_LOSS .. ", or pass on a mean, or a value for each row"
    or self.strict and ADVICE or "if dim 0 of the result x is still the batch, return dt.parallel.per_row(x)"
  errors.raise(OP, "stage %d combines the rows of the batch, in %s; %s", self.stage, where(fact), advice)
end

---@param tensors dt.Tensor[] those among the results of the stage that ran
function RowCheck:pass_on(tensors)
  self.passed = {}
  for i, x in ipairs(tensors) do
    self.passed[i] = observe.fact(self, x)
    if self.passed[i].kind == "mixed" and self.strict then self:refuse(self.passed[i]) end
  end
end

function RowCheck:may_count_rows(size)
  return self.knows_size and size ~= 0 and size % self.rows == 0
end

function RowCheck:resolve(fact, x)
  if fact.kind == "mixed" then
    if fact.summed or fact.lost or x.ndim > 0 and not fact.reduced then self:refuse(fact) end
    return TOTAL
  elseif fact.kind ~= "sized" then
    return {kind = fact.kind, place = fact.place}
  end
  for _, size in ipairs(x.shape) do
    if self:may_count_rows(size) then
      errors.raise(OP, "the last stage gives a tensor x of shape %s that does not come from the inputs, but may have "
        .. "been given the size of the micro-batch, %d; in the stage, %s", tostring(x.shape), self.rows, MARKS)
    end
  end
  return CONSTANT
end

function RowCheck:check_numbers(outlines)
  for _, outline in ipairs(outlines) do
    if type(outline.value) == "number" and self:may_count_rows(outline.value) then
      errors.raise(OP, "the last stage gives the number %s, which may come from the size of its micro-batch; compute "
        .. "it in the loss, where the outputs have the sizes of the whole batch", outline.value)
    end
    self:check_numbers(outline.children or {})
  end
end

---@param tensors dt.Tensor[] the last stage's, after `pass_on`
---@param outlines dtlua.Outline[] its results
---@return dtlua.pipeline.Fact[] facts each of the kind "rows", "total" or "constant", and with the tensor's `ndim`
function RowCheck:finish(tensors, outlines)
  for i = 1, self.lost and self.inputs or 0 do
    if self.doubts[i] then
      errors.raise(OP, "%s may be one that all rows share, and its use cannot be followed through %s; in the call of "
        .. "the pipeline, %s", self.doubts[i], self.lost, MARKS)
    end
  end
  self:check_numbers(outlines)
  local facts = {}
  for i, x in ipairs(tensors) do
    local fact = self:resolve(self.passed[i], x)
    facts[i] = {kind = fact.kind, place = fact.place, ndim = x.ndim}
  end
  return facts
end

return RowCheck
