-- Arrays in plain Lua, {dtype=, shape=, values=} in row-major order, to make tensors and check them.

local dt = require "dtlua"
local ffi = require "ffi"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local arrays = {}

-- complex(real, imaginary) makes an element of a complex64 array. Other elements, even of bool, are numbers.
arrays.complex = ffi.typeof("complex")

-- The error allowed in a result of size 1, for each dtype that rounds.
local TOLERANCE = {float16 = 1e-3, bfloat16 = 8e-3, float32 = 2e-6, float64 = 1e-13, complex64 = 2e-6}

function arrays.is_inexact(dtype)
  return TOLERANCE[dtype] ~= nil
end

function arrays.count(shape)
  local count = 1
  for _, size in ipairs(shape) do count = count * size end
  return count
end

-- Returns draw(lo, hi), which gives whole numbers that depend only on the text `seed`, on any rank.
function arrays.generator(seed)
  local modulus, state = 2147483647, 1
  for i = 1, #seed do state = (state * 131 + seed:byte(i)) % (modulus - 1) + 1 end
  return function(lo, hi)
    state = state * 48271 % modulus
    return lo + math.floor(state / modulus * (hi - lo + 1))
  end
end

-- Nested lists in which the element at index (i, j, ...) is value_at(i * strides[1] + j * strides[2] + ...).
local function nest(shape, strides, value_at, dim, offset)
  if dim > #shape then return value_at(offset) end
  local list = {}
  for i = 1, shape[dim] do
    list[i] = nest(shape, strides, value_at, dim + 1, offset + (i - 1) * strides[dim])
  end
  return list
end

local function row_major_strides(shape)
  local strides, stride = {}, 1
  for dim = #shape, 1, -1 do strides[dim], stride = stride, stride * shape[dim] end
  return strides
end

local function reversed(list)
  local result = {}
  for i, item in ipairs(list) do result[#list + 1 - i] = item end
  return result
end

arrays.STORAGES = {"contiguous", "transposed", "spaced"}

-- A plain tensor with the array's values. `storage` is how they lie in memory: "contiguous" (the default),
-- "transposed" (the first dim varies fastest) or "spaced" (with a decoy before each element).
function arrays.to_tensor(array, storage)
  local shape, options = array.shape, {dtype = array.dtype}
  if arrays.count(shape) == 0 then return dt.zeros(shape, options) end
  local function value_at(offset)
    local value = array.values[offset + 1]
    if array.dtype == "bool" then return value ~= 0 end
    return value
  end

  local strides = row_major_strides(shape)
  if storage == "transposed" and #shape > 1 then
    local dims = {}
    for i = 1, #shape do dims[i] = #shape - i end
    return dt.tensor(nest(reversed(shape), reversed(strides), value_at, 1, 0), options):permute(dims)
  elseif storage == "spaced" then
    local decoy = array.dtype == "bool" or 99
    local function pair_at(offset) return {decoy, value_at(offset)} end
    return dt.tensor(nest(shape, strides, pair_at, 1, 0), options):select(-1, 1)
  end
  return dt.tensor(nest(shape, strides, value_at, 1, 0), options)
end

local function flatten(item, values)
  if type(item) == "table" then
    for _, inner in ipairs(item) do flatten(inner, values) end
  else
    values[#values + 1] = item == true and 1 or item or 0
  end
  return values
end

-- The global value of a tensor.
function arrays.from_tensor(x)
  local shape = {}
  for dim = 1, x.ndim do shape[dim] = x.shape[dim] end
  return {dtype = x.dtype, shape = shape, values = flatten(x:tolist(), {})}
end

-- The part of an array at the given indices: a list per dim, counting from 0.
function arrays.take(array, indices)
  local strides, shape, values = row_major_strides(array.shape), {}, {}
  local function visit(dim, offset)
    if dim > #indices then
      values[#values + 1] = array.values[offset + 1]
      return
    end
    for _, index in ipairs(indices[dim]) do visit(dim + 1, offset + index * strides[dim]) end
  end
  visit(1, 0)
  for dim, list in ipairs(indices) do shape[dim] = #list end
  return {dtype = array.dtype, shape = shape, values = values}
end

-- Such as "float32[5,3]".
function arrays.type_text(array)
  return ("%s[%s]"):format(array.dtype, table.concat(array.shape, ","))
end

local function close(expected, actual, tolerance)
  if type(expected) == "cdata" then
    return close(expected.re, actual.re, tolerance) and close(expected.im, actual.im, tolerance)
  end
  if expected == actual or (expected ~= expected and actual ~= actual) then return true end
  local size = math.abs(expected)
  return size < math.huge and math.abs(expected - actual) <= tolerance * (1 + size)
end

-- Says how two arrays differ, or returns nil. Floats may be `slack` tolerances apart; 0 asks for equality.
function arrays.difference(expected, actual, slack)
  if arrays.type_text(expected) ~= arrays.type_text(actual) or #expected.values ~= #actual.values then
    return ("got %s, expected %s"):format(arrays.type_text(actual), arrays.type_text(expected))
  end
  local tolerance = slack * (TOLERANCE[expected.dtype] or 0)
  for i, value in ipairs(expected.values) do
    if not close(value, actual.values[i], tolerance) then
      return ("element %d is %s, expected %s"):format(i - 1, tostring(actual.values[i]), tostring(value))
    end
  end
end

return arrays
