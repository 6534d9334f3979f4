-- Loads the C library, and turns its statuses into errors.

if not rawget(_G, "jit") then
  error("dtlua needs LuaJIT, but this is " .. _VERSION .. "; run the script with dtlua or luajit", 0)
end

local ffi = require "ffi"
local errors = require "dtlua.errors"

local VERSION = "0.1.0"

---@return string
local function find_library()
  local chosen = os.getenv("DTLUA_LIBRARY")
  if chosen and chosen ~= "" then
    return chosen
  end
  local here = debug.getinfo(1, "S").source:match("^@(.*)native%.lua$") or ""
  local path = package.searchpath("libdtlua", here .. "../../build/?.so;" .. package.cpath)
  if not path then
    error("dtlua: libdtlua.so was not found; build it with make, or name it in DTLUA_LIBRARY", 0)
  end
  return path
end

local path = find_library()
local C = ffi.load(path) --[[@as any]]
ffi.cdef [[
const char *dt_version(void);
const char *dt_declarations(void);
]]
if ffi.string(C.dt_version()) ~= VERSION then
  error(("dtlua %s cannot use %s, which is version %s"):format(VERSION, path, ffi.string(C.dt_version())), 0)
end
ffi.cdef(ffi.string(C.dt_declarations()))

local native = { C = C, version = VERSION }

---@param status integer
---@param op string
function native.check(status, op)
  if status ~= 0 then
    errors.raise(op, "%s", ffi.string(C.dt_last_error()))
  end
end

return native
