-- One job of hosts.lua. For each collective it checks the result, and prints the name, the bytes, the seconds and the
-- most messages that a rank sent. The arguments are pairs of a size in bytes and the calls in a round.

local dt = require "dtlua"

local ROUNDS = 5
local world, WHOLE = dt.mesh(), {dt.Replicate()}

local function most(number)
  return dt.from_local(dt.tensor(number, {dtype = "float64"}), world, {dt.Partial "max"}):item()
end

-- The best of the rounds. A round lasts until its slowest rank is done.
local function seconds_of(x, calls)
  local best = math.huge
  for _ = 1, ROUNDS do
    dt.barrier()
    local start = dt.clock()
    for _ = 1, calls do x:redistribute(world, WHOLE):free() end
    best = math.min(best, most((dt.clock() - start) / calls))
  end
  return best
end

for i = 1, #arg, 2 do
  local bytes, calls = tonumber(arg[i]), tonumber(arg[i + 1])
  local values = dt.arange(0, bytes / 4, {dtype = "float32"}) % 1000
  local function placed(mesh, placement)
    return dt.distribute_tensor(values, mesh, {placement}, {src_data_rank = false})
  end
  for _, case in ipairs {
    {"all-reduce", dt.from_local(values, world, {dt.Partial()}), values * dt.world_size()},
    {"all-gather", placed(world, dt.Shard(0)), values},
    {"broadcast", placed(dt.mesh {1}, dt.Replicate()), values},
  } do
    local name, x, expected = unpack(case)
    local before = dt.comm_stats().messages
    local result = x:redistribute(world, WHOLE)
    local messages = dt.comm_stats().messages - before
    assert(result:to_local():equal(expected), name .. " gives wrong values")
    dt.print(("%s %d %g %d"):format(name, bytes, seconds_of(x, calls), most(messages)))
  end
end
