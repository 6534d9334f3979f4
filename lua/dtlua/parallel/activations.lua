-- The hooks that lay out the inputs and outputs of the layers in a plan.

local autograd = require "dtlua.autograd"
local flat = require("dtlua.ops").flat
local calls = require "dtlua.parallel.calls"
local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local handles = require "dtlua.base.handles"
local hooks = require "dtlua.nn.hooks"
local inputs = require "dtlua.parallel.inputs"
local strict = require "dtlua.base.strict"

local activations = {}

local REPLICATE = dt.Replicate()

local function is_plain(x)
  return not x.mesh
end

local function write_to_plain(x, replicated)
  if replicated.mesh:coordinate() then x:copy_(replicated:to_local():to(x.device)) end
end

---A module's plain inputs are global values, which every rank has.
---@param state dtlua.nn.State
---@param mesh dt.Mesh
function activations.replicate_plain_inputs(state, mesh)
  if state.replicates_inputs then return end
  state.replicates_inputs = true
  calls.convert_inputs(state, {
    applies = is_plain, write_back = write_to_plain,
    convert = function(x) return inputs.replicate_plain(x, mesh) end,
  })
end

local function is_on(x, mesh)
  return dt.is_tensor(x) and x.mesh == mesh
end

-- Gives x a placement on one axis; the other axes keep theirs.
local function place(x, axis, placement)
  local placements = x.placements
  if placements[axis] == placement then return x end
  placements[axis] = placement
  return x:redistribute(placements)
end

-- One position's vector of features has no sequence to cut.
local function cut_sequence(x, dim)
  if dim == nil or x.ndim < 2 then return REPLICATE end
  return dt.Shard(checks.dim("SequenceParallel", dim, x.ndim))
end

---The input that a Colwise layer last gathered, while its parent runs. Separate q, k and v layers share it, and
---so share one collective forward and one backward.
---@class dtlua.parallel.Shared
---@field running boolean?
---@field input dt.Tensor?
---@field whole dt.Tensor?
---@field versions number? the sum of both tensors' versions then

local function versions(x, whole)
  local own = handles.version(whole) -- nil once a scope has freed it
  return own and own + handles.version(x)
end

---@param shared dtlua.parallel.Shared
local function gather_input(x, axis, shared)
  local whole = shared.whole
  if whole and rawequal(shared.input, x) and shared.versions == versions(x, whole)
    and whole.requires_grad == (x.requires_grad and autograd.is_recording()) then
    return whole
  end
  whole = place(x, axis, REPLICATE)
  if shared.running then shared.input, shared.whole, shared.versions = x, whole, versions(x, whole) end
  return whole
end

-- Gives each module that has several Colwise children something for them to share.
local function share_among_siblings(targets)
  local counts, shared_by = {}, {}
  for _, target in ipairs(targets) do
    local parent = target.style.name == "Colwise" and target.parent
    if parent then counts[parent] = (counts[parent] or 0) + 1 end
    if parent and counts[parent] == 2 then
      local shared = {}
      shared_by[parent] = shared
      hooks.surround(parent, function() shared.running = true end,
        function() shared.running, shared.input, shared.whole = false, nil, nil end)
    end
  end
  return shared_by
end

local function add_colwise(state, mesh, axis, shared, reduce_dtype)
  local code = autograd.reduce_dtype_code("parallelize", reduce_dtype)
  hooks.add(state, "pre_hooks", function(_, list)
    local x = list[1]
    if not is_on(x, mesh) then return end
    if x.placements[axis] ~= REPLICATE then
      list[1] = gather_input(x, axis, shared) -- whose backward reduces the gradient into x's layout
    end
    if x.requires_grad then autograd.reduce_gradient(x, axis - 1, code) end
  end, "forward")
end

local HALF = {float16 = true, bfloat16 = true}

-- A half-precision product reduces its own terms. So it must know if their sum is wanted in shards, and a strict
-- scope that the style has asked for that.
local function reducing_linear(mesh, axis, sequence_dim, reduce_dtype)
  return function(x, weight, bias)
    if not (is_on(x, mesh) and (HALF[x.dtype] or reduce_dtype)) then return dt.linear(x, weight, bias) end
    local dim = cut_sequence(x, sequence_dim).dim
    if not dim and not reduce_dtype then return strict.with(false, dt.linear, x, weight, bias) end
    return strict.with(false, flat.linear, "linear", false, x, weight, bias, dim and axis - 1, dim or 0, reduce_dtype)
  end
end

local function reducing_quantized_linear(mesh, axis, sequence_dim, reduce_dtype)
  return function(x, codes, scales, bias, options)
    if not (is_on(x, mesh) and (HALF[x.dtype] or reduce_dtype)) then
      return dt.quantized_linear(x, codes, scales, bias, options)
    end
    local dim = cut_sequence(x, sequence_dim).dim
    return strict.with(false, flat.quantized_linear, "quantized_linear", false, x, codes, scales, bias, options.rows,
      dim and axis - 1, dim or 0, reduce_dtype)
  end
end

local function add_rowwise(state, mesh, axis, sequence_dim, reduce_dtype)
  if sequence_dim or reduce_dtype or not state.linear then
    state.linear = reducing_linear(mesh, axis, sequence_dim, reduce_dtype)
    state.quantized_linear = reducing_quantized_linear(mesh, axis, sequence_dim, reduce_dtype)
  end
  hooks.add(state, "hooks", function(_, _, output)
    if is_on(output, mesh) then return place(output, axis, cut_sequence(output, sequence_dim)) end
  end, "forward")
end

local function add_sequence_parallel(state, mesh, axis, sequence_dim)
  hooks.add(state, "pre_hooks", function(_, list)
    local x = list[1]
    if is_on(x, mesh) then list[1] = place(x, axis, cut_sequence(x, sequence_dim)) end
  end, "forward")
end

---@param targets {state: dtlua.nn.State, parent: dtlua.nn.State?, style: dtlua.parallel.Style}[]
---@param mesh dt.Mesh
---@param axis integer
---@param reduce_dtype dt.Dtype?
function activations.add_hooks(targets, mesh, axis, reduce_dtype)
  local shared_by, sequence_dim = share_among_siblings(targets), nil
  for _, target in ipairs(targets) do
    sequence_dim = sequence_dim or target.style.sequence_dim
  end
  for _, target in ipairs(targets) do
    local state, style = target.state, target.style
    state.styled_axes = state.styled_axes or {}
    if not state.styled_axes[axis] then -- the plan may reach a layer under two names
      state.styled_axes[axis] = true
      activations.replicate_plain_inputs(state, mesh)
      if style.name == "Colwise" then
        add_colwise(state, mesh, axis, shared_by[target.parent] or {}, reduce_dtype)
      elseif style.name == "Rowwise" then
        add_rowwise(state, mesh, axis, sequence_dim, reduce_dtype)
      elseif style.name == "SequenceParallel" then
        add_sequence_parallel(state, mesh, axis, style.sequence_dim)
      end
    end
  end
end

return activations
