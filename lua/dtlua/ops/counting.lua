-- Distinct values, and how often values occur.

local autograd = require "dtlua.autograd"
local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local named = require "dtlua.ops.named"
local placements = require "dtlua.layout.placements"
local target = require "dtlua.tensor.target"
local flat = require("dtlua.ops").flat

---@class dt.CountingOps
local ops = {}

local function detached(op, x)
  handles.info(op, x)
  return autograd.methods.detach(x)
end

local function zeros_like(x, count, dtype)
  return factories.zeros({count}, target.beside(x, dtype))
end

-- Which slices of dim 0 differ from the one before them.
local function starts_of_runs(x)
  local starts = x:ne(x:roll(1, 0))
  while starts.ndim > 1 do starts = starts:any(-1) end
  starts[{{0, 1}}] = true
  return starts
end

local function first_of_runs(x, starts)
  return (flat.compress("unique", false, x, 0, starts or starts_of_runs(x)))
end

local function lengths_of_runs(starts)
  local places = starts:argwhere():squeeze(1)
  return (places:roll(-1, 0) - places - 1) % math.max(starts:size(0), 1) + 1
end

-- The values, and those of the others that were asked for.
local function requested(op, given, values, find_inverse, find_counts)
  local results = {values}
  if checks.typed(op, "return_inverse", given.return_inverse, "boolean", false) then results[2] = find_inverse() end
  if checks.typed(op, "return_counts", given.return_counts, "boolean", false) then
    results[#results + 1] = find_counts()
  end
  return unpack(results)
end

---Drops each element, or each slice of `dim`, that equals the one before it. With `return_inverse` it also gives the
---place of each one in the result, and then with `return_counts` the length of each run.
---@param x dt.Tensor
---@param ... boolean|integer|{return_inverse?: boolean, return_counts?: boolean, dim?: integer}
---@return dt.Tensor ...
function ops.unique_consecutive(x, ...)
  local op = "unique_consecutive"
  local given = named(op, {"return_inverse", "return_counts", "dim"}, ...)
  x = detached(op, x)
  local dim = given.dim and checks.dim(op, given.dim, x.ndim)
  local slices = dim and x:transpose(0, dim) or x:flatten()
  local starts = starts_of_runs(slices)
  return requested(op, given, first_of_runs(slices, starts):transpose(0, dim or 0),
    function() return (starts:cumsum(0) - 1):reshape(dim and {x:size(dim)} or x.shape) end,
    function() return lengths_of_runs(starts) end)
end

-- Gives a tensor `cut` on the axes that shard x, and replicates it on the others.
local function laid_out(tensor, x, cut)
  if not x.mesh then return tensor end
  local goal = {}
  for axis, placement in ipairs(x.placements) do
    goal[axis] = placement.dim and cut or placements.Replicate()
  end
  return tensor:redistribute(goal)
end

-- Sorts the slices by each of their elements in turn, from the last in row-major order.
local function unique_slices(x, dim, given)
  local whole = laid_out(x, x, nil)
  local keys, count = whole:unsqueeze(0):transpose(0, dim + 1):flatten(1), x:size(dim)
  local order = factories.arange(0, count, target.beside(x, "int64"))
  for column = keys:size(1) - 1, 0, -1 do
    local previous = order
    order = handles.scope(function() return previous:take(keys:select(1, column):take(previous):argsort()) end)
    previous:free()
  end
  local sorted = whole:transpose(0, dim):index_select(0, order)
  local starts = starts_of_runs(sorted)
  return requested("unique", given, laid_out(first_of_runs(sorted, starts), x, placements.Shard(0)):transpose(0, dim),
    function() return zeros_like(x, count, "int64"):index_copy(0, order, starts:cumsum(0) - 1) end,
    function() return lengths_of_runs(starts) end)
end

---The distinct elements, or slices of `dim`, in ascending order. No NaN equals another. With `return_inverse` it also
---gives the place of each one in the result, and then with `return_counts` how often each occurs.
---@param x dt.Tensor
---@param ... boolean|integer|{sorted?: boolean, return_inverse?: boolean, return_counts?: boolean, dim?: integer}
---@return dt.Tensor ...
function ops.unique(x, ...)
  local op = "unique"
  local given = named(op, {"sorted", "return_inverse", "return_counts", "dim"}, ...)
  checks.typed(op, "sorted", given.sorted, "boolean", true)
  x = detached(op, x)
  if given.dim then return unique_slices(x, checks.dim(op, given.dim, x.ndim), given) end
  -- Only the values that are distinct within a rank travel.
  local elements = x:flatten()
  local sorted = first_of_runs(flat.sort_blocks(op, false, elements))
  sorted = x.mesh and sorted:sort() or sorted
  local values = x.mesh and first_of_runs(sorted) or sorted
  local inverse
  local function find_inverse()
    if not inverse then
      inverse = flat.count_below(op, false, values, elements)
      local is_nan = x.dtype:find "float" and elements:isnan()
      inverse = is_nan and inverse + (is_nan:cumsum(0) - 1) * is_nan or inverse
    end
    return inverse
  end
  return requested(op, given, laid_out(values, x, placements.Shard(0)),
    function() return find_inverse():reshape(x.shape) end,
    function()
      local ones = factories.ones_like(find_inverse())
      return laid_out(zeros_like(x, values:size(0), "int64"):index_add(0, inverse, ones), x, placements.Shard(0))
    end)
end

---How often each of 0, 1, ... occurs in a vector of ids, or the sum of their `weights`. The result has an entry for
---the largest id, and at least `minlength`.
---@param ids dt.Tensor
---@param ... dt.Tensor|integer|{weights?: dt.Tensor, minlength?: integer}
---@return dt.Tensor
function ops.bincount(ids, ...)
  local op = "bincount"
  local given = named(op, {"weights", "minlength"}, ...)
  local weights, length = given.weights, checks.integer(op, "minlength", given.minlength or 0)
  if handles.info(op, ids).ndim ~= 1 or not ids.dtype:find "int" or length < 0 then
    errors.raise(op, "needs a vector of integers and a minlength of 0 or more, but got %s %s and %d", ids.dtype,
      ids.shape, length)
  end
  if weights and handles.info(op, weights) and tostring(weights.shape) ~= tostring(ids.shape) then
    errors.raise(op, "the weights need the shape of the ids, %s, not %s", ids.shape, weights.shape)
  end
  if ids:size(0) == 0 then return zeros_like(ids, length, "int64") end
  length = math.max(length, tonumber(ids:max():item()) + 1)
  weights = weights and weights:to(weights.dtype == "float32" and "float32" or "float64") or ids:eq(ids):to("int64")
  return zeros_like(ids, length, weights.dtype):index_add(0, ids, weights)
end

---Counts the elements in `bins` (default 100) equal parts of the range from `min` to `max`. If those are equal, as
---by default, it is the range of x. The counts have x's dtype.
---@param x dt.Tensor
---@param ... number|{bins?: integer, min?: number, max?: number}
---@return dt.Tensor
function ops.histc(x, ...)
  local op = "histc"
  local given = named(op, {"bins", "min", "max"}, ...)
  local bins = checks.integer(op, "bins", given.bins or 100)
  local lo, hi = checks.typed(op, "min", given.min, "number", 0), checks.typed(op, "max", given.max, "number", 0)
  if bins < 1 or not (hi - lo >= 0 and hi - lo < math.huge) then
    errors.raise(op, "needs 1 bin or more, and finite bounds in ascending order, but got %d, %g and %g", bins, lo, hi)
  end
  local values = detached(op, x):flatten()
  values = values:to(x.dtype:find "float[13]" and "float32" or "float64")
  if lo == hi and x:numel() > 0 then
    local least, most = values:min(), values:max()
    local margin, width = least:eq(most):to(values.dtype), most - least
    lo, hi = flat.require(op, false, least - margin, width:lt(math.huge), width, "finite range"), most + margin
  end
  local inside = values:ge(lo):logical_and(values:le(hi))
  local places = ((values - lo) * bins / (hi - lo)):masked_fill(inside:logical_not(), 0):to("int64"):minimum(bins - 1)
  return zeros_like(x, bins, "int64"):index_add(0, places, inside:to("int64")):to(x.dtype)
end

return composite(ops)
