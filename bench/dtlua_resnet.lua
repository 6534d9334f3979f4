-- Times ResNet-50's forward pass for dtlua_side.lua, as "resnet:IMAGES".

local ResNet = require "lib.resnet"
local dt = require "dtlua"

return function(work, measure, task)
  local images = tonumber(work:match ":(%d+)")
  local model = dt.distribute_module((ResNet.load(task.folder)))
  local x = dt.randn({images, 3, 224, 224}, {placements = {dt.Shard(images < dt.world_size() and 2 or 0)}})
  local function forward() dt.no_grad(model, x):full_tensor() end
  measure(work, function(count)
    for _ = 1, count do dt.scope(forward) end
  end)
end
