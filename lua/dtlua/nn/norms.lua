-- The layers that normalize channels, with PyTorch's parameters and buffers.

local Module = require "dtlua.nn.module"
local arity = require "dtlua.base.arity"
local building = require "dtlua.nn.building"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"

local function add_affine(layer, name, channels, opts, default)
  layer.eps, layer.affine = opts.eps or 1e-5, checks.typed(name, "affine", opts.affine, "boolean", default)
  if layer.affine then building.add_parameter(layer, "weight", {channels}, opts, "fill_", 1) end
  if layer.affine and opts.bias ~= false then building.add_parameter(layer, "bias", {channels}, opts, "fill_", 0) end
end

---@class dtlua.nn.TrackingOptions
---@field eps? number default 1e-5
---@field momentum? number|false a batch's share in the running statistics, by default 0.1; with false all count alike
---@field affine? boolean whether it has a weight and a bias
---@field bias? boolean
---@field track_running_stats? boolean whether `eval()` uses running statistics, in place of its input's
---@field dtype? dt.Dtype
---@field device? string

-- A layer that may keep running statistics. `default` is that of `affine` and `track_running_stats`.
local function tracking(name, default)
  local Layer = Module:extend(name)

  ---@param num_features integer the number of channels
  ---@param opts? dtlua.nn.TrackingOptions
  function Layer:init(num_features, opts)
    self.num_features = building.check_size(name, "num_features", num_features)
    opts = building.check_options(name, opts,
      {"eps", "momentum", "affine", "bias", "track_running_stats", "dtype", "device"})
    self.momentum = opts.momentum ~= false and checks.typed(name, "momentum", opts.momentum, "number", 0.1)
    self.track_running_stats = checks.typed(name, "track_running_stats", opts.track_running_stats, "boolean", default)
    add_affine(self, name, num_features, opts, default)
    if self.track_running_stats then
      local where = {dtype = opts.dtype, device = opts.device}
      self:register_buffer("running_mean", dt.zeros({num_features}, where))
      self:register_buffer("running_var", dt.ones({num_features}, where))
      self:register_buffer("num_batches_tracked", dt.zeros({}, {dtype = "int64", device = opts.device}))
    end
  end

  return Layer
end

-- The count changes only once the op has succeeded.
local function normalize(layer, op, x, counts)
  local updates = layer.training and layer.track_running_stats
  local mean, variance, momentum = layer.running_mean, layer.running_var, layer.momentum
  if layer.training and not updates then mean, variance = nil, nil end
  if updates and not momentum then momentum, counts = 1 / (layer.num_batches_tracked + 1):to("float64"), true end
  local y = op(x, mean, variance, layer.weight, layer.bias, layer.training or not mean, momentum or 0, layer.eps)
  if updates and counts then layer.num_batches_tracked:add_(1) end
  return y
end

local function check_dims(name, x, fewest, most)
  if not dt.is_tensor(x) or x.ndim < fewest or x.ndim > most then
    errors.raise(name, "needs a tensor of %s dims, got %s", fewest == most and most or fewest .. " or " .. most,
      dt.is_tensor(x) and "one of " .. x.ndim or checks.describe(x))
  end
end

local function batch_norm(dims)
  local name = ("BatchNorm%dd"):format(dims)
  local Layer = tracking(name, true)

  function Layer:forward(x)
    check_dims(name, x, dims == 1 and 2 or dims + 2, dims + 2)
    return normalize(self, dt.batch_norm, x, true)
  end

  return arity.enforce(Layer, name)
end

local function instance_norm(dims)
  local name = ("InstanceNorm%dd"):format(dims)
  local Layer = tracking(name, false)

  function Layer:forward(x)
    check_dims(name, x, dims + 1, dims + 2)
    if x.ndim == dims + 2 then return normalize(self, dt.instance_norm, x) end
    return normalize(self, dt.instance_norm, x:unsqueeze(0)):squeeze(0)
  end

  return arity.enforce(Layer, name)
end

---A layer that applies `dt.batch_norm` to [batch, channels] or [batch, channels, length].
local BatchNorm1d = batch_norm(1)
---A layer that applies `dt.batch_norm` to 2-D images.
local BatchNorm2d = batch_norm(2)
---A layer that applies `dt.batch_norm` to 3-D images.
local BatchNorm3d = batch_norm(3)
---A layer that applies `dt.instance_norm` to 1-D images. By default it has no parameters or buffers.
local InstanceNorm1d = instance_norm(1)
---A layer that applies `dt.instance_norm` to 2-D images. By default it has no parameters or buffers.
local InstanceNorm2d = instance_norm(2)
---A layer that applies `dt.instance_norm` to 3-D images. By default it has no parameters or buffers.
local InstanceNorm3d = instance_norm(3)

---A layer that applies `dt.group_norm`.
local GroupNorm = Module:extend("GroupNorm")

---@param num_groups integer
---@param num_channels integer
---@param opts? {eps?: number, affine?: boolean, bias?: boolean, dtype?: dt.Dtype, device?: string}
function GroupNorm:init(num_groups, num_channels, opts)
  self.num_groups = checks.integer("GroupNorm", "num_groups", num_groups)
  self.num_channels = building.check_size("GroupNorm", "num_channels", num_channels)
  if num_groups < 1 or num_channels % num_groups ~= 0 then
    errors.raise("GroupNorm", "num_groups must be positive and divide the %d channels, got %d", num_channels,
      num_groups)
  end
  opts = building.check_options("GroupNorm", opts, {"eps", "affine", "bias", "dtype", "device"})
  add_affine(self, "GroupNorm", num_channels, opts, true)
end

function GroupNorm:forward(x)
  return dt.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
end

return {
  BatchNorm1d = BatchNorm1d, BatchNorm2d = BatchNorm2d, BatchNorm3d = BatchNorm3d,
  InstanceNorm1d = InstanceNorm1d, InstanceNorm2d = InstanceNorm2d, InstanceNorm3d = InstanceNorm3d,
  GroupNorm = arity.enforce(GroupNorm, "GroupNorm"),
}
