-- Writes of a whole tensor.

local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local indexing = require "dtlua.ops.indexing"

---@class dt.WriteOps
local ops = {}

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
