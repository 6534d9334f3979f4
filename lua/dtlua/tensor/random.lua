-- Random streams.

local ffi = require "ffi"
local arity = require "dtlua.base.arity"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local tracing = require "dtlua.capture.tracing"
local unordered = require "dtlua.base.unordered"
local C = require("dtlua.base.native").C

---A Philox stream. Each random op uses one offset.
---@class dt.Generator
local Generator = {}

local metatable = { __index = Generator, __tostring = function() return "generator" end }
local streams = setmetatable({}, { __mode = "k" })

local random = {}

local function wrap(stream)
  local generator = setmetatable({}, metatable)
  tracing.new_object(generator)
  streams[generator] = stream
  return generator
end

local shared = wrap(C.dt_default_generator())
local in_use = {} -- anchors the latest stream, of which C may hold only the address
local journals = {} -- of the calls of `noting` that are running

---@param op string
---@param generator any nil for the shared stream
---@return any stream a dt_generator
function random.stream(op, generator)
  local stream = streams[generator == nil and shared or generator]
  if not stream then
    errors.raise(op, "needs a generator from dt.generator(seed), but got %s", checks.describe(generator))
  end
  for i = 1, #journals do
    journals[i][stream] = journals[i][stream] or { stream.seed, stream.offset }
  end
  tracing.use_stream(stream, false)
  in_use[1] = stream
  return in_use[1]
end

local function close_journal()
  journals[#journals] = nil
end

---Calls `fn`, and notes in `journal` where each stream that it uses stood before.
---@param journal table
---@param fn function
---@param ... any
---@return any ...
function random.noting(journal, fn, ...)
  journals[#journals + 1] = journal
  return errors.finally(close_journal, errors.attempt(fn, ...))
end

---@return table previous
local function move_streams(positions)
  local previous = {}
  for stream, position in unordered(positions) do
    previous[stream] = { stream.seed, stream.offset }
    stream.seed, stream.offset = position[1], position[2]
  end
  return previous
end

---Calls `fn` with the streams where the journal has them, and then puts them back.
---@param journal table
---@param fn function
function random.replaying(journal, fn)
  local present = move_streams(journal)
  errors.finally(function() move_streams(present) end, errors.attempt(fn))
end

---Moves the shared stream on, as if by `count` draws.
---@param count integer
function random.skip(count)
  local stream = random.stream("skip", nil)
  stream.offset = stream.offset + count
end

---Calls `fn` with the shared stream `count` draws ahead, and then puts it back. Only distances matter here, so a
---captured program can replay this from anywhere.
---@param count integer
---@param fn function
---@return integer draws that `fn` made; negative if it changed the seed
function random.ahead(count, fn)
  local stream = random.stream("ahead", nil)
  local seed, offset = stream.seed, stream.offset
  stream.offset = offset + count
  local ok, problem = errors.attempt(fn)
  local draws = stream.seed == seed and tonumber(ffi.cast("int64_t", stream.offset - offset)) - count or -1
  stream.seed, stream.offset = seed, offset
  errors.rethrow(ok, problem)
  return draws
end

---A Lua number cannot hold every 64-bit seed, so FFI integers are taken too.
local function word(op, what, value)
  if type(value) == "cdata" and (ffi.istype("uint64_t", value) or ffi.istype("int64_t", value)) then
    return value
  end
  return ffi.cast("int64_t", checks.integer(op, what, value))
end

local function readable(value)
  return value <= 2 ^ 53 and tonumber(value) or value
end

---Starts the stream anew.
---@param seed integer
---@return dt.Generator self
function Generator:manual_seed(seed)
  local stream = random.stream("manual_seed", self)
  tracing.use_stream(stream, true)
  stream.seed, stream.offset = word("manual_seed", "the seed", seed), 0
  return self
end

---The seed and the offset, for `set_state`.
---@return {seed: integer, offset: integer}
function Generator:state()
  local stream = random.stream("state", self)
  tracing.refuse("state", "read a random stream's state")
  return { seed = readable(stream.seed), offset = readable(stream.offset) }
end

---Goes on from what `state` gave.
---@param state {seed: integer, offset: integer}
function Generator:set_state(state)
  local stream = random.stream("set_state", self)
  state = checks.options("set_state", state, { "seed", "offset" })
  tracing.use_stream(stream, true)
  stream.seed, stream.offset = word("set_state", "the seed", state.seed), word("set_state", "the offset", state.offset)
end

---A separate stream, for draws that differ between ranks.
---@param seed integer
---@return dt.Generator
function random.generator(seed)
  local stream = ffi.new("dt_generator", word("generator", "the seed", seed), 0)
  tracing.use_stream(stream, true)
  return wrap(stream)
end

---The stream that plain and distributed tensors share.
---@return dt.Generator
function random.default_generator()
  return shared
end

---Seeds the shared stream, which starts with the seed 0.
---@param seed integer
function random.manual_seed(seed)
  shared:manual_seed(seed)
end

arity.enforce(Generator)

return random
