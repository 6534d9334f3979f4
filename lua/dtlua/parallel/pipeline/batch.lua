-- Bringing a batch to the mesh of the stage that reads it, and cutting it into micro-batches.

local Handover = require "dtlua.parallel.pipeline.handover"
local activations = require "dtlua.parallel.activations"
local axes = require "dtlua.parallel.axes"
local checks = require "dtlua.checks"
local conform = require "dtlua.nn.conform"
local errors = require "dtlua.errors"
local trees = require "dtlua.capture.trees"

local OP = "pipeline"

---Arguments, of which each tensor but a 0-d one has the batch as its first dim.
---@class dtlua.pipeline.Batch
---@field outlines dtlua.Outline[]
---@field tensors dt.Tensor[]
---@field mesh dt.Mesh? that it was brought to
local Batch = {}
Batch.__index = Batch

---@param ... any
---@return dtlua.pipeline.Batch
function Batch.new(...)
  local tensors = {}
  return setmetatable({outlines = trees.outline_all(tensors, ...), tensors = tensors}, Batch)
end

---@param given any a list of arguments, a single one, or nil for none
---@return dtlua.pipeline.Batch
function Batch.from(given)
  if type(given) == "nil" then return Batch.new() end
  if not checks.is_plain_table(given) or #given == 0 then return Batch.new(given) end
  return Batch.new(unpack(given, 1, checks.list(OP, "the inputs or targets", given)))
end

local function count_rows(batch, rows)
  for _, x in ipairs(batch.tensors) do
    if x.ndim > 0 and rows and x:size(0) ~= rows then
      errors.raise(OP, "the inputs and targets are cut into micro-batches along dim 0, but one has %d rows and another "
        .. "%d; expand a tensor that all rows share, or make it a buffer of its stage", rows, x:size(0))
    end
    rows = x.ndim > 0 and x:size(0) or rows
  end
  return rows
end

---The rows of each micro-batch: 7 in 3 gives 3, 2 and 2. None is empty.
---@param inputs dtlua.pipeline.Batch
---@param targets dtlua.pipeline.Batch
---@param most integer
---@return integer[] sizes
---@return integer rows
function Batch.sizes(inputs, targets, most)
  local rows = count_rows(inputs, nil)
  if not rows then errors.raise(OP, "needs an input that is a tensor, with the batch as its first dim") end
  if count_rows(targets, rows) == 0 then errors.raise(OP, "the batch has no rows") end
  local sizes, count = {}, math.min(most, rows)
  for i = 1, count do
    sizes[i] = math.floor(rows / count) + (i <= rows % count and 1 or 0)
  end
  return sizes, rows
end

local function lay_out(x, mesh, placements)
  return conform.to_layout(x, {mesh = mesh, placements = placements})
end

---@param mesh dt.Mesh?
---@param keep_plain boolean? whether the stage spreads plain tensors itself
function Batch:bring(mesh, keep_plain)
  self.mesh = mesh
  for i, x in ipairs(mesh and self.tensors or {}) do
    if x.mesh then
      self.tensors[i] = lay_out(x, mesh, axes.follow(x, self.mesh))
    elseif x.ndim > 0 and not keep_plain then
      self.tensors[i] = activations.replicate_plain(x, self.mesh)
    end
  end
end

-- Consecutive rows in every layout, so that the layout changes no micro-batch. Each is spread as the batch was.
local function rows_of(x, first, count)
  if x.ndim == 0 or count == x:size(0) then return x end
  local part = x:slice(0, first, first + count)
  return x.mesh and lay_out(part, x.mesh, axes.follow(x, x.mesh)) or part
end

---@param sizes integer[]
---@return dtlua.pipeline.Handover[]
function Batch:cut(sizes)
  local handovers, first = {}, 0
  for micro, count in ipairs(sizes) do
    local parts = {}
    for i, x in ipairs(self.tensors) do
      parts[i] = rows_of(x, first, count)
    end
    handovers[micro], first = Handover.new(self.mesh, trees.fill_all(self.outlines, parts)), first + count
  end
  return handovers
end

return Batch
