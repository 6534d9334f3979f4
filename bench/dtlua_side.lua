-- Times dtlua on the work that run.lua names, and prints lines of "sample WORK SECONDS".
--
--     dtlua -n 2 --threads 1 dtlua_side.lua SECONDS MODEL_FOLDER PROMPT_IDS EXPECTED_IDS WORK...

local dt = require "dtlua"

local root = arg[0]:match("^(.*)bench/[^/]*$") or "../"
package.path = ("%sbench/?.lua;%sexamples/?.lua;%s"):format(root, root, package.path)

local SAMPLES = 5
local CALLS_PER_SCOPE = 64
local RESHARDS = {
  ["all-gather"] = {dt.Shard(0), dt.Replicate()},
  ["all-reduce"] = {dt.Partial(), dt.Replicate()},
  ["reduce-scatter"] = {dt.Partial(), dt.Shard(0)},
  ["all-to-all"] = {dt.Shard(0), dt.Shard(1)},
}

local seconds_per_work, folder, prompt_ids, expected_ids = tonumber(arg[1]), arg[2], arg[3], arg[4]
local mesh = dt.mesh()

local function report(work, seconds)
  dt.print(("sample %s %.9g"):format(work, seconds))
end

local function slowest(seconds)
  return dt.from_local(dt.tensor(seconds, {dtype = "float64"}), mesh, {dt.Partial("max")}):item()
end

-- The collector only finds the dead tensors. They are freed when the next one is made.
local function free_garbage()
  collectgarbage()
  dt.empty({0})
end

-- Reports the time per call in each of a few batches. Finding the size of a batch is the warm-up. A batch
-- pays for freeing every tensor that it made.
local function measure(work, loop)
  local function batch(count)
    dt.barrier()
    local start = dt.clock()
    loop(count)
    free_garbage()
    dt.synchronize()
    return slowest(dt.clock() - start)
  end
  local count = 1
  batch(count)
  while batch(count) < seconds_per_work / SAMPLES do count = count * 2 end
  for _ = 1, SAMPLES do report(work, batch(count) / count) end
end

local function counting(side)
  return dt.arange(0, side * side, {dtype = "float32"}):reshape({side, side})
end

local function piece_of(whole, placement)
  if placement == dt.Partial() then return dt.rank() == 0 and whole - 3 or dt.full(whole.shape, 3) end
  if placement == dt.Replicate() then return whole end
  return whole:chunk(mesh:size(), placement == dt.Shard(0) and 0 or 1)[dt.rank() + 1]:contiguous()
end

local function place(whole, placement)
  return dt.from_local(piece_of(whole, placement), mesh, {placement})
end

local function check(work, result, whole, placement)
  local piece, expected = result:to_local(), piece_of(whole, placement)
  local fits = result.placements[1] == placement and piece:numel() == expected:numel()
  assert(fits and piece:eq(expected):all():item(), work .. " gave a wrong result")
end

local function time_add(work)
  local whole = counting(8)
  local x, y = place(whole, dt.Shard(0)), place(whole * 2, dt.Shard(0))
  check(work, x + y, whole * 3, dt.Shard(0))

  local function plain(count)
    for _ = 1, count do local _ = x + y end
  end
  local function scoped(count)
    for done = 0, count - 1, CALLS_PER_SCOPE do dt.scope(plain, math.min(CALLS_PER_SCOPE, count - done)) end
  end
  measure(work, work == "add" and plain or scoped)
end

local function time_chain(work)
  local whole = counting(8)
  local x, y = place(whole, dt.Shard(0)), place(whole * 2, dt.Shard(0))
  local chain = dt.capture(function(a, b)
    for _ = 1, 50 do a = (a + b) * 0.5 end
    return a
  end)
  chain(x, y)
  check(work, chain(x, y), whole * 2, dt.Shard(0))
  measure(work, function(count)
    for _ = 1, count do chain(x, y) end
  end)
end

local function time_reshard(work)
  local kind, side = work:match("^(.*):(%d+)$")
  local source, target = unpack(RESHARDS[kind])
  local whole, placements = counting(tonumber(side)), {target}
  local x = place(whole, source)
  check(work, x:redistribute(placements), whole, target)
  measure(work, function(count)
    for _ = 1, count do x:redistribute(placements) end
  end)
end

local function numbers(text)
  local list = {}
  for word in text:gmatch("%d+") do list[#list + 1] = tonumber(word) end
  return list
end

local function time_decoding(work)
  local model = require("lib.pretrained").load(folder, mesh)
  local prompt, count = numbers(prompt_ids), #numbers(expected_ids)

  -- The clock starts after the first id, which comes from reading the whole prompt.
  local function decode()
    local ids, start = {}, nil
    for id in model:generate(prompt, count) do
      ids[#ids + 1] = id
      start = start or dt.clock()
    end
    free_garbage()
    local seconds = slowest(dt.clock() - start)
    assert(table.concat(ids, ",") == expected_ids, "decoding gave the wrong ids: " .. table.concat(ids, ","))
    return seconds / (count - 1)
  end
  decode()
  report(work, decode())
end

local function time_training(work)
  local settings = require("lib.files").read_json(root .. "bench/small_gpt.json")
  local step = require("dtlua_gpt")(settings, work:match(":(.*)"))
  for _, expected in ipairs(settings.losses) do
    local loss = step():item()
    local message = ("%s gave the loss %f, not %f"):format(work, loss, expected)
    assert(math.abs(loss - expected) <= settings.tolerance, message)
  end
  measure(work, function(count)
    for _ = 1, count do step() end
  end)
end

local TIMERS = {
  add = time_add, chain = time_chain, gpt2 = time_decoding, kernel = require "dtlua_kernels", train = time_training,
  checkpoint = require "dtlua_checkpoint",
}

for index = 5, #arg do
  local work = arg[index]
  local time = TIMERS[work:match("^%w+")] or time_reshard
  time(work, measure)
end
