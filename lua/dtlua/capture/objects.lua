-- The tensors and plain tables among a captured function's arguments. One recording serves other objects of the same
-- outline, unless the function could tell them apart: by reaching one in another way, or by getting one twice.
--
-- While it is recorded, the function gets the caller's own tables. Each tensor is replaced by an alias, by which C
-- knows it for an argument. What the function assigns in the tables is one more result of the program.

local errors = require "dtlua.base.errors"
local trees = require "dtlua.capture.trees"
local shallow_copy = require "dtlua.base.shallow_copy"
local unordered = require "dtlua.base.unordered"

local objects = {}

---@alias dtlua.Assignment {table: integer, key: any} the table is a position in what `objects.list` gives

---@param outlines dtlua.Outline[]
---@param values table whose entries `keys`, or else 1, 2 and so on, have those outlines
---@param list any[] gets the objects, in the order of the outlines
---@param keys? any[]
---@return any[] list
function objects.list(outlines, values, list, keys)
  for i, outline in ipairs(outlines) do
    if outline.tensor or outline.keys then
      list[#list + 1] = values[not keys and i or keys and keys[i]]
      objects.list(outline.children or {}, list[#list], list, outline.keys)
    end
  end
  return list
end

---For each object: itself if the function can reach it otherwise, and else the position at which it first comes.
---@param list any[]
---@param met table<any, any>
---@return any[] identities
function objects.identities(list, met)
  local identities, first = {}, {}
  for i, object in ipairs(list) do
    first[object] = first[object] or i
    identities[i] = met[object] and object or first[object]
  end
  return identities
end

---@param identities any[] of a recording's objects
---@param list any[]
---@param met table<any, any>
---@return boolean
function objects.match(identities, list, met)
  for i, identity in ipairs(objects.identities(list, met)) do
    if not rawequal(identity, identities[i]) then return false end
  end
  return true
end

local function replace(tables, replacements)
  for owner in unordered(tables) do
    for _, key in ipairs(trees.keys(owner)) do
      rawset(owner, key, replacements[rawget(owner, key)] or rawget(owner, key))
    end
  end
end

---@return dtlua.Assignment[]
---@return any[] values
local function list_assignments(list, before)
  local assignments, values = {}, {}
  for i, owner in ipairs(list) do
    for _, key in ipairs(before[i] and trees.keys(before[i], owner) or {}) do
      if not trees.same_leaf(before[i][key], owner[key]) then
        assignments[#assignments + 1] = { table = i, key = key }
        values[#assignments] = owner[key]
      end
    end
  end
  return assignments, values
end

---Puts aliases in place of the tensors, until the function that it gives is called. That lists the assignments.
---@param list any[]
---@param values any[] the arguments
---@param aliases table<dt.Tensor, dt.Tensor>
---@return fun(): dtlua.Assignment[], any[]
function objects.substitute(list, values, aliases)
  local tables, originals, before = { [values] = true }, {}, {}
  for _, object in ipairs(list) do
    tables[object] = type(object) == "table" or nil
    originals[aliases[object] or object] = object
  end
  replace(tables, aliases)
  for i, object in ipairs(list) do
    before[i] = tables[object] and shallow_copy(object)
  end
  return function()
    local assignments, assigned = list_assignments(list, before)
    replace(tables, originals)
    return assignments, assigned
  end
end

---A module's fields and hooks are searched only when it is used, which is too late to hand over the tensor itself.
---@param aliases table<dt.Tensor, dt.Tensor>
---@param reach dtlua.Reach
function objects.check_aliases(aliases, reach)
  for tensor in unordered(aliases) do
    if reach.met[tensor] == "key" or reach.met[tensor] and reach.compares then
      errors.raise("capture", "a module's field or hook holds a tensor that is also an argument, and the function "
        .. "may compare the two or use them as keys. Let it name that tensor as an upvalue, not as an argument")
    end
  end
end

---@param assignments dtlua.Assignment[]
---@param values any[]
---@param list any[]
function objects.assign(assignments, values, list)
  for i, assignment in ipairs(assignments) do
    list[assignment.table][assignment.key] = values[i]
  end
end

return objects
