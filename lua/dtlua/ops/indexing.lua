-- x[i], x[{i, {lo, hi}, {}}], and assignment to either. A key with a tensor or "..." goes on to advanced_indexing.

local ffi = require "ffi"
local arguments = require "dtlua.base.arguments"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local unrolled = require "dtlua.base.unrolled"
local C = require("dtlua.base.native").C

local indexing = {}

local END = 2 ^ 53 -- of any dim
local selectors = ffi.new("dt_selector[?]", C.DT_MAX_DIMS)
local operand = arguments.array(1)

-- It is built on the ops, and few programs need it at their start.
local function advanced()
  return require "dtlua.ops.advanced_indexing"
end

---@return boolean? is_advanced
local function set_selector(op, selector, entry)
  if type(entry) == "number" then
    selector.lo, selector.hi, selector.step = checks.integer(op, "an index", entry), 0, 0
  elseif type(entry) ~= "table" then
    if handles.is_tensor(entry) or entry == "..." then return true end
    errors.raise(op, 'each dim takes a number, a range {lo, hi}, {}, "..." or a tensor, not %s', checks.describe(entry))
  else
    local length = checks.list(op, "a range", entry)
    if length ~= 0 and length ~= 2 then
      errors.raise(op, "a range is {lo, hi}, or {} for everything; for a step, use slice")
    end
    local hi = entry[2] ~= math.huge and entry[2] or END
    selector.lo = checks.integer(op, "the start of a range", entry[1] or 0)
    selector.hi, selector.step = checks.integer(op, "the end of a range", hi), 1
  end
end

local function set_listed_selector(i, op, key)
  return (set_selector(op, selectors[i - 1], key[i]))
end

---@return integer|false count false if the key is more than numbers and ranges
local function set_selectors(op, key)
  if type(key) ~= "table" then
    return not set_selector(op, selectors[0], key) and 1
  end
  local count = checks.list(op, "the index", key)
  if count > C.DT_MAX_DIMS then
    errors.raise(op, "too many indices: %d", count)
  end
  return not unrolled.each(count, set_listed_selector, op, key) and count
end

---@param x dt.Tensor
---@param key any
---@return dt.Tensor part a view, unless the key has a tensor
function indexing.get(x, key)
  local count = set_selectors("index", key)
  if not count then return (advanced().index(x, key)) end
  return (handles.make("index", C.dt_get_item, handles.of("index", x), selectors, count))
end

local function assign(op, x, count, value)
  arguments.set(op, operand[0], value)
  handles.call(op, C.dt_set_item, handles.of(op, x), selectors, count, operand)
end

---@param x dt.Tensor
---@param key any
---@param value dt.Operand
function indexing.set(x, key, value)
  local count = set_selectors("assignment", key)
  if count then assign("assignment", x, count, value) else advanced().assignment(x, key, value, false) end
end

---Assigns to all of x.
---@param op string
---@param x dt.Tensor
---@param value dt.Operand
---@return dt.Tensor x
function indexing.overwrite(op, x, value)
  handles.of(op, x)
  assign(op, x, 0, value)
  return x
end

return indexing
