-- Modules that hold a list of children, named "0", "1", and so on.

local arity = require "dtlua.base.arity"
local Module = require "dtlua.nn.module"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local unordered = require "dtlua.base.unordered"

---A list of modules, as in `ModuleList{first, second}`. Its children are named "0", "1", and so on.
local ModuleList = Module:extend("ModuleList")

---@param modules? dtlua.nn.Module[]
function ModuleList:init(modules, ...)
  if modules == nil and table.maxn({...}) == 0 then return end
  local name = fields.state("init", self).class_name
  if not checks.is_plain_table(modules) or select("#", ...) > 0 then
    errors.raise(name, "needs one list of modules, as in dt.nn.%s{first, second}", name)
  end
  ---@cast modules -nil
  for key in unordered(modules) do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then
      errors.raise(name, "needs a list of modules, but the table has the key %s", checks.describe(key))
    end
  end
  for i = 1, table.maxn(modules) do
    self:append(modules[i])
  end
end

---The number of children.
---@return integer
function ModuleList:size()
  return #fields.child_names(fields.state("size", self))
end

---Adds a module at the end.
---@param module dtlua.nn.Module
---@return dtlua.nn.Module self
function ModuleList:append(module)
  local state = fields.state("append", self)
  fields.state(state.class_name, module)
  local position = self:size()
  while state.by_name[tostring(position)] do -- taken, if an earlier child was removed
    position = position + 1
  end
  self[tostring(position)] = module
  return self
end

---The child at a position that counts from 0, or from the end if it is negative.
---@param position integer
---@return dtlua.nn.Module
function ModuleList:get(position)
  local state = fields.state("get", self)
  checks.integer("get", "the position", position)
  local names = fields.child_names(state)
  local name = names[position < 0 and #names + position + 1 or position + 1]
  if not name then
    errors.raise("get", "position %d is outside a list of %d modules, which count from 0", position, #names)
  end
  return state.values[name]
end

---A ModuleList that passes the results of each child to the next, as in `Sequential{first, second}`.
local Sequential = ModuleList:extend("Sequential")

local function chain(children, position, ...)
  local child = children[position]
  if not child then return ... end
  return chain(children, position + 1, child(...))
end

function Sequential:forward(...)
  return chain(self:children(), 1, ...)
end

arity.enforce(ModuleList)

return {ModuleList = ModuleList, Sequential = Sequential}
