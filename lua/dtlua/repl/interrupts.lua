-- Ctrl-C in a rank. The signal sets a hook, which raises an error in the user's own code once all ranks have reached
-- the same op (runtime/api/stopping.c). dtlua's code is never stopped halfway, so its tables stay sound.

local ffi = require "ffi"
local autograd = require "dtlua.autograd"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"

local C = native.C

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

local function is_library(frame)
  return frame.source:sub(1, #library) == library
end

-- These only give their function a setting, and a whole training loop may run inside them.
local WRAPPERS = {
  [autograd.with_recording] = true, [handles.scope] = true, [meshes.methods.use] = true, [errors.attempt] = true,
}

---Whether the hook has interrupted code that the library has called in the middle of its own work, such as a module's
---forward, a backward hook or a schedule.
local function is_in_library_call()
  for level = 4, math.huge do
    local frame = debug.getinfo(level, "Sf")
    if not frame or frame.source:find(library .. "repl/", 1, true) then break end
    if is_library(frame) and not WRAPPERS[frame.func] then return true end
  end
  return false
end

---It stays set, so that a loop round a pcall ends too.
local function hook()
  local advice = C.dt_advise_stop()
  local frame = advice ~= C.DT_GO_ON and debug.getinfo(2, "Sl")
  if not frame or frame.currentline <= 0 or is_library(frame) then return end
  if advice == C.DT_MUST_STOP or (not is_in_library_call() and C.dt_pause_for_stop() ~= 0) then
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

---@param progress string the file through which the ranks compare their progress
function interrupts.start(progress)
  native.check(C.dt_open_progress(progress), "dtlua")
  local jit = require "jit"
  jit.off() -- compiled loops ignore hooks
  jit.flush()
  interrupts.reset()
end

return interrupts
