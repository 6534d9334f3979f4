-- The ops that are not simply a row of the op table: casts and moves, and writes of a whole tensor.

local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local indexing = require "dtlua.ops.indexing"
local flat = require("dtlua.ops").flat
local C = require("dtlua.base.native").C

---@class dt.WriteOps
local ops = {}

---Casts to a dtype or moves to a device. Gives x itself if nothing would change.
---@param x dt.Tensor
---@param goal dt.Dtype|"cpu"|"cuda"
---@return dt.Tensor
function ops.to(x, goal)
  local had = handles.info("to", x).dtype
  if goal == "cpu" or goal == "cuda" then
    return x.device == goal and x or handles.make("to", C.dt_to_device, handles.of("to", x), goal)
  end
  return dtypes.code("to", goal) == had and x or flat.to("to", false, x, goal)
end

local overwrite = indexing.overwrite

---Writes a value into x, casting and broadcasting it. x keeps its layout.
---@param x dt.Tensor
---@param source dt.Operand
---@return dt.Tensor x
function ops.copy_(x, source)
  return overwrite("copy_", x, source)
end

---Sets every element to a value. x keeps its layout.
---@param x dt.Tensor
---@param value dt.Operand a number or a 0-d tensor
---@return dt.Tensor x
function ops.fill_(x, value)
  if handles.is_tensor(value) and handles.info("fill_", value).ndim ~= 0 then
    errors.raise("fill_", "a tensor as the value must be 0-d; see copy_")
  end
  return overwrite("fill_", x, value)
end

---Sets every element to 0.
---@param x dt.Tensor
---@return dt.Tensor x
function ops.zero_(x)
  return overwrite("zero_", x, 0)
end

return ops
