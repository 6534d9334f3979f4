-- The layers for images that have no parameters. Each keeps its arguments, and passes them to an op.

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

-- Options become fields, as in PyTorch.
local function keep_options(layer, name, opts, allowed)
  opts = checks.options(name, opts, allowed)
  for _, key in ipairs(allowed) do
    layer[key] = opts[key]
  end
end

local function keep_kernel(layer, name, dims, kernel_size, opts, allowed)
  layer.kernel_size = building.per_dim(name, "kernel_size", kernel_size, dims, 1)
  keep_options(layer, name, opts, allowed)
end

-- ---- Pooling ----

---@class dtlua.nn.MaxPoolOptions
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[]
---@field dilation? integer|integer[]
---@field ceil_mode? boolean
---@field return_indices? boolean

local function add_max_pool(name, op, dims)
  ---@param kernel_size integer|integer[]
  ---@param opts? dtlua.nn.MaxPoolOptions
  local function init(self, kernel_size, opts)
    keep_kernel(self, name, dims, kernel_size, opts, {"stride", "padding", "dilation", "ceil_mode", "return_indices"})
  end
  add(name, op, init, function(self, x)
    return dt[op](x, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices)
  end)
end

---@class dtlua.nn.AvgPoolOptions
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[]
---@field ceil_mode? boolean
---@field count_include_pad? boolean
---@field divisor_override? integer

local function add_avg_pool(name, op, dims)
  ---@param kernel_size integer|integer[]
  ---@param opts? dtlua.nn.AvgPoolOptions
  local function init(self, kernel_size, opts)
    keep_kernel(self, name, dims, kernel_size, opts,
      {"stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"})
  end
  add(name, op, init, function(self, x)
    return dt[op](x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad,
      self.divisor_override)
  end)
end

local function add_lp_pool(name, op, dims)
  ---@param norm_type number
  ---@param kernel_size integer|integer[]
  ---@param opts? {stride?: integer|integer[], ceil_mode?: boolean}
  local function init(self, norm_type, kernel_size, opts)
    self.norm_type = checks.typed(name, "norm_type", norm_type, "number")
    keep_kernel(self, name, dims, kernel_size, opts, {"stride", "ceil_mode"})
  end
  add(name, op, init, function(self, x)
    return dt[op](x, self.norm_type, self.kernel_size, self.stride, self.ceil_mode)
  end)
end

local function add_adaptive_pool(name, op, allowed)
  ---@param output_size integer|(integer|false)[]
  ---@param opts? {return_indices?: boolean} only for maxima
  local function init(self, output_size, opts)
    self.output_size = type(output_size) == "table" and output_size or checks.integer(name, "output_size", output_size)
    keep_options(self, name, opts, allowed)
  end
  add(name, op, init, function(self, x) return dt[op](x, self.output_size, {return_indices = self.return_indices}) end)
end

-- ---- Padding ----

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
  add_max_pool("MaxPool" .. suffix, "max_pool" .. suffix, dims)
  add_avg_pool("AvgPool" .. suffix, "avg_pool" .. suffix, dims)
  add_lp_pool("LPPool" .. suffix, "lp_pool" .. suffix, dims)
  add_adaptive_pool("AdaptiveMaxPool" .. suffix, "adaptive_max_pool" .. suffix, {"return_indices"})
  add_adaptive_pool("AdaptiveAvgPool" .. suffix, "adaptive_avg_pool" .. suffix, {})
  add_pad("ZeroPad" .. suffix, dims, "constant")
  add_pad("ConstantPad" .. suffix, dims, "constant", true)
  add_pad("ReflectionPad" .. suffix, dims, "reflect")
  add_pad("ReplicationPad" .. suffix, dims, "replicate")
  add_pad("CircularPad" .. suffix, dims, "circular")
end

-- ---- Others ----

---@param opts dt.InterpolateOptions
local function init_upsample(self, opts)
  keep_options(self, "Upsample", opts,
    {"size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"})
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

local SLIDING = {"dilation", "padding", "stride"}

---@param kernel_size integer|integer[]
---@param opts? {dilation?: integer|integer[], padding?: integer|integer[], stride?: integer|integer[]}
local function init_unfold(self, kernel_size, opts)
  keep_kernel(self, "Unfold", 2, kernel_size, opts, SLIDING)
end

add("Unfold", "im2col", init_unfold, function(self, x)
  return dt.im2col(x, self.kernel_size, self.dilation, self.padding, self.stride)
end)

---@param output_size integer|integer[]
---@param kernel_size integer|integer[]
---@param opts? {dilation?: integer|integer[], padding?: integer|integer[], stride?: integer|integer[]}
local function init_fold(self, output_size, kernel_size, opts)
  self.output_size = building.per_dim("Fold", "output_size", output_size, 2, 1)
  keep_kernel(self, "Fold", 2, kernel_size, opts, SLIDING)
end

add("Fold", "fold", init_fold, function(self, x)
  return dt.fold(x, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
end)

---@param size integer how many channels count
---@param opts? {alpha?: number, beta?: number, k?: number}
local function init_response(self, size, opts)
  self.size = building.check_size("LocalResponseNorm", "the size", size)
  keep_options(self, "LocalResponseNorm", opts, {"alpha", "beta", "k"})
end

add("LocalResponseNorm", "local_response_norm", init_response, function(self, x)
  return dt.local_response_norm(x, self.size, self.alpha, self.beta, self.k)
end)

return layers
