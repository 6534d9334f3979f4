-- Times "checkpoint:save:MIB" and "checkpoint:load:MIB", for dtlua_side.lua. A load needs a save, so whichever comes
-- first reports both. pytorch_checkpoint.py is its twin.

local dt = require "dtlua"
local timing = require "dtlua_timing"

local TENSORS, COLUMNS, SAMPLES = 16, 4096, 2

-- Beside the sources, since a temporary folder may be in memory.
local FOLDER = debug.getinfo(1, "S").source:match("^@(.*)bench/[^/]*$") .. "build/bench-checkpoint"

local function remove_folder()
  if dt.rank() == 0 then os.execute(("rm -rf '%s' && sync"):format(FOLDER:gsub("'", [['\'']]))) end
  dt.barrier()
end

local function make_state(mebibytes, dim, factory)
  local state, shape = {}, {mebibytes * 2 ^ 20 / 4 / TENSORS / COLUMNS, COLUMNS}
  for i = 1, TENSORS do state["weight" .. i] = factory(shape, {placements = {dt.Shard(dim)}}) end
  return state
end

local function time(call, state)
  dt.barrier()
  local start = dt.clock()
  call(FOLDER, state)
  return dt.from_local(dt.tensor(dt.clock() - start, {dtype = "float64"}), dt.mesh(), {dt.Partial("max")}):item()
end

local function run(mebibytes)
  local saved, loaded = make_state(mebibytes, 0, dt.rand), make_state(mebibytes, 1, dt.ones)
  remove_folder()
  dt.checkpoint.save(FOLDER, saved)
  dt.checkpoint.load(FOLDER, loaded)
  for name, x in pairs(saved) do assert(x:eq(loaded[name]):all():item(), "a checkpoint gave a wrong result") end
  for _ = 1, SAMPLES do
    remove_folder()
    timing.report("checkpoint:save:" .. mebibytes, time(dt.checkpoint.save, saved))
    timing.report("checkpoint:load:" .. mebibytes, time(dt.checkpoint.load, loaded))
  end
  remove_folder()
end

local reported = {}

return function(work)
  local mebibytes = tonumber(work:match("%d+$"))
  if not reported[mebibytes] then dt.scope(run, mebibytes) end
  reported[mebibytes] = true
end
