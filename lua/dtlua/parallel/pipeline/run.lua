-- One pass of a batch through the stages.
--
-- Every rank walks every task. Outside a stage's mesh its ops touch only metadata, which is how a rank learns the
-- shapes that it will receive, and how all keep the same identities and random offsets.

local Batch = require "dtlua.parallel.pipeline.batch"
local Borrowing = require "dtlua.parallel.pipeline.borrowing"
local Handover = require "dtlua.parallel.pipeline.handover"
local autograd = require "dtlua.autograd"
local dt = require "dtlua.core"
local errors = require "dtlua.errors"
local fields = require "dtlua.nn.fields"
local random = require "dtlua.random"
local schedule = require "dtlua.parallel.pipeline.schedule"
local trees = require "dtlua.capture.trees"
local weighed = require "dtlua.parallel.pipeline.loss"

local OP = "pipeline"

-- Each micro-batch draws from a lane of the shared stream that is this many offsets long. A stage goes on where the
-- one before it stopped, so neither the schedule nor the cut into stages changes a draw.
local LANE = 2 ^ 20

---@class dtlua.pipeline.Run
---@field stages dtlua.pipeline.Stage[]
---@field loss function? nil to keep the outputs
---@field sizes integer[] of the micro-batches
---@field handovers dtlua.pipeline.Handover[][] what each stage gives, by micro-batch; from 0, for the inputs
---@field targets dtlua.pipeline.Handover[]
---@field draws integer[] by micro-batch, so far
---@field anchor dt.Tensor
---@field borrowing dtlua.pipeline.Borrowing
local Run = {}
Run.__index = Run

local function pack(...)
  return {n = select("#", ...), ...}
end

function Run:share_of_loss(micro, outputs)
  local targets = pack(self.targets[micro]:take(self.anchor))
  table.move(targets, 1, targets.n, outputs.n + 1, outputs)
  return self.loss(self.sizes[micro], unpack(outputs, 1, outputs.n + targets.n))
end

function Run:forward(position, micro)
  local stage = self.stages[position]
  local outputs = pack(stage.run(self.handovers[position - 1][micro]:take(self.anchor)))
  if outputs.n == 0 then errors.raise(OP, "stage %d returned nothing", position - 1) end
  if position == #self.stages and self.loss then outputs = pack(self:share_of_loss(micro, outputs)) end
  local handover = Handover.new(stage.mesh, unpack(outputs, 1, outputs.n))
  self.handovers[position][micro] = handover
  return handover
end

-- Data-parallel gradients are reduced by the last backward on their mesh.
function Run:syncs(position, micro)
  local mesh = self.stages[position].mesh
  for earlier = 1, mesh and position - 1 or 0 do
    if self.stages[earlier].mesh == mesh and self.handovers[earlier][micro].root then return false end
  end
  return micro == #self.sizes
end

function Run:backward(position, micro)
  local handover = self.handovers[position][micro]
  if position == #self.stages then
    local loss = handover.items[1]
    loss.grad = dt.ones({}, {dtype = loss.value.dtype, device = loss.value.device, mesh = loss.mesh})
  end
  handover:backward(self:syncs(position, micro))
  return self.handovers[position - 1][micro], self.targets[micro] -- so that the gradients outlive the task's scope
end

---@param task dtlua.pipeline.Task
function Run:perform(task)
  local position, micro = task.stage, task.micro
  local mesh, work = self.stages[position].mesh, task.backward and self.backward or self.forward
  local function scoped()
    self.borrowing:within(position, dt.scope, work, self, position, micro)
  end
  local draws = self.draws[micro] + random.ahead((micro - 1) * LANE + self.draws[micro], function()
    if mesh then mesh:use(scoped) else scoped() end
  end)
  if draws < self.draws[micro] or draws > LANE then
    errors.raise(OP, "a micro-batch may make up to %d draws from the shared random stream, and cannot seed it; "
      .. "seed it before the step, or use a dt.generator", LANE)
  end
  self.draws[micro] = draws
end

---@param ended dtlua.pipeline.Task[]
function Run:send(ended)
  local started = {}
  for _, task in ipairs(ended) do
    if task.backward then
      self.handovers[task.stage - 1][task.micro]:send_back(started)
    elseif task.stage < #self.stages then
      self.handovers[task.stage][task.micro]:send(self.stages[task.stage + 1].mesh, started)
    end
  end
  -- On the CPU nothing moves data while a kernel runs, so a sender that went on would hold its receiver up.
  for _, x in ipairs(started) do
    if x.device == "cpu" then x:wait() end
  end
end

---@param name string? of the schedule; nil for the forwards alone
function Run:walk(name)
  for _, moment in ipairs(schedule.plan(name, #self.stages, #self.sizes)) do
    self:send(moment.ended)
    for _, task in ipairs(moment.started) do
      self:perform(task)
    end
  end
  local used = 0
  for micro, draws in ipairs(self.draws) do
    used = draws > 0 and (micro - 1) * LANE + draws or used
  end
  random.skip(used)
  self.borrowing:settle()
end

---@param settings dtlua.pipeline.Settings
---@param inputs dtlua.pipeline.Batch
---@param targets dtlua.pipeline.Batch
---@param loss function?
---@return dtlua.pipeline.Run
local function open(settings, inputs, targets, loss)
  local stages = settings.stages
  local sizes, rows = Batch.sizes(inputs, targets, settings.microbatches)
  local run = {stages = stages, sizes = sizes, handovers = {}, draws = {}}
  local first = fields.find_state(stages[1].run)
  inputs:bring(stages[1].mesh, first and first.has_input_fn)
  targets:bring(stages[#stages].mesh, false)
  run.handovers[0], run.targets = inputs:cut(sizes), targets:cut(sizes)
  run.loss = loss and weighed(loss, targets, rows)
  for position = 1, #stages do
    run.handovers[position] = {}
  end
  for micro = 1, #sizes do
    run.draws[micro] = 0
  end
  run.anchor = dt.empty({0}, {requires_grad = autograd.is_recording()})
  run.borrowing = Borrowing.open(stages)
  return setmetatable(run, Run)
end

local passes = {}

---Forward and, while gradients are being recorded, backward.
---@param settings dtlua.pipeline.Settings
---@param inputs dtlua.pipeline.Batch
---@param targets dtlua.pipeline.Batch
---@return dt.Tensor loss
function passes.step(settings, inputs, targets)
  local run = open(settings, inputs, targets, settings.loss)
  run:walk(autograd.is_recording() and settings.schedule or nil)
  local outer, total = {}, nil
  for micro, handover in ipairs(run.handovers[#run.stages]) do
    local share = handover.items[1].value
    total = total and total + share or share
    table.insert(outer, run.handovers[0][micro])
    table.insert(outer, run.targets[micro])
  end
  Handover.backward_together(outer)
  return total.mesh and total:redistribute(settings.span or total.mesh, {}) or total
end

local function join(handovers, index)
  local parts = {}
  for micro, handover in ipairs(handovers) do
    local item = handover.items[index]
    if not item or item.value.ndim == 0 or #handover.items ~= #handovers[1].items then
      errors.raise(OP, "the outputs of the micro-batches are joined along dim 0, so the last stage must give the same "
        .. "number of tensors for each, and no 0-d one; for a loss, call step inside dt.no_grad")
    end
    parts[micro] = item.value
  end
  return dt.cat(parts, 0)
end

---Forward alone. Call it under no_grad.
---@param settings dtlua.pipeline.Settings
---@param inputs dtlua.pipeline.Batch
---@return any ... the last stage's outputs for the whole batch
function passes.forward(settings, inputs)
  local run = open(settings, inputs, Batch.new(), nil)
  run:walk(nil)
  local handovers, tensors = run.handovers[#run.stages], {}
  for index, item in ipairs(handovers[1].items) do
    tensors[index] = #handovers == 1 and item.value or join(handovers, index)
  end
  return trees.fill_all(handovers[1].outlines, tensors)
end

return passes
