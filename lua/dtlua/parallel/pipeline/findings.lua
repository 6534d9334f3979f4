-- What following the rows has found, kept so that only the first batch of each kind pays for it.

local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"

---@class dtlua.pipeline.Findings
---@field facts dtlua.pipeline.Fact[]? of the last stage's tensors, once a batch has passed the check
---@field ndims integer[]? of those tensors
local Findings = {}
Findings.__index = Findings

local by_pipeline = setmetatable({}, {__mode = "k"})

local function add_outline(words, outline)
  local value = outline.value
  table.insert(words, (type(value) == "boolean" or type(value) == "string") and tostring(value) or type(value))
  for i, key in ipairs(outline.keys or {}) do
    table.insert(words, type(key) == "string" and key or i)
    add_outline(words, outline.children[i])
  end
end

-- What the stages' choice of ops is likely to depend on. Sizes are left out, since they may differ for every batch.
local function kind_of(stages, inputs, rows)
  local words, doubts = {rows == 1 and "one row" or "rows"}, inputs:doubts()
  for _, outline in ipairs(inputs.outlines) do
    add_outline(words, outline)
  end
  for i, x in ipairs(inputs.tensors) do
    table.insert(words, ("%d %s %s"):format(x.ndim, inputs.shared[i], doubts[i] ~= nil))
  end
  for _, stage in ipairs(stages) do
    table.insert(words, tostring(fields.find_state(stage.run) and stage.run.training))
  end
  return table.concat(words, " ")
end

---@param settings dtlua.pipeline.Settings
---@param inputs dtlua.pipeline.Batch
---@param rows integer of the first micro-batch
---@return dtlua.pipeline.Findings
function Findings.of(settings, inputs, rows)
  local by_kind, kind = by_pipeline[settings] or {}, kind_of(settings.stages, inputs, rows)
  by_pipeline[settings], by_kind[kind] = by_kind, by_kind[kind] or setmetatable({}, Findings)
  return by_kind[kind]
end

function Findings:fit(tensors, rows)
  for i, x in ipairs(tensors) do
    local place = self.facts[i] and self.facts[i].place
    if x.ndim ~= self.ndims[i] or place and x:size(place.dim) % (place.outer * rows) ~= 0 then return false end
  end
  return #tensors == #self.facts
end

---Takes the results of a check, or makes sure that those of an earlier one hold for a micro-batch.
---@param tensors dt.Tensor[] the last stage's
---@param rows integer
---@param check dtlua.pipeline.RowCheck? that has just seen it
function Findings:confirm(tensors, rows, check)
  if check then
    self.facts, self.ndims = check:finish(tensors), {}
    for i, x in ipairs(tensors) do
      self.ndims[i] = x.ndim
    end
  end
  if not self:fit(tensors, rows) then
    self.facts = nil
    errors.raise("pipeline", "the outputs of the micro-batches are joined, but the last stage gave tensors of another "
      .. "number or form than before; if it has changed for good, call again")
  end
end

return Findings
