-- Checking a fused program against the eager calls that it stands for.

local assert = require "luassert"
local dt = require "dtlua"

local fusion = {}

--- Tells -0 from 0, and takes NaN for NaN.
local function assert_same_bits(expected, found, what)
  assert.same({expected.dtype, expected.shape}, {found.dtype, found.shape}, what)
  local a, b = expected:to("float64"), found:to("float64")
  local same = a:eq(b):logical_and((1 / a):eq(1 / b)):logical_or(a:isnan():logical_and(b:isnan()))
  assert.is_true(same:all():item(), what)
end

local function clones(tensors)
  local copies = {}
  for i, tensor in ipairs(tensors) do copies[i] = tensor:clone() end
  return copies
end

--- Compares a replay's results, and what it leaves in its arguments, with an eager call's. Gives the program.
function fusion.check(fn, inputs, what)
  local program = dt.capture(fn, {fold = false, merge = false})
  local others = clones(inputs)
  for _, other in ipairs(others) do other:zero_() end
  program(unpack(others))
  local eager, replayed = clones(inputs), clones(inputs)
  local expected, found = {fn(unpack(eager))}, {program(unpack(replayed))}
  assert.equal(1, program.recordings)
  for i = 1, #expected do assert_same_bits(expected[i], found[i], what) end
  for i = 1, #inputs do assert_same_bits(eager[i], replayed[i], what) end
  return program
end

--- The kernels of rank 0, as in "fused(mul, add); sum".
function fusion.kernels(program)
  local names = {}
  for line in program:describe():gmatch("[^\n]+") do
    local name = line:match("^[%%%d, ]+ [<=]%-? (fused%b())") or line:match("^[%%%d, ]+ [<=]%-? ([%w_]+)")
    if name and not ({argument = true, captured = true, view = true, empty = true})[name] then
      names[#names + 1] = name
    end
  end
  return table.concat(names, "; ")
end

return fusion
