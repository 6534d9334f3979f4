-- Meshes: named grids of ranks, and the default one.

local ffi = require "ffi"
local arity = require "dtlua.base.arity"
local checks = require "dtlua.base.checks"
local counterparts = require "dtlua.layout.counterparts"
local errors = require "dtlua.base.errors"
local native = require "dtlua.base.native"

local C, raise = native.C, errors.raise

---A grid of ranks. Equal meshes are the same object. The fields are not to be changed.
---@class dt.Mesh
---@field shape integer[]
---@field names? string[]
---@field ranks integer[] row-major
---@field ndim integer
---@field device string
local Mesh = {}

---@type table<dt.Mesh, {pointer: ffi.cdata*, position: integer, text: string}>
local private = {}
local by_address = {}
local current ---@type dt.Mesh?

local metatable = {
  __index = Mesh,
  __newindex = function(_, key) raise("mesh", 'cannot set "%s": a mesh does not change', tostring(key)) end,
  __tostring = function(mesh) return private[mesh].text end,
}

local meshes = { methods = Mesh }

---@param pointer any a const dt_mesh *
---@return dt.Mesh?
function meshes.from_pointer(pointer)
  if pointer == nil then
    return nil
  end
  local address = tonumber(ffi.cast("uintptr_t", pointer)) or 0
  if not by_address[address] then
    local info = ffi.new("dt_mesh_info") --[[@as any]]
    C.dt_get_mesh_info(pointer, info)
    local mesh = { shape = {}, ranks = {}, ndim = info.ndim, device = ffi.string(info.device) }
    mesh.names = info.names[0][0] ~= 0 and {} or nil
    for axis = 1, info.ndim do
      mesh.shape[axis] = info.shape[axis - 1]
      if mesh.names then
        mesh.names[axis] = ffi.string(info.names[axis - 1])
      end
    end
    for position = 1, info.size do
      mesh.ranks[position] = info.ranks[position - 1]
    end
    private[mesh] = { pointer = pointer, position = info.position, text = ffi.string(info.text) }
    by_address[address] = setmetatable(mesh, metatable)
  end
  return by_address[address]
end

---@param mesh dt.Mesh
---@return ffi.cdata*
function meshes.pointer(mesh)
  return private[mesh].pointer
end

---@param value any
---@return boolean
function meshes.is_mesh(value)
  return private[value] ~= nil
end

local function small_integers(what, list)
  local length = checks.list("mesh", what, list)
  local array = ffi.new("int32_t[?]", length + 1)
  for i = 1, length do
    array[i - 1] = checks.small_integer("mesh", "an entry of " .. what, list[i])
  end
  return array, length
end

---Arranges ranks as a grid; by default a 1-D one of all ranks. One size may be -1. `names` names the axes, and
---`ranks` lists any ranks in row-major order.
---@param shape? integer[]
---@param options? {names?: string[], ranks?: integer[], device?: string}
---@return dt.Mesh
function meshes.create(shape, options)
  options = checks.options("mesh", options, { "names", "ranks", "device" })
  local sizes, ndim = small_integers("the shape", shape == nil and { -1 } or shape)
  local ranks, rank_count, names = nil, 0, nil
  if options.ranks ~= nil then
    ranks, rank_count = small_integers("ranks", options.ranks)
  end
  if options.names ~= nil then
    if checks.list("mesh", "names", options.names) ~= ndim then
      raise("mesh", "%d axes need %d names, not %d", ndim, ndim, #options.names)
    end
    names = ffi.new("const char *[?]", ndim + 1)
    for axis, name in ipairs(options.names) do
      names[axis - 1] = checks.typed("mesh", "an axis name", name, "string")
    end
  end
  local device = checks.typed("mesh", "device", options.device, "string", "auto")
  local made = ffi.new("const dt_mesh *[1]")
  native.check(C.dt_mesh_from_list(ndim, sizes, ranks, rank_count, names, device, made), "mesh")
  return meshes.from_pointer(made[0]) --[[@as dt.Mesh]]
end

---Checks a mesh, or gives the default for nil.
---@param op string
---@param mesh any
---@return dt.Mesh
function meshes.resolve(op, mesh)
  if mesh == nil then
    current = current or meshes.create()
    return current
  elseif not private[mesh] then
    raise(op, "needs a mesh, but got %s", checks.describe(mesh))
  end
  return mesh
end

---@param op string
---@param mesh dt.Mesh
---@param axis any a name or a number
---@return integer axis counted from 0
function meshes.axis(op, mesh, axis)
  if type(axis) == "string" then
    for i, name in ipairs(mesh.names or {}) do
      if name == axis then
        return i - 1
      end
    end
    raise(op, '%s has no axis "%s"%s', tostring(mesh), axis, errors.suggest(axis, mesh.names or {}))
  end
  if checks.integer(op, "an axis", axis) < -mesh.ndim or axis >= mesh.ndim then
    raise(op, "%s has no axis %d; axes count from 0", tostring(mesh), axis)
  end
  return axis % mesh.ndim
end

local function check_self(op, mesh)
  if not private[mesh] then
    raise(op, "needs a mesh; call it as mesh:%s(...)", op)
  end
end

---The number of ranks, in all or along an axis.
---@param axis? integer|string
---@return integer
function Mesh:size(axis)
  check_self("size", self)
  return axis == nil and #self.ranks or self.shape[meshes.axis("size", self, axis) + 1]
end

---This rank's coordinates, or nil outside the mesh.
---@return integer[]?
function Mesh:coordinate()
  check_self("coordinate", self)
  local position = private[self].position
  if position < 0 then
    return nil
  end
  local coordinates = {}
  for axis = self.ndim, 1, -1 do
    coordinates[axis] = position % self.shape[axis]
    position = math.floor(position / self.shape[axis])
  end
  return coordinates
end

---The mesh along `axes` (counted from 1) through the point `at`.
local function section(mesh, axes, at)
  local shape, names, ranks = {}, mesh.names and {}, {}
  local function visit(depth)
    local axis = axes[depth]
    if axis then
      shape[depth] = mesh.shape[axis]
      if names then
        names[depth] = mesh.names[axis]
      end
      for coordinate = 0, mesh.shape[axis] - 1 do
        at[axis] = coordinate
        visit(depth + 1)
      end
    else
      local position = 0
      for i = 1, mesh.ndim do
        position = position * mesh.shape[i] + at[i]
      end
      ranks[#ranks + 1] = mesh.ranks[position + 1]
    end
  end
  visit(1)
  return meshes.create(shape, { names = names, ranks = ranks, device = mesh.device })
end

---The sub-mesh along some axes that passes through this rank.
---@param ... integer|string
---@return dt.Mesh
function Mesh:sub(...)
  check_self("sub", self)
  local axes, seen = {}, {}
  for i = 1, math.max(select("#", ...), 1) do
    axes[i] = meshes.axis("sub", self, (select(i, ...))) + 1
    if seen[axes[i]] then
      raise("sub", "axis %d is listed twice", axes[i] - 1)
    end
    seen[axes[i]] = true
  end
  local at = self:coordinate()
  if not at then
    raise("sub", "rank %d is outside %s, so no sub-mesh passes through it; see mesh:select", C.dt_rank(),
      tostring(self))
  end
  return counterparts.note_sub(self, section(self, axes, at), axes)
end

---The sub-mesh at one position of an axis. Of a 1-D mesh, that is a mesh of one rank.
---@param axis integer|string
---@param index integer
---@return dt.Mesh
function Mesh:select(axis, index)
  check_self("select", self)
  local fixed = meshes.axis("select", self, axis) + 1
  local size = self.shape[fixed]
  if checks.integer("select", "the position", index) < -size or index >= size then
    raise("select", "position %d is out of range for an axis of size %d", index, size)
  end
  if self.ndim == 1 then
    local options = { names = self.names, ranks = { self.ranks[index % size + 1] }, device = self.device }
    return counterparts.note_select(self, meshes.create({ 1 }, options))
  end
  local axes = {}
  for i = 1, self.ndim do
    axes[#axes + 1] = i ~= fixed and i or nil
  end
  return counterparts.note_select(self, section(self, axes, { [fixed] = index % size }))
end

---The same ranks as a 1-D mesh.
---@param name? string
---@return dt.Mesh
function Mesh:flatten(name)
  check_self("flatten", self)
  local options = { names = name ~= nil and { name } or nil, ranks = self.ranks, device = self.device }
  return counterparts.note_derived(self, meshes.create({ -1 }, options))
end

---Runs `fn` with this mesh as the default for any omitted mesh.
---@param fn function
---@param ... any
---@return any ...
function Mesh:use(fn, ...)
  check_self("use", self)
  checks.callable("use", fn)
  local outer = current
  current = self
  return errors.finally(function() current = outer end, errors.attempt(fn, ...))
end

---Whether two meshes share some ranks while neither holds the other.
---@param a dt.Mesh
---@param b dt.Mesh
---@return boolean
function meshes.cross(a, b)
  local in_a, shared = {}, 0
  for _, rank in ipairs(a.ranks) do
    in_a[rank] = true
  end
  for _, rank in ipairs(b.ranks) do
    shared = shared + (in_a[rank] and 1 or 0)
  end
  return shared > 0 and shared < #a.ranks and shared < #b.ranks
end

arity.enforce(Mesh)

return meshes
