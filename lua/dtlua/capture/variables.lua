-- Finding state that a function updates by assignment, as in `total = total + x`, which no replay would do.

local errors = require "dtlua.errors"
local handles = require "dtlua.handles"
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
---@field value number|dt.Tensor at the start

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

---Lists the variables that hold a number or a tensor, nearest first: the function's upvalues, the globals, and what
---those lead to.
---@param fn function
---@return dtlua.Variable[]
function variables.list(fn)
  local found, queue, seen, visits = {}, {}, { [package.loaded] = true }, 0
  local function visit(owner, key, name, value)
    visits = visits + 1
    if is_tensor(value) or type(value) == "number" then
      found[#found + 1] = owner and { owner = owner, key = key, name = name, value = value }
    elseif is_searched(value) and not seen[value] then
      seen[value], queue[#queue + 1] = true, value
    end
  end
  visit(nil, nil, nil, fn)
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

---Call at the end of the recording.
---@param listed dtlua.Variable[]
function variables.check(listed)
  for _, variable in ipairs(listed) do
    local old, new = variable.value, read(variable.owner, variable.key)
    if is_tensor(new) and not rawequal(old, new)
      and (type(old) == "number" or C.dt_capture_has_used(handles.of("capture", old)) ~= 0) then
      errors.raise("capture", 'the function gave the %s "%s" a new tensor, which replays would not do. Make state '
        .. "before the first call and update it in place, as in total:add_(x); or pass it in and return it",
        type(variable.owner) == "table" and "field" or "variable", tostring(variable.name))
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
