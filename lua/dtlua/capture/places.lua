-- The kinds of place in which Lua keeps a value, and how each is read, written and named. A place is an owner and a
-- key. Reading one is code that LuaJIT can compile, since a program does so at every call.

local ffi = require "ffi"
local handles = require "dtlua.base.handles"

---@class dtlua.Place
---@field read fun(owner: any, key: any): any
---@field write fun(owner: any, key: any, value: any)
---@field name fun(key: any, owner_name: string?): string
---@field same? fun(a: any, b: any): boolean for values that are alike without being one
---@field in_module? boolean whether it changes only when edits.count does

---@type table<string, dtlua.Place>
local places = {}

local function own_name(key) return tostring(key) end
local function owners_name(_, owner_name) return owner_name end

places.field = {
  read = rawget,
  write = rawset,
  name = function(key, owner_name)
    if type(key) == "string" then
      return owner_name and owner_name .. "." .. key or key
    end
    return ("%s[%s]"):format(owner_name or "", type(key) == "number" and key or type(key))
  end,
}

---An ordinary value of a module or a slot. The owner is the `values` of a module's state, or the slot.
places.attribute = { read = rawget, write = rawset, name = places.field.name, in_module = true }

---The owner is a function that returns its only upvalue, which is the variable. The key is its name.
places.upvalue = {
  read = function(reader) return (reader()) end,
  write = function(reader, _, value) debug.setupvalue(reader, 1, value) end,
  name = own_name,
}

local function index(environment, name)
  return environment[name]
end

---In an environment with a metatable, such as the REPL's. A strict one raises for a name that has no value.
places.global = {
  read = function(environment, name)
    local ok, value = pcall(index, environment, name)
    if ok then
      return value
    end
  end,
  write = function(environment, name, value) environment[name] = value end,
  name = own_name,
}

places.metatable = {
  read = function(owner) return (debug.getmetatable(owner)) end,
  write = function(owner, _, metatable) debug.setmetatable(owner, metatable) end,
  name = function(_, owner_name) return ("getmetatable(%s)"):format(owner_name or "") end,
}

---The bytes of an FFI array. The key is their number.
places.memory = {
  read = function(array, size) return (ffi.string(array, size)) end,
  write = function(array, size, bytes) ffi.copy(array, bytes, size) end,
  name = owners_name,
}

---The tensor of a parameter or buffer. The key is its name.
places.slot = {
  read = function(slot) return slot.tensor end,
  write = function(slot, _, tensor) slot:set(tensor) end,
  name = places.field.name,
  in_module = true,
}

---Of a list. It is only compared: code that changes a list has its entries noted.
places.length = {
  read = function(list) return #list end,
  write = function() end,
  name = function(_, owner_name) return "#" .. (owner_name or "") end,
}

---The owner is a tensor, which may have been freed.
places.requires_grad = {
  read = function(tensor) return handles.version(tensor) and tensor.requires_grad end,
  write = function(tensor, _, required)
    if required ~= nil and handles.version(tensor) then tensor:requires_grad_(required) end
  end,
  name = function() return "a tensor's requires_grad" end,
}

local SETTINGS = { "pre_hooks", "hooks", "around", "method", "linear", "pipeline" } -- which decide what a call does
local FIRST = #SETTINGS

local function is_listed(state, listing)
  for i, key in ipairs(SETTINGS) do
    if listing[i] ~= (state[key] or false) then
      return false
    end
  end
  for i, field in ipairs(state.fields) do
    local last = FIRST + 3 * i
    if listing[last - 2] ~= field or listing[last - 1] ~= field.kind
      or not rawequal(listing[last], field.slot or state.values[field.name]) then
      return false
    end
  end
  return #listing == FIRST + 3 * #state.fields
end

local function list(state)
  local listing = {}
  state.pre_hooks.used, state.hooks.used = true, true -- so that a change replaces them
  for i, key in ipairs(SETTINGS) do
    listing[i] = state[key] or false
  end
  for i, field in ipairs(state.fields) do
    local last = FIRST + 3 * i
    listing[last - 2], listing[last - 1], listing[last] = field, field.kind, field.slot or state.values[field.name]
  end
  return listing
end

-- Snapshots share a listing while it is right, so that a list of L blocks is not copied for each of them.
local listings = setmetatable({}, { __mode = "kv" })

---What a module is made of, as one list: its settings, and then for each child, parameter and buffer the field, its
---kind, and the module or slot. The owner is the module's state.
places.structure = {
  read = function(state)
    local listing = listings[state]
    if not (listing and is_listed(state, listing)) then
      listing = list(state)
      listings[state] = listing
    end
    return listing
  end,
  write = function(state, _, listing)
    for i, key in ipairs(SETTINGS) do
      state[key] = listing[i] or nil
    end
    for i = #state.fields, 1, -1 do
      local name = state.fields[i].name
      state.fields[i], state.by_name[name], state.values[name] = nil, nil, nil
    end
    for i = 1, (#listing - FIRST) / 3 do
      local field, kind, held = unpack(listing, FIRST + 3 * i - 2, FIRST + 3 * i)
      state.fields[i], state.by_name[field.name], field.kind = field, field, kind
      field.slot, state.values[field.name] = kind ~= "module" and held or nil, kind == "module" and held or nil
    end
  end,
  same = function(a, b)
    for i = 1, math.max(#a, #b) do
      if not rawequal(a[i], b[i]) then
        return false
      end
    end
    return true
  end,
  name = function(_, owner_name) return ("the children or hooks of %s"):format(owner_name) end,
  in_module = true,
}

return places
