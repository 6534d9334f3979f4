-- Times "KIND:SIDE", a reshard of a square of float32 on 2 ranks, for dtlua_side.lua. The results are left to the
-- collector, except in "KIND:SIDE:freed".

local dt = require "dtlua"

local BOTH, REVERSED = {0, 1}, {1, 0}
local SPLIT_FACTOR = 4

-- `from` and `to` are the ranks of the two meshes; by default, both.
local KINDS = {
  ["all-gather"] = {dt.Shard(0), dt.Replicate()},
  ["all-reduce"] = {dt.Partial(), dt.Replicate()},
  ["reduce-scatter"] = {dt.Partial(), dt.Shard(0)},
  ["all-to-all"] = {dt.Shard(0), dt.Shard(1)},
  ["strided-gather"] = {dt.StridedShard(1, SPLIT_FACTOR), dt.Replicate()},
  ["strided-to-shard"] = {dt.StridedShard(0, SPLIT_FACTOR), dt.Shard(0)},
  ["reversed-gather"] = {dt.Shard(0), dt.Replicate(), to = REVERSED},
  ["reversed-to-columns"] = {dt.Shard(0), dt.Shard(1), to = REVERSED},
  transfer = {dt.Replicate(), dt.Replicate(), from = {0}, to = {1}},
}

-- Whole numbers that float32 holds exactly, which differ for the first 4096x4096.
local function counting(side)
  return (dt.arange(0, side * side) % 2 ^ 24):to("float32"):reshape({side, side})
end

-- What this rank holds, worked out without redistributing.
local function piece_of(whole, mesh, placement)
  local position = mesh:coordinate()[1]
  if placement == dt.Partial() then return position == 0 and whole - 3 or dt.full(whole.shape, 3) end
  if placement == dt.Replicate() then return whole end
  local parts = whole:chunk(placement.split_factor or 1, placement.dim)
  for i, part in ipairs(parts) do parts[i] = part:chunk(mesh:size(), placement.dim)[position + 1] end
  return dt.cat(parts, placement.dim)
end

local function mesh_of(ranks)
  return dt.mesh({#ranks}, {ranks = ranks})
end

local function checked_operand(work, side, kind, from, to)
  local whole, source, target = counting(side), kind[1], kind[2]
  local x = dt.from_local(from:coordinate() and piece_of(whole, from, source) or dt.empty({0}), from, {source},
    {shape = whole.shape})
  local result = x:redistribute(to, {target})
  if to:coordinate() then
    local piece, expected = result:to_local(), piece_of(whole, to, target)
    local fits = result.mesh == to and result.placements[1] == target and piece:numel() == expected:numel()
    assert(fits and piece:eq(expected):all():item(), work .. " gave a wrong result")
  end
  return x
end

return function(work, measure)
  local name, side, freed = work:match("^(.-):(%d+):?(%a*)$")
  local kind = KINDS[name]
  local from, to, placements = mesh_of(kind.from or BOTH), mesh_of(kind.to or BOTH), {kind[2]}
  local x = dt.scope(checked_operand, work, tonumber(side), kind, from, to)
  measure(work, function(count)
    for _ = 1, count do
      local result = x:redistribute(to, placements)
      if freed == "freed" then result:free() end
    end
  end)
end
