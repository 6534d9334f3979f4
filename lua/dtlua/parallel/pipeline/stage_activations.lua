-- The values that one stage gives the next for one micro-batch, and the gradients that come back.
--
-- The tape is cut here, so that each side runs its backward when the schedule says. On the giving side it ends in a
-- root, whose backward supplies the gradients. On the taking side it starts at ops that catch them.

local autograd = require "dtlua.autograd"
local axes = require "dtlua.parallel.axes"
local custom_op = require "dtlua.autograd.custom_op"
local dt = require "dtlua.core"
local trees = require "dtlua.capture.trees"

local ASYNC = {async = true}

---One tensor of the activations.
---@class dtlua.pipeline.Item
---@field value dt.Tensor without history
---@field tracked boolean whether its gradient is wanted
---@field mesh dt.Mesh? where it came from
---@field placements dt.Placement[]? of its gradient there
---@field grad dt.Tensor?

---@class dtlua.pipeline.StageActivations
---@field outlines dtlua.Outline[]
---@field items dtlua.pipeline.Item[]
---@field root dt.Tensor? nil if no gradient is wanted
local StageActivations = {}
StageActivations.__index = StageActivations

local supply = custom_op {
  forward = function(ctx, mesh, items)
    ctx.items = items
    return dt.zeros({}, {mesh = mesh})
  end,
  backward = function(ctx)
    local grads = {}
    for i, item in ipairs(ctx.items) do
      grads[i] = item.grad or false
    end
    return nil, nil, unpack(grads)
  end,
}

-- `anchor` requires a gradient, so that the result does. A leaf would do too, but could not be changed in place.
local catch = custom_op {
  forward = function(ctx, item, _anchor)
    ctx.item = item
    return item.value
  end,
  backward = function(ctx, grad)
    local item, earlier = ctx.item, ctx.item.grad
    item.grad = earlier and earlier + grad or grad
    if earlier then earlier:free() end
    return nil, nil
  end,
}

---@param mesh dt.Mesh? of the giving stage
---@param ... any tensors and other values, also inside tables
---@return dtlua.pipeline.StageActivations
function StageActivations.new(mesh, ...)
  local tensors, items, recording, wanted = {}, {}, autograd.is_recording(), false
  local outlines = trees.outline_all(tensors, ...)
  for i, x in ipairs(tensors) do
    local tracked = recording and x.requires_grad
    items[i] = {value = x:detach(), tracked = tracked, mesh = x.mesh, placements = x.mesh and axes.follow(x, x.mesh)}
    wanted = wanted or tracked
  end
  local root = wanted and supply(mesh, items, unpack(tensors)) or nil
  return setmetatable({outlines = outlines, items = items, root = root}, StageActivations)
end

local function move(item, key, mesh, placements, started)
  local x = item[key]
  item[key] = x:redistribute(mesh, placements, ASYNC)
  x:free()
  table.insert(started, item[key])
end

---Starts moving the values to a mesh.
---@param mesh dt.Mesh?
---@param started dt.Tensor[] gets the tensors that are on their way
function StageActivations:send(mesh, started)
  for _, item in ipairs(self.items) do
    if mesh and item.mesh and item.mesh ~= mesh then
      move(item, "value", mesh, axes.follow(item.value, mesh), started)
    end
  end
end

---The tensors, whose gradients are caught. They belong to the running scope.
---@param anchor dt.Tensor
---@return dt.Tensor[]
function StageActivations:read(anchor)
  local tensors = {}
  for i, item in ipairs(self.items) do
    tensors[i] = item.tracked and catch(item, anchor) or item.value:detach()
  end
  return tensors
end

---The same, for the last time.
---@param anchor dt.Tensor
---@return dt.Tensor[]
function StageActivations:take(anchor)
  local tensors = self:read(anchor)
  for _, item in ipairs(self.items) do
    item.value:free()
  end
  return tensors
end

---Starts moving the gradients that were caught to where their values came from.
---@param started dt.Tensor[]
function StageActivations:send_back(started)
  for _, item in ipairs(self.items) do
    if item.grad and item.grad.mesh ~= item.mesh then move(item, "grad", item.mesh, item.placements, started) end
  end
end

---Runs the backward of the giving side.
---@param sync boolean
function StageActivations:backward(sync)
  if not self.root then return end
  self.root:backward({sync = sync, atomic = false}) -- earlier micro-batches have changed the gradients anyway
  self.root:free()
  for _, item in ipairs(self.items) do
    if item.grad then item.grad:free() end
  end
end

---The same for several whose giving sides share a history, which can be run only once.
---@param micro_batches dtlua.pipeline.StageActivations[]
function StageActivations.backward_together(micro_batches)
  local roots, items = {}, {}
  for _, passed in ipairs(micro_batches) do
    if passed.root then
      table.insert(roots, passed.root)
      table.insert(items, {grad = passed.root:detach()}) -- a root ignores the value
    end
  end
  if #roots > 0 then supply(nil, items, unpack(roots)):backward() end
end

return StageActivations
