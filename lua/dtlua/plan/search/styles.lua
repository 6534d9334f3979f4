-- Finding the tensor-parallel styles of a model's layers from its dataflow. Their names play no part.
--
-- The output features of each Linear are followed through the ops. Linears whose features meet, as those of queries,
-- keys and values do, form a group. If the features stay apart all the way into other Linears, the group's layers can
-- be Colwise and those others Rowwise, with no communication between them.

local cuts = require "dtlua.plan.search.cuts"
local fields = require "dtlua.nn.fields"
local nn = require("dtlua").nn

---@class dtlua.search.Style
---@field name string in dt.parallel
---@field fused number?
---@field block number?
---@field sequence_dim integer?

---@class dtlua.search.Group
---@field makers dtlua.search.Layer[]
---@field takers dtlua.search.Layer[]
---@field units number how many parts the features can be dealt out in; 0 before any is taken
---@field last_made integer the position of an op
---@field first_taken number
---@field is_mixed boolean? whether an op combines the features
---@field is_classes boolean? whether a loss takes them as its classes
---@field elements number? of its layers' weights
---@field order integer?
---@field merged dtlua.search.Group? that it has become part of

local PRODUCTS = {linear = true, linear_cross_entropy = true}
local CLASS_LOSSES = {cross_entropy = true, nll_loss = true, log_softmax = true}
local NORMS = {layer_norm = true, rms_norm = true}

-- The layer of a class whose weight an op reads. A model may use the weight without calling the layer.
local function owner_of(op, class)
  local found
  for _, layer in ipairs(op.facts[2] and op.facts[2].tensor and op.facts[2].tensor.owners or {}) do
    found = fields.is_a(layer.state, class) and (not found or layer == op.layer) and layer or found
  end
  return found
end

local function root(group)
  while group.merged do
    group = group.merged
  end
  return group
end

local function unite(a, b)
  if a == b then return a end
  table.move(b.makers, 1, #b.makers, #a.makers + 1, a.makers)
  table.move(b.takers, 1, #b.takers, #a.takers + 1, a.takers)
  a.units, a.is_mixed, b.merged = cuts.gcd(a.units, b.units), a.is_mixed or b.is_mixed, a
  a.last_made, a.first_taken = math.max(a.last_made, b.last_made), math.min(a.first_taken, b.first_taken)
  return a
end

---@class dtlua.search.Flow
---@field groups dtlua.search.Group[]
---@field made table<dtlua.search.Layer, dtlua.search.Group>
---@field fused table<dtlua.search.Layer, number>
---@field carried table<dtlua.search.Value, {group: dtlua.search.Group, cut: dtlua.search.Cut}>
local Flow = {}
Flow.__index = Flow

function Flow:see_linear(op, position, layer)
  local given = self.carried[op.facts[1]]
  if given and given.cut[1].dim < #op.shapes[1] - 1 then return self:see_other(op) end -- it works on each head
  if given then
    local group = root(given.group)
    table.insert(group.takers, layer)
    group.units, group.first_taken = cuts.gcd(group.units, given.cut[1].size), math.min(group.first_taken, position)
    group.is_mixed = group.is_mixed or given.cut[1].outer > 1 or op.name ~= "linear"
  end
  if not self.made[layer] then
    self.made[layer] = {makers = {layer}, takers = {}, units = 0, last_made = position, first_taken = math.huge}
    table.insert(self.groups, self.made[layer])
  end
  local group, shape = root(self.made[layer]), op.results[1].shape
  if op.name == "linear" then
    self.carried[op.results[1]] = {group = group, cut = cuts.new(#shape - 1, shape[#shape])}
  else
    group.is_classes = true
  end
end

function Flow:note_fused(group, parts)
  for _, layer in ipairs(group.makers) do
    self.fused[layer] = (self.fused[layer] or parts) == parts and parts or 0
  end
end

function Flow:see_other(op)
  local group, cut
  for i, value in ipairs(op.facts) do
    local given = self.carried[value]
    local own, followed = given and root(given.group), given and cuts.follow(given.cut, op, i)
    if followed then
      if followed.fused ~= given.cut.fused then self:note_fused(own, followed.fused) end
      local merged = not cut and followed or cuts.merge(cut, followed)
      group, cut = group and unite(group, own) or own, merged or cut
      group.is_mixed = group.is_mixed or not merged
    elseif given then
      own.is_mixed, own.is_classes = true, own.is_classes or CLASS_LOSSES[op.name]
    end
  end
  if not group then return end
  for i, value in ipairs(op.facts) do -- such as the residual stream, which every rank has whole
    if value.from_input and not self.carried[value] and cuts.spans(op, i, cut[1].dim) then
      group.is_mixed = true
      return
    end
  end
  for _, result in ipairs(op.results) do
    self.carried[result] = {group = group, cut = cut}
  end
end

local function follow_features(trace)
  local flow = setmetatable({groups = {}, made = {}, fused = {}, carried = {}}, Flow)
  for position, op in ipairs(trace.ops) do
    local linear = PRODUCTS[op.name] and owner_of(op, nn.Linear)
    if linear then flow:see_linear(op, position, linear) else flow:see_other(op) end
  end
  return flow
end

-- ---- Styles ----

local function weight_shape(layer)
  return layer.tensors[1].shape
end

-- A layer can have only one style, so the largest groups choose first. Otherwise LoRA's two matrices would pair up.
local function largest_first(groups)
  local sorted = {}
  for order, group in ipairs(groups) do
    sorted[order], group.order, group.elements = group, order, 0
    for _, list in ipairs {group.makers, group.takers} do
      for _, layer in ipairs(list) do
        group.elements = group.elements + layer.tensors[1].elements
      end
    end
  end
  table.sort(sorted, function(a, b)
    return a.elements > b.elements or a.elements == b.elements and a.order < b.order
  end)
  return sorted
end

-- A pair outside the blocks, such as a classifier's, would cost a collective and save next to nothing.
local function can_pair(group, styles, blocks)
  if group.merged or group.is_mixed or group.units < 2 or group.last_made > group.first_taken then return false end
  local block, seen = blocks.of[group.makers[1]], {}
  for _, list in ipairs {group.makers, group.takers} do
    for _, layer in ipairs(list) do
      if styles[layer] or blocks.of[layer] ~= block or (seen[layer] or list) ~= list then return false end
      seen[layer] = list
    end
  end
  return block ~= nil or group.elements >= blocks.elements / 2
end

local function block_of(features, units)
  return features > units and features % units == 0 and features / units or nil
end

local function add_pair(styles, group, flow)
  for _, layer in ipairs(group.makers) do
    local fused = flow.fused[layer] or 1
    styles[layer] = {
      name = "Colwise", fused = fused > 1 and fused or nil,
      block = fused > 0 and block_of(weight_shape(layer)[1] / fused, group.units) or nil,
    }
  end
  for _, layer in ipairs(group.takers) do
    styles[layer] = {name = "Rowwise", block = block_of(weight_shape(layer)[2], group.units)}
  end
end

-- The vocabulary is the largest table in which the batch is looked up.
local function add_vocabulary(styles, trace, flow)
  local embedding
  for _, op in ipairs(trace.ops) do
    local layer = op.name == "embedding" and op.facts[1].from_input and owner_of(op, nn.Embedding)
    if layer and not (embedding and weight_shape(embedding)[1] >= weight_shape(layer)[1]) then embedding = layer end
  end
  if embedding then styles[embedding] = {name = "Rowwise"} end
  for _, group in ipairs(flow.groups) do
    local head = group.makers[1]
    local classes, width = unpack(weight_shape(head))
    local is_large = classes >= width or embedding and classes == weight_shape(embedding)[1]
    if group.is_classes and is_large and not styles[head] then styles[head] = {name = "Colwise"} end
  end
end

local function follow_rows(trace)
  local carried = {}
  for _, value in ipairs(trace.inputs) do
    carried[value] = cuts.new(0, value.shape[1])
  end
  for _, op in ipairs(trace.ops) do
    for i, value in ipairs(op.facts) do
      local cut = carried[value] and cuts.follow(carried[value], op, i)
      for _, result in ipairs(cut and op.results or {}) do
        carried[result] = cut
      end
    end
  end
  return carried
end

-- A norm of the user's own is a layer whose only parameters are vectors as wide as its input.
local function is_norm(layer, trace)
  local call = layer.calls[1]
  if layer.children[1] or not (call and call.input and call.input.from_input and #call.input.shape >= 3) then
    return false
  end
  for _, tensor in ipairs(layer.tensors) do
    if #tensor.shape ~= 1 or tensor.shape[1] ~= call.input.shape[#call.input.shape] then return false end
  end
  return layer.tensors[1] ~= nil or call.last == call.first and NORMS[trace.ops[call.first].name] ~= nil
end

local function add_norms(styles, trace, flow, paired)
  local rows = follow_rows(trace)
  for _, layer in ipairs(trace.layers) do
    local input = is_norm(layer, trace) and layer.calls[1].input
    if input and not (flow.carried[input] and paired[root(flow.carried[input].group)]) then
      local is_time_first = rows[input] and rows[input][1].dim == #input.shape - 2
      styles[layer] = {name = "SequenceParallel", sequence_dim = is_time_first and -3 or nil}
    end
  end
end

---@param trace dtlua.search.Trace
---@param blocks dtlua.search.Blocks
---@return table<dtlua.search.Layer, dtlua.search.Style>
---@return number most_ranks among which every group can be dealt out; 1 if there is none
return function(trace, blocks)
  local flow, styles, paired, most = follow_features(trace), {}, {}, math.huge
  for _, layer in ipairs(trace.layers) do
    if fields.is_a(layer.state, nn.MoE) then
      styles[layer], most = {name = "ExpertTensorParallel"}, math.min(most, layer.tensors[1].shape[2])
    end
  end
  for _, group in ipairs(largest_first(flow.groups)) do
    if can_pair(group, styles, blocks) then
      add_pair(styles, group, flow)
      paired[group], most = true, math.min(most, group.units)
    end
  end
  if most == math.huge then return {}, 1 end
  add_vocabulary(styles, trace, flow)
  add_norms(styles, trace, flow, paired)
  return styles, most
end
