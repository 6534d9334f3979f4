-- Who owns a tensor's handle, and when it is freed.
--
-- A tensor is a small box around a handle. Boxes have no finalizers, which would cost more than a small
-- op. Each is listed in a weak table; after a collection, the handles of those that are gone are freed.
-- The list is in order of birth, so a scope is simply its tail.

local ffi = require "ffi"
local checks = require "dtlua.checks"
local errors = require "dtlua.errors"
local native = require "dtlua.native"
local unordered = require "dtlua.unordered"

local C = native.C

ffi.cdef [[
struct dtlua_tensor { dt_handle __handle; double __spared; };
struct dtlua_entry { dt_handle handle; double birth; };
]]

local Box = ffi.typeof("struct dtlua_tensor")
local Entries = ffi.typeof("struct dtlua_entry[?]")
local Arguments = ffi.typeof("dt_argument[?]")
local KEPT = math.huge -- a value of __spared; otherwise it is the latest scope that returned the tensor
local MIB = 2 ^ 20

local handles = { Box = Box }

local boxes = setmetatable({}, { __mode = "v" })
local canary = setmetatable({ {} }, { __mode = "v" }) -- emptied by each collection
local capacity = 1024
local entries = Entries(capacity + 1) -- from 1, like boxes
local count, births, scopes = 0, 0, 0
local count_limit = 2 ^ 18 -- even tensors with no data cost memory that Lua cannot see

local pressure, effects = C.dt_pressure_flag(), C.dt_effect_count()
local result = ffi.new("dt_handle[1]")

---Whether a value is a tensor, plain or distributed.
---@param value any
---@return boolean
local function is_tensor(value)
  return type(value) == "cdata" and ffi.istype(Box, value)
end
handles.is_tensor = is_tensor

---@param op string
---@param x any
---@return ffi.cdata* handle
function handles.of(op, x)
  if not is_tensor(x) then
    local hint = ""
    if type(x) == "table" and not getmetatable(x) then
      hint = "; make one with dt.tensor, or call the method with a colon"
    elseif x == nil or type(x) == "number" then
      hint = checks.COLON_HINT
    end
    errors.raise(op, "needs a tensor, but got %s%s", checks.describe(x), hint)
  end
  return x.__handle
end

local after_frees ---@type function?

---@param watcher? function to be called whenever tensors have been freed
function handles.watch_frees(watcher)
  after_frees = watcher
end

---Frees the tensors from position `first` on that `stays` refuses, and closes the gaps.
---@param first integer
---@param stays fun(box: any, position: integer, context: any): boolean
---@param context any
local function compact(first, stays, context)
  local kept = first - 1
  for i = first, count do
    local box = boxes[i]
    boxes[i] = nil
    if stays(box, i, context) then
      kept = kept + 1
      boxes[kept], entries[kept].handle, entries[kept].birth = box, entries[i].handle, entries[i].birth
    else
      C.dt_free(entries[i].handle) -- which may have been done by hand
    end
  end
  count = kept
  if after_frees then after_frees() end
end

local function is_reachable(box, position, pinned)
  return box ~= nil or (pinned ~= nil and pinned[tostring(entries[position].handle)] == true)
end

---Frees the tensors whose boxes the collector has taken.
---@param pinned? table<string, boolean> handles to leave
function handles.sweep(pinned)
  canary[1] = {}
  compact(1, is_reachable, pinned)
end

local statistics = ffi.new("dt_statistics") --[[@as any]]

---A collection takes time in proportion to the Lua heap, so a larger heap earns more slack.
local function allow_growth()
  C.dt_get_statistics(statistics)
  local heap = collectgarbage("count") * 1024
  C.dt_allow_growth(math.max(32 * MIB, math.min(16 * heap, 256 * MIB), statistics.live / 4))
  count_limit = 2 * count + 2 ^ 18
end
allow_growth()

---@param pinned? table<string, boolean>
local function collect(pinned)
  collectgarbage()
  handles.sweep(pinned)
  allow_growth()
end
handles.collect = collect

local function make_room()
  if pressure[0] ~= 0 or count >= count_limit then
    collect()
  elseif canary[1] == nil then
    handles.sweep()
  end
  if count == capacity then
    local grown = Entries(2 * capacity + 1)
    ffi.copy(grown, entries, ffi.sizeof(entries) or 0)
    entries, capacity = grown, 2 * capacity
  end
end

---@param handle ffi.cdata*
---@return dt.Tensor
local function adopt(handle)
  if count == capacity or count >= count_limit or pressure[0] ~= 0 or canary[1] == nil then
    make_room()
  end
  local box = Box(handle, 0)
  count, births = count + 1, births + 1
  boxes[count], entries[count].handle, entries[count].birth = box, handle, births
  return box --[[@as dt.Tensor]]
end
handles.adopt = adopt

---After a failed call, collects if it ran out of memory and can safely be made again. The boxes of its
---arguments may be unreachable by now, so their handles are pinned.
---@param status integer
---@param effects_before integer
---@param ... any the call's arguments
---@return boolean again
local function recover(status, effects_before, ...)
  if status ~= C.DT_ERROR_MEMORY or effects[0] ~= effects_before then
    return false
  end
  local pinned = {}
  for i = 1, select("#", ...) do
    local argument = select(i, ...)
    if type(argument) == "cdata" and ffi.istype("dt_handle", argument) then
      pinned[tostring(argument)] = true
    elseif type(argument) == "cdata" and ffi.typeof(argument) == Arguments then
      for j = 0, ffi.sizeof(argument) / ffi.sizeof("dt_argument") - 1 do
        pinned[tostring(argument[j].tensor)] = true
      end
    end
  end
  collect(pinned)
  return true
end

local function invoke(fn, arity, a, b, c, d, e, f)
  if arity == 4 then
    return (fn(a, b, c, d, result))
  elseif arity == 5 then
    return (fn(a, b, c, d, e, result))
  elseif arity == 1 then
    return (fn(a, result))
  elseif arity == 2 then
    return (fn(a, b, result))
  elseif arity == 3 then
    return (fn(a, b, c, result))
  end
  assert(arity == 6)
  return (fn(a, b, c, d, e, f, result))
end

---Calls a C function whose last parameter receives a handle, and gives the tensor.
---@param op string
---@param fn any
---@param ... any its other arguments, at most six
---@return dt.Tensor
function handles.make(op, fn, ...)
  local before, arity = effects[0], select("#", ...)
  local status = invoke(fn, arity, ...)
  if status ~= 0 then
    native.check(recover(status, before, ...) and invoke(fn, arity, ...) or status, op)
  end
  return adopt(result[0])
end

---Calls a C function that makes no tensor, but may need memory.
---@param op string
---@param fn any
---@param ... any
function handles.call(op, fn, ...)
  local before = effects[0]
  local status = fn(...)
  if status ~= 0 then
    native.check(recover(status, before, ...) and fn(...) or status, op)
  end
end

local info = ffi.new("dt_info")

---A tensor's metadata, valid until the next call.
---@param op string
---@param x any
---@return any info a dt_info
function handles.info(op, x)
  native.check(C.dt_get_info(handles.of(op, x), info), op)
  return info
end

local version = ffi.new("double[1]")

---How often this rank has written to a tensor's memory; nil if the tensor was freed.
---@param x any
---@return number?
function handles.version(x)
  return C.dt_get_version(x.__handle, version) == 0 and version[0] or nil
end

---Frees a tensor's memory now, unless views or pending transfers still use it.
---@param x dt.Tensor
function handles.free(x)
  native.check(C.dt_free(handles.of("free", x)), "free")
  if rawequal(boxes[count], x) then
    boxes[count] = nil
    count = count - 1
  end
  if after_frees then after_frees() end
end

---Exempts a tensor from every scope.
---@param x dt.Tensor
---@return dt.Tensor x
function handles.keep(x)
  handles.info("keep", x)
  local box = x --[[@as any]]
  box.__spared = KEPT
  return x
end

local function spare(box, scope)
  if box.__spared ~= KEPT then
    box.__spared = scope
  end
end

local function spare_within(root, scope)
  local pending, seen = { root }, { [root] = true }
  local function visit(value)
    if is_tensor(value) then
      spare(value, scope)
    elseif type(value) == "table" and not seen[value] then
      seen[value], pending[#pending + 1] = true, value
    end
  end
  while #pending > 0 do
    for key, value in unordered(table.remove(pending)) do
      visit(key)
      visit(value)
    end
  end
end

local function is_spared(box, _, scope)
  return box ~= nil and box.__spared >= scope
end

local function leave(start, ok, ...)
  scopes = scopes + 1 -- numbered on leaving, so that what an inner scope spared is not spared again
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if is_tensor(value) then
      spare(value, scopes)
    elseif type(value) == "table" then
      spare_within(value, scopes)
    end
  end
  local first = count + 1
  while first > 1 and entries[first - 1].birth > start do
    first = first - 1
  end
  compact(first, is_spared, scopes)
  return errors.rethrow(ok, ...)
end

---Calls `fn`, then frees the tensors that it made, also after an error. Those that it returns, also inside
---tables, pass to the enclosing scope.
---@param fn function
---@param ... any
---@return any ...
function handles.scope(fn, ...)
  checks.callable("scope", fn)
  local start = births
  return leave(start, errors.attempt(fn, ...))
end

return handles
