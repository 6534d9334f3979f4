-- Element-wise ops, their in-place forms, and casts.

local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local call = require "dtlua.ops.call"
local C = require("dtlua.base.native").C

---@class dt.ElementwiseOps
---@field neg dt.UnaryOp The negation, as `-x`.
---@field abs dt.UnaryOp The absolute value.
---@field exp dt.UnaryOp e to the power x.
---@field log dt.UnaryOp The natural logarithm.
---@field sqrt dt.UnaryOp The square root.
---@field rsqrt dt.UnaryOp 1 / sqrt(x).
---@field sin dt.UnaryOp The sine, of radians.
---@field cos dt.UnaryOp The cosine, of radians.
---@field tanh dt.UnaryOp The hyperbolic tangent.
---@field erf dt.UnaryOp The error function.
---@field sigmoid dt.UnaryOp 1 / (1 + exp(-x)).
---@field relu dt.UnaryOp The larger of x and 0.
---@field silu dt.UnaryOp x * sigmoid(x).
---@field floor dt.UnaryOp The largest whole number that is not above x.
---@field isnan dt.UnaryOp Which elements are NaN, as bool.
---@field logical_not dt.UnaryOp Which elements are 0 or false, as bool.
---@field add dt.BinaryOp The sum, as `x + y`. Like all element-wise ops, it broadcasts and promotes as in PyTorch.
---@field sub dt.BinaryOp The difference, as `x - y`.
---@field mul dt.BinaryOp The element-wise product, as `x * y`.
---@field div dt.BinaryOp The quotient, as `x / y`. Integers give a float.
---@field pow dt.BinaryOp x to the power y, as `x ^ y`.
---@field remainder dt.BinaryOp The remainder with the sign of y, as `x % y`.
---@field maximum dt.BinaryOp The larger of each pair of elements. NaN wins.
---@field minimum dt.BinaryOp The smaller of each pair of elements. NaN wins.
---@field eq dt.BinaryOp Where x equals y, as bool. `==` on tensors is identity.
---@field ne dt.BinaryOp Where x differs from y, as bool.
---@field lt dt.BinaryOp Where x < y, as bool.
---@field le dt.BinaryOp Where x <= y, as bool.
---@field gt dt.BinaryOp Where x > y, as bool.
---@field ge dt.BinaryOp Where x >= y, as bool.
---@field logical_and dt.BinaryOp Where both are true or not 0, as bool.
---@field logical_or dt.BinaryOp Where either is true or not 0, as bool.
---@field where fun(condition: dt.Operand, a: dt.Operand, b: dt.Operand): dt.Tensor Takes a where the condition holds,
---and b elsewhere.
---@field masked_fill fun(x: dt.Tensor, mask: dt.Tensor, value: dt.Operand): dt.Tensor A copy of x with the value where
---the bool mask is true.
---@field clamp fun(x: dt.Tensor, lo?: dt.Operand, hi?: dt.Operand): dt.Tensor Limits x to [lo, hi]. One bound may
---be nil.
local ops = {}

---@alias dt.UnaryOp fun(x: dt.Tensor): dt.Tensor
---@alias dt.BinaryOp fun(x: dt.Operand, y: dt.Operand): dt.Tensor

local function write(op, row, attributes, count, x, b, c)
  handles.of(op, x)
  handles.call(op, C.dt_op_call_in_place, row, call.operands(op, count, x, b, c), count, attributes)
  return x
end

-- By their number of operands, functions that name just those, so that more are refused.
local FORMS = {
  function(run) return function(x) return run(x) end end,
  function(run) return function(x, y) return run(x, y) end end,
  function(run) return run end,
}

-- The plain rows are defined from the table; those after the loop replace theirs.
for _, row in ipairs(require "dtlua.ops.table") do
  local name, pointer, count, in_place = row.name, row.pointer, row.inputs, row.name .. "_"
  if row.family == "elementwise" and not row.internal then
    ops[name] = FORMS[count](function(a, b, c) return (call.run_row(name, pointer, nil, count, a, b, c)) end)
    ops[in_place] = FORMS[count](function(x, b, c) return write(in_place, pointer, nil, count, x, b, c) end)
  end
end
ops.to_, ops.where_, ops.isnan_ = nil, nil, nil

local GELU_OPTIONS = { "approximate" }

local function gelu_attributes(op, options)
  local approximate = checks.options(op, options, GELU_OPTIONS).approximate
  if approximate ~= nil and approximate ~= "none" and approximate ~= "tanh" then
    errors.raise(op, 'approximate must be "none" or "tanh", not %s', checks.describe(approximate))
  end
  local attributes = call.attributes()
  attributes.flag = approximate == "tanh" and 1 or 0
  return attributes
end

---x times the standard normal distribution function of x, or its tanh approximation.
---@param x dt.Tensor
---@param options? {approximate?: "none"|"tanh"}
---@return dt.Tensor
function ops.gelu(x, options)
  return call.run("gelu", gelu_attributes("gelu", options), 1, x)
end

---@param x dt.Tensor
---@param options? {approximate?: "none"|"tanh"}
---@return dt.Tensor x
function ops.gelu_(x, options)
  return write("gelu_", call.rows.gelu, gelu_attributes("gelu_", options), 1, x)
end

for _, suffix in ipairs { "", "_" } do
  local op = "clamp" .. suffix
  local both = ops[op]
  ops[op] = function(x, lo, hi)
    if lo and hi then
      return both(x, lo, hi)
    elseif not lo and not hi then
      errors.raise(op, "needs a lower or an upper bound")
    end
    local row, attributes = lo and call.rows.maximum or call.rows.minimum, call.attributes()
    attributes.flag = 1 -- at the bound, x still gets the whole gradient
    if suffix == "_" then
      return write(op, row, attributes, 2, x, lo or hi)
    end
    return call.run_row(op, row, attributes, 2, x, lo or hi)
  end
end

---Casts to a dtype or moves to a device. Gives x itself if nothing would change.
---@param x dt.Tensor
---@param goal dt.Dtype|"cpu"|"cuda"
---@return dt.Tensor
function ops.to(x, goal)
  local had = handles.info("to", x).dtype
  if goal == "cpu" or goal == "cuda" then
    return x.device == goal and x or handles.make("to", C.dt_to_device, handles.of("to", x), goal)
  end
  local attributes = call.attributes()
  attributes.flag = dtypes.code("to", goal)
  return attributes.flag == had and x or call.run("to", attributes, 1, x)
end

local function overwrite(op, x, value)
  handles.call(op, C.dt_set_item, handles.of(op, x), nil, 0, call.operands(op, 1, value))
  return x
end

---Writes a value into x, casting and broadcasting it. x keeps its layout.
---@param x dt.Tensor
---@param source dt.Operand
---@return dt.Tensor x
function ops.copy_(x, source)
  return overwrite("copy_", x, source)
end

---Sets every element to a value. x keeps its layout.
---@param x dt.Tensor
---@param value dt.Operand a number or a 0-d tensor
---@return dt.Tensor x
function ops.fill_(x, value)
  if handles.is_tensor(value) and handles.info("fill_", value).ndim ~= 0 then
    errors.raise("fill_", "a tensor as the value must be 0-d; see copy_")
  end
  return overwrite("fill_", x, value)
end

---Sets every element to 0.
---@param x dt.Tensor
---@return dt.Tensor x
function ops.zero_(x)
  return overwrite("zero_", x, 0)
end

return ops
