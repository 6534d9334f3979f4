-- Tries an input as placements, and as a checkpoint's key or value. What is accepted must survive being written and
-- read again, and what is refused must get one of dtlua's own errors.

jit.off() -- compiled code calls no hooks
package.path = "lua/?.lua;lua/?/init.lua"

local placements = require "dtlua.layout.placements"
local text = require "dtlua.io.checkpoint.text"

local OPS = {parse_placements = true, Shard = true, StridedShard = true, Partial = true}

local function try_placements(input)
  local ok, result = pcall(placements.parse, input)
  if not ok then
    assert(OPS[result:match "^spec/fuzz/texts.lua:%d+: ([%a_]+): "], result)
    return
  end
  local again = placements.parse(tostring(result))
  assert(#result >= 1 and #result <= 8 and #again == #result)
  for axis, placement in ipairs(result) do assert(again[axis] == placement) end
end

local function try_key(input)
  local fields, key = text.split(input), ""
  for _, field in ipairs(fields or {}) do key = text.join(key, field) end
  assert(not fields or key == input)
  assert(text.split(text.join("", input))[1] == input)
end

local function try_value(input)
  for _, kind in ipairs {"number", "string", "boolean", "int64", "uint64"} do
    local value = text.to_value(kind, input)
    assert(type(value) == "nil" or value ~= value or text.to_value(text.of_value(value)) == value)
  end
  assert(text.to_value(text.of_value(input)) == input)
end

return function(input)
  try_placements(input)
  try_key(input)
  try_value(input)
end
