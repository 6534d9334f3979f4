-- Taking a snapshot of all that a call can read or assign in Lua, for dt.capture and dt.recompute.
--
-- Variables and tables are searched before the call, as far as the bytecode says that they are used. Modules report
-- their own use while it runs, so a block's snapshot does not grow with the model around it.

local Snapshot = require "dtlua.capture.snapshot"
local bytecode = require "dtlua.capture.bytecode"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local opaque = require "dtlua.capture.opaque"
local places = require "dtlua.capture.places"
local tracing = require "dtlua.capture.tracing"
local unordered = require "dtlua.base.unordered"
local util = require "jit.util"

local WHOLE, FIELD = bytecode.WHOLE, places.field
local MOST_VALUES, MOST_BYTES, LONGEST_CHAIN = 100000, 2 ^ 20, 100
local MANY_VALUES, LONG_LIST = 10000, 1000

---@class dtlua.Reach
---@field snapshot dtlua.Snapshot
---@field unguarded? string why no snapshot can hold all that the call depends on; completes "the function ..."
---@field costly? string why the snapshot takes long, if it does; likewise
---@field met table<any, "key"|true> the tables, tensors and other objects that the call can reach
---@field compares? boolean whether it may compare two of them
---@field runs_twice? boolean whether it is for dt.recompute
---@field outer? dtlua.Reach that of the call around this one
---@field pending table[] values still to be searched
---@field seen table<any, any> what has been searched whole; false for what the call is known to have made
---@field called table<any, table<function, boolean[]>> the parameters that each object has been followed into
---@field upvalues table<any, dtlua.Entry> by debug.upvalueid
---@field assigned table<dtlua.Entry, boolean> the upvalues that some function assigns
---@field keyed table<dtlua.Entry, table[]> the tables that were searched as far as an upvalue's value requires
local Reach = {}
Reach.__index = Reach

---A running function: what its variables hold, as far as that is known.
---@alias dtlua.Frame {upvalues: dtlua.Entry[], parameters: dtlua.Use[], arguments: any[]?, environment: table}

local IS_SEARCHED = { table = true, ["function"] = true, userdata = true, cdata = true, thread = true }

---@param use dtlua.Use
---@param parent? dtlua.Entry|string
---@param frame? dtlua.Frame
function Reach:add(value, use, parent, frame)
  if IS_SEARCHED[type(value)] then
    self.met[value] = self.met[value] or true
    if not (self.seen[value] or handles.is_tensor(value) or opaque.wraps_nothing[value]) then
      self.pending[#self.pending + 1] = { value, use, parent, frame }
    end
  end
end

---@param parent? dtlua.Entry|string
function Reach:add_key(key, parent)
  self:add(key, WHOLE, parent)
  self.met[key] = self.met[key] and "key"
end

---@param what string completes "the function uses ..."
function Reach:meet_hidden_state(what)
  self.unguarded = self.unguarded or ("uses %s, whose state cannot be compared or put back. Use that outside the "
    .. "function, and pass the result in"):format(what)
end

local function too_much(parent, limit)
  return ('can reach more than %s, through "%s". Take what it needs from that outside the function, and pass it in')
    :format(limit, Snapshot.name(parent) or "a table")
end

local function quoted(parent)
  return ('"%s"'):format(Snapshot.name(parent) or "?")
end

-- ---- Functions ----

---@return dtlua.Entry
function Reach:note_upvalue(fn, index)
  local id = debug.upvalueid(fn, index)
  if not self.upvalues[id] then
    local name, variable = debug.getupvalue(fn, index)
    local function reader() return variable end
    debug.upvaluejoin(reader, 1, fn, index)
    self.upvalues[id] = self.snapshot:note(places.upvalue, reader, name)
  end
  return self.upvalues[id]
end

---An upvalue that is assigned may be any key or function in the course of the call.
function Reach:note_assigned(entry)
  self.assigned[entry] = true
  for _, indexed in ipairs(self.keyed[entry] or {}) do
    self:add(indexed[1], WHOLE, indexed[2])
  end
  self.keyed[entry] = nil
end

---Whether an upvalue has one value throughout the call. If it turns out not to, `object` is searched whole.
function Reach:relies_on(upvalue, object, parent)
  self.keyed[upvalue] = self.keyed[upvalue] or {}
  table.insert(self.keyed[upvalue], { object, parent })
  return not self.assigned[upvalue]
end

---@return dtlua.Entry
function Reach:note_global(environment, name)
  return self.snapshot:note(debug.getmetatable(environment) and places.global or FIELD, environment, name)
end

---@return dtlua.Frame? frame if it is the user's, and written in Lua
function Reach:enter(fn, parent)
  local info = util.funcinfo(fn)
  if not info.source or errors.is_library(info) then
    self.seen[fn], self.compares = true, self.compares or fn == rawequal
    for _, wrapped in ipairs(info.source and opaque.wrapped_by(fn) or {}) do
      self:add(wrapped, WHOLE, parent)
    end
    if not info.source and opaque.has_state(info) then
      self:meet_hidden_state(quoted(parent))
    end
    return nil
  end
  local uses = bytecode.uses(fn, info)
  local frame = { upvalues = {}, parameters = uses.parameters, environment = getfenv(fn) }
  for i = 1, #uses.upvalues do
    frame.upvalues[i] = self:note_upvalue(fn, i)
  end
  if not self.seen[fn] then
    self.seen[fn], self.compares = true, self.compares or uses.compares
    for i, use in ipairs(uses.upvalues) do
      if use.assigned then self:note_assigned(frame.upvalues[i]) end
      self:add(frame.upvalues[i].value, use, frame.upvalues[i], frame)
    end
    for name, use in unordered(uses.globals.fields or {}) do
      local entry = self:note_global(frame.environment, name)
      if use.assigned then self:note_assigned(entry) end
      self:add(entry.value, use, entry, frame)
    end
    for name in unordered(uses.methods) do
      if string[name] then self:add_field(string, name, WHOLE, "string") end
    end
  end
  return frame
end

-- ---- Tables and other objects ----

---Notes what decides `object[key]`, also in the classes of the object.
---@return dtlua.Entry? found
function Reach:look_up(object, key, parent)
  local snapshot, owner = self.snapshot, object
  for _ = 1, LONGEST_CHAIN do
    local entry = type(owner) == "table" and snapshot:note(FIELD, owner, key, parent)
    if entry and type(entry.value) ~= "nil" then
      return entry
    end
    local metatable = snapshot:note(places.metatable, owner, true, parent).value
    if not metatable then
      return nil
    end
    owner = snapshot:note(FIELD, metatable, "__index", parent).value
    if type(owner) == "function" or rawget(metatable, "__newindex") then -- which get the object itself
      return self:add(object, WHOLE, parent)
    elseif not owner then
      return nil
    end
  end
end

function Reach:add_field(object, key, use, parent, frame)
  local entry = self:look_up(object, key, parent)
  if entry then
    self:add(entry.value, use, entry, frame)
  end
end

---A call uses as much of an argument as the function does of its parameter.
---@param callee? dtlua.Entry where the function is, if that is known
---@param is_method? boolean
function Reach:add_argument(object, callee, position, parent, is_method)
  local fn, called = callee and callee.value, self.called[object] or {}
  if type(fn) ~= "function" then
    self:add(fn, WHOLE, callee)
    return self:add(object, WHOLE, parent)
  end
  self.called[object], called[fn] = called, called[fn] or {}
  if not called[fn][position] then
    called[fn][position] = true
    local frame = self:enter(fn, callee)
    if frame or type(object) == "table" or not is_method then -- a file's methods write, or count as hidden state
      self:add(object, frame and frame.parameters[position] or WHOLE, parent, frame)
    end
  end
end

---@param callee dtlua.Callee
---@param frame dtlua.Frame
---@return dtlua.Entry?
function Reach:find_callee(callee, object, parent, frame)
  ---@type dtlua.Entry?
  local entry = frame.upvalues[callee.upvalue] or self:note_global(frame.environment, callee.global)
  entry = self:relies_on(entry, object, parent) and entry or nil
  for _, key in ipairs(callee) do
    entry = entry and type(entry.value) == "table" and self:look_up(entry.value, key, entry) or nil
  end
  return entry
end

---A length can be compared, but only the entries can be put back. So a recomputation notes those of a short list.
function Reach:add_length(object, parent)
  local metatable = self.snapshot:note(places.metatable, object, true, parent).value
  if metatable or type(object) ~= "table" or self.runs_twice and #object <= LONG_LIST then
    self:add(object, WHOLE, parent)
  else
    self.snapshot:note(places.length, object, true, parent)
  end
end

---`object[variable]` is one field, if the variable has one value throughout the call.
---@param frame dtlua.Frame
function Reach:add_keyed(object, keyed, parent, frame)
  local upvalue, key = frame.upvalues[keyed.upvalue], nil
  if upvalue and self:relies_on(upvalue, object, parent) then
    key = upvalue.value
  elseif keyed.parameter and frame.arguments and not frame.parameters[keyed.parameter].assigned then
    key = frame.arguments[keyed.parameter]
  end
  if type(key) == "string" or type(key) == "number" and key == key then
    self:add_field(object, key, keyed.use, parent, frame)
  else
    self:add(object, WHOLE, parent)
  end
end

function Reach:search_parts(object, use, parent, frame)
  for key, inner in unordered(use.fields or {}) do
    self:add_field(object, key, inner, parent, frame)
  end
  for name in unordered(use.methods or {}) do
    local entry = self:look_up(object, name, parent)
    if entry then self:add_argument(object, entry, 1, parent, true) end
  end
  for _, passed in ipairs(use.passed or {}) do
    self:add_argument(object, self:find_callee(passed.callee, object, parent, frame), passed.position, parent)
  end
  if use.length then
    self:add_length(object, parent)
  end
  for _, keyed in ipairs(use.keyed or {}) do
    self:add_keyed(object, keyed, parent, frame)
  end
end

function Reach:search_fields(owner, parent)
  self.seen[owner] = true
  local entries = self.snapshot:note_table(owner, parent, MOST_VALUES)
  if not entries then
    self.unguarded = too_much(parent, MOST_VALUES .. " values")
    return
  end
  if #self.snapshot.entries > MANY_VALUES then
    self.costly = self.costly or too_much(parent, MANY_VALUES .. " values")
  end
  for key, entry in unordered(entries) do
    self:add_key(key, entry)
    self:add(entry.value, WHOLE, entry)
  end
end

function Reach:search_whole(object, parent)
  local entry = self.snapshot:note(places.metatable, object, true, parent)
  self.seen[object] = true
  self:add(entry.value, WHOLE, parent)
  if type(object) == "table" then
    self:search_fields(object, parent)
  elseif not entry.value or type(rawget(entry.value, "__index")) == "function" then
    self:meet_hidden_state(quoted(parent))
  end
end

---Of the library's objects, a user can change only lists such as a shape, and named fields such as those of `dt`.
function Reach:search_library_object(object, metatable, use, parent, frame)
  local program = rawget(metatable, "captured")
  if program then
    self:add(program.fn, WHOLE, parent)
  elseif type(rawget(object, 1)) ~= "nil" then
    self:search_fields(object, parent)
  end
  for key, inner in unordered(use.fields or {}) do
    if type(rawget(object, key)) ~= "nil" then
      self:add_field(object, key, inner, parent, frame)
    end
  end
end

function Reach:search_memory(object, parent)
  local bytes = opaque.bytes_of(object)
  if not bytes then
    self:meet_hidden_state(quoted(parent))
  elseif bytes > MOST_BYTES then
    self.unguarded = too_much(parent, "1 MiB of FFI memory")
  elseif bytes > 0 then
    self.snapshot:note(places.memory, object, bytes, parent)
  end
end

function Reach:search(value, use, parent, frame)
  local kind, metatable = type(value), debug.getmetatable(value)
  if self.seen[value] or kind == "userdata" and metatable and rawget(metatable, "module_state") then
    return
  elseif kind == "function" then
    self:enter(value, parent)
  elseif kind == "thread" then
    self:meet_hidden_state("the coroutine " .. quoted(parent))
  elseif kind == "userdata" and metatable and rawget(metatable, "__metatable") == "buffer" then
    self:meet_hidden_state("the string buffer " .. quoted(parent))
  elseif kind == "cdata" then
    self:search_memory(value, parent)
  elseif kind == "table" and opaque.is_library_type(metatable) then
    self:search_library_object(value, metatable, use, parent, frame)
  elseif use.whole then
    self:search_whole(value, parent)
  else
    self:search_parts(value, use, parent, frame)
  end
end

function Reach:search_pending()
  local pending = self.pending
  while #pending > 0 and not self.unguarded do
    local item = table.remove(pending)
    self:search(item[1], item[2], item[3], item[4])
  end
end

-- ---- Modules ----

---@param state dtlua.nn.State
function Reach:search_module(state)
  local snapshot, name = self.snapshot, state.class_name
  self.seen[state] = true
  snapshot:note(places.structure, state, true, name)
  snapshot:note(places.attribute, state.values, "training", name)
  for _, field in ipairs(state.fields) do
    if field.slot and field.slot.tensor then -- a deferred one is made once, and watched from then on
      self:add(snapshot:note(places.slot, field.slot, field.name, name).value, WHOLE)
    end
  end
  for _, hooks in ipairs { state.pre_hooks, state.hooks } do
    for _, hook in ipairs(hooks) do
      self:add(hook.fn, WHOLE, name)
    end
  end
  if state.pipeline then
    self:add(state.pipeline.loss, WHOLE, "loss")
    for _, stage in ipairs(state.pipeline.stages) do
      self:add(stage.run, WHOLE, "stages")
    end
  end
end

---Called before a module is looked at or changed, with the field's name if only one is.
---@param state dtlua.nn.State
---@param name? any
function Reach:use_module(state, name)
  if self.seen[state] == nil then
    self:search_module(state)
  end
  if type(name) == "string" and not state.by_name[name] then
    local own = self.seen[state] and self.snapshot:note(places.attribute, state.values, name, state.class_name)
    if own and type(own.value) ~= "nil" then
      self:add(own.value, WHOLE, own)
    else
      self:add_field(state.class, name, WHOLE, state.class_name)
    end
  end
  self:search_pending()
  return self.outer and self.outer:use_module(state, name)
end

---Called when a slot's tensor is used, which an optimizer does without any module.
---@param slot dtlua.nn.Slot
function Reach:use_slot(slot)
  self.met[slot.tensor] = self.met[slot.tensor] or true
  if not self.runs_twice then
    self.snapshot:note(places.slot, slot, "a parameter or buffer")
    if slot.stands_for then self.snapshot:note(places.attribute, slot, "stands_for", "a quantized weight") end
  end
  return self.outer and self.outer:use_slot(slot)
end

---What the call makes is no input of it.
---@param object table a module's state or a generator
function Reach:note_new(object)
  self.seen[object] = false
  return self.outer and self.outer:note_new(object)
end

---Whether the call may have made an object that a script can change.
---@param value any
---@return boolean
function Reach:is_new(value)
  local state = type(value) == "userdata" and rawget(debug.getmetatable(value) or {}, "module_state")
  return self.seen[state or value] == false or not (state or self.met[value] or opaque.is_constant(value))
end

---Called before a tensor's requires_grad is read or set. One that the search has not met is the call's own.
---@param x dt.Tensor
function Reach:use_requires_grad(x)
  if self.met[x] then
    self.snapshot:note(places.requires_grad, x, true)
  end
  return self.outer and self.outer:use_requires_grad(x)
end

-- ---- Calls ----

---Searches a function, and the arguments that it is about to get.
---@param fn any
---@param arguments table<integer, any> those that are to be searched
---@param runs_twice? boolean
---@return dtlua.Reach
function Reach.new(fn, arguments, runs_twice)
  local self = setmetatable({
    snapshot = Snapshot.new(), pending = {}, seen = {}, called = {}, upvalues = {}, assigned = {}, keyed = {},
    met = {}, runs_twice = runs_twice,
  }, Reach)
  local frame = type(fn) == "function" and self:enter(fn, "the function") or nil
  if frame then
    frame.arguments, self.seen[fn] = arguments, nil -- where it is met again, it is called with others
  else
    self:add(fn, WHOLE, "the function")
  end
  for i = 1, table.maxn(arguments) do
    self:add(arguments[i], frame and frame.parameters[i] or WHOLE, frame and debug.getlocal(fn, i) or "argument " .. i,
      frame)
  end
  self:search_pending()
  return self
end

---Searches one more value that the call gets.
---@param name string
function Reach:add_whole(value, name)
  self:add(value, WHOLE, name)
  self:search_pending()
end

---Makes the call, while modules report to this search.
---@param fn function
---@param ... any
---@return any ...
function Reach:during(fn, ...)
  self.outer, tracing.reach = tracing.reach, self
  return errors.finally(function() tracing.reach, self.outer = self.outer, nil end, errors.attempt(fn, ...))
end

return Reach
