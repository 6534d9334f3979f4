-- Prints the messages and the time of collectives on more and more hosts, beside bare MPI.
-- `make bench-hosts` makes the hosts, and runs this on the first.
--
--     luajit bench/hosts.lua MPI_PROGRAM HOST_COUNTS RANKS_PER_HOST

local root = arg[0]:match("^(.*)bench/[^/]*$") or "../"
package.path = root .. "bench/?.lua;" .. package.path

local shell = require "shell"

local mpi_program, host_counts, ranks_per_host = arg[1], arg[2], assert(tonumber(arg[3]), "the ranks must be a number")
-- A round has `calls` divided by the number of ranks.
local SIZES = {{name = "4 KiB", bytes = 2 ^ 12, calls = 400}, {name = "4 MiB", bytes = 2 ^ 22, calls = 8}}
local COLLECTIVES = {"all-reduce", "all-gather", "broadcast"}

-- The hosts share this machine's cores, which neither MPI nor dtlua can tell.
local YIELDING = "OMPI_MCA_mpi_yield_when_idle=1"

-- The seconds and messages that a job prints, by "NAME BYTES".
local function measure(...)
  local found = {}
  for key, seconds, messages in assert(shell.output(...), "a job failed"):gmatch "(%S+ %d+) (%S+) ?(%d*)" do
    found[key] = {seconds = tonumber(seconds), messages = tonumber(messages)}
  end
  return found
end

local function measure_all(count)
  local names, sizes, ranks = {}, {}, count * ranks_per_host
  for i = 1, count do names[i] = ("dtlua-%c:%d"):format(96 + i, ranks_per_host) end
  for i, size in ipairs(SIZES) do sizes[i] = size.bytes .. " " .. math.ceil(size.calls / ranks) end
  local hosts, arguments = table.concat(names, ","), table.concat(sizes, " ")
  local dtlua = ("%s --hosts %s --threads 1 --device cpu %s %s"):format(shell.file "bin/dtlua", hosts,
    shell.file "bench/hosts_work.lua", arguments)
  return measure(YIELDING, dtlua), measure(YIELDING, "DTLUA_PRETEND_HOSTS=1", dtlua),
    measure(YIELDING, "mpirun --allow-run-as-root --bind-to none --mca plm_rsh_no_tree_spawn 1 --host", hosts,
      shell.quote(mpi_program), arguments)
end

print(("%d ranks on each host. Messages are those of the rank that sends most. \"Direct\" is without leaders.\n")
  :format(ranks_per_host))
print "| Hosts | Collective | Messages | Direct | Time, ms | Direct | Bare MPI | Speed against MPI |"
print "|---|---|---|---|---|---|---|---|"
for count in host_counts:gmatch "%d+" do
  local led, direct, mpi = measure_all(tonumber(count))
  for _, size in ipairs(SIZES) do
    for _, name in ipairs(COLLECTIVES) do
      local key = name .. " " .. size.bytes
      print(("| %2d | %-17s | %2d | %2d | %7.3f | %7.3f | %7.3f | %.2fx |"):format(count, name .. ", " .. size.name,
        led[key].messages, direct[key].messages, 1e3 * led[key].seconds, 1e3 * direct[key].seconds,
        1e3 * mpi[key].seconds, mpi[key].seconds / led[key].seconds))
    end
  end
end
