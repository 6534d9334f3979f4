-- Reading a tensor's global value and metadata into Lua.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local unrolled = require "dtlua.base.unrolled"
local C = require("dtlua.base.native").C

---@class dt.ValueOps
local values = {}

local Complex = ffi.typeof("complex")

local sizes_metatable = {
  __index = function(_, key)
    if type(key) == "number" and key < 1 then
      errors.raise("shape", "this is a Lua list, which counts from 1; for dim %d use x:size(%d)", key, key)
    end
  end,
  __tostring = checks.shape_text,
}

local function copy_size(d, sizes, list)
  list[d] = tonumber(sizes[d - 1])
end

local function per_dim(op, x, field, dim)
  local info = handles.info(op, x)
  if dim ~= nil then
    return (tonumber(info[field][checks.dim(op, dim, info.ndim)]))
  end
  local list = setmetatable({}, sizes_metatable)
  unrolled.each(info.ndim, copy_size, info[field], list)
  return list
end

---The global size of a dim, or the whole shape.
---@param x dt.Tensor
---@param dim integer
---@return integer
---@overload fun(x: dt.Tensor): integer[]
function values.size(x, dim)
  return per_dim("size", x, "shape", dim) --[[@as integer]]
end

---The stride that a dim would have on one rank, in elements, or all of them.
---@param x dt.Tensor
---@param dim integer
---@return integer
---@overload fun(x: dt.Tensor): integer[]
function values.stride(x, dim)
  return per_dim("stride", x, "stride", dim) --[[@as integer]]
end

---The global number of elements.
---@param x dt.Tensor
---@return integer
function values.numel(x)
  local info, count = handles.info("numel", x), 1
  for d = 0, info.ndim - 1 do
    count = count * tonumber(info.shape[d])
  end
  return count
end

---@return fun(index: integer): any element by row-major index
local function download(op, x, count)
  local dtype = handles.info(op, x).dtype
  if count >= 2 ^ 27 then
    errors.raise(op, "%.0f elements are too many for a Lua table; read a part, or save the tensor to a file", count)
  end
  if dtype == C.DT_INT64 then
    local integers = ffi.new("int64_t[?]", count + 1)
    handles.call(op, C.dt_to_host, handles.of(op, x), integers, 8 * count)
    return function(i)
      local value = integers[i]
      return value <= 2 ^ 53 and value >= -2 ^ 53 and tonumber(value) or value
    end
  end
  local numbers = ffi.new("double[?]", (dtype == C.DT_COMPLEX64 and 2 or 1) * count + 1)
  handles.call(op, C.dt_read_numbers, handles.of(op, x), numbers)
  if dtype == C.DT_BOOL then
    return function(i) return numbers[i] ~= 0 end
  elseif dtype == C.DT_COMPLEX64 then
    return function(i) return Complex(numbers[2 * i], numbers[2 * i + 1]) end
  end
  return function(i) return numbers[i] end
end

---The global value of a one-element tensor. Bool gives a boolean, complex64 an FFI complex value, and an
---int64 beyond 2^53, which a Lua number would round, an FFI int64_t.
---@param x dt.Tensor
---@return any
function values.item(x)
  handles.info("item", x)
  if values.numel(x) ~= 1 then
    errors.raise("item", "needs one element, but the shape is %s; see tolist", tostring(values.size(x)))
  end
  return download("item", x, 1)(0)
end

---The global value as nested lists of what `item` gives.
---@param x dt.Tensor
---@return any
function values.tolist(x)
  local shape = per_dim("tolist", x, "shape")
  local element, taken = download("tolist", x, values.numel(x)), 0
  local function build(depth)
    if depth > #shape then
      taken = taken + 1
      return element(taken - 1)
    end
    local list = {}
    for i = 1, shape[depth] do
      list[i] = build(depth + 1)
    end
    return list
  end
  return build(1)
end

return values
