-- Reading and writing x[key], where the key has tensors: ids, or masks of bools.
--
-- Numbers and ranges are applied first, and give a view. The dims that tensors index are then merged into one, and
-- their ids into one id for each slice of it, so that a single lookup or write does the rest.

local autograd = require "dtlua.autograd"
local composite = require "dtlua.ops.composite"
local errors = require "dtlua.base.errors"
local factories = require "dtlua.tensor.factories"
local handles = require "dtlua.base.handles"
local target = require "dtlua.tensor.target"
local shape_text = require("dtlua.base.checks").shape_text
local flat = require("dtlua.ops").flat

local OP, ALL = "index", {}

---@class dtlua.ops.Key
---@field basic any[] its numbers and ranges, with {} for the dims that tensors index
---@field narrows boolean whether those leave anything out
---@field tensors {value: dt.Tensor, dim: integer}[] with the first dim of the view that each one indexes

local function is_mask(entry)
  return handles.is_tensor(entry) and entry.dtype == "bool"
end

local function part(list, first, last)
  return {unpack(list, first, last or #list)}
end

local function joined(...)
  local all = {}
  for _, list in ipairs {...} do
    for _, entry in ipairs(list) do all[#all + 1] = entry end
  end
  return all
end

-- ---- Keys ----

-- How many dims "..." stands for.
local function count_skipped(x, key)
  local skipped, ellipses = x.ndim, 0
  for i = 1, #key do
    if key[i] == nil then errors.raise(OP, "entry %d of the index is nil; write {} for a whole dim", i) end
    local entry = key[i] --[[@as any]]
    ellipses = ellipses + (entry == "..." and 1 or 0)
    skipped = skipped - (entry == "..." and 0 or is_mask(entry) and entry.ndim or 1)
  end
  if ellipses > 1 then errors.raise(OP, 'an index may have only one "..."') end
  if skipped < 0 then
    errors.raise(OP, "too many indices: %d for a tensor of shape %s", x.ndim - skipped, x.shape)
  end
  return skipped
end

-- A plain 0-d tensor counts as a number, so it may index a distributed one.
local function checked_tensor(x, entry, dim)
  if entry.dtype == "uint8" then
    errors.raise(OP, 'uint8 could mean ids or a mask; cast it with to("int64") or to("bool")')
  end
  local needed = is_mask(entry) and shape_text(part(x.shape, dim + 1, dim + entry.ndim))
  if needed and needed ~= shape_text(entry.shape) then
    errors.raise(OP, "a mask of shape %s does not fit the dims that it indexes, which have %s",
      shape_text(entry.shape), needed)
  end
  local is_number = entry.ndim == 0 and not entry.mesh and (x.mesh or x.device ~= entry.device)
  return is_number and factories.full({}, entry, {mesh = x.mesh, device = x.device}) or entry
end

---@return dtlua.ops.Key
local function parse(x, key)
  key = type(key) == "table" and key or {key}
  local parsed, skipped, dropped = {basic = {}, narrows = false, tensors = {}}, count_skipped(x, key), 0
  for _, entry in ipairs(key) do
    local dim, is_tensor = #parsed.basic, handles.is_tensor(entry)
    if is_tensor then table.insert(parsed.tensors, {value = checked_tensor(x, entry, dim), dim = dim - dropped}) end
    if is_tensor or entry == "..." then
      for _ = 1, not is_tensor and skipped or is_mask(entry) and entry.ndim or 1 do table.insert(parsed.basic, ALL) end
    else
      table.insert(parsed.basic, entry)
      parsed.narrows = parsed.narrows or type(entry) ~= "table" or #entry > 0
      dropped = dropped + (type(entry) == "number" and 1 or 0)
    end
  end
  return parsed
end

---@return dt.Tensor? mask if the key has one, and no other tensor
---@return integer dim
local function single_mask(key)
  local first = key.tensors[1]
  return #key.tensors == 1 and is_mask(first.value) and first.value or nil, first.dim
end

-- Merges `count` dims from `dim` on. With none, it adds a dim of size 1.
local function merge(x, dim, count)
  return count == 0 and x:unsqueeze(dim) or count == 1 and x or x:flatten(dim, dim + count - 1)
end

-- The ids for each indexed dim, and those dims. A mask gives the ids of its true elements.
local function list_ids(key)
  local ids, dims = {}, {}
  for _, tensor in ipairs(key.tensors) do
    if is_mask(tensor.value) and tensor.value.ndim == 0 then
      errors.raise(OP, "a 0-d mask must be the only tensor in an index")
    end
    for i, vector in ipairs(is_mask(tensor.value) and tensor.value:nonzero {as_tuple = true} or {tensor.value}) do
      table.insert(ids, vector)
      table.insert(dims, tensor.dim + i - 1)
    end
  end
  return ids, dims
end

-- The ids' dims take the place of the dims that they index if no other dim lies between those, and else come first.
-- 0-d ids have no say in that, since they drop their dim as numbers do.
---@return integer[] order of the view's dims, in which the indexed ones are together
---@return integer at where those start
local function bring_together(ndim, ids, dims)
  local by_dim, before, after, seen, apart = {}, {}, {}, false, false
  for i, dim in ipairs(dims) do by_dim[dim] = ids[i] end
  for dim = 0, ndim - 1 do
    if not by_dim[dim] then
      table.insert(seen and after or before, dim)
    elseif by_dim[dim].ndim > 0 or dim == dims[#dims] and not seen then
      seen, apart = true, apart or #after > 0
    end
  end
  if apart then return joined(dims, before, after), 0 end
  return joined(before, dims, after), #before
end

local function check_broadcast(ids)
  local sizes, shapes, fits = {}, {}, true
  for i, tensor in ipairs(ids) do
    shapes[i] = shape_text(tensor.shape)
    for back = 1, tensor.ndim do
      local size = tensor:size(-back)
      sizes[back] = size ~= 1 and sizes[back] == nil and size or sizes[back]
      fits = fits and (size == 1 or size == sizes[back])
    end
  end
  if not fits then errors.raise(OP, "ids of shapes %s do not broadcast together", table.concat(shapes, " and ")) end
end

local function shards_any(x, dims)
  for _, placement in ipairs(x.placements or {}) do
    for _, dim in ipairs(dims) do
      if placement.dim == dim then return true end
    end
  end
  return false
end

-- Indexed dims that lie apart can be merged only in a copy of the view. Ids for the `others` between them avoid that.
local function fill_gaps(view, ids, dims, others)
  local all, all_dims = {}, {}
  for i, dim in ipairs(joined(dims, others)) do
    local own = ids[i] or factories.arange(0, view:size(dim), target.beside(view, "int64"))
    for _ = math.max(i, #dims), #dims + #others - 1 do own = own:unsqueeze(-1) end
    all[dim + 1], all_dims[dim + 1] = own, dim
  end
  return all, all_dims
end

---@return dt.Tensor slices the view, with the indexed dims merged into the dim `at`
---@return integer at
---@return dt.Tensor ids along that dim
---@return fun(slices: dt.Tensor): dt.Tensor unmerge
local function as_slices(view, key)
  local ids, dims = list_ids(key)
  check_broadcast(ids)
  local order, at = bring_together(view.ndim, ids, dims)
  local others = part(order, #dims + 1, dims[#dims] + 1)
  if at == 0 and #others > 0 and not shards_any(view, others) then
    ids, dims = fill_gaps(view, ids, dims, others)
    order = joined(dims, part(order, #dims + 1))
  end
  local merged, back, moves = nil, {}, false
  for i, dim in ipairs(dims) do
    local own = flat.wrap_ids(OP, false, ids[i], view:size(dim))
    merged = merged and merged * view:size(dim) + own or own
  end
  for i, dim in ipairs(order) do
    back[dim + 1], moves = i - 1, moves or dim ~= i - 1
  end
  local together = moves and view:permute(order) or view
  return merge(together, at, #dims), at, merged --[[@as dt.Tensor]],
    function(slices) return slices:reshape(together.shape):permute(back) end
end

-- ---- Values to write ----

-- A tensor of x's dtype beside x, with a dim for each of `shape`, to which it broadcasts. A size of -1 takes any.
local function conform(value, x, shape)
  if not handles.is_tensor(value) or value.ndim == 0 and (value.mesh ~= x.mesh or value.device ~= x.device) then
    local scalar = factories.zeros({}, target.beside(x))
    value = scalar:copy_(value)
  end
  local sizes, fits = {}, true
  for back = 1, math.max(#shape, value.ndim) do
    local size, needed = back <= value.ndim and value:size(-back) or 1, shape[#shape + 1 - back] or 1
    fits = fits and (size == 1 or size == needed or needed == -1)
    if back <= #shape then table.insert(sizes, 1, size) end
  end
  if not fits then
    errors.raise(OP, "a value of shape %s does not broadcast to the target's %s", value.shape,
      (shape_text(shape):gsub("%-1", "count")))
  end
  return value:to(x.dtype):reshape(sizes)
end

-- One value for all that the mask selects needs no count of those.
local function with_mask_written(view, mask, dim, value)
  local before, after = part(view.shape, 1, dim), part(view.shape, dim + mask.ndim + 1)
  local shape = joined(before, {-1}, after)
  value = conform(value, view, shape)
  if value:size(dim) ~= 1 then
    local slices = merge(view, dim, mask.ndim)
    return flat.decompress(OP, false, slices, dim, mask:flatten(), value:expand(shape), true):reshape(view.shape)
  end
  value = value:squeeze(dim)
  for _ = 1, mask.ndim do value = value:unsqueeze(dim) end
  for _ = 1, #after do mask = mask:unsqueeze(-1) end
  return flat.where(OP, false, mask, value, view)
end

local function is_recorded(x, value)
  return autograd.is_recording() and (x.requires_grad or value.requires_grad)
end

local advanced = {}

---@param x dt.Tensor
---@param given any
---@return dt.Tensor
function advanced.index(x, given)
  local key = parse(x, given)
  if #key.tensors == 0 then return x[key.basic] end
  local view = key.narrows and x[key.basic] or x
  local mask, dim = single_mask(key)
  if mask then return (flat.compress(OP, false, merge(view, dim, mask.ndim), dim, mask:flatten())) end
  local slices, at, ids = as_slices(view, key)
  return (flat.take_slices(OP, false, slices, at, ids))
end

---Gradients cannot follow a write through a view, so one that they must pass makes a copy and assigns that.
---@param x dt.Tensor
---@param given any
---@param value dt.Operand
---@param accumulate boolean
function advanced.assignment(x, given, value, accumulate)
  local key = parse(x, given)
  if #key.tensors == 0 then
    x[key.basic] = accumulate and x[key.basic] + value or value
    return
  end
  local view = key.narrows and x[key.basic] or x
  local mask, dim = single_mask(key)
  if mask and not accumulate then
    x[key.basic] = with_mask_written(view, mask, dim, value)
    return
  end
  local slices, at, ids, unmerge = as_slices(view, key)
  local shape = joined(part(slices.shape, 1, at), ids.shape, part(slices.shape, at + 2))
  local source = merge(conform(value, x, shape):expand(shape), at, ids.ndim)
  if accumulate then
    x[key.basic] = unmerge(slices:index_add(at, ids:flatten(), source))
  elseif slices == x or not is_recorded(x, source) then
    slices:index_copy_(at, ids:flatten(), source)
  else
    x[key.basic] = unmerge(slices:index_copy(at, ids:flatten(), source))
  end
end

return composite(advanced)
