-- The keys and values of a model's past tokens.

local arity = require "dtlua.base.arity"
local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local tracing = require "dtlua.capture.tracing"

-- The text's length is in a tensor, `filled`, so that one recording serves every token.
-- `unchanged` counts the first tokens that are still those of the last `generate`.
-- `routes_on_host` says that the model has experts which a recording could only run all of.
-- The class is a module because dt.capture then sees just the fields that a call uses.

---With a cache, `model(ids, {cache = cache})` continues the text of the calls before it.
---@class dt.models.KVCache: dtlua.nn.Module
local KVCache = dt.nn.Module:extend("KVCache")

local ROOM_STEP = 16

---@param options? {capacity: integer?} the most tokens in a row; without it, the cache grows with the text
function KVCache:init(options)
  local capacity = checks.options("KVCache", options, {"capacity"}).capacity
  if capacity ~= nil and checks.integer("KVCache", "capacity", capacity) < 1 then
    errors.raise("KVCache", "capacity must be at least 1, got %d", capacity)
  end
  self.capacity = capacity
  self:reset()
end

---Forgets the text and frees the memory. The cache can then serve another model or batch size.
function KVCache:reset()
  for _, tensor in ipairs(self.tensors or {}) do
    dt.free(tensor)
  end
  self.tensors, self.room, self.unchanged = {}, self.capacity or 0, 0
  self.filled, self.settings, self.rows, self.routes_on_host = nil, nil, nil, nil
end

---How many tokens each row holds, with any padding.
---@return integer
function KVCache:length()
  return self.filled and self.filled:item() or 0
end

---Keeps only the first tokens of each row.
---@param length integer how many; a negative number drops that many from the end
function KVCache:crop(length)
  local held = self:length()
  local kept = math.min(held, checks.integer("crop", "the length", length) < 0 and math.max(held + length, 0) or length)
  self.unchanged = math.min(self.unchanged, kept)
  if self.filled then self.filled:fill_(kept) end
end

arity.enforce(KVCache)

-- The rest is for the models and for `generate`.

---Raises unless a value is a cache that can serve a model with this many rows.
---@param op string
---@param cache any
---@param model dt.models.Model
---@param rows integer
function KVCache.check(op, cache, model, rows)
  local state = fields.find_state(cache)
  if not (state and state.class == KVCache) then
    errors.raise(op, "the cache must be made by dt.models.KVCache(), but is %s", checks.describe(cache))
  elseif cache.settings and cache.settings ~= model.settings then
    errors.raise(op, "the cache holds the text of another model; call cache:reset(), or make a cache for each model")
  elseif cache.rows and cache.rows ~= rows then
    errors.raise(op, "the cache holds a batch of %d, but got one of %d; call cache:reset() to start new texts",
      cache.rows, rows)
  end
end

local function room_like(x, room)
  return dt.keep(dt.zeros({x:size(0), x:size(1), room, x:size(3)},
    {dtype = x.dtype, mesh = x.mesh, placements = x.placements, device = not x.mesh and x.device or nil}))
end

local function grow(tensors, i, room)
  local old, new = tensors[i], room_like(tensors[i], room)
  new:slice(2, 0, old:size(2)):copy_(old)
  tensors[i] = new
  dt.free(old)
end

---Makes sure that a row can hold `needed` tokens.
---@param op string
---@param needed integer
---@param wanted? integer the room to make if it must grow; by default half as much again
function KVCache:make_room(op, needed, wanted)
  if needed <= self.room then return end
  if self.capacity then
    errors.raise(op, "the cache has a capacity of %d tokens, but the text needs %d; crop it, or make it with a larger "
      .. "capacity or with none", self.capacity, needed)
  end
  local room = ROOM_STEP * math.ceil((wanted or math.max(needed, 1.5 * self.room)) / ROOM_STEP)
  for i = 1, #self.tensors do
    if self.tensors[i]:size(2) ~= room then dt.scope(grow, self.tensors, i, room) end
  end
  self.room = room
end

local function check_call(self, op, model, time, given)
  local context, mask = model.settings.context, given.attention_mask
  local total = not tracing.notes and self:length() + time
  if total and total > context and not (model.settings.rope or given.position_ids) then
    errors.raise(op, "the cache has %d tokens and the call %d more, but the model's context holds %d", total - time,
      time, context)
  elseif mask and mask:size(-1) ~= self.room and (tracing.notes or mask:size(-1) ~= total) then
    errors.raise(op, "with a cache, attention_mask must cover %s, %d, but it has %d columns", tracing.notes
      and "its whole capacity inside dt.capture" or "the tokens so far and the new ones",
      tracing.notes and self.room or total, mask:size(-1))
  elseif tracing.notes and not (self.capacity or self.decoding) then
    errors.raise(op, "a cache cannot grow inside dt.capture; make it with dt.models.KVCache {capacity = TOKENS}")
  end
  if total then self:make_room(op, total) end
end

---Completes the inputs of a call on ids [batch, time]. The text is as long as before until `advance`.
---@param op string
---@param model dt.models.Model
---@param ids dt.Tensor
---@param given dtlua.models.Inputs
function KVCache:prepare(op, model, ids, given)
  local time, mask = ids:size(1), given.attention_mask
  local where = {dtype = "int64", mesh = ids.mesh, device = not ids.mesh and ids.device or nil}
  check_call(self, op, model, time, given)
  if not self.filled then self.filled, self.settings, self.rows = dt.zeros({}, where), model.settings, ids:size(0) end
  given.cache_position, given.length = dt.arange(time, where) + self.filled, self.filled + time
  given.position_ids = given.position_ids or given.cache_position
  given.attention_mask = mask and mask:size(-1) < self.room and mask:pad {0, self.room - mask:size(-1)} or mask
end

local function store(self, i, x, positions)
  local tensors = self.tensors
  tensors[i] = tensors[i] or room_like(x, self.room)
  return tensors[i]:index_copy_(2, positions, x)
end

---Stores a layer's k and v [batch, heads, time, dim] at the positions, and gives all of its keys and values.
---@param layer integer
---@param k dt.Tensor
---@param v dt.Tensor
---@param positions dt.Tensor
---@return dt.Tensor keys
---@return dt.Tensor values
function KVCache:update(layer, k, v, positions)
  return store(self, 2 * layer + 1, k, positions), store(self, 2 * layer + 2, v, positions)
end

---Counts the tokens of a call that has ended well.
---@param time integer
function KVCache:advance(time)
  self.filled:add_(time)
end

return KVCache
