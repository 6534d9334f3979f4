-- What the sweeps over the op table share: PyTorch's recorded answers, and trying a case in many layouts.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local layouts = require "spec.support.layouts"
local sampling = require "spec.support.sampling"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local op_sweep = {}

-- Combinations of layouts per case and mesh. It admits every layout of one input, and on 1-D meshes every pair
-- and every triple of vectors.
local FULL_LIMIT = 512

function op_sweep.parse_number(text)
  local real, imaginary = text:match("^(.*):(.*)$")
  return real and arrays.complex(tonumber(real), tonumber(imaginary)) or tonumber(text)
end

-- Maps a case's name to its list of arrays, or to false if PyTorch raised an error.
function op_sweep.read_recording(file)
  local here = debug.getinfo(1, "S").source:match("^@(.*)/") or "."
  local recording = {}
  for line in io.lines(here .. "/../fixtures/" .. file) do
    local name, answer = line:match("^([^#].*) = (.*)$")
    if name then
      local results = {}
      for dtype, sizes, numbers in answer:gmatch("(%w+)%[(.-)%]([^|]*)") do
        local array = {dtype = dtype, shape = {}, values = {}}
        for size in sizes:gmatch("%d+") do table.insert(array.shape, tonumber(size)) end
        for number in numbers:gmatch("%S+") do table.insert(array.values, op_sweep.parse_number(number)) end
        results[#results + 1] = array
      end
      recording[name] = #results > 0 and results or nil
    end
  end
  return recording
end

-- Failures are gathered and raised at the end of a test, so that all ranks keep making the same calls.
function op_sweep.assert_none(failures)
  if #failures == 0 then return end
  error(("%d failures:\n%s"):format(#failures, table.concat(failures, "\n", 1, math.min(#failures, 5))), 0)
end

local function candidate_layouts(case, mesh)
  local candidates = {}
  for i, input in ipairs(case.inputs) do
    candidates[i] = {}
    for _, layout in ipairs(layouts.all(mesh, input)) do
      table.insert(candidates[i], layout)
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

local function trial_text(trial)
  local words = {}
  for i, layout in ipairs(trial.layouts) do
    words[i] = layouts.text(layouts.placements(layout)) .. " " .. trial.storages[i]
  end
  return ("%s on ranks %s as %s, with %s"):format(
    trial.case.name, table.concat(trial.mesh.ranks, ","), table.concat(trial.mesh.shape, "x"),
    table.concat(words, "; "))
end

-- Returns a trial's inputs as tensors, and this rank's pieces of those that are distributed, as arrays.
function op_sweep.place_inputs(trial)
  local tensors, pieces = {}, {}
  for i, input in ipairs(trial.case.inputs) do
    if input.plain then
      tensors[i] = arrays.to_tensor(input)
    else
      tensors[i], pieces[i] = layouts.place(input, trial.mesh, trial.layouts[i], trial.seed .. i, trial.storages[i])
    end
  end
  return tensors, pieces
end

-- Adds to `failures` the problems that check(trial) returns, for about `sample` trials over all the meshes.
-- A trial has a `case`, a `mesh`, a `seed`, and per input one of `layouts` and one of `storages`.
function op_sweep.run(case, sample, failures, check)
  local meshes, draw = layouts.meshes(), arrays.generator(case.name .. dt.world_size())
  local takes = sampling.chooser(arrays.generator(case.name .. (os.getenv "DTLUA_EMULATED_ORDER" or "")))
  local lucky = draw(1, #meshes) -- the trials are dealt to the meshes in turn, from this one on
  for index, mesh in ipairs(meshes) do
    local limit = sampling.full and FULL_LIMIT or math.ceil((sample - (index - lucky) % #meshes) / #meshes)
    for number, combination in ipairs(combinations_of(case, mesh, limit, draw)) do
      local trial = {case = case, mesh = mesh, layouts = combination, seed = tostring(number), storages = {}}
      for i = 1, #combination do trial.storages[i] = arrays.STORAGES[draw(1, #arrays.STORAGES)] end
      local problem = takes() and dt.scope(check, trial)
      if problem then failures[#failures + 1] = trial_text(trial) .. ": " .. problem end
    end
  end
end

return op_sweep
