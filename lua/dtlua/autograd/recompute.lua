-- Trading time for memory: a function's own tensors are made again in backward, instead of being kept.

local autograd = require "dtlua.autograd"
local callbacks = require "dtlua.autograd.callbacks"
local checks = require "dtlua.checks"
local errors = require "dtlua.errors"
local handles = require "dtlua.handles"
local meshes = require "dtlua.mesh"
local native = require "dtlua.native"
local random = require "dtlua.random"
local tracing = require "dtlua.capture.tracing"

local C = native.C
local OP = "recompute"

local function close(ok, ...)
  local status = C.dt_end_recompute(ok)
  if ok then
    native.check(status, OP)
  end
  return errors.rethrow(ok, ...)
end

---The arguments under handles of their own, which no scope frees.
local function hold(...)
  local held = { n = select("#", ...), ... }
  for i = 1, held.n do
    if handles.is_tensor(held[i]) then
      held[i] = handles.keep(handles.make(OP, C.dt_make_handle, handles.of(OP, held[i])))
    end
  end
  return held
end

---Calls `fn`, but keeps none of the tensors that it makes for backward, which calls it again with the same
---random draws. So it should have no side effects.
---@param fn function
---@param ... any
---@return any ...
local function recompute(fn, ...)
  checks.callable(OP, fn)
  if not autograd.is_recording() then
    return fn(...)
  end
  local held, mesh, journal = hold(...), meshes.resolve(OP, nil), {}
  local surround = autograd.surround_replay
  local function again()
    if surround then
      mesh:use(surround, fn, unpack(held, 1, held.n))
    else
      mesh:use(fn, unpack(held, 1, held.n))
    end
  end
  native.check(C.dt_begin_recompute(callbacks.add(function()
    close(errors.attempt(autograd.with_recording, true, handles.scope, tracing.eagerly, random.replaying, journal,
      again))
  end)), OP)
  return close(errors.attempt(tracing.eagerly, random.noting, journal, fn, ...))
end

return recompute
