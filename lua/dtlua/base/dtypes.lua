-- Dtype names and their numbers in C.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local C = require("dtlua.base.native").C

---@alias dt.Dtype "bool"|"uint8"|"int8"|"int16"|"int32"|"int64"|"float16"|"bfloat16"|"float32"|"float64"|"complex64"

local ALL = {
  "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64", "complex64",
}

local dtypes = {
  ---@type table<integer, dt.Dtype>
  names = {},
  ---@type table<string, integer>
  codes = {},
}

for _, name in ipairs(ALL) do
  local code = C["DT_" .. name:upper()]
  dtypes.names[code] = name
  dtypes.codes[name] = code
end

---@param op string
---@param name any
---@return integer
function dtypes.code(op, name)
  local code = dtypes.codes[name]
  if not code then
    local hint = errors.suggest(name, ALL)
    errors.raise(op, "%s is not a dtype%s", checks.describe(name),
      hint ~= "" and hint or "; the dtypes are " .. table.concat(ALL, ", "))
  end
  return code
end

return dtypes
