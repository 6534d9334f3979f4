-- A slot is the lasting identity of a parameter or buffer.
--
-- Sharding or casting a parameter replaces its tensor. Tied fields share one slot, so they all see the
-- new tensor, and so does anything else that follows the slot instead of holding the tensor.
-- A deferred slot has a recipe for its tensor in place of the tensor.

local conform = require "dtlua.nn.conform"
local dt = require "dtlua.core"
local edits = require "dtlua.capture.edits"
local tracing = require "dtlua.capture.tracing"

---@class dtlua.nn.Recipe
---@field shape integer[]
---@field dtype string what the tensor will have, after `conversions`
---@field device string likewise
---@field requires_grad boolean
---@field mesh any
---@field placements table?
---@field fill {method: string, arguments: table, dtype: string, random_state: table?, zero_row: integer?}? or unset
---@field compute (fun(recipe: dtlua.nn.Recipe): dt.Tensor)? makes the tensor, if there is no `fill`
---@field conversions string[] the dtypes that the filled tensor is cast to, in turn

---@class dtlua.nn.Slot
---@field tensor any nil while deferred
---@field recipe dtlua.nn.Recipe?
---@field is_parameter boolean? whether a field has held it as a parameter
---@field parents dtlua.nn.Parents? the modules that were given it
---@field stands_for {shape: integer[], dtype: dt.Dtype}? the weight whose scales it holds, never cast or trained
---@field stand_in table? what a deferred slot's field reads as inside dt.nn.deferred
---@field laid_out_by table? the field through which the tensor was given its distributed layout
---@field sharding dtlua.parallel.Sharding? set by dt.fully_shard
---@field replicas table<dt.Mesh, dtlua.parallel.TiedReplica>? how other pipeline stages lay out their copies
---@field reader (fun(slot: dtlua.nn.Slot): any)? what its fields read as, where that is not nil
local Slot = {}
Slot.__index = Slot

-- Modules keep slots alive and slots keep tensors alive; this only finds the way back.
local slot_of = setmetatable({}, {__mode = "kv"})

-- The same, from the tensors that a slot held before it was sharded, cast or moved.
local former_slot_of = setmetatable({}, {__mode = "kv"})

local TRAINABLE = {float16 = true, bfloat16 = true, float32 = true, float64 = true}
local RANDOM_FILLS = {uniform_ = true, normal_ = true}

---The slot whose current tensor or stand-in is `value`.
---@return dtlua.nn.Slot?
function Slot.of(value)
  return slot_of[value]
end

---Like `of`, but also for a tensor from before the slot was sharded, cast or moved.
---@return dtlua.nn.Slot?
function Slot.following(value)
  return slot_of[value] or former_slot_of[value]
end

---Whether tensors of a dtype can have gradients.
---@param dtype string
---@return boolean
function Slot.is_trainable(dtype)
  return TRAINABLE[dtype] == true
end

---The slot of a tensor, which is new unless the tensor has one.
---@return dtlua.nn.Slot
function Slot.holding(tensor)
  local slot = slot_of[tensor]
  if not slot then
    slot = setmetatable({}, Slot)
    slot:set(tensor)
  end
  return slot
end

---A parameter's slot whose tensor is not made yet.
---@param shape integer[]
---@param dtype string
---@param device string
---@return dtlua.nn.Slot
function Slot.deferred(shape, dtype, device)
  local recipe = {
    shape = shape, dtype = dtype, device = device, requires_grad = Slot.is_trainable(dtype), conversions = {},
  }
  return setmetatable({recipe = recipe, is_parameter = true}, Slot)
end

---Makes this very tensor the slot's.
function Slot:set(tensor)
  dt.keep(tensor)
  edits.note()
  if self.tensor and slot_of[self.tensor] == self then slot_of[self.tensor] = nil end
  self.tensor, self.recipe = tensor, nil
  slot_of[tensor] = self
end

local function carry_grad(old, new)
  new.grad = conform.to_layout(old.grad, new):to(new.dtype == "float16" and "float32" or new.dtype)
end

---Puts another tensor in place of the slot's. A parameter stays a leaf, and if the tensor is the old one in a new
---layout or dtype, it takes over the gradient.
---@param exact boolean? whether the tensor alone says if it requires grad; otherwise one that did still does
function Slot:replace(tensor, exact)
  local old = self.tensor
  if self.is_parameter then
    tensor = tensor.is_leaf and tensor or tensor:detach():requires_grad_(exact == true)
    if not exact and self:metadata().requires_grad and TRAINABLE[tensor.dtype] then tensor:requires_grad_() end
  end
  if old and conform.same_shape(old, tensor)
    and not (conform.same_layout(old, tensor) and old.dtype == tensor.dtype and old.device == tensor.device) then
    if old.grad and tensor.requires_grad and not tensor.grad then dt.scope(carry_grad, old, tensor) end
    former_slot_of[old] = self
  end
  self:set(tensor)
end

---@param wanted boolean
function Slot:require_grad(wanted)
  local recipe = self.recipe
  wanted = wanted and not self.stands_for
  if recipe and (TRAINABLE[recipe.dtype] or not wanted) then
    recipe.requires_grad = wanted
  else
    self:get():requires_grad_(wanted)
  end
end

---@param stand_in table
function Slot:set_stand_in(stand_in)
  self.stand_in = stand_in
  slot_of[stand_in] = self
end

---Something with the tensor's shape, dtype, device, mesh and placements. It takes no memory.
---@return any
function Slot:metadata()
  return self.tensor or self.recipe
end

---Sets every element with an in-place method such as "normal_". A deferred slot only notes the call, and
---takes the place in the random stream that the draw would have taken.
---@param method string
function Slot:fill(method, ...)
  local recipe = self.recipe
  if not recipe then
    dt.no_grad(self.tensor[method], self.tensor, ...)
    return
  end
  local random_state = RANDOM_FILLS[method] and dt.default_generator():state() or nil
  -- Filling nothing checks the arguments now, and advances the stream as any draw does.
  local nothing = dt.empty({0}, {dtype = recipe.dtype, device = recipe.device})
  nothing[method](nothing, ...)
  recipe.fill = {method = method, arguments = {...}, dtype = recipe.dtype, random_state = random_state}
  recipe.conversions = {}
end

---Has a deferred slot's tensor made by a function, which is given the recipe as it is by then.
---@param compute fun(recipe: dtlua.nn.Recipe): dt.Tensor
function Slot:compute_with(compute)
  self.recipe.compute = compute
end

local function zero_row(tensor, row)
  tensor[row] = 0
end

---Sets one row of what `fill` has given to zeros.
---@param row integer
function Slot:zero_row(row)
  if self.recipe then self.recipe.fill.zero_row = row else dt.no_grad(zero_row, self.tensor, row) end
end

---@param recipe dtlua.nn.Recipe
local function make(recipe)
  local fill = recipe.fill
  if fill == nil and recipe.compute then return recipe.compute(recipe) end
  local tensor = dt.empty(recipe.shape, {
    dtype = fill and fill.dtype or recipe.dtype,
    device = not recipe.mesh and recipe.device or nil,
    mesh = recipe.mesh,
    placements = recipe.placements,
  })
  if not fill then return tensor end
  if fill.random_state then
    local generator = dt.generator(0)
    generator:set_state(fill.random_state)
    tensor[fill.method](tensor, fill.arguments[1], fill.arguments[2], {generator = generator})
  else
    tensor[fill.method](tensor, fill.arguments[1])
  end
  if fill.zero_row then zero_row(tensor, fill.zero_row) end
  for _, dtype in ipairs(recipe.conversions) do
    tensor = tensor:to(dtype)
  end
  return tensor
end

---The tensor, which a deferred slot makes now: on each rank, only that rank's piece.
function Slot:get()
  if self.recipe then self:replace(tracing.once(dt.scope, make, self.recipe)) end
  tracing.watch(self)
  return self.tensor
end

---For a deferred slot: a tensor like its own, but with no values, to be filled and given to `replace`.
function Slot:make_blank()
  return make(setmetatable({fill = false}, {__index = self.recipe}))
end

---For a deferred slot: its values in another layout. The slot stays deferred.
---@param layout dt.FactoryOptions
function Slot:make_in(layout)
  return make(setmetatable(layout, {__index = self.recipe}) --[[@as dtlua.nn.Recipe]])
end

---Overwrites every element with `copy_`, so a deferred slot skips its own values.
function Slot:copy_from(source)
  local recipe = self.recipe
  local tensor = recipe and self:make_blank() or self.tensor
  dt.no_grad(tensor.copy_, tensor, source)
  if recipe then self:replace(tensor) end
  return tensor
end

---Gives the slot a distributed layout. Plain values are taken from the mesh's first rank.
---@param placements table one for each axis of the mesh
function Slot:distribute(mesh, placements)
  local recipe, tensor = self.recipe, self.tensor
  if recipe then
    recipe.mesh, recipe.placements, recipe.device = mesh, placements, mesh.device
  elseif tensor.mesh then
    self:replace(dt.no_grad(tensor.redistribute, tensor, mesh, placements))
  else
    self:replace(dt.no_grad(dt.distribute_tensor, tensor, mesh, placements))
  end
end

---@param property "dtype"|"device"
---@param value string
function Slot:convert(property, value)
  local recipe = self.recipe
  if property == "dtype" and self.stands_for then
    edits.note()
    self.stands_for = {shape = self.stands_for.shape, dtype = value}
  elseif self:metadata()[property] == value then
    return
  elseif recipe and not (property == "device" and recipe.mesh) then
    dt.empty({0}, {[property] = value}) -- refuses a missing device now, not at first use
    recipe[property] = value
    if property == "dtype" then table.insert(recipe.conversions, value) end
  else
    self:replace(dt.no_grad(dt.to, self:get(), value))
  end
end

return Slot
