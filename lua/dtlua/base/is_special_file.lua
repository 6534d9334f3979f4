-- Telling a device, a pipe or a folder from a regular file, without opening it.

local ffi = require "ffi"
local sys = require "dtlua.base.sys"

local AT_FDCWD, STATX_TYPE, MODE, REGULAR = -100, 1, 14, 8 -- Linux's numbers

---Whether a path exists and is no regular file.
---@param path string
---@return boolean
return function(path)
  local status = ffi.new("uint16_t[128]") -- a struct statx, which is the same on all processors
  return sys.statx(AT_FDCWD, path, 0, STATX_TYPE, status) == 0 and math.floor(status[MODE] / 4096) ~= REGULAR
end
