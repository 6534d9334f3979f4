-- Bringing a batch to the mesh of the stage that reads it, and cutting it into micro-batches.

local StageActivations = require "dtlua.parallel.pipeline.stage_activations"
local axes = require "dtlua.parallel.axes"
local checks = require "dtlua.base.checks"
local conform = require "dtlua.nn.conform"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local replicate_plain = require("dtlua.parallel.inputs").replicate_plain
local rows = require "dtlua.parallel.pipeline.rows"
local trees = require "dtlua.capture.trees"
local C = require("dtlua.base.native").C

local OP = "pipeline"
local FRONT = {dim = 0, outer = 1}

---Arguments, of which each tensor but a shared one has the batch as its first dim.
---@class dtlua.pipeline.Batch
---@field outlines dtlua.Outline[]
---@field tensors dt.Tensor[]
---@field marks table<integer, string> what the user has said of some tensors
---@field shared boolean[] by tensor, whether every micro-batch gets all of it
---@field mesh dt.Mesh? that it was brought to
local Batch = {}
Batch.__index = Batch

local marks = setmetatable({}, {__mode = "k"})

---The same tensor under a handle of its own, so that its other uses have no mark.
---@param mark "shared"|"per_row"
---@param x dt.Tensor
---@return dt.Tensor
function Batch.mark(mark, x)
  local marked = handles.make(mark, C.dt_make_handle, handles.of(mark, x))
  if mark == "per_row" and x.ndim == 0 then errors.raise(mark, "needs a tensor with rows, but this one is 0-d") end
  marks[marked] = mark
  return marked
end

---@param ... any
---@return dtlua.pipeline.Batch
function Batch.new(...)
  local self = setmetatable({tensors = {}, marks = {}, shared = {}}, Batch)
  self.outlines = trees.outline_all(self.tensors, ...)
  for i, x in ipairs(self.tensors) do
    self.marks[i], self.shared[i] = marks[x], marks[x] == "shared" or x.ndim == 0
  end
  return self
end

---@param given any a list of arguments, a single one, or nil for none
---@return dtlua.pipeline.Batch
function Batch.from(given)
  if type(given) == "nil" then return Batch.new() end
  if not checks.is_plain_table(given) or #given == 0 then return Batch.new(given) end
  return Batch.new(unpack(given, 1, checks.list(OP, "the inputs or targets", given)))
end

local function count_rows(batch, count)
  for i, x in ipairs(batch.tensors) do
    if not batch.shared[i] and count and x:size(0) ~= count then
      errors.raise(OP, "the inputs and targets have the batch as dim 0, but one has %d rows and another %d; give a "
        .. "tensor that all rows share as dt.parallel.shared(x)", count, x:size(0))
    end
    count = not batch.shared[i] and x:size(0) or count
  end
  return count
end

---The rows of each micro-batch: 7 in 3 gives 3, 2 and 2. None is empty.
---@param inputs dtlua.pipeline.Batch
---@param targets dtlua.pipeline.Batch
---@param most integer
---@return integer[] sizes
---@return integer rows
function Batch.sizes(inputs, targets, most)
  local total = count_rows(inputs, nil)
  if not total then errors.raise(OP, "needs an input that is a tensor, with the batch as its first dim") end
  if count_rows(targets, total) == 0 then errors.raise(OP, "the batch has no rows") end
  local sizes, count = {}, math.min(most, total)
  for i = 1, count do
    sizes[i] = math.floor(total / count) + (i <= total % count and 1 or 0)
  end
  return sizes, total
end

---Describes the tensors whose dim 0 may have the batch's size by chance: vectors, and any if some other dim has that
---size too. The first one with rows says what the batch is, so it is not among them.
---@return table<integer, string>
function Batch:doubts()
  local doubts, first, chance = {}, nil, false
  for i, x in ipairs(self.tensors) do
    first = first or not self.shared[i] and x
  end
  for _, x in ipairs(self.tensors) do
    for d = 1, x.ndim - 1 do
      chance = chance or x:size(d) == first:size(0)
    end
  end
  for i, x in ipairs(self.tensors) do
    if not (self.shared[i] or self.marks[i] or rawequal(x, first)) and (chance or x.ndim == 1) then
      doubts[i] = "the input of shape " .. tostring(x.shape)
    end
  end
  return doubts
end

---@param mesh dt.Mesh?
---@param keep_plain boolean? whether the stage spreads plain tensors itself
function Batch:bring(mesh, keep_plain)
  self.mesh = mesh
  for i, x in ipairs(mesh and self.tensors or {}) do
    if x.mesh then
      self.tensors[i] = conform.to_layout(x, {mesh = mesh, placements = axes.follow(x, self.mesh)})
    elseif x.ndim > 0 and not keep_plain then
      self.tensors[i] = replicate_plain(x, self.mesh)
    end
  end
end

---@param sizes integer[]
---@param total integer
---@return dtlua.pipeline.StageActivations[]
function Batch:cut(sizes, total)
  local micro_batches, first = {}, 0
  for micro, count in ipairs(sizes) do
    local parts = {}
    for i, x in ipairs(self.tensors) do
      parts[i] = self.shared[i] and x or rows.take(x, FRONT, first, count, total)
    end
    micro_batches[micro], first = StageActivations.new(self.mesh, trees.fill_all(self.outlines, parts)), first + count
  end
  return micro_batches
end

return Batch
