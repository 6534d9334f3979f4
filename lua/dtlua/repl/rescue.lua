-- `:rescue`: makes state usable again after the ranks have changed it unequally, and says what that took.
--
-- Every rank gets every rank's description of the state, so all decide alike, and nothing changes if they refuse.

local buffer = require "string.buffer"
local ffi = require "ffi"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local flatten = require "dtlua.io.checkpoint.flatten"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local replies = require "dtlua.repl.replies"
local unordered = require "dtlua.base.unordered"
local variables = require "dtlua.repl.variables"

local C = native.C
local OP = ":rescue"
local MOST_LISTED = 3

---What one rank tells the others about a distributed tensor or a Lua value.
---@class dtlua.repl.Item
---@field key string
---@field text string what the ranks compare: a tensor's identity, or the value
---@field value? any
---@field layout? string of a tensor, as are the rest
---@field ranks? integer[]
---@field is_sharded? boolean
---@field is_partial? boolean
---@field is_lost? boolean

local function tensor_of(leaf)
  return leaf.tensor or leaf.slot and leaf.slot.tensor and leaf.slot:get()
end

---@return dtlua.repl.Item
local function describe_tensor(key, x)
  local identity = ffi.new "uint64_t[1]"
  native.check(C.dt_get_identity(handles.of(OP, x), identity), OP)
  local item = {
    key = key, text = tostring(identity[0]), ranks = { unpack(x.mesh.ranks) },
    layout = ("%s %s %s"):format(x.dtype, tostring(x.shape), tostring(x.placements)),
    is_lost = C.dt_wait(handles.of(OP, x)) ~= 0,
  }
  for axis, placement in ipairs(x.placements) do
    if x.mesh.shape[axis] > 1 and placement ~= dt.Replicate() then
      item[placement.kind == "Partial" and "is_partial" or "is_sharded"] = true
    end
  end
  return item
end

---Both results go by the key and, for a tensor, its mesh, since groups of ranks may each have their own.
---@return table<string, dtlua.repl.Item> items
---@return table<string, dtlua.checkpoint.Leaf> leaves
local function describe(flat)
  local items, leaves = {}, {}
  for _, leaf in ipairs(flat.leaves) do
    local x, id = tensor_of(leaf), leaf.key
    if x and x.mesh and x.mesh:coordinate() then
      id = id .. " on " .. table.concat(x.mesh.ranks, ",")
      items[id] = describe_tensor(leaf.key, x)
    elseif leaf.holder and leaf.type ~= "table" then
      items[id] = { key = leaf.key, text = leaf.text, value = leaf.holder[leaf.field] }
    end
    leaves[id] = leaf
  end
  return items, leaves
end

---@return table[] tables every rank's, from 1
local function all_gather(own)
  local bytes, count = buffer.encode(own), dt.world_size()
  local sizes, most = ffi.new("double[?]", count), 0
  native.check(C.dt_all_gather_bytes(OP, ffi.new("double[1]", #bytes), 8, sizes), OP)
  for rank = 0, count - 1 do
    most = math.max(most, sizes[rank])
  end
  local all, tables = ffi.new("char[?]", count * most), {}
  native.check(C.dt_all_gather_bytes(OP, bytes .. ("\0"):rep(most - #bytes), most, all), OP)
  for rank = 0, count - 1 do
    tables[rank + 1] = buffer.decode(ffi.string(all + rank * most, sizes[rank]))
  end
  return tables
end

---@param first dtlua.repl.Item
local function check_tensor(all, id, first, differs)
  for _, rank in ipairs(first.ranks) do
    local item = all[rank + 1][id]
    local problem = not item and ("rank %d does not have it"):format(rank)
      or item.layout ~= first.layout and ("it is both %s and, on rank %d, %s"):format(first.layout, rank, item.layout)
      or item.is_lost and ("rank %d lost its values when a transfer was cut short"):format(rank)
      or differs and item.is_partial and "it is Partial, and terms from different steps add up to nothing useful"
    if problem then
      errors.raise(OP, "cannot rescue %s: %s. Make it again, or leave it out; nothing was changed", item and item.key
        or first.key, problem)
    end
  end
end

---What the ranks have unequally, in one order on all of them. `first` is the item of the lowest rank that has one.
---@return {id: string, first: dtlua.repl.Item, texts: string}[]
local function find_differences(all)
  local ids, firsts, differences = {}, {}, {}
  for _, items in ipairs(all) do
    for id, item in unordered(items) do
      if not firsts[id] then ids[#ids + 1], firsts[id] = id, item end
    end
  end
  table.sort(ids)
  for _, id in ipairs(ids) do
    local first, texts, differs = firsts[id], { id }, false
    for _, items in ipairs(all) do
      texts[#texts + 1] = items[id] and items[id].text
      differs = differs or items[id] ~= nil and items[id].text ~= first.text
    end
    if first.layout then check_tensor(all, id, first, differs) end
    differences[#differences + 1] = differs and { id = id, first = first, texts = table.concat(texts, " ") } or nil
  end
  return differences
end

---Gives all replicas the values of the first, one mesh axis at a time.
local function copy_first_replica(x)
  local piece = x:to_local()
  for axis, placement in ipairs(x.placements) do
    if placement == dt.Replicate() and x.mesh.shape[axis] > 1 then
      piece:copy_(dt.distribute_tensor(piece, x.mesh:sub(axis - 1), { placement }):to_local())
    end
  end
end

local function repair(flat, leaves, differences)
  local has_values = false
  for _, difference in ipairs(differences) do
    local leaf, first = leaves[difference.id], difference.first
    has_values = has_values or not first.layout
    if leaf and first.layout then
      local x = tensor_of(leaf)
      dt.scope(dt.no_grad, copy_first_replica, x)
      native.check(C.dt_reset_identity(handles.of(OP, x), difference.texts, #difference.texts), OP)
    elseif leaf and leaf.holder then
      leaf.holder[leaf.field] = first.value
    end
  end
  for _, object in ipairs(has_values and flat.objects or {}) do
    object.restore()
  end
  for _, leaf in ipairs(flat.leaves) do
    local x = tensor_of(leaf)
    if x and x.requires_grad and x.is_leaf then x.grad = nil end
  end
end

local function list(names)
  local text = table.concat(names, ", ", 1, math.min(#names, MOST_LISTED))
  return #names > MOST_LISTED and ("%s and %d more"):format(text, #names - MOST_LISTED) or text
end

---Values that differ in the same way, such as the steps of all parameters, share a line.
local function report(all, differences)
  local actions, names = {}, {}
  for _, difference in ipairs(differences) do
    local first, action = difference.first, "Took the first replica's values for"
    if first.is_sharded then
      action = "Kept each shard from its first holder, so parts may be from different steps, in"
    elseif not first.layout then
      local found = replies.by_rank(all, function(items)
        return items[difference.id] and tostring(items[difference.id].value)
      end)
      action = ("Took %s (%s) for"):format(tostring(first.value), found)
    end
    if not names[action] then actions[#actions + 1], names[action] = action, {} end
    table.insert(names[action], first.key)
  end
  local lines = { #actions == 0 and "The ranks agree on these distributed tensors and values." or nil }
  for _, action in ipairs(actions) do
    lines[#lines + 1] = action .. " " .. list(names[action]) .. "."
  end
  return table.concat(lines, "\n") .. "\nDropped any gradients. Plain tensors stay each rank's own."
end

---@param names string[] of the session's variables
---@return string report the same on all ranks
return function(names)
  local state = {}
  for _, name in ipairs(names) do
    state[name] = variables.environment[name]
    if type(state[name]) == "nil" then errors.raise(OP, "there is no variable %s", name) end
  end
  local flat = flatten(OP, state)
  local items, leaves = describe(flat)
  local all = all_gather(items)
  local differences = find_differences(all)
  repair(flat, leaves, differences)
  for _, name in ipairs(names) do
    variables.environment[name] = state[name]
  end
  return report(all, differences)
end
