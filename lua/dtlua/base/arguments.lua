-- Numbers and tensors as the arguments of C calls.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local C = require("dtlua.base.native").C

---A Lua number or boolean, or an FFI int64_t or complex value.
---@alias dt.Scalar number|boolean|ffi.cdata*

---@alias dt.Operand dt.Tensor|dt.Scalar

local Int64, Complex, SingleComplex = ffi.typeof("int64_t"), ffi.typeof("complex"), ffi.typeof("complex float")
local is_tensor, is_whole, TENSOR = handles.is_tensor, checks.is_whole, C.DT_ARGUMENT_TENSOR

local arguments = {
  ---@type fun(count: integer): any
  array = ffi.typeof("dt_argument[?]") --[[@as any]],
}

---@param op string
---@param slot any a dt_argument
---@param value any
function arguments.set_scalar(op, slot, value)
  local kind = type(value)
  slot.integer, slot.real, slot.imag = 0, 0, 0
  if is_whole(value) then
    slot.kind, slot.integer, slot.real = C.DT_ARGUMENT_INTEGER, value, value
  elseif kind == "number" then
    slot.kind, slot.real = C.DT_ARGUMENT_FLOAT, value
  elseif kind == "boolean" then
    slot.kind, slot.integer = C.DT_ARGUMENT_BOOL, value and 1 or 0
  elseif kind == "cdata" and ffi.istype(Int64, value) then
    slot.kind, slot.integer = C.DT_ARGUMENT_INTEGER, value
  elseif kind == "cdata" and (ffi.istype(Complex, value) or ffi.istype(SingleComplex, value)) then
    slot.kind, slot.real, slot.imag = C.DT_ARGUMENT_COMPLEX, value.re, value.im
  else
    errors.raise(op, "needs a number, but got %s", checks.describe(value))
  end
end

---@param op string
---@param slot any a dt_argument
---@param value any
function arguments.set(op, slot, value)
  if is_tensor(value) then
    slot.kind, slot.tensor = TENSOR, value.__handle
  elseif type(value) == "number" or type(value) == "boolean" or type(value) == "cdata" then
    arguments.set_scalar(op, slot, value)
  else
    handles.of(op, value)
  end
end

return arguments
