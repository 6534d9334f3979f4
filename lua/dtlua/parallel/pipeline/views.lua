-- Which tensors of a stage share memory, so that the check of the rows sees a write through any of them.

local dims = require "dtlua.parallel.pipeline.dims"
local handles = require "dtlua.base.handles"
local observe = require "dtlua.parallel.pipeline.observe"

local NEW_MEMORY = {clone = true, cat = true, stack = true, tril = true, triu = true}

---@class dtlua.pipeline.View
---@field handle ffi.cdata*
---@field op dtlua.pipeline.Op? that made it
---@field parent dtlua.pipeline.View?
---@field aliases dtlua.pipeline.View[] all that share its memory

---@class dtlua.pipeline.Views
---@field check dtlua.pipeline.RowCheck
---@field by_handle table<any, dtlua.pipeline.View>
local Views = {}
Views.__index = Views

---@param check dtlua.pipeline.RowCheck
---@return dtlua.pipeline.Views
function Views.new(check)
  return setmetatable({check = check, by_handle = {}}, Views)
end

---@return dtlua.pipeline.View
function Views:of(handle, op, parent)
  local key = observe.key(handle)
  if not self.by_handle[key] then
    self.by_handle[key] = {handle = handle, op = op, parent = parent, aliases = parent and parent.aliases or {}}
    table.insert(self.by_handle[key].aliases, self.by_handle[key])
  end
  return self.by_handle[key]
end

---@param op dtlua.pipeline.Op
---@param ... dt.Tensor its results
---@return dt.Tensor ...
function Views:add(op, ...)
  if op.source and (op.family == "copy" or op.family == "shape" and not NEW_MEMORY[op.name]) then
    self:of(handles.of(op.name, (...)), op, self:of(op.source))
  end
  return ...
end

-- What a tensor holds, once its view holds rows.
local function of_parent(view, fact)
  if view.op.family == "copy" then return fact end
  for d = 0, #view.op.shapes[1] - 1 do
    local dim, merged = dims.target(view.op, 1, d)
    if dim == fact.place.dim and not merged then
      return {kind = "rows", place = {dim = d, outer = fact.place.outer}, input = fact.input, piece = fact.piece}
    end
  end
end

local function pass_to_parents(view, known)
  if not (view.parent and known[view]) then return end
  known[view.parent] = of_parent(view, known[view])
  return pass_to_parents(view.parent, known)
end

---Notes what a tensor holds after a write, and so what its aliases do.
---@param handle ffi.cdata*
---@param fact dtlua.pipeline.Fact
function Views:write(handle, fact)
  local check, view, known = self.check, self:of(handle), {}
  local had = observe.fact(check, handle)
  observe.note(check, handle, fact)
  if fact.kind == had.kind or fact.kind == "constant" or fact.kind == "sized" then return end
  known[view] = fact
  if fact.place then pass_to_parents(view, known) end
  for _, alias in ipairs(view.aliases) do
    observe.note(check, alias.handle, known[alias] or fact.kind == "mixed" and fact
      or check:lose "a write to a tensor that shares its memory")
  end
end

return Views
