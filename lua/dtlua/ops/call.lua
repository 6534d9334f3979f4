-- Calling a row of the op table.

local ffi = require "ffi"
local arguments = require "dtlua.base.arguments"
local checks = require "dtlua.base.checks"
local handles = require "dtlua.base.handles"
local C = require("dtlua.base.native").C

local call = {
  ---@type table<string, ffi.cdata*>
  rows = {},
}

for _, row in ipairs(require "dtlua.ops.table") do
  call.rows[row.name] = row.pointer
end

local operands = arguments.array(4)
local attributes = ffi.new("dt_attributes") --[[@as any]]
local ATTRIBUTE_BYTES = ffi.sizeof(attributes) or 0
local first, second, third, fourth = operands[0], operands[1], operands[2], operands[3]
local set, fill, op_call = arguments.set, ffi.fill, C.dt_op_call

---@return any attributes a cleared dt_attributes, valid until the next call
function call.attributes()
  fill(attributes, ATTRIBUTE_BYTES)
  return attributes
end

---@param op string
---@param dim any
---@return any attributes likewise, with the dim as its one int
function call.along(op, dim)
  call.attributes()
  attributes.count, attributes.ints[0] = 1, checks.integer(op, "the dim", dim)
  return attributes
end

---@return any operands a dt_argument array, valid until the next call
function call.operands(op, count, a, b, c, d)
  set(op, first, a)
  if count > 1 then
    set(op, second, b)
  end
  if count > 2 then
    set(op, third, c)
  end
  if count > 3 then
    set(op, fourth, d)
  end
  return operands
end

---Runs a row on `count` operands, under any name.
---@param op string
---@param row ffi.cdata*
---@param given any its attributes, or nil
---@param count integer
---@return dt.Tensor
function call.run_row(op, row, given, count, a, b, c, d)
  return (handles.make(op, op_call, row, call.operands(op, count, a, b, c, d), count, given))
end

---Runs the row named `op`.
---@param op string
---@param given any
---@param count integer
---@return dt.Tensor
function call.run(op, given, count, a, b, c, d)
  return (call.run_row(op, call.rows[op], given, count, a, b, c, d))
end

return call
