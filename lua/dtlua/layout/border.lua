-- Crossing between distributed tensors and their pieces, for the layout ops and for local_map.

local ffi = require "ffi"
local arguments = require "dtlua.base.arguments"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local placements = require "dtlua.layout.placements"

local C, raise = native.C, errors.raise
local border = {}

---@param op string
---@param x dt.Tensor
---@param grad_placements? dt.Placements|false
---@return ffi.cdata*? array valid until placements are next converted
function border.declared(op, x, grad_placements)
  if not grad_placements then
    return nil
  end
  local mesh = meshes.from_pointer(handles.info(op, x).mesh)
  if not mesh then
    return raise(op, "the tensor is plain, so it takes no grad_placements")
  end
  return placements.to_c(op, mesh, grad_placements)
end

---Sends the gradients of `piece` on to x.
---@param op string
---@param x dt.Tensor
---@param piece dt.Tensor a new tensor: x's piece, or a stand-in for it
---@param grad_placements? dt.Placements|false
---@return dt.Tensor piece
function border.track_piece(op, x, piece, grad_placements)
  native.check(C.dt_track_piece(handles.of(op, x), handles.of(op, piece), border.declared(op, x, grad_placements)), op)
  return piece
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

---from_local, with checked options.
---@param piece dt.Tensor
---@param mesh dt.Mesh
---@param layout? dt.Placements
---@param options table
---@param anchors dt.Tensor[] pieces that backward must visit, also on ranks whose result does not use them
---@return dt.Tensor
function border.wrap(piece, mesh, layout, options, anchors)
  local op = "from_local"
  local info = handles.info(op, piece)
  if info.mesh == nil and ffi.string(info.device) ~= mesh.device then -- first, so that gradients follow the move
    piece = handles.make(op, C.dt_to_device, handles.of(op, piece), mesh.device)
    info = handles.info(op, piece)
  end
  local ndim, dtype, wrapped = info.ndim, info.dtype, piece
  if options.stride ~= nil and options.shape == nil then
    raise(op, "stride needs shape too")
  end
  if options.shape ~= nil and info.mesh == nil and not mesh:coordinate() then
    -- Outside the mesh only the dtype counts, so the empty result of to_local will do as a piece.
    ndim = checks.integers(op, "shape", options.shape, shape)
    ffi.fill(stride, ffi.sizeof(stride) or 0)
    wrapped = handles.make(op, C.dt_from_host, stride, dtype, ndim, stride, nil)
  end
  local check = C.DT_CHECK_REPLICAS
  if options.run_check ~= nil then
    check = checks.typed(op, "run_check", options.run_check, "boolean") and C.DT_CHECK_BITS or C.DT_CHECK_NOTHING
  end
  local x = handles.make(op, C.dt_wrap_local, handles.of(op, wrapped), meshes.pointer(mesh),
    placements.to_c(op, mesh, layout), per_dim("shape", options.shape, ndim, shape),
    per_dim("stride", options.stride, ndim, stride), check)
  local operands = arguments.array(#anchors + 1)
  for i, anchor in ipairs(anchors) do
    arguments.set(op, operands[i - 1], anchor)
  end
  native.check(C.dt_track_whole(handles.of(op, piece), handles.of(op, x),
    border.declared(op, x, options.grad_placements), operands, #anchors), op)
  return x
end

return border
