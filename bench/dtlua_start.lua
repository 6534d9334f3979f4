-- The shortest job: it finishes one collective, and prints each rank's resident memory. run.lua times it from outside.

local dt = require "dtlua"

assert(dt.from_local(dt.ones({1}), dt.mesh(), {dt.Partial()}):item() == dt.world_size(), "start gave a wrong result")

for line in io.lines("/proc/self/status") do
  local kibibytes = line:match("^VmRSS:%s*(%d+)")
  if kibibytes then print(("sample memory %d"):format(kibibytes * 1024)) end
end
