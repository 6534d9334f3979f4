-- Ops whose forward and backward are written in Lua.

local ffi = require "ffi"
local arguments = require "dtlua.base.arguments"
local arity = require "dtlua.base.arity"
local autograd = require "dtlua.autograd"
local callbacks = require "dtlua.autograd.callbacks"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local unordered = require "dtlua.base.unordered"

local C, is_tensor = native.C, handles.is_tensor
local OP = "custom_op"
local IN_TAPE = {} -- stands for a tensor that the tape holds

---What one call's forward leaves for its backward. Other fields are free to use.
---@class dt.CustomContext
---@field needs_input_grad boolean[] by argument
---@field [string] any
local Context = {}
Context.__index = Context

local function pack(...)
  return { n = select("#", ...), ... }
end

local saved_by = setmetatable({}, { __mode = "k" })

local function check_context(op, ctx)
  if debug.getmetatable(ctx) ~= Context then
    errors.raise(op, "is a method; write ctx:%s(...)", op)
  end
end

---Keeps values for backward. Changing a saved tensor in place before then is an error.
---@param ... any
function Context:save(...)
  check_context("save", self)
  saved_by[self] = pack(...)
end

---The values that forward gave to `save`.
---@return any ... what `save` was given
function Context:saved()
  check_context("saved", self)
  local saved = saved_by[self] or pack()
  return unpack(saved, 1, saved.n)
end

---The tensors among some packed lists, one list after another. Other values become the number 0.
---@return any arguments a dt_argument array
local function to_c(...)
  local count = 0
  for _, list in ipairs { ... } do
    count = count + list.n
  end
  local array, at = arguments.array(count + 1), 0
  for _, list in ipairs { ... } do
    for i = 1, list.n do
      if is_tensor(list[i]) then
        arguments.set(OP, array[at], list[i])
      end
      at = at + 1
    end
  end
  return array
end

local function requires_grad(value)
  return is_tensor(value) and autograd.tracking(OP, value) ~= C.DT_UNTRACKED
end

local function refuse_nested(position, value)
  for _, entry in unordered(checks.is_plain_table(value) and value or {}) do
    if requires_grad(entry) then
      errors.raise(OP, "argument %d is a table with a tensor that requires a gradient, which would get none; "
        .. "pass the tensor as an argument of its own", position)
    end
  end
end

---Fetches from the tape the entries that it holds.
local function fetch(state, first, list)
  local values = { n = list.n }
  for i = 1, list.n do
    values[i] = list[i]
    if list[i] == IN_TAPE then
      values[i] = handles.make(OP, C.dt_backward_question, state, first + i - 1)
    end
  end
  return values
end

local function answer(state, backward, ctx, outputs, saved, argument_count)
  saved_by[ctx] = fetch(state, outputs.n, saved)
  local grads = pack(backward(ctx, unpack(fetch(state, 0, outputs), 1, outputs.n)))
  saved_by[ctx] = nil
  for i = 1, math.max(grads.n, argument_count) do
    if grads[i] and not is_tensor(grads[i]) then
      errors.raise(OP, "result %d of backward must be a tensor, nil or false, not %s", i, checks.describe(grads[i]))
    elseif i > argument_count and grads[i] or i > grads.n and ctx.needs_input_grad[i] then
      errors.raise(OP, "backward gave %d result%s, but forward took %d argument%s; give each a gradient or nil",
        grads.n, grads.n == 1 and "" or "s", argument_count, argument_count == 1 and "" or "s")
    end
  end
  grads.n = argument_count
  native.check(C.dt_backward_answer(state, to_c(grads), argument_count), OP)
end

local function record(backward, ctx, inputs, results)
  local saved, outputs, argument_count = saved_by[ctx] or pack(), { n = results.n }, inputs.n
  local values = to_c(inputs, saved, results)
  local number = callbacks.add(function(state)
    autograd.with_recording(false, answer, state, backward, ctx, outputs, saved, argument_count)
  end)
  native.check(C.dt_track_custom(number, values, inputs.n, saved.n, results.n), OP)
  for i = 1, saved.n do
    if is_tensor(saved[i]) then
      saved[i] = IN_TAPE
    end
  end
  for i = 1, results.n do
    local handle = values[inputs.n + saved.n + i - 1].tensor
    if handle ~= 0 then
      results[i], outputs[i] = handles.adopt_alias(handle, results[i]), IN_TAPE
    end
  end
end

local FIELDS = { "forward", "backward" }
local tracks = ffi.new("int32_t[1]")

---@alias dt.CustomPass fun(ctx: dt.CustomContext, ...: any): ...: any

---Makes an op from a forward, which runs without recording, and a backward, which takes the gradient of each
---result and gives that of each argument.
---@param definition {forward: dt.CustomPass, backward: dt.CustomPass}
---@return function
local function custom_op(definition)
  checks.options(OP, checks.typed(OP, "the definition", definition, "table"), FIELDS)
  local forward = checks.typed(OP, "forward", definition.forward, "function")
  local backward = checks.typed(OP, "backward", definition.backward, "function")
  return function(...)
    local inputs, ctx = pack(...), setmetatable({ needs_input_grad = {} }, Context)
    native.check(C.dt_tracks_any(to_c(inputs), inputs.n, tracks), OP)
    local needed, recording = tracks[0] ~= 0, autograd.is_recording()
    for i = 1, inputs.n do
      refuse_nested(i, recording and inputs[i])
      ctx.needs_input_grad[i] = needed and requires_grad(inputs[i])
    end
    local results = pack(autograd.with_recording(false, forward, ctx, ...))
    if needed then
      record(backward, ctx, inputs, results)
    end
    saved_by[ctx] = nil
    return unpack(results, 1, results.n)
  end
end

arity.enforce(Context)

return custom_op
