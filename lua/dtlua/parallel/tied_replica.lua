-- A parameter that a pipeline stage uses on a mesh other than its own.
--
-- A tied parameter stays one tensor on one mesh, so optimizers, clipping and checkpoints see it once. For each step,
-- the other stages get a replica, and send its gradient back. A TiedReplica says how that is laid out. To parallelize
-- and fully_shard it looks like a slot.

local axes = require "dtlua.parallel.axes"
local dt = require "dtlua.core"

---@class dtlua.parallel.TiedReplica
---@field slot dtlua.nn.Slot
---@field mesh dt.Mesh
---@field placements dt.Placement[]
---@field tensor dt.Tensor? the copy, during a step
---@field sharding dtlua.parallel.Sharding? as in a slot
---@field reader function? likewise
local TiedReplica = {}
TiedReplica.__index = TiedReplica

local function share_a_rank(a, b)
  local in_a = {}
  for _, rank in ipairs(a.ranks) do
    in_a[rank] = true
  end
  for _, rank in ipairs(b.ranks) do
    if in_a[rank] then return true end
  end
  return false
end

---What a plan for `mesh` lays out: the slot, or its replica if another stage has put the parameter on other ranks.
---@param slot dtlua.nn.Slot
---@param mesh dt.Mesh
---@param root dtlua.nn.State the module that the plan is for
---@return dtlua.nn.Slot
function TiedReplica.or_slot(slot, mesh, root)
  local home = slot:metadata().mesh
  if not home or home == mesh or home == root.mesh or share_a_rank(home, mesh) then return slot end
  local placements = {}
  for axis = 1, mesh.ndim do
    placements[axis] = dt.Replicate()
  end
  local replica = slot.replicas and slot.replicas[mesh]
    or setmetatable({slot = slot, mesh = mesh, placements = placements}, TiedReplica)
  return replica --[[@as dtlua.nn.Slot]]
end

---The replica that a plan made, or else one that lies as the parameter does.
---@param slot dtlua.nn.Slot
---@param mesh dt.Mesh
---@return dtlua.parallel.TiedReplica
function TiedReplica.find(slot, mesh)
  return slot.replicas and slot.replicas[mesh]
    or setmetatable({slot = slot, mesh = mesh, placements = axes.follow(slot:get(), mesh)}, TiedReplica)
end

---@return {shape: integer[], mesh: dt.Mesh, placements: dt.Placement[]}
function TiedReplica:metadata()
  return {shape = self.slot:metadata().shape, mesh = self.mesh, placements = self.placements}
end

---@param mesh dt.Mesh
---@param placements dt.Placement[]
function TiedReplica:distribute(mesh, placements)
  self.placements, self.slot.replicas = placements, self.slot.replicas or {}
  self.slot.replicas[mesh] = self
end

---@return dt.Tensor?
function TiedReplica:get()
  return self.tensor
end

return TiedReplica
