-- Arguments and results as trees: tables without a metatable are looked into, and all else is a leaf.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local unordered = require "dtlua.base.unordered"
local unrolled = require "dtlua.base.unrolled"

local is_tensor = handles.is_tensor
local trees = {}

local MAX_DEPTH = 32

---A tree without its tensors.
---@class dtlua.Outline
---@field tensor? integer the position of the tensor that stood here, from 0
---@field argument? integer the position, among the objects of a call, of the table that stood here
---@field value? any
---@field keys? any[]
---@field children? dtlua.Outline[]

-- By position. They are shared, so that a call whose arguments are tensors makes no outlines.
local tensor_outlines = setmetatable({}, { __index = function(outlines, position)
  outlines[position] = { tensor = position }
  return outlines[position]
end })

---Numbers before strings, so that every rank lists the tensors in one order.
local function comes_first(a, b)
  if type(a) ~= type(b) then
    return type(a) < type(b)
  end
  return (type(a) == "number" or type(a) == "string") and a < b
end

---The keys of one table or two, in that order.
---@param first table
---@param second? table
---@return any[]
function trees.keys(first, second)
  local keys = {}
  for key in unordered(first) do
    keys[#keys + 1] = key
  end
  if second then
    for key in unordered(second) do
      keys[#keys + 1] = type(first[key]) == "nil" and key or nil
    end
  end
  table.sort(keys, comes_first)
  return keys
end

---@param value any
---@param tensors table gets the tensors, and `has_tables`. Its field `known` may give the outlines of some tables.
---@param depth? integer
---@return dtlua.Outline
function trees.outline(value, tensors, depth)
  if is_tensor(value) then
    local position = #tensors
    tensors[position + 1] = value
    return tensor_outlines[position]
  elseif not checks.is_plain_table(value) then
    return { value = value }
  elseif tensors.known and tensors.known[value] then
    return tensors.known[value]
  elseif depth == MAX_DEPTH then
    errors.raise("capture", "tables are nested more than %d deep, or hold themselves", MAX_DEPTH)
  end
  local keys, children = trees.keys(value), {}
  tensors.has_tables = true
  for i, key in ipairs(keys) do
    children[i] = trees.outline(value[key], tensors, (depth or 0) + 1)
  end
  return { keys = keys, children = children }
end

---Two numbers are the same only if no op can tell them apart.
local function same_leaf(a, b)
  if type(a) == "number" and type(b) == "number" then
    return a == b and (a ~= 0 or 1 / a == 1 / b) or a ~= a and b ~= b
  end
  return rawequal(a, b) or type(a) == "cdata" and type(b) == "cdata" and not (is_tensor(a) or is_tensor(b))
    and tostring(a) == tostring(b)
end
trees.same_leaf = same_leaf

---@param a dtlua.Outline
---@param b dtlua.Outline
---@return boolean
function trees.same(a, b)
  if a.tensor or b.tensor then
    return a == b
  elseif not (a.keys and b.keys) then
    return a.keys == b.keys and same_leaf(a.value, b.value)
  end
  for i = 1, math.max(#a.keys, #b.keys) do
    if not (rawequal(a.keys[i], b.keys[i]) and trees.same(a.children[i], b.children[i])) then
      return false
    end
  end
  return true
end

---@param outline dtlua.Outline
---@param tensors table with the field `objects`, if the outline names an argument
---@return any tree
function trees.fill(outline, tensors)
  if outline.argument then
    return tensors.objects[outline.argument]
  elseif not outline.keys then
    return outline.tensor and tensors[outline.tensor + 1] or outline.value
  end
  local tree = {}
  for i, key in ipairs(outline.keys) do
    tree[key] = trees.fill(outline.children[i], tensors)
  end
  return tree
end

local function outline_entry(i, outlines, values, tensors)
  outlines[i] = trees.outline(values[i], tensors)
end

---The same for the values of a call, with less work.
---@param outlines dtlua.Outline[] an empty list, which gets theirs
---@param tensors dt.Tensor[]
---@param ... any
---@return dtlua.Outline[] outlines
function trees.outline_into(outlines, tensors, ...)
  unrolled.each(select("#", ...), outline_entry, outlines, { ... }, tensors)
  return outlines
end

---@param tensors dt.Tensor[]
---@param ... any
---@return dtlua.Outline[]
function trees.outline_all(tensors, ...)
  return (trees.outline_into({}, tensors, ...))
end

local function fill_entry(i, values, outlines, tensors)
  values[i] = trees.fill(outlines[i], tensors)
end

---@param outlines dtlua.Outline[]
---@param tensors dt.Tensor[]
---@return any ...
function trees.fill_all(outlines, tensors)
  if #outlines == 1 then
    return (trees.fill(outlines[1], tensors))
  elseif #outlines == 2 then
    return trees.fill(outlines[1], tensors), (trees.fill(outlines[2], tensors))
  end
  local values = {}
  unrolled.each(#outlines, fill_entry, values, outlines, tensors)
  return unrolled.unpack(values, #outlines)
end

return trees
