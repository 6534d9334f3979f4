-- How the rest of the Lua layer takes part in a capture or a recomputation. Outside those, it has no effect.

local errors = require "dtlua.base.errors"
local native = require "dtlua.base.native"

local C = native.C

---What a program needs of Lua at each replay.
---@class dtlua.Notes
---@field guards (fun(): boolean)[] it fits a call only while all hold
---@field before (fun(program: ffi.cdata*))[]
---@field after fun()[]
---@field updates integer how many optimizer steps of parameters it has so far
---@field steps table<any, integer> the same by optimizer, and by parameter
---@field streams table<any, true> the random streams that it must keep alive

local tracing = {
  ---@type dtlua.Notes? of the program being recorded
  notes = nil,
  ---While this is positive, a program only calls its function.
  eager = 0,
  ---@type dtlua.Reach? of the innermost call that is being recorded, or is to be recomputed
  reach = nil,
}

---Call before a module's state is read or changed.
---@param state dtlua.nn.State
---@param name? any of the field, if it is about one
function tracing.use_module(state, name)
  if tracing.reach then
    tracing.reach:use_module(state, name)
  end
end

---@param object table a module's state or a generator, which is being made
function tracing.new_object(object)
  if tracing.reach then
    tracing.reach:note_new(object)
  end
end

---Call before a tensor's requires_grad is read or set.
---@param x dt.Tensor
function tracing.use_requires_grad(x)
  local reach = tracing.reach
  if reach then
    tracing.reach = nil -- noting it reads it
    reach:use_requires_grad(x)
    tracing.reach = reach
  end
end

---Call when the script gets something that another run of the same code might not, such as the time.
---@param what string
function tracing.use_hidden_state(what)
  local reach = tracing.reach
  while reach do
    reach:meet_hidden_state(what)
    reach = reach.outer
  end
end

---Makes the program being recorded depend on the tensor that a slot holds, and on the dtype that it stands for.
---@param slot dtlua.nn.Slot
function tracing.watch(slot)
  if tracing.reach and slot.tensor then
    tracing.reach:use_slot(slot)
  end
end

---Call before a random stream is used.
---@param stream any a dt_generator
---@param seeding boolean
function tracing.use_stream(stream, seeding)
  if tracing.notes then
    tracing.notes.streams[stream] = true
    native.check(C.dt_capture_stream(stream, seeding), "capture")
  end
end

---Call when the script reads a gradient. A program reads it anew, but a recomputation would find a later one.
function tracing.use_gradient()
  local reach = tracing.reach
  while reach do
    if reach.runs_twice then reach:meet_hidden_state "a tensor's grad" end
    reach = reach.outer
  end
end

local function end_eager()
  tracing.eager = tracing.eager - 1
end

---Calls `fn`, in which programs neither record nor replay.
---@param fn function
---@param ... any
---@return any ...
function tracing.eagerly(fn, ...)
  tracing.eager = tracing.eager + 1
  return errors.finally(end_eager, errors.attempt(fn, ...))
end

---Calls `fn`, whose work is to be done only this once, as when state is first made.
---@param fn function
---@param ... any
---@return any ...
function tracing.once(fn, ...)
  local notes = tracing.notes
  if not notes then
    return fn(...)
  end
  native.check(C.dt_capture_pause(), "capture")
  tracing.notes = nil
  return errors.finally(function()
    tracing.notes = notes
    C.dt_capture_resume()
  end, errors.attempt(tracing.eagerly, fn, ...))
end

---@param op string
---@param what string completes "cannot ..."
function tracing.refuse(op, what)
  if tracing.notes then
    errors.raise(op, "cannot %s inside dt.capture: later calls replay the ops without running the function. "
      .. "Do so outside it", what)
  end
  tracing.use_hidden_state(op)
end

return tracing
