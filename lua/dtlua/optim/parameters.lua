-- The parameters that an optimizer or dt.clip_grad_norm is given.
--
-- Sharding or casting a module replaces its tensors, so a parameter is held by its slot where it has one.

local Slot = require "dtlua.nn.slot"
local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local tracing = require "dtlua.capture.tracing"

local C = native.C
local parameters = {}

---A slot, or a tensor that belongs to no module.
---@alias dtlua.optim.Source dtlua.nn.Slot|dt.Tensor

local function find_source(op, position, value)
  local slot = Slot.following(value)
  if slot then return slot end
  if not dt.is_tensor(value) then
    errors.raise(op, "entry %d of the parameters must be a tensor, got %s", position, checks.describe(value))
  elseif not value.is_leaf then
    errors.raise(op, "entry %d of the parameters is the result of an op, so it gets no gradient; "
      .. "make a leaf with detach():requires_grad_()", position)
  end
  return value
end

---Reads a module, a tensor or a list of tensors. A parameter that is given twice comes once.
---@param op string
---@return dtlua.optim.Source[]
function parameters.read(op, given)
  local sources, seen = {}, {}
  if fields.find_state(given) then
    for i, entry in ipairs(fields.parameters(op, given)) do
      sources[i] = entry.slot
    end
    return sources
  elseif dt.is_tensor(given) or Slot.of(given) then
    given = {given}
  elseif type(given) ~= "table" then
    errors.raise(op, "needs a module or a list of parameters, got %s", checks.describe(given))
  end
  for i = 1, checks.list(op, "the parameters", given) do
    local source = find_source(op, i, given[i])
    if not seen[source] then table.insert(sources, source) end
    seen[source] = true
  end
  return sources
end

---The parameter's tensor now, or nil while it is deferred.
---@param source dtlua.optim.Source
---@return dt.Tensor?
function parameters.current(source)
  if dt.is_tensor(source) then return source --[[@as dt.Tensor]] end
  if source.tensor then tracing.watch(source --[[@as dtlua.nn.Slot]]) end
  return source.tensor
end

---Where a tensor lies, but replicated where it is Partial.
---@param tensor dt.Tensor
---@return {mesh: dt.Mesh?, placements: dt.Placement[]?, device: string}
function parameters.whole_layout(tensor)
  local placements = tensor.placements
  for axis, placement in ipairs(placements or {}) do
    placements[axis] = placement.dim and placement or dt.Replicate()
  end
  return {mesh = tensor.mesh, placements = placements, device = tensor.device}
end

local comparison = ffi.new("int32_t[1]")

---@param op string
---@param parameter dt.Tensor
---@return boolean
function parameters.has_grad(op, parameter)
  native.check(C.dt_compare_grad(handles.of(op, parameter), 0, comparison), op)
  return comparison[0] ~= C.DT_GRAD_NONE
end

---A parameter's gradient under a new handle, which the caller frees. Reading `grad` would instead hold the
---memory past zero_grad, until the next collection.
---@param op string
---@param parameter dt.Tensor
---@return dt.Tensor?
function parameters.peek_grad(op, parameter)
  return parameters.has_grad(op, parameter) and handles.make(op, C.dt_get_grad, handles.of(op, parameter)) or nil
end

return parameters
