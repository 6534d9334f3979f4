-- Showing an observer each op that a function runs, with what it has noted about the operands.
--
-- While the function runs, the few library functions that all ops go through are replaced. So ops pay nothing for
-- this at any other time.

local ffi = require "ffi"
local border = require "dtlua.layout.border"
local call = require "dtlua.ops.call"
local callbacks = require "dtlua.autograd.callbacks"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local inputs = require "dtlua.parallel.inputs"
local native = require "dtlua.base.native"
local ops = require "dtlua.ops"
local printing = require "dtlua.tensor.printing"
local tracing = require "dtlua.capture.tracing"

local C = native.C
local observe = {}

---How a tensor depends on the rows of the batch.
---  "constant"  not at all
---  "rows"      it has a part for each row, at `place`
---  "total"     it is linear in sums or means over the rows
---  "mixed"     it combines rows in another way, or may do so
---  "sized"     its values do not, but its shape may
---@class dtlua.pipeline.Fact
---@field kind "constant"|"rows"|"total"|"mixed"|"sized"
---@field place dtlua.pipeline.Place?
---@field [string] any what an observer adds

observe.CONSTANT, observe.TOTAL = {kind = "constant"}, {kind = "total"}

---@class dtlua.pipeline.Op
---@field name string
---@field family string? of a row of the op table; or "copy", "factory", "write", "read" or "opaque"; or "piece"
---and "whole", for the ways into and out of local code
---@field facts dtlua.pipeline.Fact[] by operand
---@field shapes integer[][] by operand
---@field attributes table<string, any> by name, with their defaults; a list of integers is always a table
---@field positions table<string, integer>? of a row's operands, by name, since optional ones may be missing
---@field row dtlua.ops.Row?
---@field selectors integer[][]? of an index: lo, hi and step
---@field operands any[]? the tensors and numbers, where `run` can take others
---@field source ffi.cdata*? the handle of its first tensor
---@field written ffi.cdata*? the handle that it writes to
---@field run fun(operands: any[]?): dt.Tensor?, ... performs it, with the attributes as they are by then

---@class dtlua.pipeline.Observer
---@field facts table<any, dtlua.pipeline.Fact>
---@field see fun(self: any, op: dtlua.pipeline.Op): dt.Tensor? runs the op, or others in its place
---@field size (fun(self: any, size: integer): integer)? what a dim with rows is to report as its size
---@field see_info (fun(self: any, name: string, fact: dtlua.pipeline.Fact))? told who asks for a tensor's metadata

-- The C functions that give the same global value in another layout, or under another handle.
local COPIES = {
  [C.dt_make_detached] = true, [C.dt_make_handle] = true, [C.dt_to_device] = true, [C.dt_distribute] = true,
  [C.dt_redistribute_as] = true, [C.dt_full_tensor] = true, [C.dt_unshard] = true, [C.dt_to_local] = true,
}
local FACTORIES = {[C.dt_make_full] = true, [C.dt_make_pattern] = true, [C.dt_make_from_values] = true}

---A number, since handles do not compare as table keys. The bits that it drops count how often a slot was reused.
---@param x any a tensor, or its handle
---@return any key
function observe.key(x)
  return tonumber((handles.is_tensor(x) and x.__handle or x) % 2 ^ 53)
end

---@param observer dtlua.pipeline.Observer
---@param x any a tensor, or its handle
---@param fact dtlua.pipeline.Fact
---@return any x
function observe.note(observer, x, fact)
  observer.facts[observe.key(x)] = fact
  return x
end

---@param observer dtlua.pipeline.Observer
---@param fact dtlua.pipeline.Fact
---@param ... dt.Tensor the results of an op
---@return dt.Tensor ...
function observe.note_all(observer, fact, ...)
  for _, x in ipairs {...} do
    observe.note(observer, x, fact)
  end
  return ...
end

---@param observer dtlua.pipeline.Observer
---@param x any a tensor, or its handle
---@return dtlua.pipeline.Fact
function observe.fact(observer, x)
  return observer.facts[observe.key(x)] or observe.CONSTANT
end

---Whether any operand is of a kind.
---@param op dtlua.pipeline.Op
---@param kind string
---@return dtlua.pipeline.Fact? first
function observe.find(op, kind)
  for _, fact in ipairs(op.facts) do
    if fact.kind == kind then return fact end
  end
end

local LINEAR = {
  add = true, sub = true, neg = true, sum = true, mean = true, clone = true, contiguous = true, reshape = true,
  flatten = true, squeeze = true, unsqueeze = true, select = true, slice = true, index = true, transpose = true,
  permute = true, expand = true,
}

---False if an op is asked for a dtype that is no float, since rounding to that is not linear.
---@param op dtlua.pipeline.Op
---@return boolean
function observe.keeps_floats(op)
  return not op.attributes.dtype or tostring(op.attributes.dtype):find "float" ~= nil
end

---Whether an op on totals and constants gives a total.
---@param op dtlua.pipeline.Op
---@return boolean
function observe.is_linear(op)
  local totals = 0
  for _, fact in ipairs(op.facts) do
    if fact.kind == "rows" or fact.kind == "mixed" then return false end
    totals = totals + (fact.kind == "total" and 1 or 0)
  end
  if op.name == "mul" or op.name == "div" then
    return totals == 1 and (op.name == "mul" or op.facts[1].kind == "total")
  elseif op.name == "cat" or op.name == "stack" then
    return totals == #op.facts
  elseif op.name == "to" and op.family == "elementwise" then
    return observe.keeps_floats(op)
  end
  return op.family == "copy" or op.family ~= "write" and LINEAR[op.name] == true and observe.keeps_floats(op)
end

local info = ffi.new("dt_info") --[[@as any]]

local function resize(observer, handle, shape)
  local place = observer.size and observe.fact(observer, handle).place
  if place then shape[place.dim] = observer:size(tonumber(shape[place.dim])) end
end

local function add_operand(observer, op, handle)
  local shape = {}
  if handle and C.dt_get_info(handle, info) == 0 then
    resize(observer, handle, info.shape)
    for d = 1, info.ndim do
      shape[d] = tonumber(info.shape[d - 1])
    end
  end
  op.source = op.source or handle or nil
  table.insert(op.shapes, shape)
  table.insert(op.facts, handle and observe.fact(observer, handle) or observe.CONSTANT)
end

local function add_arguments(observer, op, array, count)
  for i = 0, count - 1 do
    add_operand(observer, op, array[i].kind == C.DT_ARGUMENT_TENSOR and array[i].tensor)
  end
end

local function new_op(name, family)
  return {name = name, family = family, attributes = {}, facts = {}, shapes = {}}
end

local function is_handle(value)
  return type(value) == "cdata" and ffi.istype("dt_handle", value)
end

local function read_selectors(array, count)
  local selectors = {}
  for i = 0, count - 1 do
    selectors[i + 1] = {tonumber(array[i].lo), tonumber(array[i].hi), tonumber(array[i].step)}
  end
  return selectors
end

-- What a call of a C function does, from its arguments.
local function read_call(observer, name, family, fn, ...)
  local a, b, c, d = ...
  local op = new_op(name, COPIES[fn] and "copy" or FACTORIES[fn] and "factory" or family)
  for i = 1, select("#", ...) do
    if is_handle((select(i, ...))) then add_operand(observer, op, (select(i, ...))) end
  end
  if fn == C.dt_set_item then
    op.name, op.family, op.written, op.selectors = "assign", "write", a, read_selectors(b, c)
    add_arguments(observer, op, d, 1)
  elseif fn == C.dt_get_item then
    op.family, op.selectors = "shape", read_selectors(b, c)
  elseif fn == C.dt_make_full and b then
    add_arguments(observer, op, b, 1)
  end
  return op
end

-- Adds an operand, and gives a function that puts another in its place.
local function add_value(observer, op, list, position)
  local value = list[position]
  table.insert(op.operands, value)
  add_operand(observer, op, handles.is_tensor(value) and value.__handle)
  return function(other) list[position] = other end
end

local function read_attribute(parameter, value)
  if value == nil or value == false and parameter.type == "integer" then value = parameter.default end
  if parameter.type ~= "integers" then return value end
  return type(value) == "table" and {unpack(value)} or {value}
end

local function see_row(observer, _, name, row, in_place, ...)
  local op, values, setters = new_op(row.name, row.family), {...}, {}
  op.positions = {}
  op.row, op.operands, op.written = row, {}, in_place and handles.of(name, values[1]) or nil
  for i, parameter in ipairs(row.parameters) do
    if parameter.type == "tensors" then
      values[i] = {unpack(values[i], 1, checks.list(name, "the first argument", values[i]))}
      for entry = 1, #values[i] do
        table.insert(setters, add_value(observer, op, values[i], entry))
      end
    elseif not parameter.is_operand then
      op.attributes[parameter.name] = read_attribute(parameter, values[i])
      -- Such as a scale that is a 0-d tensor. It comes after the operands.
      if handles.is_tensor(values[i]) then table.insert(setters, add_value(observer, op, values, i)) end
    elseif values[i] or not parameter.optional then
      table.insert(setters, add_value(observer, op, values, i))
      op.positions[parameter.name] = #op.operands
    end
  end
  function op.run(operands)
    for i, set in ipairs(operands and setters or {}) do
      set(operands[i])
    end
    for i, parameter in ipairs(row.parameters) do
      if not parameter.is_operand then values[i] = op.attributes[parameter.name] end
    end
    return ops.flat[row.name](name, in_place, unpack(values, 1, #row.parameters))
  end
  return observer:see(op)
end

local function see_call(family)
  return function(observer, original, name, fn, ...)
    local op, arguments = read_call(observer, name, family, fn, ...), {n = select("#", ...), ...}
    function op.run() return original(name, fn, unpack(arguments, 1, arguments.n)) end
    return observer:see(op)
  end
end

-- For a library function, whose operands are the tensors among its arguments.
local function see_function(name, family)
  return function(observer, original, ...)
    local op, arguments = new_op(name, family), {n = select("#", ...), ...}
    op.operands = {}
    for i = 1, arguments.n do
      if handles.is_tensor(arguments[i]) then add_value(observer, op, arguments, i) end
    end
    function op.run() return original(unpack(arguments, 1, arguments.n)) end
    return observer:see(op)
  end
end

local function see_info(observer, original, name, x)
  local found = original(name, x)
  resize(observer, x, found.shape)
  if observer.see_info then observer:see_info(name, observe.fact(observer, x)) end
  return found
end

---@type any[][] a table, the name of a function in it, and what sees its calls
local ENTRIES = {
  {call, "observer", see_row},
  {handles, "make", see_call "opaque"},
  {handles, "call", see_call "read"},
  {handles, "info", see_info},
  {inputs, "replicate_plain", see_function("input", "copy")},
  {handles, "adopt_alias", see_function("custom_op", "copy")},
  {printing, "edges", see_function("print", "read")},
  {border, "track_piece", see_function("to_local", "piece")},
  {border, "wrap", see_function("from_local", "whole")},
  {callbacks, "add", see_function("callback", "opaque")}, -- code that backward will run
}

---Calls `fn` under an observer. The ops that the observer runs itself are not shown to it.
---@param observer dtlua.pipeline.Observer
---@param fn function
---@param ... any
---@return any ...
function observe.run(observer, fn, ...)
  local originals, inside = {}, false
  local see_rows
  local function leave() inside, call.observer = false, see_rows end
  for i, entry in ipairs(ENTRIES) do
    local owner, key, see = unpack(entry)
    local original = owner[key]
    originals[i], owner[key] = original, function(...)
      if inside then return original(...) end
      inside, call.observer = true, false
      return errors.finally(leave, errors.attempt(see, observer, original, ...))
    end
  end
  see_rows = call.observer
  return errors.finally(function()
    for i, entry in ipairs(ENTRIES) do
      entry[1][entry[2]] = originals[i]
    end
  end, errors.attempt(tracing.eagerly, fn, ...)) -- a replay would hide its ops
end

return observe
