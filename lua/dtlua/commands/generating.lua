-- What the programs that generate text share: their options, loading the model, and the report of the speed.

local command = require "dtlua.commands.command"
local dt = require "dtlua"
local utf8 = require "dtlua.models.utf8"

local generating = {}

local option = command.option

---Adds the prompt, and --ids in its place.
---@param parser any
function generating.add_prompt(parser)
  parser:argument("prompt", "the text to continue, in quotes"):args "?"
  option(parser, "--ids", "1,2,3", "token ids in place of a prompt; prints the new ids, and needs no tokenizer")
  option(parser, "--tokens", "WHOLE", "how many tokens to add; a text may end sooner (default: 64)")
  parser:flag("--ignore-eos", "go on after an end token")
end

---Refuses anything but one prompt, and makes a list of --ids.
---@param options table<string, any>
function generating.check_prompt(options)
  local prompt, ids = options.prompt, {}
  if (prompt == nil) == (options.ids == nil) then command.refuse("give either a prompt or --ids") end
  if prompt == "" then command.refuse("the prompt is empty") end
  if prompt and not utf8.is_valid(prompt) then command.refuse("the prompt is not valid UTF-8") end
  for item in (options.ids and options.ids .. "," or ""):gmatch("(.-),") do
    ids[#ids + 1] = tonumber(item:match("^%s*(%d+)%s*$"))
      or command.refuse("--ids needs whole numbers with commas between them, got %q", options.ids)
  end
  options.ids = options.ids and ids
end

---Adds --model and --dtype.
---@param parser any
---@param default? string without one, --model must be given
function generating.add_model(parser, default)
  option(parser, "--model", "MODEL", "a folder, or a name on the Hugging Face hub", default)
    :count(default and "0-1" or 1)
  option(parser, "--dtype", {"float32", "float64", "bfloat16", "float16"},
    "float32 by default; the half types are faster, but round enough to change some tokens")
end

---Adds the options that `load` and `settings` read, other than those of `add_model`.
---@param parser any
function generating.add_settings(parser)
  option(parser, "--quantize", {"int8", "int4"}, "store the weights in 8 or 4 bits: smaller and faster, but less exact")
  option(parser, "--revision", "NAME", "a branch, tag or commit of the model on the hub")
  option(parser, "--mesh", "AXES", "sizes for pp, dp, fsdp, ep, cp and tp, as in pp=2,tp=2 (default: all on tp)")
  option(parser, "--temperature", "X", "sample, with the logits divided by this; 0 takes the most likely token")
  option(parser, "--top-k", "WHOLE", "sample among this many of the most likely tokens; 0 keeps all")
  option(parser, "--top-p", "SHARE", "sample among the most likely tokens whose probabilities add up to this")
  option(parser, "--repetition-penalty", "RATE", "above 1, makes tokens of the text so far less likely")
  option(parser, "--seed", "WHOLE", "makes sampling repeatable; by default a new one for each run")
end

---The most tokens in a text. This reads only config.json, so a model that cannot run is refused before it is
---downloaded.
---@param options table<string, any>
---@return integer
function generating.read_context(options)
  local model = dt.models.from_config(options.model, {revision = options.revision})
  if model.settings.bidirectional then
    error(('this is a "%s" model, which cannot continue a text'):format(model.config.model_type), 0)
  end
  return model.settings.context
end

---@param options table<string, any>
---@return dt.models.Decoder
function generating.load(options)
  local mesh = command.model_mesh(options.mesh, "tp")
  local model = dt.models.from_pretrained(options.model,
    {revision = options.revision, dtype = options.dtype, quantize = options.quantize, mesh = mesh})
  return model --[[@as dt.models.Decoder]]
end

---The number that rank 0 gives. Every rank calls this.
---@param number integer
---@return integer
function generating.from_first_rank(number)
  return dt.distribute_tensor(dt.tensor({number}, {dtype = "int64"}), dt.mesh()):item()
end

---The options of `model:generate` that choose the tokens. A seed that this picks is named on stderr.
---@param options table<string, any>
---@return dt.models.GenerateOptions
function generating.settings(options)
  local settings = {temperature = options.temperature, top_k = options.top_k, top_p = options.top_p,
    repetition_penalty = options.repetition_penalty, seed = options.seed}
  local samples = settings.temperature ~= 0 and (settings.temperature or settings.top_k or settings.top_p)
  if samples and not settings.seed then
    settings.seed = generating.from_first_rank(math.floor((os.time() + dt.clock() % 1) * 1e6) % 1e9)
    generating.note("sampling with --seed %d", settings.seed)
  end
  return settings
end

---Writes a line on stderr.
---@param format string
---@param ... any
function generating.note(format, ...)
  command.write(io.stderr, ("%s: %s\n"):format(command.name, format:format(...)))
end

---The ids of a text. Bytes that have no token are named on stderr.
---@param tokenizer table
---@param text string
---@return integer[]
function generating.encode(tokenizer, text)
  local ids, skipped = tokenizer:encode(text)
  if #ids == 0 then error("the tokenizer has no token for any byte of the prompt", 0) end
  if #skipped > 0 then
    generating.note("the model will not see the bytes%s, for which its tokenizer has no token",
      (skipped:gsub(".", function(byte) return (" 0x%02X"):format(byte:byte()) end)))
  end
  return ids
end

---Raises unless a context has room for a prompt, and for --tokens after it.
---@param context integer
---@param prompt integer[]
---@param tokens? integer
function generating.check_room(context, prompt, tokens)
  local room = context - #prompt + 1 -- the last token needs no position
  if room < 1 then
    error(("the prompt has %d tokens, but the model's context holds %d"):format(#prompt, context), 0)
  elseif (tokens or 0) > room then
    error(("the model's context holds %d tokens, so after a prompt of %d, --tokens can be at most %d")
      :format(context, #prompt, room), 0)
  end
end

---Starts a clock.
---@return fun() count_token
---@return fun() report writes the speed on stderr
function generating.meter()
  local started, first, last, count = dt.clock(), 0, 0, 0
  local function count_token()
    last, count = dt.clock(), count + 1
    first = count == 1 and last or first
  end
  local function report()
    if count == 0 then return end
    -- The first step reads the whole prompt, so it is left out of the rate unless it is the only one.
    local rate = count > 1 and (count - 1) / (last - first) or 1 / (first - started)
    command.write(io.stderr, ("%.1f tokens/s (ranks: %d, new tokens: %d, first after %.2f s)\n")
      :format(rate, dt.world_size(), count, first - started))
  end
  return count_token, report
end

return generating
