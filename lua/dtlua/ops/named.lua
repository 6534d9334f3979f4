-- For ops in Lua whose optional arguments may come by position or in the table of options.

local call = require "dtlua.ops.call"
local checks = require "dtlua.base.checks"

---@param op string
---@param names string[] in the order of their positions
---@param ... any values by position, and then perhaps the options
---@return table<string, any> by name
return function(op, names, ...)
  local values, count, options = {...}, select("#", ...), nil
  while count > 0 and values[count] == nil do count = count - 1 end
  if call.is_options(values[count]) then options, values[count], count = values[count], nil, count - 1 end
  if count > #names then checks.no_more(op, unpack(values, #names + 1, count)) end
  options = checks.options(op, options, names)
  local given = {}
  for i, name in ipairs(names) do
    given[name] = call.either(op, name, values[i], options[name])
  end
  return given
end
