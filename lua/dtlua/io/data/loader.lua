-- A loader: a position in a data set's order, which hands out the batches from there on.

local ffi = require "ffi"
local arity = require "dtlua.base.arity"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local meshes = require "dtlua.layout.mesh"
local placements = require "dtlua.layout.placements"
local sources = require "dtlua.io.data.sources"
local target = require "dtlua.tensor.target"
local tracing = require "dtlua.capture.tracing"
local unordered = require "dtlua.base.unordered"

local raise, at_least = errors.raise, sources.at_least

local OP = "data.loader"
local OPTIONS = { "batch_size", "mesh", "placements", "device", "shuffle", "seed", "drop_last" }
local PREFETCHED_BATCHES = 2

---@class dt.LoaderOptions
---@field batch_size integer of the global batch
---@field mesh? dt.Mesh
---@field placements? dt.Placements|dt.Placements[] for every tensor of a batch, or a list with those of each
---@field device? string of plain batches
---@field shuffle? boolean
---@field seed? integer default 0
---@field drop_last? boolean whether to leave out a short last batch

---Hands out the batches of a data set. `dt.data.loader` makes one.
---@class dt.Loader
local Loader = {}
Loader.__index = Loader

---What a Loader knows, under the private key STATE.
---@class dt.LoaderState
---@field columns? dt.Column[] nil once closed
---@field order table<string, integer> what a saved position must agree on
---@field batch_size integer
---@field smallest integer the fewest samples that make a batch
---@field epoch integer
---@field position integer how many of the epoch's samples have been handed out
---@field resumed boolean? whether the position was loaded, and has not been used since
---@field in_loop boolean? whether `batches` gave the latest batch
---@field named "set"|"read"|nil how the script has chosen or learnt the epoch since then; `batches` then stays in it
---@field unasked boolean? a loop was empty because the script had read the epoch, and it has not read it again

local STATE = {}

-- The entries of `order`, and how an error calls them.
local ORDER = {
  { "samples", "number of samples" },
  { "sample_elements", "number of elements in a sample" },
  { "shuffle", "shuffle (1 is true)" },
  { "seed", "seed" },
}

---@return dt.LoaderState
local function state_of(op, loader)
  if debug.getmetatable(loader) ~= Loader then
    raise(op, "expected a loader, not %s; call methods with a colon", checks.describe(loader))
  end
  return loader[STATE]
end

---@return dt.LoaderState
local function open_state_of(op, loader)
  local state = state_of(op, loader)
  if not state.columns then
    raise(op, "the loader is closed")
  end
  return state
end

local batch = ffi.new("dt_batch") --[[@as any]]

local function is_spent(state, position)
  return state.order.samples - position < state.smallest
end

---Sets `batch` to the one that comes after `skipped` others, which may be in a later epoch.
---@param state dt.LoaderState
---@param skipped integer
---@return integer epoch
---@return integer position after that batch
local function find_batch(state, skipped)
  local order, epoch, position = state.order, state.epoch, state.position
  for _ = 0, skipped do
    if is_spent(state, position) then
      epoch, position = epoch + 1, 0
    end
    local size = math.min(state.batch_size, order.samples - position)
    batch.first, batch.size, position = position, size, position + size
  end
  batch.samples, batch.shuffle, batch.seed, batch.epoch = order.samples, order.shuffle, order.seed, epoch
  return epoch, position
end

local function prefetch(state, skipped)
  find_batch(state, skipped)
  for _, column in ipairs(state.columns) do
    sources.prefetch(column, batch)
  end
end

local function move(state, epoch, position)
  state.epoch, state.position, state.resumed, state.in_loop = epoch, position, false, false
  state.named, state.unasked = nil, false
end

local function seek(state, epoch, position)
  move(state, epoch, position)
  for skipped = 0, PREFETCHED_BATCHES - 1 do
    prefetch(state, skipped)
  end
end

---The next batch. After an epoch's last batch comes the first of the next epoch.
---@return dt.Tensor ...
function Loader:next()
  local state = open_state_of("loader:next", self)
  tracing.refuse("loader:next", "take a batch")
  local epoch, position = find_batch(state, 0)
  local tensors = {}
  for i, column in ipairs(state.columns) do
    tensors[i] = sources.read(column, batch)
  end
  move(state, epoch, position)
  prefetch(state, PREFETCHED_BATCHES - 1)
  return unpack(tensors)
end

local function end_epoch_if_spent(state)
  if is_spent(state, state.position) then
    state.epoch, state.position = state.epoch + 1, 0
  end
end

local function mark_in_loop(state, ...)
  state.in_loop = true
  return ...
end

---Iterates over the rest of the epoch. A loop that runs to its end leaves the loader at the start of the next.
---@return fun(): dt.Tensor?, dt.Tensor?, dt.Tensor?
function Loader:batches()
  local state = open_state_of("loader:batches", self)
  if state.unasked then
    state.unasked = false
    raise("loader:batches", "the previous loop got no batches: the one before it was left on its last batch, and "
      .. "loader:epoch() still gave that epoch. Call loader:set_epoch(n) before each loop")
  end
  -- After a break on the last batch, `while loader:epoch() < n` needs an empty pass to see that the epoch is over.
  if state.named then
    state.unasked = state.named == "read" and is_spent(state, state.position)
  else
    end_epoch_if_spent(state)
  end
  state.named = nil
  local epoch = state.epoch
  return function()
    if state.epoch == epoch then
      end_epoch_if_spent(state)
    end
    if state.epoch == epoch then
      return mark_in_loop(state, self:next())
    end
  end
end

---The epoch in progress, from 0. After loading a state, it is that of the next batch.
---@return integer
function Loader:epoch()
  tracing.use_hidden_state "loader:epoch"
  local state = state_of("loader:epoch", self)
  state.named, state.unasked = state.named or state.in_loop and "read" or nil, false
  return state.epoch + (state.resumed and is_spent(state, state.position) and 1 or 0)
end

---Goes to the start of an epoch. Right after loading a state of that same epoch, it keeps the loaded position.
---@param epoch integer
function Loader:set_epoch(epoch)
  tracing.use_hidden_state "loader:set_epoch"
  local op = "loader:set_epoch"
  local state = open_state_of(op, self)
  at_least(op, "the epoch", epoch, 0)
  seek(state, epoch, state.resumed and epoch == state.epoch and state.position or 0)
  state.named = "set"
end

---How many samples the source has.
---@return integer
function Loader:sample_count()
  return state_of("loader:sample_count", self).order.samples
end

---How many batches a whole epoch has.
---@return integer
function Loader:batch_count()
  local state = state_of("loader:batch_count", self)
  return math.floor((state.order.samples - state.smallest) / state.batch_size) + 1
end

---The position, and what it refers to. It is the same on every rank.
---@return table<string, integer>
function Loader:state_dict()
  tracing.use_hidden_state "loader:state_dict"
  local state = state_of("loader:state_dict", self)
  local saved = { epoch = state.epoch, position = state.position }
  for key, value in unordered(state.order) do
    saved[key] = value
  end
  return saved
end

---Continues from a saved position. The mesh, the placements and the batch size may have changed.
---@param saved table<string, integer>
function Loader:load_state_dict(saved)
  tracing.use_hidden_state "loader:load_state_dict"
  local op = "loader:load_state_dict"
  local state = open_state_of(op, self)
  checks.typed(op, "the state", saved, "table")
  local function entry(key)
    return checks.integer(op, ("the state's %s"):format(key), saved[key])
  end
  for _, field in ipairs(ORDER) do
    local key, meaning = unpack(field)
    if entry(key) ~= state.order[key] then
      raise(op, "the state is of another data set or order: its %s is %d, but this loader's is %d", meaning,
        saved[key], state.order[key])
    end
  end
  if entry "epoch" < 0 or entry "position" < 0 or saved.position > saved.samples then
    raise(op, "epoch %d of %d samples has no position %d", saved.epoch, saved.samples, saved.position)
  end
  seek(state, saved.epoch, saved.position)
  state.resumed = true
end

---Closes the files now, not when they are collected. Batches stay valid.
function Loader:close()
  local state = state_of("loader:close", self)
  for _, column in ipairs(state.columns or {}) do
    sources.close(column)
  end
  state.columns = nil
end

function Loader:__tostring()
  local state = state_of("tostring", self)
  return ("loader(%d samples in batches of %d, at sample %d of epoch %d)")
    :format(state.order.samples, state.batch_size, state.position, state.epoch)
end

---Says where each column's batches go. What the options leave open follows a tensor source.
---@param columns dt.Column[]
---@param options dt.LoaderOptions
local function place(columns, options)
  local given = options.placements
  local one_each = type(given) == "table" and type(given[1]) == "table" and not placements.is_placement(given[1])
  if one_each and checks.list(OP, "placements", given) ~= #columns then
    raise(OP, "a batch has %d tensors, but placements is a list for %d", #columns, #given)
  end
  for i, column in ipairs(columns) do
    local source = column.tensor or {}
    local layout = { mesh = options.mesh, placements = given, device = options.device }
    if layout.mesh == nil then
      layout.mesh = source.mesh
    end
    if one_each then
      layout.placements = options.placements[i]
    end
    local _, distributed, _, device = target.parse(OP, layout)
    column.device = device or source.device or target.device(OP, nil)
    if distributed then
      column.mesh = meshes.resolve(OP, layout.mesh)
      column.placements, column.device = placements.resolve(OP, column.mesh, layout.placements), column.mesh.device
    end
    sources.check_placements(column, i)
    sources.digest(column, columns[i - 1])
  end
end

---@param columns dt.Column[]
---@return integer
local function count_sample_elements(columns)
  local total = 0
  for _, column in ipairs(columns) do
    local count = 1
    for d = 2, #column.shape do
      count = count * column.shape[d]
    end
    total = total + count
  end
  return total
end

---Makes a loader, at the start of epoch 0. It does not communicate.
---@param source dt.Source|dt.Source[] dim 0 counts samples
---@param options dt.LoaderOptions
---@return dt.Loader
local function create(source, options)
  options = checks.options(OP, options, OPTIONS)
  local batch_size = at_least(OP, "batch_size", options.batch_size, 1)
  local shuffle = checks.typed(OP, "shuffle", options.shuffle, "boolean", false)
  local drop_last = checks.typed(OP, "drop_last", options.drop_last, "boolean", false)
  local seed = checks.integer(OP, "the seed", checks.typed(OP, "the seed", options.seed, "number", 0))
  local columns = sources.open(source)
  local samples = columns[1].shape[1]
  if drop_last and samples < batch_size then
    raise(OP, "with drop_last, %d samples make no batch of %d", samples, batch_size)
  end
  place(columns, options)
  local state = {
    columns = columns,
    order = {
      samples = samples,
      sample_elements = count_sample_elements(columns),
      shuffle = shuffle and 1 or 0,
      seed = shuffle and seed or 0,
    },
    batch_size = batch_size,
    smallest = drop_last and batch_size or 1,
  }
  seek(state, 0, 0)
  return setmetatable({ [STATE] = state }, Loader)
end

arity.enforce(Loader)

return create
