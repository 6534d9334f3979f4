-- x[i], x[{i, {lo, hi}, {}}], and assignment to either.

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

local function set_selector(op, selector, entry)
  if type(entry) == "number" then
    selector.lo, selector.hi, selector.step = checks.integer(op, "an index", entry), 0, 0
  elseif type(entry) ~= "table" then
    local hint = handles.is_tensor(entry) and "; to index by a tensor, use index_select or masked_fill" or ""
    errors.raise(op, "each dim takes a number, a range {lo, hi} or {}, not %s%s", checks.describe(entry), hint)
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
  set_selector(op, selectors[i - 1], key[i])
end

---@return integer count
local function set_selectors(op, key)
  if type(key) ~= "table" then
    set_selector(op, selectors[0], key)
    return 1
  end
  local count = checks.list(op, "the index", key)
  if count > C.DT_MAX_DIMS then
    errors.raise(op, "too many indices: %d", count)
  end
  unrolled.each(count, set_listed_selector, op, key)
  return count
end

---@param x dt.Tensor
---@param key any
---@return dt.Tensor view
function indexing.get(x, key)
  return (handles.make("index", C.dt_get_item, handles.of("index", x), selectors, set_selectors("index", key)))
end

local function assign(op, x, count, value)
  arguments.set(op, operand[0], value)
  handles.call(op, C.dt_set_item, handles.of(op, x), selectors, count, operand)
end

---@param x dt.Tensor
---@param key any
---@param value dt.Operand
function indexing.set(x, key, value)
  assign("assignment", x, set_selectors("assignment", key), value)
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
