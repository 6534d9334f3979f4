-- Turns a row of a training file into tokens: messages, a prompt with its completion, or a text.

local chat = require "dtlua.models.chat"
local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local rex = require "rex_pcre2"
local unordered = require "dtlua.base.unordered"

local rows = {}

-- The date for formats that would write today's, so that all ranks and a resumed run have the same tokens.
local DATE = "26 Jul 2024"
local TEXT_BLOCK = 65536 -- about how many bytes of a long text are tokenized at once
-- The end of a word: before a space, or a Chinese or Japanese letter before a full stop. It is matched as bytes, since
-- PCRE2 would otherwise validate the whole text in each search.
local WORD_END = rex.new [=[[[:alnum:]\x80-\xff](?= \S)|(?:[\xe4-\xe9].|\xe3[\x81-\x83]).(?=。)]=]
local ROLES = { system = true, user = true, assistant = true }

local fail = errors.fail

---@class dt.RowEncoder
---@field skipped_bytes integer
---@field has_messages? boolean whether a row has used the chat format
---@field package tokenizer table
---@field package all dt.TokenList
---@field package prefix integer[]
local Encoder = {}
Encoder.__index = Encoder

local BARE = { add_special_tokens = false }

---The tokens that the tokenizer puts before any text, such as Llama's BOS.
local function find_prefix(tokenizer)
  local first, prefix = tokenizer:encode("a", BARE)[1], {}
  for i, id in ipairs((tokenizer:encode "a")) do
    if id == first then break end
    prefix[i] = id
  end
  return prefix
end

---@param tokenizer table
---@param all dt.TokenList where the tokens go
---@return dt.RowEncoder
function rows.encoder(tokenizer, all)
  return setmetatable({ tokenizer = tokenizer, all = all, prefix = find_prefix(tokenizer), skipped_bytes = 0 }, Encoder)
end

---Adds the ids from `first` on. Without `marks`, all are learned.
local function add_ids(self, first, ids, marks, skipped)
  for i = first, #ids do
    self.all:add(ids[i], not marks or marks[i])
  end
  self.skipped_bytes = self.skipped_bytes + #(skipped or "")
end

---Starts a text with the prefix, unless the text has it already.
local function add_prefix(self, text)
  local first = self.prefix[1] and self.tokenizer:id_to_token(self.prefix[1])
  if first and text:sub(1, #first) ~= first then add_ids(self, 1, self.prefix) end
end

---Ends a text with the end token, unless the text has it already.
local function add_end(self, text)
  local token, id = self.tokenizer.eos_token, self.tokenizer.eos_token_id
  if not id then fail("the tokenizer has no end token; set eos_token in its tokenizer_config.json") end
  if text:sub(-#token) ~= token then self.all:add(id, true) end
end

local function check_text(name, text)
  if type(text) ~= "string" then fail('"%s" must be a string, not %s', name, checks.describe(text)) end
  if not text:find "%S" then fail('"%s" is empty, so there is nothing to learn; remove the row', name) end
end

---A long text is tokenized in blocks that end at the ends of words. Each later block follows a word of ours, which is
---dropped again, so that the tokenizer does not take it for the start of a text.
local function add_text(self, text)
  check_text("text", text)
  add_prefix(self, text)
  local start, word = 1, ""
  while start <= #text do
    local last = start + TEXT_BLOCK < #text and select(2, WORD_END:find(text, start + TEXT_BLOCK)) or #text
    local ids, skipped = self.tokenizer:encode(word .. text:sub(start, last), BARE)
    add_ids(self, word == "" and 1 or #self.tokenizer:encode(word, BARE) + 1, ids, nil, skipped)
    start, word = last + 1, "a"
  end
  add_end(self, text)
end

local function add_completion(self, prompt, completion)
  check_text("completion", completion)
  add_prefix(self, prompt .. completion)
  add_ids(self, 1, self.tokenizer:encode_pieces { { text = prompt }, { text = completion, marked = true } })
  add_end(self, completion)
end

---Adds the messages of a row's field to `messages`, and gives the number of answers that are learned.
local function collect(messages, row, field)
  local list, answers = row[field], 0
  if type(list) ~= "table" or #list == 0 then
    fail('"%s" must be a list of messages, such as [{"role": "user", "content": "..."}, ...], not %s', field,
      type(list) == "table" and "an object or an empty list" or checks.describe(list))
  end
  for i = 1, table.maxn(list) do
    local message = list[i]
    if type(message) ~= "table" or type(message.role) ~= "string" then
      fail('message %d of "%s" must be an object with a "role" and a "content"', i, field)
    end
    local role = message.role:lower():match "^%s*(%a+)%s*$"
    if not ROLES[role] then
      fail('message %d of "%s" has the role "%s", but the roles are system, user and assistant', i, field, message.role)
    end
    message.role, message.weight = role, field == "prompt" and 0 or message.weight
    local is_learned = role == "assistant" and message.weight ~= 0
    local is_blank = type(message.content) == "string" and not message.content:find "%S"
    if is_learned and is_blank and not message.tool_calls then
      fail('message %d of "%s" is empty, and would teach the model to give no answer; fill it, or remove it', i, field)
    end
    messages[#messages + 1], answers = message, answers + (is_learned and 1 or 0)
  end
  return answers
end

local function add_chat(self, row, first_field, last_field)
  local messages = {}
  if first_field then collect(messages, row, first_field) end
  if collect(messages, row, last_field) == 0 then
    fail('"%s" has no message of the assistant to learn from; add one, or remove the row', last_field)
  elseif row.system and row.system ~= "" and messages[1].role ~= "system" then
    fail('the field "system" would be lost; make it the first message, with the role "system"')
  end
  local options = row.chat_template_kwargs or {}
  if type(options) ~= "table" then fail('"chat_template_kwargs" must be an object') end
  options.date_string, options.tools = options.date_string or DATE, row.tools or row.functions or options.tools
  add_ids(self, 1, chat.encode_for_training(self.tokenizer, messages, options))
  self.has_messages = true
end

local function list_fields(row)
  local names = {}
  for name in unordered(row) do
    names[#names + 1] = '"' .. name .. '"'
  end
  table.sort(names)
  return #names > 0 and table.concat(names, ", ") or "no field"
end

---Adds a row's tokens. Fields that belong to no kind of row, such as an id, are ignored.
---@param row table
---@return boolean is_text
function Encoder:add(row)
  if row.prompt ~= nil and row.completion ~= nil then
    if type(row.prompt) == "string" and type(row.completion) ~= "table" then
      add_completion(self, row.prompt, row.completion)
    elseif type(row.prompt) == "table" and type(row.completion) == "table" then
      add_chat(self, row, "prompt", "completion")
    else
      fail('"prompt" and "completion" must both be strings, or both be lists of messages')
    end
  elseif row.messages ~= nil then
    add_chat(self, row, nil, "messages")
  elseif row.text ~= nil then
    add_text(self, row.text)
    return true
  else
    fail('a row needs "messages", or "prompt" and "completion", or "text", but this one has %s', list_fields(row))
  end
  return false
end

return rows
