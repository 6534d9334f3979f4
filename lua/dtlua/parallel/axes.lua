-- The mesh axis that a plan works on, and what a parameter has on the others.

local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local even = require("dtlua.layout.placements").even
local meshes = require "dtlua.layout.mesh"

local axes = {}

---The position of the chosen axis in a list of placements.
---@param op string
---@param mesh dt.Mesh
---@param axis integer|string|nil
---@return integer
function axes.find(op, mesh, axis)
  if axis == nil then
    if mesh.ndim == 1 then return 1 end
    errors.raise(op, "the mesh has %d axes; say which one to shard over with {axis = ...}", mesh.ndim)
  end
  return meshes.axis(op, mesh, axis) + 1
end

---A new list of a parameter's placements on a mesh. A plain one is replicated.
---@param op string
---@param name string
---@param slot dtlua.nn.Slot
---@param mesh dt.Mesh
---@return dt.Placement[]
function axes.placements(op, name, slot, mesh)
  local metadata, placements = slot:metadata(), {}
  if metadata.mesh and metadata.mesh ~= mesh then
    errors.raise(op, "%q is on %s, not on %s; pass the whole mesh, and choose its axis with {axis = ...}",
      name, tostring(metadata.mesh), tostring(mesh))
  end
  for axis = 1, mesh.ndim do
    placements[axis] = metadata.mesh and metadata.placements[axis] or dt.Replicate()
  end
  return placements
end

local function same_axis(from, mesh, axis)
  if not (from.names and mesh.names) then return from.ndim == mesh.ndim and axis or nil end
  for position, name in ipairs(from.names) do
    if name == mesh.names[axis] then return position end
  end
end

---The placements on a mesh that keep x's cuts, on the axes of the same names or, without names, positions.
---The cuts are even. The other axes are replicated, and so are Partial ones.
---@param x dt.Tensor
---@param mesh dt.Mesh
---@return dt.Placement[]
function axes.follow(x, mesh)
  local from, had, placements = x.mesh, x.placements or {}, {}
  for axis = 1, mesh.ndim do
    local placement = had[same_axis(from, mesh, axis)]
    placements[axis] = placement and placement.dim and even(placement) or dt.Replicate()
  end
  return placements
end

return axes
