-- What a tensor-parallel style is, between dt.parallel, which makes them, and dt.parallelize.

---@class dtlua.parallel.Style
---@field name string
---@field placements table<dtlua.nn.Module, table<string, any>>? by class, each parameter's on the mesh axis;
---nil if it takes any module and shards nothing
---@field takes string? those classes, in words
---@field parts integer how many equal matrices the weight's rows hold
---@field sequence_dim integer? of SequenceParallel
local Style = {}

function Style:__tostring()
  return self.parts > 1 and ("%s{fused = %d}"):format(self.name, self.parts) or self.name .. "()"
end

return Style
