-- Reading and loading all the tensors of a module by name.

local Slot = require "dtlua.nn.slot"
local check_loads = require "dtlua.nn.load_checks"
local checks = require "dtlua.base.checks"
local conform = require "dtlua.nn.conform"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local unordered = require "dtlua.base.unordered"

local state_dict = {}

local function is_persistent(field)
  return not field.transient
end

---@return table<string, any>
function state_dict.collect(module)
  local tensors = {}
  for _, entry in ipairs(fields.slots("state_dict", module, is_persistent)) do
    for _, name in ipairs(entry.names) do
      tensors[name] = entry.slot:get()
    end
  end
  return tensors
end

local function format_names(names)
  local text = '"' .. table.concat(names, '", "', 1, math.min(#names, 5)) .. '"'
  return #names > 5 and ("%s and %d more"):format(text, #names - 5) or text
end

local function check_value(name, value, slot)
  if not dt.is_tensor(value) then
    errors.raise("load_state_dict", "%q must be a tensor, got %s", name, checks.describe(value))
  end
  local found, needed = checks.shape_text(value.shape), checks.shape_text(slot:metadata().shape)
  if found ~= needed then
    errors.raise("load_state_dict", "%q has shape %s, but the module's has shape %s", name, found, needed)
  end
  if value.dtype == "complex64" and slot:metadata().dtype ~= "complex64" then
    errors.raise("load_state_dict", "%q is complex, but the module's is %s", name, slot:metadata().dtype)
  end
end

-- Pairs each slot with its new value. One name is enough for a tied parameter, as files often store just one.
local function match(module, tensors)
  local loads, missing, unexpected, known = {}, {}, {}, {}
  for _, entry in ipairs(fields.slots("load_state_dict", module, is_persistent)) do
    local names, values = {}, {}
    for _, name in ipairs(entry.names) do
      known[name] = true
      if type(tensors[name]) ~= "nil" then
        local value = deferred.resolve(tensors[name])
        check_value(name, value, entry.slot)
        table.insert(names, name)
        table.insert(values, value)
      end
    end
    if #names > 0 then
      table.insert(loads, {slot = entry.slot, names = names, values = values})
    else
      table.insert(missing, entry.names[1])
    end
  end
  for name in unordered(tensors) do
    if not known[name] then table.insert(unexpected, tostring(name)) end
  end
  table.sort(unexpected)
  return loads, missing, unexpected
end

local function load_one(slot, value)
  slot:copy_from(conform.to_layout(value, slot:metadata()))
end

-- A value may be another of the module's own tensors, as when two layers swap weights, and so must be read first.
local function load_all(loads)
  local loading, values = {}, {}
  for _, load in ipairs(loads) do
    loading[load.slot] = true
  end
  for i, load in ipairs(loads) do
    local owner = Slot.of(load.values[1])
    values[i] = loading[owner] and owner ~= load.slot and load.values[1]:clone() or load.values[1]
  end
  for i, load in ipairs(loads) do
    dt.scope(load_one, load.slot, values[i])
  end
end

---@param tensors table<string, any>
---@param opts {strict: boolean?}?
---@return string[] missing
---@return string[] unexpected
function state_dict.load(module, tensors, opts)
  opts = checks.options("load_state_dict", opts, {"strict"})
  local strict = checks.typed("load_state_dict", "strict", opts.strict, "boolean", true)
  if type(tensors) ~= "table" then
    errors.raise("load_state_dict", "needs a table of tensors by name, got %s", checks.describe(tensors))
  end
  local loads, missing, unexpected = match(module, tensors)
  if strict and #missing + #unexpected > 0 then
    local faults = {}
    if #missing > 0 then table.insert(faults, "there is no value for " .. format_names(missing)) end
    if #unexpected > 0 then table.insert(faults, "the module has no " .. format_names(unexpected)) end
    errors.raise("load_state_dict", "%s; {strict = false} loads the names that match",
      table.concat(faults, ", and "))
  end
  check_loads(loads)
  dt.scope(dt.no_grad, load_all, loads)
  return missing, unexpected
end

return state_dict
