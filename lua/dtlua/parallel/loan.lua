-- A parameter that a pipeline stage uses on a mesh other than its own.
--
-- A tied parameter stays one tensor on one mesh, so optimizers, clipping and checkpoints see it once. For each step,
-- the other stages borrow a copy, and pay its gradient back. A loan says how the copy lies. To parallelize and
-- fully_shard it looks like a slot.

local axes = require "dtlua.parallel.axes"
local dt = require "dtlua.core"

---@class dtlua.parallel.Loan
---@field slot dtlua.nn.Slot
---@field mesh dt.Mesh
---@field placements dt.Placement[]
---@field tensor dt.Tensor? the copy, during a step
---@field sharding dtlua.parallel.Sharding? as in a slot
---@field reader function? likewise
local Loan = {}
Loan.__index = Loan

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

---What a plan for `mesh` lays out: the slot, or its loan if another stage has put the parameter on other ranks.
---@param slot dtlua.nn.Slot
---@param mesh dt.Mesh
---@param root dtlua.nn.State the module that the plan is for
---@return dtlua.nn.Slot
function Loan.or_slot(slot, mesh, root)
  local home = slot:metadata().mesh
  if not home or home == mesh or home == root.mesh or share_a_rank(home, mesh) then return slot end
  local placements = {}
  for axis = 1, mesh.ndim do
    placements[axis] = dt.Replicate()
  end
  local loan = slot.loans and slot.loans[mesh]
    or setmetatable({slot = slot, mesh = mesh, placements = placements}, Loan)
  return loan --[[@as dtlua.nn.Slot]]
end

---The loan that a plan made, or else one that lies as the parameter does.
---@param slot dtlua.nn.Slot
---@param mesh dt.Mesh
---@return dtlua.parallel.Loan
function Loan.find(slot, mesh)
  return slot.loans and slot.loans[mesh]
    or setmetatable({slot = slot, mesh = mesh, placements = axes.follow(slot:get(), mesh)}, Loan)
end

---@return {shape: integer[], mesh: dt.Mesh, placements: dt.Placement[]}
function Loan:metadata()
  return {shape = self.slot:metadata().shape, mesh = self.mesh, placements = self.placements}
end

---@param mesh dt.Mesh
---@param placements dt.Placement[]
function Loan:distribute(mesh, placements)
  self.placements, self.slot.loans = placements, self.slot.loans or {}
  self.slot.loans[mesh] = self
end

---@return dt.Tensor?
function Loan:get()
  return self.tensor
end

return Loan
