-- Gradients: which tensors have them, and backward. `methods` and no_grad are public; the rest is not.

local ffi = require "ffi"
local callbacks = require "dtlua.autograd.callbacks"
local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local tracing = require "dtlua.capture.tracing"

local C, check = native.C, native.check

---@class dt.GradientOps
local methods = {}
local autograd = { methods = methods }

---While set, a `recompute` that starts will call its function again through this.
---@type (fun(fn: function, ...: any))?
autograd.surround_replay = nil

local answer = ffi.new("int32_t[1]")

---@param op string
---@param x any
---@return integer tracking DT_UNTRACKED, DT_TRACKED_LEAF or DT_TRACKED_RESULT
function autograd.tracking(op, x)
  check(C.dt_get_tracking(handles.of(op, x), answer), op)
  return answer[0]
end

---@param op string
---@param x dt.Tensor
---@param required? boolean
---@return dt.Tensor x
function autograd.require_if(op, x, required)
  if required then
    check(C.dt_set_requires_grad(handles.of(op, x), true), op)
  end
  return x
end

---Makes x a leaf whose gradient backward computes or, with false, stops that.
---@param x dt.Tensor
---@param required? boolean default true
---@return dt.Tensor x
function methods.requires_grad_(x, required)
  local op = "requires_grad_"
  tracing.use_requires_grad(x)
  check(C.dt_set_requires_grad(handles.of(op, x), checks.typed(op, "the argument", required, "boolean", true)), op)
  return x
end

---The same value and memory, through which no gradient passes.
---@param x dt.Tensor
---@return dt.Tensor
function methods.detach(x)
  return (handles.make("detach", C.dt_make_detached, handles.of("detach", x)))
end

-- The tape owns a gradient. This only makes each access give the same object while the script holds one.
local grad_boxes = setmetatable({}, { __mode = "kv" })

---@param x dt.Tensor
---@return dt.Tensor?
function autograd.get_grad(x)
  tracing.use_gradient()
  local known = grad_boxes[x]
  check(C.dt_compare_grad(handles.of("grad", x), known and handles.of("grad", known) or 0, answer), "grad")
  if answer[0] == C.DT_GRAD_OTHER then
    known = handles.keep(handles.make("grad", C.dt_get_grad, handles.of("grad", x)))
    grad_boxes[x] = known
    return known
  end
  return answer[0] == C.DT_GRAD_KNOWN and known or nil
end

---@param x dt.Tensor
---@param grad? dt.Tensor
function autograd.set_grad(x, grad)
  check(C.dt_replace_grad(handles.of("grad", x), grad == nil and 0 or handles.of("grad", grad)), "grad")
  grad_boxes[x] = grad and handles.keep(grad)
end

local function restore(enabled, ok, ...)
  C.dt_enable_grad(enabled)
  return errors.rethrow(ok, ...)
end

---Calls `fn` with recording on or off.
---@param enabled boolean
---@param fn function
---@param ... any
---@return any ...
function autograd.with_recording(enabled, fn, ...)
  local previous = C.dt_enable_grad(enabled)
  return restore(previous, errors.attempt(fn, ...))
end

---@return boolean
function autograd.is_recording()
  local enabled = C.dt_enable_grad(false)
  C.dt_enable_grad(enabled)
  return enabled ~= 0
end

---Calls `fn` without recording: its results have no gradients, and it may write to leaves.
---@param fn function
---@param ... any
---@return any ...
function autograd.no_grad(fn, ...)
  checks.callable("no_grad", fn)
  return autograd.with_recording(false, fn, ...)
end

local function drive(state)
  repeat
    handles.call("backward", C.dt_backward_resume, state)
    if state.need == C.DT_BACKWARD_COLLECT then
      handles.collect()
    elseif state.need ~= C.DT_BACKWARD_DONE then
      callbacks.run(state)
    end
  until state.need == C.DT_BACKWARD_DONE
end

local BACKWARD_OPTIONS = { "sync", "retain_graph", "atomic" }

---Adds the gradient of x to the `grad` of each leaf that it depends on. With `sync = false`, data-parallel
---gradients stay Partial until the next ordinary backward. With `atomic = false`, each `grad` is added to as soon as
---it can be, which saves memory, but a failure may leave some of them changed.
---@param x dt.Tensor
---@param grad? dt.Tensor needed unless x has one element
---@param options? {sync?: boolean, retain_graph?: boolean, atomic?: boolean}
---@overload fun(x: dt.Tensor, options: {sync?: boolean, retain_graph?: boolean, atomic?: boolean})
function methods.backward(x, grad, options)
  local op = "backward"
  if options == nil and type(grad) == "table" and grad[1] == nil then
    grad, options = nil, grad
  end
  options = checks.options(op, options, BACKWARD_OPTIONS)
  local state = ffi.new("dt_backward_state")
  handles.call(op, C.dt_backward_open, state, handles.of(op, x), grad and handles.of(op, grad) or 0,
    checks.typed(op, "sync", options.sync, "boolean", true),
    checks.typed(op, "retain_graph", options.retain_graph, "boolean", false),
    checks.typed(op, "atomic", options.atomic, "boolean", true))
  local ok, problem = errors.attempt(drive, state)
  C.dt_backward_close(state)
  callbacks.drop_dead()
  errors.rethrow(ok, problem)
end

---Has x's gradient reduced on a mesh axis once all its uses are summed, instead of passing on as a Partial.
---@param x dt.Tensor
---@param axis integer
---@param dtype_code integer from `reduce_dtype_code`
function autograd.reduce_gradient(x, axis, dtype_code)
  check(C.dt_reduce_gradient(handles.of("reduce_gradient", x), axis, dtype_code), "reduce_gradient")
end

---The runtime's number for an option `reduce_dtype`, or 0 if none is given.
---@param op string
---@param dtype any
---@return integer
function autograd.reduce_dtype_code(op, dtype)
  if dtype == nil then return 0 end
  if dtype ~= "bfloat16" and dtype ~= "float32" and dtype ~= "float64" then
    errors.raise(op, 'reduce_dtype must be "bfloat16", "float32" or "float64", got %s%s', checks.describe(dtype),
      dtype == "float16" and ", in which small gradients would become zero" or "")
  end
  return dtypes.code(op, dtype)
end

return autograd
