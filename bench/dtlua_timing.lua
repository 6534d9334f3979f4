-- How dtlua's works are timed. pytorch_timing.py is its twin.

local dt = require "dtlua"

local SAMPLES = 5

---`seconds` is the least time for which a work is sampled.
local timing = {seconds = 0}

function timing.report(work, seconds)
  dt.print(("sample %s %.9g"):format(work, seconds))
end

---The slower rank's seconds from `start` until its dead tensors are freed and its device is idle.
function timing.finish(start)
  collectgarbage()
  dt.empty({0}) -- the collector only finds dead tensors; they are freed when the next one is made
  dt.synchronize()
  return dt.from_local(dt.tensor(dt.clock() - start, {dtype = "float64"}), dt.mesh(), {dt.Partial("max")}):item()
end

---Reports the time per call of `loop(count)` in each of a few batches. Finding the size of a batch is the warm-up.
function timing.measure(work, loop)
  local function batch(count)
    dt.barrier()
    local start = dt.clock()
    loop(count)
    return timing.finish(start)
  end
  local count = 1
  batch(count)
  while batch(count) < timing.seconds / SAMPLES do count = count * 2 end
  for _ = 1, SAMPLES do timing.report(work, batch(count) / count) end
end

return timing
