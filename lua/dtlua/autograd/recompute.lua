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

---The function's upvalues that are tensors. In `h = dt.recompute(function() return f(h) end)`, h names another one
---by the time of backward.
---@return {index: integer, named: dt.Tensor, held: dt.Tensor}[]
local function note_upvalues(fn)
  local noted = {}
  for index = 1, type(fn) == "function" and debug.getinfo(fn, "u").nups or 0 do
    local _, value = debug.getupvalue(fn, index)
    if handles.is_tensor(value) and handles.version(value) then
      noted[#noted + 1] = { index = index, named = value, held = hold_one(value) }
    end
  end
  return noted
end

---Calls `body` while the noted upvalues of `fn` have the tensors that they had.
local function with_upvalues(fn, noted, body)
  local present = {}
  for i, upvalue in ipairs(noted) do
    present[i] = select(2, debug.getupvalue(fn, upvalue.index))
    debug.setupvalue(fn, upvalue.index, handles.version(upvalue.named) and upvalue.named or upvalue.held)
  end
  errors.finally(function()
    for i, upvalue in ipairs(noted) do
      debug.setupvalue(fn, upvalue.index, present[i])
    end
  end, errors.attempt(body))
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
  local surround, upvalues = autograd.surround_replay, note_upvalues(fn)
  local function again()
    if surround then
      mesh:use(surround, fn, unpack(held, 1, held.n))
    else
      mesh:use(fn, unpack(held, 1, held.n))
    end
  end
  native.check(C.dt_begin_recompute(callbacks.add(function()
    close(errors.attempt(autograd.with_recording, true, handles.scope, tracing.eagerly, random.replaying, journal,
      function() with_upvalues(fn, upvalues, again) end))
  end)), OP)
  return close(errors.attempt(tracing.eagerly, random.noting, journal, fn, ...))
end

return recompute
