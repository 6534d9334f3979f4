-- The models that the benchmark runs: where their weights are, and what they must answer.

local shell = require "shell"

-- "The capital of France is", and how transformers continues it in float32.
local GPT2 = {
  name = "openai-community/gpt2",
  prompt = {464, 3139, 286, 4881, 318},
  expected = {
    262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139, 286, 262, 4141, 2066, 318, 262, 3139, 286, 262, 4141,
    2066, 13, 198, 198, 464, 4141, 2066, 318, 262, 3139, 286, 262, 4141,
  },
}

local SMOLLM2 = {name = "HuggingFaceTB/SmolLM2-135M-Instruct", prompt_tokens = 32, new_tokens = 128}

local PREFILL_TOKENS = 512

-- The Free Software Foundation's GPL, version 3, is English prose that every Debian or Ubuntu system has.
local TEXT, TEXT_TOKENS = "/usr/share/common-licenses/GPL-3", 4096

local models = {MOST_TOKENS = #GPT2.expected - 1}

local scratch -- the folder of a model with random weights

function models.clean_up()
  for _, name in ipairs(scratch and {"/model.safetensors", "/config.json", ""} or {}) do os.remove(scratch .. name) end
end

local function download(model)
  return require("dtlua.models.hub").open(model.name):weights()
end

-- The weights' values do not change the time.
local function random_gpt2(given)
  local prompt = table.concat(GPT2.prompt, ",")
  scratch = shell.output("mktemp -d") or error("cannot make a temporary folder", 0)
  local expected = shell.output(shell.file "bin/dtlua", "--device cpu", shell.file "bench/random_gpt2.lua",
    shell.quote(scratch), given.small and "small" or "full", prompt, given.tokens + 1)
  return scratch, prompt, expected or error("cannot make a model in " .. scratch, 0)
end

-- By work: the model's folder, the ids of the prompt and those that must follow.
local TASKS = {}

function TASKS.gpt2(given)
  if not given.model and (given.quick or given.device == "cuda") then return random_gpt2(given) end
  return given.model or download(GPT2), table.concat(GPT2.prompt, ","),
    table.concat(GPT2.expected, ",", 1, given.tokens + 1)
end

-- A cycle of unrelated ids, which a model can only continue by attending to its earlier turns. The right id leads by so
-- much that quantized weights find it too.
local function cycle(period, prompt_tokens, new_tokens)
  local ids = {}
  for i = 1, prompt_tokens + new_tokens do ids[i] = 1000 + i % period * 97 end
  return table.concat(ids, ",", 1, prompt_tokens), table.concat(ids, ",", prompt_tokens + 1)
end

local function text_ids(model)
  local text = require("dtlua.models.files").read(TEXT) or error("perplexity needs the text " .. TEXT, 0)
  local path = require("dtlua.models.hub").open(model.name):file "tokenizer.json"
  return table.concat(require("dtlua.models.tokenizer").from_file(path):encode(text), ",", 1, TEXT_TOKENS)
end

function TASKS.smollm2(_, work)
  local folder, source = download(SMOLLM2), require("dtlua.models.hub").open(SMOLLM2.name)
  source:file "tokenizer.json" -- llama.cpp's converter needs both
  source:file "tokenizer_config.json"
  if work:find ":token:" then return folder, cycle(8, SMOLLM2.prompt_tokens, 1 + SMOLLM2.new_tokens) end
  if work:find ":prefill:" then return folder, cycle(8, PREFILL_TOKENS, 1) end
  return folder, text_ids(SMOLLM2), "0"
end

function TASKS.finetune()
  return download(SMOLLM2), "0", "0"
end

function TASKS.prefill(given)
  return given.model or download(GPT2), cycle(50, PREFILL_TOKENS, 1)
end

-- Its works name the number of images too.
function TASKS.resnet()
  return download {name = "microsoft/resnet-50"}, "0", "0"
end

-- In place of a folder and ids: a tokenizer.json, and the checksum of dtlua's ids, which the peer must match.
function TASKS.tokenizer(_, work)
  local pages, path = require "pages", require("dtlua.models.hub").open(work:match ":(.*)"):file "tokenizer.json"
  local tokenizer, ids = require("dtlua.models.tokenizer").from_file(path), {}
  for i, text in ipairs(pages.read()) do ids[i] = tokenizer:encode(text) end
  return path, "0", pages.checksum(ids)
end

---The MODEL_FOLDER, PROMPT_IDS and EXPECTED_IDS of the jobs for these rows, which use at most one model.
function models.arguments(rows, given)
  for _, row in ipairs(rows) do
    local task = TASKS[row.work:match "^%w+"]
    if task then
      local folder, prompt, expected = task(given, row.work)
      return table.concat({shell.quote(folder), prompt, expected}, " ")
    end
  end
  return "'' 0 0"
end

return models
