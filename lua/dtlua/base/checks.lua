-- Checks of arguments. The FFI would silently truncate 2.7, so nothing reaches it unchecked.

local ffi = require "ffi"
local errors = require "dtlua.base.errors"
local next = require "dtlua.base.next"
local unordered = require "dtlua.base.unordered"
local unrolled = require "dtlua.base.unrolled"

local raise = errors.raise
local checks = { COLON_HINT = "; was a method called with a dot in place of a colon?" }

local NO_OPTIONS = {}
local MAX_DIMS = 8

---@param value any
---@return string
function checks.describe(value)
  local kind = type(value)
  if kind == "string" then
    return ('the string "%s"'):format(#value > 40 and value:sub(1, 40) .. "..." or value)
  elseif kind == "nil" or kind == "number" or kind == "boolean" then
    return tostring(value)
  elseif kind == "cdata" and tostring(ffi.typeof(value)):find("dtlua_tensor") then
    return "a tensor"
  elseif kind == "table" and (debug.getmetatable(value) or {}).__tostring then
    return tostring(value)
  end
  return "a " .. kind
end

---As in "[2, 3]". A tensor's own `shape` prints so by itself.
---@param sizes integer[]
---@return string
function checks.shape_text(sizes)
  return "[" .. table.concat(sizes, ", ") .. "]"
end

---@param value any
---@return boolean whole whether it is a number that counts as an integer
function checks.is_whole(value)
  return type(value) == "number" and value % 1 == 0 and value <= 2 ^ 53 and value >= -2 ^ 53
end

---@param op string
---@param what string
---@param value any
---@return integer
function checks.integer(op, what, value)
  if not checks.is_whole(value) then
    local large = type(value) == "number" and math.abs(value) > 2 ^ 53
    raise(op, large and "%s is too large: %s" or "%s must be a whole number, not %s", what, checks.describe(value))
  end
  return value
end

---For values that reach C as 32 bits, where a large one would wrap around.
---@param op string
---@param what string
---@param value any
---@return integer
function checks.small_integer(op, what, value)
  if math.abs(checks.integer(op, what, value)) >= 2 ^ 31 then
    raise(op, "%s is too large: %s", what, checks.describe(value))
  end
  return value
end

---@param op string
---@param dim any
---@param ndim integer
---@return integer dim counted from 0
function checks.dim(op, dim, ndim)
  if checks.integer(op, "the dim", dim) < -ndim or dim >= ndim then
    raise(op, "dim %d is out of range for a tensor of %d dim%s; dims count from 0", dim, ndim, ndim == 1 and "" or "s")
  end
  return dim % ndim
end

---Whether a value is a table of data, and not an object.
---@param value any
---@return boolean
function checks.is_plain_table(value)
  return type(value) == "table" and debug.getmetatable(value) == nil
end

---Whether a value can be called. A tensor cannot, though all cdata share a metatable that has `__call`.
---@param value any
---@return boolean
function checks.is_callable(value)
  if type(value) ~= "table" and type(value) ~= "userdata" then return type(value) == "function" end
  return (debug.getmetatable(value) or {}).__call ~= nil
end

---@param op string
---@param value any
function checks.callable(op, value)
  if not checks.is_callable(value) then raise(op, "needs a function, but got %s", checks.describe(value)) end
end

---@generic T
---@param op string
---@param what string
---@param value T
---@param kind type
---@param default? any for a value that is nil
---@return T
function checks.typed(op, what, value, kind, default)
  if type(value) == "nil" and default ~= nil then
    return default
  elseif type(value) ~= kind then
    raise(op, "%s must be a %s, not %s", what, kind, checks.describe(value))
  end
  return value
end

---@param op string
---@param what string
---@param value any
---@param choices string[] two or more
---@return string
function checks.choice(op, what, value, choices)
  for _, choice in ipairs(choices) do
    if rawequal(value, choice) then return value end
  end
  raise(op, '%s must be "%s" or "%s", not %s', what, table.concat(choices, '", "', 1, #choices - 1), choices[#choices],
    checks.describe(value))
  return value
end

---@param op string
---@param what string
---@param value any
---@return integer length
function checks.list(op, what, value)
  if type(value) ~= "table" then
    raise(op, "%s must be a list, not %s", what, checks.describe(value))
  end
  local length, count = #value, 0
  if next(value, length > 0 and length or nil) == nil and (length == 0 or next(value) == 1) then
    return length -- without a loop, which would keep callers from being compiled; they find gaps as nil entries
  end
  for _ in unordered(value) do
    count = count + 1
  end
  if value == package.loaded.dtlua then
    raise(op, "%s is dt itself; call dt's functions with a dot, not a colon", what)
  elseif count ~= length then
    raise(op, "%s must be a list, with no gaps and no named entries", what)
  end
  return length
end

local function copy_integer(i, op, what, list, array)
  local value = list[i]
  array[i - 1] = checks.is_whole(value) and value or checks.integer(op, "an entry of " .. what, value)
end

---Copies a list of at most 8 whole numbers, such as a shape, into a C array.
---@param op string
---@param what string
---@param list any
---@param array ffi.cdata*
---@return integer length
function checks.integers(op, what, list, array)
  local length = checks.list(op, what, list)
  if length > MAX_DIMS then
    raise(op, "%s has %d entries, but a tensor has at most %d dims", what, length, MAX_DIMS)
  end
  unrolled.each(length, copy_integer, op, what, list, array)
  return length
end

---The key of `options` after one that is among the first allowed; any other key itself.
local function pass_known(options, key, allowed)
  if key ~= nil and options[key] ~= nil and (key == allowed[1] or key == allowed[2] or key == allowed[3]
    or key == allowed[4] or key == allowed[5] or key == allowed[6]) then
    key = next(options, key)
  end
  return key
end

---@param op string
---@param options any
---@param allowed string[]
---@return table options an empty table, not to be changed, in place of nil
function checks.options(op, options, allowed)
  if type(options) == "nil" then -- a NULL pointer equals nil too
    return NO_OPTIONS
  elseif type(options) ~= "table" then
    local hint = #allowed > 0 and "; options go in a trailing table" or ""
    raise(op, "unexpected argument %s%s", checks.describe(options), hint)
  end
  local rest = pass_known(options, (next(options)), allowed) -- without a loop, for up to three options
  if pass_known(options, pass_known(options, rest, allowed), allowed) == nil then
    return options
  end
  for key in unordered(options) do
    local known = false
    for i = 1, #allowed do
      known = known or allowed[i] == key
    end
    if not known then
      local hint = type(key) == "string" and errors.suggest(key, allowed) or ""
      if hint == "" then
        hint = #allowed == 0 and "; there are none" or "; the options are " .. table.concat(allowed, ", ")
      end
      raise(op, 'unknown option "%s"%s', tostring(key), hint)
    elseif options[key] == nil then
      raise(op, 'the option "%s" is a NULL pointer', key)
    end
  end
  return options
end

---Refuses the arguments after the last that a function takes. Nil and an empty table say nothing, so they pass.
---@param op string
---@param ... any
function checks.no_more(op, ...)
  for i = 1, select("#", ...) do
    checks.options(op, (select(i, ...)), NO_OPTIONS)
  end
end

return checks
