-- The layers that pad, resize and flatten images. Their arguments are not those of their ops.

local Module = require "dtlua.nn.module"
local arity = require "dtlua.base.arity"
local building = require "dtlua.nn.building"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"

local layers = {}

local function add(name, op, init, forward)
  local Layer = Module:extend(name)
  Layer.init, Layer.forward = init, forward
  debug.getmetatable(Layer).about = ("A layer that applies `dt.%s`."):format(op)
  layers[name] = arity.enforce(Layer, name)
end

local function add_pad(name, dims, mode, has_value)
  ---@param padding integer|integer[] one for all ends, or two for each dim, from the last
  ---@param value? number only for a ConstantPad
  local function init(self, padding, value)
    self.padding = building.per_dim(name, "padding", padding, 2 * dims, -math.huge)
    if not has_value and value ~= nil then checks.no_more(name, value) end
    self.value = has_value and checks.typed(name, "the value", value, "number") or nil
  end
  add(name, "pad", init, function(self, x) return dt.pad(x, self.padding, mode, self.value) end)
end

for dims = 1, 3 do
  local suffix = dims .. "d"
  add_pad("ZeroPad" .. suffix, dims, "constant")
  add_pad("ConstantPad" .. suffix, dims, "constant", true)
  add_pad("ReflectionPad" .. suffix, dims, "reflect")
  add_pad("ReplicationPad" .. suffix, dims, "replicate")
  add_pad("CircularPad" .. suffix, dims, "circular")
end

local RESIZING = {"size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"}

---@param opts dt.InterpolateOptions
local function init_upsample(self, opts)
  opts = checks.options("Upsample", opts, RESIZING)
  for _, key in ipairs(RESIZING) do
    self[key] = opts[key]
  end
  if (self.size == nil) == (self.scale_factor == nil) then
    errors.raise("Upsample", "needs either a size or a scale_factor, as in Upsample {scale_factor = 2}")
  end
end

add("Upsample", "interpolate", init_upsample, function(self, x)
  return dt.interpolate(x, {size = self.size, scale_factor = self.scale_factor, mode = self.mode,
    align_corners = self.align_corners, recompute_scale_factor = self.recompute_scale_factor,
    antialias = self.antialias})
end)

---@param start_dim? integer default 1, which keeps the batch
---@param end_dim? integer default -1
local function init_flatten(self, start_dim, end_dim)
  self.start_dim = checks.integer("Flatten", "start_dim", start_dim or 1)
  self.end_dim = checks.integer("Flatten", "end_dim", end_dim or -1)
end

add("Flatten", "flatten", init_flatten, function(self, x) return dt.flatten(x, self.start_dim, self.end_dim) end)

---A layer that gives its input, such as in place of a classifier that is taken off.
local Identity = Module:extend("Identity")

function Identity.forward(_, x)
  return x
end

layers.Identity = arity.enforce(Identity, "Identity")

return layers
