-- Finding layers and parameters that a module keeps in a Lua table, where nothing would train or save them.
--
-- A table can be filled after it was assigned to a field, so this is looked for whenever the tree is used.

local Slot = require "dtlua.nn.slot"
local errors = require "dtlua.base.errors"
local unordered = require "dtlua.base.unordered"

local strays = {}

---The tensors that become parameters when they are assigned to a new field.
strays.is_parameter = setmetatable({}, {__mode = "k"})

local function state_of(value)
  local metatable = type(value) == "userdata" and debug.getmetatable(value)
  return metatable and metatable.module_state or nil
end

-- What stands for a module or a parameter in a tree; nil for any other value.
local function identity_of(value)
  local slot = Slot.following(value)
  return state_of(value) or slot and slot.is_parameter and slot or strays.is_parameter[value] and value or nil
end

local WEAK_KEYS = {__mode = "k"}

---For each module that was given a child or a slot, the names of those fields. They may have been reassigned since.
---@alias dtlua.nn.Parents table<dtlua.nn.State, table<string, true>>

---@param member dtlua.nn.State|dtlua.nn.Slot
---@param parent dtlua.nn.State
---@param name string
function strays.note_parent(member, parent, name)
  local parents = member.parents or setmetatable({}, WEAK_KEYS)
  member.parents, parents[parent] = parents, parents[parent] or {}
  parents[parent][name] = true
end

local function still_holds(parent, names, member)
  for name in unordered(names) do
    local field = parent.by_name[name]
    if field and (field.slot or state_of(parent.values[name])) == member then return true end
  end
  return false
end

-- Adds a member and the modules above it to `seen`, until it comes to one of `goals`.
local function climb(member, goals, seen)
  if goals[member] then return true end
  seen[member] = true
  for parent, names in unordered(member.parents or {}) do
    if not seen[parent] and still_holds(parent, names, member) and climb(parent, goals, seen) then return true end
  end
  return false
end

-- A module class is code, like a function.
local function is_searched(value)
  local metatable = debug.getmetatable(value)
  return not (metatable and metatable.class_name)
end

local function search(value, path, found, seen)
  local identity = identity_of(value)
  if identity then
    table.insert(found, {path = path, identity = identity, is_module = state_of(value) ~= nil})
  elseif type(value) == "table" and not seen[value] and is_searched(value) then
    seen[value] = true
    for key, entry in unordered(value) do
      local kind = type(entry)
      if kind == "table" or kind == "userdata" or kind == "cdata" then
        search(entry, type(key) == "string" and path .. "." .. key or ("%s[%s]"):format(path, key), found, seen)
      end
    end
  end
end

local function refuse(op, stray)
  local cure = stray.is_module and "put a list of layers in a dt.nn.ModuleList, and named ones in the fields of a "
    .. "dt.nn.Module()" or "give it a field of its own"
  errors.raise(op, "%s is a %s inside a Lua table, so it would not be trained, saved, cast or sharded; %s. To leave "
    .. "it out on purpose, keep a function that returns it", stray.path, stray.is_module and "module" or "parameter",
    cure)
end

---Raises an error if a table in a module of the tree holds a module or a parameter that no field holds.
---@param op string
---@param states dtlua.nn.State[] of the tree, the root first
---@param names string[] theirs
function strays.check(op, states, names)
  local found, seen = {}, {}
  for i, state in ipairs(states) do
    for name, value in unordered(state.values) do
      if type(value) == "table" and not Slot.of(value) then
        search(value, states[1].class_name .. "." .. (i == 1 and name or names[i] .. "." .. name), found, seen)
      end
    end
  end
  if #found == 0 then return end
  table.sort(found, function(a, b) return a.path < b.path end)
  -- A part of a model may refer to any other part, so the trees that hold this one count too.
  local ancestors = {}
  climb(states[1], {}, ancestors)
  for _, stray in ipairs(found) do
    if type(stray.identity) ~= "table" or not climb(stray.identity, ancestors, {}) then refuse(op, stray) end
  end
end

return strays
