-- Casts to other dtypes, and moves to other devices.

local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local unordered = require "dtlua.base.unordered"
local flat = require("dtlua.ops").flat
local C = require("dtlua.base.native").C

---@class dt.CastOptions
---@field copy? boolean whether the result gets its own memory even if nothing changes
---@field memory_format? "preserve_format"|"contiguous_format"|"channels_last"|"channels_last_3d" its strides
---@field non_blocking? boolean it has no effect

---@class dt.CastOps
local ops = {}

---@alias dt.Cast fun(x: dt.Tensor, options?: dt.CastOptions): dt.Tensor

---These are not functions of `dt`, where `dt.float` would pass for a dtype.
---@class dt.CastMethods
---@field float dt.Cast The same as `x:to("float32")`.
---@field double dt.Cast The same as `x:to("float64")`.
---@field half dt.Cast The same as `x:to("float16")`.
---@field bfloat16 dt.Cast The same as `x:to("bfloat16")`.
---@field long dt.Cast The same as `x:to("int64")`.
---@field int dt.Cast The same as `x:to("int32")`.
---@field short dt.Cast The same as `x:to("int16")`.
---@field char dt.Cast The same as `x:to("int8")`.
---@field byte dt.Cast The same as `x:to("uint8")`.
---@field bool dt.Cast The same as `x:to("bool")`.
---@field cfloat dt.Cast The same as `x:to("complex64")`.
---@field cpu dt.Cast The same as `x:to("cpu")`.
---@field cuda dt.Cast The same as `x:to("cuda")`.
local methods = {}

local OPTIONS = { "copy", "memory_format", "non_blocking" }

-- The order of the dims in memory, and its inverse.
local CHANNELS_LAST = {
  channels_last = { { 0, 2, 3, 1 }, { 0, 3, 1, 2 } },
  channels_last_3d = { { 0, 2, 3, 4, 1 }, { 0, 4, 1, 2, 3 } },
}

local function convert(op, x, goal)
  local had = handles.info(op, x).dtype
  if goal == "cpu" or goal == "cuda" then
    return x.device == goal and x or handles.make(op, C.dt_to_device, handles.of(op, x), goal)
  end
  return dtypes.code(op, goal) == had and x or flat.to(op, false, x, goal)
end

local function lay_out(op, x, format)
  local orders = CHANNELS_LAST[format]
  if orders and x.ndim ~= #orders[1] then
    errors.raise(op, '"%s" needs %d dims, not %d', format, #orders[1], x.ndim)
  elseif not orders and format ~= "contiguous_format" then
    errors.raise(op, 'memory_format must be "preserve_format", "contiguous_format", "channels_last" or '
      .. '"channels_last_3d", not %s', checks.describe(format))
  end
  return orders and x:permute(orders[1]):contiguous():permute(orders[2]) or x:contiguous()
end

local function convert_fully(op, x, first, second, options)
  options = checks.options(op, options, OPTIONS)
  checks.typed(op, "non_blocking", options.non_blocking, "boolean", false)
  if handles.is_tensor(first) and second == nil then first, second = first.device, first.dtype end
  local result = convert(op, x, first)
  result = second == nil and result or convert(op, result, second)
  if checks.typed(op, "copy", options.copy, "boolean", false) and rawequal(result, x) then result = x:clone() end
  local format = options.memory_format or "preserve_format"
  return format == "preserve_format" and result or lay_out(op, result, format)
end

local function cast(op, x, first, second, options)
  if type(first) == "string" and type(second) == "nil" and type(options) == "nil" then
    return (convert(op, x, first))
  end
  return (errors.as_op(op, handles.scope, convert_fully, op, x, first, second, options))
end

---Casts to a dtype or moves to a device, or both. Gives x itself if nothing would change.
---@param x dt.Tensor
---@param goal dt.Dtype|"cpu"|"cuda"|dt.Tensor a tensor stands for its dtype and device, but not for its layout
---@param dtype? dt.Dtype|dt.CastOptions after a device
---@param options? dt.CastOptions
---@return dt.Tensor
function ops.to(x, goal, dtype, options)
  if type(dtype) == "table" and options == nil then return (cast("to", x, goal, nil, dtype)) end
  return (cast("to", x, goal, dtype, options))
end

---Casts x to the dtype of another tensor, and moves it to that one's device.
---@param x dt.Tensor
---@param other dt.Tensor
---@return dt.Tensor
function ops.type_as(x, other)
  handles.of("type_as", other)
  local same_device = handles.is_tensor(x) and x.device == other.device
  return (cast("type_as", x, same_device and other.dtype or other))
end

for name, goal in unordered {
  float = "float32", double = "float64", half = "float16", bfloat16 = "bfloat16", long = "int64", int = "int32",
  short = "int16", char = "int8", byte = "uint8", bool = "bool", cfloat = "complex64", cpu = "cpu", cuda = "cuda",
} do
  methods[name] = function(x, options) return (cast(name, x, goal, nil, options)) end
end

return { ops = ops, methods = methods }
