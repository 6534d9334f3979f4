-- dt.nn.Module: the base class of layers and models.

local arity = require "dtlua.base.arity"
local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local edits = require "dtlua.capture.edits"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local hooks = require "dtlua.nn.hooks"
local state_dict = require "dtlua.nn.state_dict"
local tracing = require "dtlua.capture.tracing"
local unrolled = require "dtlua.base.unrolled"

---A class is called to make a module, which runs `init`; a module is called to run `forward`.
---@class dtlua.nn.Module
---@field training boolean
---@field [string] any
---@overload fun(...): any
local Module = {}

local DEVICES = {cpu = true, cuda = true}
local INEXACT_DTYPES = {float16 = true, bfloat16 = true, float32 = true, float64 = true, complex64 = true}

-- One line for each module of the tree, with the shapes and placements of its own tensors.
local function describe(root)
  local lines = {}
  fields.walk("tostring", root, function(name, _, state)
    local parts = {}
    for _, field in ipairs(state.fields) do
      if field.slot then
        local metadata = field.slot:metadata()
        local words = {field.name, "[" .. table.concat(metadata.shape, ", ") .. "]"}
        for _, placement in ipairs(metadata.mesh and metadata.placements or {}) do
          table.insert(words, tostring(placement))
        end
        table.insert(parts, table.concat(words, " "))
      end
    end
    local label = name == "" and "" or name:gsub("[^.]*%.", "  "):gsub("^", "  ") .. ": "
    local tensors = #parts > 0 and "(" .. table.concat(parts, ", ") .. ")" or ""
    table.insert(lines, label .. state.class_name .. tensors)
  end)
  return table.concat(lines, "\n")
end

-- A module is a userdata, so that every assignment is seen, and so that `ipairs(model.layers)` is an error
-- instead of a loop that silently skips every layer.
local function instantiate(class, ...)
  local class_name = debug.getmetatable(class).class_name
  local module, by_name, values = newproxy(true), {}, {training = true}
  ---@type dtlua.nn.State
  local state = {
    module = module --[[@as any]], class = class, class_name = class_name, fields = {}, by_name = by_name,
    values = values, pre_hooks = {}, hooks = {},
  }
  local metatable = debug.getmetatable(module)
  metatable.module_state = state
  metatable.__tostring = describe

  function metatable.__index(_, name)
    tracing.use_module(state, name)
    local value = values[name]
    if type(value) ~= "nil" then return value end
    local field = by_name[name]
    local slot = field and field.slot
    if slot then
      if slot.tensor then tracing.watch(slot) end
      return slot.reader and slot:reader() or slot.tensor or deferred.read(slot)
    end
    if type(name) == "number" then
      errors.raise(class_name, "cannot be indexed by a number; a list of modules has :get(i), from 0")
    end
    value = class[name]
    if state.method and type(value) == "function" then return state.method(name, value) end
    return value
  end
  function metatable.__newindex(_, name, value)
    tracing.use_module(state, name)
    edits.note()
    fields.assign(state, name, value)
  end
  function metatable.__call(self, ...)
    return hooks.call(self, state, ...)
  end
  function metatable.__len()
    errors.raise(class_name, "has no length; a list of modules has :size()")
  end

  tracing.new_object(state)
  if class.init == Module.init then checks.no_more(class_name, ...) end
  class.init(module, ...)
  return module
end

local function make_class(class, name, parent)
  return setmetatable(class, {
    class_name = name,
    __index = parent,
    __call = instantiate,
    __tostring = function() return "class " .. name end,
  })
end

make_class(Module, "Module", nil)

---Makes a subclass.
---@param name string used in messages
---@return dtlua.nn.Module
function Module:extend(name)
  local metatable = type(self) == "table" and debug.getmetatable(self)
  if not (metatable and metatable.class_name) or type(name) ~= "string" then
    errors.raise("extend", 'needs a class and a name, as in dt.nn.Module:extend("MLP")')
  end
  return make_class({}, name, self)
end

---Builds a new module from the arguments of the class call. Subclasses replace it.
function Module.init() end

local function iterate(names, values, read)
  local i = 0
  return function()
    i = i + 1
    if names[i] then return names[i], read and read(values[i]) or values[i] end
  end
end

local function iterate_slots(op_name, module, kind)
  local names, slots = {}, {}
  for i, entry in ipairs(fields.slots(op_name, module, function(field) return field.kind == kind end)) do
    names[i], slots[i] = entry.names[1], entry.slot
  end
  return iterate(names, slots, deferred.read)
end

---Iterates over the names and parameters of the whole tree, in order. A tied parameter comes once.
---@return fun(): string, any
function Module:named_parameters()
  return iterate_slots("named_parameters", self, "parameter")
end

---Iterates over the names and buffers of the whole tree, in order.
---@return fun(): string, any
function Module:named_buffers()
  return iterate_slots("named_buffers", self, "buffer")
end

---Lists the parameters of the whole tree, in order. A tied parameter comes once.
---@return any[]
function Module:parameters()
  local list = {}
  for _, parameter in iterate_slots("parameters", self, "parameter") do
    table.insert(list, parameter)
  end
  return list
end

---Iterates over the names and modules of the whole tree, starting with this one, whose name is "".
---@return fun(): string, dtlua.nn.Module
function Module:named_modules()
  local names, modules = {}, {}
  fields.check_tree("named_modules", self)
  fields.walk("named_modules", self, function(name, module)
    table.insert(names, name)
    table.insert(modules, module)
  end)
  return iterate(names, modules)
end

local function add_child(i, state, list)
  local field = state.fields[i]
  if field.kind == "module" then list[#list + 1] = state.values[field.name] end
end

---Lists the modules in this module's own fields, in order.
---@return dtlua.nn.Module[]
function Module:children()
  local state, list = fields.state("children", self), {}
  unrolled.each(#state.fields, add_child, state, list)
  return list
end

---Adds a tensor that is saved, cast and distributed with the module, but is not a parameter.
---@param name string
---@param tensor dt.Tensor
---@param opts {persistent: boolean?}? `persistent = false` leaves it out of `state_dict`
function Module:register_buffer(name, tensor, opts)
  local state = fields.state("register_buffer", self)
  local persistent = checks.options("register_buffer", opts, {"persistent"}).persistent
  tensor = deferred.resolve(tensor)
  if type(name) ~= "string" or not dt.is_tensor(tensor) then
    errors.raise("register_buffer", "needs a name and a tensor, got %s and %s", checks.describe(name),
      checks.describe(tensor))
  end
  persistent = checks.typed("register_buffer", "persistent", persistent, "boolean", true)
  local field = state.by_name[name]
  if field and field.kind ~= "buffer" then
    errors.raise("register_buffer", "%q is already a %s of %s", name, field.kind, state.class_name)
  end
  fields.register(state, name, "buffer", Slot.holding(tensor)).transient = not persistent
end

local function add_hook(op_name, module, list, fn)
  local state = fields.state(op_name, module)
  if type(fn) ~= "function" then errors.raise(op_name, "needs a function, got %s", checks.describe(fn)) end
  hooks.any_from_user = true
  return hooks.add(state, list, fn)
end

---Calls `fn` before each `forward`. It may return a new list of inputs.
---@param fn fun(module: dtlua.nn.Module, inputs: any[]): any
---@return dtlua.nn.HookHandle
function Module:register_forward_pre_hook(fn)
  return add_hook("register_forward_pre_hook", self, "pre_hooks", fn)
end

---Calls `fn` after each `forward`. It may return a new output. Several results come, and go, as a list.
---@param fn fun(module: dtlua.nn.Module, inputs: any[], output: any): any
---@return dtlua.nn.HookHandle
function Module:register_forward_hook(fn)
  return add_hook("register_forward_hook", self, "hooks", fn)
end

---The parameters and buffers by name: the tensors themselves, not copies.
---@return table<string, any>
function Module:state_dict()
  return state_dict.collect(self)
end

---Copies values into the parameters and buffers, which keep their dtypes and layouts. An error changes nothing.
---@param tensors table<string, any>
---@param opts {strict: boolean?}? `strict = false` allows missing and unexpected names
---@return string[] missing
---@return string[] unexpected
function Module:load_state_dict(tensors, opts)
  return state_dict.load(self, tensors, opts)
end

---Sets the gradient of every parameter to nil.
function Module:zero_grad()
  for _, entry in ipairs(fields.parameters("zero_grad", self)) do
    if entry.slot.tensor then entry.slot:get().grad = nil end
  end
end

---Freezes the floating-point parameters of the whole tree, or lets them be trained.
---@param wanted boolean? true by default
---@return self
function Module:requires_grad_(wanted)
  checks.typed("requires_grad_", "the argument", wanted, "boolean", true)
  for _, entry in ipairs(fields.parameters("requires_grad_", self)) do
    if Slot.is_trainable(entry.slot:metadata().dtype) then entry.slot:require_grad(wanted ~= false) end
  end
  return self
end

---Sets `training` on the whole tree.
---@param mode boolean? true by default
---@return self
function Module:train(mode)
  mode = checks.typed("train", "the mode", mode, "boolean", true)
  fields.check_tree("train", self)
  fields.walk("train", self, function(_, _, state) state.values.training = mode end)
  return self
end

---The same as `train(false)`.
---@return self
function Module:eval()
  fields.state("eval", self)
  return self:train(false)
end

---Moves all parameters and buffers to a device, or casts the floating-point ones to a dtype.
---@param target string
---@return self
function Module:to(target)
  local entries = fields.slots("to", self)
  if not (DEVICES[target] or INEXACT_DTYPES[target]) then
    errors.raise("to", "a module takes a device or a floating-point dtype, got %s", checks.describe(target))
  end
  for _, entry in ipairs(entries) do
    local dtype = entry.slot:metadata().dtype
    if DEVICES[target] then
      entry.slot:convert("device", target)
    elseif INEXACT_DTYPES[dtype] and dtype ~= "complex64" then
      entry.slot:convert("dtype", target)
    end
  end
  return self
end

arity.enforce(Module)
Module.init = arity.original(Module.init) -- a subclass may pass its own arguments on

return Module
