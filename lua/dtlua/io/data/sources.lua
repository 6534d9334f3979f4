-- Where samples come from: tensors, .npy files and token files. A source gives one column of a batch, or two.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local paths = require "dtlua.io.paths"
local placements = require "dtlua.layout.placements"
local ops = require "dtlua.tensor"
local strict = require "dtlua.base.strict"

local C, raise = native.C, errors.raise
local OP = "data.loader"

---A file of tokens, and how to cut it.
---@class dt.Tokens
---@field package path string
---@field package dtype? string
---@field package header_bytes integer
---@field package length integer
---@field package stride integer
local Tokens = {}

---@alias dt.Source dt.Tensor|string|dt.Tokens

---One tensor of every batch. The loader sets where it goes.
---@class dt.Column
---@field shape integer[] of all samples together
---@field dtype integer
---@field tensor? dt.Tensor the samples, unless they are in a file
---@field file? ffi.cdata*
---@field targets? boolean
---@field mesh? dt.Mesh
---@field placements? dt.Placement[]
---@field device? string
---@field digest? ffi.cdata* a dt_source_digest
---@field rehashed? boolean whether the digest is of a tensor, and follows writes to it

local sources = {}

---@param op string
---@param what string
---@param value any
---@param least integer
---@return integer
function sources.at_least(op, what, value, least)
  if checks.integer(op, what, value) < least then
    raise(op, "%s must be at least %d, not %d", what, least, value)
  end
  return value
end

---@class dt.TokensOptions
---@field sequence_length integer
---@field dtype? "uint8"|"uint16"|"uint32"|"int16"|"int32"|"int64" needed unless the file is .npy
---@field stride? integer tokens from the start of one window to the next; default `sequence_length`
---@field header_bytes? integer to skip at the start

---A source for a loader, whose batches are then int64 inputs and their next-token targets.
---@param path string
---@param options dt.TokensOptions
---@return dt.Tokens
function sources.tokens(path, options)
  local op = "data.tokens"
  paths.check(op, path)
  options = checks.options(op, options, { "sequence_length", "dtype", "stride", "header_bytes" })
  local length = sources.at_least(op, "sequence_length", options.sequence_length, 1)
  return setmetatable({
    path = path,
    dtype = options.dtype ~= nil and paths.check_text(op, "dtype", options.dtype) or nil,
    header_bytes = sources.at_least(op, "header_bytes", options.header_bytes or 0, 0),
    length = length,
    stride = sources.at_least(op, "stride", options.stride or length, 1),
  }, Tokens)
end

local where = ffi.new("dt_target") --[[@as any]]

---@return integer[]
local function shape_of(described)
  local shape = {}
  for d = 1, described.ndim do
    shape[d] = tonumber(described.shape[d - 1])
  end
  return shape
end

---@param source dt.Source
---@param columns dt.Column[]
local function add_columns(source, columns)
  if handles.is_tensor(source) then
    local info = handles.info(OP, source)
    local shape = shape_of(info)
    if (shape[1] or 0) == 0 then
      raise(OP, "a tensor of shape [%s] has no samples along dim 0", table.concat(shape, ", "))
    end
    table.insert(columns, { shape = shape, dtype = info.dtype, tensor = handles.keep(source --[[@as dt.Tensor]]) })
    return
  end
  local opened, is_tokens = ffi.new("dt_samples *[1]"), debug.getmetatable(source) == Tokens
  if is_tokens then
    handles.call(OP, C.dt_data_open_tokens, source.path, source.dtype, source.header_bytes, source.length,
      source.stride, where, opened)
  elseif type(source) == "string" then
    handles.call(OP, C.dt_data_open_array, paths.check(OP, source), where, opened)
  else
    raise(OP, "a source is a tensor, the path of an .npy file or dt.data.tokens(...), not %s", checks.describe(source))
  end
  local file = ffi.gc(opened[0], C.dt_data_free)
  for i = 1, is_tokens and 2 or 1 do
    table.insert(columns, { shape = shape_of(where), dtype = where.dtype, file = file, targets = i == 2 })
  end
end

---Opens a source, or a list of them with one length.
---@param given dt.Source|dt.Source[]
---@return dt.Column[]
function sources.open(given)
  local list = type(given) == "table" and debug.getmetatable(given) ~= Tokens and given or { given }
  if given ~= nil and checks.list(OP, "the sources", list) == 0 then
    raise(OP, "the list of sources is empty")
  end
  local columns = {}
  for i = 1, math.max(#list, 1) do
    add_columns(list[i], columns)
    if columns[#columns].shape[1] ~= columns[1].shape[1] then
      raise(OP, "the sources must have one length, but the first has %d samples and number %d has %d",
        columns[1].shape[1], i, columns[#columns].shape[1])
    end
  end
  return columns
end

---@param column dt.Column
---@param batch any a dt_batch
---@return any target a dt_target, valid until the next call
local function aim(column, batch)
  local mesh = column.mesh
  where.dtype, where.ndim = column.dtype, checks.integers(OP, "the shape", column.shape, where.shape)
  where.shape[0], where.device = batch.size, column.device
  where.mesh = mesh and meshes.pointer(mesh)
  where.placements = mesh and placements.to_c(OP, mesh, column.placements)
  return where
end

---Ranks compare a source only if each has its own copy, and its batches span several of them.
---@param column dt.Column
local function is_compared(column)
  local mesh = column.mesh
  return mesh and #mesh.ranks > 1 and mesh:coordinate() and not (column.tensor and column.tensor.mesh)
end

---Hashes a column's source, once the loader has said where its batches go.
---@param column dt.Column
---@param previous dt.Column? the one before it
function sources.digest(column, previous)
  if previous and column.targets and is_compared(previous) then
    column.digest = previous.digest
    return
  end
  column.digest = ffi.new("dt_source_digest")
  if is_compared(column) and column.file then
    handles.call(OP, C.dt_data_digest_file, column.file, column.digest)
  elseif is_compared(column) then
    handles.call(OP, C.dt_data_digest_tensor, handles.of(OP, column.tensor), column.digest)
    column.rehashed = true
  end
end

---A batch's identity shows if ranks differ, so they need not meet to compare their pieces.
local function wrap(piece, mesh, layout, shape)
  return (ops.from_local(piece, mesh, layout, { shape = shape, run_check = false }))
end

---@param column dt.Column
---@param tensor dt.Tensor a new one
---@return dt.Tensor tensor
local function sign(column, batch, tensor)
  native.check(C.dt_data_sign(handles.of(OP, tensor), batch, column.digest, column.targets or false), OP)
  return tensor
end

---A rank takes its own rows whole, and then drops what the other placements give to other ranks.
---@param column dt.Column
---@param batch any
---@return dt.Tensor
local function take_from_plain(column, batch)
  local source = column.tensor --[[@as dt.Tensor]]
  local numbers = handles.make(OP, C.dt_data_samples, batch, aim(column, batch), source.device)
  local rows = ops.index_select(source, 0, numbers)
  rows = rows.device == column.device and rows or ops.to(rows, column.device)
  if not column.mesh then
    return rows
  end
  if column.rehashed then
    handles.call(OP, C.dt_data_digest_tensor, handles.of(OP, source), column.digest)
  end
  local by_row = {}
  for axis, placement in ipairs(column.placements) do
    by_row[axis] = placement.dim and placement.dim % #column.shape == 0 and placement or placements.Replicate()
  end
  local shape = { tonumber(batch.size), unpack(column.shape, 2) }
  rows = sign(column, batch, wrap(rows, column.mesh, by_row, shape))
  return (ops.redistribute(rows, column.placements))
end

---@param column dt.Column
---@param batch any
---@return dt.Tensor
local function take_from_distributed(column, batch)
  local source = column.tensor --[[@as dt.Tensor]]
  local all_rows = aim({ shape = { 0 }, dtype = C.DT_INT64, mesh = source.mesh }, batch)
  local numbers = handles.make(OP, C.dt_data_samples, batch, all_rows, source.device)
  numbers = sign(column, batch, wrap(numbers, source.mesh, nil, { tonumber(batch.size) }))
  return (ops.redistribute(strict.lenient(ops.index_select, source, 0, numbers), column.mesh, column.placements))
end

---@param column dt.Column
---@param batch any a dt_batch
---@return dt.Tensor
function sources.read(column, batch)
  if column.file then
    return sign(column, batch, handles.make(OP, C.dt_data_read, column.file, column.targets, batch, aim(column, batch)))
  end
  return (handles.scope(column.tensor.mesh and take_from_distributed or take_from_plain, column, batch))
end

---Has the system fetch this rank's part of a batch in the background.
---@param column dt.Column
---@param batch any a dt_batch
function sources.prefetch(column, batch)
  if column.file then
    handles.call(OP, C.dt_data_prefetch, column.file, column.targets, batch, aim(column, batch))
  end
end

---Fails if the column's placements do not fit its batches.
---@param column dt.Column
---@param number integer its place in a batch, from 1
function sources.check_placements(column, number)
  local ndim = #column.shape
  for _, placement in ipairs(column.placements or {}) do
    if placement.dim and (placement.dim >= ndim or placement.dim < -ndim) then
      raise(OP, "%s does not fit tensor %d of a batch, which has %d dim%s; placements may be a list with "
        .. "the placements of each tensor", tostring(placement), number, ndim, ndim == 1 and "" or "s")
    end
  end
end

---@param column dt.Column
function sources.close(column)
  if column.file then
    C.dt_data_close(column.file)
  end
end

return sources
