-- Holding a unit of fully sharded parameters gathered. The first hold starts the gather, and the last release frees
-- the memory, though views or the tape still refer to it. Backward holds the unit again.

local autograd = require "dtlua.autograd"
local ffi = require "ffi"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local tracing = require "dtlua.capture.tracing"

local C = native.C
local OP = "gather"

---@class dtlua.parallel.Hold
---@field unit dtlua.parallel.Unit
---@field handle dt.Tensor? names the runtime's unit; nil if there is nothing to gather
---@field notes dtlua.Notes? of the program that was being recorded, which can use no other's gathers
---@field members table<dtlua.nn.Slot, {index: integer, source: dt.Tensor, whole: dt.Tensor?, recorded: boolean?}>
---@field unread integer how many of those have not been read
local Hold = {}
Hold.__index = Hold

---@param hold dtlua.parallel.Hold?
local function usable(hold)
  return hold and hold.notes == tracing.notes and hold.handle or nil
end

-- A tied replica has a tensor only during a pipeline's step.
local function list_members(unit)
  local members, list, count = {}, ffi.new("dt_sharded_parameter[?]", #unit), 0
  for _, slot in ipairs(unit) do
    local source, sharding = slot.tensor, slot.sharding
    if source and handles.version(source) and source.mesh == unit.mesh then
      list[count].tensor, list[count].axes, list[count].dtype = handles.of(OP, source), sharding.mask, sharding.code
      members[slot], count = {index = count, source = source}, count + 1
    end
  end
  return members, list, count
end

---Starts gathering a unit, unless it is gathered. Nothing waits for that until a parameter is used.
---@param unit dtlua.parallel.Unit
---@return dtlua.parallel.Hold
function Hold.new(unit)
  local members, list, count = list_members(unit)
  local self = setmetatable({unit = unit, members = members, unread = count, notes = tracing.notes}, Hold)
  if count == 0 then return self end
  local latest = unit.latest
  local earlier = usable(latest) or usable(unit.in_use)
  self.handle = handles.keep(handles.make(OP, C.dt_hold_unit, list, count, earlier and handles.of(OP, earlier) or 0,
    unit.stays or false))
  if latest and not latest.members then handles.free(latest.handle) end
  unit.latest = self
  return self
end

---Whether it has the slot's present tensor.
---@param slot dtlua.nn.Slot
---@return boolean
function Hold:has(slot)
  local member = self.members[slot]
  return member ~= nil and rawequal(member.source, slot.tensor) and self.notes == tracing.notes
end

---The gathered parameter. The tape gets its node only here, so backward reaches the leaf soon after its first user.
---@param slot dtlua.nn.Slot
---@return dt.Tensor
function Hold:read(slot)
  local member, recording = self.members[slot], autograd.is_recording()
  self.unread = self.unread - (member.whole and 0 or 1)
  if not member.whole or (recording and not member.recorded) then
    member.whole = handles.keep(handles.make(OP, C.dt_unshard, handles.of(OP, member.source),
      handles.of(OP, self.handle), member.index, self.unit.number, slot.sharding.reduce_code))
    member.recorded = recording
  end
  return member.whole
end

---The latest hold of a unit that stays gathered keeps its handle, for the next one.
function Hold:release()
  local unit, handle = self.unit, self.handle
  self.members = nil
  if not handle then return end
  native.check(C.dt_release_unit(handles.of(OP, handle)), OP)
  if unit.latest == self and unit.stays then return end
  if unit.latest == self then unit.latest = nil end
  handles.free(handle)
end

return Hold
