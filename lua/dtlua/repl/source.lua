-- The text that is typed at the prompt: where a statement ends, and keeping its top-level locals.

local source = { CHUNK_NAME = "=stdin" }

local function set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

source.KEYWORDS = set_of [[and break do else elseif end false for function goto if in local nil not or repeat return
  then true until while]]
local OPENS, CLOSES = set_of "function do if repeat ( [ {", set_of "end until ) ] }"
local ENDS_VALUE = set_of "name literal nil true false end ... ) ] }"
local CONTINUES_VALUE = set_of "and or literal ( [ { . : , = + - * / % ^ .. < > ~"

---@param text string
---@return boolean
function source.is_expression(text)
  return text:find "%S" ~= nil and loadstring("return " .. text) ~= nil and loadstring("f(" .. text .. "\n)") ~= nil
end

---@param text string
---@return "complete"|"unfinished"|"wrong" state
---@return string? problem
function source.check(text)
  local chunk, problem = loadstring(text, source.CHUNK_NAME)
  if chunk or source.is_expression(text) then return "complete" end
  local expression, other = loadstring("return " .. text, source.CHUNK_NAME)
  if expression then return "wrong", problem end
  ---@cast problem string
  for _, message in ipairs { problem, other } do
    if message:find "'<eof>'$" then return "unfinished", message end
  end
  -- For "1 + * 2" or "x.y )", the parser's view of it as an expression is the useful one.
  return "wrong", (problem:find "'=' expected" or text:find "^%s*[%d\"'{#-]") and other or problem
end

---The position after the string or comment that starts at `at`, if one does.
local function skip_quoted(text, at)
  local level = text:match("^%[(=*)%[", at) or text:match("^%-%-%[(=*)%[", at)
  if level then
    return select(2, text:find("]" .. level .. "]", at, true)) + 1
  end
  local quote = text:match("^[\"']", at)
  if not quote then
    return text:match("^%-%-[^\n]*()", at)
  end
  repeat
    at = text:find("[\\" .. quote .. "]", at + (text:sub(at, at) == "\\" and 2 or 1))
  until text:sub(at, at) == quote
  return at + 1
end

---The tokens of a text that compiles. Operators of two characters, except "..", come as two.
---@return {kind: string, text: string, last: integer}[]
local function tokens_of(text)
  local tokens, at = {}, text:find "%S"
  while at do
    local after, kind = skip_quoted(text, at), "literal"
    if not after then
      local number = text:match("^%.?%d[%w.]*", at)
      local word = number or text:match("^[%w_\128-\255]+", at) or text:match("^%.+", at) or text:match("^::", at)
        or text:sub(at, at)
      after = at + #word
      kind = number and "literal" or word:find "^[%a_\128-\255]" and not source.KEYWORDS[word] and "name" or word
    end
    if not text:find("^%-%-", at) then
      tokens[#tokens + 1] = { kind = kind, text = text:sub(at, after - 1), last = after - 1 }
    end
    at = text:find("%S", after)
  end
  return tokens
end

local function depth_change(token)
  return OPENS[token.kind] and 1 or CLOSES[token.kind] and -1 or 0
end

---Reads the `local` statement whose second token is at `index`.
---@return string[] names
---@return integer index of its last token
local function read_local(tokens, index)
  local is_function = tokens[index].kind == "function"
  local names = { tokens[is_function and index + 1 or index].text }
  if not is_function then
    while tokens[index + 1].kind == "," do
      names[#names + 1], index = tokens[index + 2].text, index + 2
    end
    if tokens[index + 1].kind ~= "=" then return names, index end
    index = index + 1
  end
  local depth = depth_change(tokens[index])
  while depth > 0 or not ENDS_VALUE[tokens[index].kind]
    or (not is_function and CONTINUES_VALUE[tokens[index + 1].kind]) do
    index = index + 1
    depth = depth + depth_change(tokens[index])
  end
  return names, index
end

local KEEP = ' do __keep("NAME", function() return NAME end, function(__value) NAME = __value end) end '

---Adds a call of `__keep(name, get, set)` after each top-level local. They stay true locals, so the text means
---what it would in a script, and its lines keep their numbers.
---@param text string which compiles
---@return string
function source.keeping_locals(text)
  local tokens, parts, copied = tokens_of(text), {}, 0
  tokens[#tokens + 1] = { kind = "<eof>", text = "", last = #text }
  local index, depth = 1, 0
  while tokens[index] do
    if depth == 0 and tokens[index].kind == "local" then
      local names
      names, index = read_local(tokens, index + 1)
      parts[#parts + 1], copied = text:sub(copied + 1, tokens[index].last), tokens[index].last
      for _, name in ipairs(names) do
        parts[#parts + 1] = KEEP:gsub("NAME", name)
      end
    else
      depth = depth + depth_change(tokens[index])
    end
    index = index + 1
  end
  return table.concat(parts) .. text:sub(copied + 1)
end

---@param line string
---@return string? name
---@return string? argument
function source.command(line)
  return line:match "^:(%a+)%f[%s%z]%s*(.-)%s*$"
end

---Whether lines that cannot stand alone go on from a statement, as ":relu()" or "+ b" does.
local function goes_on(statement, lines, index)
  while lines[index] and (not lines[index]:find "%S" or lines[index]:find "^%s*%-%-") do
    index = index + 1
  end
  local line = lines[index]
  return line and not source.command(line) and (source.check(line) == "wrong" or line:find "^%s+%-")
    and source.check(statement .. "\n" .. line) ~= "wrong"
end

---Cuts lines into statements and commands.
---@param lines string[]
---@return string[] statements
---@return string? unfinished the last, if it needs more lines
function source.split(lines)
  local statements, text = {}, nil
  for index, line in ipairs(lines) do
    text = text and text .. "\n" .. line or line
    local state = source.command(text) and "command" or source.check(text)
    if state ~= "unfinished" and not (state == "complete" and goes_on(text, lines, index + 1)) then
      statements[#statements + 1], text = text:find "%S" and text or nil, nil
    end
  end
  return statements, text
end

return source
