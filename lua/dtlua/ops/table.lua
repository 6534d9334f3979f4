-- All the rows of the op table that users can call, by name and as a sorted list.

local rows = require "dtlua.ops.rows"

---@type table<string|integer, dtlua.ops.Row>
local all = {}

local names = {}
rows.each_name(function(name, row_name)
  names[#names + 1] = name == row_name and name or nil
end)
table.sort(names)
for i, name in ipairs(names) do
  all[i], all[name] = rows.find(name), rows.find(name)
end

return all
