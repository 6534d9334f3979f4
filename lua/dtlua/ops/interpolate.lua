-- Resizing images by a size or by factors. The op table's row takes a size, and the factors only as hints.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local flat = require("dtlua.ops").flat
local handles = require "dtlua.base.handles"
local values = require "dtlua.tensor.values"

local OP = "interpolate"
local OPTIONS = { "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias" }

local ops = {}

local function scaled_sizes(x, scale_factor)
  local shape, sizes, factors = values.size(x), {}, {}
  if type(scale_factor) == "table" and checks.list(OP, "scale_factor", scale_factor) ~= #shape - 2 then
    errors.raise(OP, "scale_factor needs one number, or one for each of the %d image dims, but has %d", #shape - 2,
      #scale_factor)
  end
  for d = 1, #shape - 2 do
    factors[d] = checks.typed(OP, "scale_factor", type(scale_factor) == "table" and scale_factor[d] or scale_factor,
      "number")
    sizes[d] = math.floor(shape[d + 2] * factors[d])
    if not (sizes[d] >= 1 and sizes[d] < 2 ^ 31) then
      errors.raise(OP, "a scale_factor of %g turns the size %d into %g", factors[d], shape[d + 2], sizes[d])
    end
  end
  return sizes, factors
end

local function resize(x, size, options)
  handles.of(OP, x)
  if (size == nil) == (options.scale_factor == nil) then
    errors.raise(OP, "needs either a size or a scale_factor, but got %s", size and "both" or "neither")
  end
  local factors = {}
  if not size then size, factors = scaled_sizes(x, options.scale_factor) end
  if checks.typed(OP, "recompute_scale_factor", options.recompute_scale_factor, "boolean", false) then factors = {} end
  return flat.resize_image(OP, false, x, size, options.mode, options.align_corners, options.antialias, factors[1],
    factors[2], factors[3])
end

---@class dt.InterpolateOptions
---@field size? integer|integer[] of the result's image
---@field scale_factor? number|number[] in place of a size
---@field mode? "nearest"|"nearest-exact"|"area"|"linear"|"bilinear"|"trilinear"|"bicubic"|"lanczos" default "nearest"
---@field align_corners? boolean whether the middles of the outer pixels stay in place, and not their edges
---@field recompute_scale_factor? boolean whether positions go by the rounded size, and not by the factor
---@field antialias? boolean whether shrinking averages all that a pixel covers

---Resizes the images of [batch, channels, image].
---@param x dt.Tensor
---@param size? integer|integer[]
---@param options? dt.InterpolateOptions
---@return dt.Tensor
function ops.interpolate(x, size, options)
  if options == nil and type(size) == "table" and size[1] == nil then size, options = nil, size --[[@as any]] end
  options = checks.options(OP, options, OPTIONS)
  if size and options.size then errors.raise(OP, "the size is given both by position and as an option") end
  return resize(x, size or options.size, options)
end

local function upsample(x, options, mode, align_corners)
  options = checks.options(OP, options, { "size", "scale_factor" })
  return resize(x, options.size, { scale_factor = options.scale_factor, mode = mode, align_corners = align_corners })
end

---`interpolate` with the mode "nearest".
---@param x dt.Tensor
---@param options {size?: integer|integer[], scale_factor?: number|number[]}
---@return dt.Tensor
function ops.upsample_nearest(x, options)
  return upsample(x, options, "nearest")
end

---`interpolate` with the mode "bilinear" and aligned corners.
---@param x dt.Tensor
---@param options {size?: integer|integer[], scale_factor?: number|number[]}
---@return dt.Tensor
function ops.upsample_bilinear(x, options)
  return upsample(x, options, "bilinear", true)
end

return composite(ops)
