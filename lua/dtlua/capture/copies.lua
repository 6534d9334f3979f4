-- A captured function gets copies of the plain tables among its arguments. What it assigns in them is one more result
-- of the program, which each call then assigns in the caller's tables.

local trees = require "dtlua.capture.trees"
local unordered = require "dtlua.base.unordered"

local copies = {}

---@alias dtlua.Assignment {table: integer, key: any} the table is a position in what `list_tables` gives

---@param outlines dtlua.Outline[]
---@param values table whose entries `keys`, or else 1, 2 and so on, have those outlines
local function list_tables(list, outlines, values, keys)
  for i, outline in ipairs(outlines) do
    if outline.keys then
      list[#list + 1] = values[not keys and i or keys[i]]
      list_tables(list, outline.children, list[#list], outline.keys)
    end
  end
  return list
end

---Call before the function. What it gives is called after, and lists the assignments and their values.
---@param outlines dtlua.Outline[]
---@param arguments any[] the copies
---@return fun(): dtlua.Assignment[], any[]
function copies.watch(outlines, arguments)
  local tables, before = list_tables({}, outlines, arguments), {}
  for i, copy in ipairs(tables) do
    before[i] = {}
    for key, value in unordered(copy) do
      before[i][key] = value
    end
  end
  return function()
    local assignments, values = {}, {}
    for i, copy in ipairs(tables) do
      for _, key in ipairs(trees.keys(before[i], copy)) do
        if not trees.same_leaf(before[i][key], copy[key]) then
          assignments[#assignments + 1] = { table = i, key = key }
          values[#assignments] = copy[key]
        end
      end
    end
    return assignments, values
  end
end

---@param assignments dtlua.Assignment[]
---@param values any[]
---@param outlines dtlua.Outline[]
---@param arguments any[] the caller's
function copies.assign(assignments, values, outlines, arguments)
  local tables = list_tables({}, outlines, arguments)
  for i, assignment in ipairs(assignments) do
    tables[assignment.table][assignment.key] = values[i]
  end
end

return copies
