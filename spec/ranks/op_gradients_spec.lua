-- The gradient of every row of the op table: on one rank against PyTorch and against finite differences, and in
-- every layout against one rank.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local gradient_case = require "spec.support.gradient_case"
local groups = require "spec.support.op_cases"
local layouts = require "spec.support.layouts"
local op_sweep = require "spec.support.op_sweep"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local is_finite = gradient_case.is_finite

local SAMPLE_PER_OP = 72

-- Every other row must have a case with a gradient.
local NO_GRADIENT = {
  eq = true, ne = true, lt = true, le = true, gt = true, ge = true, isnan = true, logical_and = true,
  logical_or = true, logical_not = true, any = true, all = true, argmax = true, argmin = true,
}

local function converted(inputs, dtype, change)
  local copies = {}
  for i, input in ipairs(inputs) do
    copies[i] = input
    if gradient_case.is_float(input.dtype) and not input.plain then
      copies[i] = {dtype = dtype, shape = input.shape, values = {}}
      for j, value in ipairs(input.values) do copies[i].values[j] = change and change(value) or value end
    end
  end
  return copies
end

local function plain_tensors(inputs, storage)
  local tensors = {}
  for i, input in ipairs(inputs) do tensors[i] = arrays.to_tensor(input, storage) end
  return tensors
end

-- Maps each variable's position to its gradient, as an array; nil if the case has none.
local function plain_gradients(case, inputs, storage)
  local tensors, positions, gradients = plain_tensors(inputs, storage), gradient_case.variables(case), {}
  if not gradient_case.differentiate(case, tensors, positions, arrays.to_tensor) then return nil end
  for _, position in ipairs(positions) do gradients[position] = gradient_case.read(tensors[position]) end
  return gradients
end

local function has_dtype(case, dtype)
  for _, input in ipairs(case.inputs) do
    if input.dtype == dtype then return true end
  end
  return false
end

-- A half type anywhere in the case limits the precision of all its gradients.
local function first_difference(case, expected, actual, positions, slack)
  local coarsest = has_dtype(case, "bfloat16") and "bfloat16" or has_dtype(case, "float16") and "float16"
  for _, position in ipairs(positions) do
    local a, b = expected[position], actual[position]
    if a.dtype == b.dtype and a.dtype ~= "bfloat16" and (coarsest or has_dtype(case, "float32")) then
      a, b = unpack(converted({a, b}, coarsest or "float32"))
    end
    local problem = arrays.difference(a, b, coarsest and 4 or slack)
    if problem then return ("the gradient of input %d: %s"):format(position - 1, problem) end
  end
end

-- check(case) returns a problem or nothing.
local function check_each(cases, check)
  local failures = {}
  for _, case in ipairs(cases) do
    local ok, problem = pcall(dt.scope, check, case)
    if problem or not ok then failures[#failures + 1] = case.name .. ": " .. tostring(problem) end
  end
  op_sweep.assert_none(failures)
end

---- Against PyTorch, which decides ties, kinks and zeros ----

local recording = op_sweep.read_recording("op_gradients.txt")

local function check_recorded(case)
  if case.random then return nil end
  if not recording[case.name] then return "is not in the recording; run `make record-ops`" end
  local positions, expected = gradient_case.variables(case), {}
  for i, position in ipairs(positions) do expected[position] = recording[case.name][i] end
  for _, storage in ipairs(arrays.STORAGES) do
    local problem = first_difference(case, expected, plain_gradients(case, case.inputs, storage), positions, 4)
    if problem then return storage .. ": " .. problem end
  end
end

---- Against finite differences ----

local STEP = 2 ^ -17

-- Leaves out results that are not finite, such as masked scores, and says whether there were any.
local function weighted_sum(case, inputs)
  local total, singular = 0, false
  for number, result in ipairs(gradient_case.results(case, plain_tensors(inputs))) do
    local weights = gradient_case.weights(result, number).values
    for i, value in ipairs(arrays.from_tensor(result).values) do
      singular = singular or not is_finite(value)
      total = total + (is_finite(value) and value * weights[i] or 0)
    end
  end
  return total, singular
end

local function check_differences(case)
  if (case.op == "to" and case.arguments[2] ~= "float64") or not has_dtype(case, "float32") then return nil end
  -- The inputs are multiples of 1/4. Unequal shifts take them away from ties and kinks.
  local count = 0
  local inputs = converted(case.inputs, "float64", function(value)
    count = count + 1
    return value + (count * 0.618034 % 1 + 1) / 16
  end)
  local gradients = plain_gradients(case, inputs)
  for _, position in ipairs(gradient_case.variables(case)) do
    local values = inputs[position].values
    for i, value in ipairs(values) do
      values[i] = value + STEP
      local above, singular = weighted_sum(case, inputs)
      values[i] = value - STEP
      local below = weighted_sum(case, inputs)
      values[i] = value
      local expected, actual = (above - below) / (2 * STEP), gradients[position].values[i]
      local allowed = 1e-6 * (1 + math.abs(expected)) + 1e-9 * math.abs(above)
      local agrees = math.abs(actual - expected) <= allowed or (singular and not is_finite(actual))
      if not agrees then
        return ("element %d of input %d has gradient %s, expected %s"):format(i - 1, position - 1, actual, expected)
      end
    end
  end
end

---- Half types against float64 ----

local function check_halves(case)
  if case.op == "to" or not has_dtype(case, "float32") then return nil end
  for _, input in ipairs(case.inputs) do
    for _, value in ipairs(input.values) do
      if math.abs(value) > 16 or value * 4 % 1 ~= 0 then return nil end -- a half type may round it
    end
  end
  local expected = plain_gradients(case, converted(case.inputs, "float64"))
  for _, dtype in ipairs({"float16", "bfloat16"}) do
    local positions = gradient_case.variables(case)
    for _, position in ipairs(positions) do
      expected[position] = arrays.from_tensor(arrays.to_tensor(expected[position]):to(dtype))
    end
    local half = {inputs = converted(case.inputs, dtype)}
    local problem = first_difference(half, expected, plain_gradients(case, half.inputs), positions)
    if problem then return dtype .. ": " .. problem end
  end
end

---- Layouts against one rank ----

-- Often only one input wants a gradient, so that a derivative cannot lean on what the others save.
local function draw_positions(case, draw)
  local positions = gradient_case.variables(case)
  return draw(1, 3) == 1 and {positions[draw(1, #positions)]} or positions
end

local function check_placed(trial, expected)
  local case, mesh, draw = trial.case, trial.mesh, arrays.generator(trial.case.name .. trial.seed)
  local function place_weights(array)
    local choices = layouts.all(mesh, array)
    return (layouts.place(array, mesh, choices[draw(1, #choices)], trial.seed))
  end
  local tensors, positions, actual = op_sweep.place_inputs(trial), draw_positions(case, draw), {}
  gradient_case.differentiate(case, tensors, positions, place_weights)
  for _, position in ipairs(positions) do actual[position] = gradient_case.read(tensors[position]) end
  for _, position in ipairs(positions) do
    local leaf = tensors[position]
    local placed = leaf.grad and layouts.text(leaf.grad.placements)
    if placed and placed ~= layouts.text(leaf.placements) then
      return ("the gradient of input %d lies as %s"):format(position - 1, placed)
    end
  end
  return first_difference(case, expected, actual, positions, 32)
end

local function sweep(cases, failures)
  for _, case in ipairs(cases) do
    local expected = plain_gradients(case, case.inputs)
    op_sweep.run(case, SAMPLE_PER_OP / #cases, failures, function(trial)
      return select(2, pcall(check_placed, trial, expected))
    end)
  end
end

local function differentiable_cases(group)
  local cases = {}
  for _, case in ipairs(group.cases) do
    if gradient_case.applies(case) then
      local ok, results = pcall(gradient_case.results, case, plain_tensors(case.inputs))
      if ok and #results > 0 then cases[#cases + 1] = case end
    end
  end
  return cases
end

for _, group in ipairs(groups) do
  local cases = NO_GRADIENT[group.name] and {} or differentiable_cases(group)

  describe("the gradient of " .. group.name, function()
    if #cases > 0 and dt.world_size() > 1 then
      it("is that of one rank in every layout, and lies as its leaf does", function()
        local failures = {}
        sweep(cases, failures)
        op_sweep.assert_none(failures)
      end)
    elseif not NO_GRADIENT[group.name] then
      it("has a case", function()
        assert(#cases > 0, "list a case in spec/support/op_cases_listed.lua, or add the row to NO_GRADIENT")
      end)
      it("is PyTorch's", function() check_each(cases, check_recorded) end)
      it("agrees with finite differences in float64", function() check_each(cases, check_differences) end)
      it("is close to that in the half types", function() check_each(cases, check_halves) end)
    end
  end)
end
