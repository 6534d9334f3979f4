-- Every op that users can call is checked somewhere against a value from outside dtlua.

local arity = require "dtlua.base.arity"
local compare = require "spec.op_database.compare"
local files = require "spec.support.files"
local groups = require "spec.support.op_cases"
local job = require "spec.support.job"
local op_table = require "dtlua.ops.table"
local reference = require "dtlua.reference"
local samples = require "spec.op_database.samples"
local spelling = require "spec.op_database.spelling"

jit.off(true, true)

-- The specs of these layers check the ops, which only they use.
local THROUGH_A_LAYER = {moe_combine = "dt.nn.MoE"}

local function checked_by_recordings()
  local checked = setmetatable({}, {__index = THROUGH_A_LAYER})
  for _, group in ipairs(groups) do checked[group.name:gsub("_$", "")] = true end
  for _, entry in ipairs(samples.recorded()) do
    local name = spelling.name_of(entry.op):gsub("_$", "")
    for _, sample in ipairs(spelling.find(entry.op) and samples.of(entry) or {}) do
      checked[name] = checked[name] or compare.is_right(sample)
    end
  end
  return checked
end

describe("every op", function()
  it("gets a recorded sample right, or else has a spec that calls it", function()
    local checked = checked_by_recordings()
    local calls = files.shell("cd %s && grep -rhoE %s ranks single | sort -u", job.root .. "/spec",
      [=[(dt\.[a-z0-9_.]+|:[a-z0-9_]+) ?[({"]]=])
    for name in calls:gmatch "[.:]([%w_.]+)" do checked[name:gsub("_$", "")] = true end
    for _, row in ipairs(op_table) do
      local any = false
      for _, name in ipairs(row.names) do any = any or checked[name] end
      for _, name in ipairs(row.names) do checked[name] = any end
    end
    local unchecked = {}
    for _, entry in ipairs(reference.entries()) do
      local source = type(entry.value) == "function" and debug.getinfo(arity.original(entry.value), "S").source or ""
      local name = entry.name:match "^%w+[.:](.*)"
      if source:find "dtlua/ops/" and not checked[name:gsub("_$", "")] then
        unchecked[#unchecked + 1] = name
      end
    end
    assert.same({}, unchecked)
  end)
end)
