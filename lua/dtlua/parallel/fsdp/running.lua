-- Gathering units while modules run, and prefetching the next one.
--
-- A pass is a call of the outermost module that has fully sharded parameters in its tree. It expects the units of each
-- mesh in the order of that module's previous pass. So what is prefetched depends only on the calls so far, which are
-- the same on all ranks of the mesh. A wrong guess costs one gather.

local Hold = require "dtlua.parallel.fsdp.hold"
local errors = require "dtlua.base.errors"
local hooks = require "dtlua.nn.hooks"
local native = require "dtlua.base.native"
local tracing = require "dtlua.capture.tracing"
local units = require "dtlua.parallel.fsdp.units"

local running = {}

---@class dtlua.parallel.Tree
---@field scope_of table<dtlua.parallel.Unit, true> the units that are held until the module returns
---@field part_of dtlua.parallel.Unit? one that it shares with its siblings
---@field orders table<dt.Mesh, dtlua.parallel.Unit[]> of its previous pass
---@field members table<dtlua.nn.Slot, dtlua.nn.Slot>? of a call of fully_shard that took it for a whole model

---@class dtlua.parallel.Progress
---@field expected dtlua.parallel.Unit[]
---@field position integer there, of the latest unit that was expected
---@field used dtlua.parallel.Unit[]
---@field prefetched dtlua.parallel.Hold?
---@field unfinished dtlua.parallel.Hold? of a block whose layers are called one by one, between two of those calls

-- The running calls, outermost first: their modules' states, or false for a recomputation. Then the holds that each
-- releases, and how many of the calls are of sharded modules.
local states, holds, sharded_calls = {}, {}, 0

---@type dtlua.parallel.Progress[] of the pass, also by mesh
local progress = {}

local function release(hold)
  if hold.unit.in_use == hold then hold.unit.in_use = nil end
  if hold.members then hold:release() end
end

-- ---- Prefetching ----

-- A capture or a dry run has only one pass to stand for all, so without an earlier one it goes by the fields' order.
local function expected_order(root, mesh)
  return root and (root.sharded.orders[mesh] or (tracing.notes or native.is_dry) and units.blocks(root, mesh)) or {}
end

local function progress_on(mesh)
  if not progress[mesh] then
    progress[mesh] = {expected = expected_order(states[1], mesh), position = 0, used = {}}
    table.insert(progress, progress[mesh])
  end
  return progress[mesh]
end

---@param on dtlua.parallel.Progress
local function predict(on, unit)
  local expected = on.expected
  for step = 0, #expected - 1 do
    local position = (on.position + step) % #expected + 1
    if expected[position] == unit then
      on.position = position
      break
    end
  end
  return expected[on.position + 1]
end

---@param hold dtlua.parallel.Hold?
local function set_unfinished(on, hold)
  local earlier = on.unfinished
  on.unfinished = hold
  if earlier then release(earlier) end
end

local function prefetch_after(unit)
  local on = progress_on(unit.mesh)
  table.insert(on.used, unit)
  local following, earlier = predict(on, unit), on.prefetched
  if earlier and earlier.unit == following and following ~= unit then return end
  on.prefetched = nil
  if earlier then earlier:release() end
  on.prefetched = following and Hold.new(following)
end

local function end_pass(root)
  local ended = progress
  progress = {}
  for _, on in ipairs(ended) do
    if root and on.used[1] then root.sharded.orders[on.used[1].mesh] = on.used end
    if on.prefetched then on.prefetched:release() end
    set_unfinished(on, nil)
  end
end

-- ---- Calls ----

local function enter(state)
  states[#states + 1] = state
end

-- A layer that is called without its block leaves the unit gathered for the next layer.
local function let_go(hold, state)
  if hold.members and hold.unread > 0 and not (state and state.sharded.scope_of[hold.unit]) then
    set_unfinished(progress_on(hold.unit.mesh), hold)
  else
    release(hold)
  end
end

local function leave()
  local depth = #states
  local state, own = states[depth], holds[depth]
  states[depth], holds[depth] = nil, nil
  for i = 1, own and #own or 0 do
    let_go(own[i], state)
  end
  local shared = state and state.sharded.part_of and state.sharded.part_of.in_use
  if shared and shared.unread == 0 then release(shared) end
  if depth == 1 and progress[1] then end_pass(state) end
end

local function enter_sharded()
  sharded_calls = sharded_calls + 1
end

local function leave_sharded()
  sharded_calls = sharded_calls - 1
end

local function leave_replay()
  leave_sharded()
  leave()
end

-- What a module gave to dt.recompute must see gathered parameters the second time too.
local function replay_in_call(fn, ...)
  enter(false)
  enter_sharded()
  errors.finally(leave_replay, errors.attempt(fn, ...))
end

---Keeps track of the calls of a module that has fully sharded parameters in its tree.
---@param state dtlua.nn.State
function running.track(state)
  if state.sharded then return end
  state.sharded = {scope_of = setmetatable({}, {__mode = "k"}), orders = {}}
  hooks.surround(state, function() enter(state) end, leave)
end

---Makes parameters read as gathered during a module's calls.
---@param state dtlua.nn.State
function running.gather_during(state)
  state.releases, state.replay = true, replay_in_call
  running.track(state)
  hooks.surround(state, enter_sharded, leave_sharded)
end

-- The call of the unit's own module, or else the innermost.
local function depth_for(unit)
  for depth = #states, 1, -1 do
    if states[depth] and states[depth].sharded.scope_of[unit] then return depth end
  end
  return #states
end

local function hold_during_call(hold)
  local depth = depth_for(hold.unit)
  holds[depth] = holds[depth] or {}
  table.insert(holds[depth], hold)
end

---What a fully sharded parameter's field reads as, while a sharded module runs.
---@param slot dtlua.nn.Slot
---@return dt.Tensor?
function running.read(slot)
  if sharded_calls == 0 then return nil end
  local unit, parameter = slot.sharding.unit, slot.tensor or slot.recipe and slot:get()
  if not parameter or parameter.mesh ~= unit.mesh then return nil end
  local on = progress_on(unit.mesh)
  if not (unit.in_use and unit.in_use:has(slot)) then
    set_unfinished(on, nil)
    unit.in_use = Hold.new(unit)
    hold_during_call(unit.in_use)
    prefetch_after(unit)
  elseif on.unfinished == unit.in_use then
    on.unfinished = nil
    hold_during_call(unit.in_use)
  end
  return unit.in_use:read(slot)
end

return running
