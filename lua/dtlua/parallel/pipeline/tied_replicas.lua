-- Giving each stage, for one step, the parameters and buffers that it uses but that lie on another mesh.

local TiedReplica = require "dtlua.parallel.tied_replica"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local handles = require "dtlua.base.handles"
local parameters = require "dtlua.optim.parameters"

local OP = "pipeline"

---@class dtlua.pipeline.TiedCopy
---@field replica dtlua.parallel.TiedReplica
---@field name string
---@field moved dt.Tensor the copy, with its history; the replica's tensor is a leaf on the same memory
---@field version number?
---@field reader function?

---@class dtlua.pipeline.TiedReplicas
---@field copies dtlua.pipeline.TiedCopy[]
---@field by_stage dtlua.pipeline.TiedCopy[][]
local TiedReplicas = {}
TiedReplicas.__index = TiedReplicas

function TiedReplicas:copy_for(entry, mesh)
  for _, copy in ipairs(self.copies) do
    if copy.replica.slot == entry.slot and copy.replica.mesh == mesh then return copy end
  end
  local replica = TiedReplica.find(entry.slot, mesh)
  local moved = entry.slot:get():redistribute(mesh, replica.placements)
  replica.tensor = moved:detach():requires_grad_(moved.requires_grad)
  table.insert(self.copies, {replica = replica, name = entry.names[1], moved = moved, version = handles.version(moved)})
  return self.copies[#self.copies]
end

---Sends the copies.
---@param stages dtlua.pipeline.Stage[]
---@return dtlua.pipeline.TiedReplicas
function TiedReplicas.open(stages)
  local self = setmetatable({copies = {}, by_stage = {}}, TiedReplicas)
  for position, stage in ipairs(stages) do
    self.by_stage[position] = {}
    for _, entry in ipairs(stage.mesh and fields.find_state(stage.run) and fields.slots("step", stage.run) or {}) do
      local home = entry.slot:metadata().mesh
      if home and home ~= stage.mesh then table.insert(self.by_stage[position], self:copy_for(entry, stage.mesh)) end
    end
  end
  return self
end

---Calls `fn` while a stage's tied fields read as its copies.
---@param position integer
---@param fn function
---@param ... any
---@return any ...
function TiedReplicas:within(position, fn, ...)
  local copies = self.by_stage[position]
  for _, copy in ipairs(copies) do
    local replica = copy.replica
    copy.reader = replica.slot.reader
    replica.slot.reader = function() return replica.reader and replica:reader() or replica.tensor end
  end
  return errors.finally(function()
    for _, copy in ipairs(copies) do
      copy.replica.slot.reader = copy.reader
    end
  end, errors.attempt(fn, ...))
end

---Adds the copies' gradients to those of the parameters.
function TiedReplicas:return_gradients()
  for _, copy in ipairs(self.copies) do
    if handles.version(copy.moved) ~= copy.version then
      errors.raise(OP, "a stage wrote to %q, but has only a copy of it, since it lies on %s; write to it in a stage "
        .. "on that mesh, or outside the step", copy.name, tostring(copy.replica.slot:metadata().mesh))
    end
    local grad = parameters.peek_grad(OP, copy.replica.tensor)
    if grad then copy.moved:backward(grad) end
  end
end

return TiedReplicas
