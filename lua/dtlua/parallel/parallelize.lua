-- dt.parallelize: applies a plan of tensor-parallel styles to the layers of a module.
--
-- The whole plan is matched and checked before anything changes.

local TiedReplica = require "dtlua.parallel.tied_replica"
local Style = require "dtlua.parallel.style"
local activations = require "dtlua.parallel.activations"
local autograd = require "dtlua.autograd"
local axes = require "dtlua.parallel.axes"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local even = require("dtlua.layout.placements").even
local fields = require "dtlua.nn.fields"
local fully_shard = require "dtlua.parallel.fully_shard"
local meshes = require "dtlua.layout.mesh"
local new_cut = require("dtlua.layout.placements").cut
local quantize = require "dtlua.nn.quantize"
local unordered = require "dtlua.base.unordered"

local OP = "parallelize"
local REPLICATE = dt.Replicate()

local function sorted_patterns(plan)
  if type(plan) ~= "table" or debug.getmetatable(plan) == Style then
    errors.raise(OP, 'the plan must be a table such as {["blocks.*.up"] = dt.parallel.Colwise()}, got %s',
      checks.describe(plan))
  end
  local patterns = {}
  for pattern in unordered(plan) do
    if type(pattern) ~= "string" then
      errors.raise(OP, "the keys of the plan must be names of modules, got %s", checks.describe(pattern))
    end
    table.insert(patterns, pattern)
  end
  table.sort(patterns)
  for _, pattern in ipairs(patterns) do
    if debug.getmetatable(plan[pattern]) ~= Style then
      errors.raise(OP, "%q needs a style such as dt.parallel.Colwise(), got %s", pattern,
        checks.describe(plan[pattern]))
    end
  end
  return patterns
end

local function split(name)
  local segments = {}
  for segment in (name .. "."):gmatch("(.-)%.") do
    table.insert(segments, segment)
  end
  return segments
end

-- The patterns as a tree of their segments, so that a plan with one for each layer is not tried on every layer.
local function build_trie(patterns)
  local root = {children = {}}
  for _, pattern in ipairs(patterns) do
    local node = root
    for _, segment in ipairs(split(pattern)) do
      node.children[segment] = node.children[segment] or {children = {}}
      node = node.children[segment]
    end
    node.pattern = pattern
  end
  return root
end

local function find_matches(node, segments, position, found)
  if not node then return found end
  local segment = segments[position]
  if not segment then
    found[#found + 1] = node.pattern
    return found
  end
  if segment ~= "" and segment ~= "*" then find_matches(node.children["*"], segments, position + 1, found) end
  return find_matches(node.children[segment], segments, position + 1, found)
end

-- Lists the layers that the plan names, in the module's order.
local function match_plan(root, plan, strict)
  local patterns, targets, used, spellings, state_of = sorted_patterns(plan), {}, {}, {}, {}
  local trie = build_trie(patterns)
  fields.walk(OP, root, function(name, _, state)
    local parent = state_of[name:match("^(.*)%.") or ""]
    state_of[name] = state
    table.insert(spellings, name)
    table.insert(spellings, (name:gsub("%f[^.%z]%d+%f[.%z]", "*")))
    local found = find_matches(trie, split(name), 1, {})
    if found[2] then
      table.sort(found)
      errors.raise(OP, "the patterns %q and %q overlap: both match %q", found[1], found[2], name)
    elseif found[1] then
      used[found[1]] = true
      table.insert(targets, {name = name, state = state, parent = parent, style = plan[found[1]]})
    end
  end, true)
  for _, pattern in ipairs(patterns) do
    if strict and not used[pattern] then
      errors.raise(OP, "the pattern %q matches no module%s", pattern, errors.suggest(pattern, spellings))
    end
  end
  return targets
end

-- The fewest features that fill both the blocks of a cut and the tiles or blocks of a quantized weight.
local function common_block(cut)
  local features = cut.block or 1
  while features % quantize.SIDE ~= 0 do
    features = features + (cut.block or 1)
  end
  return features
end

-- Codes and scales are cut on the dim that their weight would be. A bias follows.
local function for_quantized(wanted)
  local result = {}
  for name, cut in unordered(wanted) do
    local count, codes, scales = common_block(cut) / quantize.SIDE, quantize.field_names(name)
    result[name] = name == "bias" and cut.dim and new_cut(0, cut.split_factor, {block = common_block(cut)}) or cut
    result[codes] = count > 1 and new_cut(cut.dim, cut.split_factor, {block = count}) or even(cut)
    result[scales] = result[codes]
  end
  return result
end

-- The style's placements for the layer's class, or for the nearest class that it extends.
local function find_placements(target)
  if not target.style.placements then return {} end
  local class = target.state.class
  while class and not target.style.placements[class] do
    class = debug.getmetatable(class).__index
  end
  if not class then
    errors.raise(OP, "%s cannot shard %q, which is a %s; it takes %s", tostring(target.style), target.name,
      target.state.class_name, target.style.takes)
  end
  return target.state.quantized and for_quantized(target.style.placements[class]) or target.style.placements[class]
end

-- A parameter's new placements: `placement` on the axis, and what it has now on the others.
local function plan_parameter(name, slot, placement, mesh, axis)
  local placements = axes.placements(OP, name, slot, mesh)
  if slot.sharding and slot.sharding.axes[axis] then
    errors.raise(OP, "%q is fully sharded on this axis; tensor parallelism needs an axis of its own", name)
  elseif placements[axis] ~= REPLICATE and even(placements[axis]) ~= even(placement) then
    errors.raise(OP, "%q is %s on this axis already, so it cannot be %s", name, tostring(placements[axis]),
      tostring(placement))
  end
  placements[axis] = placement
  return fully_shard.place(slot, placements)
end

-- Lists the parameters to shard, each once, with their new placements.
local function plan_parameters(root, targets, mesh, axis)
  local changes, change_of = {}, {}
  for _, target in ipairs(targets) do
    local state, wanted = target.state, find_placements(target)
    if state.styled_axes and state.styled_axes[axis] then
      errors.raise(OP, "%q has a style on this axis already", target.name)
    end
    for _, field in ipairs(state.fields) do
      local placement = wanted[field.name]
      if field.slot and placement then
        local slot = TiedReplica.or_slot(field.slot, mesh, root)
        local name = target.name == "" and field.name or target.name .. "." .. field.name
        local metadata, earlier = slot:metadata(), change_of[field.slot]
        if metadata.shape[1] % target.style.parts ~= 0 then
          errors.raise(OP, "%s needs equal parts, but %q has %d rows", tostring(target.style), name,
            metadata.shape[1])
        end
        if not earlier then
          local placements = plan_parameter(name, slot, placement, mesh, axis)
          change_of[field.slot] = {name = name, field = field, slot = slot, placements = placements}
          table.insert(changes, change_of[field.slot])
        elseif earlier.placements[axis] ~= placement then
          errors.raise(OP, "%q and %q are tied, but the plan makes them %s and %s; an Embedding and a Linear "
            .. "agree when one is Rowwise and the other Colwise", earlier.name, name,
            tostring(earlier.placements[axis]), tostring(placement))
        end
      end
    end
  end
  return changes
end

---Shards the layers that a plan names over one axis of a mesh, and replicates the parameters and buffers
---that are still plain. Changes the module in place, and returns it.
---@param module dtlua.nn.Module
---@param mesh any the default mesh if nil
---@param plan table<string, dtlua.parallel.Style> by module name, in which `*` is any one segment
---@param opts {axis: integer|string|nil, reduce_dtype: dt.Dtype?, strict: boolean?}? the axis is needed if the mesh
---has several; the terms of the layers' sums are sent in `reduce_dtype`, by default float32 for half types; with
---`strict = false` a pattern may match nothing, as in one stage of a pipeline
---@return dtlua.nn.Module
local function parallelize(module, mesh, plan, opts)
  local state = fields.state(OP, module)
  mesh = meshes.resolve(OP, mesh)
  local options = checks.options(OP, opts, {"axis", "reduce_dtype", "strict"})
  local axis = axes.find(OP, mesh, options.axis)
  autograd.reduce_dtype_code(OP, options.reduce_dtype)
  fields.check_tree(OP, module)
  local targets = match_plan(module, plan, checks.typed(OP, "strict", options.strict, "boolean", true))

  for _, change in ipairs(plan_parameters(state, targets, mesh, axis)) do
    local slot = change.slot
    deferred.distribute(slot, mesh, change.placements)
    slot.laid_out_by = slot.laid_out_by or change.field
  end
  fields.replicate_plain(OP, module, mesh)
  activations.replicate_plain_inputs(state, mesh)
  activations.add_hooks(targets, mesh, axis, options.reduce_dtype)
  state.mesh = mesh
  return module
end

return parallelize
