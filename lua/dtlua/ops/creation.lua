-- Making tensors that go with another, and matrices of indices.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local is_options = require("dtlua.ops.call").is_options
local placements = require "dtlua.layout.placements"
local shallow_copy = require "dtlua.base.shallow_copy"
local target = require "dtlua.tensor.target"
local functions = require("dtlua.ops").functions

---@class dt.CreationOps
local ops = {}

---@class dt.MatrixFactories
local makers = {}

local COMMON = target.options_with()

-- `composite` puts the op's name in its place.
local OP = "op"

---x's dtype, device and mesh, unless the options give others. A dim that has its size in x is cut as it is there.
local function options_like(x, shape, options)
  handles.of(OP, x)
  options = shallow_copy(checks.options(OP, options, COMMON))
  options.dtype, options.mesh = options.dtype or x.dtype, options.mesh or x.mesh
  options.device = options.device or not options.mesh and x.device or nil
  if options.mesh and options.mesh == x.mesh and not options.placements then
    options.placements = {}
    for axis, placement in ipairs(x.placements) do
      local stays = placement.dim and type(shape) == "table" and shape[placement.dim + 1] == x:size(placement.dim)
      options.placements[axis] = stays and placement or placements.Replicate()
    end
  end
  return options
end

---`zeros` with x's dtype, device and mesh. A dim that has its size in x is cut as it is there.
---@param x dt.Tensor
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function ops.new_zeros(x, shape, options)
  return factories.zeros(shape, options_like(x, shape, options))
end

---`ones`, made as `new_zeros` makes zeros.
---@param x dt.Tensor
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function ops.new_ones(x, shape, options)
  return factories.ones(shape, options_like(x, shape, options))
end

---`empty`, made as `new_zeros` makes zeros.
---@param x dt.Tensor
---@param shape integer[]
---@param options? dt.FactoryOptions
---@return dt.Tensor
function ops.new_empty(x, shape, options)
  return factories.empty(shape, options_like(x, shape, options))
end

---`full`, made as `new_zeros` makes zeros.
---@param x dt.Tensor
---@param shape integer[]
---@param value dt.Operand
---@param options? dt.FactoryOptions
---@return dt.Tensor
function ops.new_full(x, shape, value, options)
  return factories.full(shape, value, options_like(x, shape, options))
end

---`dt.tensor` with x's dtype, device and mesh. It is replicated.
---@param x dt.Tensor
---@param data dt.Scalar|table
---@param options? dt.FactoryOptions
---@return dt.Tensor
function ops.new_tensor(x, data, options)
  return factories.tensor(data, options_like(x, nil, options))
end

---A copy of x with every element set to a value.
---@param x dt.Tensor
---@param value dt.Operand a number or a 0-d tensor
---@return dt.Tensor
function ops.fill(x, value)
  return functions.clone(x):fill_(value)
end

---A 0-d tensor, by default of float32.
---@param value dt.Scalar
---@param options? dt.FactoryOptions
---@return dt.Tensor
function makers.scalar_tensor(value, options)
  options = shallow_copy(checks.options(OP, options, COMMON))
  options.dtype = options.dtype or "float32"
  return factories.full({}, value, options)
end

---Ones on the diagonal and zeros elsewhere.
---@param rows integer
---@param columns? integer by default as many
---@param options? dt.FactoryOptions
---@return dt.Tensor
---@overload fun(rows: integer, options?: dt.FactoryOptions): dt.Tensor
function makers.eye(rows, columns, options)
  if options == nil and is_options(columns) then columns, options = nil, columns --[[@as any]] end
  options = shallow_copy(checks.options(OP, options, COMMON))
  local requires_grad = checks.typed(OP, "requires_grad", options.requires_grad, "boolean", false)
  options.requires_grad = nil
  local shape = { checks.integer(OP, "the size", rows), type(columns) == "nil" and rows or columns }
  local ones = factories.ones(shape, options)
  local diagonal = ones:tril():triu()
  return ones:copy_(diagonal):requires_grad_(requires_grad)
end

---The indices, as [2, count], of the columns [first, stop) that `span(row)` gives for each row.
local function indices_of(rows, columns, offset, options, span)
  if options == nil and is_options(offset) then offset, options = nil, offset end
  options = shallow_copy(checks.options(OP, options, target.options_with "offset"))
  offset, options.offset = checks.integer(OP, "the offset", offset or options.offset or 0), nil
  if math.min(checks.small_integer(OP, "the rows", rows), checks.integer(OP, "the columns", columns)) < 0 then
    errors.raise(OP, "the sizes cannot be negative, but are %d and %d", rows, columns)
  end
  -- Both indices are running sums of their steps, which are 0 and 1 except where a row starts.
  local starts, jumps, count, at_row, at_column = {}, { {}, {} }, 0, 0, 0
  for row = 0, columns > 0 and rows - 1 or -1 do
    local first, stop = span(row + offset)
    if first < stop then
      starts[#starts + 1], count = count, count + stop - first
      jumps[1][#starts], jumps[2][#starts] = row - at_row, first - at_column
      at_row, at_column = row, stop - 1
    end
  end
  options.dtype = options.dtype or "int64"
  local result = factories.empty({ 2, count }, options)
  local as_ids = { dtype = "int64" }
  local steps = ops.new_tensor(result, { { 0 }, { 1 } }, as_ids):expand({ 2, count })
  steps = steps:index_copy(1, ops.new_tensor(result, starts, as_ids), ops.new_tensor(result, jumps, as_ids))
  return result:copy_(steps:cumsum(1))
end

---The rows and columns of the elements that `tril` keeps, as int64 of shape [2, count].
---@param rows integer
---@param columns integer
---@param offset? integer default 0
---@param options? dt.FactoryOptions
---@return dt.Tensor
function makers.tril_indices(rows, columns, offset, options)
  return indices_of(rows, columns, offset, options, function(edge) return 0, math.min(edge + 1, columns) end)
end

---The same for `triu`.
---@param rows integer
---@param columns integer
---@param offset? integer default 0
---@param options? dt.FactoryOptions
---@return dt.Tensor
function makers.triu_indices(rows, columns, offset, options)
  return indices_of(rows, columns, offset, options, function(edge) return math.max(edge, 0), columns end)
end

return { ops = composite(ops), factories = composite(makers) }
