-- The API without modules, files and pictures, which are built on it.

local ffi = require "ffi"
local native = require "dtlua.base.native"
local unordered = require "dtlua.base.unordered"

local C = native.C
native.check(C.dt_init(), "dtlua")

local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local placements = require "dtlua.layout.placements"
local random = require "dtlua.tensor.random"
local interop = require "dtlua.tensor.interop"
local strict = require "dtlua.base.strict"
local target = require "dtlua.tensor.target"
local tracing = require "dtlua.capture.tracing"

---@class dt.Core: dt.Factories, dt.MatrixFactories, dt.Ops, dt.LayoutOps, dt.ValueOps, dt.GradientOps, dt.InteropOps
---@field version string such as "0.1.0"
---@field [string] any the namespaces of ops, such as `linalg`
local dt = {
  version = native.version,
  mesh = meshes.create,
  Shard = placements.Shard,
  StridedShard = placements.StridedShard,
  Replicate = placements.Replicate,
  Partial = placements.Partial,
  parse_placements = placements.parse,
  manual_seed = random.manual_seed,
  generator = random.generator,
  default_generator = random.default_generator,
  is_tensor = handles.is_tensor,
  from_pointer = interop.from_pointer,
  from_dlpack = interop.from_dlpack,
  scope = handles.scope,
  keep = handles.keep,
  local_map = require "dtlua.layout.local_map",
  no_grad = require("dtlua.autograd").no_grad,
  strict = strict.strict,
  lenient = strict.lenient,
  custom_op = require "dtlua.autograd.custom_op",
  recompute = require "dtlua.autograd.recompute",
  capture = require "dtlua.capture",
  print = require("dtlua.tensor.printing").print,
}

local methods_only = require("dtlua.ops.casts").methods
local groups = {
  require "dtlua.tensor",
  require "dtlua.tensor.factories",
  require("dtlua.ops.creation").factories,
  require("dtlua.ops").namespaces,
}
for _, group in ipairs(groups) do
  for name, fn in unordered(group) do
    dt[name] = not methods_only[name] and fn or nil
  end
end

---This process's number in the job, from 0.
---@return integer
function dt.rank()
  return (C.dt_rank())
end

---The number of ranks in the job.
---@return integer
function dt.world_size()
  return (C.dt_world_size())
end

---Waits for the ranks of a mesh, by default for all ranks of the job.
---@param mesh? dt.Mesh
function dt.barrier(mesh)
  native.check(C.dt_barrier(mesh ~= nil and meshes.pointer(meshes.resolve("barrier", mesh)) or nil), "barrier")
end

---"cpu" or "cuda": where tensors and meshes go unless they say otherwise.
---@return string
function dt.default_device()
  return target.device("default_device", nil)
end

---Waits for the device, and for this rank's async transfers.
function dt.synchronize()
  native.check(C.dt_synchronize(), "synchronize")
  interop.release_imports()
end

---Monotonic seconds.
---@return number
function dt.clock()
  tracing.use_hidden_state "dt.clock"
  return (C.dt_clock())
end

---Whether a value is a distributed tensor.
---@param value any
---@return boolean
function dt.is_dtensor(value)
  return handles.is_tensor(value) and value.mesh ~= nil
end

local statistics = ffi.new("dt_statistics") --[[@as any]]

---Bytes on this rank. `live` includes tensors that are unreachable but not yet collected.
---@return {live: integer, peak: integer, cached: integer}
function dt.memory_stats()
  tracing.use_hidden_state "dt.memory_stats"
  handles.sweep()
  C.dt_get_statistics(statistics)
  return { live = statistics.live, peak = statistics.peak, cached = statistics.cached }
end

---The tensor data that this rank has exchanged so far. `messages` counts all that it has sent, also for barriers and
---checks, but not NCCL's.
---@return {collectives: integer, bytes_sent: integer, bytes_received: integer, messages: integer}
function dt.comm_stats()
  tracing.use_hidden_state "dt.comm_stats"
  C.dt_get_statistics(statistics)
  return {
    collectives = statistics.collectives,
    bytes_sent = statistics.bytes_sent,
    bytes_received = statistics.bytes_received,
    messages = statistics.messages,
  }
end

return dt
