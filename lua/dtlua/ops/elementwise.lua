-- Element-wise ops, their in-place forms, and casts.

local checks = require "dtlua.checks"
local dtypes = require "dtlua.dtypes"
local errors = require "dtlua.errors"
local handles = require "dtlua.handles"
local call = require "dtlua.ops.call"
local C = require("dtlua.native").C

---@class dt.ElementwiseOps
local ops = {}

---@alias dt.UnaryOp fun(x: dt.Tensor): dt.Tensor
---@alias dt.BinaryOp fun(x: dt.Operand, y: dt.Operand): dt.Tensor

local function write(op, row, attributes, count, x, b, c)
  handles.of(op, x)
  handles.call(op, C.dt_op_call_in_place, row, call.operands(op, count, x, b, c), count, attributes)
  return x
end

-- The plain rows are defined from the table; those after the loop replace theirs.
for _, row in ipairs(require "dtlua.op_table") do
  local name, pointer, count, in_place = row.name, row.pointer, row.inputs, row.name .. "_"
  local function refuse_extra(op, b, c, d)
    if count == 1 then
      checks.no_more(op, b)
    elseif count == 2 then
      checks.no_more(op, c)
    else
      checks.no_more(op, d)
    end
  end
  if row.family == "elementwise" and not row.internal then
    ops[name] = function(a, b, c, d)
      refuse_extra(name, b, c, d)
      return handles.make(name, C.dt_op_call, pointer, call.operands(name, count, a, b, c), count, nil)
    end
    ops[in_place] = function(x, b, c, d)
      refuse_extra(in_place, b, c, d)
      return write(in_place, pointer, nil, count, x, b, c)
    end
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

---@param x dt.Tensor
---@param options? {approximate?: "none"|"tanh"}
---@return dt.Tensor
function ops.gelu(x, options, extra)
  checks.no_more("gelu", extra)
  return call.run("gelu", gelu_attributes("gelu", options), 1, x)
end

---@param x dt.Tensor
---@param options? {approximate?: "none"|"tanh"}
---@return dt.Tensor x
function ops.gelu_(x, options, extra)
  checks.no_more("gelu_", extra)
  return write("gelu_", call.rows.gelu, gelu_attributes("gelu_", options), 1, x)
end

for _, suffix in ipairs { "", "_" } do
  local op = "clamp" .. suffix
  local both = ops[op]
  ops[op] = function(x, lo, hi, extra)
    if lo and hi then
      return both(x, lo, hi, extra)
    elseif not lo and not hi then
      errors.raise(op, "needs a lower or an upper bound")
    end
    checks.no_more(op, extra)
    local row, attributes = lo and call.rows.maximum or call.rows.minimum, call.attributes()
    attributes.flag = 1 -- at the bound, x still gets the whole gradient
    if suffix == "_" then
      return write(op, row, attributes, 2, x, lo or hi)
    end
    return handles.make(op, C.dt_op_call, row, call.operands(op, 2, x, lo or hi), 2, attributes)
  end
end

---Casts to a dtype or moves to a device. Gives x itself if nothing would change.
---@param x dt.Tensor
---@param goal dt.Dtype|"cpu"|"cuda"
---@return dt.Tensor
function ops.to(x, goal, extra)
  local had = handles.info("to", x).dtype
  checks.no_more("to", extra)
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
function ops.copy_(x, source, extra)
  checks.no_more("copy_", extra)
  return overwrite("copy_", x, source)
end

---@param x dt.Tensor
---@param value dt.Operand a number or a 0-d tensor
---@return dt.Tensor x
function ops.fill_(x, value, extra)
  checks.no_more("fill_", extra)
  if handles.is_tensor(value) and handles.info("fill_", value).ndim ~= 0 then
    errors.raise("fill_", "a tensor as the value must be 0-d; see copy_")
  end
  return overwrite("fill_", x, value)
end

---@param x dt.Tensor
---@return dt.Tensor x
function ops.zero_(x, extra)
  checks.no_more("zero_", extra)
  return overwrite("zero_", x, 0)
end

return ops
