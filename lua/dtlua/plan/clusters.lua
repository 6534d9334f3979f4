-- The machines that a plan is for: the built-in clusters, files that describe others, and the options for rates.

local errors = require "dtlua.base.errors"
local shallow_copy = require "dtlua.base.shallow_copy"
local unordered = require "dtlua.base.unordered"

local clusters = {}

---docs/planning.md explains the fields, and runtime/cost/cluster.h has those that the cost model uses.
---@class dtlua.plan.Cluster
---@field name string
---@field device? "cpu"|"cuda"
---@field memory number
---@field devices_per_node integer
---@field half_flops number
---@field float32_flops number
---@field float64_flops number
---@field product_efficiency number
---@field attention_efficiency number
---@field memory_bandwidth number
---@field kernel_latency number
---@field node_bandwidth number
---@field node_latency number
---@field network_bandwidth number
---@field network_latency number
---@field interference number

local GIB, MOST_RANKS = 2 ^ 30, 4096

local function positive(x) return x > 0 and x < math.huge end
local RATE = {"a positive number", positive}
local SECONDS = {"a number of seconds from 0", function(x) return x == 0 or positive(x) end}
local SHARE = {"a number above 0, up to 1", function(x) return x > 0 and x <= 1 end}

-- What each field must be, and the value that it has if a file leaves it out.
local FIELDS = {
  {"memory", RATE},
  {"devices_per_node", {"a whole number from 1", function(x) return x >= 1 and x < 2 ^ 31 and x % 1 == 0 end}},
  {"half_flops", RATE}, {"float32_flops", RATE}, {"float64_flops", RATE},
  {"product_efficiency", SHARE, 1}, {"attention_efficiency", SHARE, 1},
  {"memory_bandwidth", RATE}, {"kernel_latency", SECONDS, 0},
  {"node_bandwidth", RATE}, {"node_latency", SECONDS, 0},
  {"network_bandwidth", RATE}, {"network_latency", SECONDS, 0},
  {"interference", {"a number from 0 to 1", function(x) return x >= 0 and x <= 1 end}, 0},
}

---A cluster with some of its fields replaced.
---@param cluster dtlua.plan.Cluster
---@param changes table<string, any>
---@return dtlua.plan.Cluster
function clusters.vary(cluster, changes)
  local varied = shallow_copy(cluster)
  for name, value in unordered(changes) do
    varied[name] = value
  end
  return varied
end

-- The peaks are NVIDIA's, for the SXM cards without sparsity. docs/plan-accuracy.md says where the rest comes from.
-- `memory` leaves 4 GiB to CUDA, NCCL and the gaps between tensors.
local A100 = {
  name = "a100", device = "cuda", memory = 76 * GIB, devices_per_node = 8,
  half_flops = 312e12, float32_flops = 19.5e12, float64_flops = 19.5e12,
  product_efficiency = 0.8, attention_efficiency = 0.6, memory_bandwidth = 1.7e12, kernel_latency = 5e-6,
  node_bandwidth = 230e9, node_latency = 40e-6, network_bandwidth = 22e9, network_latency = 40e-6, interference = 0.1,
}
local H100 = clusters.vary(A100, {
  name = "h100", half_flops = 989e12, float32_flops = 67e12, float64_flops = 67e12,
  product_efficiency = 0.72, attention_efficiency = 0.52, memory_bandwidth = 2.8e12,
  node_bandwidth = 360e9, network_bandwidth = 44e9,
})

---@type table<string, dtlua.plan.Cluster>
clusters.BUILT_IN = {
  a100 = A100, h100 = H100, h200 = clusters.vary(H100, {name = "h200", memory = 136 * GIB, memory_bandwidth = 4e12}),
}
local NAMES = "a100, h100 and h200"

-- What the options for rates describe when there is no --cluster: one kind of link, and kernels that reach their rates.
local SIMPLE = {
  name = "the given rates", memory = math.huge, devices_per_node = MOST_RANKS,
  half_flops = 400e12, float32_flops = 400e12, float64_flops = 400e12,
  product_efficiency = 1, attention_efficiency = 1, memory_bandwidth = 2.5e12, kernel_latency = 0,
  node_bandwidth = 50e9, node_latency = 10e-6, network_bandwidth = 50e9, network_latency = 10e-6, interference = 0,
}

local fail = errors.fail

---Checks the fields of a cluster's file. With `like`, those that it leaves out are a built-in cluster's.
---@param given table<string, any>
---@param name string
---@return dtlua.plan.Cluster
function clusters.from_fields(given, name)
  local base = given.like and (clusters.BUILT_IN[tostring(given.like):lower()]
    or fail('%s: "like" must be one of %s', name, NAMES)) or {}
  local cluster, known = clusters.vary(base, given), {"like", "device", "note"}
  for _, field in ipairs(FIELDS) do
    known[#known + 1] = field[1]
  end
  for key in unordered(given) do
    if not (" " .. table.concat(known, " ") .. " "):find(" " .. key .. " ", 1, true) then
      fail('%s: there is no field "%s"%s', name, key, errors.suggest(tostring(key), known))
    end
  end
  for _, field in ipairs(FIELDS) do
    local key, kind, default = unpack(field)
    local value = cluster[key] == nil and default or cluster[key]
    if type(value) ~= "number" or not kind[2](value) then
      fail('%s: "%s" must be %s, but is %s', name, key, kind[1],
        value == nil and "missing" or type(value) == "number" and value or "not a number")
    end
    cluster[key] = value
  end
  cluster.name, cluster.device = name, tostring(cluster.device or "cuda"):lower()
  if cluster.device ~= "cpu" and cluster.device ~= "cuda" then fail('%s: "device" must be "cpu" or "cuda"', name) end
  return cluster
end

---@param name string of a built-in cluster, or of a JSON file
---@return dtlua.plan.Cluster
function clusters.find(name)
  if clusters.BUILT_IN[name:lower()] then return clusters.BUILT_IN[name:lower()] end
  local files = require "dtlua.models.files"
  if not files.exists(name) then fail("there is no file %s, and the built-in clusters are %s", name, NAMES) end
  return clusters.from_fields(files.read_json(name), name)
end

---The cluster that the options of `dtlua plan` describe. It raises an error if it cannot be read.
---@param settings table<string, string> by flag
---@return dtlua.plan.Cluster
function clusters.from_options(settings)
  local flops, bandwidth, latency = settings["--flops"], settings["--bandwidth"], settings["--latency"]
  local changes, name = {memory_bandwidth = tonumber(settings["--memory-bandwidth"] or "")}, settings["--cluster"]
  local is_simple = not name and (flops or bandwidth or latency or changes.memory_bandwidth)
  for _, link in ipairs(is_simple and {"node", "network"} or {"network"}) do
    changes[link .. "_bandwidth"], changes[link .. "_latency"] = tonumber(bandwidth or ""), tonumber(latency or "")
  end
  for _, field in ipairs(flops and {"half_flops", "float32_flops", "float64_flops"} or {}) do
    changes[field], changes.product_efficiency, changes.attention_efficiency = tonumber(flops), 1, 1
  end
  local cluster = clusters.vary(is_simple and SIMPLE or clusters.find(name or "h100"), changes)
  if not name then cluster.device = nil end -- so that a script which needs the CPU still runs
  if os.getenv "DTLUA_TF32" == "1" and cluster.device ~= "cpu" and not (flops or is_simple) then
    cluster.float32_flops = cluster.half_flops / 2
  end
  return cluster
end

return clusters
