-- Continues a text with GPT-2 or a model of the Llama family, sharded over all ranks.
--
--   bin/dtlua -n 2 examples/generate.lua --model openai-community/gpt2 "The capital of France is"
--   bin/dtlua -n 3 examples/generate.lua --model HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

package.path = (debug.getinfo(1, "S").source:match("^@(.*/)") or "./") .. "?.lua;" .. package.path

local command = require "lib.command"
local configs = require "lib.configs"
local dt = require "dtlua"
local hub = require "lib.hub"
local pretrained = require "lib.pretrained"
local utf8 = require "lib.utf8"

local DEFAULT_MODEL, DEFAULT_TOKENS = "openai-community/gpt2", 64
local DTYPES = {float32 = true, bfloat16 = true, float16 = true, float64 = true}

local USAGE = ([[
usage: dtlua [-n RANKS] generate.lua [--model MODEL] [--tokens N] [--dtype DTYPE] (PROMPT | --ids 1,2,3)

  --model MODEL  a Hugging Face folder, or a name on the hub (default %s)
  --tokens N     how many tokens to add (default %d); a text may end sooner
  --dtype DTYPE  float32 (the default), float64, or bfloat16 or float16, which are faster
                 but round enough to change some tokens
  --ids 1,2,3    token ids in place of a prompt; prints the new ids, and needs no tokenizer
]]):format(DEFAULT_MODEL, DEFAULT_TOKENS)

local write, exit = command.write, command.exit

local function usage_error(format, ...)
  exit(2, io.stderr, "generate.lua: " .. format:format(...) .. "\n" .. USAGE)
end

local function parse_ids(text)
  local ids = {}
  for item in (text .. ","):gmatch("(.-),") do
    ids[#ids + 1] = tonumber(item:match("^%s*(%d+)%s*$"))
      or usage_error("--ids needs whole numbers with commas between them, got %q", text)
  end
  return ids
end

local function parse_arguments(arguments)
  local given, prompts, i = {}, {}, 1
  while arguments[i] do
    local word = arguments[i]
    local name, value = word:match("^%-%-([^=%s]+)=(.*)$")
    name = name or word:match("^%-%-(%S+)$")
    if word == "--" then
      table.move(arguments, i + 1, #arguments, #prompts + 1, prompts)
      break
    elseif word == "-h" or name == "help" then
      exit(0, io.stdout, USAGE)
    elseif name == "model" or name == "tokens" or name == "dtype" or name == "ids" then
      if not value then i = i + 1 end
      given[name] = value or arguments[i] or usage_error("--%s needs a value", name)
    elseif name then
      usage_error("unknown option --%s", name)
    else
      prompts[#prompts + 1] = word
    end
    i = i + 1
  end
  if #prompts > 1 then usage_error("give one prompt, in quotes") end
  if (#prompts == 1) == (given.ids ~= nil) then usage_error("give either a prompt or --ids") end
  if prompts[1] == "" then usage_error("the prompt is empty") end
  if prompts[1] and not utf8.is_valid(prompts[1]) then usage_error("the prompt is not valid UTF-8") end
  if given.tokens and not given.tokens:match("^%d+$") then
    usage_error("--tokens needs a whole number, got %q", given.tokens)
  end
  if given.dtype and not DTYPES[given.dtype] then usage_error("--dtype cannot be %q", given.dtype) end
  return {
    dtype = given.dtype,
    model = given.model or DEFAULT_MODEL,
    tokens = tonumber(given.tokens),
    ids = given.ids and parse_ids(given.ids),
    prompt = prompts[1],
  }
end

-- How many tokens to add. A count that was asked for must fit the model's context; the default is cut to fit.
local function count_tokens(ids, asked, config)
  for _, id in ipairs(ids) do
    if id >= config.vocab_size then
      error(("the id %.0f is outside the model's vocabulary of %d"):format(id, config.vocab_size), 0)
    end
  end
  local room = config.context - #ids + 1 -- the last token needs no position
  if room < 1 then
    error(("the prompt has %d tokens, but the model's context holds %d"):format(#ids, config.context), 0)
  end
  if asked and asked > room then
    error(("the model's context holds %d tokens, so after a prompt of %d, --tokens can be at most %d")
      :format(config.context, #ids, room), 0)
  end
  return asked or math.min(DEFAULT_TOKENS, room)
end

-- Passes each new id to `emit` until it returns false. Returns a line on the speed.
local function decode(model, ids, count, emit)
  local started, first, steps = dt.clock(), nil, 0
  for id in model:generate(ids, count) do
    first, steps = first or dt.clock(), steps + 1
    if emit(id) == false then break end
  end
  if steps == 0 then return "" end
  -- The first step reads the whole prompt, so it is left out of the rate unless it is the only one.
  local rate = steps > 1 and (steps - 1) / (dt.clock() - first) or 1 / (first - started)
  return ("%.1f tokens/s (ranks: %d, new tokens: %d, first after %.2f s)\n")
    :format(rate, dt.world_size(), steps, first - started)
end

local function encode(tokenizer, prompt)
  local ids, skipped = tokenizer:encode(prompt)
  if #ids == 0 then error("the tokenizer has no token for any byte of the prompt", 0) end
  if #skipped > 0 then
    write(io.stderr, ("generate.lua: the model will not see the bytes%s, for which its tokenizer has no token\n")
      :format((skipped:gsub(".", function(byte) return (" 0x%02X"):format(byte:byte()) end))))
  end
  return ids
end

local function main(options)
  local source = hub.open(options.model)
  local config = configs.read(source:file("config.json"))
  local tokenizer = options.prompt and require("lib.tokenizer").load(source:file("tokenizer.json"))
  local ids = options.ids or encode(tokenizer, options.prompt)
  local count = count_tokens(ids, options.tokens, config)
  local model = pretrained.load(source:weights(), dt.mesh(), options.dtype)

  local speed
  if tokenizer then
    local end_ids = configs.end_ids(config, source:optional_file("generation_config.json"))
    local complete = utf8.stream()
    write(io.stdout, options.prompt)
    speed = decode(model, ids, count, function(id)
      if end_ids[id] then return false end
      write(io.stdout, complete(tokenizer:bytes(id)))
    end)
    write(io.stdout, complete(nil) .. "\n")
  else
    local new_ids = {}
    speed = decode(model, ids, count, function(id) table.insert(new_ids, id) end)
    write(io.stdout, table.concat(new_ids, ",") .. "\n")
  end
  write(io.stderr, speed)
end

-- Raised again from here, so that a missing file gets one line, without the calls that led to it.
local ok, message = pcall(main, parse_arguments {...})
if not ok then error(message, 0) end
