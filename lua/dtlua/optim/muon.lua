-- Muon, written as a user would write an optimizer.
--
-- Orthogonalizing needs whole matrices, and is most of the work. So matrices of one kind are stacked, and the stack is
-- sharded on its first dim: each matrix goes to one rank, in one collective there and one back for the whole stack.

local checks = require "dtlua.base.checks"
local define = require "dtlua.optim.define"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"

local NAME = "Muon"

local SCALES = {
  original = function(rows, columns) return math.sqrt(math.max(1, rows / columns)) end,
  match_rms_adamw = function(rows, columns) return 0.2 * math.sqrt(math.max(rows, columns)) end,
  spectral_unclamped = function(rows, columns) return math.sqrt(rows / columns) end,
}
local DTYPES = {bfloat16 = true, float32 = true, float64 = true}

-- a x + b y, rounded once.
local function combine(a, x, b, y)
  local wide = x.dtype == "float64" and "float64" or "float32"
  return (x:to(wide) * a + y:to(wide) * b):to(x.dtype)
end

local function newton_schulz_step(x, a, b, c)
  local gram = x:matmul(x:transpose(1, 2))
  return combine(a, x, 1, combine(b, gram, c, gram:matmul(gram)):matmul(x))
end

-- Brings the singular values of each matrix near 1.
local function orthogonalize(stack, settings)
  local is_tall = stack:size(1) > stack:size(2)
  local x = is_tall and stack:transpose(1, 2) or stack
  x = x / x:norm({1, 2}, {keepdim = true}):maximum(settings.eps)
  for _ = 1, settings.ns_steps do
    local previous = x
    x = dt.scope(newton_schulz_step, x, unpack(settings.ns_coefficients))
    previous:free()
  end
  return is_tall and x:transpose(1, 2) or x
end

-- The batches of entries that can share a stack, the most costly matrices first.
local function find_batches(entries)
  local batches, by_mesh = {}, {}
  for _, entry in ipairs(entries) do
    local weight, settings = entry.weight, entry.settings
    local rows, columns = unpack(weight.shape)
    local key = table.concat({rows, columns, weight.device, tostring(weight.placements), settings.ns_steps,
      settings.ns_dtype, settings.eps, unpack(settings.ns_coefficients)}, " ")
    local by_key, side = by_mesh[weight.mesh or "plain"] or {}, math.min(rows, columns)
    if not by_key[key] then
      by_key[key] = {position = #batches, cost = settings.ns_steps * side * (2 * rows * columns + side * side)}
      table.insert(batches, by_key[key])
    end
    by_mesh[weight.mesh or "plain"] = by_key
    table.insert(by_key[key], entry)
  end
  table.sort(batches, function(a, b) return a.cost > b.cost or a.cost == b.cost and a.position < b.position end)
  return batches
end

-- How many of a batch's matrices each rank gets, if each in turn goes to the rank with the least work so far.
local function share_out(batch, loads, ranks)
  local counts = {}
  for rank = 1, ranks do
    counts[rank], loads[rank] = 0, loads[rank] or 0
  end
  for _ = 1, #batch do
    local least = 1
    for rank = 2, ranks do
      least = loads[rank] < loads[least] and rank or least
    end
    counts[least], loads[least] = counts[least] + 1, loads[least] + batch.cost
  end
  return counts
end

local function update_momentum(entry)
  local grad, buffer, settings = entry.grad, entry.state.momentum_buffer, entry.settings
  buffer:add_((grad - buffer) * (1 - settings.momentum))
  return (settings.nesterov and grad + (buffer - grad) * settings.momentum or buffer):to(settings.ns_dtype)
end

local function send(batch, loads)
  local directions = {}
  for i, entry in ipairs(batch) do
    directions[i] = dt.scope(update_momentum, entry)
  end
  local stack = dt.stack(directions, 0)
  local mesh = stack.mesh
  if not mesh then return stack end
  batch.placements, loads[mesh] = stack.placements, loads[mesh] or {}
  local sizes = share_out(batch, loads[mesh], mesh:size())
  return stack:redistribute(mesh.ndim > 1 and mesh:flatten() or mesh, {dt.Shard(0, {sizes = sizes})})
end

local function apply(entry, direction)
  local weight, settings = entry.weight, entry.settings
  local rate = settings.lr * SCALES[settings.adjust_lr_fn](unpack(weight.shape))
  weight:mul_(1 - settings.lr * settings.weight_decay):sub_(direction:to(weight.dtype) * rate)
end

local function receive(batch, stack)
  stack = stack.mesh and stack:redistribute(batch[1].weight.mesh, batch.placements) or stack
  for i, entry in ipairs(batch) do
    dt.scope(apply, entry, stack[i - 1])
  end
end

-- Every stack is sent before any is worked on, so that no rank waits for another's work in between.
local function update_all(entries)
  local batches, loads, stacks = find_batches(entries), {}, {}
  for i, batch in ipairs(batches) do
    stacks[i] = dt.scope(send, batch, loads)
  end
  for i, batch in ipairs(batches) do
    local sent = stacks[i]
    stacks[i] = dt.scope(orthogonalize, sent, batch[1].settings)
    sent:free()
  end
  for i, batch in ipairs(batches) do
    dt.scope(receive, batch, stacks[i])
  end
end

local function check(settings)
  if not SCALES[settings.adjust_lr_fn] then
    errors.raise(NAME, 'adjust_lr_fn must be "original", "match_rms_adamw" or "spectral_unclamped", not %s',
      checks.describe(settings.adjust_lr_fn))
  elseif not DTYPES[settings.ns_dtype] then
    errors.raise(NAME, 'ns_dtype must be "bfloat16", "float32" or "float64", not %s',
      checks.describe(settings.ns_dtype))
  elseif checks.integer(NAME, "ns_steps", settings.ns_steps) < 0 or settings.ns_steps >= 100 then
    errors.raise(NAME, "ns_steps must be from 0 to 99, not %d", settings.ns_steps)
  end
end

local function first_momentum(weight)
  if weight.ndim ~= 2 then
    errors.raise(NAME, "takes only matrices, but a parameter has shape [%s]; give biases and the like to another "
      .. "optimizer, such as AdamW", table.concat(weight.shape, ", "))
  end
  return dt.zeros_like(weight)
end

return define {
  name = NAME,
  defaults = {
    lr = 1e-3, weight_decay = 0.1, momentum = 0.95, nesterov = true, ns_coefficients = {3.4445, -4.775, 2.0315},
    eps = 1e-7, ns_steps = 5, ns_dtype = "bfloat16", adjust_lr_fn = "original",
  },
  state = {momentum_buffer = first_momentum},
  as_tensors = {"momentum", "weight_decay"},
  check = check,
  update_all = update_all,
}
