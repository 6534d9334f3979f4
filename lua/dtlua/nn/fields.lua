-- The ordered fields of a module: what assigning to one means, and walks over a tree of modules.

local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local conform = require "dtlua.nn.conform"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local edits = require "dtlua.capture.edits"
local errors = require "dtlua.base.errors"
local tracing = require "dtlua.capture.tracing"
local strays = require "dtlua.nn.strays"
local unordered = require "dtlua.base.unordered"

---@class dtlua.nn.Field
---@field name string
---@field kind "parameter"|"buffer"|"module"
---@field slot dtlua.nn.Slot? of a parameter or buffer
---@field position integer? where it was put in its module's fields
---@field transient boolean? for a buffer that state_dict leaves out

---What lies behind a module, out of its user's reach.
---@class dtlua.nn.State
---@field module dtlua.nn.Module
---@field class dtlua.nn.Module
---@field class_name string
---@field fields dtlua.nn.Field[] in the order of their first assignment
---@field gapped (dtlua.nn.Field|false)[]? stands in for `fields` from a removal until they are next read
---@field by_name table<string, dtlua.nn.Field>
---@field values table<string, any> child modules and ordinary values
---@field parents dtlua.nn.Parents? those that were given it as a child
---@field listed dtlua.nn.ChildList?
---@field pre_hooks dtlua.nn.HookList
---@field hooks dtlua.nn.HookList
---@field around function? runs each of its calls, if hooks.surround has given it something to do
---@field method (fun(name: string, method: function): function)? what its methods read as, once it is sharded
---@field replay function? runs what its calls gave to dt.recompute, the second time
---@field distributed boolean? whether distribute_module was applied
---@field has_input_fn boolean? whether that was given one
---@field mesh dt.Mesh? of the latest distribute_module, parallelize or fully_shard that it was the root of
---@field pipeline dtlua.pipeline.Settings? if it is one
---@field styled_axes table<integer, boolean>? the mesh axes on which parallelize gave it a style
---@field linear function? what a Linear calls in place of dt.linear, if a plan has changed that
---@field quantized_linear function? likewise, in place of dt.quantized_linear
---@field quantized {rows: integer}? the options of a layer's op, once codes and scales have replaced its weight
---@field packed table<string, boolean>? the names of the weights that they have replaced
---@field replicates_inputs boolean? whether it replicates the plain tensors that it is called with
---@field releases boolean? whether it frees the parameters that fully_shard gathers during its calls
---@field compute_dtype dt.Dtype? that fully_shard gave it
---@field adopted fun(state: dtlua.nn.State, parent: dtlua.nn.State)? is told when it is given to a parent
---@field sharded dtlua.parallel.Tree? what fully_shard knows of it, if it has sharded it or a descendant

---The names of the children among a module's first `count` fields.
---@class dtlua.nn.ChildList
---@field names string[]
---@field count integer
---@field last dtlua.nn.Field? the last of those fields

local fields = {}

local is_parameter = strays.is_parameter

-- These skip `check_tree`, which reads every table of the tree, however large.
local EVERY_STEP = {zero_grad = true, clip_grad_norm = true, step = true}

---The state of a module, or nil for any other value.
---@return dtlua.nn.State?
function fields.find_state(value)
  local metatable = type(value) == "userdata" and debug.getmetatable(value)
  local state = metatable and metatable.module_state or nil
  if state then
    tracing.use_module(state)
    edits.note()
  end
  return state
end

---The state of a module that a user passed to `op_name`.
---@param op_name string
---@return dtlua.nn.State
function fields.state(op_name, module)
  local state = fields.find_state(module)
  if not state then
    local hint = module == nil and checks.COLON_HINT or ""
    errors.raise(op_name, "needs a module, got %s%s", checks.describe(module), hint)
  end
  return state --[[@as dtlua.nn.State]]
end

function fields.mark_parameter(tensor)
  is_parameter[tensor] = true
end

local function describe_layout(tensor)
  local names = {}
  for axis, placement in ipairs(tensor.placements) do
    names[axis] = tostring(placement)
  end
  return ("[%s] on %s"):format(table.concat(names, ", "), tostring(tensor.mesh))
end

-- A field that leaves its slot has no more say in the slot's layout.
local function release(field)
  if field.slot and field.slot.laid_out_by == field then field.slot.laid_out_by = nil end
end

---Makes `name` a parameter, buffer or child. A name that is one already keeps its place in the order.
---@param state dtlua.nn.State
---@param name string
---@param kind "parameter"|"buffer"|"module"
---@param slot dtlua.nn.Slot?
---@return dtlua.nn.Field
function fields.register(state, name, kind, slot)
  if name == "" or name:find(".", 1, true) then
    errors.raise(state.class_name, "the name of a %s cannot be empty or hold a dot, got %q", kind, name)
  end
  local field = state.by_name[name]
  if not field then
    local all = state.gapped or state.fields
    field = {name = name, kind = kind, position = #all + 1}
    state.by_name[name], all[field.position] = field, field
  end
  if field.slot ~= slot then release(field) end
  field.kind, field.slot, state.values[name] = kind, slot, nil
  if slot then strays.note_parent(slot, state, name) end
  return field
end

local function list_children(state)
  local all, listed = state.fields, state.listed
  -- Fields are only added at the end, so the last one that was listed has moved if any was removed.
  if not listed or all[listed.count] ~= listed.last then listed = {names = {}, count = 0} end
  for i = listed.count + 1, #all do
    if all[i].kind == "module" then table.insert(listed.names, all[i].name) end
  end
  state.listed, listed.count, listed.last = listed, #all, all[#all]
  return listed.names
end

---The names of a module's children, in order. The caller must not change the list.
---@param state dtlua.nn.State
---@return string[]
function fields.child_names(state)
  local all, listed = state.fields, state.listed
  return listed and listed.count == #all and listed.last == all[#all] and listed.names or list_children(state)
end

local function close_gaps(state)
  local all = {}
  for _, field in ipairs(state.gapped or state.fields) do
    if field then all[#all + 1], field.position = field, #all + 1 end
  end
  setmetatable(state, nil)
  state.fields, state.gapped = all, nil
  return all
end

local WITH_GAPS = {__index = function(state, key) return key == "fields" and close_gaps(state) or nil end}

-- Any but the last field leaves a gap, so that many removals in a row move the others only once.
local function remove(state, field)
  local all = state.gapped or state.fields
  if all[field.position] ~= field then all = close_gaps(state) end -- a recomputation has put older fields back
  if field.position == #all then
    all[#all] = nil
  else
    all[field.position] = false
    state.fields, state.gapped = nil, all
    setmetatable(state, WITH_GAPS)
  end
  release(field)
  state.by_name[field.name], state.values[field.name] = nil, nil
end

-- The field that first distributed a tied parameter may change its layout later. Another field that asks
-- for a different one is in conflict with it.
local function replace_tensor(state, field, tensor)
  local slot = field.slot
  local old, owner = slot:metadata(), slot.laid_out_by
  if owner and owner ~= field and tensor.mesh and not conform.same_layout(old, tensor) then
    errors.raise(state.class_name, "%q is tied to a %s that is %s, so it cannot be %s; give both one layout, "
      .. "or untie it by assigning nil first", field.name, field.kind, describe_layout(old),
      describe_layout(tensor))
  end
  slot:replace(tensor, is_parameter[tensor])
  slot.laid_out_by = tensor.mesh and (owner or field) or nil
end

-- Tensors that a module holds, also inside tables, outlive the scope that made them.
local function keep_tensors(value, seen)
  if dt.is_tensor(value) then
    dt.keep(value)
  elseif checks.is_plain_table(value) and not (seen and seen[value]) then
    seen = seen or {}
    seen[value] = true
    for _, item in unordered(value) do
      keep_tensors(item, seen)
    end
  end
end

local function adopt(state, name, child)
  state.values[name] = child
  local child_state = fields.state(state.class_name, child)
  strays.note_parent(child_state, state, name)
  if child_state.adopted then child_state.adopted(child_state, state) end
end

local function reassign(state, field, value)
  local slot = Slot.of(value)
  if field.kind == "module" and fields.find_state(value) then
    adopt(state, field.name, value)
  elseif field.slot and slot then
    fields.register(state, field.name, field.kind, slot)
  elseif field.slot and dt.is_tensor(value) then
    replace_tensor(state, field, value)
  else
    errors.raise(state.class_name, "%q is a %s, so it takes a %s or nil, got %s", field.name, field.kind,
      field.slot and "tensor" or "module", checks.describe(value))
  end
  if field.kind == "parameter" then field.slot.is_parameter = true end
end

---Carries out `module[name] = value`.
---@param state dtlua.nn.State
function fields.assign(state, name, value)
  if type(name) ~= "string" then
    errors.raise(state.class_name, "a field's name must be a string, got %s; a dt.nn.ModuleList holds "
      .. "numbered modules, and grows with :append(module)", checks.describe(name))
  elseif state.packed and state.packed[name] then
    errors.raise(state.class_name, "%q has been quantized; assign or tie a weight before dt.nn.quantize", name)
  end
  local field, slot = state.by_name[name], Slot.of(value)
  if field and type(value) == "nil" then
    remove(state, field)
  elseif field then
    reassign(state, field, value)
  elseif fields.find_state(value) then
    fields.register(state, name, "module")
    adopt(state, name, value)
  elseif is_parameter[value] or (slot and slot.is_parameter) then
    fields.register(state, name, "parameter", Slot.holding(value)).slot.is_parameter = true
  else
    keep_tensors(value)
    state.values[name] = value
  end
end

local function join(prefix, name)
  return prefix == "" and name or prefix .. "." .. name
end

---Calls visit(name, module, state) for a module and then for its descendants, which are looked up after the
---visit. A module that is reachable under several names is visited under the first, or with `every_name`
---under each; a reference back to an ancestor is never followed.
---@param op_name string
---@param visit fun(name: string, module: any, state: dtlua.nn.State)
---@param every_name boolean?
function fields.walk(op_name, root, visit, every_name)
  local skip = {}
  local function descend(name, module)
    local state = fields.state(op_name, module)
    skip[module] = true
    visit(name, module, state)
    for _, field in ipairs(state.fields) do
      local child = field.kind == "module" and state.values[field.name]
      if child and not skip[child] then descend(join(name, field.name), child) end
    end
    skip[module] = not every_name
  end
  descend("", root)
end

---Refuses a tree that keeps layers or parameters in a Lua table.
---@param op_name string
function fields.check_tree(op_name, root)
  local states, names = {}, {}
  fields.walk(op_name, root, function(name, _, state)
    table.insert(states, state)
    table.insert(names, name)
  end)
  strays.check(op_name, states, names)
end

---Lists the parameters and buffers of a tree in order. A tied one has one entry, with all of its names.
---@param op_name string
---@param accept (fun(field: dtlua.nn.Field): boolean)? which fields count; by default, all
---@return {slot: dtlua.nn.Slot, names: string[]}[]
function fields.slots(op_name, root, accept)
  local entries, entry_of = {}, {}
  if not EVERY_STEP[op_name] then fields.check_tree(op_name, root) end
  fields.walk(op_name, root, function(prefix, _, state)
    for _, field in ipairs(state.fields) do
      local slot = field.slot
      if slot and (not accept or accept(field)) then
        if not entry_of[slot] then
          entry_of[slot] = {slot = slot, names = {}}
          table.insert(entries, entry_of[slot])
        end
        table.insert(entry_of[slot].names, join(prefix, field.name))
      end
    end
  end, true)
  return entries
end

local function holds_parameter(field)
  return field.kind == "parameter"
end

---Like `slots`, without the buffers.
---@param op_name string
---@return {slot: dtlua.nn.Slot, names: string[]}[]
function fields.parameters(op_name, root)
  return fields.slots(op_name, root, holds_parameter)
end

---Replicates every parameter and buffer of a tree that is still plain.
---@param op_name string
function fields.replicate_plain(op_name, root, mesh)
  local placements = {}
  for axis = 1, mesh.ndim do
    placements[axis] = dt.Replicate()
  end
  for _, entry in ipairs(fields.slots(op_name, root)) do
    if not entry.slot:metadata().mesh then deferred.distribute(entry.slot, mesh, placements) end
  end
end

---Whether a module is of a class, or of one that extends it.
---@param state dtlua.nn.State
---@param class dtlua.nn.Module
---@return boolean
function fields.is_a(state, class)
  local own = state.class
  while own and own ~= class do
    own = debug.getmetatable(own).__index
  end
  return own ~= nil
end

return fields
