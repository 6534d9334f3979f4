-- Who owns a tensor's handle, and when it is freed.
--
-- A tensor is a small box around a handle. Boxes have no finalizers, which would cost more than a small
-- op. Each is listed in a weak table; after a collection, the handles of those that are gone are freed.
-- C keeps the handles in order of birth, so a scope is simply the youngest of them.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local native = require "dtlua.base.native"
local unordered = require "dtlua.base.unordered"
local unrolled = require "dtlua.base.unrolled"

local C = native.C

ffi.cdef "struct dtlua_tensor { dt_handle __handle; };"

local Box = ffi.typeof("struct dtlua_tensor")
local Arguments = ffi.typeof("dt_argument[?]")
local MIB = 2 ^ 20

local handles = { Box = Box }

local boxes = setmetatable({}, { __mode = "v" }) -- by the slot of the handle; false once swept
local canary = setmetatable({ {} }, { __mode = "v" }) -- emptied by each collection

local istype, adopt_handle, abandon_slot, get_info = ffi.istype, C.dt_handle_adopt, C.dt_handle_abandon, C.dt_get_info
local pressure, effects = C.dt_pressure_flag(), C.dt_effect_count()
local result = ffi.new("dt_handle[?]", C.DT_MAX_RESULTS)

---Whether a value is a tensor, plain or distributed.
---@param value any
---@return boolean
local function is_tensor(value)
  return type(value) == "cdata" and istype(Box, value)
end
handles.is_tensor = is_tensor

---@param op string
---@param x any
---@return ffi.cdata* handle
function handles.of(op, x)
  if not is_tensor(x) then
    local hint = ""
    if checks.is_plain_table(x) then
      hint = "; make one with dt.tensor, or call the method with a colon"
    elseif x == nil or type(x) == "number" then
      hint = checks.COLON_HINT
    end
    errors.raise(op, "needs a tensor, but got %s%s", checks.describe(x), hint)
  end
  return x.__handle
end

local after_frees ---@type function?

---@param callback? function to be called whenever tensors have been freed
function handles.watch_frees(callback)
  after_frees = callback
end

---Frees the tensors whose boxes the collector has taken.
---@param pinned? table<integer, boolean> the slots of handles to leave
function handles.sweep(pinned)
  canary[1] = {}
  for slot = 1, C.dt_handle_slots() - 1 do
    if type(boxes[slot]) == "nil" and not (pinned and pinned[slot]) then
      boxes[slot] = false
      abandon_slot(slot)
    end
  end
  if after_frees then after_frees() end
end

local statistics = ffi.new("dt_statistics") --[[@as any]]

---A collection takes time in proportion to the Lua heap, so a larger heap earns more slack. With only the
---library in it, one takes as long as writing 16 MiB: too long to collect while dead results are still in the caches.
local function allow_growth()
  C.dt_get_statistics(statistics)
  local heap = collectgarbage("count") * 1024
  C.dt_allow_growth(math.max(32 * MIB, math.min(16 * heap, 256 * MIB), statistics.live / 4))
end
allow_growth()

---@param pinned? table<integer, boolean>
local function collect(pinned)
  collectgarbage()
  handles.sweep(pinned)
  allow_growth()
end
handles.collect = collect

---@param handle ffi.cdata*
---@return dt.Tensor
local function adopt(handle)
  if pressure[0] ~= 0 then
    collect()
  elseif canary[1] == nil then
    handles.sweep()
  end
  local box = Box(handle)
  boxes[adopt_handle(handle)] = box
  return box --[[@as dt.Tensor]]
end
handles.adopt = adopt

---The same for a new handle to a tensor's value. A pipeline watches this, to follow the rows of its batch.
---@param handle ffi.cdata*
---@param _original dt.Tensor
---@return dt.Tensor
function handles.adopt_alias(handle, _original)
  return (adopt(handle))
end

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
      pinned[C.dt_handle_slot(argument)] = true
    elseif type(argument) == "cdata" and ffi.typeof(argument) == Arguments then
      local count = select(i + 1, ...) -- an array of arguments is followed by its length, if that is not 1
      for j = 0, (type(count) == "number" and count or 1) - 1 do
        pinned[C.dt_handle_slot(argument[j].tensor)] = true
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

---The tensor that owns a handle. A box that the collector has just taken is made again.
---@param handle ffi.cdata*
---@return dt.Tensor
function handles.owner(handle)
  local slot = C.dt_handle_slot(handle)
  local box = boxes[slot]
  if box and box.__handle == handle then return box end
  local new = Box(handle) --[[@as dt.Tensor]]
  if type(box) == "nil" then boxes[slot] = new end
  return new
end

local watcher, locating ---@type function?, boolean?
local before_call ---@type function?

-- The watcher comes first, since the ops that it runs have sites of their own.
local function watch_and_locate(op, ...)
  if watcher then watcher(op, ...) end
  local line, call = errors.outer_line or nil, nil ---@type string?, string?
  if not line then line, call = (native.is_dry and errors.user_call or errors.user_line)() end
  local is_named = call and call ~= op and not call:find "^__" -- plan/operations.lua splits the two names again
  native.check(C.dt_graph_locate(is_named and op .. "\t" .. call or op, line or "?"), op)
end

---@param callback? fun(op: string, fn: any, ...: any) is shown each `make` and `call` first, and may edit its arrays
function handles.watch_calls(callback)
  watcher, before_call = callback, locating and watch_and_locate or callback
end

---While a graph is recorded, each `make` and `call` tells it the script's line. That takes longer than a small op.
---@param wanted boolean
function handles.locate_calls(wanted)
  locating = wanted
  handles.watch_calls(watcher)
end
handles.locate_calls(native.is_dry)

---Calls a C function whose last parameter receives a handle, and gives the tensor. Hot callers put the call in
---parentheses, since a trace cannot start in a function that ends with a tail call to one that takes `...`.
---@param op string
---@param fn any
---@param ... any its other arguments, at most six
---@return dt.Tensor
function handles.make(op, fn, ...)
  if before_call then before_call(op, fn, ...) end
  local before, arity = effects[0], select("#", ...)
  local status = invoke(fn, arity, ...)
  if status ~= 0 then
    native.check(recover(status, before, ...) and invoke(fn, arity, ...) or status, op)
  end
  return (adopt(result[0]))
end

---@param position integer from 0
---@return dt.Tensor result a later one of the op that `make` has just run
function handles.next_result(position)
  return (adopt(result[position]))
end

---Calls a C function that makes no tensor, but may need memory.
---@param op string
---@param fn any
---@param ... any
function handles.call(op, fn, ...)
  if before_call then before_call(op, fn, ...) end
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
  native.check(get_info(handles.of(op, x), info), op)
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
  if after_frees then after_frees() end
end

---Exempts a tensor from every scope.
---@param x dt.Tensor
---@return dt.Tensor x
function handles.keep(x)
  native.check(C.dt_handle_keep(handles.of("keep", x)), "keep")
  return x
end

local function spare_within(root, start)
  local pending, seen = { root }, { [root] = true }
  local function visit(value)
    if is_tensor(value) then
      C.dt_scope_spare(start, value.__handle)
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

local function spare(value, start)
  if is_tensor(value) then
    C.dt_scope_spare(start, value.__handle)
  elseif type(value) == "table" then
    spare_within(value, start)
  end
end

local function spare_entry(position, values, start)
  spare(values[position], start)
end

local function leave(start, ok, ...)
  local count = select("#", ...)
  if count > 1 then
    unrolled.each(count, spare_entry, { ... }, start)
  else
    spare((...), start)
  end
  C.dt_scope_end(start)
  if after_frees then after_frees() end
  return errors.rethrow(ok, ...)
end

---Calls `fn`, then frees the tensors that it made, also after an error. Those that it returns, also inside
---tables, pass to the enclosing scope.
---@param fn function
---@param ... any
---@return any ...
function handles.scope(fn, ...)
  checks.callable("scope", fn)
  local start = C.dt_scope_begin()
  return leave(start, errors.attempt(fn, ...))
end

return handles
