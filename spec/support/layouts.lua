-- Lists meshes and layouts, and puts an array into any of them without the runtime's planner: each rank works
-- out its own piece here, from the documented rules, and wraps it with from_local.
--
-- A layout is a list with, per mesh axis, {placement=} and also `dim` and `parts` if the axis cuts a dim (and
-- `sizes` if it does so unevenly), or `reduction` if it holds terms.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local layouts = {}

-- Meshes over all the ranks of the job: in order, permuted, and 2-D (on 2 or 3 ranks, with an axis of one).
function layouts.meshes()
  local count = dt.world_size()
  if count == 1 then return {dt.mesh()} end
  local rotated = {}
  for i = 1, count do rotated[i] = i % count end
  local meshes = {dt.mesh(), dt.mesh({count}, {ranks = rotated})}
  if count == 4 then
    meshes[3] = dt.mesh({2, 2})
    meshes[4] = dt.mesh({2, 2}, {ranks = {2, 0, 3, 1}})
  else
    meshes[3] = dt.mesh(count == 2 and {1, count} or {count, 1})
  end
  return meshes
end

-- Pieces that grow from rank to rank, so that the first is often empty and none is as a Shard would make it.
local function growing_sizes(size, ranks)
  local sizes = {}
  for i = 1, ranks do sizes[i] = math.floor(size * (i / ranks) ^ 2) - math.floor(size * ((i - 1) / ranks) ^ 2) end
  return sizes
end

local function axis_choices(shape, dtype, ranks)
  local choices = {{placement = dt.Replicate()}}
  for dim = 0, #shape - 1 do
    local parts = 2 + dim % 2
    choices[#choices + 1] = {placement = dt.Shard(dim), dim = dim, parts = 1}
    choices[#choices + 1] = {placement = dt.StridedShard(dim, parts), dim = dim, parts = parts}
    if ranks > 1 and shape[dim + 1] > 0 then
      local sizes = growing_sizes(shape[dim + 1], ranks)
      choices[#choices + 1] = {placement = dt.Shard(dim, {sizes = sizes}), dim = dim, parts = 1, sizes = sizes}
    end
  end
  for _, reduction in ipairs({"sum", "avg", "max", "min", "product"}) do
    local needs_order = reduction == "max" or reduction == "min"
    if (reduction ~= "avg" or arrays.is_inexact(dtype)) and not (needs_order and dtype == "complex64") then
      choices[#choices + 1] = {placement = dt.Partial(reduction), reduction = reduction}
    end
  end
  return choices
end

local ADDITIVE = {sum = true, avg = true}

local function may_join(layout, choice)
  for _, axis in ipairs(layout) do
    local a, b = axis.reduction, choice.reduction
    if a and b and a ~= b and not (ADDITIVE[a] and ADDITIVE[b]) then return false end
    if axis.dim == choice.dim and choice.sizes then return false end -- they are those of the whole dim
  end
  return true
end

local function list_layouts(mesh, array)
  local found = {{}}
  for axis, ranks in ipairs(mesh.shape) do
    local longer, choices = {}, axis_choices(array.shape, array.dtype, ranks)
    for _, layout in ipairs(found) do
      for _, choice in ipairs(choices) do
        if may_join(layout, choice) then
          longer[#longer + 1] = {unpack(layout)}
          longer[#longer][axis] = choice
        end
      end
    end
    found = longer
  end
  return found
end

local lists = setmetatable({}, {__mode = "v"}) -- a large heap would slow the specs that collect garbage

-- Every layout of an array on a mesh. The first is all Replicate.
function layouts.all(mesh, array)
  local key = table.concat({table.concat(mesh.shape, "x"), table.concat(array.shape, "x"), array.dtype}, " ")
  local list = lists[key] or list_layouts(mesh, array)
  lists[key] = list
  return list
end

function layouts.placements(layout)
  local placements = {}
  for axis, choice in ipairs(layout) do placements[axis] = choice.placement end
  return placements
end

-- Such as "{Shard(0), Partial(sum)}".
function layouts.text(placements)
  local words = {}
  for axis, placement in ipairs(placements) do words[axis] = tostring(placement) end
  return "{" .. table.concat(words, ", ") .. "}"
end

function layouts.has_terms(layout)
  for _, axis in ipairs(layout) do
    if axis.reduction then return true end
  end
  return false
end

-- Cut `position` of `count`, where each cut but the last few has ceil(#list / count) items.
local function cut(list, count, position)
  local size = math.ceil(#list / count)
  return table.move(list, position * size + 1, math.min((position + 1) * size, #list), 1, {})
end

-- Per dim, the indices that this rank holds.
local function own_indices(shape, mesh, layout)
  local indices, coordinate = {}, mesh:coordinate()
  for dim, size in ipairs(shape) do
    indices[dim] = {}
    for i = 1, size do indices[dim][i] = i - 1 end
  end
  for axis, choice in ipairs(layout) do
    if choice.sizes then
      local first = 0
      for i = 1, coordinate[axis] do first = first + choice.sizes[i] end
      indices[choice.dim + 1] = {unpack(indices[choice.dim + 1], first + 1, first + choice.sizes[coordinate[axis] + 1])}
    elseif choice.dim then
      local kept = {}
      for part = 0, choice.parts - 1 do
        local whole = cut(indices[choice.dim + 1], choice.parts, part)
        for _, index in ipairs(cut(whole, mesh.shape[axis], coordinate[axis])) do kept[#kept + 1] = index end
      end
      indices[choice.dim + 1] = kept
    end
  end
  return indices
end

local LIMITS = {bool = {0, 1}, uint8 = {0, 255}, int8 = {-128, 127}}

-- Each of these takes a term for another rank out of `rest`, and returns that term and what then remains.
-- Floats move by small multiples of 1/4, which not even bfloat16 rounds; other floats are left whole.
local take_term = {}

local function is_round(value)
  return math.abs(value) <= 16 and value * 4 % 1 == 0
end

function take_term.sum(rest, _, dtype, draw)
  if dtype == "bool" then return rest * draw(0, 1), rest end
  if LIMITS[dtype] then -- these terms wrap around, so widening them before the sum gives a wrong answer
    local lo, hi = unpack(LIMITS[dtype])
    local term = draw(lo, hi)
    return term, (rest - term - lo) % 256 + lo
  end
  local term = draw(-6, 6)
  if arrays.is_inexact(dtype) then term = is_round(rest) and term / 4 or 0 end
  return term, rest - term
end

function take_term.avg(rest, value, _, draw)
  local step = is_round(value) and draw(-4, 4) / 4 or 0
  return value + step, rest - step
end

local function take_loser(direction)
  return function(rest, _, dtype, draw)
    if not is_round(rest) then return rest ~= rest and draw(-3, 3) or rest, rest end
    local lo, hi = unpack(LIMITS[dtype] or {-math.huge, math.huge})
    return math.max(lo, math.min(hi, rest + direction * draw(0, 5))), rest
  end
end
take_term.max, take_term.min = take_loser(-1), take_loser(1)

function take_term.product(rest, _, dtype, draw)
  if dtype == "bool" then return math.max(rest, draw(0, 1)), rest end
  local term = dtype == "uint8" and draw(1, 2) or ({1, -1, 2, -2})[draw(1, 4)]
  if not is_round(rest) or (not arrays.is_inexact(dtype) and rest % term ~= 0) then term = 1 end
  return term, rest / term
end

local function take_complex_term(reduction, rest, value, draw)
  local complex = arrays.complex
  if reduction == "product" then return complex(0, 1), complex(rest.im, -rest.re) end
  local real, real_rest = take_term[reduction](rest.re, value.re, "float32", draw)
  local imaginary, imaginary_rest = take_term[reduction](rest.im, value.im, "float32", draw)
  return complex(real, imaginary), complex(real_rest, imaginary_rest)
end

-- The array that the rank at `position` holds, of `count` unequal ones that reduce to exactly `array`.
local function term_of(array, reduction, count, position, draw)
  local values = {}
  for i, value in ipairs(array.values) do
    local keeper, rest = draw(0, count - 1), value
    for other = 0, count - 1 do
      if other ~= keeper then
        local term
        if array.dtype == "complex64" then
          term, rest = take_complex_term(reduction, rest, value, draw)
        else
          term, rest = take_term[reduction](rest, value, array.dtype, draw)
        end
        if other == position then values[i] = term end
      end
    end
    if keeper == position then values[i] = rest end
  end
  return {dtype = array.dtype, shape = array.shape, values = values}
end

-- Returns a distributed tensor whose value is `array`, and this rank's piece as an array. Every rank passes
-- the same text as `seed`, which picks the terms. `storage` is as for arrays.to_tensor.
function layouts.place(array, mesh, layout, seed, storage)
  local coordinate = mesh:coordinate()
  for axis, choice in ipairs(layout) do
    if choice.reduction then
      local draw = arrays.generator(axis .. seed)
      array = term_of(array, choice.reduction, mesh.shape[axis], coordinate[axis], draw)
    end
  end
  local piece = arrays.take(array, own_indices(array.shape, mesh, layout))
  local tensor = arrays.to_tensor(piece, storage)
  return dt.from_local(tensor, mesh, layouts.placements(layout), {shape = array.shape}), piece
end

return layouts
