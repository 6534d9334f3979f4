-- Opening a checkpoint, and listing what it holds.

local ffi = require "ffi"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local native = require "dtlua.base.native"

local C = native.C

---@class dtlua.checkpoint.Entry
---@field index integer from 0
---@field key string
---@field stored dtlua.checkpoint.Entry the one that it is tied to, or else itself
---@field type string? of a value
---@field text string?
---@field dtype string? of a tensor
---@field shape integer[]?
---@field pieces integer?

---@class dtlua.checkpoint.Stored
---@field path string
---@field pointer ffi.cdata*
---@field info {version: integer, files: integer, bytes: number}
---@field entries dtlua.checkpoint.Entry[] sorted by key
---@field by_key table<string, dtlua.checkpoint.Entry>

local stored = {}

local function list_entries(checkpoint)
  local found = ffi.new("dt_checkpoint_entry") --[[@as any]]
  for index = 0, checkpoint.info.entries - 1 do
    C.dt_checkpoint_describe(checkpoint.pointer, index, found)
    local entry = { index = index, key = ffi.string(found.key), stored = found.stored }
    if found.type ~= nil then
      entry.type, entry.text = ffi.string(found.type), ffi.string(found.text)
    else
      entry.dtype, entry.shape, entry.pieces = dtypes.names[found.dtype], {}, found.pieces
      for d = 1, found.ndim do
        entry.shape[d] = tonumber(found.shape[d - 1])
      end
    end
    checkpoint.entries[index + 1], checkpoint.by_key[entry.key] = entry, entry
  end
  for _, entry in ipairs(checkpoint.entries) do
    entry.stored = checkpoint.entries[entry.stored + 1]
  end
  return checkpoint
end

---Calls `fn` with the open checkpoint, and gives its results. All ranks call this.
---@param op string
---@param path string
---@param fn fun(checkpoint: dtlua.checkpoint.Stored): ...
---@return any ...
function stored.with(op, path, fn)
  local result, info = ffi.new("dt_checkpoint *[1]"), ffi.new("dt_checkpoint_info")
  native.check(C.dt_checkpoint_open(path, result, info), op)
  local checkpoint = { path = path, pointer = result[0], info = info, entries = {}, by_key = {} }
  return errors.finally(function() C.dt_checkpoint_close(checkpoint.pointer) end,
    errors.attempt(function() return fn(list_entries(checkpoint)) end))
end

return stored
