-- Which parameter each entry of an optimizer's state belongs to.
--
-- Modules load by name, but optimizers by position. So a checkpoint notes the key of each entry's parameter, or
-- parameters of one shape in another order would get each other's moments. The notes also let an optimizer with
-- more or fewer of a model's parameters find its own entries.

local errors = require "dtlua.base.errors"
local parameter_of = require("dtlua.optim.state_dict").parameter_of
local text = require "dtlua.io.checkpoint.text"

local owners = {}

---@param flat dtlua.checkpoint.Flat
---@return table<dt.Tensor, string> keys the first of each tensor, preferring a module's
---@return table<string, dt.Tensor> tensors
function owners.index(flat)
  local keys, tensors = {}, {}
  for _, in_module in ipairs { true, false } do
    for _, leaf in ipairs(flat.leaves) do
      local tensor = leaf.slot and leaf.slot.tensor or not in_module and leaf.tensor
      if tensor then keys[tensor], tensors[leaf.key] = keys[tensor] or leaf.key, tensor end
    end
  end
  return keys, tensors
end

---Adds a leaf for each entry whose parameter is in the state too.
---@param flat dtlua.checkpoint.Flat
function owners.note(flat)
  local keys = owners.index(flat)
  for _, owned in ipairs(flat.owned) do
    if keys[owned.parameter] then
      local kind, stored = text.of_value(keys[owned.parameter])
      table.insert(flat.leaves, { key = owned.key, type = kind, text = stored })
    end
  end
end

---@param note dtlua.checkpoint.Entry?
---@return string? key
local function read_note(note)
  return note and note.type == "string" and text.to_value(note.type, note.text) or nil
end

---The saved entries' positions by parameter, and their number; or nil unless each names one of the state's tensors.
local function find_saved(saved, list_key, tensors)
  local position_of, count = {}, 0
  while saved[text.join(text.join(list_key, count + 1), "step")] do
    count = count + 1
    local parameter = tensors[read_note(saved[text.join(text.join(list_key, count), "parameter")])]
    if not parameter or position_of[parameter] then return nil end
    position_of[parameter] = count
  end
  return position_of, count
end

local function match_by_name(position_of, count, entries, keys)
  local positions, left_out, last = {}, {}, 0
  local function leave_out_until(position)
    for skipped = last + 1, position - 1 do
      table.insert(left_out, skipped)
    end
    last = position
  end
  for i, entry in ipairs(entries) do
    local position = position_of[parameter_of[entry]]
    if not keys[parameter_of[entry]] or position and position < last then return nil end
    if position then leave_out_until(position) end
    positions[i] = position
  end
  leave_out_until(count + 1)
  return positions, left_out
end

---Pairs an optimizer's entries with the saved ones: by name if all have one and the order agrees, or else by position.
---@param saved table<string, dtlua.checkpoint.Entry>
---@param list_key string of the optimizer's `state`
---@param entries table[]
---@param keys table<dt.Tensor, string>
---@param tensors table<string, dt.Tensor>
---@return table<integer, integer> positions in the checkpoint; none for an entry that it lacks
---@return integer[] left_out the saved positions that no entry takes
function owners.match(saved, list_key, entries, keys, tensors)
  local position_of, count = find_saved(saved, list_key, tensors)
  if position_of then
    local positions, left_out = match_by_name(position_of, count, entries, keys)
    if positions and left_out then return positions, left_out end
  end
  local positions = {}
  for i in ipairs(entries) do
    positions[i] = i
  end
  return positions, {}
end

---Fails if an entry was saved for one of the state's tensors, and now belongs to another.
---@param flat dtlua.checkpoint.Flat
---@param checkpoint dtlua.checkpoint.Stored
---@param keys table<dt.Tensor, string>
---@param tensors table<string, dt.Tensor>
---@return dtlua.checkpoint.Entry[] notes those that it has dealt with
function owners.check(flat, checkpoint, keys, tensors)
  local notes = {}
  for _, owned in ipairs(flat.owned) do
    local note = checkpoint.by_key[owned.key]
    local saved = read_note(note)
    if tensors[saved] and keys[owned.parameter] and not rawequal(tensors[saved], owned.parameter) then
      errors.raise(flat.op, '"%s": %s was saved as %s, but is now %s; give the optimizer its parameters in the order '
        .. "that they had", checkpoint.path, owned.key, saved, keys[owned.parameter])
    end
    notes[#notes + 1] = saved and note or nil
  end
  return notes
end

return owners
