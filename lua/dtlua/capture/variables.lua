-- Finding state that a replay would get wrong: what a function updates by assignment, as in `total = total + x`,
-- and what it makes at its first call, as in `total = total or dt.zeros {}`.

local errors = require "dtlua.errors"
local handles = require "dtlua.handles"
local random = require "dtlua.random"
local trees = require "dtlua.capture.trees"
local unordered = require "dtlua.unordered"
local C = require("dtlua.native").C

local is_tensor = handles.is_tensor
local variables = {}

local MOST_VISITS = 20000 -- so that a data set in an upvalue costs little

---@class dtlua.Variable
---@field owner function|table
---@field key any an upvalue's index, or a table's key
---@field name string
---@field value any

local function read(owner, key)
  if type(owner) == "table" then
    return rawget(owner, key)
  end
  return (select(2, debug.getupvalue(owner, key)))
end

local function is_searched(value)
  if type(value) == "function" then
    local info = debug.getinfo(value, "S")
    return info.what ~= "C" and not errors.is_library(info)
  end
  return type(value) == "table" and rawget(value, "is_tensor") ~= is_tensor
end

---A module's ordinary fields and children; any other value itself.
local function contents(value)
  local metatable = type(value) == "userdata" and debug.getmetatable(value)
  return metatable and metatable.module_state and metatable.module_state.values or value
end

---Lists the variables that hold a number, a tensor or a generator, nearest first: the function's upvalues, the
---objects among its arguments, the globals, and what those lead to.
---@param fn function
---@param arguments dtlua.Outline[]
---@return dtlua.Variable[]
function variables.list(fn, arguments)
  local found, queue, seen, visits = {}, {}, { [package.loaded] = true }, 0
  local function visit(owner, key, name, value)
    visits, value = visits + 1, contents(value)
    if is_tensor(value) or type(value) == "number" or random.is_generator(value) then
      found[#found + 1] = owner and { owner = owner, key = key, name = name, value = value }
    elseif is_searched(value) and not seen[value] then
      seen[value], queue[#queue + 1] = true, value
    end
  end
  visit(nil, nil, nil, fn)
  for _, argument in ipairs(arguments) do
    visit(nil, nil, nil, argument.value)
  end
  visit(nil, nil, nil, _G)
  for _, owner in ipairs(queue) do
    if type(owner) == "function" then
      for index = 1, debug.getinfo(owner, "u").nups do
        visit(owner, index, debug.getupvalue(owner, index))
      end
    else
      for key, value in unordered(owner) do
        if visits > MOST_VISITS then
          break
        end
        visit(owner, key, key, value)
      end
    end
  end
  return found
end

---@param variable dtlua.Variable
local function refuse(variable, problem)
  errors.raise("capture", 'the function gave the %s "%s" %s. Make state before the first call and update it in place, '
    .. "as in total:add_(x); or pass it in and return it", type(variable.owner) == "table" and "field" or "variable",
    tostring(variable.name), problem)
end

---Call at the end of the recording.
---@param before dtlua.Variable[] as listed at its start
---@param after dtlua.Variable[]
---@param notes dtlua.Notes
function variables.check(before, after, notes)
  for _, variable in ipairs(before) do
    local old, new = variable.value, read(variable.owner, variable.key)
    if is_tensor(new) and not rawequal(old, new)
      and (type(old) == "number" or is_tensor(old) and C.dt_capture_has_used(handles.of("capture", old)) ~= 0) then
      refuse(variable, "a new tensor, which replays would not do")
    end
  end
  for _, variable in ipairs(after) do
    local value = variable.value
    if is_tensor(value) and C.dt_capture_is_state(handles.of("capture", value)) ~= 0 or notes.generators[value] then
      refuse(variable, "new state, which each replay would start anew")
    end
  end
end

---The function gets copies of the tables among its arguments, so the caller sees only what it returns.
---@param arguments any[] as the function has left them
---@param given dt.Tensor[] the tensors that were in them
---@param results dt.Tensor[]
function variables.check_arguments(arguments, given, results)
  local known, left = {}, {}
  for _, list in ipairs { given, results } do
    for _, tensor in ipairs(list) do
      known[tensor] = true
    end
  end
  trees.outline(arguments, left)
  for _, tensor in ipairs(left) do
    if not known[tensor] then
      errors.raise("capture", "the function put a new tensor into a table that it was given, of which it has only a "
        .. "copy. Update the table's tensors in place, as in total:add_(x), or return the new one")
    end
  end
end

return variables
