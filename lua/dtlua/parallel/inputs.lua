-- Converting the tensors among a call's arguments, without changing the caller's tables.
--
-- A table with something to convert is copied. A module may also write to such a table, as to a cache of keys and
-- values, so what it has written to the copy is written to the original when the call ends.

local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local unordered = require "dtlua.base.unordered"
local unrolled = require "dtlua.base.unrolled"
local C = require("dtlua.base.native").C

local inputs = {}

---@class dtlua.parallel.Conversion
---@field applies fun(x: dt.Tensor): boolean
---@field convert fun(x: dt.Tensor): dt.Tensor
---@field write_back fun(x: dt.Tensor, converted: dt.Tensor) gives x what was written to its converted form

---@class dtlua.parallel.Copy
---@field original any a table or a tensor
---@field copy any
---@field entries table? what a table's copy held at first
---@field version number? of a tensor's copy at first
---@field conversion dtlua.parallel.Conversion?

---Raises on every rank of the mesh unless all give the same tensor.
---@param x dt.Tensor plain
---@param mesh dt.Mesh
---@return dt.Tensor
function inputs.replicate_plain(x, mesh)
  handles.call("input", C.dt_check_input, handles.of("input", x), meshes.pointer(mesh))
  local own = x.device == mesh.device and x:clone() or x:to(mesh.device) -- so that the script may reuse x
  return dt.from_local(own, mesh, nil, {shape = x.shape, run_check = false})
end

local function holds(value, applies, seen)
  if dt.is_tensor(value) then return applies(value) end
  if not checks.is_plain_table(value) or seen[value] then return false end
  seen[value] = true
  for _, entry in unordered(value) do
    if holds(entry, applies, seen) then return true end
  end
  return false
end

-- Every rank must convert the tensors in one order.
local function sorted_keys(original)
  local keys = {}
  for key in unordered(original) do
    table.insert(keys, key)
  end
  table.sort(keys, function(a, b)
    if type(a) ~= type(b) then return type(a) < type(b) end
    return (type(a) == "number" or type(a) == "string") and a < b
  end)
  return keys
end

local function copy_of(original, conversion, copies, made)
  if not holds(original, conversion.applies, {}) then return original end
  if made[original] then return made[original] end
  if dt.is_tensor(original) then
    local copy = conversion.convert(original)
    made[original] = copy
    table.insert(copies, {original = original, copy = copy, version = handles.version(copy), conversion = conversion})
    return copy
  end
  local copy, entries = {}, {}
  made[original] = copy
  for _, key in ipairs(sorted_keys(original)) do
    copy[key] = copy_of(original[key], conversion, copies, made)
    entries[key] = copy[key]
  end
  table.insert(copies, {original = original, copy = copy, entries = entries})
  return copy
end

local function convert_entry(i, list, conversion, call, made)
  local value = list[i]
  if dt.is_tensor(value) then
    list[i] = conversion.applies(value) and conversion.convert(value) or value
  elseif checks.is_plain_table(value) then
    call.copies = call.copies or {}
    list[i] = copy_of(value, conversion, call.copies, made)
  end
end

---@param list any[] the arguments, which are replaced
---@param conversion dtlua.parallel.Conversion
---@param call {copies: dtlua.parallel.Copy[]?} gets the copies
function inputs.convert(list, conversion, call)
  unrolled.each(unrolled.maxn(list), convert_entry, list, conversion, call, {})
end

local function write_table(record, originals)
  for key in unordered(record.entries) do
    if type(record.copy[key]) == "nil" then record.original[key] = nil end
  end
  for key, value in unordered(record.copy) do
    if not rawequal(value, record.entries[key]) then record.original[key] = originals[value] or value end
  end
end

---@param copies dtlua.parallel.Copy[] oldest first; a later one may be a copy of an earlier one
function inputs.write_back(copies)
  local originals = {}
  for _, record in ipairs(copies) do
    originals[record.copy] = record.entries and record.original
  end
  for i = #copies, 1, -1 do
    local record = copies[i]
    if record.entries then
      write_table(record, originals)
    elseif (handles.version(record.copy) or record.version) ~= record.version then
      dt.no_grad(record.conversion.write_back, record.original, record.copy)
    end
  end
end

return inputs
