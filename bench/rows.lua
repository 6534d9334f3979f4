-- What the benchmark compares. A row sets dtlua's time for `work` against `peer`'s time for `peer_work` (by
-- default the same). `target` is the least ratio that dtlua aims for.

-- Of the whole tensor, a square of float32. The larger ones make malloc return its pages on every call, so
-- DTensor is also timed with that turned off.
local SIZES = {
  {name = "4KiB", side = 32, target = 100},
  {name = "1MiB", side = 512, also_tuned = true},
  {name = "64MiB", side = 4096, also_tuned = true, target = 5},
}

local RESHARDS = {
  {name = "Shard(0) to Replicate", kind = "all-gather"},
  {name = "Partial to Replicate", kind = "all-reduce"},
  {name = "Partial to Shard(0)", kind = "reduce-scatter"},
  {name = "Shard(0) to Shard(1)", kind = "all-to-all"},
}

local rows = {
  {name = "add 8x8", work = "add", peer = "DTensor", target = 8},
  {name = "add 8x8 in a scope", work = "add-in-scope", peer = "DTensor", peer_work = "add", target = 8},
  {name = "100 small ops, captured", work = "chain", peer = "DTensor", target = 100},
}

for _, size in ipairs(SIZES) do
  for _, reshard in ipairs(RESHARDS) do
    local name, work = size.name .. " " .. reshard.name, reshard.kind .. ":" .. size.side
    rows[#rows + 1] = {name = name, work = work, peer = "DTensor", target = size.target}
    if size.also_tuned then rows[#rows + 1] = {name = name, work = work, peer = "DTensor, tuned malloc"} end
  end
end

rows[#rows + 1] = {name = "GPT-2 token", work = "gpt2", peer = "DTensor", target = 3}
rows[#rows + 1] = {name = "GPT-2 token", work = "gpt2", peer = "transformers", target = 1.5}

-- The small GPT of small_gpt.json: forward, backward and AdamW.
rows[#rows + 1] = {name = "Training step, tensor parallel", work = "train:tp", peer = "DTensor", target = 2.5}
rows[#rows + 1] = {name = "Training step, data parallel", work = "train:dp", peer = "DDP", target = 1.2}

-- Both flush their files to the disk. The load turns Shard(0) into Shard(1), from the system's cache.
rows[#rows + 1] = {name = "Checkpoint, save 1GiB", work = "checkpoint:save:1024", peer = "DTensor", target = 1}
rows[#rows + 1] = {name = "Checkpoint, resharded load", work = "checkpoint:load:1024", peer = "DTensor", target = 1}

return rows
