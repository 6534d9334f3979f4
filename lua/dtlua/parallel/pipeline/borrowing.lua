-- Giving each stage, for one step, the parameters and buffers that it uses but that lie on another mesh.

local Loan = require "dtlua.parallel.loan"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local handles = require "dtlua.base.handles"
local parameters = require "dtlua.optim.parameters"

local OP = "pipeline"

---@class dtlua.pipeline.Debt
---@field loan dtlua.parallel.Loan
---@field name string
---@field moved dt.Tensor the copy, with its history; the loan's tensor is a leaf on the same memory
---@field version number?
---@field reader function?

---@class dtlua.pipeline.Borrowing
---@field debts dtlua.pipeline.Debt[]
---@field by_stage dtlua.pipeline.Debt[][]
local Borrowing = {}
Borrowing.__index = Borrowing

function Borrowing:debt(entry, mesh)
  for _, debt in ipairs(self.debts) do
    if debt.loan.slot == entry.slot and debt.loan.mesh == mesh then return debt end
  end
  local loan = Loan.find(entry.slot, mesh)
  local moved = entry.slot:get():redistribute(mesh, loan.placements)
  loan.tensor = moved:detach():requires_grad_(moved.requires_grad)
  table.insert(self.debts, {loan = loan, name = entry.names[1], moved = moved, version = handles.version(moved)})
  return self.debts[#self.debts]
end

---Sends the copies.
---@param stages dtlua.pipeline.Stage[]
---@return dtlua.pipeline.Borrowing
function Borrowing.open(stages)
  local self = setmetatable({debts = {}, by_stage = {}}, Borrowing)
  for position, stage in ipairs(stages) do
    self.by_stage[position] = {}
    for _, entry in ipairs(stage.mesh and fields.find_state(stage.run) and fields.slots("step", stage.run) or {}) do
      local home = entry.slot:metadata().mesh
      if home and home ~= stage.mesh then table.insert(self.by_stage[position], self:debt(entry, stage.mesh)) end
    end
  end
  return self
end

---Calls `fn` while the fields of what a stage has borrowed read as its copies.
---@param position integer
---@param fn function
---@param ... any
---@return any ...
function Borrowing:within(position, fn, ...)
  local debts = self.by_stage[position]
  for _, debt in ipairs(debts) do
    local loan = debt.loan
    debt.reader = loan.slot.reader
    loan.slot.reader = function() return loan.reader and loan:reader() or loan.tensor end
  end
  return errors.finally(function()
    for _, debt in ipairs(debts) do
      debt.loan.slot.reader = debt.reader
    end
  end, errors.attempt(fn, ...))
end

---Adds the copies' gradients to those of the parameters.
function Borrowing:settle()
  for _, debt in ipairs(self.debts) do
    if handles.version(debt.moved) ~= debt.version then
      errors.raise(OP, "a stage wrote to %q, but has only a copy of it, since it lies on %s; write to it in a stage "
        .. "on that mesh, or outside the step", debt.name, tostring(debt.loan.slot:metadata().mesh))
    end
    local grad = parameters.borrow_grad(OP, debt.loan.tensor)
    if grad then debt.moved:backward(grad) end
  end
end

return Borrowing
