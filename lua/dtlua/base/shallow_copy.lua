-- Copying one level of a table.

local unordered = require "dtlua.base.unordered"

---A new table with the same raw fields, and no metatable.
---@param original table
---@return table
return function(original)
  local copy = {}
  for key, value in unordered(original) do
    copy[key] = value
  end
  return copy
end
