-- What the `init` of a standard layer needs: checks of its arguments, and its parameters.

local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"

local building = {}

---@param op_name string
---@param what string
---@param value any
---@return integer value
function building.check_size(op_name, what, value)
  if checks.integer(op_name, what, value) < 0 then
    errors.raise(op_name, "%s cannot be negative, got %d", what, value)
  end
  return value
end

---Also checks the values of the options that many layers have.
---@param op_name string
---@param opts any
---@param allowed string[]
---@return table opts
function building.check_options(op_name, opts, allowed)
  opts = checks.options(op_name, opts, allowed)
  checks.typed(op_name, "bias", opts.bias, "boolean", true)
  checks.typed(op_name, "dtype", opts.dtype, "string", "float32")
  checks.typed(op_name, "device", opts.device, "string", "auto")
  if opts.eps ~= nil and not (type(opts.eps) == "number" and opts.eps >= 0) then
    errors.raise(op_name, "eps must be a number that is not negative, got %s", checks.describe(opts.eps))
  end
  return opts
end

---A new list with an entry for each dim, from such a list or from one number.
---@param op_name string
---@param what string
---@param value any
---@param dims integer
---@param least integer
---@return integer[]
function building.per_dim(op_name, what, value, dims, least)
  if type(value) == "table" and checks.list(op_name, what, value) ~= dims then
    errors.raise(op_name, "%s needs one number or a list of %d, but has %d", what, dims, #value)
  end
  local list = {}
  for d = 1, dims do
    list[d] = checks.integer(op_name, what, type(value) == "table" and value[d] or value)
    if list[d] < least then errors.raise(op_name, "%s must be at least %d, got %d", what, least, list[d]) end
  end
  return list
end

---Gives a layer a parameter that `method` fills: at once, or later under dt.nn.deferred.
---@param layer dtlua.nn.Module
---@param name string
---@param shape integer[]
---@param opts {dtype?: dt.Dtype, device?: string}
---@param method string
function building.add_parameter(layer, name, shape, opts, method, ...)
  local slot = Slot.deferred(shape, opts.dtype or "float32", opts.device or dt.default_device())
  slot:fill(method, ...)
  if not deferred.is_active() then slot:get() end
  fields.register(fields.state("init", layer), name, "parameter", slot)
  return slot
end

return building
