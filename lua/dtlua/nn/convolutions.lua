-- The convolution layers, initialised as PyTorch's are.

local Module = require "dtlua.nn.module"
local arity = require "dtlua.base.arity"
local building = require "dtlua.nn.building"
local call = require "dtlua.ops.call"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"

local per_dim = building.per_dim

local PADDING_MODES = {"zeros", "reflect", "replicate", "circular"}

---@class dtlua.nn.ConvolutionOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[]
---@field padding? integer|integer[]|"same"|"valid"
---@field dilation? integer|integer[]
---@field groups? integer
---@field bias? boolean
---@field padding_mode? "zeros"|"reflect"|"replicate"|"circular"
---@field dtype? dt.Dtype
---@field device? string

---@class dtlua.nn.TransposedOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[]
---@field padding? integer|integer[]
---@field output_padding? integer|integer[]
---@field dilation? integer|integer[]
---@field groups? integer
---@field bias? boolean
---@field dtype? dt.Dtype
---@field device? string

-- The kernel's size may be given by position or among the options.
local function read_options(name, kernel_size, opts, allowed)
  if opts == nil and call.is_options(kernel_size) then kernel_size, opts = nil, kernel_size end
  opts = building.check_options(name, opts, allowed)
  return call.either(name, "kernel_size", kernel_size, opts.kernel_size), opts
end

local function read_arguments(layer, name, dims, in_channels, out_channels, kernel_size, opts)
  layer.in_channels = building.check_size(name, "in_channels", in_channels)
  layer.out_channels = building.check_size(name, "out_channels", out_channels)
  layer.kernel_size = per_dim(name, "kernel_size", kernel_size, dims, 1)
  layer.stride = per_dim(name, "stride", opts.stride or 1, dims, 1)
  layer.dilation = per_dim(name, "dilation", opts.dilation or 1, dims, 1)
  layer.groups = checks.integer(name, "groups", opts.groups or 1)
  if layer.groups < 1 or in_channels % layer.groups ~= 0 or out_channels % layer.groups ~= 0 then
    errors.raise(name, "groups must be positive and divide both %d and %d channels, got %d", in_channels, out_channels,
      layer.groups)
  end
end

local function add_parameters(layer, rows, columns, opts)
  local shape, fan_in = {rows, columns / layer.groups, unpack(layer.kernel_size)}, 1
  for d = 2, #shape do
    fan_in = fan_in * shape[d]
  end
  local bound = fan_in > 0 and 1 / math.sqrt(fan_in) or 0
  building.add_parameter(layer, "weight", shape, opts, "uniform_", -bound, bound)
  if opts.bias ~= false then
    building.add_parameter(layer, "bias", {layer.out_channels}, opts, "uniform_", -bound, bound)
  end
end

local function read_padding(layer, name, padding)
  local dims = #layer.kernel_size
  if padding == "same" and math.max(unpack(layer.stride)) > 1 then
    errors.raise(name, 'the padding "same" needs a stride of 1; give the padding as a number')
  elseif type(padding) == "string" and padding ~= "same" and padding ~= "valid" then
    errors.raise(name, 'padding must be a number, a list, "same" or "valid", got %q', padding)
  end
  return type(padding) == "string" and padding or per_dim(name, "padding", padding or 0, dims, 0)
end

-- The padding as dt.pad takes it.
local function both_ends(layer)
  local ends = {}
  for d = #layer.kernel_size, 1, -1 do
    local total = layer.padding == "same" and layer.dilation[d] * (layer.kernel_size[d] - 1)
      or layer.padding == "valid" and 0 or 2 * layer.padding[d]
    table.insert(ends, math.floor(total / 2))
    table.insert(ends, math.ceil(total / 2))
  end
  return ends
end

local function convolution(dims)
  local name, op = ("Conv%dd"):format(dims), dt[("conv%dd"):format(dims)]
  local Layer = Module:extend(name)

  ---@param in_channels integer
  ---@param out_channels integer
  ---@param kernel_size integer|integer[]
  ---@param opts? dtlua.nn.ConvolutionOptions
  function Layer:init(in_channels, out_channels, kernel_size, opts)
    kernel_size, opts = read_options(name, kernel_size, opts,
      {"kernel_size", "stride", "padding", "dilation", "groups", "bias", "padding_mode", "dtype", "device"})
    read_arguments(self, name, dims, in_channels, out_channels, kernel_size, opts)
    self.padding = read_padding(self, name, opts.padding)
    self.padding_mode = checks.choice(name, "padding_mode", opts.padding_mode or "zeros", PADDING_MODES)
    add_parameters(self, out_channels, in_channels, opts)
  end

  function Layer:forward(x)
    local padding = self.padding
    if self.padding_mode ~= "zeros" then x, padding = dt.pad(x, both_ends(self), self.padding_mode), 0 end
    return op(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
  end

  return arity.enforce(Layer, name)
end

local function transposed(dims)
  local name, op = ("ConvTranspose%dd"):format(dims), dt[("conv_transpose%dd"):format(dims)]
  local Layer = Module:extend(name)

  ---@param in_channels integer
  ---@param out_channels integer
  ---@param kernel_size integer|integer[]
  ---@param opts? dtlua.nn.TransposedOptions
  function Layer:init(in_channels, out_channels, kernel_size, opts)
    kernel_size, opts = read_options(name, kernel_size, opts,
      {"kernel_size", "stride", "padding", "output_padding", "dilation", "groups", "bias", "dtype", "device"})
    read_arguments(self, name, dims, in_channels, out_channels, kernel_size, opts)
    self.padding = per_dim(name, "padding", opts.padding or 0, dims, 0)
    self.output_padding = per_dim(name, "output_padding", opts.output_padding or 0, dims, 0)
    add_parameters(self, in_channels, out_channels, opts)
  end

  function Layer:forward(x)
    return op(x, self.weight, self.bias, self.stride, self.padding, self.output_padding, self.groups, self.dilation)
  end

  return arity.enforce(Layer, name)
end

---A layer that applies `dt.conv1d`.
local Conv1d = convolution(1)
---A layer that applies `dt.conv2d`.
local Conv2d = convolution(2)
---A layer that applies `dt.conv3d`.
local Conv3d = convolution(3)
---A layer that applies `dt.conv_transpose1d`.
local ConvTranspose1d = transposed(1)
---A layer that applies `dt.conv_transpose2d`.
local ConvTranspose2d = transposed(2)
---A layer that applies `dt.conv_transpose3d`.
local ConvTranspose3d = transposed(3)

return {
  Conv1d = Conv1d, Conv2d = Conv2d, Conv3d = Conv3d,
  ConvTranspose1d = ConvTranspose1d, ConvTranspose2d = ConvTranspose2d, ConvTranspose3d = ConvTranspose3d,
}
