-- A few samples of each entry of PyTorch's op database. `make compare-ops` replays all of them.

local compare = require "spec.op_database.compare"
local dt = require "dtlua"
local exceptions = require "spec.op_database.exceptions"
local op_sweep = require "spec.support.op_sweep"
local samples = require "spec.op_database.samples"
local sampling = require "spec.support.sampling"
local spelling = require "spec.op_database.spelling"

jit.off(true, true)

local LAYOUTS_PER_SAMPLE = 3
local EVERY = sampling.every(dt.world_size() > 2 and 2 or 1) -- 3 and 4 ranks share the entries between them

describe("as in PyTorch, in any layout and with no needless gathering:", function()
  for number, entry in ipairs(samples.recorded()) do
    if spelling.find(entry.op) and (number + dt.world_size()) % EVERY == 0 then
      it(entry.name, function()
        local failures = {}
        for _, sample in ipairs(samples.of(entry)) do
          local verdict, reason = compare.judge(entry.name, sample, LAYOUTS_PER_SAMPLE)
          failures[#failures + 1] = not (verdict == "refused" and exceptions.refuses[entry.name]) and reason or nil
        end
        op_sweep.assert_none(failures)
      end)
    end
  end
end)
