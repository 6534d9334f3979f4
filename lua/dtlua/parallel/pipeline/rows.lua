-- Taking some of the rows of a tensor, and joining the outputs of micro-batches.

local axes = require "dtlua.parallel.axes"
local conform = require "dtlua.nn.conform"
local dt = require "dtlua.core"

local rows = {}

local HALF = {float16 = true, bfloat16 = true}

---@param x dt.Tensor
---@return dt.Tensor x in float32, if it is a half type
function rows.widen(x)
  return HALF[x.dtype] and x:to("float32") or x
end

-- Gives what is merged in front of the rows a dim of its own.
local function unmerge(x, place)
  local shape = x.shape
  shape[place.dim + 1] = shape[place.dim + 1] / place.outer
  table.insert(shape, place.dim + 1, place.outer)
  return x:reshape(shape)
end

---Consecutive rows in every layout, so that the layout changes no micro-batch. They are spread as x is.
---@param x dt.Tensor
---@param place dtlua.pipeline.Place
---@param first integer
---@param count integer
---@param total integer the rows of x
---@return dt.Tensor
function rows.take(x, place, first, count, total)
  if count == total then return x end
  local dim, inner = place.dim, x:size(place.dim) / (place.outer * total)
  local lo, hi = first * inner, (first + count) * inner
  local part = place.outer == 1 and x:slice(dim, lo, hi)
    or unmerge(x, place):slice(dim + 1, lo, hi):flatten(dim, dim + 1)
  return x.mesh and conform.to_layout(part, {mesh = x.mesh, placements = axes.follow(x, x.mesh)}) or part
end

local function mean_of(parts, sizes, total)
  local mean
  for micro, part in ipairs(parts) do
    local weighted = rows.widen(part) * (sizes[micro] / total)
    mean = mean and mean + weighted or weighted
  end
  return mean:to(parts[1].dtype)
end

---One output for the whole batch.
---@param parts dt.Tensor[] by micro-batch
---@param fact dtlua.pipeline.Fact
---@param sizes integer[]
---@param total integer
---@return dt.Tensor
function rows.join(parts, fact, sizes, total)
  local place = fact.place
  if not place then return fact.kind == "total" and mean_of(parts, sizes, total) or parts[1] end
  if place.outer == 1 then return dt.cat(parts, place.dim) end
  local unmerged = {}
  for micro, part in ipairs(parts) do
    unmerged[micro] = unmerge(part, place)
  end
  return dt.cat(unmerged, place.dim + 1):flatten(place.dim, place.dim + 1)
end

return rows
