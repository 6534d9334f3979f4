-- Which parameter each entry of an optimizer's state belongs to.
--
-- Modules load by name, but optimizers by position. So a checkpoint notes the key of each entry's parameter, or
-- parameters of one shape in another order would get each other's moments.

local errors = require "dtlua.errors"
local text = require "dtlua.checkpoint.text"

local owners = {}

---@param flat dtlua.checkpoint.Flat
---@return table<dt.Tensor, string> keys the first of each tensor, preferring a module's
---@return table<string, dt.Tensor> tensors
local function index(flat)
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
  local keys = index(flat)
  for _, owned in ipairs(flat.owned) do
    if keys[owned.parameter] then
      local kind, stored = text.of_value(keys[owned.parameter])
      table.insert(flat.leaves, { key = owned.key, type = kind, text = stored })
    end
  end
end

---Fails if an entry was saved for one of the state's tensors, and now belongs to another.
---@param flat dtlua.checkpoint.Flat
---@param checkpoint dtlua.checkpoint.Stored
---@return dtlua.checkpoint.Entry[] notes those that it has dealt with
function owners.check(flat, checkpoint)
  local keys, tensors = index(flat)
  local notes = {}
  for _, owned in ipairs(flat.owned) do
    local note = checkpoint.by_key[owned.key]
    local saved = note and note.type == "string" and text.to_value(note.type, note.text)
    if tensors[saved] and keys[owned.parameter] and not rawequal(tensors[saved], owned.parameter) then
      errors.raise(flat.op, '"%s": %s was saved as %s, but is now %s; give the optimizer its parameters in the order '
        .. "that they had", checkpoint.path, owned.key, saved, keys[owned.parameter])
    end
    notes[#notes + 1] = saved and note or nil
  end
  return notes
end

return owners
