-- Draws the pictures of the README and of docs/layouts.md into a folder. `make pictures` runs this on 4 ranks.

local dt = require "dtlua"

local folder = assert(arg[1], "name a folder")
local grid = dt.mesh({2, 2}, {names = {"dp", "tp"}})

local function draw(name, shape, mesh, placements)
  local x = dt.empty(shape, {mesh = mesh, placements = placements})
  dt.visualize_sharding(x, {svg = folder .. "/" .. name .. ".svg"})
end

draw("sharding", {5, 7}, grid, {dp = dt.Shard(0), tp = dt.Shard(1)})
draw("sharding-strided", {4, 24}, dt.mesh(), {dt.StridedShard(1, 3)})
draw("sharding-partial", {6, 8}, grid, {dp = dt.Shard(0), tp = dt.Partial()})
