-- Goes wrong in several ways on several hosts, always because of the last rank, which must not lead its host.
-- Each time, every rank must fail, and rank 0 prints its message.

local dt = require "dtlua"
local native = require "dtlua.base.native"

local S, R, P = dt.Shard, dt.Replicate(), dt.Partial()
local size, is_last = dt.world_size(), dt.rank() == dt.world_size() - 1
local LARGE = 2 ^ 14 * size

local function gather(count) return dt.arange(0, count, {placements = {S(0)}}):full_tensor() end

local function show(fn)
  local ok, message = pcall(fn)
  assert(not ok and message:find "ranks %a+", message or "a rank has got a result")
  assert(native.C.dt_start_epoch() == 0)
  assert(gather(LARGE):equal(dt.arange(0, LARGE)))
  dt.print(message .. "\n---")
end

local function sum(count) return dt.ones({count}, {placements = {P}}):full_tensor() end

show(function() return (dt.ones({LARGE}, {placements = {S(0)}}) * (is_last and 2 or 1)):full_tensor() end)
show(function() return is_last and sum(1) or dt.barrier() end)
show(function() return sum(is_last and LARGE or 4) end)
show(function() -- the one goes straight to its peers, and the other through the leaders
  return dt.ones({size, size}, {placements = {S(0)}}):redistribute {is_last and S(1) or R}
end)
show(function() -- a broadcast's other ranks may get their values, and then fail at their next call
  dt.ones({4}, {mesh = dt.mesh({1}, {ranks = {is_last and 1 or 0}})}):redistribute(dt.mesh(), {R})
  assert(not is_last, "a rank has taken a broadcast from another source")
  dt.barrier()
end)
show(function() -- these two meet in no round of the barrier
  if is_last then dt.barrier(dt.mesh({2}, {ranks = {1, size - 1}})) end
  dt.barrier()
end)
