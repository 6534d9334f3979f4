-- Comparisons of whole tensors, which give a Lua boolean.

local composite = require "dtlua.ops.composite"
local values = require "dtlua.tensor.values"
local functions = require("dtlua.ops").functions

---@class dt.ComparisonOps
local ops = {}

---Whether two tensors have the same shape and equal elements. Like `item`, it waits for the global answer.
---@param a dt.Tensor
---@param b dt.Tensor
---@return boolean
function ops.equal(a, b)
  return table.concat(values.size(a), " ") == table.concat(values.size(b), " ") and functions.eq(a, b):all():item()
end

---Whether `isclose` holds for all elements. Like `item`, it waits for the global answer.
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.IscloseOptions
---@return boolean
function ops.allclose(a, b, options)
  return functions.isclose(a, b, options --[[@as any]]):all():item()
end

return composite(ops)
