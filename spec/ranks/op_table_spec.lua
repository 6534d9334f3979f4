-- Every row of the op table: on one rank against PyTorch's answers, and in every layout against one rank.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local groups = require "spec.support.op_cases"
local layouts = require "spec.support.layouts"
local op_case = require "spec.support.op_case"
local op_sweep = require "spec.support.op_sweep"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local SAMPLE_PER_OP = 160

-- Runs a case and returns its results as arrays; or nil and the error.
local function evaluate(case, tensors)
  local ok, results = pcall(op_case.run, case, tensors)
  if not ok then return nil, tostring(results) end
  local values = {}
  for i, result in ipairs(results) do values[i] = arrays.from_tensor(result) end
  return values, results
end

local function evaluate_plain(case, storage)
  local tensors = {}
  for i, input in ipairs(case.inputs) do tensors[i] = arrays.to_tensor(input, storage) end
  return evaluate(case, tensors)
end

local function difference(expected, actual, slack)
  if #expected ~= #actual then return ("got %d results, expected %d"):format(#actual, #expected) end
  for i = 1, #expected do
    local problem = arrays.difference(expected[i], actual[i], slack)
    if problem then return problem end
  end
end

local MOVERS = {to = true, embedding = true, index_select = true, gather = true, sort = true, topk = true}

local function only_moves_data(group)
  return group.family == "shape" or MOVERS[group.name]
end

---- One rank against PyTorch ----

local function check_refusal(case, message)
  local as_expected = case.refused == true or message:find(case.refused, 1, true)
  if not as_expected or message:find("attempt to") then return "raised another error: " .. message end
end

local function check_plain(group, case, recorded, storage)
  local actual, problem = evaluate_plain(case, storage)
  if case.refused then return actual and "was not refused" or check_refusal(case, problem) end
  if not actual then return problem end
  local expected = case.random and case.random(case, actual) or recorded
  if not expected then return "has no answer in the recording; run `make record-ops`" end
  return difference(expected, actual, only_moves_data(group) and 0 or 1)
end

---- Layouts against one rank ----

-- Only sums of floats may round differently from one rank. Terms that cancel leave a larger error.
local function slack_for(group, combination)
  if only_moves_data(group) then return 0 end
  for _, layout in ipairs(combination) do
    if layouts.has_terms(layout) then return group.family == "product" and 32 or 8 end
  end
  return group.family == "elementwise" and 0 or 4
end

local function check_placed(trial, group, expected)
  local case = trial.case
  local tensors, pieces = op_sweep.place_inputs(trial)
  local actual, results = evaluate(case, tensors)
  if not expected then return actual and "was not refused, as it is on one rank" end
  if not actual then return results end

  local in_place = op_case.is_in_place(case)
  if in_place then
    if not rawequal(results[1], tensors[1]) then return "did not return its target" end
    local placed = layouts.text(tensors[1].placements)
    if placed ~= layouts.text(layouts.placements(trial.layouts[1])) then return "moved it to " .. placed end
  end
  for i = in_place and 2 or 1, #tensors do
    local change = pieces[i] and arrays.difference(pieces[i], arrays.from_tensor(tensors[i]:to_local()), 0)
    if change then return ("changed input %d: %s"):format(i - 1, change) end
  end
  for _, result in ipairs(results) do
    if result.mesh ~= trial.mesh then return "gave a result on another mesh" end
  end
  return difference(expected, actual, slack_for(group, trial.layouts))
end

local recording = op_sweep.read_recording("op_results.txt")

local function check_recorded(group)
  local failures, answered = {}, 0
  for _, case in ipairs(group.cases) do
    if recording[case.name] then answered = answered + 1 end
    for _, storage in ipairs(arrays.STORAGES) do
      local problem = dt.scope(check_plain, group, case, recording[case.name], storage)
      if problem then
        failures[#failures + 1] = ("%s, %s: %s"):format(case.name, storage, problem)
        break
      end
    end
  end
  op_sweep.assert_none(failures)
  assert(answered > 0, "no case has an answer; list some in spec/support/op_cases_listed.lua")
end

for _, group in ipairs(groups) do
  describe(group.name, function()
    if dt.world_size() == 1 then
      it("gives PyTorch's answers on one rank", function() check_recorded(group) end)
    end

    it("gives the one-rank answer in every layout", function()
      local failures = {}
      for _, case in ipairs(group.cases) do
        if case.random then assert(evaluate_plain(case)) end
        local expected = evaluate_plain(case)
        op_sweep.run(case, SAMPLE_PER_OP / #group.cases, failures, function(trial)
          return check_placed(trial, group, expected)
        end)
      end
      op_sweep.assert_none(failures)
    end)
  end)
end

describe("dropout", function()
  it("zeroes a share p of the elements, and scales the rest to keep the mean", function()
    dt.manual_seed(1)
    local counts = {[0] = 0, [4] = 0}
    for _, value in ipairs(dt.dropout(dt.full({4000}, 3), 0.25):tolist()) do
      counts[value] = assert(counts[value], "an element is neither zeroed nor scaled") + 1
    end
    assert.near(1000, counts[0], 110) -- four standard deviations
  end)
end)
