-- Runs the scripts that manual.lua makes of pages, in one job. Each has its own folder and its own globals.
--
--     dtlua -n 4 spec/support/manual_job.lua PAGE FOLDER [PAGE FOLDER ...]
--
-- The script is FOLDER/script.lua. Rank 0 writes "@@page PAGE" before its output, and "@@passed" or the error after it.

package.path = arg[0]:gsub("spec/support/[^/]*$", "?.lua;") .. package.path

local chat_tokenizer = require "spec.support.chat_tokenizer"
local dt = require "dtlua"
local lfs = require "lfs"

local function write_once(path, text)
  if dt.rank() == 0 then
    local file = assert(io.open(path, "wb"))
    assert(file:write(text))
    assert(file:close())
  end
end

-- A tiny model with a tokenizer, in a folder that has the name of a published one, so that nothing is downloaded.
local function stand_in(name, config)
  if dt.rank() ~= 0 then return end
  require("spec.support.chat_tokenizer").new {chat_template = "chatml"}:save_pretrained(name)
  config.vocab_size, config.hidden_size, config.intermediate_size = 263, config.hidden_size or 8, 8
  config.num_hidden_layers, config.num_attention_heads = 2, 2
  dt.models.from_config(config):save_pretrained(name)
end

-- The files that a page's reader is taken to have, and the names that its blocks use without making them.
local SET_UPS = {
  ["docs/data.md"] = function(names)
    write_once("input.txt", ("Any text will do. "):rep(200))
    function names.train_step(x, y)
      assert(x.dtype == "int64" and x:size(1) == 64 and y:size(1) == 64)
    end
  end,
  ["docs/generate.md"] = function() stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", {model_type = "llama"}) end,
  ["docs/models.md"] = function()
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", {model_type = "llama"})
    stand_in("sentence-transformers/all-MiniLM-L6-v2", {model_type = "bert"})
  end,
  ["docs/quantization.md"] = function()
    stand_in("HuggingFaceTB/SmolLM2-135M-Instruct", {model_type = "llama", hidden_size = 64})
  end,
  ["docs/files.md"] = function()
    if dt.rank() == 0 then
      assert(lfs.mkdir "gpt2")
      dt.safetensors.save("gpt2/model.safetensors", {["h.0.attn.c_attn.weight"] = dt.zeros {768, 2304}})
    end
  end,
  ["docs/tokenizers.md"] = function()
    if dt.rank() ~= 0 then return end
    local tokenizers = require "spec.support.tokenizers"
    tokenizers.tiny "transformers' Qwen":save_pretrained "openai-community/gpt2"
    tokenizers.tiny "transformers' BERT":save_pretrained "google-bert/bert-base-uncased"
  end,
  ["docs/chat-formats.md"] = function()
    if dt.rank() == 0 then chat_tokenizer.new {chat_template = "chatml"}:save_pretrained "tuned" end
  end,
  ["docs/training-data.md"] = function()
    if dt.rank() == 0 then chat_tokenizer.new {chat_template = "chatml"}:save_pretrained "tuned" end
    write_once("chats.jsonl",
      ('{"messages": [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "4"}]}\n'):rep(100))
  end,
}

local function mark(text)
  if dt.rank() == 0 then io.stdout:write("@@", text, "\n") end
end

local function shows_error(line, words)
  local ok, message = pcall(line)
  if ok or not tostring(message):find(words, 1, true) then
    error(("the page shows the error %q, but this line gives: %s"):format(words, ok and "no error" or message), 2)
  end
end

-- An unknown name is an error, since `{mesh = mesh}` would otherwise run without a mesh.
local UNKNOWN_NAMES = {__index = function(_, name) error(("the page never makes %q"):format(name), 2) end}

local function run(page, folder)
  assert(lfs.chdir(folder))
  local file = assert(io.open "script.lua")
  local script = file:read "*a"
  file:close()
  local names = {MARK = mark, SHOWS_ERROR = shows_error, dt = not script:find 'require "dtlua"' and dt or nil}
  for name, value in pairs(_G) do
    names[name] = value
  end
  if SET_UPS[page] then SET_UPS[page](names) end
  dt.manual_seed(0)
  dt.barrier()
  assert(load(script, "@" .. page, "t", setmetatable(names, UNKNOWN_NAMES)))()
  dt.barrier()
end

for i = 1, #arg, 2 do
  mark("page " .. arg[i])
  local ok, message = pcall(run, arg[i], arg[i + 1])
  mark(ok and "passed" or "failed " .. tostring(message))
  if not ok then io.stderr:write(("rank %d: %s\n"):format(dt.rank(), tostring(message))) end
end
