-- Trading time for memory: a function's own tensors are made again in backward, instead of being kept.

local Reach = require "dtlua.capture.reach"
local Snapshot = require "dtlua.capture.snapshot"
local autograd = require "dtlua.autograd"
local callbacks = require "dtlua.autograd.callbacks"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local ffi = require "ffi"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local places = require "dtlua.capture.places"
local random = require "dtlua.tensor.random"
local tracing = require "dtlua.capture.tracing"
local warn = require "dtlua.capture.warning"

local C = native.C
local OP = "recompute"

local REWRITES = "writes in place, with gradients, to a tensor that it did not make. Write to a clone() of that, or "
  .. "inside dt.no_grad"

---@param keep boolean whether the tensors of a first run stay, so that there is no second
local function close(keep, ok, ...)
  local status = C.dt_end_recompute(ok, keep)
  if ok then
    native.check(status, OP)
  end
  return errors.rethrow(ok, ...)
end

---The tensor under a handle of its own, which no scope frees.
local function hold_one(x)
  return handles.keep(handles.make(OP, C.dt_make_handle, handles.of(OP, x)))
end

local function hold(...)
  local held = { n = select("#", ...), ... }
  for i = 1, held.n do
    if handles.is_tensor(held[i]) then
      held[i] = hold_one(held[i])
    end
  end
  return held
end

---A scope may free the tensors that the function's variables named, as in `h = dt.recompute(function() return f(h)
---end)`. Modules keep theirs.
---@param snapshot dtlua.Snapshot
---@return dtlua.Change[] spares
local function hold_named(snapshot)
  local spares = {}
  for _, entry in ipairs(snapshot.entries) do
    if entry.place ~= places.slot and handles.is_tensor(entry.value) and handles.version(entry.value) then
      spares[#spares + 1] = { entry = entry, value = hold_one(entry.value) }
    end
  end
  return spares
end

---Calls `body` while Lua's variables, and the tensors that the first run wrote, are as that run found them.
---@param snapshot dtlua.Snapshot
---@param spares dtlua.Change[]
local function in_the_past(snapshot, spares, body)
  native.check(C.dt_rewind_recompute(), OP)
  local present = snapshot:restore()
  for _, spare in ipairs(spares) do
    if not handles.version(spare.entry.value) then Snapshot.apply { spare } end
  end
  errors.finally(function()
    snapshot:restore()
    Snapshot.apply(present)
  end, errors.attempt(body))
end

local any_keeps = ffi.new("int32_t[1]")

local function agree(obstacle)
  native.check(C.dt_agree_recompute(obstacle ~= false, any_keeps), OP)
  if any_keeps[0] ~= 0 then
    warn(OP, "the function's tensors are kept, so no memory is saved, because " .. (obstacle and "it " .. obstacle
      or "it cannot run twice alike on another rank. Look for code that only some ranks run, such as a logging hook"))
  end
end

---Where a second run could not be made to do the same, the first one's tensors are kept, as in a plain call.
---@param reach dtlua.Reach
local function end_first_run(reach, ok, ...)
  if not ok then
    return close(false, ok, ...)
  end
  local agreed, problem = errors.attempt(agree, reach.unguarded or C.dt_recompute_rewrote() ~= 0 and REWRITES)
  if not agreed then
    return close(false, agreed, problem)
  end
  return close(any_keeps[0] ~= 0, ok, ...)
end

---Calls `fn`, but keeps none of the tensors that it makes for backward, which calls it again with the same
---variables and random draws. What it assigns or writes takes effect once.
---@param fn function
---@param ... any
---@return any ...
local function recompute(fn, ...)
  checks.callable(OP, fn)
  if not autograd.is_recording() then
    return fn(...)
  end
  local held, mesh, journal = hold(...), meshes.resolve(OP, nil), {}
  local surround, reach = autograd.surround_replay, Reach.new(fn, { ... })
  local snapshot, spares = reach.snapshot, hold_named(reach.snapshot)
  reach.runs_twice = true
  local function again()
    if surround then
      mesh:use(surround, fn, unpack(held, 1, held.n))
    else
      mesh:use(fn, unpack(held, 1, held.n))
    end
  end
  native.check(C.dt_begin_recompute(callbacks.add(function()
    close(false, errors.attempt(autograd.with_recording, true, handles.scope, tracing.eagerly, random.replaying,
      journal, function() in_the_past(snapshot, spares, again) end))
  end)), OP)
  return end_first_run(reach, errors.attempt(tracing.eagerly, random.noting, journal, reach.during, reach, fn, ...))
end

return recompute
