-- Converting the operands of an op in a sharded module's method, where they would not go together as they are.
--
-- A method may be a metric, a training step or a helper for one rank, so nothing is done to its arguments or to the
-- parameters until an op brings them together.

local Hold = require "dtlua.parallel.fsdp.hold"
local Slot = require "dtlua.nn.slot"
local autograd = require "dtlua.autograd"
local call = require "dtlua.ops.call"
local ffi = require "ffi"
local handles = require "dtlua.base.handles"
local inputs = require "dtlua.parallel.inputs"
local C = require("dtlua.base.native").C

local mixing = {}

local PRODUCTS = {
  matmul = true, linear = true, einsum = true, embedding = true, conv1d = true, conv2d = true, conv3d = true,
  conv_transpose1d = true, conv_transpose2d = true, conv_transpose3d = true,
}
local ARGUMENT_BYTES = ffi.sizeof("dt_argument") or 0

local compute_dtype ---@type dt.Dtype?
local backward ---@type any the dt_backward_state of the latest backward

-- The latest op's tensors, since C has only their handles, and the holds of those that were gathered.
local latest = {operands = {}, gathered = {}}

local function release()
  while latest.gathered[1] do
    table.remove(latest.gathered):release()
  end
  latest.operands = {}
end

---@return dtlua.parallel.Sharding? sharding if x is a fully sharded parameter
local function sharding_of(x)
  local slot = Slot.of(x)
  return slot and slot.sharding and slot.sharding.mesh == x.mesh and slot.sharding or nil
end

local function has_dtype(operands, dtype)
  for _, x in ipairs(operands) do
    if x.dtype == dtype then return true end
  end
  return false
end

local function gather_parameters(operands, is_product)
  local dtype
  for i, x in ipairs(operands) do
    local sharding = sharding_of(x)
    if sharding and (is_product or sharding.dtype ~= x.dtype and has_dtype(operands, sharding.dtype)) then
      local slot = Slot.of(x) --[[@as dtlua.nn.Slot]]
      table.insert(latest.gathered, Hold.new {slot, mesh = sharding.mesh, number = 0})
      operands[i], dtype = latest.gathered[#latest.gathered]:read(slot), dtype or sharding.dtype
    end
  end
  return dtype
end

-- A custom op's backward multiplies float32 gradients by float16 values, and that product does its own scaling.
local function is_in_backward()
  return backward and backward.need ~= C.DT_BACKWARD_DONE and not autograd.is_recording()
end

local function match_dtypes(operands, is_product)
  local dtype = gather_parameters(operands, is_product)
  if not is_product then return end
  dtype = dtype or has_dtype(operands, compute_dtype) and not is_in_backward() and compute_dtype
  for i, x in ipairs(dtype and operands or {}) do
    if x.dtype ~= dtype and Slot.is_trainable(x.dtype) then operands[i] = x:to(dtype) end
  end
end

---@param target dt.Tensor? that the op writes to
local function match_meshes(operands, target)
  local mesh = target and target.mesh
  for _, x in ipairs(target and {} or operands) do
    mesh = mesh or x.mesh
  end
  for i, x in ipairs(operands) do
    if mesh and not x.mesh and x.ndim > 0 then
      operands[i] = inputs.replicate_plain(x, mesh)
    elseif not mesh and x.mesh then
      operands[i] = x:full_tensor()
    end
  end
end

-- Converting runs other ops, which reuse the memory of this one's arguments.
local function convert(op, arguments, count, written)
  local operands, positions, target = {}, {}, written and handles.owner(written)
  for position = 0, count - 1 do
    if arguments[position].kind == C.DT_ARGUMENT_TENSOR then
      table.insert(operands, handles.owner(arguments[position].tensor))
      table.insert(positions, position)
    end
  end
  if #operands < (target and 1 or 2) then return end
  for _, x in ipairs(operands) do
    handles.info(op, x) -- refuses a freed tensor under the op's name
  end
  release()
  local saved_arguments = ffi.string(arguments, count * ARGUMENT_BYTES)
  local saved_lists = ffi.string(call.lists, ffi.sizeof(call.lists))
  if not target then match_dtypes(operands, PRODUCTS[op]) end
  match_meshes(operands, target)
  ffi.copy(arguments, saved_arguments, #saved_arguments)
  ffi.copy(call.lists, saved_lists, #saved_lists)
  for i, position in ipairs(positions) do
    arguments[position].tensor = handles.of(op, operands[i])
  end
  latest.operands = {operands, target}
end

local function before_call(op, fn, a, b, c, d)
  if fn == C.dt_op_call and c > 1 then
    convert(op, b, c)
  elseif fn == C.dt_op_call_in_place and c > 1 then
    convert(op, b, c, b[0].tensor)
  elseif fn == C.dt_set_item then
    convert(op, d, 1, a)
  elseif fn == C.dt_backward_resume then
    backward = a
  end
end

---Converts operands from now on, or stops.
---@param state dtlua.nn.State? of the module whose method is running
function mixing.set(state)
  compute_dtype = state and state.compute_dtype
  handles.watch_calls(state and before_call)
  if latest.operands[1] or latest.gathered[1] then release() end
end

return mixing
