-- Measures the language models of dt.models, for dtlua_side.lua: GPT-2's token and prefill, as "gpt2" and "prefill",
-- and "smollm2:token|prefill|perplexity|bytes:FORMAT", whose twin is llama_cpp_side.c.

local dt = require "dtlua"
local timing = require "dtlua_timing"

local SAMPLES, WINDOW, WARM_UP_TOKENS = 3, 512, 8

local function load(task, options)
  options.mesh = dt.mesh({-1}, {names = {"tp"}})
  return dt.models.from_pretrained(task.folder, options)
end

-- Gives the time per token. The clock starts after the first id, which comes from reading the whole prompt.
local function decode(model, prompt, expected)
  local start
  local ids = model:generate(prompt,
    {max_new_tokens = #expected, eos_token_id = {}, on_token = function() start = start or dt.clock() end})
  local seconds, text = timing.finish(start), table.concat(ids, ",")
  assert(text == table.concat(expected, ","), "decoding gave the wrong ids: " .. text)
  return seconds / (#ids - 1)
end

-- From the prompt's ids to the next one, filling the key-value cache.
local function prefill(model, task)
  assert(model:generate(task.prompt, {max_new_tokens = 1})[1] == task.expected[1], "prefill gave the wrong id")
end

local function weight_bytes(model)
  local bytes = 0
  for _, named in ipairs {model.named_parameters, model.named_buffers} do
    for _, tensor in named(model) do bytes = bytes + tensor:to_local():numel() * tensor.dtype:match "%d+" / 8 end
  end
  return bytes
end

-- A float32 copy of the weights would take twice their bytes, whether it replaced them or were made for a moment.
local function check_no_wide_copy(model)
  local bytes, memory = weight_bytes(model), dt.memory_stats()
  assert(memory.live < 1.1 * bytes and memory.peak < 1.5 * bytes,
    ("bfloat16 weights of %d bytes took %d, and %d at the peak"):format(bytes, memory.live, memory.peak))
end

local function mean_loss(model, ids)
  local window = dt.tensor({ids}, {dtype = "int64", mesh = model.mesh})
  return dt.cross_entropy(model(window:slice(1, 0, #ids - 1)):to("float32"), window:slice(1, 1, #ids)):item()
end

local smollm2 = {}

function smollm2.token(work, model, task)
  decode(model, task.prompt, {unpack(task.expected, 1, WARM_UP_TOKENS)})
  if work:find "bfloat16" then check_no_wide_copy(model) end
  for _ = 1, SAMPLES do timing.report(work, decode(model, task.prompt, task.expected)) end
end

function smollm2.prefill(work, model, task)
  prefill(model, task)
  for _ = 1, SAMPLES do
    dt.barrier()
    local start = dt.clock()
    prefill(model, task)
    timing.report(work, timing.finish(start))
  end
end

-- Each window is read alone, and each of its tokens but the first is scored.
function smollm2.perplexity(work, model, task)
  local sum, windows = 0, math.floor(#task.prompt / WINDOW)
  for i = 1, windows do
    sum = sum + dt.scope(dt.no_grad, mean_loss, model, {unpack(task.prompt, (i - 1) * WINDOW + 1, i * WINDOW)})
  end
  timing.report(work, math.exp(sum / windows))
end

function smollm2.bytes(work, model)
  timing.report(work, weight_bytes(model))
end

local function time_gpt2(work, task)
  local model = load(task, {dtype = "float32"})
  if work == "prefill" then
    return timing.measure(work, function(count)
      for _ = 1, count do prefill(model, task) end
    end)
  end
  decode(model, task.prompt, task.expected)
  timing.report(work, decode(model, task.prompt, task.expected))
end

return function(work, _, task)
  local what, format = work:match "^smollm2:(%a+):(%w+)$"
  if not what then return time_gpt2(work, task) end
  smollm2[what](work, load(task, format == "bfloat16" and {dtype = format} or {quantize = format}), task)
end
