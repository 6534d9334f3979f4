-- What a search for a function's variables does not look into: the library's own functions and objects, which tell a
-- program what it needs themselves, and functions and FFI objects whose state Lua cannot see.

local errors = require "dtlua.base.errors"
local ffi = require "ffi"
local unordered = require "dtlua.base.unordered"
local util = require "jit.util"

local opaque = {}

-- The built-in functions whose results depend on more than their arguments, by LuaJIT's number for each.
local stateful = {}
for _, fn in ipairs {
  math.random, math.randomseed, os.time, os.clock, os.date, os.tmpname, os.execute, os.getenv, os.remove, os.rename,
  os.setlocale, io.read, io.lines, io.open, io.input, io.tmpfile, io.popen, ffi.errno,
  io.stdin.read, io.stdin.lines, io.stdin.seek, io.stdin:lines(), coroutine.wrap(function() end),
  (""):gmatch "", load, loadstring, loadfile, dofile, getfenv, setfenv, debug.getupvalue, debug.setupvalue,
  debug.getlocal, debug.setlocal, debug.getregistry,
} do
  stateful[util.funcinfo(fn).ffid or "other"] = true
end

---Whether a function that is not written in Lua may keep state, as any from another library may.
---@param info table its jit.util.funcinfo
---@return boolean
function opaque.has_state(info)
  return not info.ffid or stateful[info.ffid] == true
end

---@param value any
---@return boolean
local function is_library_function(value)
  local info = type(value) == "function" and util.funcinfo(value)
  return info and info.source ~= nil and errors.is_library(info)
end

local function is_callable(value)
  local metatable = type(value) == "table" and debug.getmetatable(value)
  return type(value) == "function" or metatable and rawget(metatable, "__call") ~= nil
end

---The library's functions that are known to hold none of the user's.
local wraps_nothing = setmetatable({}, { __mode = "k" })
opaque.wraps_nothing = wraps_nothing

local function add_wrapped(fn, found, seen)
  seen[fn] = true
  for i = 1, wraps_nothing[fn] and 0 or debug.getinfo(fn, "u").nups do
    local _, value = debug.getupvalue(fn, i)
    if is_callable(value) and not seen[value] then
      if is_library_function(value) then
        add_wrapped(value, found, seen)
      elseif type(value) == "table" or util.funcinfo(value).source then
        found[#found + 1] = value
      end
    end
  end
end

---The user's functions that one of the library's holds, as the result of dt.local_map does.
---@param fn function
---@return any[]
function opaque.wrapped_by(fn)
  local found = {}
  add_wrapped(fn, found, {})
  wraps_nothing[fn] = #found == 0
  return found
end

local of_library = setmetatable({}, { __mode = "k" })

---Whether a metatable is that of a mesh, an optimizer, a loader or the like. A class of modules is the user's.
---@param metatable? table
---@return boolean
function opaque.is_library_type(metatable)
  if metatable and of_library[metatable] == nil then
    local any, all = false, rawget(metatable, "class_name") == nil
    for _, value in unordered(metatable) do
      if all and type(value) == "function" then
        any, all = true, is_library_function(value)
      end
    end
    of_library[metatable] = any and all
  end
  return metatable ~= nil and of_library[metatable]
end

---How many bytes hold all the state of an FFI object: none for a scalar or a type, which cannot change, and nil for
---one that may lead to other memory.
---@param object ffi.cdata*
---@return integer?
function opaque.bytes_of(object)
  local declaration = tostring(ffi.typeof(object))
  if declaration:find "[*&(]" or declaration:find "struct " or declaration:find "union " then
    return tostring(object) == declaration and 0 or nil
  end
  return declaration:find "%[" and tostring(object) ~= declaration and ffi.sizeof(object) or 0
end

---Whether one object may stand for a new one at each call, as a shape, a placement, a mesh or a 64-bit number may.
---@param value any
---@return boolean
function opaque.is_constant(value)
  if type(value) == "cdata" then
    return opaque.bytes_of(value) == 0
  end
  return type(value) == "table" and opaque.is_library_type(debug.getmetatable(value)) or is_library_function(value)
    and #opaque.wrapped_by(value) == 0
end

return opaque
