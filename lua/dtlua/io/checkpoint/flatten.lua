-- Turning a nested state into a list of keys, each with a tensor or a plain value.

local Module = require "dtlua.nn.module"
local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local handles = require "dtlua.base.handles"
local next = require "dtlua.base.next"
local random = require "dtlua.tensor.random"
local state_dict = require "dtlua.optim.state_dict"
local text = require "dtlua.io.checkpoint.text"
local unordered = require "dtlua.base.unordered"

local MAX_KEYS = 1000000
local GENERATOR = debug.getmetatable(random.default_generator())

---@class dtlua.checkpoint.Leaf
---@field key string
---@field tensor dt.Tensor?
---@field slot dtlua.nn.Slot? in place of the tensor, for a parameter or buffer
---@field type string? of a value
---@field text string?
---@field holder table? the table that has the value
---@field field any under which it has it

---@class dtlua.checkpoint.Flat
---@field op string
---@field leaves dtlua.checkpoint.Leaf[] in an order that is the same on every rank
---@field nodes table<string, table|false> by key: each table, and false for a module or anything else
---@field objects {key: string, restore: fun()}[] each hands its table back to its owner; inner ones come first
---@field owned {key: string, parameter: dt.Tensor}[] each optimizer entry, by the key that names its parameter
---@field optimizers string[] the keys of optimizers' state_dicts
---@field skipped table<string, true> keys of the checkpoint under which a load takes nothing
---@field has_parts boolean whether the state is a plain table, whose keys choose the parts to load
---@field open table<any, string> the keys of the tables being walked

local function label(key)
  return key == "" and "the state" or key
end

---@param flat dtlua.checkpoint.Flat
---@param leaf dtlua.checkpoint.Leaf
local function add(flat, leaf)
  if #flat.leaves == MAX_KEYS then
    errors.raise(flat.op, "the state has over %d keys; keep long lists of numbers in tensors", MAX_KEYS)
  end
  flat.leaves[#flat.leaves + 1] = leaf
end

local function is_persistent(field)
  return not field.transient
end

local function add_module(flat, key, module)
  for _, entry in ipairs(fields.slots(flat.op, module, is_persistent)) do
    for _, name in ipairs(entry.names) do
      local full = key
      for field in name:gmatch "[^.]+" do
        full = text.join(full, field)
      end
      add(flat, { key = full, slot = entry.slot })
    end
  end
end

local function has_state_dict(object)
  return type(object.state_dict) == "function" and type(object.load_state_dict) == "function"
end

---How to get an object's state as a table, and how to give it back.
---@return function? get
---@return function? set
local function accessors(value)
  if debug.getmetatable(value) == GENERATOR then return value.state, value.set_state end
  if type(value) ~= "table" and type(value) ~= "userdata" then return end
  local readable, stateful = pcall(has_state_dict, value) -- some objects refuse unknown fields
  if readable and stateful then return value.state_dict, value.load_state_dict end
end

local visit

local function add_table(flat, key, holder, depth)
  if depth == text.MAX_DEPTH and next(holder) ~= nil then
    errors.raise(flat.op, "%s... is nested over %d deep", key:sub(1, 60), text.MAX_DEPTH)
  end
  local keys, field_of = {}, {}
  for field in unordered(holder) do
    if type(field) ~= "string" and type(field) ~= "number" and type(field) ~= "boolean" then
      errors.raise(flat.op, "%s has %s as a key, but keys must be strings, numbers or booleans", label(key),
        checks.describe(field))
    end
    keys[#keys + 1] = text.join(key, field)
    field_of[keys[#keys]] = field
  end
  table.sort(keys)
  flat.nodes[key] = holder
  if state_dict.parameter_of[holder] then
    table.insert(flat.owned, { key = text.join(key, "parameter"), parameter = state_dict.parameter_of[holder] })
  elseif state_dict.is_collected[holder] then
    table.insert(flat.optimizers, key)
  end
  for _, inner in ipairs(keys) do
    visit(flat, inner, holder, field_of[inner], depth + 1)
  end
end

local function add_container(flat, key, value, depth)
  if flat.open[value] then
    errors.raise(flat.op, "%s is %s again, and a state cannot hold itself", key, label(flat.open[value]))
  end
  flat.open[value] = key
  local get, set = accessors(value)
  if get and set then
    local dict = get(value)
    if not checks.is_plain_table(dict) then
      errors.raise(flat.op, "the state_dict of %s must be a table, not %s", label(key), checks.describe(dict))
    end
    add_table(flat, key, dict, depth)
    table.insert(flat.objects, { key = label(key), restore = function() set(value, dict) end })
  else
    add_table(flat, key, value, depth)
  end
  flat.open[value] = nil
end

---A module with a state_dict of its own counts as any other object.
local function is_usual_module(value)
  return fields.find_state(value) ~= nil and value.state_dict == Module.state_dict
end

---@param flat dtlua.checkpoint.Flat
function visit(flat, key, holder, field, depth)
  local value = holder[field]
  local kind, stored = text.of_value(value)
  flat.nodes[key] = false
  if kind then
    add(flat, { key = key, type = kind, text = stored, holder = holder, field = field })
  elseif handles.is_tensor(value) then
    handles.info(("%s: %s"):format(flat.op, key), value) -- refuses one that was freed
    add(flat, { key = key, tensor = value })
  elseif Slot.of(value) then
    add(flat, { key = key, slot = Slot.of(value) })
  elseif is_usual_module(value) then
    add_module(flat, key, value)
  elseif checks.is_plain_table(value) and next(value) == nil then
    flat.nodes[key] = value
    add(flat, { key = key, type = "table", text = "{}", holder = holder, field = field })
  elseif checks.is_plain_table(value) or accessors(value) then
    add_container(flat, key, value, depth)
  else
    errors.raise(flat.op, "%s is %s, but a state holds only tensors, numbers, strings, booleans, plain tables, "
      .. "modules, generators, and objects with state_dict and load_state_dict", key,
      type(value) == "table" and "an object" or checks.describe(value))
  end
end

---@param op string
---@param state any
---@return dtlua.checkpoint.Flat
return function(op, state)
  local flat = { op = op, leaves = {}, nodes = {}, objects = {}, owned = {}, optimizers = {}, skipped = {}, open = {} }
  flat.has_parts = checks.is_plain_table(state) and not accessors(state)
  if is_usual_module(state) then
    add_module(flat, "", state)
  elseif flat.has_parts or accessors(state) then
    add_container(flat, "", state, 0)
  else
    errors.raise(op, "the state must be a table such as {model = model}, not %s", checks.describe(state))
  end
  return flat
end
