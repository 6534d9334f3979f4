-- Replays a recording of PyTorch's op database, and prints a verdict for each entry. `make compare-ops` runs this.
--
--   dtlua -n RANKS spec/op_database/replay.lua RECORDING [PATTERN]

package.path = arg[0]:gsub("spec/op_database/replay%.lua$", "?.lua;") .. package.path

local compare = require "spec.op_database.compare"
local dt = require "dtlua"
local samples = require "spec.op_database.samples"
local spelling = require "spec.op_database.spelling"

local LAYOUTS_PER_SAMPLE = 8
local VERDICTS = {"right", "lacking", "refused", "gathers", "wrong"}
local SEVERITY = {right = 1, refused = 2, gathers = 3, wrong = 4}

-- The worst verdict of an entry's samples.
local function judge(entry)
  if not spelling.find(entry.op) then return "lacking" end
  local worst, reason = "right", nil
  for _, sample in ipairs(samples.of(entry)) do
    local verdict, why = compare.judge(entry.name, sample, LAYOUTS_PER_SAMPLE)
    if SEVERITY[verdict] > SEVERITY[worst] then worst, reason = verdict, why end
  end
  return worst, reason
end

local counts, total = {}, 0
for _, entry in ipairs(samples.entries(assert(arg[1], "name a recording"))) do
  if entry.name:find(arg[2] or "") then
    local verdict, reason = judge(entry)
    counts[verdict], total = (counts[verdict] or 0) + 1, total + 1
    dt.print(("%-8s %s"):format(verdict, reason or entry.name))
  end
end
local words = {}
for i, verdict in ipairs(VERDICTS) do words[i] = ("%d %s"):format(counts[verdict] or 0, verdict) end
dt.print(("%s, of %d entries, on %d ranks"):format(table.concat(words, ", "), total, dt.world_size()))
os.exit((counts.wrong or counts.gathers) and 1 or 0)
