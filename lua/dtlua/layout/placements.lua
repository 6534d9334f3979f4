-- Placements: how a tensor lies along each axis of a mesh.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local next = require "dtlua.base.next"
local unordered = require "dtlua.base.unordered"
local unrolled = require "dtlua.base.unrolled"

local C, raise = native.C, errors.raise

---How a tensor lies along one axis of a mesh. Equal placements are the same object, whose fields do not change.
---@class dt.Placement
---@field kind "Shard"|"StridedShard"|"Replicate"|"Partial"
---@field dim? integer
---@field split_factor? integer
---@field sizes? integer[] of the pieces, if they are not even
---@field block? integer
---@field op? "sum"|"avg"|"max"|"min"|"product"

---Either a size for each rank of the axis, or a block at whose multiples the cuts fall.
---@alias dt.Cuts {sizes?: integer[], block?: integer}

---One per mesh axis, or keyed by axis name with the missing axes replicated.
---@alias dt.Placements dt.Placement[]|table<string, dt.Placement>

local REDUCTIONS = { "sum", "avg", "max", "min", "product" } -- in the order of dt_reduction

local placements = {}

-- Sizes may be new at every step, so a placement lasts only while something holds it.
local by_text, by_sizes = setmetatable({}, { __mode = "v" }), setmetatable({}, { __mode = "v" })
local text_of, in_c = setmetatable({}, { __mode = "k" }), setmetatable({}, { __mode = "k" })

local metatable = {
  __tostring = function(placement) return text_of[placement] end,
  __newindex = function(_, key) raise("placement", 'cannot set "%s": a placement does not change', tostring(key)) end,
}

local list_metatable = {
  __tostring = function(list)
    local texts = {}
    for i, placement in ipairs(list) do
      texts[i] = tostring(placement)
    end
    return "[" .. table.concat(texts, ", ") .. "]"
  end,
}

local function intern(text, fields, ...)
  local known = by_text[text]
  if known then return known end
  by_text[text], text_of[fields], in_c[fields] = fields, text, ffi.new("dt_placement", ...)
  return setmetatable(fields, metatable)
end

local replicate = intern("Replicate()", { kind = "Replicate" }, C.DT_REPLICATE)
local shards, strided_shards, partials = {}, {}, {}
for i, op in ipairs(REDUCTIONS) do
  partials[op] = intern(("Partial(%s)"):format(op), { kind = "Partial", op = op }, C.DT_PARTIAL, 0, 0, i - 1)
end

---Every rank of the axis holds the same values.
---@return dt.Placement
function placements.Replicate()
  return replicate
end

local function free_sizes(placement)
  C.dt_sizes_free(placement.sizes)
end

---@param even dt.Placement
---@param cuts dt.Cuts
---@return dt.Placement
local function with_sizes(even, cuts)
  local op = even.kind
  local sizes, block = checks.options(op, cuts, { "sizes", "block" }).sizes, cuts.block
  if sizes == nil and block == nil then return even end
  if sizes ~= nil and block ~= nil then raise(op, "takes sizes or a block, not both") end
  local fields, id = { kind = op, dim = even.dim, split_factor = even.split_factor }, ffi.new("dt_sizes[1]")
  local texts = {}
  if sizes ~= nil then
    fields.sizes = {}
    for i = 1, checks.list(op, "sizes", sizes) do
      fields.sizes[i] = checks.integer(op, "a size", sizes[i])
      texts[i] = ("%d"):format(fields.sizes[i])
    end
    native.check(C.dt_sizes_create(#texts, ffi.new("int64_t[?]", #texts, fields.sizes), id), op)
  else
    fields.block = checks.integer(op, "block", block)
    native.check(C.dt_sizes_of_blocks(block, id), op)
  end
  local detail = block and ("block=%d"):format(block) or ("sizes=[%s]"):format(table.concat(texts, ", "))
  local placement = intern(("%s, %s)"):format(text_of[even]:sub(1, -2), detail), fields, C.DT_SIZED_SHARD, even.dim,
    even.split_factor or 0, id[0])
  if placement == fields then ffi.gc(in_c[placement], free_sizes) else C.dt_sizes_free(id[0]) end
  return placement
end

---The dim is cut into pieces of ceil(size / ranks), of which late ones may be short or empty. With `sizes` each
---rank has that many items, or a share in proportion. With `block` the pieces are whole blocks of that many.
---@param dim integer
---@param cuts? dt.Cuts
---@return dt.Placement
function placements.Shard(dim, cuts)
  if not shards[dim] then
    checks.small_integer("Shard", "the dim", dim)
    shards[dim] = intern(("Shard(%d)"):format(dim), { kind = "Shard", dim = dim }, C.DT_SHARD, dim)
  end
  return cuts == nil and shards[dim] or with_sizes(shards[dim], cuts --[[@as dt.Cuts]])
end

---The dim is cut into `split_factor` parts, and each part is sharded as by `Shard`.
---@param dim integer
---@param split_factor integer
---@param cuts? dt.Cuts
---@return dt.Placement
function placements.StridedShard(dim, split_factor, cuts)
  if not (strided_shards[dim] and strided_shards[dim][split_factor]) then
    checks.small_integer("StridedShard", "the dim", dim)
    if checks.small_integer("StridedShard", "the split factor", split_factor) < 1 then
      raise("StridedShard", "the split factor must be positive, not %d", split_factor)
    end
    local fields = { kind = "StridedShard", dim = dim, split_factor = split_factor }
    local text = ("StridedShard(%d, %d)"):format(dim, split_factor)
    strided_shards[dim] = strided_shards[dim] or {}
    strided_shards[dim][split_factor] = intern(text, fields, C.DT_STRIDED_SHARD, dim, split_factor)
  end
  local even = strided_shards[dim][split_factor]
  return cuts == nil and even or with_sizes(even, cuts --[[@as dt.Cuts]])
end

---@param dim integer
---@param parts? integer
---@param cuts? dt.Cuts
---@return dt.Placement
function placements.cut(dim, parts, cuts)
  return parts and parts > 1 and placements.StridedShard(dim, parts, cuts) or placements.Shard(dim, cuts)
end

---The same placement without its sizes, and so one for any shape and mesh.
---@param placement dt.Placement
---@return dt.Placement
function placements.even(placement)
  return (placement.sizes or placement.block) and placements.cut(placement.dim, placement.split_factor) or placement
end

---The value is a reduction of what the ranks of the axis hold.
---@param op? "sum"|"avg"|"max"|"min"|"product" default "sum"
---@return dt.Placement
function placements.Partial(op)
  local placement = partials[op == nil and "sum" or op]
  if not placement then
    raise("Partial", "%s is not a reduction%s; they are %s", checks.describe(op), errors.suggest(op, REDUCTIONS),
      table.concat(REDUCTIONS, ", "))
  end
  return placement
end

---@param value any
---@return boolean
function placements.is_placement(value)
  return in_c[value] ~= nil
end

---Takes "sizes=[1,3]" or "block=64" from the end of a shard's arguments.
---@param arguments string
---@return string rest
---@return dt.Cuts?
local function parse_cuts(arguments)
  local rest, block = arguments:match("^(.*),block=(%d+)$")
  if rest then return rest, { block = tonumber(block) } end
  local before, listed = arguments:match("^(.*),sizes=%[([%d,]*)%]$")
  if not before then return arguments end
  local sizes = {}
  for size in listed:gmatch("%d+") do
    sizes[#sizes + 1] = tonumber(size)
  end
  return before, { sizes = sizes }
end

---Reads what a list of placements prints as, such as "[Shard(0), Partial(sum)]". Brackets are optional.
---@param text string
---@return dt.Placement[]
function placements.parse(text)
  local op = "parse_placements"
  local compact = checks.typed(op, "the text", text, "string"):gsub("%s+", "")
  local rest = (compact:match("^%[(.*)%]$") or compact:match("^{(.*)}$") or compact) .. ","
  local list = setmetatable({}, list_metatable)
  while rest ~= "" do
    local name, inside, after = rest:match("^(%a+)%(([^()]*)%),()")
    local numbers, cuts = parse_cuts(inside or "")
    local dim, factor = numbers:match("^(%-?%d+),(%d+)$")
    if name == "Replicate" and inside == "" then
      list[#list + 1] = replicate
    elseif name == "Partial" then
      list[#list + 1] = placements.Partial(inside ~= "" and inside or nil)
    elseif name == "Shard" and numbers:match("^%-?%d+$") then
      list[#list + 1] = placements.Shard(tonumber(numbers) --[[@as integer]], cuts)
    elseif name == "StridedShard" and dim then
      list[#list + 1] = placements.StridedShard(tonumber(dim) --[[@as integer]], tonumber(factor) --[[@as integer]],
        cuts)
    else
      raise(op, 'cannot read "%s"; write placements as in "[Shard(0), Replicate(), Partial(sum)]"',
        rest:sub(1, -2):sub(1, 60))
    end
    if #list > C.DT_MAX_AXES then
      raise(op, "a mesh has at most %d axes", C.DT_MAX_AXES)
    end
    rest = rest:sub(after)
  end
  return list
end

---@param placement any dt_placement
---@return dt.Placement
local function read_sized(placement)
  local key = (placement.sizes * C.DT_MAX_DIMS + placement.dim) * 2 ^ 17 + placement.parts
  local known = by_sizes[key]
  if known then return known end
  local block = ffi.new("int64_t[1]")
  local count = C.dt_sizes_read(placement.sizes, 0, nil, block)
  local values, sizes = ffi.new("int64_t[?]", count), {}
  C.dt_sizes_read(placement.sizes, count, values, block)
  for i = 1, count do
    sizes[i] = tonumber(values[i - 1])
  end
  local cuts = count > 0 and { sizes = sizes } or { block = tonumber(block[0]) }
  known = placements.cut(placement.dim, placement.parts, cuts)
  by_sizes[key] = known
  return known
end

local function read_axis(axis, array, list)
  local placement = array[axis - 1]
  local kind = placement.kind
  list[axis] = kind == C.DT_SHARD and placements.Shard(placement.dim)
    or kind == C.DT_STRIDED_SHARD and placements.StridedShard(placement.dim, placement.parts)
    or kind == C.DT_SIZED_SHARD and read_sized(placement)
    or kind == C.DT_PARTIAL and partials[REDUCTIONS[placement.reduction + 1]]
    or replicate
end

---@param array any dt_placement[]
---@param count integer
---@return dt.Placement[]
function placements.from_c(array, count)
  local list = setmetatable({}, list_metatable)
  unrolled.each(count, read_axis, array, list)
  return list
end

---@param op string
---@param mesh dt.Mesh
---@param given any
---@return dt.Placement[] list one per axis
function placements.resolve(op, mesh, given)
  if in_c[given] then
    raise(op, "placements must be a list, with one per mesh axis: write {%s}", tostring(given))
  end
  local list, numbered, named = {}, 0, 0
  for key, placement in unordered(checks.typed(op, "placements", given, "table", list)) do
    if not in_c[placement] then
      raise(op, "placements holds %s; use dt.Shard(d), dt.Replicate(), dt.Partial() or dt.StridedShard(d, f)",
        checks.describe(placement))
    end
    if type(key) == "string" then
      list[meshes.axis(op, mesh, key) + 1], named = placement, named + 1
    else
      list[key], numbered = placement, numbered + 1
    end
  end
  if numbered > 0 and named > 0 then
    raise(op, "placements must be a list or be keyed by axis name, not both")
  elseif numbered > 0 and checks.list(op, "placements", given) ~= mesh.ndim then
    raise(op, "%s needs %d placement%s, one per axis, but got %d", tostring(mesh), mesh.ndim,
      mesh.ndim == 1 and "" or "s", numbered)
  end
  for axis = 1, mesh.ndim do
    list[axis] = list[axis] or replicate
  end
  return setmetatable(list, list_metatable)
end

local scratch = ffi.new("dt_placement[?]", C.DT_MAX_AXES)

---@return boolean? refused
local function write_axis(axis, list)
  local placement = in_c[list[axis]]
  if not placement then
    return true
  end
  scratch[axis - 1] = placement
end

---@param op string
---@param mesh dt.Mesh
---@param given any
---@return ffi.cdata* array valid until the next call
function placements.to_c(op, mesh, given)
  local ndim = math.min(mesh.ndim, C.DT_MAX_AXES)
  local is_list = type(given) == "table" and #given == ndim and next(given, ndim) == nil
  if not is_list or unrolled.each(ndim, write_axis, given) then
    unrolled.each(ndim, write_axis, placements.resolve(op, mesh, given))
  end
  return scratch
end

return placements
