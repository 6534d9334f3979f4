-- dtlua: distributed tensors for LuaJIT. This module gathers the public API, and sets no globals.

local core = require "dtlua.core"
local visualize = require "dtlua.visualize"

---@class dt: dt.Core
local dt = {
  data = require "dtlua.data",
  nn = require "dtlua.nn",
  parallel = require "dtlua.parallel",
  parallelize = require "dtlua.parallel.parallelize",
  distribute_module = require "dtlua.parallel.distribute_module",
  safetensors = require "dtlua.safetensors",
  npy = require "dtlua.npy",
  visualize_sharding = visualize.visualize_sharding,
  format_sharding = visualize.format_sharding,
}

for name, value in next, core do
  dt[name] = value
end

return dt
