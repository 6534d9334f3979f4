-- Keys and plain values as printable ASCII, which is how a checkpoint stores them.
--
-- A key reads like Lua: state.model.blocks["a.b"][1] is `model.blocks["a.b"][1]`. Each path has one key, and each
-- key one path.

local ffi = require "ffi"

local text = { MAX_DEPTH = 32 }

local function escape(bytes)
  return (bytes:gsub('[%c"\\\128-\255]', function(byte) return ("\\%03d"):format(byte:byte()) end))
end

local function unescape(escaped)
  local bytes = escaped:gsub("\\(%d%d%d)", function(code) return string.char(tonumber(code) % 256) end)
  return escape(bytes) == escaped and bytes or nil
end

local NOT_FINITE = { nan = 0 / 0, inf = math.huge, ["-inf"] = -math.huge }

---With the fewest digits, from 15, that give the same number back.
local function format_number(number)
  for digits = 15, 16 do
    local short = ("%." .. digits .. "g"):format(number)
    if tonumber(short) == number then return short end
  end
  return number ~= number and "nan" or ("%.17g"):format(number)
end

local function parse_number(digits)
  return NOT_FINITE[digits] or (digits:find "^[-+.e%d]+$" and tonumber(digits) or nil)
end

local function parse_integer(c_type, digits)
  local value = ffi.new("uint64_t", 0)
  for digit in digits:gmatch "%d" do
    value = value * 10 + tonumber(digit)
  end
  value = ffi.new(c_type, digits:find "^%-" and -value or value)
  if tostring(value):match "^%-?%d+" == digits then return value end
end

local BOOLEANS = { ["true"] = true, ["false"] = false }

local PARSERS = {
  number = parse_number,
  string = unescape,
  boolean = function(word) return BOOLEANS[word] end,
  int64 = function(digits) return parse_integer("int64_t", digits) end,
  uint64 = function(digits) return parse_integer("uint64_t", digits) end,
  table = function(contents) return contents == "{}" and {} or nil end,
}

---@param value any
---@return string? type nil for a value that cannot be stored
---@return string? text
function text.of_value(value)
  local kind = type(value)
  if kind == "number" then
    return kind, format_number(value)
  elseif kind == "string" then
    return kind, escape(value)
  elseif kind == "boolean" then
    return kind, tostring(value)
  elseif kind == "cdata" and (ffi.istype("int64_t", value) or ffi.istype("uint64_t", value)) then
    return ffi.istype("int64_t", value) and "int64" or "uint64", tostring(value):match "^%-?%d+"
  end
end

---@param kind string
---@param stored string
---@return any value nil if they make none
function text.to_value(kind, stored)
  return (PARSERS[kind] or function() end)(stored)
end

---The key of a table's field.
---@param key string the table's own, which is "" for the state
---@param field string|number|boolean
---@return string
function text.join(key, field)
  if type(field) ~= "string" then
    return ("%s[%s]"):format(key, select(2, text.of_value(field == 0 and 0 or field)))
  elseif field:find "^[0-9A-Za-z_-]+$" and field ~= "__metadata__" then -- which safetensors reserves
    return key == "" and field or key .. "." .. field
  end
  return ('%s["%s"]'):format(key, escape(field))
end

local function read_field(key, position)
  local word, after = key:match("^%.?([0-9A-Za-z_-]+)()", position)
  if word then return word, after end
  word, after = key:match('^%["([^"]*)"%]()', position)
  if word then return unescape(word), after end
  word, after = key:match("^%[([^%]]*)%]()", position)
  if BOOLEANS[word] ~= nil then return BOOLEANS[word], after end
  return word and word ~= "nan" and parse_number(word) or nil, after
end

---@param key string
---@return any[]? fields nil if no state gives this key
---@return string[]? keys of each field in turn, the last being `key`
function text.split(key)
  local fields, keys, position = {}, { [0] = "" }, 1
  repeat
    local field, after = read_field(key, position)
    if field == nil or #fields == text.MAX_DEPTH then return nil end
    fields[#fields + 1], keys[#keys + 1], position = field, text.join(keys[#keys], field), after
  until position > #key
  if keys[#keys] == key then return fields, keys end
end

return text
