-- Checking the options of dt.fully_shard.

local Slot = require "dtlua.nn.slot"
local autograd = require "dtlua.autograd"
local axes = require "dtlua.parallel.axes"
local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"

local OP = "fully_shard"
local NAMES = {
  "axis", "compute_dtype", "reduce_dtype", "cast_forward_inputs", "reshard_after_forward", "ignored_params",
}

local options = {}

---@class dtlua.parallel.Settings
---@field mesh dt.Mesh
---@field axes integer[]
---@field dtype string?
---@field code integer
---@field reduce_code integer
---@field casts_inputs boolean
---@field stays boolean
---@field ignored table<dtlua.nn.Slot, true>

local function read_axes(mesh, given)
  if type(given) ~= "table" then return {axes.find(OP, mesh, given)} end
  local list, seen = {}, {}
  for i = 1, checks.list(OP, "axis", given) do
    list[i] = axes.find(OP, mesh, given[i])
    if seen[list[i]] then errors.raise(OP, "axis lists %s twice", checks.describe(given[i])) end
    seen[list[i]] = true
  end
  if not list[1] then errors.raise(OP, "axis is an empty list; name at least one axis of %s", tostring(mesh)) end
  return list
end

local function read_ignored(given)
  local ignored = {}
  for i = 1, given == nil and 0 or checks.list(OP, "ignored_params", given) do
    local slot = Slot.following(given[i])
    if slot and slot.is_parameter then
      ignored[slot] = true
    else
      errors.raise(OP, "ignored_params must list a module's parameters, as in {model.weight} or "
        .. "model.head:parameters(), but entry %d is %s", i, checks.describe(given[i]))
    end
  end
  return ignored
end

---@param mesh dt.Mesh
---@param opts dtlua.parallel.FullyShardOptions?
---@return dtlua.parallel.Settings
function options.read(mesh, opts)
  local given = checks.options(OP, opts, NAMES)
  local chosen, dtype = read_axes(mesh, given.axis), given.compute_dtype
  if dtype ~= nil and not Slot.is_trainable(dtype) then
    errors.raise(OP, 'compute_dtype must be a float such as "bfloat16", got %s', checks.describe(dtype))
  end
  return {
    mesh = mesh,
    axes = chosen,
    dtype = dtype,
    code = dtype and dtypes.code(OP, dtype) or 0,
    reduce_code = autograd.reduce_dtype_code(OP, given.reduce_dtype),
    casts_inputs = checks.typed(OP, "cast_forward_inputs", given.cast_forward_inputs, "boolean", true) and dtype ~= nil,
    stays = not checks.typed(OP, "reshard_after_forward", given.reshard_after_forward, "boolean", true),
    ignored = read_ignored(given.ignored_params),
  }
end

return options
