-- Turns a conversation into tokens, in the format of a tokenizer's chat template. See docs/chat-formats.md.

local checks = require "dtlua.base.checks"
local choice = require "dtlua.models.chat.choice"
local errors = require "dtlua.base.errors"
local next = require "dtlua.base.next"
local shallow_copy = require "dtlua.base.shallow_copy"
local utf8 = require "dtlua.models.utf8"

local chat = {}

local OP = "apply_chat_template"
local OPTIONS = { "add_generation_prompt", "tokenize", "return_assistant_tokens_mask", "enable_thinking", "date_string",
  "tools", "documents" }
local ROLES = { system = true, user = true, assistant = true }
local TOOL_FIELDS = { "tool_calls", "function_call", "tools" }

---@class dt.Message
---@field role string
---@field content string|{type: "text", text: string}[]
---@field reasoning_content? string for Qwen3
---@field weight? 0|1 an assistant's message with the weight 0 is left out of the mask

---@class dt.ChatOptions
---@field add_generation_prompt? boolean whether to end with the header of the assistant's next turn
---@field tokenize? boolean false gives the text
---@field return_assistant_tokens_mask? boolean
---@field enable_thinking? boolean for Qwen3
---@field date_string? string for Llama 3.1 to 3.3

---@alias dt.ChatFormat fun(out: dt.ChatWriter, messages: dt.Message[], options: table)

local fail = errors.fail

local function has_entries(value)
  return value and (type(value) ~= "table" or next(value) ~= nil)
end

local function check_text(number, what, text)
  if type(text) ~= "string" then
    fail("the %s of message %d must be a string, not %s", what, number, checks.describe(text))
  elseif not utf8.is_valid(text) then
    fail("the %s of message %d is not valid UTF-8", what, number)
  end
  return text
end

local function join_parts(number, content)
  if type(content) ~= "table" then return check_text(number, "content", content) end
  if #content == 0 and next(content) then fail("the content of message %d must be a string or a list", number) end
  local texts = {}
  for i = 1, table.maxn(content) do
    local part = content[i]
    if type(part) ~= "table" or part.type ~= "text" then
      fail('part %d of message %d is %s, but only parts with the type "text" are supported', i, number,
        type(part) == "table" and "of the type " .. tostring(part.type) or checks.describe(part))
    end
    texts[i] = check_text(number, "text", part.text)
  end
  return table.concat(texts)
end

---A copy of a message, with a string for its content. A user's own format may have any roles and fields.
local function prepare_message(number, message, is_own_format)
  if type(message) ~= "table" or type(message.role) ~= "string" then
    fail('message %d must have a role and a content, as in {role = "user", content = "Hello"}', number)
  elseif not ROLES[message.role] and not (is_own_format and message.role:find "^[%a_]+$") then
    fail('message %d has the role "%s", but the roles are system, user and assistant', number, message.role)
  elseif message.weight ~= nil and message.weight ~= 0 and message.weight ~= 1 then
    fail("the weight of message %d must be 0 or 1, not %s", number, checks.describe(message.weight))
  end
  for _, field in ipairs(TOOL_FIELDS) do
    if has_entries(message[field]) and not is_own_format then
      fail("message %d has %s, which the built-in chat formats cannot write; put them in its content", number, field)
    end
  end
  if message.reasoning_content ~= nil then check_text(number, "reasoning_content", message.reasoning_content) end
  local copy = shallow_copy(message)
  copy.content = join_parts(number, message.content)
  return copy
end

local function render(tokenizer, messages, options, is_training)
  local format = choice.of(tokenizer)
  if type(messages) ~= "table" or #messages == 0 then
    fail('needs a list of one or more messages, such as {{role = "user", content = "Hello"}}')
  end
  for _, name in ipairs { "tools", "documents" } do
    if has_entries(options[name]) and not format.is_own then
      fail("the built-in chat formats cannot write %s; describe them in the system message", name)
    end
  end
  for _, name in ipairs { "add_generation_prompt", "tokenize", "return_assistant_tokens_mask", "enable_thinking" } do
    if options[name] ~= nil and type(options[name]) ~= "boolean" then
      fail("%s must be true or false, not %s", name, checks.describe(options[name]))
    end
  end
  if options.date_string ~= nil and type(options.date_string) ~= "string" then
    fail("date_string must be a string, not %s", checks.describe(options.date_string))
  end
  local prepared = {}
  for i = 1, table.maxn(messages) do
    prepared[i] = prepare_message(i, messages[i], format.is_own)
  end
  local settings = shallow_copy(options)
  settings.is_training = is_training
  return format:run(tokenizer, prepared, settings)
end

---What `tokenizer:apply_chat_template` does.
---@param tokenizer table
---@param messages dt.Message[]
---@param options? dt.ChatOptions
---@return integer[]|string ids or the text, with `tokenize = false`
---@return integer[]? mask 1 for the tokens of the assistant's turns and 0 for the others, if it was asked for
function chat.apply(tokenizer, messages, options)
  options = checks.options(OP, options, OPTIONS)
  local ok, out = pcall(render, tokenizer, messages, options)
  if not ok then errors.raise(OP, "%s", tostring(out)) end
  if options.tokenize == false then
    if options.return_assistant_tokens_mask then errors.raise(OP, "a mask needs tokenize = true") end
    return out:text()
  end
  local ids, marks = tokenizer:encode_pieces(out.pieces)
  if not options.return_assistant_tokens_mask then return ids end
  local mask = {}
  for i = 1, #ids do
    mask[i] = marks[i] and 1 or 0
  end
  return ids, mask
end

---The tokens of a conversation to learn from. Errors name no line, as the caller knows the one in the data.
---@param tokenizer table
---@param messages dt.Message[]
---@param options dt.ChatOptions
---@return integer[] ids
---@return boolean[] is_learned
---@return string skipped the bytes that the tokenizer has no token for
function chat.encode_for_training(tokenizer, messages, options)
  return tokenizer:encode_pieces(render(tokenizer, messages, options, true).pieces)
end

---The ids that end the assistant's turn: the format's own, and then the tokenizer's end token if that is another.
---This is an error if the tokenizer cannot chat, so a program can call it before it loads the weights.
---@param tokenizer table
---@return integer[] ids
---@return string? text what ends a turn, if the tokenizer has no single token for it
function chat.stop_tokens(tokenizer)
  local ending, eos = choice.of(tokenizer).ending, tokenizer.eos_token_id
  local id = tokenizer:token_to_id(ending)
  return id and id ~= eos and { id, eos } or { eos }, not id and ending or nil
end

return chat
