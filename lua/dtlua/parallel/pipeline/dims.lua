-- Where an op puts the rows of a batch. This looks only at shapes and attributes.

local dims = {}

---Where a tensor has the rows. Its dim has the size `outer * rows * inner`: flattening [rows, time] leaves `outer`
---at 1, and flattening [time, rows] makes it `time`.
---@class dtlua.pipeline.Place
---@field dim integer from 0
---@field outer integer

---The dim that a reduction sums or searches over goes here.
dims.REDUCED = -1

local function product(shape, first, last)
  local size = 1
  for d = first, last do
    size = size * shape[d + 1]
  end
  return size
end

local function from_zero(op, dim, ndim)
  return dim < 0 and dim + (ndim or #op.shapes[1]) or dim
end

-- The dim that an op's attribute names, from 0.
local function named(op, name, ndim)
  return from_zero(op, op.attributes[name], ndim)
end

local function widest(op)
  local ndim = 0
  for _, shape in ipairs(op.shapes) do
    ndim = math.max(ndim, #shape)
  end
  return ndim
end

local function broadcast(op, i, d)
  return d + widest(op) - #op.shapes[i]
end

-- A dim's position once those that `drops` chooses are gone.
local function without(d, drops)
  local position = d
  for earlier = 0, d - 1 do
    if drops(earlier) then position = position - 1 end
  end
  return not drops(d) and position or nil
end

local function reduce(op, _, d)
  local reduced = {}
  for _, dim in ipairs(op.attributes.dim) do
    reduced[from_zero(op, dim)] = true
  end
  if #op.attributes.dim == 0 or reduced[d] then return dims.REDUCED end
  return op.attributes.keepdim and d or without(d, function(dim) return reduced[dim] end)
end

local function along(op, _, d)
  return d ~= named(op, "dim") and d or nil
end

-- For an op that works on the last `count` dims of its first operand.
local function leading(count)
  return function(op, i, d) return i == 1 and d < #op.shapes[1] - count and d or nil end
end

-- For an op that reduces the last dim of its operands, which broadcast.
local function vectors(op, i, d)
  return d < #op.shapes[i] - 1 and broadcast(op, i, d) or nil
end

local function classes(op, i, d)
  return i <= 2 and d < #op.shapes[1] - 1 and d or nil
end

---By op or family, the dim of the result that dim `d` of operand `i` becomes; nil if the op combines its entries,
---or picks among them. An op that is not listed counts as doing so.
---@type table<string, fun(op: dtlua.pipeline.Op, i: integer, d: integer): integer?, integer?>
local RULES = {
  elementwise = broadcast, clone = broadcast, contiguous = broadcast, reduction = reduce,
  softmax = along, log_softmax = along, cumsum = along, sort = along, topk = along,
  linear = leading(1), quantized_linear = leading(1), quantized_embedding = leading(0),
  tril = leading(2), triu = leading(2), embedding = leading(0),
}

local function add_rules(rule, names)
  for name in names:gmatch "%S+" do
    RULES[name] = rule
  end
end

add_rules(broadcast, [[
  dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu
  mse_loss l1_loss huber_loss smooth_l1_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div
  poisson_nll_loss soft_margin_loss hinge_embedding_loss margin_ranking_loss]])
add_rules(vectors, "pairwise_distance triplet_margin_loss multilabel_margin_loss multilabel_soft_margin_loss")
add_rules(classes, "cross_entropy nll_loss multi_margin_loss")
add_rules(along, "softmin glu normalize cumprod cummax cummin logcumsumexp diff")

function RULES.linear_cross_entropy(op, i, d)
  return (i == 1 or i == 3) and d < #op.shapes[1] - 1 and d or nil
end

function RULES.prelu(_, i, d)
  return i == 1 and d or 1
end

function RULES.gaussian_nll_loss(op, i, d)
  local lacks_last = i == 3 and #op.shapes[3] == #op.shapes[1] - 1
  return broadcast(op, i, d) - (lacks_last and 1 or 0)
end

function RULES.cosine_embedding_loss(op, i, d)
  if i == 3 then return broadcast(op, i, d) - 1 end
  return vectors(op, i, d)
end

function RULES.cosine_similarity(op, i, d)
  local reduced = named(op, "dim", widest(op))
  return without(broadcast(op, i, d), function(dim) return dim == reduced end)
end

function RULES.cdist(op, i, d)
  local dim = vectors(op, i, d)
  return dim and (i == 2 and d == #op.shapes[2] - 2 and dim + 1 or dim)
end

function RULES.attention(op, i, d)
  if i == op.positions.documents then return d == 0 and 0 or nil end
  return d < #op.shapes[i] - 2 and broadcast(op, i, d) or nil
end

-- Of the other operands, only position ids of [batch, time] have two dims.
function RULES.rope(op, i, d)
  return (i == 1 and d < #op.shapes[1] - 2 or i > 1 and d == 0 and #op.shapes[i] == 2) and d or nil
end

-- An image is the last dims, as many as the op's name says, or else all after the batch and the channels. Pooling
-- keeps the channels apart, and the other ops only the batch.
function RULES.convolution(op, i, d)
  local ndim = #op.shapes[1]
  if op.attributes.pad then return d < ndim - #op.attributes.pad / 2 and d or nil end
  local image = op.name == "fold" and 1 or tonumber(op.name:match "%d") or ndim - 2
  local apart = ndim - image - (op.name:find "pool" and 0 or 1)
  return (i == 1 or op.name:find "^grid_sample") and d < apart and d or nil
end

function RULES.layer_norm(op, i, d)
  return i == 1 and d < #op.shapes[1] - math.max(#op.attributes.normalized_shape, 1) and d or nil
end
RULES.rms_norm = RULES.layer_norm

local function samples(_, i, d)
  return i == 1 and d == 0 and d or nil
end
RULES.group_norm, RULES.local_response_norm = samples, samples

function RULES.batch_norm(op, i, d)
  return not op.attributes.training and i == 1 and d ~= 1 and d or nil
end

-- Running statistics are updated with a mean over the rows.
function RULES.instance_norm(op, i, d)
  return not (op.attributes.use_input_stats and op.positions.running_mean) and samples(op, i, d) or nil
end

-- The matrices of a batch are apart, and so are the columns of a right side.
function RULES.linalg(op, i, d)
  local ndim = #op.shapes[i]
  local is_apart = d < ndim - 2 or op.name == "check_matrices" or op.name == "substitute" and i == 1 and d == ndim - 1
  return is_apart and broadcast(op, i, d) or nil
end

function RULES.matmul(op, i, d)
  local own, other = #op.shapes[i], #op.shapes[3 - i]
  local inner = i == 1 and own - 1 or math.max(own - 2, 0)
  if d == inner then return nil end
  if other == 1 then return d > inner and d - 1 or d end
  return broadcast(op, i, d)
end

-- Ids that are shorter than the other operands pick their first entries, and are not broadcast.
function RULES.scatter_add(op, i, d)
  for _, shape in ipairs(op.shapes) do
    if #shape > 0 and shape[d + 1] ~= op.shapes[i][d + 1] then return nil end
  end
  return along(op, i, d)
end

function RULES.gather(op, i, d)
  return i == 2 and d == named(op, "dim") and d or RULES.scatter_add(op, i, d)
end

function RULES.index_copy(op, i, d)
  return i ~= 2 and along(op, i, d) or nil
end

function RULES.index_select(op, i, d)
  return i == 2 and named(op, "dim") or along(op, i, d)
end

-- Without a capacity, the rows that were sent to experts lie along dim 0 in no regular way. This `outer` sets them
-- apart from any others, until moe_combine takes it off.
local ROUTED = 2 ^ 40

function RULES.moe_dispatch(op, i, d)
  if i == 3 or d > 0 or #op.shapes[i] < (op.attributes.capacity and 3 or 2) then return nil end
  if op.attributes.capacity then return 1 end
  return 0, ROUTED
end

-- The ends have the same place as the rows that they were made with.
function RULES.grouped_matmul(op, i, d)
  return i ~= 2 and d == #op.shapes[1] - 2 and d or nil
end

function RULES.quantized_grouped_matmul(op, i, d)
  return (i == 1 or i == 4) and RULES.grouped_matmul(op, i, d) or nil
end

function RULES.moe_combine(op, i, d)
  if i > 2 then return d == 0 and #op.shapes[i] > 1 and 0 or nil end
  if d == #op.shapes[1] - 2 then return 0, d == 0 and 1 / ROUTED or 1 end
end

add_rules(RULES.scatter_add, "scatter scatter_reduce")
add_rules(RULES.index_copy, "index_add index_reduce index_fill")
add_rules(broadcast, "wrap_ids require bernoulli exponential cauchy log_normal geometric")
add_rules(leading(0), "one_hot bucketize isin")
add_rules(along, "argsort nth_indices")
RULES.multinomial = leading(1)

function RULES.take_slices(op, i, d)
  local dim = named(op, "dim")
  if i == 2 then return dim + d end
  return d ~= dim and (d < dim and d or d + #op.shapes[2] - 1) or nil
end

function RULES.take_along_dim(op, i, d)
  return op.attributes.dim and (i == 2 and d or along(op, i, d))
end

function RULES.kthvalue(op, i, d)
  return along(op, i, d) and (op.attributes.keepdim and d or RULES.select(op, i, d))
end

function RULES.searchsorted(op, i, d)
  return (i == 2 or d < #op.shapes[i] - 1) and d or nil
end

-- One count for all the rows leaves each row's repeats together.
function RULES.repeat_interleave(op, i, d)
  return i == 1 and op.attributes.dim and op.shapes[2] and (#op.shapes[2] == 0 and d or along(op, i, d)) or nil
end

function RULES.flip(op, _, d)
  for _, dim in ipairs(op.attributes.dims) do
    if from_zero(op, dim) == d then return nil end
  end
  return #op.attributes.dims > 0 and d or nil
end
RULES.roll = RULES.flip

function RULES.transpose(op, _, d)
  local a, b = named(op, "a"), named(op, "b")
  return d == a and b or d == b and a or d
end

function RULES.permute(op, _, d)
  for index, dim in ipairs(op.attributes.dims) do
    if from_zero(op, dim) == d then return index - 1 end
  end
end

function RULES.unsqueeze(op, i, d)
  return d >= named(op, "dim", #op.shapes[i] + 1) and d + 1 or d
end
RULES.stack = RULES.unsqueeze

function RULES.squeeze(op, _, d)
  local only = op.attributes.dim and named(op, "dim")
  return without(d, function(dim) return op.shapes[1][dim + 1] == 1 and dim == (only or dim) end)
end

function RULES.cat(op, _, d)
  return d ~= named(op, "dim", widest(op)) and d or nil
end

function RULES.tile(op, _, d)
  local repeats = op.attributes.repeats
  local position = d + #repeats - #op.shapes[1]
  return (repeats[position + 1] or 1) == 1 and math.max(position, d) or nil
end
RULES["repeat"] = RULES.tile

function RULES.diagonal(op, _, d)
  return without(d, function(dim) return dim == named(op, "dim1") or dim == named(op, "dim2") end)
end

function RULES.diag_embed(op, _, d)
  local ndim = #op.shapes[1] + 1
  local first, second = named(op, "dim1", ndim), named(op, "dim2", ndim)
  if d == ndim - 2 then return nil end
  d = d + (d >= math.min(first, second) and 1 or 0)
  return d + (d >= math.max(first, second) and 1 or 0)
end

function RULES.outer(_, i)
  return i - 1
end

-- For x + a b, where x broadcasts to the product.
local function added_product(op, i, d)
  local product_op = {shapes = {op.shapes[2], op.shapes[3]}}
  return i == 1 and d + #op.shapes[3] - #op.shapes[1] or i > 1 and RULES.matmul(product_op, i - 1, d) or nil
end
RULES.addmm, RULES.addmv, RULES.baddbmm = added_product, added_product, added_product

RULES.sliding_windows, RULES.slice_scatter = along, along
RULES.pixel_shuffle, RULES.pixel_unshuffle = leading(3), leading(3)

function RULES.channel_shuffle(_, _, d)
  return d ~= 1 and d or nil
end

function RULES.select(op, _, d)
  return without(d, function(dim) return dim == named(op, "dim") end)
end

function RULES.flatten(op, _, d)
  local first, last = named(op, "first"), named(op, "last")
  if d < first or d > last then return d < first and d or d - (last - first) end
  return first, product(op.shapes[1], first, d - 1)
end

function RULES.expand(op, _, d)
  local position = d + #op.attributes.shape - #op.shapes[1]
  local size = op.attributes.shape[position + 1]
  return (size == -1 or size == op.shapes[1][d + 1]) and position or nil
end

-- Any other end past a micro-batch may still lie within the whole batch.
local function takes_all(size, lo, hi, step)
  return lo == 0 and (hi == size or hi >= 2 ^ 53) and step == 1
end

function RULES.slice(op, _, d)
  local given = op.attributes
  return (d ~= named(op, "dim") or takes_all(op.shapes[1][d + 1], given.lo, given.hi, given.step)) and d or nil
end

function RULES.index(op, _, d)
  local own = op.selectors[d + 1]
  if own and not takes_all(op.shapes[1][d + 1], unpack(own)) then return nil end
  return without(d, function(dim) return op.selectors[dim + 1] and op.selectors[dim + 1][3] == 0 end)
end

-- The result is the tensor that is written to. The value is broadcast against the part that the selectors choose.
function RULES.assign(op, i, d)
  if i == 1 then return RULES.index(op, 1, d) and d end
  local from_last = #op.shapes[2] - d
  for dim = #op.shapes[1] - 1, 0, -1 do
    local selector = op.selectors[dim + 1]
    from_last = from_last - (selector and selector[3] == 0 and 0 or 1)
    if from_last == 0 then return RULES.assign(op, 1, dim) end
  end
end

---@param op dtlua.pipeline.Op
---@param i integer an operand
---@param d integer one of its dims
---@return integer? dim of the result
---@return integer? outer the size of what is merged in front of it
function dims.target(op, i, d)
  local rule = RULES[op.name] or RULES[op.family]
  if rule then return rule(op, i, d) end
end

---Whether a loss's mean is over the ids that count, and not simply over its unreduced values.
---@param op dtlua.pipeline.Op
---@return boolean
function dims.counts_ids(op)
  if op.name == "linear_cross_entropy" then return #op.shapes[3] < #op.shapes[1] end
  return (op.name == "cross_entropy" or op.name == "nll_loss") and #op.shapes[2] < #op.shapes[1]
end

---The shape that a reshape asks for, without its -1.
---@param op dtlua.pipeline.Op
---@return integer[]
function dims.new_shape(op)
  local shape, count = {unpack(op.attributes.shape)}, product(op.shapes[1], 0, #op.shapes[1] - 1)
  for d, size in ipairs(shape) do
    if size == -1 then shape[d] = count / -product(op.attributes.shape, 0, #shape - 1) end
  end
  return shape
end

-- The dim of the new shape that has as many elements in front of the rows as there were.
local function reshape(op, place, rows, knows_size)
  if rows == 0 then return place.dim == 0 and place or nil, place.dim ~= 0 end -- an empty piece, in a local_map
  local before, shape, found = product(op.shapes[1], 0, place.dim - 1) * place.outer, dims.new_shape(op), nil
  for d = 0, #shape - 1 do
    local outer = before / product(shape, 0, d - 1)
    if outer % 1 == 0 and shape[d + 1] % (outer * rows) == 0 then
      found = {dim = d, outer = outer}
      -- Code that has not read the number of rows can leave room for them only with a -1.
      if not knows_size and op.attributes.shape[d + 1] == -1 then return found end
      if outer == 1 then break end
    end
  end
  -- A single row fits between any two dims, so only the front or a dim of its own is a sign of it.
  if rows == 1 and not (found and found.outer == 1 and (found.dim == 0 or shape[found.dim + 1] == 1)) then
    return nil, true
  end
  return found
end

---Where the result of an op has the rows, if each of its rows comes from the same row of every operand.
---@param op dtlua.pipeline.Op with at least one operand that has rows
---@param rows integer how many the shapes hold
---@param knows_size boolean? whether the op's attributes may depend on that number
---@return dtlua.pipeline.Place? place
---@return boolean? unclear whether the shapes cannot tell
function dims.follow(op, rows, knows_size)
  local place
  for i = 1, #op.shapes do
    local had = op.facts[i].place
    if had and op.name == "reshape" then return reshape(op, had, rows, knows_size) end
    if had then
      local dim, merged = dims.target(op, i, had.dim)
      local outer = had.outer * (merged or 1)
      if not dim or place and (place.dim ~= dim or place.outer ~= outer) then return nil end
      place = {dim = dim, outer = outer}
    end
  end
  return place
end

return dims
