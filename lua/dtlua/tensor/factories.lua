-- Making tensors. With a mesh or placements, each rank makes only its piece.

local ffi = require "ffi"
local arguments = require "dtlua.base.arguments"
local autograd = require "dtlua.autograd"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local random = require "dtlua.tensor.random"
local target = require "dtlua.tensor.target"
local unordered = require "dtlua.base.unordered"
local C = require("dtlua.base.native").C

local raise = errors.raise

---@alias dt.LikeFactory fun(x: dt.Tensor, options?: dt.FactoryOptions): dt.Tensor

---@class dt.Factories
---@field empty_like dt.LikeFactory `empty` with x's shape, dtype and layout, unless the options give others.
---@field zeros_like dt.LikeFactory `zeros` with x's shape, dtype and layout, unless the options give others.
---@field ones_like dt.LikeFactory `ones` with x's shape, dtype and layout, unless the options give others.
---@field rand_like dt.LikeFactory `rand` with x's shape, dtype and layout, unless the options give others.
---@field randn_like dt.LikeFactory `randn` with x's shape, dtype and layout, unless the options give others.
local factories = {}

local COMMON, RANDOM, LOGSPACE = target.options_with(), target.options_with("generator"), target.options_with("base")
local DTYPE_OF_KIND = {
  [C.DT_ARGUMENT_BOOL] = C.DT_BOOL,
  [C.DT_ARGUMENT_COMPLEX] = C.DT_COMPLEX64,
}

local where = ffi.new("dt_target") --[[@as any]]
local values = arguments.array(2)
local requires_grad -- which goes with `where`

---@return any target a dt_target, valid until the next call
local function aim(op, shape, options, allowed, default_dtype)
  where.ndim = checks.integers(op, "the shape", type(shape) == "number" and { shape } or shape, where.shape)
  local dtype, mesh, placements, device = target.parse(op, options, allowed)
  where.dtype, where.mesh, where.placements = dtype < 0 and default_dtype or dtype, mesh, placements
  where.device = device == "cpu" and "cpu" or device == "cuda" and "cuda" or nil -- constants stay alive
  requires_grad = options and options.requires_grad
  return where
end

---Makes the tensor that `aim` has described.
---@return dt.Tensor
local function make(op, fn, ...)
  return autograd.require_if(op, handles.make(op, fn, ...), requires_grad)
end

local function default_dtype(value, slot)
  if handles.is_tensor(value) then
    return handles.info("full", value).dtype
  end
  return DTYPE_OF_KIND[slot.kind] or type(value) == "cdata" and C.DT_INT64 or C.DT_FLOAT32
end

local function filled(op, shape, value, options)
  arguments.set(op, values[0], value)
  return make(op, C.dt_make_full, aim(op, shape, options, COMMON, default_dtype(value, values[0])), values)
end

local function patterned(op, kind, a, b, goal, options)
  arguments.set_scalar(op, values[0], a)
  arguments.set_scalar(op, values[1], b)
  local base = checks.typed(op, "base", options and options.base, "number", 10)
  return make(op, C.dt_make_pattern, goal, kind, values, base, random.stream(op, options and options.generator))
end

---A tensor whose elements are not set.
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.empty(shape, options)
  return make("empty", C.dt_make_full, aim("empty", shape, options, COMMON, C.DT_FLOAT32), nil)
end

---A tensor of zeros. With `mesh` or `placements` it is distributed, and each rank makes only its piece.
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.zeros(shape, options)
  return filled("zeros", shape, 0, options)
end

---A tensor of ones.
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.ones(shape, options)
  return filled("ones", shape, 1, options)
end

---A tensor with one value everywhere.
---@param shape integer[]
---@param value dt.Operand a 0-d tensor keeps its dtype
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.full(shape, value, options)
  return filled("full", shape, value, options)
end

---Uniform values in [0, 1). They do not depend on the layout.
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.rand(shape, options)
  return patterned("rand", C.DT_MAKE_UNIFORM, 0, 1, aim("rand", shape, options, RANDOM, C.DT_FLOAT32), options)
end

---Standard normal values. They do not depend on the layout.
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.randn(shape, options)
  return patterned("randn", C.DT_MAKE_NORMAL, 0, 1, aim("randn", shape, options, RANDOM, C.DT_FLOAT32), options)
end

---Uniform integers in [lo, hi).
---@param lo integer
---@param hi integer
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
---@overload fun(hi: integer, shape: integer[], options?: dt.FactoryOptions): dt.Tensor
function factories.randint(lo, hi, shape, options)
  local op = "randint"
  if type(hi) == "table" and options == nil then
    lo, hi, shape, options = 0, lo, hi --[[@as any]], shape --[[@as any]]
  end
  checks.integer(op, "the lower bound", lo)
  checks.integer(op, "the upper bound", hi)
  return patterned(op, C.DT_MAKE_INTEGERS, lo, hi, aim(op, shape, options, RANDOM, C.DT_INT64), options)
end

---@return number
local function bound(op, what, value)
  if handles.is_tensor(value) then
    if value.ndim ~= 0 then
      raise(op, "a tensor as %s must be 0-d", what)
    end
    value = value:item()
  end
  if checks.typed(op, what, value, "number") * 0 ~= 0 then
    raise(op, "%s must be finite, not %s", what, tostring(value))
  end
  return value
end

---start, start + step, ... up to but without stop. Whole numbers give int64.
---@param start number
---@param stop number
---@param step? number
---@param options? dt.FactoryOptions
---@return dt.Tensor
---@overload fun(start: number, stop: number, options?: dt.FactoryOptions): dt.Tensor
---@overload fun(stop: number, options?: dt.FactoryOptions): dt.Tensor
function factories.arange(start, stop, step, options)
  local op = "arange"
  if step == nil and options == nil and (stop == nil or type(stop) == "table") then
    start, stop, options = 0, start, stop --[[@as any]]
  elseif options == nil and type(step) == "table" then
    step, options = nil, step
  end
  start, stop, step = bound(op, "the start", start), bound(op, "the stop", stop), bound(op, "the step", step or 1)
  if step == 0 or (stop - start) / step < 0 then
    raise(op, "a step of %s never leads from %s to %s", step, start, stop)
  end
  local whole = checks.is_whole(start) and checks.is_whole(stop) and checks.is_whole(step)
  local goal = aim(op, { math.ceil((stop - start) / step) }, options, COMMON, whole and C.DT_INT64 or C.DT_FLOAT32)
  if goal.dtype <= C.DT_INT64 and step % 1 ~= 0 then
    raise(op, "integers need a whole step, not %s; make floats, and cast them with to()", step)
  end
  start = goal.dtype <= C.DT_INT64 and math.modf(start) or start
  return patterned(op, C.DT_MAKE_ARANGE, start, step, goal)
end

local function spaced(op, kind, a, b, steps, options, allowed)
  a, b = bound(op, "the start", a), bound(op, "the end", b)
  local goal = aim(op, { checks.integer(op, "steps", steps) }, options, allowed, C.DT_FLOAT32)
  if goal.dtype <= C.DT_INT64 then a, b = math.modf(a), math.modf(b) end -- as in PyTorch
  return patterned(op, kind, a, b, goal, options)
end

---`steps` evenly spaced values from a to b.
---@param a number|dt.Tensor
---@param b number|dt.Tensor
---@param steps integer
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.linspace(a, b, steps, options)
  return spaced("linspace", C.DT_MAKE_LINSPACE, a, b, steps, options, COMMON)
end

---`base` (default 10) to the powers of linspace(a, b, steps).
---@param a number|dt.Tensor
---@param b number|dt.Tensor
---@param steps integer
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.logspace(a, b, steps, options)
  return spaced("logspace", C.DT_MAKE_LOGSPACE, a, b, steps, options, LOGSPACE)
end

---@return integer[] shape
---@return integer numel
local function measure(data)
  local shape, numel = {}, 1
  while type(data) == "table" do
    if #shape == C.DT_MAX_DIMS then
      raise("tensor", "the lists are nested more than %d deep", C.DT_MAX_DIMS)
    end
    shape[#shape + 1], numel, data = #data, numel * #data, data[1]
  end
  if numel * ffi.sizeof("dt_argument") >= 2 ^ 31 then
    raise("tensor", "%.0f values are too many to read from lists; load them from a file", numel)
  end
  return shape, numel
end

---A tensor from a number or from nested lists. Every rank gives all the values.
---@param data dt.Scalar|table
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.tensor(data, options)
  local shape, numel = measure(data)
  local flat, count, dtype = arguments.array(numel + 1), 0, nil
  local function visit(value, depth)
    if (type(value) == "table") ~= (depth <= #shape) or (depth <= #shape and #value ~= shape[depth]) then
      raise("tensor", "the lists are ragged: the first ones give the shape [%s], but another at depth %d differs",
        table.concat(shape, ", "), depth - 1)
    elseif depth <= #shape then
      for i = 1, checks.list("tensor", "the data", value) do
        visit(value[i], depth + 1)
      end
    else
      arguments.set_scalar("tensor", flat[count], value)
      dtype, count = math.max(dtype or C.DT_BOOL, default_dtype(value, flat[count])), count + 1
    end
  end
  visit(data, 1)
  local goal = aim("tensor", shape, options, COMMON, dtype or C.DT_FLOAT32)
  return make("tensor", C.dt_make_from_values, goal, flat)
end

---The options that repeat x's dtype and layout, unless others are given.
---@return dt.FactoryOptions
local function like(op, x, options, allowed)
  handles.info(op, x)
  local merged = { dtype = x.dtype, mesh = x.mesh }
  for key, value in unordered(checks.options(op, options, allowed)) do
    merged[key] = value
  end
  if merged.placements == nil and merged.mesh == x.mesh then
    merged.placements = x.placements
  end
  merged.device = merged.device or not merged.mesh and x.device or nil
  return merged
end

local function make_like(name, allowed)
  return function(x, options)
    local merged = like(name .. "_like", x, options, allowed)
    return errors.as_op(name .. "_like", factories[name], x.shape, merged)
  end
end

factories.empty_like = make_like("empty", COMMON)
factories.zeros_like = make_like("zeros", COMMON)
factories.ones_like = make_like("ones", COMMON)
factories.rand_like = make_like("rand", RANDOM)
factories.randn_like = make_like("randn", RANDOM)

---`full` with x's shape, dtype and layout, unless the options give others.
---@param x dt.Tensor
---@param value dt.Operand
---@param options? dt.FactoryOptions
---@return dt.Tensor
function factories.full_like(x, value, options)
  local merged = like("full_like", x, options, COMMON)
  return filled("full_like", x.shape, value, merged)
end

---`randint` with x's shape, dtype and layout, unless the options give others.
---@param x dt.Tensor
---@param lo integer
---@param hi integer
---@param options? dt.FactoryOptions
---@return dt.Tensor
---@overload fun(x: dt.Tensor, hi: integer, options?: dt.FactoryOptions): dt.Tensor
function factories.randint_like(x, lo, hi, options)
  if type(hi) ~= "number" and options == nil then lo, hi, options = 0, lo, hi --[[@as any]] end
  local merged = like("randint_like", x, options, RANDOM)
  return (errors.as_op("randint_like", factories.randint, lo, hi, x.shape, merged))
end

local GENERATOR = { "generator" }

local function redraw(op, kind, x, a, b, options)
  a, b = checks.typed(op, "the first argument", a, "number", 0), checks.typed(op, "the second argument", b, "number", 1)
  local merged = like(op, x, options, GENERATOR)
  local drawn = patterned(op, kind, a, b, aim(op, x.shape, merged, RANDOM), merged)
  arguments.set(op, values[0], drawn)
  handles.call(op, C.dt_set_item, handles.of(op, x), nil, 0, values)
  drawn:free()
  return x
end

---Fills x with uniform values in [lo, hi).
---@param x dt.Tensor
---@param lo? number default 0
---@param hi? number default 1
---@param options? {generator?: dt.Generator}
---@return dt.Tensor x
function factories.uniform_(x, lo, hi, options)
  return redraw("uniform_", C.DT_MAKE_UNIFORM, x, lo, hi, options)
end

---Fills x with normal values.
---@param x dt.Tensor
---@param mean? number default 0
---@param std? number default 1
---@param options? {generator?: dt.Generator}
---@return dt.Tensor x
function factories.normal_(x, mean, std, options)
  return redraw("normal_", C.DT_MAKE_NORMAL, x, mean, std, options)
end

return factories
