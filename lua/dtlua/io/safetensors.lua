-- Reading and writing safetensors files, and the model folders that hold them.

local ffi = require "ffi"
local arity = require "dtlua.base.arity"
local autograd = require "dtlua.autograd"
local checks = require "dtlua.base.checks"
local dry_run = require "dtlua.base.dry_run"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local paths = require "dtlua.io.paths"
local target = require "dtlua.tensor.target"
local shallow_copy = require "dtlua.base.shallow_copy"
local unordered = require "dtlua.base.unordered"

local C = native.C

local safetensors = {}

--- An open file, or the several files of a model.
---@class dt.SafetensorsFile
local File = {}
File.__index = File

--- What a File knows, under the private key STATE.
---@class dt.SafetensorsState
---@field path string
---@field archive ffi.cdata*? nil once closed
---@field names string[]
---@field entries table<string, {index: integer, dtype: string, shape: integer[]}>
---@field metadata table<string, string>

local STATE = {}

---@return dt.SafetensorsState
local function state_of(op_name, file)
  if debug.getmetatable(file) ~= File then
    errors.raise(op_name, "expected a file from safetensors.open, not %s; call methods with a colon",
      checks.describe(file))
  end
  return file[STATE]
end

local function open_state_of(op_name, file)
  local state = state_of(op_name, file)
  if not state.archive then
    errors.raise(op_name, '"%s" is closed', state.path)
  end
  return state
end

local function entry_of(op_name, state, name)
  local entry = state.entries[paths.check_text(op_name, "the name", name)]
  if not entry then
    errors.raise(op_name, '"%s" has no tensor "%s"%s', state.path, name, errors.suggest(name, state.names))
  end
  return entry
end

--- The names of the tensors, sorted.
---@return string[]
function File:names()
  return shallow_copy(open_state_of("safetensors.names", self).names)
end

--- A tensor's dtype and shape. A type that no dtype holds goes by the file's word, such as "F8_E4M3".
---@param name string
---@return {dtype: string, shape: integer[]}
function File:info(name)
  local entry = entry_of("safetensors.info", open_state_of("safetensors.info", self), name)
  return {dtype = entry.dtype, shape = shallow_copy(entry.shape)}
end

--- The strings that were saved beside the tensors.
---@return table<string, string>
function File:metadata()
  return shallow_copy(open_state_of("safetensors.metadata", self).metadata)
end

---@class dt.SafetensorsReadOptions: dt.FactoryOptions
---@field rows? integer[] {first, last + 1}: the only indices of the stored dim 0 to read

local READ_OPTIONS = target.options_with "rows"

local function read_rows(op_name, rows)
  if rows == nil then return nil end
  if checks.list(op_name, "rows", rows) ~= 2 then errors.raise(op_name, "rows must be {first, last + 1}") end
  return ffi.new("int64_t[2]", checks.integer(op_name, "a row", rows[1]), checks.integer(op_name, "a row", rows[2]))
end

--- Reads a tensor, or stacks a list of them along a new dim 0. With `mesh` or `placements`, each rank reads only its
--- piece.
---@param name string|string[]
---@param opts? dt.SafetensorsReadOptions `dtype` converts
---@return dt.Tensor
function File:read(name, opts)
  local op_name = "safetensors.read"
  local state = open_state_of(op_name, self)
  local stacked = checks.is_plain_table(name) and checks.list(op_name, "the names", name) or 0
  local indices = ffi.new("int32_t[?]", stacked + 1)
  for i = 1, math.max(stacked, 1) do
    indices[i - 1] = entry_of(op_name, state, stacked > 0 and name[i] or name).index
  end
  local rows = read_rows(op_name, checks.options(op_name, opts, READ_OPTIONS).rows)
  local function read(...) return C.dt_archive_read(state.archive, indices, stacked, rows, ...) end
  local x = handles.make(op_name, read, target.parse(op_name, opts, READ_OPTIONS))
  return (autograd.require_if(op_name, x, opts and opts.requires_grad))
end

--- Closes the file now, not when it is collected. Tensors that were read stay valid.
function File:close()
  local state = state_of("safetensors.close", self)
  if state.archive then
    C.dt_archive_close(state.archive)
    state.archive = nil
  end
end

function File:__tostring()
  local state = state_of("tostring", self)
  local contents = state.archive and ("%d tensors"):format(#state.names) or "closed"
  return ('safetensors("%s", %s)'):format(state.path, contents)
end

local function list_entries(archive)
  local names, entries = {}, {}
  local item = ffi.new("dt_archive_item") --[[@as table]]
  for index = 0, C.dt_archive_count(archive) - 1 do
    native.check(C.dt_archive_describe(archive, index, item), "safetensors.open")
    local shape = {}
    for d = 1, tonumber(item.ndim) do
      shape[d] = tonumber(item.shape[d - 1])
    end
    local name = ffi.string(item.name)
    names[index + 1] = name
    entries[name] = {index = index, dtype = ffi.string(item.dtype), shape = shape}
  end
  return names, entries
end

-- Where a model's files disagree on a key, the first is believed.
local function list_metadata(archive)
  local metadata = {}
  local index = 0
  while C.dt_archive_metadata(archive, index) ~= nil do
    local key = ffi.string(C.dt_archive_metadata(archive, index))
    metadata[key] = metadata[key] or ffi.string(C.dt_archive_metadata(archive, index + 1))
    index = index + 2
  end
  return metadata
end

--- Opens a file, an index file or a model folder, and checks its headers. It does not communicate.
---@param path string
---@return dt.SafetensorsFile
function safetensors.open(path)
  paths.check("safetensors.open", path)
  local result = ffi.new("dt_archive *[1]")
  handles.call("safetensors.open", C.dt_archive_open, path, result)
  local archive = result[0]
  local state = {path = path, metadata = list_metadata(archive)}
  state.names, state.entries = list_entries(archive)
  state.archive = ffi.gc(archive, C.dt_archive_free)
  return setmetatable({[STATE] = state}, File)
end

local function sorted_keys(what, map)
  if type(map) ~= "table" then
    errors.raise("safetensors.save", "%s must be a table keyed by name, not %s", what, checks.describe(map))
  end
  local keys = {}
  for key in unordered(map) do
    keys[#keys + 1] = paths.check_text("safetensors.save", "a key of " .. what, key)
  end
  table.sort(keys)
  return keys
end

--- Saves global values. All ranks of the tensors' meshes call this, and one writes.
---@param path string
---@param tensors table<string, dt.Tensor>
---@param opts? {metadata: table<string, string>?}
function safetensors.save(path, tensors, opts)
  local op_name = "safetensors.save"
  paths.check(op_name, path)
  local metadata = checks.options(op_name, opts, {"metadata"}).metadata
  if metadata == nil then metadata = {} end
  local names, texts = sorted_keys("tensors", tensors), {}
  for i, key in ipairs(sorted_keys("metadata", metadata)) do
    texts[2 * i - 1] = key
    texts[2 * i] = paths.check_text(op_name, ('metadata "%s"'):format(key), metadata[key])
  end
  if dry_run.assumes "the file was not written" then return end
  -- The closure keeps the tensors and strings alive if the call is repeated after a collection.
  handles.call(op_name, function()
    local values = ffi.new("dt_handle[?]", #names)
    for i, name in ipairs(names) do
      values[i - 1] = handles.of(('%s: "%s"'):format(op_name, name), tensors[name])
    end
    return C.dt_archive_write(path, #names, ffi.new("const char *[?]", #names, names), values, #texts / 2,
      ffi.new("const char *[?]", #texts, texts))
  end)
end

arity.enforce(File)

return safetensors
