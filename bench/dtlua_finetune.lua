-- Times a token of "finetune:full" and "finetune:lora", for dtlua_side.lua: the step of `dtlua finetune` on its default
-- mesh, with the batch of pytorch_finetune.py. Each also reports the peak memory of all ranks, as WORK:memory.

local dt = require "dtlua"
local files = require "dtlua.models.files"
local resident = require "resident"
local shell = require "shell"
local timing = require "dtlua_timing"
local training = require "dtlua.finetune.training"

local settings = files.read_json(shell.root .. "bench/finetune.json")

-- A row lists its chats, each as the lengths of a prompt and of an answer. The ids do not change the time.
local function make_batch(step)
  local batch, tokens = {ids = {}, labels = {}, documents = {}, position_ids = {}}, 0
  for _, chats in ipairs(settings.rows) do
    for document, chat in ipairs(chats) do
      for position = 0, chat[1] + chat[2] - 1 do
        tokens = tokens + 1
        local id = 1000 + (tokens + step) * 7919 % 20000
        batch.ids[tokens], batch.labels[tokens] = id, position < chat[1] and -100 or id
        batch.documents[tokens], batch.position_ids[tokens] = document, position
      end
    end
  end
  for _, name in ipairs {"ids", "labels", "documents", "position_ids"} do
    batch[name] = dt.tensor(batch[name], {dtype = "int64"}):reshape {#settings.rows, -1}
  end
  batch.tokens = tokens
  return batch
end

-- The first steps fill the optimizer and the allocator. Each side draws its own LoRA matrices, so only the first loss
-- is known there.
local function time_steps(work, kind, folder)
  local model = dt.models.from_pretrained(folder, {
    mesh = dt.mesh({-1}, {names = {"fsdp"}}), dtype = "float32",
    lora = kind == "lora" and {rank = settings.rank} or nil,
  })
  local run = {model = model, batches = {batch = function(_, step) return make_batch(step) end}}
  local optimizer = training.new_state(model, {steps = settings.steps, lr = settings[kind].lr}).optimizer
  local peak = resident.peak()
  for step = 1, settings.steps do
    dt.barrier()
    local start = dt.clock()
    local row = dt.scope(training.step, run, optimizer, step)
    local seconds, expected = timing.finish(start), settings[kind].losses[step] or row.loss
    local message = ("%s gave the loss %f, not %f"):format(work, row.loss, expected)
    assert(math.abs(row.loss - expected) <= settings.tolerance, message)
    if step == settings.steps then timing.report(work, seconds / row.tokens) end
    peak = math.max(peak, resident.peak())
  end
  local total = dt.from_local(dt.tensor(peak, {dtype = "float64"}), dt.mesh(), {dt.Partial()})
  timing.report(work .. ":memory", total:item())
end

local done = {}

return function(work, _, task)
  local kind = work:match ":(%a+)"
  if not done[kind] then time_steps("finetune:" .. kind, kind, task.folder) end
  done[kind] = true
end
