-- One call of an op, as data: it can be named, run on tensors in any layout, or handed to PyTorch.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local op_case = {}

local Operand = {}

-- Stands for a tensor among a case's arguments. `content` is a list of values that the dtype holds exactly,
-- repeated as needed, or:
--   "any" (the default), "positive", "nonzero"   small numbers; floats are multiples of 1/4
--   "ties"                                       0, 1 and 2
--   "special"                                    small numbers, zeros, infinities and NaN
function op_case.operand(dtype, shape, content)
  return setmetatable({dtype = dtype, shape = shape, content = content or "any"}, Operand)
end

-- A 0-d operand that stays a plain tensor when the others are distributed.
function op_case.plain_scalar(dtype, value)
  return setmetatable({dtype = dtype, shape = {}, content = {value}, plain = true}, Operand)
end

function op_case.is_operand(value)
  return getmetatable(value) == Operand
end

-- A list of keys in a fixed order, without those of the list part.
function op_case.option_names(options)
  local names = {}
  for name in pairs(options) do
    if type(name) == "string" then names[#names + 1] = name end
  end
  table.sort(names)
  return names
end

local function text_of(value)
  if type(value) ~= "table" then return tostring(value) end
  if op_case.is_operand(value) then
    local content = value.content == "any" and "" or ":" .. text_of(value.content)
    return (value.plain and "plain " or "") .. arrays.type_text(value) .. content
  end
  local words = {}
  for i, item in ipairs(value) do words[i] = text_of(item) end
  for _, name in ipairs(op_case.option_names(value)) do
    words[#words + 1] = name .. "=" .. text_of(value[name])
  end
  return "{" .. table.concat(words, ",") .. "}"
end

local SPECIAL = {0 / 0, math.huge, -math.huge, 0}

local function draw_value(content, dtype, draw)
  if dtype == "bool" then return content == "nonzero" and 1 or draw(0, 1) end
  if dtype == "complex64" then
    return arrays.complex(draw_value(content, "float32", draw), draw_value(content, "float32", draw))
  end
  if content == "ties" then return draw(0, 2) end
  if content == "special" and draw(0, 1) == 0 then return SPECIAL[draw(1, #SPECIAL)] end
  local size = draw((content == "positive" or content == "nonzero") and 1 or 0, 12)
  local sign = (content == "positive" or dtype == "uint8" or size == 0 or draw(0, 1) == 0) and 1 or -1
  return sign * size / (arrays.is_inexact(dtype) and 4 or 1)
end

local function array_of(operand, draw)
  local content, values = operand.content, {}
  for i = 1, arrays.count(operand.shape) do
    if type(content) == "table" then
      values[i] = content[(i - 1) % #content + 1]
    else
      values[i] = draw_value(content, operand.dtype, draw)
    end
  end
  return {dtype = operand.dtype, shape = operand.shape, values = values, plain = operand.plain}
end

-- A copy of `value` with every operand in it replaced by convert(operand), from left to right.
local function substitute(value, convert)
  if type(value) ~= "table" then return value end
  if op_case.is_operand(value) then return convert(value) end
  local copy = {}
  for i, item in ipairs(value) do copy[i] = substitute(item, convert) end
  for _, name in ipairs(op_case.option_names(value)) do copy[name] = substitute(value[name], convert) end
  return copy
end

-- A case has `op`, `arguments`, a `name` that spells out the call, and an array in `inputs` per operand.
-- It must give the answer that was recorded from PyTorch, unless its maker sets one of the first two of these:
--   refused    the call must raise an error, which holds this text if it is a string
--   random     it draws random numbers; this function(case, results) gives the right results for what was drawn
--   stricter   it is refused, although PyTorch accepts it
--   infinite   its result is, so it has no gradient to test
function op_case.new(op, ...)
  local case = {op = op, arguments = {...}, inputs = {}}
  case.name = ("%s(%s)"):format(op, text_of(case.arguments):sub(2, -2))
  local draw = arrays.generator(case.name)
  substitute(case.arguments, function(operand) table.insert(case.inputs, array_of(operand, draw)) end)
  return case
end

-- The case's arguments, with the items of `inputs` in place of its operands.
function op_case.arguments_with(case, inputs)
  local count = 0
  return substitute(case.arguments, function()
    count = count + 1
    return inputs[count]
  end)
end

-- Calls that are written as syntax.
local SYNTAX = {
  ["+"] = function(a, b) return a + b end,
  ["-"] = function(a, b) return a - b end,
  ["*"] = function(a, b) return a * b end,
  ["/"] = function(a, b) return a / b end,
  ["^"] = function(a, b) return a ^ b end,
  ["%"] = function(a, b) return a % b end,
  negate = function(x) return -x end,
  index = function(x, index) return x[index] end,
  assign_ = function(x, index, value)
    x[index] = value
    return x
  end,
}

function op_case.is_in_place(case)
  return case.op:sub(-1) == "_"
end

-- Calls the case's op with a list of arguments, and returns a list of results.
function op_case.call(case, arguments)
  if case.random then dt.manual_seed(7) end
  local results = {(SYNTAX[case.op] or dt[case.op])(unpack(arguments))}
  return dt.is_tensor(results[1]) and results or results[1]
end

-- The same on a list of tensors, one per input.
function op_case.run(case, tensors)
  return op_case.call(case, op_case.arguments_with(case, tensors))
end

return op_case
