-- What the benchmark compares on the CPU. A row sets dtlua's time for `work` against `peer`'s time for `peer_work` (by
-- default the same), multiplied by `peer_scale`. `target` is the least ratio that dtlua aims for. `label` is shown in
-- place of the peer's name, and with `peer_bytes` so is the peer's bandwidth. Targets are against the default malloc,
-- unless the peer always runs tuned. A ratio within a quarter of its target falls on either side of it from run to run.
-- `system` names the way of running dtlua, if not its 2 ranks. A `limit` is a fixed time that stands in for the peer's.
--
-- A section's systems run one after another. Its `ranks` are 2 by default, and --quick leaves it out if `full_only`.
-- One whose figures do not vary runs `once`.

local files = require "dtlua.models.files"
local shell = require "shell"

local TUNED, TUNED_JAX, ONE_RANK = "DTensor, tuned malloc", "JAX, tuned malloc", "dtlua, 2 threads"
local LARGE_SIDE = 4096
local LARGE_BYTES = 4 * LARGE_SIDE ^ 2

local rows, section = {}, nil

-- Adds a row for each comparison, which is {peer, target, ...} with any other fields of the row.
local function compare(name, work, ...)
  for _, row in ipairs({...}) do
    row.name, row.work, row.section = name, work, section
    row.peer, row.target = row[1], row[2]
    rows[#rows + 1] = row
  end
end

local function bandwidth(kind, bytes, target)
  return {"Floor", target, peer_work = ("%s:%d"):format(kind, bytes), peer_bytes = bytes, label = "Floor, " .. kind}
end

-- PyTorch with plain tensors and hand-written collectives, which is timed in one of DTensor's jobs.
local function by_hand(job, work)
  return {job, peer_work = work .. ":plain", label = "PyTorch by hand" .. (job == TUNED and ", tuned malloc" or "")}
end

-- Sizes are of the whole tensor, a square of float32.
local RESHARDS = {
  {name = "Shard(0) to Replicate", kind = "all-gather"},
  {name = "Partial to Replicate", kind = "all-reduce"},
  {name = "Partial to Shard(0)", kind = "reduce-scatter"},
  {name = "Shard(0) to Shard(1)", kind = "all-to-all"},
}

section = {name = "small tensors"}
compare("add 8x8", "add", {"DTensor", 10}, by_hand("DTensor", "add"), {"JAX"})
compare("add 8x8 with gradients", "add-with-gradients", {"DTensor", 10}, by_hand("DTensor", "add-with-gradients"))
compare("add 8x8 in a scope", "add-in-scope", {"DTensor", 30, peer_work = "add"}, by_hand("DTensor", "add"))
compare("add 8x8, captured alone", "add-captured", {"DTensor", peer_work = "add"}, by_hand("DTensor", "add"),
  {"dtlua", 1, limit = 1.5e-6, label = "The limit for a call"})
compare("100 ops on 8x8, captured", "chain", {"DTensor", 100}, by_hand("DTensor", "chain"),
  {"torch.compile", peer_work = "chain:compiled"})
for _, each in ipairs(RESHARDS) do
  local work = each.kind .. ":32"
  compare("4KiB " .. each.name, work,
    {"DTensor", 300}, by_hand("DTensor", work), {"JAX", 30}, {"Open MPI", 0.7}, {"Floor"})
end

section = {name = "1MiB reshards"}
for _, each in ipairs(RESHARDS) do
  local work = each.kind .. ":512"
  compare("1MiB " .. each.name, work,
    {"DTensor", 15}, {TUNED}, by_hand(TUNED, work), {"JAX", 2}, {TUNED_JAX}, {"Open MPI", 1}, {"Floor"})
  compare("1MiB " .. each.name .. ", freed at once", work .. ":freed", {"Open MPI", peer_work = work})
end

section = {name = "64MiB reshards"}
for _, each in ipairs(RESHARDS) do
  local work = each.kind .. ":" .. LARGE_SIDE
  compare("64MiB " .. each.name, work,
    {"DTensor"}, {TUNED}, by_hand(TUNED, work), {"JAX"}, {TUNED_JAX}, {"Open MPI", 1 / 1.1}, {"Floor", 0.85})
end

-- Against the even reshard that sends the same share of the tensor from rank to rank, scaled to the same size.
local function irregular(name, work, even_kind, side)
  compare("64MiB " .. name, work .. ":" .. side, {
    "dtlua", 1 / 1.5, label = "dtlua, even " .. even_kind,
    peer_work = even_kind .. ":" .. LARGE_SIDE, peer_scale = (side / LARGE_SIDE) ^ 2,
  })
end
for _, each in ipairs(RESHARDS) do irregular("uneven " .. each.name, each.kind, each.kind, LARGE_SIDE + 1) end
irregular("StridedShard(1) to Replicate", "strided-gather", "all-gather", LARGE_SIDE)
irregular("StridedShard(0) to Shard(0)", "strided-to-shard", "all-to-all", LARGE_SIDE)
irregular("between meshes, to Replicate", "reversed-gather", "all-gather", LARGE_SIDE)
irregular("between meshes, to Shard(1)", "reversed-to-columns", "all-to-all", LARGE_SIDE)
irregular("between meshes, rank 0 to 1", "transfer", "all-gather", LARGE_SIDE)

-- A token reads every weight once, except GPT-2's table of positions.
local GPT2_BYTES = 4 * (124439808 - 1024 * 768)

section = {name = "GPT-2 decoding"}
compare("GPT-2 token", "gpt2", {"DTensor", 4}, {TUNED}, by_hand(TUNED, "gpt2"), {"transformers", 1.6},
  bandwidth("read", GPT2_BYTES, 0.8))

-- The targets for a `token` and a `prefill` are against llama.cpp, and `ceiling` is for the time to read `bytes`, which
-- are those of llama.cpp's weights.
local FORMATS = {
  {name = "bfloat16", theirs = "F16 or BF16", bytes = 269100288, token = 1.25, prefill = 1.2, ceiling = 0.85},
  {name = "int8", theirs = "Q8_0", bytes = 143025408, token = 1.15, prefill = 1, is_quantized = true},
  {name = "int4", theirs = "Q4_0", bytes = 89941248, token = 1.15, prefill = 1, is_quantized = true},
}

-- Like llama.cpp, dtlua is one process of 2 threads here.
local function beside_llama_cpp(what, format, target, unit, floor)
  local name, work = ("SmolLM2 %s %s"):format(format.name, what), ("smollm2:%s:%s"):format(what, format.name)
  local peer = {"llama.cpp", target, unit = unit, label = "llama.cpp, " .. format.theirs}
  for _, row in ipairs({peer, floor}) do row.system = ONE_RANK end
  compare(name .. ", 1 rank of 2 threads", work, peer, floor)
  return name, work
end

for _, what in ipairs({"token", "prefill"}) do
  for _, format in ipairs(FORMATS) do
    section = {name = ("SmolLM2 %s %s"):format(format.name, what), full_only = true}
    local floor = what == "token" and bandwidth("read", format.bytes, format.ceiling) or nil
    local name, work = beside_llama_cpp(what, format, format[what], nil, floor)
    compare(name .. ", 2 ranks of 1 thread", work, {ONE_RANK, 1, label = "dtlua, 1 rank of 2 threads"})
  end
end

section = {name = "SmolLM2's weights", full_only = true, once = true}
for _, format in ipairs(FORMATS) do
  beside_llama_cpp("bytes", format, format.is_quantized and 1, "bytes")
  beside_llama_cpp("perplexity", format, format.is_quantized and 1 / 1.01, "perplexity")
end

for _, each in ipairs({{"GPT-2", "openai-community/gpt2"}, {"BERT", "google-bert/bert-base-uncased"}}) do
  section = {name = each[1] .. " tokenizer", ranks = 1, full_only = true}
  compare("Tokenizer, " .. each[1], "tokenizer:" .. each[2], {"tokenizers", 0.5})
end

section = {name = "large products", full_only = true}
compare("GPT-2 prefill, 512 tokens", "prefill", {"PyTorch, 2 threads", 0.95})
compare("Matrix product 2048x2048", "product:2048", {"PyTorch, 2 threads", 0.95})

-- dtlua's ranks share the batch, or the rows of a single image.
section = {name = "ResNet-50", full_only = true}
compare("ResNet-50 forward, 8 images", "resnet:8", {"PyTorch, 2 threads", 0.9},
  {"PyTorch, 2 threads", 0.9, peer_work = "resnet:8:channels-last", label = "PyTorch, channels last"})
compare("ResNet-50 forward, 1 image", "resnet:1", {"PyTorch, 2 threads", 0.9},
  {"PyTorch, 2 threads", 0.9, peer_work = "resnet:1:channels-last", label = "PyTorch, channels last"})

-- The small GPT of small_gpt.json: forward, backward and AdamW. DDP and FSDP2 are timed in DTensor's job.
local small = files.read_json(shell.root .. "bench/small_gpt.json")
local PRODUCTS = ("products:%d:%d:%d:%d:%d:256")
  :format(small.model.layers, small.model.width, small.model.heads, small.model.context, small.batch_size)

section = {name = "training"}
for _, form in ipairs({
  {name = "", work = "", compiled = 1}, {name = ", captured", work = ":captured", compiled = 2},
}) do
  local function step(name, axis, ...)
    name = "Training step, " .. name .. form.name
    local work = "train:" .. axis .. form.work
    compare(name, work, ...)
    compare(name, work, {"Floor", peer_work = PRODUCTS, label = "Floor, products"},
      form.work ~= "" and {"dtlua", 1.25, peer_work = "train:" .. axis, label = "dtlua, eager"} or nil)
  end
  step("tensor parallel", "tp",
    {"DTensor", 3.3, peer_work = "train:tp"}, {TUNED, peer_work = "train:tp"}, by_hand(TUNED, "train:tp"))
  step("data parallel", "dp",
    {"DTensor", 1.6, peer_work = "train:dp", label = "DDP"},
    {TUNED, peer_work = "train:dp", label = "DDP, tuned malloc"},
    {"torch.compile, DDP", form.compiled, peer_work = "train:dp:compiled"},
    {"torch.compile, 2 threads", form.compiled, peer_work = "train:whole:compiled"})
  step("FSDP", "fsdp",
    {"DTensor", 2, peer_work = "train:fsdp", label = "FSDP2"},
    {TUNED, peer_work = "train:fsdp", label = "FSDP2, tuned malloc"})
end

-- SmolLM2, on the batch of finetune.json. Each kind has a section of its own, since a peak is that of a whole job.
for _, kind in ipairs({"Full", "LoRA"}) do
  local name, work = kind .. " fine-tuning", "finetune:" .. kind:lower()
  section = {name = name, full_only = true}
  for _, row in ipairs({{", token", "", 1.5}, {", peak memory", ":memory", 1, unit = "bytes"}}) do
    compare(name .. row[1], work .. row[2],
      {"PyTorch, 2 threads, default malloc", row[3], unit = row.unit, label = "transformers"},
      {"PyTorch, 2 threads", row[3], unit = row.unit, label = "transformers, tuned malloc"},
      {TUNED, row[3], unit = row.unit, label = "transformers with FSDP2, tuned malloc"})
  end
end

-- The sizes are in attention.json. Each is forward and backward.
section = {name = "masked attention", ranks = 1, full_only = true}
for _, mask in ipairs({"random", "documents"}) do
  compare("Attention, mask of " .. (mask == "random" and "random bools" or mask), "attention:" .. mask,
    {"PyTorch", 1}, {"PyTorch, tuned malloc"})
end

-- The peers are plain PyTorch with hand-written collectives, timed in DTensor's job.
section = {name = "long contexts", full_only = true}
for _, each in ipairs({{name = "by heads", work = "context:2"}, {name = "by a ring", work = "context:1"}}) do
  compare("Attention, long-context step " .. each.name, each.work,
    {"DTensor", 1.5, peer_work = each.work .. ":heads", label = "PyTorch, all-to-all"},
    {"DTensor", 1.5, peer_work = each.work .. ":gathered", label = "PyTorch, gathered keys"},
    {TUNED, peer_work = each.work .. ":heads", label = "PyTorch, all-to-all, tuned malloc"},
    {TUNED, peer_work = each.work .. ":gathered", label = "PyTorch, gathered keys, tuned malloc"})
end

-- Each operand is 64 MiB.
section = {name = "kernels", ranks = 1}
for _, kernel in ipairs({
  {"copy", floor = bandwidth("copy", LARGE_BYTES)}, {"add"}, {"gelu"}, {"sum", floor = bandwidth("read", LARGE_BYTES)},
  {"sum of each row"}, {"sum of each column"}, {"max"}, {"softmax"}, {"layer norm"}, {"transpose"},
}) do
  compare("Kernel " .. kernel[1], ("op:%s:%d"):format(kernel[1]:gsub(" ", "-"), LARGE_SIDE),
    {"PyTorch", 1}, {"PyTorch, tuned malloc"}, kernel.floor)
end

-- The chain has two operands, as an add has, so in one pass it moves the same bytes.
local CHAIN = "op:chain:" .. LARGE_SIDE

section = {name = "fusion", ranks = 1}
compare("Fused chain of 10 element-wise ops", CHAIN,
  {"dtlua", 1 / 1.3, peer_work = "op:add:" .. LARGE_SIDE, label = "dtlua, one add"},
  {"torch.compile", peer_work = CHAIN .. ":compiled"})

section = {name = "experts", full_only = true}
for _, layer in ipairs({{"8 experts, top 2", "few"}, {"64 experts, top 8", "many"}}) do
  compare("MoE step, " .. layer[1], "experts:" .. layer[2],
    {"DTensor", 1.5, label = "PyTorch by hand"}, {TUNED, label = "PyTorch by hand, tuned malloc"})
end

section = {name = "start", from_outside = true}
compare("Start of 2 ranks", "start", {"DTensor", 20}, {"Open MPI"})
compare("Idle memory per rank", "memory", {"DTensor", 10, unit = "bytes"}, {"Open MPI", unit = "bytes"})

-- Both flush their files to the disk. The load turns Shard(0) into Shard(1), from the system's cache.
section = {name = "checkpoints", full_only = true}
compare("Checkpoint, save 1GiB", "checkpoint:save:1024", {"DTensor", 1})
compare("Checkpoint, resharded load", "checkpoint:load:1024", {"DTensor", 1})

return rows
