-- The checks of load_state_dict that read values: that nothing would be lost in loading them.

local conform = require "dtlua.nn.conform"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local unordered = require "dtlua.base.unordered"

local OP = "load_state_dict"

-- For each float dtype, those whose range it covers. float32's largest numbers round to infinity in bfloat16.
local COVERS = {
  float16 = {bool = true, int8 = true, uint8 = true, int16 = true},
  bfloat16 = {float16 = true},
  float32 = {float16 = true, bfloat16 = true},
  complex64 = {float16 = true, bfloat16 = true, float32 = true},
  float64 = {float16 = true, bfloat16 = true, float32 = true},
}

local function is_infinite(x)
  return x:abs():eq(math.huge)
end

-- Whether a cast would change a value by more than rounding, as a tensor; nil if it cannot.
local function overflows(value, dtype)
  local covered = COVERS[dtype]
  if value.dtype == dtype or covered and covered[value.dtype] then return nil end
  if not covered then -- -1 comes back from uint8 to int8, so signs are compared too
    local cast = value:to(dtype)
    return cast:to(value.dtype):ne(value):logical_or(cast:lt(0):ne(value:lt(0))):any()
  end
  local lost = is_infinite(value:to(dtype == "complex64" and "float32" or dtype))
  return (COVERS[value.dtype] and lost:logical_and(is_infinite(value):logical_not()) or lost):any()
end

local function differ(a, b, target)
  a, b = conform.to_layout(a, target):to(target.dtype), conform.to_layout(b, target):to(target.dtype)
  return a:ne(b):logical_and(a:eq(a):logical_or(b:eq(b))):any() -- two NaNs are the same
end

-- The ranks of all the tensors, as of a pipeline's stages, so that all refuse together. Meshes that cross differ from
-- rank to rank, and have none.
local function span_of(loads)
  local used, member, ranks = {}, {}, {}
  for _, load in ipairs(loads) do
    local target = load.slot:metadata()
    if target.mesh then used[target.mesh] = true end
    for _, x in ipairs(load.values) do
      if x.mesh then used[x.mesh] = true end
    end
  end
  for mesh in unordered(used) do
    for other in unordered(used) do
      if meshes.cross(mesh, other) then return nil end
    end
    for _, rank in ipairs(mesh.ranks) do
      ranks[#ranks + 1], member[rank] = not member[rank] and rank or nil, true
    end
  end
  table.sort(ranks)
  return ranks[1] and ranks
end

local function holds(flag, target, ranks)
  if not flag then return false end
  if target.mesh then
    flag = flag.mesh and flag:redistribute(target.mesh, {}) or dt.distribute_tensor(flag, target.mesh)
  end
  if target.mesh and ranks and #ranks > #target.mesh.ranks then
    flag = flag:redistribute(dt.mesh({#ranks}, {ranks = ranks, device = target.device}), {})
  end
  return not native.is_dry and (not flag.mesh or flag.mesh:coordinate() ~= nil) and flag:item()
end

local function check_one(load, ranks)
  local target = load.slot:metadata()
  for i, name in ipairs(load.names) do
    local value = load.values[i]
    if holds(overflows(value, target.dtype), target, ranks) then
      errors.raise(OP, "%q is %s, with a value that the module's %s cannot hold; give the module a wider dtype first",
        name, value.dtype, target.dtype)
    elseif not rawequal(value, load.values[1]) and holds(differ(load.values[1], value, target), target, ranks) then
      errors.raise(OP, "%q and %q are tied, but their values differ; leave out the one that you do not want, or give "
        .. "each field a tensor of its own first", load.names[1], name)
    end
  end
end

---@param loads {slot: dtlua.nn.Slot, names: string[], values: dt.Tensor[]}[]
return function(loads)
  local ranks = span_of(loads)
  for _, load in ipairs(loads) do
    dt.scope(dt.no_grad, check_one, load, ranks)
  end
end
