-- Chooses the chat format that a tokenizer's chat_template stands for: a published template, a name or a function.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local formats = require "dtlua.models.chat.formats"
local templates = require "dtlua.models.chat.templates"
local Writer = require "dtlua.models.chat.writer"

local choice = {}

local WAY_OUT = ("set chat_template, or --chat-template of a command, to a Lua function or to the name of a format "
  .. "(%s); see docs/chat-formats.md"):format(table.concat(formats.names, ", "))

---@class dt.ChosenChatFormat
---@field template string|function
---@field write dt.ChatFormat
---@field is_own boolean whether it is the user's function
---@field default_system? string
---@field ending string of the assistant's turn, without white space
local Format = {}
Format.__index = Format

local fail = errors.fail

---@param tokenizer table
---@param messages dt.Message[] each with a string for its content
---@param options table
---@return dt.ChatWriter
function Format:run(tokenizer, messages, options)
  local out = Writer.new(tokenizer)
  options.default_system = self.default_system
  self.write(out, messages, options)
  return out
end

local QUESTION, ANSWER = "question7", "answer7"

---Tries a format on a short conversation, which also shows the mistakes that would be silent in training.
local function find_ending(format, tokenizer)
  local messages = { { role = "user", content = QUESTION }, { role = "assistant", content = ANSWER } }
  local pieces, last = format:run(tokenizer, messages, {}).pieces, nil
  if #pieces == 0 then
    fail("the chat format wrote nothing; it gets (out, messages, options), and writes with out:turn and out:markup")
  end
  for _, piece in ipairs(pieces) do
    if not piece.literal and (piece.text:find(QUESTION, 1, true) or piece.text:find(ANSWER, 1, true)) then
      fail("the chat format writes a message's content as markup, where special tokens in it would take effect; "
        .. "write it with out:turn or out:content")
    end
    last = piece.marked and piece or last
  end
  if not last or last.literal then
    fail("the chat format writes nothing to end the assistant's turn; %s", format.is_own
      and "give out:turn an ending, such as out.eos_token" or "set eos_token in the tokenizer_config.json")
  end
  return last.text:match "^%s*(%S.-)%s*$" or last.text
end

local function is_jinja(template)
  return template:find "{[{%%]" ~= nil
end

local function find_named(tokenizer, name)
  local format = formats.by_name[name]
  if not format then fail('there is no chat format "%s"%s; %s', name, errors.suggest(name, formats.names), WAY_OUT) end
  for _, token in ipairs(format.tokens or {}) do
    if not tokenizer:token_to_id(token) then
      fail('the chat format "%s" needs the token %s, which this tokenizer lacks; "zephyr" needs only an end token',
        name, token)
    end
  end
  return format
end

---@return dt.ChatFormat
---@return string? default_system
local function find_function(tokenizer, template)
  local model = tokenizer.name_or_path or "this tokenizer"
  if type(template) == "function" then
    return template
  elseif template == nil then
    fail("%s has no chat template, so it is probably a base model, which only continues texts. Use its "
      .. "instruction-tuned version, or %s", model, WAY_OUT)
  elseif type(template) ~= "string" then
    fail("chat_template must be a string or a function, not %s", checks.describe(template))
  elseif not is_jinja(template) then
    return find_named(tokenizer, template).write
  end
  local name, default_system = templates.recognise(template)
  if not formats.by_name[name] then fail("the chat template of %s is not one that dtlua knows; %s", model, WAY_OUT) end
  return formats.by_name[name].write, default_system
end

local chosen = setmetatable({}, { __mode = "k" }) -- for each tokenizer, the format of its latest template

---@param tokenizer table
---@return dt.ChosenChatFormat
function choice.of(tokenizer)
  local template, format = tokenizer.chat_template, chosen[tokenizer]
  if not format or format.template ~= template then
    format = setmetatable({ template = template, is_own = type(template) == "function" }, Format)
    format.write, format.default_system = find_function(tokenizer, template)
    format.ending = find_ending(format, tokenizer)
    chosen[tokenizer] = format
  end
  return format
end

---The Jinja that a tokenizer saves. A format's name becomes a template from which dtlua gets that format again.
---A name or a function may stand in for a published template that dtlua does not know, which is then kept. One that is
---known to write another format is not, since the model would be prompted otherwise than it was trained.
---@param tokenizer table
---@param published? string the template that the tokenizer came with
---@return string?
function choice.template_to_save(tokenizer, published)
  local template = tokenizer.chat_template
  if not template or type(template) == "string" and is_jinja(template) then return template end
  local name, known = type(template) == "string" and template, published and templates.recognise(published)
  local saved = (not known or known == name) and published
    or ("{{ raise_exception('this model needs %s') }}"):format(name and "the chat template of " .. name
      or "its own chat format, which is a Lua function")
  return name and templates.label(find_named(tokenizer, name).jinja or saved, name) or saved
end

return choice
