-- Prints how time and memory grow with the size of tensors, the number of ops and tensors, and the number of ranks.
--
--     luajit bench/growth.lua BUILD_FOLDER [PATTERN]

local root = arg[0]:match("^(.*)bench/[^/]*$") or "../"
package.path = root .. "bench/?.lua;" .. package.path

local shell = require "shell"

local quote = shell.quote
local build, pattern = arg[1] or root .. "build", arg[2] or ""
local ROUNDS = 3
local FOLDER = build .. "/bench-growth-checkpoint"

local function dtlua(options, work, amount)
  return ("%s %s %s %s %d %s"):format(quote(root .. "bin/dtlua"), options, quote(root .. "bench/growth_work.lua"),
    work, amount, quote(FOLDER .. "/" .. amount))
end

local function on_two_ranks(work)
  return function(amount) return dtlua("-n 2 --threads 1 --device cpu", work, amount) end
end

local function two_cores()
  local file = assert(io.open "/proc/self/status")
  local allowed, cores = file:read("*a"):match "Cpus_allowed_list:%s*(%S+)", {}
  file:close()
  for first, last in allowed:gmatch "(%d+)%-?(%d*)" do
    for core = tonumber(first), tonumber(last) or tonumber(first) do cores[#cores + 1] = core end
  end
  return table.concat(cores, ",", 1, math.min(#cores, 2))
end

local function on_two_cores(work)
  return function(ranks)
    return ("taskset -c %s %s"):format(two_cores(), dtlua(("-n %d --threads 1 --device cpu"):format(ranks), work, 0))
  end
end

local function plans(ranks)
  return ("%s %d"):format(quote(build .. "/bench-growth-plans"), ranks)
end

local function dry_run(ranks)
  return dtlua("plan -n " .. ranks, "propagate", 0)
end

-- The title, what grows, its two amounts, and the command for an amount.
local ROWS = {
  {"Three element-wise ops and a sum", "MiB", 32, 320, on_two_ranks "ops"},
  {"Shard(0) to Shard(1)", "MiB", 32, 320, on_two_ranks "reshard"},
  {"Eager ops and backward", "ops", 2000, 20000, on_two_ranks "tape"},
  {"Capture: recording and passes", "ops", 2000, 20000, on_two_ranks "record"},
  {"Capture: replay", "ops", 2000, 20000, on_two_ranks "replay"},
  {"Checkpoint: save", "tensors", 500, 5000, on_two_ranks "save"},
  {"Checkpoint: resharded load", "tensors", 500, 5000, on_two_ranks "load"},
  {"Planning: meshes and six moves", "ranks", 512, 4096, plans},
  {"Planning: layouts of four ops", "ranks", 512, 4096, dry_run},
  {"4 KiB all-reduce, on 2 cores", "ranks", 2, 8, on_two_cores "all_reduce"},
  {"Training step, on 2 cores", "ranks", 2, 8, on_two_cores "train"},
}

local function run(command)
  local seconds, bytes = (shell.output(command) or ""):match "result (%S+) (%S+)"
  if not seconds then
    io.stderr:write("growth.lua: this failed: ", command, "\n")
    os.exit(1)
  end
  return tonumber(seconds), tonumber(bytes)
end

local function time_text(seconds)
  local scale, unit = 1e6, "us"
  if seconds >= 1e-3 then scale, unit = 1e3, "ms" end
  if seconds >= 1 then scale, unit = 1, "s" end
  return ("%.3g %s"):format(seconds * scale, unit):gsub("1e%+03", "1000")
end

local function print_row(title, unit, small, large, command_for)
  local seconds, bytes = {math.huge, math.huge}, {}
  for _ = 1, ROUNDS do -- in turns, so that a machine whose speed drifts treats both alike
    for i, amount in ipairs {small, large} do
      local taken, held = run(command_for(amount))
      seconds[i], bytes[i] = math.min(seconds[i], taken), held
    end
  end
  print(("| %s | %d to %d %s | %gx | %s to %s | %.1fx | %.1f to %.1f MiB | %s |"):format(title, small, large, unit,
    large / small, time_text(seconds[1]), (time_text(seconds[2])), seconds[2] / seconds[1], bytes[1] / 2 ^ 20,
    bytes[2] / 2 ^ 20, bytes[1] > 0 and ("%.1fx"):format(bytes[2] / bytes[1]) or ""))
  io.stdout:flush()
end

os.execute("mkdir -p " .. quote(FOLDER))
print "| Work | Amount | Growth | Time | Growth | Memory per rank | Growth |"
print "|---|---|---|---|---|---|---|"
for _, row in ipairs(ROWS) do
  if row[1]:find(pattern) then print_row(unpack(row)) end
end
os.execute("rm -rf " .. quote(FOLDER))
