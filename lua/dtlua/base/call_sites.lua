-- For --check: tells the library the script's line before each call, so that ranks can compare their lines.

local ffi = require "ffi"
local errors = require "dtlua.base.errors"

-- These never communicate, and are called too often to walk the stack for.
local LOCAL = {
  dt_free = true, dt_get_info = true, dt_last_error = true, dt_interrupt = true,
  dt_handle_adopt = true, dt_handle_abandon = true, dt_handle_keep = true,
  dt_scope_begin = true, dt_scope_spare = true, dt_scope_end = true,
}

---@param library any the FFI's namespace
---@return any library one that has the same members
return function(library)
  return setmetatable({}, {
    __index = function(members, name)
      local member = library[name]
      members[name] = member
      if type(member) == "cdata" and not LOCAL[name] and tostring(ffi.typeof(member)):find "%(%)>$" then
        members[name] = function(...)
          library.dt_set_call_site(errors.user_line() or "")
          return (member(...))
        end
      end
      return members[name]
    end,
  })
end
