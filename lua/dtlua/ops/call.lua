-- What the generated functions of the ops are made of: putting each kind of argument into its slot, and the call.

local ffi = require "ffi"
local arguments = require "dtlua.base.arguments"
local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local random = require "dtlua.tensor.random"
local shallow_copy = require "dtlua.base.shallow_copy"
local unrolled = require "dtlua.base.unrolled"
local C = require("dtlua.base.native").C

local slots = arguments.array(C.DT_MAX_PARAMETERS)
local lists = ffi.new("int64_t[?][8]", C.DT_MAX_PARAMETERS + 1) -- by position, the entries of a list of integers
local INTEGER = C.DT_ARGUMENT_INTEGER
local op_call, op_call_in_place = C.dt_op_call, C.dt_op_call_in_place
local END = 2 ^ 53 -- of any dim

local call = {
  slots = slots,
  lists = lists,

  ---While it is set, it gets each call in place of the runtime, with an argument for each parameter.
  ---@type (fun(op: string, row: dtlua.ops.Row, in_place: boolean, ...: any): ...)|false
  observer = false,
}

local function set_whole(slot, value)
  slot.kind, slot.integer, slot.real = INTEGER, value, 0 -- the runtime reads the sign of a 0 from `real`
end

---By type, what puts a value into a slot. The runtime gives a slot that is left empty its default.
---@type table<string, fun(op: string, slot: any, value: any, parameter: dtlua.ops.Parameter)>
local set = { tensor = arguments.set, operand = arguments.set }
call.set = set

function set.tensors(op, slot, value, parameter)
  set_whole(slot, checks.list(op, parameter.position == 1 and "the first argument" or parameter.name, value))
end

function set.integer(op, slot, value, parameter)
  if parameter.run_time and handles.is_tensor(value) then return arguments.set(op, slot, value) end
  if value == math.huge and parameter.default == END then value = END end
  set_whole(slot, checks.integer(op, parameter.name, value))
end

local function without_blanks(list, blank)
  local filled = shallow_copy(list)
  for i, entry in ipairs(list) do
    filled[i] = entry or blank
  end
  return filled
end

function set.integers(op, slot, value, parameter)
  local entries = lists[parameter.position]
  if parameter.blank and type(value) == "table" then value = without_blanks(value, parameter.blank) end
  if parameter.choices and type(value) == "string" then -- see DT_FIRST_CHOICE
    set.choice(op, slot, value, parameter)
    entries[0] = slot.integer - END
    set_whole(slot, 1)
  elseif type(value) == "table" or not parameter.optional then
    set_whole(slot, checks.integers(op, parameter.name, value, entries))
  else
    entries[0] = checks.integer(op, parameter.name, value)
    set_whole(slot, 1)
  end
  slot.data = entries
end

function set.real(op, slot, value, parameter)
  if parameter.run_time and handles.is_tensor(value) then return arguments.set(op, slot, value) end
  slot.kind, slot.real, slot.imag = C.DT_ARGUMENT_FLOAT, checks.typed(op, parameter.name, value, "number"), 0
end

function set.boolean(op, slot, value, parameter)
  set_whole(slot, checks.typed(op, parameter.name, value, "boolean") and 1 or 0)
end

local function try_choice(i, slot, value, choices)
  set_whole(slot, i - 1)
  return choices[i] == value
end

function set.choice(op, slot, value, parameter)
  local choices = parameter.choices --[[@as string[] ]]
  if not unrolled.each(#choices, try_choice, slot, value, choices) then
    errors.raise(op, '%s must be "%s" or "%s", not %s', parameter.name, table.concat(choices, '", "', 1, #choices - 1),
      choices[#choices], checks.describe(value))
  end
end

function set.dtype(op, slot, value)
  set_whole(slot, dtypes.code(op, value))
end

function set.generator(op, slot, value)
  set_whole(slot, 0)
  slot.data = random.stream(op, value)
end

---Whether the value of an optional argument is the table of options, which may come early.
---@param value any
---@return boolean
function call.is_options(value)
  return type(value) == "table" and rawget(value, 1) == nil
end

---Checks a table of options, in which someone may have put an argument.
---@param op string
---@param options any
---@param allowed string[]
---@param usage? string the arguments after x, if the dim is among them
---@return table
function call.options(op, options, allowed, usage)
  if usage and type(options) == "table" and rawget(options, "dim") then
    errors.raise(op, "the dim is an argument, not an option: write x:%s(%s)", op, usage)
  end
  return checks.options(op, options, allowed)
end

---The value of a parameter that may be given by position or as an option.
---@param op string
---@param name string
---@param positional any
---@param option any
---@return any
function call.either(op, name, positional, option)
  if type(option) == "nil" then return positional end
  if type(positional) ~= "nil" then errors.raise(op, "%s is given twice: by position, and as an option", name) end
  return option
end

local DIM = { "dim" }

---The last argument of an op that is written in Lua, if that is a dim. It may be given as `{dim = d}`.
---@param op string
---@param dim any
---@return any
function call.last_dim(op, dim)
  if call.is_options(dim) and rawget(dim, "dim") then return checks.options(op, dim, DIM).dim end
  return dim
end

---@param op string
---@param row ffi.cdata*
---@param array ffi.cdata* the arguments
---@param count integer
---@return dt.Tensor first of its results; `handles.next_result` gives the others
function call.run(op, row, array, count)
  return (handles.make(op, op_call, row, array, count))
end

---@param op string
---@param row ffi.cdata*
---@param x any the first operand
---@param array ffi.cdata* the arguments
---@param count integer
---@return dt.Tensor x
function call.run_in_place(op, row, x, array, count)
  handles.of(op, x)
  handles.call(op, op_call_in_place, row, array, count)
  return x
end

local function set_entry(i, op, array, count, list)
  arguments.set(op, array[count + i - 1], list[i])
end

---The first `count` slots, followed by the entries of a list of tensors.
---@param op string
---@param count integer
---@param list dt.Tensor[]?
---@return ffi.cdata* array
---@return integer length
function call.with_list(op, count, list)
  local length = list and #list or 0
  local array = arguments.array(count + length)
  ffi.copy(array, slots, count * ffi.sizeof("dt_argument"))
  unrolled.each(length, set_entry, op, array, count, list)
  return array, count + length
end

return call
