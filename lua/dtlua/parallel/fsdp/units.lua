-- Dividing the parameters of one call of fully_shard into units, each of which is gathered by one collective.
--
-- A module is one unit, unless it holds blocks, has no forward, or is much of a whole model. Then each block is a unit,
-- and so is each run of the other children, such as a final norm and the head after it.

local ModuleList = require("dtlua.nn.containers").ModuleList
local fields = require "dtlua.nn.fields"
local unordered = require "dtlua.base.unordered"

local units = {}

local MOST_ALIKE = 4 -- more layers in a list, or modules of one class, are blocks, and not the parts of one
local LEAST_PARTS = 4 -- of a whole model
local SMALL = 2 ^ 18 -- elements, which are not worth dividing
local LONGEST_RUN = 2 ^ 22 -- elements; beyond that, one latency more costs less than the memory

---@class dtlua.parallel.Unit
---@field [integer] dtlua.nn.Slot
---@field mesh dt.Mesh
---@field number integer differs from that of any other unit
---@field is_block boolean? whether it is all of one module
---@field stays boolean? whether it stays gathered after forward
---@field in_use dtlua.parallel.Hold? by a running module
---@field latest dtlua.parallel.Hold? until that is released, unless the unit stays

---A module, as one call of fully_shard sees it.
---@class dtlua.parallel.Outline
---@field state dtlua.nn.State
---@field slots dtlua.nn.Slot[] its own parameters that the call shards
---@field children dtlua.parallel.Outline[] those that hold any parameters
---@field size integer the elements that the call shards in its tree
---@field has_parameters boolean
---@field is_block boolean? whether it is an entry of a list of blocks, or one of many like it
---@field has_blocks boolean whether there is a block below it

local made = 0

local function size_of(slot)
  local size = 1
  for _, length in ipairs(slot:metadata().shape) do
    size = size * length
  end
  return size
end

local function is_block_list(node)
  local class = node.state.class
  while class and class ~= ModuleList do
    class = debug.getmetatable(class).__index
  end
  for _, child in ipairs(class and node.children or {}) do
    if child.children[1] or #node.children > MOST_ALIKE then return true end
  end
  return false
end

local function mark_blocks(node)
  local is_list, alike = is_block_list(node), {}
  for _, child in ipairs(node.children) do
    alike[child.state.class] = (alike[child.state.class] or 0) + (child.children[1] and 1 or 0)
  end
  for _, child in ipairs(node.children) do
    child.is_block = is_list or alike[child.state.class] > MOST_ALIKE
    node.has_blocks = node.has_blocks or child.has_blocks or child.is_block
  end
end

---@param members table<dtlua.nn.Slot, dtlua.nn.Slot> for each field's slot, what the call has sharded
---@return dtlua.parallel.Outline
local function outline(state, members, seen)
  local node = {state = state, slots = {}, children = {}, size = 0, has_parameters = false, has_blocks = false}
  seen[state] = true
  for _, field in ipairs(state.fields) do
    local child_state = field.kind == "module" and fields.find_state(state.values[field.name])
    local child = child_state and not seen[child_state] and outline(child_state, members, seen)
    if child and child.has_parameters then
      table.insert(node.children, child)
      node.size = node.size + child.size
    elseif field.kind == "parameter" and members[field.slot] then
      table.insert(node.slots, members[field.slot])
      node.size = node.size + size_of(field.slot)
    end
    node.has_parameters = node.has_parameters or field.kind == "parameter" or node.children[1] ~= nil
  end
  mark_blocks(node)
  return node
end

---Modules whose parameters are one unit. It is held until `scope` returns, or until one of the `siblings` does after
---all of it has been read. A sibling that is alone need not have read it all.
---@class dtlua.parallel.Run
---@field [integer] dtlua.nn.Slot
---@field size integer
---@field scope dtlua.nn.State?
---@field siblings dtlua.nn.State[] none if the unit is the scope or its own parameters
---@field is_block boolean?

local function add_slots(run, node, with_children)
  for _, slot in ipairs(node.slots) do
    table.insert(run, slot)
  end
  for _, child in ipairs(with_children and node.children or {}) do
    add_slots(run, child, true)
  end
  return run
end

local function is_callable(state)
  return (state.values.forward or state.class.forward) ~= nil
end

local function is_divided(node, limit)
  return node.has_blocks or node.size > limit or not is_callable(node.state)
end

---@param scope dtlua.nn.State? the nearest module above that has a forward
local function divide(node, limit, scope, runs)
  local is_block = not is_divided(node, limit)
  scope = is_callable(node.state) and node.state or scope
  table.insert(runs, add_slots({scope = scope, siblings = {}, is_block = is_block}, node, is_block))
  local run
  for _, child in ipairs(is_block and {} or node.children) do
    if child.is_block or is_divided(child, limit) or child.size == 0 or not scope then
      divide(child, child.is_block and math.huge or limit, scope, runs)
      run = nil
    else
      if not run or run.size + child.size > math.min(limit, LONGEST_RUN) then
        run = {scope = scope, siblings = {}, size = 0}
        table.insert(runs, run)
      end
      run.size = run.size + child.size
      table.insert(run.siblings, child.state)
      add_slots(run, child, true)
    end
  end
  return runs
end

local function new_unit(slot)
  made = made + 1
  return {mesh = slot.sharding.mesh, number = made, stays = slot.sharding.stays}
end

local function add(unit, slot)
  table.insert(unit, slot)
  slot.sharding.unit = unit
end

---@param run dtlua.parallel.Run
local function attach(unit, run)
  unit.is_block = run.is_block
  if run.scope then run.scope.sharded.scope_of[unit] = true end
  for _, sibling in ipairs(run.siblings) do
    sibling.sharded.part_of, sibling.sharded.scope_of[unit] = unit, #run.siblings == 1 or nil
  end
end

---Gives each member's sharding a unit. A parameter that several runs share is a unit alone.
---@param root dtlua.nn.State
---@param members table<dtlua.nn.Slot, dtlua.nn.Slot> for each field's slot, what the call has sharded
function units.assign(root, members)
  local node = outline(root, members, {})
  local runs = divide(node, root.parents and math.huge or math.max(SMALL, node.size / LEAST_PARTS), nil, {})
  local run_of = {}
  for _, run in ipairs(runs) do
    for _, slot in ipairs(run) do
      run_of[slot] = (run_of[slot] == nil or run_of[slot] == run) and run
    end
  end
  for _, run in ipairs(runs) do
    local unit
    for _, slot in ipairs(run) do
      if run_of[slot] then
        unit, run_of[slot] = unit or new_unit(slot), nil
        add(unit, slot)
      end
    end
    if unit then attach(unit, run) end
  end
  for slot in unordered(run_of) do
    add(new_unit(slot), slot)
  end
end

---The blocks of a tree on a mesh, in the order of their fields.
---@param root dtlua.nn.State
---@param mesh dt.Mesh
---@return dtlua.parallel.Unit[]
function units.blocks(root, mesh)
  local list, seen = {}, {}
  fields.walk("fully_shard", root.module, function(_, _, state)
    for _, field in ipairs(state.fields) do
      local unit = field.slot and field.slot.sharding and field.slot.sharding.unit
      if unit and unit.is_block and unit.mesh == mesh and not seen[unit] then
        table.insert(list, unit)
        seen[unit] = true
      end
    end
  end)
  return list
end

return units
