-- The options that say where a new tensor goes.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local placements = require "dtlua.layout.placements"

---With a mesh or placements, the tensor is distributed; with neither, it is plain.
---@class dt.FactoryOptions
---@field dtype? dt.Dtype
---@field device? string
---@field mesh? dt.Mesh
---@field placements? dt.Placements
---@field requires_grad? boolean
---@field generator? dt.Generator for random factories
---@field base? number for logspace

local target = {}

---@param ... string
---@return string[] names the common options, and these
function target.options_with(...)
  return { "dtype", "device", "mesh", "placements", "requires_grad", ... }
end

local COMMON = target.options_with()
local name = ffi.new("const char *[1]")

---@param op string
---@param device any
---@return string
function target.device(op, device)
  native.check(native.C.dt_device_name(checks.typed(op, "the device", device, "string", "auto"), name), op)
  return ffi.string(name[0])
end

---@param op string
---@param options? dt.FactoryOptions
---@param allowed? string[]
---@return integer dtype -1 if not given
---@return ffi.cdata*? mesh
---@return ffi.cdata*? placements valid until placements are next converted
---@return string? device
function target.parse(op, options, allowed)
  options = checks.options(op, options, allowed or COMMON)
  checks.typed(op, "requires_grad", options.requires_grad, "boolean", false)
  local dtype = options.dtype == nil and -1 or dtypes.code(op, options.dtype)
  local device = options.device ~= nil and target.device(op, options.device) or nil
  if options.mesh == nil and options.placements == nil then
    return dtype, nil, nil, device
  end
  local mesh = meshes.resolve(op, options.mesh)
  if device and device ~= mesh.device then
    errors.raise(op, 'the device is "%s", but the mesh is on "%s"', device, mesh.device)
  end
  return dtype, meshes.pointer(mesh), placements.to_c(op, mesh, options.placements), device
end

---The options for a tensor that can meet x: replicated on its mesh, or plain on its device.
---@param x dt.Tensor
---@param dtype? dt.Dtype by default x's
---@return dt.FactoryOptions
function target.beside(x, dtype)
  return { dtype = dtype or x.dtype, mesh = x.mesh, device = x.device }
end

return target
