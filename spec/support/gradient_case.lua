-- The gradients of an op case: those of the sum of its float results, each times fixed weights.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local op_case = require "spec.support.op_case"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local gradient_case = {}

function gradient_case.is_float(dtype)
  return dtype:find("float") ~= nil
end

function gradient_case.is_finite(value)
  return math.abs(value) < math.huge
end

function gradient_case.all_finite(array)
  for _, value in ipairs(array.values) do
    if not gradient_case.is_finite(value) then return false end
  end
  return true
end

-- Whether the case may have gradients to test: it has float inputs, and they are small and finite.
function gradient_case.applies(case)
  for _, input in ipairs(case.inputs) do
    if input.dtype == "complex64" or #input.values > 100 or not gradient_case.all_finite(input) then return false end
  end
  return #gradient_case.variables(case) > 0 and not (case.refused or case.infinite)
end

-- The positions of the inputs that can have a gradient.
function gradient_case.variables(case)
  local positions = {}
  for i, input in ipairs(case.inputs) do
    if gradient_case.is_float(input.dtype) and not input.plain then positions[#positions + 1] = i end
  end
  return positions
end

-- The weights of result `number`, counted from 1. They are odd multiples of 1/4, so none is 0.
-- record_op_results.py has the same formula.
function gradient_case.weights(result, number)
  local shape, values = {unpack(result.shape)}, {}
  for i = 1, arrays.count(shape) do values[i] = (5 * i + number) % 7 / 2 - 1.25 end
  return {dtype = result.dtype, shape = shape, values = values}
end

-- The float results. An op that writes gets a copy, since a leaf must not be written to.
function gradient_case.results(case, tensors)
  local operands, results = {unpack(tensors)}, {}
  if op_case.is_in_place(case) then operands[1] = operands[1]:clone() end
  for _, result in ipairs(op_case.run(case, operands)) do
    if gradient_case.is_float(result.dtype) then results[#results + 1] = result end
  end
  return results
end

-- Runs forward and backward, and returns whether any result depended on the tensors at `positions`.
-- to_tensor(array) makes a tensor of weights.
function gradient_case.differentiate(case, tensors, positions, to_tensor)
  for _, position in ipairs(positions) do tensors[position]:requires_grad_() end
  local results = gradient_case.results(case, tensors)
  if #results == 0 or not results[1].requires_grad then return false end
  if #results == 1 then
    results[1]:backward(to_tensor(gradient_case.weights(results[1], 1)))
    return true
  end
  local total = 0
  for number, result in ipairs(results) do
    total = (result * to_tensor(gradient_case.weights(result, number))):sum() + total
  end
  total:backward()
  return true
end

-- A leaf's gradient as an array. One that nothing reached is zeros. That of a float16 leaf must be float32, and
-- is rounded as PyTorch's is.
function gradient_case.read(leaf)
  local grad = leaf.grad
  if grad and leaf.dtype == "float16" then
    assert(grad.dtype == "float32", "the gradient of a float16 leaf is " .. grad.dtype)
    grad = grad:to("float16")
  end
  return arrays.from_tensor(grad or dt.zeros(leaf.shape, {dtype = leaf.dtype}))
end

return gradient_case
