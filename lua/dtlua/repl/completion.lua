-- The names that could end what has been typed. Only rank 0 is asked, so nothing here may touch a tensor's values.

local dt = require "dtlua"
local source = require "dtlua.repl.source"
local unordered = require "dtlua.base.unordered"
local variables = require "dtlua.repl.variables"

local MOST_PARENTS = 20
local ANY_TENSOR = {} -- stands for one that might take work to get
local TENSOR_FIELDS = {
  shape = true, ndim = true, dtype = true, device = true, mesh = true, placements = true, requires_grad = true,
  is_leaf = true, grad = true, T = true, mT = true, H = true, mH = true,
}

local function is_tensor(value)
  return rawequal(value, ANY_TENSOR) or dt.is_tensor(value)
end

local function module_state(value)
  return type(value) == "userdata" and rawget(debug.getmetatable(value) or {}, "module_state")
end

local function member(value, key)
  local state = module_state(value)
  if state and state.by_name[key] and state.by_name[key].slot then
    return ANY_TENSOR
  elseif is_tensor(value) and (key == "grad" or type(key) == "number") then
    return ANY_TENSOR
  end
  local ok, found = pcall(function() return value[key] end)
  return ok and found or nil
end

---For an object whose members a function gives, as an optimizer's.
local function documented_members(object)
  local class, members = require("dtlua.reference").find(object)[1] or { details = {} }, {}
  for _, name in ipairs(class.members or {}) do
    members[name] = member(object, name)
  end
  for _, field in ipairs(class.details) do
    members[field.name:match "[%w_]*$"] = true
  end
  return members
end

---The tables in which a value's members are looked up.
local function tables_of(value)
  if is_tensor(value) then
    return { require "dtlua.tensor", TENSOR_FIELDS }
  end
  local state = module_state(value)
  local tables = state and { state.values, state.by_name } or {}
  if type(value) == "table" and type(rawget(debug.getmetatable(value) or {}, "__index")) == "function" then
    tables[1] = documented_members(value)
  end
  value = state and state.class or value
  while type(value) ~= "nil" and #tables < MOST_PARENTS do
    tables[#tables + 1] = type(value) == "table" and value or {}
    value = rawget(debug.getmetatable(value) or {}, "__index")
  end
  return tables
end

---The value of a path such as "model.layers[1].up".
local function resolve(path)
  local value = variables.environment ---@type any
  for key in path:gmatch "[%w_]+" do
    value = member(value, tonumber(key) or key)
  end
  return value
end

---@param before string the text before the cursor
---@return string[] names sorted
return function(before)
  local path, mark, start = before:match "([%a_][%w_.%[%]]*)([.:])([%w_]*)$"
  local tables
  if path and not (path .. mark):find "%.%." then
    tables = tables_of(resolve(path:match "%[([%a_][^%]]*)$" or path))
  elseif before:find "[^.][.:][%w_]*$" then
    return {} -- a member of a call's result
  else
    mark, start, tables = nil, before:match "[%w_]*$", { source.KEYWORDS, unpack(variables.scopes()) }
  end
  local names, seen = {}, {}
  for _, members in ipairs(tables) do
    for name, value in unordered(members) do
      local fits = type(name) == "string" and name:find "^[%a_][%w_]*$" and name:sub(1, #start) == start
        and (start ~= "" or not name:find "^_") and (mark ~= ":" or type(value) == "function")
      if fits and not seen[name] then
        seen[name], names[#names + 1] = true, name
      end
    end
  end
  table.sort(names)
  return names
end
