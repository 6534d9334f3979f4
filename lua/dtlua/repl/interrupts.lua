-- Ctrl-C in a rank. The signal sets a hook, which raises an error at the next instruction of the user's own code.
-- dtlua's code is never stopped halfway, so its tables stay sound.

local ffi = require "ffi"
local C = require("dtlua.native").C

ffi.cdef [[
  int dtlua_repl_sethook(void *, void *, int, int) __asm__("lua_sethook");
  void *dtlua_repl_gethook(void *) __asm__("lua_gethook");
]]

local LUA_MASKCOUNT = 8
local library = debug.getinfo(1, "S").source:match "^(.*)repl/interrupts%.lua$"

local interrupts = {
  ---@type string? where the code was stopped
  place = nil,
}

-- All coroutines share LuaJIT's hook, and this one has an address that Lua code can learn.
local thread = coroutine.create(function() end)

local function state()
  return ffi.cast("void *", tonumber(("%p"):format(thread)))
end

---It stays set, so that a loop round a pcall ends too.
local function hook()
  local frame = debug.getinfo(2, "Sl")
  if frame.currentline > 0 and frame.source:sub(1, #library) ~= library then
    interrupts.place = interrupts.place or frame.short_src .. ":" .. frame.currentline
    error("interrupted", 0)
  end
end

---Forgets any Ctrl-C so far, and prepares for the next.
function interrupts.reset()
  interrupts.place = nil
  debug.sethook(hook, "", 2 ^ 30)
  C.dt_hook_on_interrupt(ffi.C.dtlua_repl_sethook, state(), ffi.C.dtlua_repl_gethook(state()), LUA_MASKCOUNT)
  ffi.C.dtlua_repl_sethook(state(), nil, 0, 0)
end

function interrupts.start()
  local jit = require "jit"
  jit.off() -- compiled loops ignore hooks
  jit.flush()
  interrupts.reset()
end

return interrupts
