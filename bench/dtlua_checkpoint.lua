-- Times "checkpoint:save:MIB" and "checkpoint:load:MIB", for dtlua_side.lua. pytorch_checkpoint.py is its twin.

local dt = require "dtlua"

local TENSORS, COLUMNS, SAMPLES = 16, 4096, 3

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

local function run(work)
  local kind, mebibytes = work:match(":(%a+):(%d+)$")
  local saved, loaded = make_state(tonumber(mebibytes), 0, dt.rand), make_state(tonumber(mebibytes), 1, dt.ones)
  remove_folder()
  dt.checkpoint.save(FOLDER, saved)
  dt.checkpoint.load(FOLDER, loaded)
  for name, x in pairs(saved) do assert(x:eq(loaded[name]):all():item(), work .. " gave a wrong result") end
  for _ = 1, SAMPLES do
    if kind == "save" then remove_folder() end
    local seconds = time(dt.checkpoint[kind], kind == "save" and saved or loaded)
    dt.print(("sample %s %.9g"):format(work, seconds))
  end
  remove_folder()
end

return function(work)
  dt.scope(run, work)
end
