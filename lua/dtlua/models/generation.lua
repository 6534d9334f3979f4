-- Continuing prompts, token by token.
--
-- Prompts of unequal lengths are padded on the left and masked, so that all rows add their next token at one place in
-- the cache, and a sliding window covers the same tokens as it would alone. A row that has ended runs on unread.

local KVCache = require "dtlua.models.cache"
local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local next = require "dtlua.base.next"
local sampling = require "dtlua.models.sampling"

---@class dt.models.GenerateOptions
---@field max_new_tokens? integer by default 64, or as many as the context has room for
---@field do_sample? boolean by default, whether temperature, top_k or top_p is given
---@field temperature? number
---@field top_k? integer
---@field top_p? number
---@field repetition_penalty? number
---@field seed? integer without one, sampling takes its seed from the shared random stream
---@field eos_token_id? integer|integer[] the tokens that end a text, in place of generation_config's
---@field on_token? fun(id: integer, row: integer, is_end_token: boolean): boolean? false ends that row
---@field cache? dt.models.KVCache keeps the text, so that a later call reads only what differs from it

---@alias dt.models.Ending "eos_token"|"max_new_tokens"|"context"|"on_token"

local generation = {}

local OP = "generate"
local OPTIONS = {"max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "seed",
  "eos_token_id", "on_token", "cache"}
local DEFAULT_TOKENS, LEAST_SPARE_ROOM, PADDING = 64, 256, -1

-- Fields of generation_config.json that would change the text, each with the value at which it does not.
local UNIMPLEMENTED = {
  {"num_beams", 1}, {"no_repeat_ngram_size", 0}, {"min_length", 0}, {"min_new_tokens", 0}, {"guidance_scale", 1},
  {"penalty_alpha", 0}, {"bad_words_ids"}, {"suppress_tokens"}, {"begin_suppress_tokens"}, {"sequence_bias"},
  {"stop_strings"}, {"forced_bos_token_id"}, {"forced_eos_token_id"}, {"exponential_decay_length_penalty"},
  {"min_p", 0, sampled = true}, {"typical_p", 1, sampled = true}, {"epsilon_cutoff", 0, sampled = true},
  {"eta_cutoff", 0, sampled = true},
}

local function refuse_unimplemented(config, sampler)
  for _, field in ipairs(UNIMPLEMENTED) do
    local value = config[field[1]]
    local is_set = value and value ~= field[2] and (type(value) ~= "table" or next(value) ~= nil)
    if is_set and (sampler.temperature > 0 or not field.sampled) then
      errors.raise(OP, "generation_config.json sets %s, which is not implemented; to generate without it, remove it "
        .. "from that file or from model.generation_config", field[1])
    end
  end
end

local function check_prompt(what, prompt, settings)
  local length = checks.list(OP, what, prompt)
  if length == 0 then
    errors.raise(OP, "%s is empty, but a model needs a token to continue from", what)
  elseif length > settings.context then
    errors.raise(OP, "%s has %d tokens, but the model's context holds %d", what, length, settings.context)
  end
  for i = 1, length do
    if checks.integer(OP, "an id", prompt[i]) < 0 or prompt[i] >= settings.vocab_size then
      errors.raise(OP, "the id %d is outside the model's vocabulary of %d", prompt[i], settings.vocab_size)
    end
  end
end

local function read_prompts(given, settings)
  if type(given) ~= "table" or type(given[1]) == "string" then
    errors.raise(OP, "needs a list of token ids, or a list of such lists; %s gives one",
      dt.is_tensor(given) and "a tensor's tolist()" or "tokenizer:encode(text)")
  end
  local is_batch = type(given[1]) == "table"
  local prompts = is_batch and given or {given}
  for row = 1, checks.list(OP, "the prompts", prompts) do
    check_prompt(#prompts > 1 and "prompt " .. row or "the prompt", prompts[row], settings)
  end
  return prompts, is_batch
end

local function read_end_tokens(given, config)
  local ids, is_end = given == nil and (config.eos_token_id or {}) or given, {}
  ids = type(ids) == "table" and ids or {ids}
  for i = 1, checks.list(OP, "eos_token_id", ids) do
    is_end[checks.integer(OP, "eos_token_id", ids[i])] = true
  end
  return is_end
end

---One prompt and what follows it.
---@class dtlua.models.Row
---@field text integer[] what the model is given: the padding, the prompt, and every token since
---@field padding integer
---@field room integer for new tokens in the context
---@field ids integer[] the result
---@field ending? dt.models.Ending

---@return dtlua.models.Row[]
local function make_rows(prompts, asked, context)
  local rows, width = {}, 0
  for _, prompt in ipairs(prompts) do
    width = math.max(width, #prompt)
  end
  if asked ~= nil and checks.integer(OP, "max_new_tokens", asked) < 0 then
    errors.raise(OP, "max_new_tokens must be at least 0, got %d", asked)
  elseif asked and asked > context - width + 1 then -- the last token needs no position
    errors.raise(OP, "the model's context holds %d tokens, so after a prompt of %d, max_new_tokens can be at most %d",
      context, width, context - width + 1)
  end
  for i, prompt in ipairs(prompts) do
    local row = {text = {}, padding = width - #prompt, room = context - #prompt + 1, ids = {}}
    for place = 1, width do
      row.text[place] = prompt[place - row.padding] or PADDING
    end
    rows[i], row.ending = row, asked == 0 and "max_new_tokens" or nil
  end
  return rows
end

-- The rows of the latest call on each cache. They describe its first `cache.unchanged` tokens.
local cached_rows = setmetatable({}, {__mode = "k"})

-- The last token is always read, for its logits.
local function crop_to_shared_start(cache, rows)
  local shared = math.min(cache.unchanged, #rows[1].text - 1)
  for i, row in ipairs(rows) do
    local length = 0
    while length < shared and row.text[length + 1] == cached_rows[cache][i].text[length + 1] do
      length = length + 1
    end
    shared = length
  end
  cache:crop(shared)
  cached_rows[cache] = rows
  return shared
end

-- The mask and the positions of padded rows, for the next `time` tokens. A row that has ended may run past the context.
local function hide_padding(state, time)
  local where, cache = state.where, state.cache
  local places = dt.arange(time, where) + (cache.filled or 0)
  return dt.arange(cache.room, where):ge(state.padding), (places - state.padding):clamp(0, state.last_position)
end

-- Reads ids [batch, time], and gives the token after each row on every rank.
local function predict(state, ids)
  local options = {cache = state.cache, logits_to_keep = 1}
  if state.padding then options.attention_mask, options.position_ids = hide_padding(state, ids:size(1)) end
  local chosen = sampling.choose(state.sampler, state.model(ids, options))
  return chosen.mesh and chosen:redistribute(state.replicated) or chosen
end

local function read_prompt(state, rows, first)
  local ids, padding, is_padded = {}, {}, false
  for i, row in ipairs(rows) do
    ids[i], padding[i], is_padded = {}, {row.padding}, is_padded or row.padding > 0
    for place = first + 1, #row.text do
      ids[i][place - first] = math.max(row.text[place], 0)
    end
  end
  state.padding = is_padded and dt.keep(dt.tensor(padding, state.where)) or nil
  state.tokens = dt.keep(predict(state, dt.tensor(ids, state.where)))
end

-- The tokens stay on the device, so a replay has no arguments. To run every expert would cost more than it saves.
local function make_step(state)
  local function step() state.tokens:copy_(predict(state, state.tokens)) end
  return state.cache.routes_on_host and step or dt.capture(step)
end

local function make_state(model, cache, sampler)
  local mesh, replicated = model.mesh or model.norm.weight.mesh, {}
  for axis = 1, mesh and mesh.ndim or 0 do
    replicated[axis] = dt.Replicate()
  end
  return {
    model = model, cache = cache, sampler = sampler, replicated = replicated,
    last_position = model.settings.context - 1,
    where = {dtype = "int64", mesh = mesh, device = not mesh and model.norm.weight.device or nil},
  }
end

-- Gives each row its new token, and says whether any row goes on.
local function deliver(rows, tokens, rules)
  local goes_on = false
  for i, row in ipairs(rows) do
    local id = tokens[i][1]
    row.text[#row.text + 1] = id
    if not row.ending then
      row.ids[#row.ids + 1] = id
      local stopped = rules.on_token and rules.on_token(id, i, rules.is_end[id] == true) == false
      row.ending = rules.is_end[id] and "eos_token" or stopped and "on_token"
        or #row.ids == rules.count and "max_new_tokens" or #row.ids == row.room and "context" or nil
      goes_on = goes_on or not row.ending
    end
  end
  return goes_on
end

-- Growing costs a new recording, so the cache gets room for much of what may come, but never for more.
local function decode(state, rows, rules)
  local cache, text, step = state.cache, rows[1].text, nil
  local most = #text + rules.count - 1
  local function make_room() cache:make_room(OP, #text, math.min(most, #text + math.max(#text, LEAST_SPARE_ROOM))) end
  if cache.capacity then cache:make_room(OP, most) end
  local first = crop_to_shared_start(cache, rows)
  make_room()
  dt.scope(dt.no_grad, read_prompt, state, rows, first)
  local line = errors.user_line() or false
  while deliver(rows, state.tokens:tolist(), rules) do
    if not step or #text > cache.room then
      make_room()
      step = make_step(state)
    end
    errors.outer_line = line
    dt.scope(dt.no_grad, step)
    errors.outer_line = false
  end
  cache.unchanged = #text - 1
end

local function in_eval_mode(model, fn, ...)
  local training = {}
  for _, module in model:named_modules() do
    training[#training + 1], module.training = module.training and module or nil, false
  end
  local ok, problem = pcall(fn, ...)
  for _, module in ipairs(training) do
    module.training = true
  end
  return ok, problem
end

---What `model:generate` does.
---@param model dt.models.Decoder
---@param given integer[]|integer[][]
---@param options? dt.models.GenerateOptions
---@return integer[]|integer[][] ids
---@return dt.models.Ending|dt.models.Ending[] endings
function generation.generate(model, given, options)
  options = checks.options(OP, options, OPTIONS)
  local config, prompts, is_batch = model.generation_config, read_prompts(given, model.settings)
  local rows = make_rows(prompts, options.max_new_tokens, model.settings.context)
  local rules = {count = options.max_new_tokens or DEFAULT_TOKENS, on_token = options.on_token,
    is_end = read_end_tokens(options.eos_token_id, config)}
  if options.on_token ~= nil then checks.callable(OP .. ": on_token", options.on_token) end
  local cache, sampler = options.cache or KVCache(), sampling.read(OP, options, config)
  KVCache.check(OP, cache, model, #rows)
  refuse_unimplemented(config, sampler)

  if rules.count > 0 then
    local state = make_state(model, cache, sampler)
    dt.scope(sampling.start, sampler, prompts, model.settings.vocab_size, state.where)
    cache.decoding = true
    local ok, problem = in_eval_mode(model, decode, state, rows, rules)
    cache.decoding, errors.outer_line = nil, false
    if not options.cache then cache:reset() end
    if not ok then error(problem, 0) end
  end

  if not is_batch then return rows[1].ids, rows[1].ending end
  local ids, endings = {}, {}
  for i, row in ipairs(rows) do
    ids[i], endings[i] = row.ids, row.ending
  end
  return ids, endings
end

return generation
