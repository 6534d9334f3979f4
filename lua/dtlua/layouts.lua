-- Spreading tensors over meshes, changing their layouts, and getting plain tensors back.

local ffi = require "ffi"
local checks = require "dtlua.checks"
local dtypes = require "dtlua.dtypes"
local errors = require "dtlua.errors"
local handles = require "dtlua.handles"
local meshes = require "dtlua.mesh"
local native = require "dtlua.native"
local placements = require "dtlua.placements"

local C, raise = native.C, errors.raise

---@class dt.LayoutOps
local layouts = {}

local DISTRIBUTE_OPTIONS = { "src_data_rank" }
local FROM_LOCAL_OPTIONS = { "shape", "stride", "run_check" }
local REDISTRIBUTE_OPTIONS = { "async", "forward_dtype" }

---Spreads a plain tensor over a mesh. The values come from the rank at position `src_data_rank` (default 0)
---of `mesh.ranks`; with `false`, each rank cuts its piece from its own copy.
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
  local spread = handles.make(op, C.dt_distribute, handles.of(op, x), meshes.pointer(mesh),
    placements.to_c(op, mesh, layout), source == false and -1 or source or 0)
  if distributed then -- and, as C has checked, already in this layout
    handles.free(spread)
    return x
  end
  return spread
end

local function per_dim(what, list, ndim, array)
  if list == nil then
    return nil
  elseif checks.integers("from_local", what, list, array) ~= ndim then
    raise("from_local", "%s has %d entries, but the piece has %d dims", what, #list, ndim)
  end
  return array
end

local shape, stride = ffi.new("int64_t[?]", C.DT_MAX_DIMS), ffi.new("int64_t[?]", C.DT_MAX_DIMS)

---Wraps each rank's piece, without a copy. Unless the global `shape` is given, ranks exchange their sizes.
---`run_check` also compares replicas.
---@param piece dt.Tensor
---@param mesh? dt.Mesh
---@param layout? dt.Placements
---@param options? {shape?: integer[], stride?: integer[], run_check?: boolean}
---@return dt.Tensor
function layouts.from_local(piece, mesh, layout, options)
  local op = "from_local"
  local info = handles.info(op, piece)
  local ndim, dtype = info.ndim, info.dtype
  mesh = meshes.resolve(op, mesh)
  options = checks.options(op, options, FROM_LOCAL_OPTIONS)
  if options.stride ~= nil and options.shape == nil then
    raise(op, "stride needs shape too")
  end
  if options.shape ~= nil and info.mesh == nil and not mesh:coordinate() then
    -- Outside the mesh only the dtype counts, so the empty result of to_local will do as a piece.
    ndim = checks.integers(op, "shape", options.shape, shape)
    ffi.fill(stride, ffi.sizeof(stride) or 0)
    piece = handles.make(op, C.dt_from_host, stride, dtype, ndim, stride, nil)
  end
  return handles.make(op, C.dt_wrap_local, handles.of(op, piece), meshes.pointer(mesh),
    placements.to_c(op, mesh, layout), per_dim("shape", options.shape, ndim, shape),
    per_dim("stride", options.stride, ndim, stride), checks.typed(op, "run_check", options.run_check, "boolean", false))
end

---This rank's piece, as a plain tensor that shares its memory. Outside the mesh it is empty.
---@param x dt.Tensor
---@return dt.Tensor
function layouts.to_local(x, extra)
  checks.no_more("to_local", extra)
  return handles.make("to_local", C.dt_to_local, handles.of("to_local", x))
end

---The global value, as a new plain tensor on every rank of the mesh.
---@param x dt.Tensor
---@return dt.Tensor
function layouts.full_tensor(x, extra)
  checks.no_more("full_tensor", extra)
  return handles.make("full_tensor", C.dt_full_tensor, handles.of("full_tensor", x))
end

---Reads the arguments ([mesh,] placements [, options]).
---@return ffi.cdata*? mesh
---@return ffi.cdata*? placements
---@return any options
local function read_goal(op, x, mesh, layout, options)
  local own = meshes.from_pointer(handles.info(op, x).mesh)
  if not meshes.is_mesh(mesh) and (mesh ~= nil or layout == nil) then
    checks.no_more(op, mesh and options)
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
---@param x dt.Tensor
---@param mesh dt.Mesh
---@param layout? dt.Placements
---@param options? {async?: boolean, forward_dtype?: dt.Dtype}
---@return dt.Tensor
---@overload fun(x: dt.Tensor, layout: dt.Placements, options?: {async?: boolean, forward_dtype?: dt.Dtype}): dt.Tensor
function layouts.redistribute(x, mesh, layout, options)
  local op = "redistribute"
  local pointer, array, given = read_goal(op, x, mesh, layout, options)
  given = checks.options(op, given, REDISTRIBUTE_OPTIONS)
  local dtype = given.forward_dtype == nil and -1 or dtypes.code(op, given.forward_dtype)
  return handles.make(op, C.dt_redistribute_as, handles.of(op, x), pointer, array, dtype,
    checks.typed(op, "async", given.async, "boolean", false))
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
