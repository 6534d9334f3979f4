-- Gathering a fully sharded parameter.

local Slot = require "dtlua.nn.slot"
local autograd = require "dtlua.autograd"
local dt = require "dtlua.core"

local REPLICATE = dt.Replicate()

---@param parameter dt.Tensor
---@param sharding dtlua.parallel.Sharding
---@return dt.Tensor whole in the dtype to compute in; `autograd.release` frees its memory
return function(parameter, sharding)
  local placements = parameter.placements --[[@as dt.Placement[] ]]
  placements[sharding.axis] = REPLICATE
  return dt.keep(autograd.gather(parameter, placements, Slot.is_trainable(parameter.dtype) and sharding.dtype or nil))
end
