-- Shows how much of FSDP's transfer time is hidden behind computing, on 2 hosts with a slow link between them.
-- `make bench-overlap` makes the hosts, and runs this.
--
--     dtlua --hosts A:1,B:1 --threads 1 overlap.lua SET_RATE MEGABITS_PER_SECOND
--
-- SET_RATE is a command that limits what its host sends to the rate after it. Three times are compared, in rounds: a
-- step on the link at full speed, the step's transfers alone on the slow link, and a step on the slow link.

local dt = require "dtlua"
local nn = dt.nn

local BLOCKS, WIDTH, ROWS, ROUNDS = 12, 512, 1536, 5 -- the rows are those of one rank
local TARGET, FULL_SPEED = 0.7, 100000
local set_rate, slow = arg[1], assert(tonumber(arg[2]), "the rate must be a number")

local Block = nn.Module:extend("Block")

function Block:init()
  self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
end

function Block:forward(x)
  return x + self.down(self.up(self.norm(x)):gelu())
end

local model = nn.Sequential()
for _ = 1, BLOCKS do model:append(Block()) end
dt.fully_shard(model)
local x = dt.randn({ROWS * dt.world_size(), WIDTH}, {placements = {dt.Shard(0)}})

local function step()
  model:zero_grad()
  model(x):pow(2):mean():backward()
end

local function seconds_at(rate, fn)
  assert(os.execute(("%s %dmbit"):format(set_rate, rate)) == 0, "cannot set the link's rate")
  dt.barrier()
  local start = dt.clock()
  dt.scope(fn)
  dt.barrier()
  return dt.clock() - start
end

seconds_at(FULL_SPEED, step) -- which shows the order of the blocks
local before = dt.comm_stats().bytes_received
seconds_at(FULL_SPEED, step)
local bytes = dt.comm_stats().bytes_received - before

-- One all-gather of the same bytes, which is the least time that the link needs for them.
local ballast = dt.zeros({bytes * dt.world_size()}, {dtype = "uint8", placements = {dt.Shard(0)}})
local function transfer() ballast:redistribute {dt.Replicate()} end

local computing, transferring, both = math.huge, math.huge, math.huge
for _ = 1, ROUNDS do
  computing = math.min(computing, seconds_at(FULL_SPEED, step))
  transferring = math.min(transferring, seconds_at(slow, transfer))
  both = math.min(both, seconds_at(slow, step))
end

local hidden = 1 - (both - computing) / transferring
dt.print(("A step sends %.0f MiB each way. The best of %d rounds:"):format(bytes / 2 ^ 20, ROUNDS))
dt.print(("  a step on the link at full speed    %.3f s"):format(computing))
dt.print(("  its transfers alone, at %4d Mbit/s %.3f s"):format(slow, transferring))
dt.print(("  a step at that rate                 %.3f s"):format(both))
dt.print(("Prefetching hides %.0f%% of the transfer time; the target is %.0f%%."):format(100 * hidden, 100 * TARGET))
if transferring > computing then dt.print("The transfers outlast the computing here, so give a higher RATE.") end
