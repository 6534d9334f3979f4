-- What the files of dt.linalg share: reading arguments, small steps on batches of matrices, and the primitives.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local named = require "dtlua.ops.named"
local target = require "dtlua.tensor.target"
local flat = require("dtlua.ops").flat

local matrices = {}

local OP = "linalg" -- errors.as_op puts the user's op in its place

-- ---- Arguments ----

---@param format string
function matrices.refuse(format, ...)
  errors.raise(OP, format, ...)
end

local refuse = matrices.refuse

---@return dt.Tensor
function matrices.tensor(x)
  if not handles.is_tensor(x) then refuse("needs a tensor, not %s", checks.describe(x)) end
  return x
end

---Checks that x is a matrix, or a batch of them.
---@return integer rows
---@return integer columns
function matrices.sizes(x)
  if matrices.tensor(x).ndim < 2 then
    refuse("needs a matrix or a batch of them, not shape %s", x.shape)
  end
  return x:size(-2), x:size(-1)
end

---The same for matrices of floats.
---@return integer rows
---@return integer columns
function matrices.floats(x)
  if not matrices.tensor(x).dtype:find "float" then
    refuse("needs real floating-point values, not %s%s", x.dtype,
      x.dtype == "complex64" and "" or '; cast with to("float32")')
  end
  return matrices.sizes(x)
end

---@param sizes? fun(x: any): integer, integer by default `floats`
---@return integer size
function matrices.square(x, sizes)
  local rows, columns = (sizes or matrices.floats)(x)
  if rows ~= columns then refuse("needs square matrices, not shape %s", x.shape) end
  return rows
end

---Checks that b can stand on the right of a x = b, or with `on_left` false, of x a = b.
---@param on_left? boolean
function matrices.check_sides(a, b, on_left)
  matrices.floats(b)
  local dim, fits = on_left == false and -1 or -2, true
  for d = -3, -math.min(a.ndim, b.ndim), -1 do
    fits = fits and (a:size(d) == b:size(d) or a:size(d) == 1 or b:size(d) == 1)
  end
  if a.dtype ~= b.dtype then
    refuse("the operands must have one dtype, not %s and %s; cast with to()", a.dtype, b.dtype)
  elseif a:size(dim) ~= b:size(dim) or not fits then
    refuse("shapes %s and %s do not fit: they need equally many %s, and batch dims that broadcast",
      a.shape, b.shape, dim == -1 and "columns" or "rows")
  end
end

---Whether b, on the right of a x = b, holds vectors and not matrices.
---@return boolean
function matrices.is_vector(a, b)
  return matrices.tensor(b).ndim == 1 or table.concat(b.shape, " ") == table.concat(a.shape, " ", 1, a.ndim - 1)
end

---The values of optional arguments, each of which may come by position, or by name in a last table.
---@param names table their names in order, and by name the defaults, whose types the values must have
---@return any ...
function matrices.optional(names, ...)
  local given, values = named(OP, names, ...), {}
  for i, name in ipairs(names) do
    values[i] = given[name]
    if names[name] ~= nil then values[i] = checks.typed(OP, name, values[i], type(names[name]), names[name]) end
  end
  return unpack(values, 1, #names)
end

-- ---- Steps ----

---@param x dt.Tensor
---@return dt.Tensor
function matrices.transposed(x)
  return x:transpose(-2, -1)
end

---@param x dt.Tensor what it is to meet
---@return dt.Tensor
function matrices.identity(x, rows, columns)
  return factories.ones({rows, columns or rows}, target.beside(x)):tril():triu()
end

---The diagonals of square matrices.
---@param x dt.Tensor
---@return dt.Tensor
function matrices.diagonal(x)
  return x:tril():triu():sum(-1)
end

---x, with `values` in place of each diagonal.
---@param x dt.Tensor
---@param values dt.Tensor
---@return dt.Tensor
function matrices.with_diagonal(x, values)
  return matrices.identity(x, x:size(-1)):ne(0):where(values:unsqueeze(-1), x)
end

---A view of x with the listed dims last, in that order.
---@param x dt.Tensor
---@param dims integer[]
---@return dt.Tensor
function matrices.move_to_end(x, dims)
  local order, moved = {}, {}
  for i = 1, checks.list(OP, "the dims", dims) do
    local dim = checks.dim(OP, dims[i], x.ndim)
    if moved[dim] then refuse("dim %d is listed twice", dim) end
    moved[dim] = true
  end
  for dim = 0, x.ndim - 1 do
    order[#order + 1] = not moved[dim] and dim or nil
  end
  for _, dim in ipairs(dims) do
    order[#order + 1] = dim
  end
  return x:permute(order)
end

---A number for each matrix, shaped to broadcast over it.
---@param x dt.Tensor
---@return dt.Tensor
function matrices.per_matrix(x)
  return x:unsqueeze(-1):unsqueeze(-1)
end

---The product of a list of matrices, in the order that takes the fewest operations.
---@param list dt.Tensor[]
---@return dt.Tensor
function matrices.product(list)
  local costs, splits = {}, {}
  for first = #list, 1, -1 do
    costs[first], splits[first] = {[first] = 0}, {}
    for last = first + 1, #list do
      local area = list[first]:size(-2) * list[last]:size(-1)
      for split = first, last - 1 do
        local cost = costs[first][split] + costs[split + 1][last] + area * list[split]:size(-1)
        if cost < (costs[first][last] or math.huge) then costs[first][last], splits[first][last] = cost, split end
      end
    end
  end
  local function multiply(first, last)
    local split = splits[first][last]
    return split and multiply(first, split):matmul(multiply(split + 1, last)) or list[first]
  end
  return multiply(1, #list)
end

-- ---- The primitives, which have no derivatives. runtime/device/cpu/lapack.h says what they give. ----

---@param a dt.Tensor
---@param routine string
---@param upper? boolean
---@return dt.Tensor left
---@return dt.Tensor values
---@return dt.Tensor right
---@return dt.Tensor info
function matrices.decompose(a, routine, upper)
  local left, values, right, info = flat.decompose(OP, false, a, routine, upper)
  ---@cast values dt.Tensor
  ---@cast info dt.Tensor
  return left, values:squeeze(-1), right, info:squeeze(-1):squeeze(-1):to("int32")
end

---Solves triangle * x = b.
---@param upper boolean
---@param unit? boolean whether the diagonal counts as ones
---@return dt.Tensor
function matrices.substitute(triangle, b, upper, unit)
  return (flat.substitute(OP, false, b, triangle, nil, upper, unit))
end

---Swaps b's rows as LU's pivots say, or swaps them back.
---@param undo? boolean
---@return dt.Tensor
function matrices.swap_rows(b, pivots, undo)
  return (flat.substitute(OP, false, b, nil, pivots:to(b.dtype):unsqueeze(-1), nil, nil, undo))
end

---Raises an error on all ranks of the mesh if the info of any matrix is not zero.
---@param info dt.Tensor
---@param fault "singular"|"indefinite"|"diverged"|"pivots"
function matrices.check(info, fault)
  flat.check_matrices(OP, false, info, fault)
end

---A triangle is singular if it has a zero on its diagonal.
---@param triangle dt.Tensor
function matrices.check_diagonal(triangle)
  matrices.check(matrices.diagonal(triangle:detach()):eq(0):any(-1), "singular")
end

return matrices
