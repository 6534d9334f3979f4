-- The values that some places had, as one flat list: to compare with the present, and to put back.

local edits = require "dtlua.capture.edits"
local next = require "dtlua.base.next"
local places = require "dtlua.capture.places"
local unordered = require "dtlua.base.unordered"
local unrolled = require "dtlua.base.unrolled"

local each, ceil, min = unrolled.each, math.ceil, math.min

---@class dtlua.Entry
---@field place dtlua.Place
---@field owner any
---@field key any
---@field value any what it held when it was first noted
---@field parent? dtlua.Entry|string what led to the owner, for messages

---@class dtlua.Change
---@field entry dtlua.Entry
---@field value any

---@class dtlua.Snapshot
---@field entries dtlua.Entry[]
---@field in_modules dtlua.Entry[] those of them that change only when edits.count does
---@field elsewhere dtlua.Entry[] the others
---@field edits? integer that count, when all of `in_modules` last had their values
---@field index table<dtlua.Place, table<any, table<any, dtlua.Entry>>> by kind, owner and key
---@field tables {owner: table, size: integer, parent: any}[] those to which no key may be added either
local Snapshot = {}
Snapshot.__index = Snapshot

---@return dtlua.Snapshot
function Snapshot.new()
  return setmetatable({ entries = {}, in_modules = {}, elsewhere = {}, index = {}, tables = {} }, Snapshot)
end

local function inner(outer, key)
  local found = outer[key]
  if not found then
    found = {}
    outer[key] = found
  end
  return found
end

---The entry of a place, which gets the present value unless it has one.
---@param place dtlua.Place
---@param parent? dtlua.Entry|string
---@return dtlua.Entry
function Snapshot:note(place, owner, key, parent)
  local by_key = inner(inner(self.index, place), owner)
  local entry = by_key[key]
  if not entry then
    entry = { place = place, owner = owner, key = key, value = place.read(owner, key), parent = parent }
    by_key[key], self.entries[#self.entries + 1] = entry, entry
    table.insert(place.in_module and self.in_modules or self.elsewhere, entry)
  end
  return entry
end

---Notes all fields of a table, and that it has no others.
---@param owner table
---@param parent? dtlua.Entry|string
---@param limit integer of the snapshot's entries
---@return table<any, dtlua.Entry>? entries nil if they are too many
function Snapshot:note_table(owner, parent, limit)
  local room = limit - #self.entries
  for _ in unordered(owner) do
    room = room - 1
    if room < 0 then
      return nil
    end
  end
  for key in unordered(owner) do
    self:note(places.field, owner, key, parent)
  end
  local entries, size = inner(inner(self.index, places.field), owner), 0
  for _, entry in unordered(entries) do
    size = size + (type(entry.value) == "nil" and 0 or 1)
  end
  table.insert(self.tables, { owner = owner, size = size, parent = parent })
  return entries
end

---Two numbers are the same only if no op can tell them apart.
---@param entry dtlua.Entry
local function has_value(entry, value)
  local old = entry.value
  if type(old) == "number" and type(value) == "number" then
    return old == value and (old ~= 0 or 1 / old == 1 / value) or old ~= old and value ~= value
  end
  return rawequal(old, value) or entry.place.same ~= nil and entry.place.same(old, value)
end

local function has_changed(i, entries, skipped)
  local entry = entries[skipped + i]
  return not has_value(entry, entry.place.read(entry.owner, entry.key))
end

local function has_changed_among_four(i, entries)
  return each(min(#entries - 4 * (i - 1), 4), has_changed, entries, 4 * (i - 1))
end

---For up to 16 entries this is straight code.
local function has_any_changed(entries)
  return each(ceil(#entries / 4), has_changed_among_four, entries)
end

local function next_key(_, key, owner)
  return (next(owner, key))
end

local function has_grown(i, tables)
  local whole = tables[i]
  return type(unrolled.fold(whole.size + 1, next_key, nil, whole.owner)) ~= "nil"
end

---Whether every place has its value.
---@return boolean
function Snapshot:holds()
  if self.edits ~= edits.count and has_any_changed(self.in_modules) then
    return false
  end
  self.edits = edits.count
  return not (has_any_changed(self.elsewhere) or each(#self.tables, has_grown, self.tables))
end

---The places that have other values, with those.
---@return dtlua.Change[]
function Snapshot:changes()
  for _, whole in ipairs(self.tables) do
    local entries = self.index[places.field][whole.owner]
    for key in unordered(whole.owner) do
      if not entries[key] then
        self:note(places.field, whole.owner, key, whole.parent).value = nil
      end
    end
  end
  local changes = {}
  for _, entry in ipairs(self.entries) do
    local value = entry.place.read(entry.owner, entry.key)
    if not has_value(entry, value) then
      changes[#changes + 1] = { entry = entry, value = value }
    end
  end
  return changes
end

---@param entry dtlua.Entry
local function write(entry, value)
  if entry.place.in_module then edits.note() end
  entry.place.write(entry.owner, entry.key, value)
end

local function apply_one(i, changes)
  write(changes[i].entry, changes[i].value)
end

---Gives places the values that `changes` found.
---@param changes dtlua.Change[]
function Snapshot.apply(changes)
  each(#changes, apply_one, changes)
end

---Gives every place its noted value. Where two overlap, the one that was noted first wins.
---@return dtlua.Change[] undone
function Snapshot:restore()
  local changes = self:changes()
  for i = #changes, 1, -1 do
    write(changes[i].entry, changes[i].entry.value)
  end
  return changes
end

local LONGEST_PATH = 6

---A place as the user would write it, such as "config.scales[2]".
---@param entry? dtlua.Entry|string
---@param depth? integer
---@return string?
function Snapshot.name(entry, depth)
  if type(entry) ~= "table" then
    return entry --[[@as string?]]
  end
  depth = depth or 1
  return entry.place.name(entry.key, depth < LONGEST_PATH and Snapshot.name(entry.parent, depth + 1) or nil)
end

return Snapshot
