-- Estimating a layout's step from the profile of one block, in microseconds of arithmetic.
--
-- Estimates only choose which layouts are simulated. No figure of a report comes from here.

local estimate = {}

local FORWARD_SHARE = 1 / 3
local HEAD_DELAY = 1.3 -- how much the last layers hold an interleaved pipeline up, in units of their own time
local IN_BUCKETS = 6 -- bytes of whole gradients on their way to be reduced, for each element of a block
local SUM_BYTES = 4 -- of a gradient's element, while it is summed over micro-batches or ranks

---The seconds in which ranks that lie `stride` apart gather a tensor, or reduce-scatter it.
---@param cluster dtlua.plan.Cluster
---@return number
local function ring(cluster, bytes, ranks, stride)
  if ranks == 1 or bytes == 0 then return 0 end
  local together = math.max(math.min(cluster.devices_per_node / stride, ranks), 1)
  bytes = bytes * (ranks - 1) / ranks
  if together == ranks then return cluster.node_latency + bytes / cluster.node_bandwidth end
  return cluster.network_latency * math.ceil(math.log(ranks / together, 2))
    + bytes / math.min(cluster.node_bandwidth, cluster.network_bandwidth * together)
end

-- The same for an all-to-all of each rank's bytes, of which none can be passed on inside a node.
local function swap(cluster, bytes, ranks, stride)
  local together = math.max(math.min(cluster.devices_per_node / stride, ranks), 1)
  return math.max(ring(cluster, bytes, ranks, stride), bytes * (ranks - together) / ranks / cluster.network_bandwidth)
end

---A profile that is seldom slower or larger than a probe would find: one device's, divided evenly, with the transfers
---that cannot be avoided.
---@param case dtlua.search.Case
---@param whole dtlua.search.Profile of the whole batch on one device
---@param layout dtlua.search.Layout
---@return dtlua.search.Profile
function estimate.guess(case, whole, layout)
  local survey, cluster, tp, cp, ep = case.survey, case.cluster, layout.tp, layout.cp, layout.ep
  local share, bytes = layout.rows / survey.rows / tp / cp, survey.row_bytes * layout.rows / cp
  local passes = (layout.recompute == "none" or layout.recompute == "keep-products") and 2 or 3
  local transfers = 2 * survey.pairs * ring(cluster, bytes, tp, 1) + 2.5 * swap(cluster, bytes / tp, cp, tp)
    + 2 * swap(cluster, bytes, ep, tp * cp)
  local repeated = layout.sequence_parallel and 0 or survey.pairs * bytes * (tp - 1) / tp -- the residual stream
  return {
    block_seconds = whole.block_seconds * share + passes * (transfers + 4 * repeated / cluster.memory_bandwidth),
    block_bytes = whole.block_bytes * share + (layout.recompute == "none" and repeated or 0),
    other_seconds = whole.other_seconds * share, other_bytes = whole.other_bytes * share,
    state_bytes = whole.state_bytes, update_seconds = whole.update_seconds,
  }
end

---The time of a step in which every rank works all the time, but for a pipeline's bubble.
---@param case dtlua.search.Case
---@param layout dtlua.search.Layout
---@param profile dtlua.search.Profile
---@return number seconds
function estimate.bound(case, layout, profile)
  local blocks, pp = math.max(#case.survey.blocks, 1), layout.pp
  return layout.microbatches * (blocks * profile.block_seconds + profile.other_seconds) / pp
    + (pp - 1) * profile.block_seconds
end

---How many blocks the fullest earlier rank of a pipeline has, and the last.
---@param count integer of the blocks
---@param stages integer
---@param ranks integer
---@return integer[]
function estimate.deal(count, stages, ranks)
  local own, most = {}, 0
  for stage = 0, stages - 1 do
    local rank = stage % ranks + 1
    own[rank] = (own[rank] or 0) + math.ceil((stage + 1) * count / stages) - math.ceil(stage * count / stages)
  end
  for rank = 1, ranks - 1 do
    most = math.max(most, own[rank])
  end
  return {most, own[ranks]}
end

-- A rank's elements of some parameters: those that every rank of "ep" has, and the experts'.
local function own_elements(sizes, layout)
  return sizes.whole + sizes.tensor / layout.tp, sizes.expert / layout.tp / layout.ep
end

-- The seconds to gather such parameters or to reduce-scatter their gradients, and then to all-reduce what is left.
local function exchange(case, layout, dense, experts, element_bytes)
  local cluster, inner, near = case.cluster, layout.tp * layout.cp * layout.ep, layout.cp * layout.ep
  dense, experts = dense * element_bytes, experts * element_bytes
  if not layout.sharded then
    return 0, 2 * ring(cluster, dense, layout.dp * near, layout.tp)
      + 2 * ring(cluster, experts, layout.dp * layout.cp, layout.tp * layout.ep)
  end
  local dense_ranks, expert_ranks = layout.fsdp * near, layout.fsdp * layout.cp
  return ring(cluster, dense, dense_ranks, layout.tp) + ring(cluster, experts, expert_ranks, layout.tp * layout.ep),
    2 * ring(cluster, dense / dense_ranks + experts / expert_ranks, layout.dp, inner * layout.fsdp)
end

-- A rank has one stream for transfers, so a block's own collectives wait for those that run ahead of it.
local function exposed(case, layout, transfer_seconds, kernel_seconds)
  local hidden = math.min(transfer_seconds, kernel_seconds * (layout.tp * layout.cp * layout.ep > 1 and 0.1 or 1))
  return transfer_seconds - hidden * (1 - case.cluster.interference)
end

---What a block, or the layers before or after the blocks, cost a rank.
---@class dtlua.search.Part
---@field each number seconds for each micro-batch
---@field first number seconds more for the first, in which parameters that stay are gathered
---@field last number seconds more for the last, and for the optimizer
---@field transfers number seconds of one gather and of the reductions, hidden or not
---@field whole number elements, when gathered
---@field stored number elements

---@param seconds number of its kernels and its own collectives, for a micro-batch
---@return dtlua.search.Part
local function price_part(case, layout, profile, sizes, seconds)
  local survey, micros = case.survey, layout.microbatches
  local dense, experts = own_elements(sizes, layout)
  local stored = layout.sharded and (dense / layout.ep + experts) / layout.fsdp / layout.cp or dense + experts
  local gather = exchange(case, layout, dense, experts, survey.element_bytes)
  local scatter, reduce = exchange(case, layout, dense, experts, SUM_BYTES * survey.trained_share)
  local forward, backward, again = seconds * FORWARD_SHARE, seconds * (1 - FORWARD_SHARE), layout.stays and 0 or gather
  local summed = (dense + experts) * survey.trained_share * (2 * SUM_BYTES + survey.element_bytes)
  return {
    each = seconds + exposed(case, layout, again, forward) + exposed(case, layout, again, backward)
      + (micros - 1) / micros * summed / case.cluster.memory_bandwidth,
    first = exposed(case, layout, gather - again, forward),
    last = exposed(case, layout, again + scatter + reduce, backward) - exposed(case, layout, again, backward)
      + stored * survey.trained_share * profile.update_seconds,
    transfers = gather + scatter + reduce, whole = dense + experts, stored = stored,
  }
end

---@param count number of blocks
---@param block dtlua.search.Part
---@param ends dtlua.search.Part[]
---@param field string
local function total(count, block, ends, field)
  return count * block[field] + (ends[1] and ends[1][field] or 0) + (ends[2] and ends[2][field] or 0)
end

-- The micro-batches whose activations a rank holds at once, counted in passes through all its blocks.
local function in_flight(layout, later_ranks)
  local chunks = layout.stages / layout.pp
  if chunks == 1 then return math.min(layout.microbatches, later_ranks + 1) end
  return math.min(layout.microbatches, ((chunks - 1) * layout.pp + 2 * later_ranks + 1) / chunks)
end

local function count_bytes(case, layout, profile, count, block, ends, later_ranks)
  local survey, micros = case.survey, layout.microbatches
  local whole, stored = total(count, block, ends, "whole"), total(count, block, ends, "stored")
  local bytes = stored * (survey.element_bytes + survey.trained_share * profile.state_bytes)
  if layout.sharded then
    bytes = bytes + (layout.stays and whole or block.whole + math.max(block.whole, ends[#ends].whole))
      * survey.element_bytes
  end
  local kept, working = count * profile.block_bytes, later_ranks == 0 and profile.other_bytes or 0
  if micros == 1 then
    local element_bytes = not layout.sharded and layout.dp > 1 and SUM_BYTES or survey.element_bytes
    working = working + (layout.sharded and block.whole * survey.trained_share * IN_BUCKETS or 0)
    return bytes + math.max(kept + working, stored * survey.trained_share * element_bytes)
  end
  local gradients = whole * survey.trained_share * SUM_BYTES
  return bytes + gradients + in_flight(layout, later_ranks) * kept + working
end

---@param case dtlua.search.Case
---@param layout dtlua.search.Layout
---@param profile dtlua.search.Profile
---@param dealt integer[] from `deal`
---@return number seconds
---@return number bytes on the fullest rank
function estimate.step(case, layout, profile, dealt)
  local survey, pp, count = case.survey, layout.pp, math.max(#case.survey.blocks, 1)
  local block = price_part(case, layout, profile, survey.block, profile.block_seconds)
  local before = price_part(case, layout, profile, survey.before, 0)
  local after = price_part(case, layout, profile, survey.after, profile.other_seconds)
  local both = {before, after}
  local all, first = total(count, block, both, "each"), total(count, block, both, "first")
  if pp == 1 then
    return layout.microbatches * all + first + total(count, block, both, "last") + block.transfers / 2,
      count_bytes(case, layout, profile, count, block, both, 0)
  end
  local chunks, early, late = layout.stages / pp, dealt[1], dealt[2]
  local sent = survey.row_bytes * layout.rows / layout.cp / (layout.sequence_parallel and layout.tp or 1)
  local send = ring(case.cluster, 2 * sent, 2, layout.dp * layout.fsdp * layout.ep * layout.cp * layout.tp)
  local slowest = math.max(early * block.each + before.each, late * block.each + after.each)
  -- Interleaved ranks move in step, so each waits for the largest stage, and for the head.
  local pace = chunks == 1 and slowest
    or chunks * math.ceil(count / layout.stages) * block.each + HEAD_DELAY * after.each
  local filling = (all - slowest) / chunks + 2 * pp * send + first
  return layout.microbatches * (pace + 2 * chunks * send) + filling + early * block.last + before.last,
    math.max(count_bytes(case, layout, profile, early, block, {before}, pp - 1),
      count_bytes(case, layout, profile, late, block, {after}, 0))
end

return estimate
