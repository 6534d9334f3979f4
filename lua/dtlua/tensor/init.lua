-- The tensor type: its methods, fields and operators.

local ffi = require "ffi"
local arity = require "dtlua.base.arity"
local autograd = require "dtlua.autograd"
local casts = require "dtlua.ops.casts"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local indexing = require "dtlua.ops.indexing"
local meshes = require "dtlua.layout.mesh"
local placements = require "dtlua.layout.placements"
local printing = require "dtlua.tensor.printing"
local products = require "dtlua.ops.products"
local tracing = require "dtlua.capture.tracing"
local unordered = require "dtlua.base.unordered"
local values = require "dtlua.tensor.values"
local views = require "dtlua.ops.views"
local C = require("dtlua.base.native").C

---@class dt.Ops: dt.TableOps, dtlua.ShapeOps, dt.OverloadedOps, dt.ComparisonOps, dt.WriteOps, dt.IndexingOps

---@class dt.IndexingOps: dt.LookupOps, dt.BagOps, dt.CountingOps, dt.QuantileOps, dt.SamplingOps

---@class dtlua.ShapeOps: dt.CastOps, dt.ViewOps, dt.SplitOps, dt.ListOps, dt.CreationOps, dtlua.ProductOps

---@class dtlua.ProductOps: dt.ProductOps, dt.ContractionOps, dt.EinsumOps, dt.AttentionOps, dt.LinalgOps

---@class dtlua.OtherMethods: dt.CastMethods
---@field free fun(x: dt.Tensor)
---@field uniform_ fun(x: dt.Tensor, ...: any): dt.Tensor
---@field normal_ fun(x: dt.Tensor, ...: any): dt.Tensor

---A plain tensor, or one distributed over a mesh. Metadata is global.
---@class dt.Tensor: dt.Ops, dt.LayoutOps, dt.ValueOps, dt.GradientOps, dt.InteropOps, dtlua.OtherMethods
---@field shape integer[] a Lua list, so shape[1] is the size of dim 0
---@field ndim integer
---@field dtype dt.Dtype
---@field device string
---@field mesh? dt.Mesh nil for a plain tensor
---@field placements? dt.Placement[]
---@field requires_grad boolean
---@field is_leaf boolean whether it was not computed from a tensor that requires a gradient
---@field grad? dt.Tensor of a leaf, after backward
---@field T dt.Tensor a view with the dims in reverse order
---@field mT dt.Tensor a view with the last two dims swapped
---@field H dt.Tensor the same as `T`, for a real matrix
---@field mH dt.Tensor the same as `mT`, for real matrices
---@field [integer|table|dt.Tensor] dt.Tensor
---@operator add(dt.Operand): dt.Tensor
---@operator sub(dt.Operand): dt.Tensor
---@operator mul(dt.Operand): dt.Tensor
---@operator div(dt.Operand): dt.Tensor
---@operator pow(dt.Operand): dt.Tensor
---@operator mod(dt.Operand): dt.Tensor
---@operator unm: dt.Tensor

---Every op is both dt.op(x, ...) and x:op(...).
---@type table<string, function>
local ops = { free = handles.free, uniform_ = factories.uniform_, normal_ = factories.normal_ }

for _, family in ipairs {
  require("dtlua.ops").functions,
  require "dtlua.ops.overloads",
  require "dtlua.ops.comparisons",
  casts.ops,
  casts.methods,
  views.ops,
  products.ops,
  products.formulas,
  require("dtlua.ops.creation").ops,
  require "dtlua.ops.lists",
  require "dtlua.ops.attention",
  require "dtlua.ops.writes",
  require "dtlua.ops.splits",
  require "dtlua.ops.einsum",
  require "dtlua.ops.interpolate",
  require "dtlua.ops.lookups",
  require "dtlua.ops.embedding_bag",
  require "dtlua.ops.counting",
  require "dtlua.ops.quantiles",
  require "dtlua.ops.sampling",
  require "dtlua.ops.linalg",
  require "dtlua.layout.layouts",
  require("dtlua.tensor.interop").methods,
  values,
  autograd.methods,
} do
  for name, op in unordered(family) do
    ops[name] = op
  end
end

arity.enforce(ops)

local fields = { T = views.fields.T, mT = views.fields.mT, H = views.fields.H, mH = views.fields.mH }

function fields.shape(x)
  return values.size(x)
end

function fields.ndim(x)
  return handles.info("ndim", x).ndim
end

function fields.dtype(x)
  return dtypes.names[handles.info("dtype", x).dtype]
end

function fields.device(x)
  return ffi.string(handles.info("device", x).device)
end

function fields.mesh(x)
  return meshes.from_pointer(handles.info("mesh", x).mesh)
end

function fields.placements(x)
  local info = handles.info("placements", x)
  local mesh = meshes.from_pointer(info.mesh)
  return mesh and placements.from_c(info.placements, mesh.ndim)
end

function fields.requires_grad(x)
  tracing.use_requires_grad(x)
  return autograd.tracking("requires_grad", x) ~= C.DT_UNTRACKED
end

function fields.is_leaf(x)
  return autograd.tracking("is_leaf", x) ~= C.DT_TRACKED_RESULT
end

fields.grad = autograd.get_grad

local setters = { grad = autograd.set_grad }

function setters.requires_grad(x, value)
  ops.requires_grad_(x, value or false)
end

-- PyTorch's spellings, for which the nearest name would mislead.
local INSTEAD = { dim = "x.ndim", data = "x:detach()", repeat_ = "x:tile(counts)" }

local function unknown(key)
  local names = {}
  for _, group in ipairs { ops, fields } do
    for name in unordered(group) do
      names[#names + 1] = name
    end
  end
  local hint = INSTEAD[key] and "; use " .. INSTEAD[key] or errors.suggest(key, names)
  errors.raise("tensor", 'there is no field or method "%s"%s', key, hint)
end

local function refuse_order()
  errors.raise("tensor", "< and <= cannot give a tensor in Lua; use x:lt(y), x:le(y), x:gt(y) or x:ge(y)")
end

local neg = ops.neg
local of_rows = require("dtlua.ops").functions --[[@as any]] -- an operator has no options to look at

ffi.metatype(handles.Box, {
  __index = function(x, key)
    if type(key) ~= "string" then
      return indexing.get(x, key)
    end
    return ops[key] or (fields[key] or unknown(key))(x)
  end,
  __newindex = function(x, key, value)
    if type(key) ~= "string" then
      indexing.set(x, key, value)
    elseif setters[key] then
      setters[key](x, value)
    else
      errors.raise("tensor", 'cannot set the field "%s"', key)
    end
  end,
  __add = of_rows.add,
  __sub = of_rows.sub,
  __mul = ops.mul,
  __div = of_rows.div,
  __pow = ops.pow,
  __mod = ops.remainder,
  __unm = function(x) return neg(x) end,
  __lt = refuse_order,
  __le = refuse_order,
  __len = function() errors.raise("tensor", "# does not apply; use x:size(0) or x:numel()") end,
  __tostring = printing.describe,
})

return ops
