-- Spreading tensors over meshes, changing their layouts, and getting plain tensors back.

local ffi = require "ffi"
local autograd = require "dtlua.autograd"
local border = require "dtlua.layout.border"
local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local placements = require "dtlua.layout.placements"

local C, raise = native.C, errors.raise

---@class dt.LayoutOps
local layouts = {}

local DISTRIBUTE_OPTIONS = { "src_data_rank" }
local FROM_LOCAL_OPTIONS = { "shape", "stride", "run_check", "grad_placements" }
local TO_LOCAL_OPTIONS = { "grad_placements" }
local REDISTRIBUTE_OPTIONS = { "async", "forward_dtype", "backward_dtype" }

---@class dt.RedistributeOptions
---@field async? boolean
---@field forward_dtype? dt.Dtype
---@field backward_dtype? dt.Dtype

---Spreads a plain tensor over a mesh. The values come from the rank at position `src_data_rank` (default 0)
---of `mesh.ranks`; with `false`, each rank cuts its piece from its own copy. The result is a new leaf.
---@param x dt.Tensor
---@param mesh? dt.Mesh
---@param layout? dt.Placements
---@param options? {src_data_rank?: integer|false}
---@return dt.Tensor
function layouts.distribute_tensor(x, mesh, layout, options)
  local op = "distribute_tensor"
  local distributed = handles.info(op, x).mesh ~= nil
  mesh = meshes.resolve(op, mesh)
  local source = checks.options(op, options, DISTRIBUTE_OPTIONS).src_data_rank
  if source and checks.small_integer(op, "src_data_rank", source) < 0 then
    raise(op, "src_data_rank cannot be negative; to use each rank's own copy, give false")
  end
  local tracking = autograd.tracking(op, x)
  if tracking == C.DT_TRACKED_RESULT and not distributed then
    raise(op, "needs a leaf, since no gradient would go back to the tensor; detach() it, or use dt.from_local")
  end
  local spread = handles.make(op, C.dt_distribute, handles.of(op, x), meshes.pointer(mesh),
    placements.to_c(op, mesh, layout), source == false and -1 or source or 0)
  if distributed then -- and, as C has checked, already in this layout
    handles.free(spread)
    return x
  end
  return autograd.require_if(op, spread, tracking == C.DT_TRACKED_LEAF)
end

---Wraps each rank's piece, without a copy. Unless the global `shape` is given, ranks exchange their sizes.
---Replicas are compared: with `run_check` always bit for bit, and with `run_check = false` not at all.
---@param piece dt.Tensor
---@param mesh? dt.Mesh
---@param layout? dt.Placements
---@param options? {shape?: integer[], stride?: integer[], run_check?: boolean, grad_placements?: dt.Placements}
---@return dt.Tensor
function layouts.from_local(piece, mesh, layout, options)
  local op = "from_local"
  handles.of(op, piece)
  return border.wrap(piece, meshes.resolve(op, mesh), layout, checks.options(op, options, FROM_LOCAL_OPTIONS), {})
end

---This rank's piece, as a plain tensor that shares its memory. Outside the mesh it is empty. `grad_placements`
---says what the piece's gradients are, where backward cannot tell.
---@param x dt.Tensor
---@param options? {grad_placements?: dt.Placements}
---@return dt.Tensor
function layouts.to_local(x, options)
  local op = "to_local"
  local declared = checks.options(op, options, TO_LOCAL_OPTIONS).grad_placements
  return border.track_piece(op, x, handles.make(op, C.dt_to_local, handles.of(op, x)), declared)
end

---The global value, as a new plain tensor on every rank of the mesh.
---@param x dt.Tensor
---@param options? {grad_placements?: dt.Placements}
---@return dt.Tensor
function layouts.full_tensor(x, options)
  local op = "full_tensor"
  local declared = border.declared(op, x, checks.options(op, options, TO_LOCAL_OPTIONS).grad_placements)
  return (handles.make(op, C.dt_full_tensor, handles.of(op, x), declared))
end

---Reads the arguments ([mesh,] placements [, options]).
---@return ffi.cdata*? mesh
---@return ffi.cdata*? placements
---@return any options
local function read_goal(op, x, mesh, layout, options)
  local own = meshes.from_pointer(handles.info(op, x).mesh)
  if not meshes.is_mesh(mesh) and (type(mesh) ~= "nil" or layout == nil) then
    if mesh and options then checks.no_more(op, options) end
    mesh, layout, options = nil, mesh, layout
  end
  mesh = mesh or own
  if layout == nil then
    raise(op, "needs placements")
  elseif not own then
    return nil, nil, options -- C says that the tensor is plain
  end
  return meshes.pointer(mesh), placements.to_c(op, mesh, layout), options
end

---A copy in another layout, on any mesh. An async result waits on its first use, or on `wait`. With
---`forward_dtype`, the result has that dtype, and data travels in it where that keeps the value.
---`backward_dtype` is the same for the gradient.
---@param x dt.Tensor
---@param mesh dt.Mesh
---@param layout? dt.Placements
---@param options? dt.RedistributeOptions
---@return dt.Tensor
---@overload fun(x: dt.Tensor, layout: dt.Placements, options?: dt.RedistributeOptions): dt.Tensor
function layouts.redistribute(x, mesh, layout, options)
  local op = "redistribute"
  local pointer, array, given = read_goal(op, x, mesh, layout, options)
  given = checks.options(op, given, REDISTRIBUTE_OPTIONS)
  local dtype = given.forward_dtype == nil and -1 or dtypes.code(op, given.forward_dtype)
  local backward_dtype = given.backward_dtype == nil and -1 or dtypes.code(op, given.backward_dtype)
  return (handles.make(op, C.dt_redistribute_as, handles.of(op, x), pointer, array, dtype, backward_dtype,
    checks.typed(op, "async", given.async, "boolean", false)))
end

---Waits until the result of an async redistribute has arrived.
---@param x dt.Tensor
---@return dt.Tensor x
function layouts.wait(x)
  handles.call("wait", C.dt_wait, handles.of("wait", x))
  return x
end

---What `redistribute` would do: the steps, and the bytes of each rank. It does not communicate.
---@param x dt.Tensor
---@param mesh dt.Mesh
---@param layout? dt.Placements
---@return string
---@overload fun(x: dt.Tensor, layout: dt.Placements): string
function layouts.explain(x, mesh, layout)
  local pointer, array, extra = read_goal("explain", x, mesh, layout, nil)
  checks.no_more("explain", extra)
  local text = ffi.new("const char *[1]")
  native.check(C.dt_explain(handles.of("explain", x), pointer, array, text), "explain")
  return ffi.string(text[0])
end

---For each dim, the half-open global ranges {lo, hi} that a rank holds.
---@param x dt.Tensor
---@param rank? integer a rank of the job; by default this one
---@return integer[][][]
function layouts.local_ranges(x, rank)
  local op = "local_ranges"
  local list = ffi.new("const int64_t *[1]")
  rank = rank == nil and C.dt_rank() or checks.small_integer(op, "the rank", rank)
  native.check(C.dt_local_ranges(handles.of(op, x), rank, list), op)
  local dims, numbers = {}, list[0]
  for d = 1, handles.info(op, x).ndim do
    dims[d] = {}
    for i = 1, tonumber(numbers[0]) do
      dims[d][i] = { tonumber(numbers[2 * i - 1]), tonumber(numbers[2 * i]) }
    end
    numbers = numbers + 1 + 2 * #dims[d]
  end
  return dims
end

return layouts
