-- Times ops on sharded 8x8 tensors, where all the time is overhead, for dtlua_side.lua.

local dt = require "dtlua"

local CALLS_PER_SCOPE = 64

local function counting(factor)
  return dt.arange(0, 64, {dtype = "float32"}):reshape({8, 8}) * factor
end

local function sharded(whole)
  return dt.distribute_tensor(whole, dt.mesh(), {dt.Shard(0)})
end

local function check(result, whole)
  local piece = whole:chunk(dt.world_size(), 0)[dt.rank() + 1]
  assert(result.placements[1] == dt.Shard(0) and result:to_local():eq(piece):all():item(), "a wrong result")
end

local function plain(x, y)
  check(x + y, counting(3))
  return function(count)
    for _ = 1, count do local _ = x + y end
  end
end

local function replays(fn, x, y, expected)
  local program = dt.capture(fn)
  program(x, y)
  check(program(x, y), expected)
  return function(count)
    for _ = 1, count do program(x, y) end
  end
end

-- Each checks a result, and gives the loop to time.
local prepare = {add = plain}

prepare["add-with-gradients"] = function(x, y)
  (x:requires_grad_() + y:requires_grad_()):backward(sharded(counting(5)))
  check(x.grad, counting(5))
  check(y.grad, counting(5))
  return plain(x, y)
end

prepare["add-in-scope"] = function(x, y)
  local loop = dt.scope(plain, x, y)
  return function(count)
    for done = 0, count - 1, CALLS_PER_SCOPE do dt.scope(loop, math.min(CALLS_PER_SCOPE, count - done)) end
  end
end

prepare["add-captured"] = function(x, y)
  return replays(function(a, b) return a + b end, x, y, counting(3))
end

function prepare.chain(x, y)
  return replays(function(a, b)
    for _ = 1, 50 do a = (a + b) * 0.5 end
    return a
  end, x, y, counting(2))
end

return function(work, measure)
  measure(work, prepare[work](sharded(counting(1)), sharded(counting(2))))
end
