-- Bringing a value to where a parameter lies.

local dt = require "dtlua.core"

local conform = {}

---Whether two tensors, or recipes, lie in the same way.
---@return boolean
function conform.same_layout(a, b)
  if a.mesh ~= b.mesh then return false end
  local others = b.placements
  for axis, placement in ipairs(a.mesh and a.placements or {}) do
    if placement ~= others[axis] then return false end
  end
  return true
end

---Whether two tensors, or recipes, have the same shape.
---@return boolean
function conform.same_shape(a, b)
  return table.concat(a.shape, " ") == table.concat(b.shape, " ")
end

---`value` with the layout and device of a tensor or recipe: itself, if it has them already. A plain value is
---taken from the mesh's first rank.
---@param value dt.Tensor
---@return dt.Tensor
function conform.to_layout(value, target)
  if not target.mesh then
    value = value.mesh and value:full_tensor() or value
    return value.device == target.device and value or value:to(target.device)
  elseif not value.mesh then
    return dt.distribute_tensor(value, target.mesh, target.placements)
  end
  return conform.same_layout(value, target) and value or value:redistribute(target.mesh, target.placements)
end

return conform
