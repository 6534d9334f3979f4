-- Every row of the op table: on one rank against PyTorch's answers, and in every layout against one rank.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local groups = require "spec.support.op_cases"
local layouts = require "spec.support.layouts"
local op_case = require "spec.support.op_case"
local sampling = require "spec.support.sampling"

-- How many combinations of layouts to try. The sample is shared among an op's cases and the meshes. The full
-- limit is per case and mesh: it admits every layout of one input, and on 1-D meshes every pair and every
-- triple of vectors.
local SAMPLE_PER_OP = sampling.count(160)
local FULL_LIMIT = 512

local function parse_number(text)
  local real, imaginary = text:match("^(.*):(.*)$")
  return real and arrays.complex(tonumber(real), tonumber(imaginary)) or tonumber(text)
end

-- Maps a case's name to its list of arrays, or to false if PyTorch raised an error.
local function read_recording()
  local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
  local recording = {}
  for line in io.lines(here .. "/../fixtures/op_results.txt") do
    local name, answer = line:match("^([^#].*) = (.*)$")
    if name then
      local results = {}
      for dtype, sizes, numbers in answer:gmatch("(%w+)%[(.-)%]([^|]*)") do
        local array = {dtype = dtype, shape = {}, values = {}}
        for size in sizes:gmatch("%d+") do table.insert(array.shape, tonumber(size)) end
        for number in numbers:gmatch("%S+") do table.insert(array.values, parse_number(number)) end
        results[#results + 1] = array
      end
      recording[name] = answer ~= "error" and results
    end
  end
  return recording
end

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

-- Failures are gathered and raised at the end of a test, so that all ranks keep making the same calls.
local function assert_none(failures)
  if #failures == 0 then return end
  error(("%d failures:\n%s"):format(#failures, table.concat(failures, "\n", 1, math.min(#failures, 5))), 0)
end

local MOVERS = {to = true, embedding = true, index_select = true, gather = true, sort = true, topk = true}

local function only_moves_data(group)
  return group.family == "shape" or MOVERS[group.name]
end

---- One rank against PyTorch ----

local function judge_plain(group, case, recorded, storage)
  if recorded == nil then return "is not in the recording; run `make record-ops`" end
  local actual, problem = evaluate_plain(case, storage)
  if case.refused then return actual and "was not refused" end
  -- What PyTorch merely lacks, such as a kernel for some dtype, dtlua may either refuse or provide.
  if not recorded or (case.optional and not actual) then return nil end
  return actual == nil and problem or difference(recorded, actual, only_moves_data(group) and 0 or 1)
end

---- Layouts against one rank ----

local function candidate_layouts(case, mesh)
  local candidates = {}
  for i, input in ipairs(case.inputs) do
    candidates[i] = {}
    for _, layout in ipairs(layouts.all(mesh, input)) do
      if not (case.no_terms and layouts.has_terms(layout)) then table.insert(candidates[i], layout) end
      if input.plain then break end
    end
  end
  return candidates
end

local function every_combination(candidates, total)
  local combinations = {}
  for number = 1, total do
    local combination, rest = {}, number - 1
    for i, list in ipairs(candidates) do
      combination[i], rest = list[rest % #list + 1], math.floor(rest / #list)
    end
    combinations[number] = combination
  end
  return combinations
end

local function find_like(list, model)
  for _, layout in ipairs(list) do
    local same = true
    for axis, choice in ipairs(layout) do same = same and choice.placement == model[axis].placement end
    if same then return layout end
  end
end

-- Independent draws would seldom meet the rules that avoid communication. So a third of the time all inputs
-- follow one leader's layout, and another third of the time the others are replicated.
local function draw_combination(candidates, draw)
  local combination = {}
  for i, list in ipairs(candidates) do combination[i] = list[draw(1, #list)] end
  local style, leader = draw(1, 3), draw(1, #candidates)
  for i, list in ipairs(candidates) do
    if style == 1 then combination[i] = find_like(list, combination[leader]) or combination[i] end
    if style == 2 and i ~= leader then combination[i] = list[1] end
  end
  return combination
end

-- Every combination of the inputs' layouts if there are at most `limit`, or else that many of them.
local function combinations_of(case, mesh, limit, draw)
  local candidates, total = candidate_layouts(case, mesh), 1
  for _, list in ipairs(candidates) do total = total * #list end
  if total <= limit then return every_combination(candidates, total) end
  local combinations = {}
  for number = 1, limit do combinations[number] = draw_combination(candidates, draw) end
  return combinations
end

-- Only sums of floats may round differently from one rank. Terms that cancel leave a larger error.
local function slack_for(group, combination)
  if only_moves_data(group) then return 0 end
  for _, layout in ipairs(combination) do
    if layouts.has_terms(layout) then return group.family == "product" and 32 or 8 end
  end
  return group.family == "elementwise" and 0 or 4
end

local function judge_placed(trial)
  local case, tensors, pieces = trial.case, {}, {}
  for i, input in ipairs(case.inputs) do
    if input.plain then
      tensors[i] = arrays.to_tensor(input)
    else
      tensors[i], pieces[i] =
        layouts.place(input, trial.mesh, trial.layouts[i], trial.seed .. i, trial.storages[i])
    end
  end
  local actual, results = evaluate(case, tensors)
  if not trial.expected then return actual and "was not refused, as it is on one rank" end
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
  return difference(trial.expected, actual, slack_for(trial.group, trial.layouts))
end

local function trial_text(trial)
  local words = {}
  for i, layout in ipairs(trial.layouts) do
    words[i] = layouts.text(layouts.placements(layout)) .. " " .. trial.storages[i]
  end
  return ("%s on ranks %s as %s, with %s"):format(
    trial.case.name, table.concat(trial.mesh.ranks, ","), table.concat(trial.mesh.shape, "x"),
    table.concat(words, "; "))
end

local function sweep(group, case, failures)
  local meshes, draw = layouts.meshes(), arrays.generator(case.name .. dt.world_size())
  local limit = sampling.full and FULL_LIMIT or math.ceil(SAMPLE_PER_OP / #group.cases / #meshes)
  local expected = evaluate_plain(case)
  for _, mesh in ipairs(meshes) do
    for number, combination in ipairs(combinations_of(case, mesh, limit, draw)) do
      local trial = {
        case = case, group = group, expected = expected, mesh = mesh, layouts = combination,
        seed = tostring(number), storages = {},
      }
      for i = 1, #combination do trial.storages[i] = arrays.STORAGES[draw(1, #arrays.STORAGES)] end
      local problem = dt.scope(judge_placed, trial)
      if problem then failures[#failures + 1] = trial_text(trial) .. ": " .. problem end
    end
  end
end

local recording = read_recording()

for _, group in ipairs(groups) do
  describe(group.name, function()
    it("gives PyTorch's answers on one rank", function()
      local failures, answered = {}, 0
      for _, case in ipairs(group.cases) do
        if recording[case.name] then answered = answered + 1 end
        for _, storage in ipairs(case.random and {} or arrays.STORAGES) do
          local problem = dt.scope(judge_plain, group, case, recording[case.name], storage)
          if problem then
            failures[#failures + 1] = ("%s, %s: %s"):format(case.name, storage, problem)
            break
          end
        end
      end
      assert_none(failures)
      assert(answered > 0, "no case has an answer; list some in spec/support/op_cases_listed.lua")
    end)

    it("gives the one-rank answer in every layout", function()
      local failures = {}
      for _, case in ipairs(group.cases) do
        if case.random then assert(evaluate_plain(case)) end
        sweep(group, case, failures)
      end
      assert_none(failures)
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
