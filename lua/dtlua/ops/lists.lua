-- Ops that take any number of tensors, and broadcast or join them.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local new_zeros = require("dtlua.ops.creation").ops.new_zeros
local is_options = require("dtlua.ops.call").is_options
local functions = require("dtlua.ops").functions

local shape_text = checks.shape_text

---@class dt.ListOps
local ops = {}

-- `composite` puts the op's name in its place.
local OP = "op"

---The tensors of a call that takes them as its arguments, or as one list.
local function tensors_of(...)
  local count, first = select("#", ...), ...
  local list = count == 1 and type(first) == "table" and first or { ... }
  for i = 1, math.max(list == first and checks.list(OP, "the first argument", list) or count, 1) do
    handles.of(OP, list[i])
  end
  return list
end

local function map(list, fn, argument)
  local results = {}
  for i, x in ipairs(list) do
    results[i] = fn(x, argument)
  end
  return results
end

-- ---- Broadcasting ----

local function common_shape(shapes)
  local common = {}
  for _, shape in ipairs(shapes) do
    while #common < #shape do table.insert(common, 1, 1) end
    for i, size in ipairs(shape) do
      local at = #common - #shape + i
      if size ~= 1 and common[at] ~= 1 and size ~= common[at] then
        errors.raise(OP, "shapes %s do not broadcast", table.concat(map(shapes, shape_text), " and "))
      end
      common[at] = size == 1 and common[at] or size
    end
  end
  return common
end

---The shape that some shapes broadcast to.
---@param ... integer[]|integer
---@return integer[]
function ops.broadcast_shapes(...)
  local shapes = { ... }
  for i = 1, select("#", ...) do
    shapes[i] = type(shapes[i]) == "number" and { shapes[i] } or shapes[i]
    for d = 1, checks.list(OP, "a shape", shapes[i]) do
      if checks.integer(OP, "a size", shapes[i][d]) < 0 then errors.raise(OP, "a size cannot be negative") end
    end
  end
  return common_shape(shapes)
end

---Views of some tensors, all expanded to the shape that they broadcast to.
---@param ... dt.Tensor|dt.Tensor[]
---@return dt.Tensor[]
function ops.broadcast_tensors(...)
  local list = tensors_of(...)
  return map(list, functions.expand, common_shape(map(list, function(x) return x.shape end)))
end

---Sums x down to a shape that broadcasts to its own.
---@param x dt.Tensor
---@param ... integer|integer[] the shape, or its sizes
---@return dt.Tensor
function ops.sum_to_size(x, ...)
  local shape, dims = type((...)) == "table" and select("#", ...) == 1 and ... or { ... }, {}
  ---@cast shape integer[]
  local own = tensors_of(x, x)[1].shape
  if shape_text(ops.broadcast_shapes(own, shape)) ~= shape_text(own) then
    errors.raise(OP, "shape %s does not broadcast to %s", shape_text(shape), shape_text(own))
  end
  for d, size in ipairs(own) do
    dims[#dims + 1] = shape[d - #own + #shape] ~= size and d - 1 or nil
  end
  return #dims > 0 and x:sum(dims, { keepdim = true }):reshape(shape) or x
end

local function grids_of(vectors, swapped)
  local shape, grids = {}, {}
  local function dim_of(i) return swapped and #vectors > 1 and i <= 2 and 3 - i or i end
  for i, x in ipairs(vectors) do
    if x.ndim > 1 or x.dtype ~= vectors[1].dtype then
      errors.raise(OP, "needs vectors of one dtype, but tensor %d is %s of shape %s", i, x.dtype, x.shape)
    end
    shape[dim_of(i)] = x:numel()
  end
  for i, x in ipairs(vectors) do
    local line = map(shape, function() return 1 end)
    line[dim_of(i)] = x:numel()
    grids[i] = x:reshape(line):expand(shape)
  end
  return grids
end

---For n vectors, n views of one n-D shape, in each of which one vector runs along its own dim.
---@param ... dt.Tensor|dt.Tensor[]|{indexing: "ij"|"xy"} with "xy", the first two dims are swapped
---@return dt.Tensor[]
function ops.meshgrid(...)
  local given, count = { ... }, select("#", ...)
  local has_options = count > 1 and is_options(given[count])
  local indexing = checks.options(OP, has_options and given[count] or nil, { "indexing" }).indexing or "ij"
  checks.choice(OP, "indexing", indexing, { "ij", "xy" })
  return grids_of(tensors_of(unpack(given, 1, count - (has_options and 1 or 0))), indexing == "xy")
end

---A row for each way to take one element of each vector. One vector is given back as it is.
---@param ... dt.Tensor|dt.Tensor[]
---@return dt.Tensor
function ops.cartesian_prod(...)
  local grids = grids_of(tensors_of(...), false)
  return #grids == 1 and grids[1] or functions.stack(grids, -1):flatten(0, -2)
end

local function add_combinations(ids, chosen, size, count, gap)
  if #chosen == count then
    ids[#ids + 1] = { unpack(chosen) }
    return
  end
  for id = chosen[1] and chosen[#chosen] + gap or 0, size - 1 - gap * (count - #chosen - 1) do
    chosen[#chosen + 1] = id
    add_combinations(ids, chosen, size, count, gap)
    chosen[#chosen] = nil
  end
end

---A row for each way to choose `r` elements of a vector, in their order.
---@param x dt.Tensor
---@param options? {r?: integer, with_replacement?: boolean} r is 2 by default
---@return dt.Tensor
function ops.combinations(x, options)
  options = checks.options(OP, options, { "r", "with_replacement" })
  local count, ids = checks.integer(OP, "r", options.r or 2), {}
  if handles.info(OP, x).ndim ~= 1 or count < 0 or count > 1000 then
    errors.raise(OP, "needs a vector and an r from 0 to 1000, not shape %s and %d", x.shape, count)
  end
  local gap = checks.typed(OP, "with_replacement", options.with_replacement, "boolean", false) and 0 or 1
  add_combinations(ids, {}, x:size(0), count, gap)
  local chosen = x:index_select(0, x:new_tensor(ids, { dtype = "int64" }):flatten())
  return count == 0 and chosen or chosen:reshape({ #ids, count })
end

-- ---- Adding dims ----

local function with_dims(x, ndim)
  while x.ndim < ndim do
    x = x:unsqueeze(x.ndim == 1 and 0 or -1)
  end
  return x
end

local function each_with_dims(ndim, ...)
  local results = map(tensors_of(...), with_dims, ndim)
  return select("#", ...) == 1 and handles.is_tensor((...)) and results[1] or results
end

---A view with at least 1 dim. Several tensors give a list.
---@param ... dt.Tensor|dt.Tensor[]
---@return dt.Tensor|dt.Tensor[]
function ops.atleast_1d(...)
  return each_with_dims(1, ...)
end

---A view with at least 2 dims, in which a vector is a row. Several tensors give a list.
---@param ... dt.Tensor|dt.Tensor[]
---@return dt.Tensor|dt.Tensor[]
function ops.atleast_2d(...)
  return each_with_dims(2, ...)
end

---A view with at least 3 dims: [n] becomes [1, n, 1], and [m, n] becomes [m, n, 1]. Several tensors give a list.
---@param ... dt.Tensor|dt.Tensor[]
---@return dt.Tensor|dt.Tensor[]
function ops.atleast_3d(...)
  return each_with_dims(3, ...)
end

-- ---- Joining ----

---Joins vectors end to end, and other tensors along dim 1.
---@param list dt.Tensor[]
---@return dt.Tensor
function ops.hstack(list)
  list = map(tensors_of(list), with_dims, 1)
  return functions.cat(list, list[1].ndim == 1 and 0 or 1)
end

---Joins tensors along dim 0. A vector counts as a row.
---@param list dt.Tensor[]
---@return dt.Tensor
function ops.vstack(list)
  return functions.cat(map(tensors_of(list), with_dims, 2), 0)
end

---Joins tensors along dim 2, after `atleast_3d`.
---@param list dt.Tensor[]
---@return dt.Tensor
function ops.dstack(list)
  return functions.cat(map(tensors_of(list), with_dims, 3), 2)
end

---Joins tensors along dim 1. A vector counts as a column.
---@param list dt.Tensor[]
---@return dt.Tensor
function ops.column_stack(list)
  return functions.cat(map(tensors_of(list), function(x) return x.ndim < 2 and x:reshape(x:numel(), 1) or x end), 1)
end

---A matrix of zeros with some matrices along its diagonal. A vector counts as a row.
---@param ... dt.Tensor|dt.Tensor[]
---@return dt.Tensor
function ops.block_diag(...)
  local blocks, width, before = map(tensors_of(...), with_dims, 2), 0, 0
  for i, block in ipairs(blocks) do
    if block.ndim > 2 then errors.raise(OP, "tensor %d has shape %s, and is no matrix", i, block.shape) end
    width = width + block:size(1)
  end
  for i, block in ipairs(blocks) do
    local rows, columns = block:size(0), block:size(1)
    local left, right = new_zeros(block, { rows, before }), new_zeros(block, { rows, width - before - columns })
    blocks[i], before = functions.cat({ left, block, right }, 1), before + columns
  end
  return functions.cat(blocks, 0)
end

return composite(ops)
