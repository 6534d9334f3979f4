-- The one order in which every rank walks the work and the transfers of a step.
--
-- Each stage has its own order of forwards and backwards. Playing those out against a clock, on which a backward
-- takes twice as long as a forward, gives every piece of work a start. Its result is sent when it ends:
--
--   time      0  1  2  3  4  5  6  7  8  9  10 11      1F1B, with three micro-batches
--   stage 1   F1 F2 .  .  B1 -- F3 B2 -- .  B3 --
--   stage 2   .  F1 B1 -- F2 B2 -- F3 B3 -- .  .
--
-- All ranks post their transfers in this order, so the earliest unfinished one always has both its ends posted, and
-- nothing deadlocks even if a rank's transfers run one at a time and each blocks. And with stages of equal cost, both
-- ends reach a transfer together, so no stage waits for another that could have been working.

local schedule = {}

---@class dtlua.pipeline.Task
---@field stage integer from 1
---@field micro integer from 1
---@field backward boolean

---What happens at one time: first the results of the tasks that have ended are sent, and then others start.
---@class dtlua.pipeline.Moment
---@field ended dtlua.pipeline.Task[]
---@field started dtlua.pipeline.Task[]

---How many micro-batches a stage may have between their forward and their backward.
---@type table<string, fun(stage: integer, stages: integer): number>
schedule.DEPTHS = {
  gpipe = function() return math.huge end,
  ["1f1b"] = function(stage, stages) return stages - stage + 1 end,
}

---@param progress {forwards: integer, backwards: integer}[] by stage, the tasks that have ended
---@return dtlua.pipeline.Task? task nil if the stage's next one lacks its input, or it has none left
local function next_task(progress, stage, micros, depth)
  local own, before, after = progress[stage], progress[stage - 1], progress[stage + 1]
  if own.forwards < micros and (not depth or own.forwards - own.backwards < depth(stage, #progress)) then
    if not before or before.forwards > own.forwards then
      return {stage = stage, micro = own.forwards + 1, backward = false}
    end
  elseif depth and own.backwards < micros and (not after or after.backwards > own.backwards) then
    return {stage = stage, micro = own.backwards + 1, backward = true}
  end
end

-- Every other border goes first. Otherwise each transfer would wait for the one before it, all along the pipeline.
local function sent_sooner(a, b)
  local border_a, border_b = a.stage - (a.backward and 1 or 0), b.stage - (b.backward and 1 or 0)
  if border_a % 2 ~= border_b % 2 then return border_a % 2 == 1 end
  return a.stage < b.stage
end

-- A rank that walks a task waits for its input, even as the sender. So the sender's own task comes first.
local function started_sooner(a, b)
  if a.backward ~= b.backward then return b.backward end
  if a.backward then return a.stage > b.stage end
  return a.stage < b.stage
end

---@param name string? a key of DEPTHS, or nil for the forwards alone
---@param stages integer
---@param micros integer
---@return dtlua.pipeline.Moment[]
function schedule.plan(name, stages, micros)
  local depth, progress, moments = schedule.DEPTHS[name], {}, {}
  for stage = 1, stages do
    progress[stage] = {forwards = 0, backwards = 0}
  end
  repeat
    local now, moment, busy = #moments, {ended = {}, started = {}}, false
    for _, own in ipairs(progress) do
      if own.task and own.ends == now then
        own[own.task.backward and "backwards" or "forwards"] = own.task.micro
        table.insert(moment.ended, own.task)
        own.task = nil
      end
    end
    for stage, own in ipairs(progress) do
      local task = not own.task and next_task(progress, stage, micros, depth)
      if task then
        own.task, own.ends = task, now + (task.backward and 2 or 1)
        table.insert(moment.started, task)
      end
      busy = busy or own.task ~= nil
    end
    table.sort(moment.ended, sent_sooner)
    table.sort(moment.started, started_sooner)
    table.insert(moments, moment)
  until not busy
  return moments
end

return schedule
