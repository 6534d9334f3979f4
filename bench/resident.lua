-- A process's resident memory, in figures that add up over the ranks of a host. pytorch_finetune.py has the same rule.

local resident = {}

local function read_bytes(path, name)
  local file = assert(io.open(path))
  local kibibytes = file:read("*a"):match("\n" .. name .. ":%s*(%d+)")
  file:close()
  return kibibytes * 1024
end

---The peak so far. The kernel counts a shared page in full for each process that maps it, so the others' shares are
---taken off. They grow with time, so take the greatest of the figures after each phase of a job.
---@return number bytes
function resident.peak()
  local rollup = "/proc/self/smaps_rollup"
  return read_bytes("/proc/self/status", "VmHWM") - (read_bytes(rollup, "Rss") - read_bytes(rollup, "Pss"))
end

return resident
