-- Filling a state from a checkpoint.
--
-- Nothing changes until every rank has matched its keys and checked its blocks. Plain values then go first, since
-- their owners may still refuse them, and they can be taken back. Tensors go last.

local ffi = require "ffi"
local errors = require "dtlua.base.errors"
local fit_optimizers = require "dtlua.io.checkpoint.optimizers"
local flatten = require "dtlua.io.checkpoint.flatten"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local owners = require "dtlua.io.checkpoint.owners"
local state_dict = require "dtlua.optim.state_dict"
local text = require "dtlua.io.checkpoint.text"
local together = require "dtlua.io.checkpoint.together"
local unordered = require "dtlua.base.unordered"

local C = native.C

local OP = "checkpoint.load"

-- What a state can do with an entry. The ranks go by the highest mark that any of them gives.
local SKIPPED, UNEXPECTED, ADDABLE, TAKEN = 0, 1, 2, 3

---@class dtlua.checkpoint.Load
---@field checkpoint dtlua.checkpoint.Stored
---@field strict boolean
---@field flat dtlua.checkpoint.Flat
---@field finish_optimizers fun()
---@field marks ffi.cdata* by entry
---@field missing string[]
---@field values {holder: table, field: any, value: any}[] to assign
---@field planned table<table, table> the same, by holder and field
---@field tables table<string, true>? the checkpoint's keys, and those on the way to them
---@field spread {mesh: dt.Mesh, entry: dtlua.checkpoint.Entry}[] the distributed tensors to fill
---@field blanks {slot: dtlua.nn.Slot, tensor: dt.Tensor}[] for deferred slots

local function list_keys(keys)
  local listed = table.concat(keys, ", ", 1, math.min(#keys, 5))
  return #keys > 5 and ("%s and %d more"):format(listed, #keys - 5) or listed
end

local function value_of(load, entry)
  local value = text.to_value(entry.type, entry.text)
  if type(value) == "nil" then
    errors.raise(OP, '"%s": %s is not a valid %s', load.checkpoint.path, entry.key, entry.type)
  end
  return value
end

local function check_kind(load, leaf, entry)
  if (leaf.type == nil) ~= (entry.type == nil) then
    errors.raise(OP, '"%s": %s was saved as a %s, but the state has a %s there', load.checkpoint.path, leaf.key,
      entry.type or "tensor", leaf.type or "tensor")
  end
end

---Plans to set a field, unless a table that the state has under two keys has led there already.
---@param load dtlua.checkpoint.Load
---@return any value that the field will have
local function plan_value(load, holder, field, entry)
  load.planned[holder] = load.planned[holder] or {}
  local first = load.planned[holder][field]
  if not first then
    first = { holder = holder, field = field, value = value_of(load, entry), entry = entry }
    load.planned[holder][field], load.values[#load.values + 1] = first, first
  elseif load.strict and (first.entry.type ~= entry.type or first.entry.text ~= entry.text) then
    errors.raise(OP, '"%s": %s and %s are one value in the state, but were saved as two; {strict = false} loads '
      .. "the first", load.checkpoint.path, first.entry.key, entry.key)
  end
  return first.value
end

---@param load dtlua.checkpoint.Load
local function has_keys_under(load, key)
  if not load.tables then
    load.tables = {}
    for _, entry in ipairs(load.checkpoint.entries) do
      for _, outer in ipairs(select(2, text.split(entry.key)) or {}) do
        load.tables[outer] = true
      end
    end
  end
  return load.tables[key]
end

---@param load dtlua.checkpoint.Load
local function match_value(load, leaf, entry)
  if not entry then
    if leaf.type ~= "table" or not has_keys_under(load, leaf.key) then table.insert(load.missing, leaf.key) end
  elseif not (leaf.type == "table" and entry.type == "table") then
    plan_value(load, leaf.holder, leaf.field, entry)
  end
end

---One of a tied tensor's keys is enough.
---@param load dtlua.checkpoint.Load
---@param sources table<any, dtlua.checkpoint.Entry> by tensor or deferred slot
local function match_tensor(load, sources, target, entry)
  local first = sources[target]
  if first and first.stored ~= entry.stored and load.strict then
    errors.raise(OP, '"%s": %s and %s are one tensor in the state, but were saved as two; {strict = false} loads '
      .. "the first", load.checkpoint.path, first.key, entry.key)
  end
  sources[target] = first or entry
end

local function target_of(leaf)
  return leaf.tensor or leaf.slot and (leaf.slot.tensor or leaf.slot)
end

---@param load dtlua.checkpoint.Load
---@return table<any, dtlua.checkpoint.Entry> sources
local function match_leaves(load)
  local sources = {}
  for _, leaf in ipairs(load.flat.leaves) do
    local entry = load.checkpoint.by_key[leaf.key]
    if entry then
      check_kind(load, leaf, entry)
      load.marks[entry.index], load.marks[entry.stored.index] = TAKEN, TAKEN
    end
    if leaf.type then
      match_value(load, leaf, entry)
    elseif entry then
      match_tensor(load, sources, target_of(leaf), entry)
    end
  end
  for _, leaf in ipairs(load.flat.leaves) do
    if not leaf.type and not sources[target_of(leaf)] then table.insert(load.missing, leaf.key) end
  end
  table.sort(load.missing)
  return sources
end

---@param load dtlua.checkpoint.Load
local function bind_tensors(load, sources)
  local targets = {}
  for target in unordered(sources) do
    targets[#targets + 1] = target
  end
  table.sort(targets, function(a, b) return sources[a].index < sources[b].index end)
  local op = ('%s: "%s"'):format(OP, load.checkpoint.path)
  for _, target in ipairs(targets) do
    local tensor = handles.is_tensor(target) and target or target:make_blank()
    if not rawequal(tensor, target) then table.insert(load.blanks, { slot = target, tensor = tensor }) end
    native.check(C.dt_checkpoint_bind(load.checkpoint.pointer, sources[target].index, handles.of(OP, tensor)), op)
    if tensor.mesh then table.insert(load.spread, { mesh = tensor.mesh, entry = sources[target] }) end
  end
end

---The mark of an entry that no leaf asks for.
---@param flat dtlua.checkpoint.Flat
local function mark_of(flat, entry)
  if entry.type == "table" and flat.nodes[entry.key] then return TAKEN end
  local _, keys = text.split(entry.key)
  if not keys then return UNEXPECTED end
  if flat.has_parts and flat.nodes[keys[1]] == nil then return SKIPPED end
  for _, outer in ipairs(keys) do
    if flat.skipped[outer] then return SKIPPED end
  end
  local depth = #keys
  while depth > 0 and flat.nodes[keys[depth]] == nil do
    depth = depth - 1
  end
  local holder = depth < #keys and flat.nodes[keys[depth]]
  if holder and entry.type then return ADDABLE end
  return state_dict.is_collected[holder] and SKIPPED or UNEXPECTED -- an optimizer has some fields only at times
end

---@param load dtlua.checkpoint.Load
local function match(load, state)
  local checkpoint = load.checkpoint
  load.flat = flatten(OP, state)
  local keys, tensors = owners.index(load.flat)
  load.finish_optimizers = fit_optimizers(load.flat, checkpoint, keys, tensors)
  local sources = match_leaves(load)
  if load.strict and #load.missing > 0 then
    errors.raise(OP, '"%s" has no %s; {strict = false} loads the keys that match', checkpoint.path,
      list_keys(load.missing))
  end
  for _, note in ipairs(owners.check(load.flat, checkpoint, keys, tensors)) do
    load.marks[note.index] = TAKEN
  end
  bind_tensors(load, sources)
  for _, entry in ipairs(checkpoint.entries) do
    if load.marks[entry.index] ~= TAKEN then load.marks[entry.index] = mark_of(load.flat, entry) end
  end
end

---@param load dtlua.checkpoint.Load
---@return ffi.cdata* marks those of each rank in turn
local function gather_marks(load)
  local count, ranks = #load.checkpoint.entries, C.dt_world_size()
  local all = ffi.new("uint8_t[?]", count * ranks)
  native.check(C.dt_all_gather_bytes(OP, load.marks, count, all), OP)
  return all
end

---A tensor that only some ranks of its mesh ask for would be partly loaded.
---@param load dtlua.checkpoint.Load
local function check_members(load, all)
  local count = #load.checkpoint.entries
  for _, tensor in ipairs(load.spread) do
    for _, rank in ipairs(tensor.mesh.ranks) do
      if all[rank * count + tensor.entry.stored.index] ~= TAKEN then
        errors.raise(OP, "%s lies on %s, but rank %d has no piece of it in its state", tensor.entry.key,
          tostring(tensor.mesh), rank)
      end
    end
  end
end

---Plans to put a value in the state, with any tables on the way to it.
---@param load dtlua.checkpoint.Load
local function add_value(load, entry)
  local fields, keys = text.split(entry.key)
  ---@cast fields -nil
  ---@cast keys -nil
  local nodes = load.flat.nodes
  for depth = 1, #keys do
    if not nodes[keys[depth]] then
      local source = depth < #keys and { key = keys[depth], type = "table", text = "{}" } or entry
      local value = plan_value(load, nodes[keys[depth - 1]], fields[depth], source)
      if type(value) ~= "table" then return end
      nodes[keys[depth]] = value
    end
  end
end

---Deals with the entries that no rank has asked for.
---@param load dtlua.checkpoint.Load
---@return string[] unexpected
local function find_unexpected(load, marks)
  check_members(load, marks)
  local count = #load.checkpoint.entries
  for i = count, count * C.dt_world_size() - 1 do -- leaves the highest in rank 0's place
    marks[i % count] = math.max(marks[i % count], marks[i])
  end
  local left, refused = {}, {}
  for _, entry in ipairs(load.checkpoint.entries) do
    local mark = math.max(marks[entry.index], marks[entry.stored.index])
    if mark == ADDABLE and load.marks[entry.index] == ADDABLE then add_value(load, entry) end
    if mark <= UNEXPECTED then table.insert(left, entry.key) end
    if mark == UNEXPECTED then table.insert(refused, entry.key) end
  end
  if load.strict and #refused > 0 then
    errors.raise(OP, '"%s" has %s, for which the state has no place; {strict = false} loads the keys that match',
      load.checkpoint.path, list_keys(refused))
  end
  return left
end

---Swaps the planned values with the state's, so a second call takes them back.
---@param load dtlua.checkpoint.Load
local function swap_values(load)
  for _, change in ipairs(load.values) do
    change.holder[change.field], change.value = change.value, change.holder[change.field]
  end
end

---@param load dtlua.checkpoint.Load
---@param consequence string of a failure
local function restore_objects(load, consequence)
  for _, object in ipairs(load.flat.objects) do
    local ok, failure = pcall(object.restore)
    if not ok then
      local reason = tostring(failure):gsub("^[^\n]-:%d+: ", "")
      errors.raise(OP, '"%s": %s: %s%s', load.checkpoint.path, object.key, reason, consequence)
    end
  end
end

---@param load dtlua.checkpoint.Load
local function set_values(load)
  swap_values(load)
  local ok, failure = errors.attempt(together, OP, restore_objects, load, "")
  if not ok then
    swap_values(load)
    for _, object in ipairs(load.flat.objects) do
      pcall(object.restore) -- one that refuses everything has not changed
    end
    errors.rethrow(ok, failure)
  end
end

---@param checkpoint dtlua.checkpoint.Stored
---@param state any
---@param strict boolean
---@return string[] missing
---@return string[] unexpected
return function(checkpoint, state, strict)
  local load = {
    checkpoint = checkpoint, strict = strict, missing = {}, values = {}, planned = {}, spread = {}, blanks = {},
    marks = ffi.new("uint8_t[?]", #checkpoint.entries),
  }
  together(OP, match, load, state)
  local unexpected = together(OP, find_unexpected, load, gather_marks(load))
  native.check(C.dt_checkpoint_check(checkpoint.pointer), OP)

  set_values(load)
  native.check(C.dt_checkpoint_restore(checkpoint.pointer), OP)
  for _, blank in ipairs(load.blanks) do
    blank.slot:replace(blank.tensor)
  end
  load.finish_optimizers()
  -- Again, for objects whose state_dict gave copies of their tensors.
  together(OP, restore_objects, load, "; this came after the tensors were written, so the state is partly loaded")
  return load.missing, unexpected
end
