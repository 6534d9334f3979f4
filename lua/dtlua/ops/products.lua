-- Other ways to write `matmul` and `einsum`.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
local einsum = require("dtlua.ops.einsum").einsum
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local is_options = require("dtlua.ops.call").is_options
local flat = require("dtlua.ops").flat

---@class dt.ProductOps
local ops = {}

local function shapes_text(a, b)
  return ("%s and %s"):format(a.shape, b.shape)
end

local function product(op, a, b, left, right)
  local a_ndim, b_ndim = handles.info(op, a).ndim, handles.info(op, b).ndim
  if a_ndim ~= left or b_ndim ~= right or left == 3 and a:size(0) ~= b:size(0) then
    errors.raise(op, "needs tensors of %d and %d dims%s, not shapes %s; matmul takes others", left, right,
      left == 3 and " with one batch size" or "", shapes_text(a, b))
  end
  return (flat.matmul(op, false, a, b))
end

---The product of two matrices.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.mm(a, b)
  return (product("mm", a, b, 2, 2))
end

---The products of two batches of matrices, with no broadcasting.
---@param a dt.Tensor [batch, m, k]
---@param b dt.Tensor [batch, k, n]
---@return dt.Tensor
function ops.bmm(a, b)
  return (product("bmm", a, b, 3, 3))
end

---The product of a matrix and a vector.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.mv(a, b)
  return (product("mv", a, b, 2, 1))
end

---The dot product of two vectors.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.dot(a, b)
  return (product("dot", a, b, 1, 1))
end

-- ---- Formulas ----

---@class dt.ContractionOps
local formulas = {}

---The dot product of two vectors, of which the first is conjugated.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function formulas.vdot(a, b)
  handles.of("vdot", a)
  return product("vdot", a.dtype == "complex64" and a:conj() or a, b, 1, 1)
end

---The dims of a and of b that are summed together.
local function paired_dims(dims, a, b)
  local op, left, right = "tensordot", {}, {}
  if type(dims) == "table" then
    left, right = dims[1], dims[2]
    if checks.list(op, "dims", dims) ~= 2 or checks.list(op, "dims[1]", left) ~= checks.list(op, "dims[2]", right) then
      errors.raise(op, "dims must be a count, or two lists of one length")
    end
  elseif checks.integer(op, "dims", dims) < 0 or dims > math.min(a.ndim, b.ndim) then
    errors.raise(op, "cannot sum over %d dims of shapes %s", dims, shapes_text(a, b))
  end
  for i = 1, type(dims) == "number" and dims or 0 do
    left[i], right[i] = i - 1 - dims, i - 1
  end
  return left, right
end

---The sum of products over the last `dims` dims of a and the first of b, or over two lists of dims.
---@param a dt.Tensor
---@param b dt.Tensor
---@param dims? integer|integer[][]|{dims: integer|integer[][]} default 2
---@return dt.Tensor
function formulas.tensordot(a, b, dims)
  local op, summed = "tensordot", {}
  local first = { ("abcdefgh"):byte(1, handles.info(op, a).ndim) }
  local second = { ("ABCDEFGH"):byte(1, handles.info(op, b).ndim) }
  if is_options(dims) then dims = checks.options(op, dims, { "dims" }).dims end
  local left, right = paired_dims(type(dims) == "nil" and 2 or dims, a, b)
  for i = 1, #left do
    local own, other = checks.dim(op, left[i], a.ndim), checks.dim(op, right[i], b.ndim)
    if summed[first[own + 1]] or summed[second[other + 1]] then errors.raise(op, "dims names a dim twice") end
    if a:size(own) ~= b:size(other) and a:size(own) ~= 1 and b:size(other) ~= 1 then
      errors.raise(op, "dims %d and %d of shapes %s differ in size", own, other, shapes_text(a, b))
    end
    second[other + 1], summed[first[own + 1]] = first[own + 1], true
  end
  local inputs = string.char(unpack(first)) .. "," .. string.char(unpack(second))
  local output = inputs:gsub(".", function(letter) return (letter == "," or summed[letter:byte()]) and "" end)
  return einsum(inputs .. "->" .. output, a, b)
end

---The sum of products over the last dim of both. With a 0-d tensor it is `mul`.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function formulas.inner(a, b)
  if handles.info("inner", a).ndim * handles.info("inner", b).ndim == 0 then return a * b end
  if a:size(-1) ~= b:size(-1) then errors.raise("inner", "the last dims of shapes %s differ", shapes_text(a, b)) end
  return formulas.tensordot(a, b, { { -1 }, { -1 } })
end

---For each of `out` matrices W of the weight, a W b, plus the bias.
---@param a dt.Tensor [..., m]
---@param b dt.Tensor [..., n]
---@param weight dt.Tensor [out, m, n]
---@param bias? dt.Tensor|false [out]
---@return dt.Tensor
function formulas.bilinear(a, b, weight, bias)
  local op = "bilinear"
  local ndim = math.min(handles.info(op, a).ndim, handles.info(op, b).ndim)
  local has_dims = handles.info(op, weight).ndim == 3 and ndim > 0
  if not has_dims or weight:size(1) ~= a:size(-1) or weight:size(2) ~= b:size(-1) then
    errors.raise(op, "shapes %s need a weight of shape [out, m, n], where m and n are their last sizes, not %s",
      shapes_text(a, b), weight.shape)
  elseif table.concat(a.shape, " ", 1, a.ndim - 1) ~= table.concat(b.shape, " ", 1, b.ndim - 1) then
    errors.raise(op, "shapes %s may differ only in the last dim", shapes_text(a, b))
  elseif bias and (handles.info(op, bias).ndim ~= 1 or bias:size(0) ~= weight:size(0)) then
    errors.raise(op, "the bias must have shape [%d], not %s", weight:size(0), bias.shape)
  end
  local result = einsum("...m,omn,...n->...o", a, weight, b)
  return bias and result + bias or result
end

return { ops = ops, formulas = composite(formulas) }
