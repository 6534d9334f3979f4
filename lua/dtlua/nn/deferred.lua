-- dt.nn.deferred: building modules whose parameters have no memory yet.
--
-- Outside `deferred`, reading a deferred parameter makes its tensor. Inside, it gives a stand-in, so that
-- a model can tie, initialise, shard and load its parameters without ever making them whole.

local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local placements = require "dtlua.layout.placements"

local deferred = {}

-- The slots that were sharded in the running call of `deferred`; nil when none is running.
---@type dtlua.nn.Slot[]?
local sharded = nil

---@return boolean
function deferred.is_active()
  return sharded ~= nil
end

---The tensor that a stand-in stands for. Other values pass through.
function deferred.resolve(value)
  local slot = type(value) == "table" and Slot.of(value)
  if slot then return slot:get() end
  return value
end

local function resolve_all(...)
  if select("#", ...) > 0 then return deferred.resolve((...)), resolve_all(select(2, ...)) end
end

local function call_on_tensor(method, stand_in, ...)
  local tensor = deferred.resolve(stand_in)
  return tensor[method](tensor, resolve_all(...))
end

-- Stand-ins answer these methods, and the properties below, without making the tensor.
local methods = {}

for _, method in ipairs {"zero_", "fill_", "uniform_", "normal_"} do
  methods[method] = function(stand_in, ...)
    for i = 1, select("#", ...) do
      -- A tensor or a generator among the arguments may have changed by the time a recipe runs.
      if type((select(i, ...))) ~= "number" then return call_on_tensor(method, stand_in, ...) end
    end
    Slot.of(stand_in):fill(method, ...)
    return stand_in
  end
end

function methods.copy_(stand_in, source)
  return Slot.of(stand_in):copy_from(deferred.resolve(source))
end

function methods.requires_grad_(stand_in, wanted)
  Slot.of(stand_in):require_grad(checks.typed("requires_grad_", "the argument", wanted, "boolean", true))
  return stand_in
end

function methods.size(stand_in, dim)
  local shape = stand_in.shape
  local size = type(dim) == "number" and shape[dim < 0 and #shape + dim + 1 or dim + 1]
  return size or call_on_tensor("size", stand_in, dim)
end

function methods.numel(stand_in)
  local count = 1
  for _, size in ipairs(stand_in.shape) do
    count = count * size
  end
  return count
end

local StandIn = {
  __add = function(a, b) return deferred.resolve(a) + deferred.resolve(b) end,
  __sub = function(a, b) return deferred.resolve(a) - deferred.resolve(b) end,
  __mul = function(a, b) return deferred.resolve(a) * deferred.resolve(b) end,
  __div = function(a, b) return deferred.resolve(a) / deferred.resolve(b) end,
  __mod = function(a, b) return deferred.resolve(a) % deferred.resolve(b) end,
  __pow = function(a, b) return deferred.resolve(a) ^ deferred.resolve(b) end,
  __unm = function(a) return -deferred.resolve(a) end,
  __newindex = function(stand_in, key, value) deferred.resolve(stand_in)[key] = deferred.resolve(value) end,
  __tostring = function() return "a deferred parameter (inside dt.nn.deferred, use its methods)" end,
}

function StandIn.__index(stand_in, key)
  local metadata = Slot.of(stand_in):metadata()
  if key == "dtype" or key == "device" or key == "mesh" or key == "requires_grad" or key == "grad" then
    return metadata[key]
  end
  if key == "is_leaf" then return true end
  if key == "shape" then return {unpack(metadata.shape)} end
  if key == "placements" then
    return metadata.mesh and placements.resolve("placements", metadata.mesh, metadata.placements)
  end
  if key == "ndim" then return #metadata.shape end
  if methods[key] then return methods[key] end
  local value = deferred.resolve(stand_in)[key]
  if type(value) ~= "function" then return value end
  return function(...) return value(resolve_all(...)) end
end

local SLOT = {} -- the key under which a stand-in keeps its slot alive

---What a field that holds this slot reads as.
---@param slot dtlua.nn.Slot
function deferred.read(slot)
  if slot.tensor or not sharded then return slot:get() end
  if not slot.stand_in then slot:set_stand_in(setmetatable({[SLOT] = slot}, StandIn)) end
  return slot.stand_in
end

---Gives a slot a distributed layout. Every rank must make a distributed tensor at the same point of the
---program, which a first read need not be, so it is made now, or else when `deferred` ends.
---@param slot dtlua.nn.Slot
---@param layout table a placement for each axis
function deferred.distribute(slot, mesh, layout)
  slot:distribute(mesh, layout)
  if sharded then
    table.insert(sharded, slot)
  else
    slot:get()
  end
end

local function restore(outer, ok, ...)
  local finished = sharded
  sharded = outer
  errors.rethrow(ok, ...)
  for _, slot in ipairs(finished or {}) do
    slot:get()
  end
  return ...
end

---Calls fn as if outside `deferred`, for code that computes with parameters.
---@param fn function
function deferred.suspend(fn, ...)
  local outer = sharded
  if not outer then return fn(...) end
  sharded = nil
  return restore(outer, errors.attempt(fn, ...))
end

---Calls `fn(...)` and returns its results. The parameters of the layers that it builds get memory only once
---they are sharded, loaded or used, with the values they would have had.
---@param fn function|dtlua.nn.Module a function, or a module class
---@return any ...
function deferred.run(fn, ...)
  checks.callable("deferred", fn)
  if sharded then return fn(...) end
  sharded = {}
  return restore(nil, errors.attempt(fn --[[@as function]], ...))
end

return deferred
