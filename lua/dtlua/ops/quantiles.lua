-- Statistics that come from sorting. Each finds places in the sorted order, and gathers x there.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local named = require "dtlua.ops.named"
local table_ops = require "dtlua.ops"
local target = require "dtlua.tensor.target"

local flat = table_ops.flat

---@class dt.QuantileOps
local ops = {}

---@return dt.Tensor x with at least one dim, or flattened if no dim is given
---@return integer dim
local function along(op, x, dim)
  local ndim = handles.info(op, x).ndim
  local checked = checks.dim(op, dim or 0, math.max(ndim, 1))
  local rows = (not dim or ndim == 0) and x:flatten() or x
  if rows:size(checked) == 0 then
    errors.raise(op, "needs at least one element along dim %d, but the shape is %s", checked, rows.shape)
  end
  return rows, checked
end

local function values_and_indices(op, x, rows, dim, indices, keepdim)
  local values = rows:gather(dim, indices)
  if checks.typed(op, "keepdim", keepdim, "boolean", false) and x.ndim > 0 then return values, indices end
  return values:squeeze(dim), indices:squeeze(dim)
end

-- NaN sorts last, so the first one comes right after the `count` others.
local function median(op, x, ...)
  local given = named(op, {"dim", "keepdim"}, ...)
  if not given.dim and handles.info(op, x) and x:numel() == 0 and x.dtype:find "float" then return x:mean() end
  local rows, dim = along(op, x, given.dim)
  local count = rows:eq(rows):sum(dim, {keepdim = true})
  local place = (count - 1):maximum(0):floor_divide(2)
  if op == "median" then place = flat.where(op, false, count:lt(rows:size(dim)), count, place) end
  local indices = flat.nth_indices(op, false, rows, dim, place)
  local value, index = values_and_indices(op, x, rows, dim, indices, given.keepdim)
  if given.dim then return value, index end
  if not value.requires_grad then return value end
  -- As in `max`, the elements that tie share the gradient.
  local tied = x:eq(value):logical_or(x:isnan():logical_and(value:isnan()))
  return x:masked_fill(tied:logical_not(), -math.huge):max({keepdim = given.keepdim})
end

---The middle element, or the lower of the two. NaN wins. With a dim it gives values and indices along that.
---@param x dt.Tensor
---@param ... integer|{keepdim?: boolean} the dim, and the options
---@return dt.Tensor values
---@return dt.Tensor? indices
function ops.median(x, ...)
  return median("median", x, ...)
end

---The `median` of the elements that are not NaN.
---@param x dt.Tensor
---@param ... integer|{keepdim?: boolean} the dim, and the options
---@return dt.Tensor values
---@return dt.Tensor? indices
function ops.nanmedian(x, ...)
  return median("nanmedian", x, ...)
end

---The most frequent value along a dim (default -1), or the smallest of those, and the last index that holds it.
---@param x dt.Tensor
---@param ... integer|{keepdim?: boolean} the dim, and the options
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.mode(x, ...)
  local given = named("mode", {"dim", "keepdim"}, ...)
  local rows, dim = along("mode", x, given.dim or -1)
  local sorted, order = rows:detach():sort(dim)
  local runs = sorted:ne(sorted:roll(1, dim)):cumsum(dim)
  runs = runs - runs:slice(dim, 0, 1)
  local lengths = (runs * 0):scatter(dim, runs, 1, {reduce = "add"})
  local ends = lengths:cumsum(dim):gather(dim, lengths:argmax(dim, {keepdim = true}))
  return values_and_indices("mode", x, rows, dim, order:gather(dim, ends - 1), given.keepdim)
end

local function checked_fractions(op, q, x)
  local where = target.beside(x, x.dtype == "float64" and "float64" or "float32")
  if not handles.is_tensor(q) then
    if not (checks.typed(op, "q", q, "number") >= 0 and q <= 1) then
      errors.raise(op, "q must be from 0 to 1, not %g", q)
    end
    return factories.full({}, q, where)
  end
  if q.ndim > 1 then errors.raise(op, "q must be a number or a vector, but has the shape %s", q.shape) end
  local values = q:detach()
  local ok = flat.require(op, false, values, values:ge(0):logical_and(values:le(1)), values, "quantile"):eq(values)
  return (q.ndim == 0 and factories.zeros({}, where) + q or q:to(where.dtype)) * ok
end

-- Each gives a whole place, or two and how far to go from the first to the second.
local INTERPOLATIONS = {
  linear = function(places) return places:floor(), places:ceil(), places - places:detach():floor() end,
  midpoint = function(places) return places:floor(), places:ceil(), 0.5 end,
  lower = function(places) return places:floor() end,
  higher = function(places) return places:ceil() end,
  nearest = function(places) return places:round() end,
}

-- The values at fractional places in the sorted order of the last dim.
local function values_at(op, rows, places, interpolate)
  local low, high, weight = interpolate(places)
  local whole = (high and table_ops.functions.cat({low, high}, -1) or low):detach():to("int64")
  local values = rows:gather(-1, flat.nth_indices(op, false, rows, rows.ndim - 1, whole)):to(places.dtype)
  if not high then return values end
  local count = places:size(-1)
  return values:slice(-1, 0, count):lerp(values:slice(-1, count), weight)
end

local function quantile(op, x, q, ...)
  local given = named(op, {"dim", "keepdim", "interpolation"}, ...)
  local rows, dim = along(op, x, given.dim)
  local interpolate = INTERPOLATIONS[checks.choice(op, "interpolation", given.interpolation or "linear",
    {"linear", "lower", "higher", "midpoint", "nearest"})]
  if not x.dtype:find "float" then
    errors.raise(op, 'needs floating-point values, not %s; cast with to("float32")', x.dtype)
  end
  q = checked_fractions(op, q, x)
  rows = rows:unsqueeze(-1):transpose(dim, -1)
  local size, count = rows:size(-1), rows:eq(rows):sum(-1, {keepdim = true})
  -- float32 cannot count beyond 2^24.
  local places = q:flatten():to(size > 2 ^ 24 and "float64" or q.dtype) * (count - 1):maximum(0)
  if op == "quantile" then places = places:masked_fill(count:lt(size), size - 1) end
  local found = values_at(op, rows, places, interpolate):to(x.dtype)
  local shape = q.ndim > 0 and {q:size(0)} or {}
  for d = 0, x.ndim - 1 do
    local reduced = not given.dim or d == dim
    if not reduced or checks.typed(op, "keepdim", given.keepdim, "boolean", false) then
      shape[#shape + 1] = reduced and 1 or x:size(d)
    end
  end
  return found:unsqueeze(0):transpose(0, -1):reshape(shape)
end

---The value below which a fraction q of the elements lie, along a dim or of all. NaN wins. A vector q adds a first
---dim. `interpolation` is "linear" (default), "lower", "higher", "midpoint" or "nearest".
---@param x dt.Tensor
---@param q dt.Operand
---@param ... integer|{keepdim?: boolean, interpolation?: string} the dim, and the options
---@return dt.Tensor
function ops.quantile(x, q, ...)
  return quantile("quantile", x, q, ...)
end

---The `quantile` of the elements that are not NaN.
---@param x dt.Tensor
---@param q dt.Operand
---@param ... integer|{keepdim?: boolean, interpolation?: string} the dim, and the options
---@return dt.Tensor
function ops.nanquantile(x, q, ...)
  return quantile("nanquantile", x, q, ...)
end

return composite(ops)
