-- What a search may not choose: what the user has pinned, and what the model does not allow.

local AXES = require("dtlua.models.layout").AXES
local errors = require "dtlua.base.errors"
local space = require "dtlua.plan.search.space"
local trials = require "dtlua.plan.search.trials"

local limits = {}

local fail = errors.fail

---Reads the options that pin a part of the layout.
---@param settings table<string, string> by flag
---@param ranks integer
---@return dtlua.search.Pins
function limits.read(settings, ranks)
  local pins = {
    microbatches = tonumber(settings["--microbatches"] or ""), stages = tonumber(settings["--stages"] or ""),
    recompute = settings["--recompute"],
  }
  if settings["--sequence-parallel"] then pins.sequence_parallel = settings["--sequence-parallel"] == "yes" end
  local text, known, product = settings["--mesh"], " " .. table.concat(AXES, " ") .. " ", 1
  for item in (text and text .. "," or ""):gmatch "(.-)," do
    local axis, size = item:match "^%s*(%a+)=([1-9]%d*)%s*$"
    if not (axis and known:find(" " .. axis .. " ", 1, true)) or pins[axis] then
      fail("--mesh needs sizes for some of the axes %s, each once, as in pp=2,tp=8; got %q", table.concat(AXES, ", "),
        text)
    end
    pins[axis], product = tonumber(size), product * tonumber(size)
  end
  if ranks % product ~= 0 then fail("--mesh %s needs a multiple of %.0f ranks, but -n is %d", text, product, ranks) end
  return pins
end

-- Trials on a few ranks and rows show what a user's own code can take.
local function find_obstacles(case, ranks)
  local survey, obstacles = case.survey, {}
  local rows, blocks = math.min(survey.rows, 4), #survey.blocks
  local _, problem = trials.probe(case, space.layout {dp = math.min(ranks, 2)}, rows)
  if problem and problem:find "cannot mix a distributed tensor with a plain one" then
    fail("%s\nA tensor that forward makes must lie where its input x does. Write dt.arange(n, {mesh = x.mesh}), which "
      .. "works on one device too, and keep constants with register_buffer.", problem:match "^[^;]*")
  elseif problem then
    fail("%s", problem)
  end
  local function obstacle_to(changes)
    local _, cause = trials.simulate(case, space.layout(changes), rows)
    return cause and cause:match "^[^;]*" -- its advice is for those who wrote the pipeline
  end
  obstacles.microbatches = obstacle_to {dp = math.min(ranks, 2), microbatches = 2}
  if obstacles.microbatches then
    obstacles.pp = "a pipeline needs micro-batches"
  elseif blocks > 1 and ranks > 1 then
    obstacles.pp = obstacle_to {pp = 2, stages = blocks, microbatches = 2}
  end
  return obstacles
end

local NAMES = {
  {"tp", "tp"}, {"cp", "cp"}, {"ep", "ep"}, {"microbatches", "micro-batches"}, {"pp", "pp"},
  {"recompute", "recomputation"},
}

---Pins what the model rules out, and refuses pins that it cannot follow.
---@param case dtlua.search.Case
---@param ranks integer
---@param pins dtlua.search.Pins
---@return string[] notes on what is left out
function limits.apply(case, ranks, pins)
  local survey, notes = case.survey, {}
  local obstacles = case.subject.path and find_obstacles(case, ranks) or {}
  if not survey.blocks[1] then
    obstacles.pp = "the model has no repeated blocks to cut between"
    obstacles.recompute = "the model has no repeated blocks"
  end
  obstacles.tp = survey.most_tp == 1 and "no Linear layers pair up as Colwise and Rowwise" or nil
  obstacles.cp = not survey.time and "the model has no dt.attention over dim 1 of its input" or nil
  obstacles.ep = survey.experts == 1 and "the model has no experts" or nil
  for _, entry in ipairs(NAMES) do
    local key, name = unpack(entry)
    local plain = key == "recompute" and "none" or 1
    if obstacles[key] and (pins[key] or plain) ~= plain then fail("cannot use %s: %s", name, obstacles[key]) end
    if obstacles[key] and not pins[key] then
      pins[key], notes[#notes + 1] = plain, key ~= "ep" and ("Without %s: %s."):format(name, obstacles[key]) or nil
    end
  end
  local stages = math.max(pins.stages or 1, pins.pp or 1)
  if pins.sequence_parallel and not survey.has_norms then
    fail("cannot use sequence parallelism: the model has no norms between Rowwise and Colwise layers")
  elseif stages > math.max(#survey.blocks, 1) then
    fail("a pipeline of %d stages needs a block for each, but the model has %d", stages, #survey.blocks)
  elseif (pins.microbatches or 1) > survey.rows then
    fail("%d micro-batches need a row each, but the batch has %d", pins.microbatches, survey.rows)
  end
  return notes
end

return limits
