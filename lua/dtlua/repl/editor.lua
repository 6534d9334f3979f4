-- Reading lines from the terminal with libedit: editing, history, completion and pasted text.

local ffi = require "ffi"
local is_special_file = require "dtlua.base.is_special_file"
local posix = require "dtlua.repl.posix"
local sys = require "dtlua.base.sys"
local system = require "dtlua.cli.system"
local terminal = require "dtlua.base.terminal"
local unordered = require "dtlua.base.unordered"

ffi.cdef [[
  typedef struct { const char *buffer, *cursor, *lastchar; } dtlua_line_info;
  typedef struct { int number; const char *text; } dtlua_history_event;
  void *el_init(const char *, void *, void *, void *);
  int el_set(void *, int, ...);
  int el_source(void *, const char *);
  const char *el_gets(void *, int *);
  const dtlua_line_info *el_line(void *);
  int el_insertstr(void *, const char *);
  void el_resize(void *);
  void *history_init(void);
  int history(void *, dtlua_history_event *, int, ...);
]]

local EL_PROMPT, EL_EDITOR, EL_BIND, EL_ADDFN, EL_HIST, EL_GETCFN, EL_PREP_TERM, EL_REFRESH = 0, 2, 4, 9, 10, 13, 16, 20
local H_SETSIZE, H_ENTER, H_LOAD, H_SAVE, H_SETUNIQUE = 1, 10, 17, 18, 20
local CC_REFRESH, CC_REDISPLAY, CC_REFRESH_BEEP, LC_CTYPE = 4, 8, 9, 0
local PASTE_ON, PASTE_OFF, PASTE_START, PASTE_END = "\27[?2004h", "\27[?2004l", "\27[200~", "\27[201~"
local HISTORY_SIZE, MOST_CHOICES, INDENT = 1000, 200, "  "
local BINDINGS = {
  ["^I"] = "dtlua-complete", ["^R"] = "em-inc-search-prev", ["^W"] = "ed-delete-prev-word",
  ["\\e[3~"] = "ed-delete-next-char", ["\\e[1;5C"] = "em-next-word", ["\\e[1;5D"] = "ed-prev-word",
}

---@class dtlua.repl.Editor: dtlua.repl.Input
---@field job dtlua.repl.Job
---@field library any
---@field state any libedit's
---@field past any its history
---@field history_file? string
---@field typed string bytes that libedit has not had yet
---@field pasted integer how many of those, from the first, were pasted
---@field prompt string
---@field interrupted boolean
local Editor = {}
Editor.__index = Editor

local function int(number)
  return ffi.new("int", number)
end

function Editor:history(action, argument)
  self.library.history(self.past, ffi.new "dtlua_history_event", action, argument)
end

---Terminals that know the mode put marks round pasted text.
local function mark_pastes(on)
  if os.getenv "TERM" ~= "dumb" then
    io.stdout:write(on and PASTE_ON or PASTE_OFF)
    io.stdout:flush()
  end
end

function Editor:take_terminal(on)
  mark_pastes(on)
  self.library.el_set(self.state, EL_PREP_TERM, int(on and 1 or 0))
end

---@return boolean more false at the end of the input, or after Ctrl-C
function Editor:read_more()
  local bytes, signal = self.job:read_input()
  self.typed = self.typed .. (bytes or "")
  if signal == posix.SIGINT then
    self.interrupted = true
  elseif signal == posix.SIGWINCH then
    self.library.el_resize(self.state)
  elseif signal == posix.SIGTSTP then
    self:take_terminal(false)
    self.job:suspend()
    self:take_terminal(true)
    self.library.el_set(self.state, EL_REFRESH)
  end
  return bytes ~= nil and not self.interrupted
end

---Replaces a paste at the start of the input with its text, in which no character is a command.
function Editor:unwrap_paste()
  while not self.typed:find(PASTE_END, 1, true) do
    if not self:read_more() then return false end
  end
  local first, last = self.typed:find(PASTE_END, 1, true)
  local text = self.typed:sub(#PASTE_START + 1, first - 1):gsub("\r\n?", "\n"):gsub("\t", INDENT)
  text = text:gsub("[%z\1-\9\11-\31\127]", "")
  self.typed, self.pasted = text .. self.typed:sub(last + 1), #text
  return true
end

---@return integer? code the next character
function Editor:next_character()
  while true do
    local lead = self.typed:byte() or 0
    local size = lead < 0xC0 and 1 or lead < 0xE0 and 2 or lead < 0xF0 and 3 or 4
    if self.typed:sub(1, #PASTE_START) == PASTE_START then
      if not self:unwrap_paste() then return nil end
    elseif #self.typed >= size then
      local code = size == 1 and lead or lead % 2 ^ (7 - size)
      for i = 2, size do
        code = code * 64 + self.typed:byte(i) % 64
      end
      self.typed, self.pasted = self.typed:sub(size + 1), math.max(self.pasted - size, 0)
      return code
    elseif not self:read_more() then
      return nil
    end
  end
end

local function in_columns(names)
  local width = 0
  for _, name in ipairs(names) do
    width = math.max(width, #name + 2)
  end
  local shown = math.min(#names, MOST_CHOICES)
  local height, lines = math.ceil(shown / math.max(math.floor(terminal.columns() / width), 1)), {}
  for i = 1, shown do
    local row = (i - 1) % height + 1
    lines[row] = (lines[row] or "") .. names[i] .. (i + height <= shown and (" "):rep(width - #names[i]) or "\n")
  end
  return table.concat(lines) .. (shown < #names and ("and %d more\n"):format(#names - shown) or "")
end

function Editor:complete(choices_for)
  local line = self.library.el_line(self.state)
  local before = ffi.string(line.buffer, line.cursor - line.buffer)
  if not before:find "[^ ]" then
    self.library.el_insertstr(self.state, INDENT)
    return CC_REFRESH
  end
  local names, begun = choices_for(before), #before:match "[%w_]*$"
  if #names == 0 then return CC_REFRESH_BEEP end
  local common = names[1]
  while names[#names]:sub(1, #common) ~= common do
    common = common:sub(1, -2)
  end
  if #common > begun or #names == 1 then
    self.library.el_insertstr(self.state, common:sub(begun + 1))
    return CC_REFRESH
  end
  self.job:write("\n" .. in_columns(names))
  return CC_REDISPLAY
end

---@param prompt string
---@return string? line nil at the end of the input, or with `interrupted`
---@return boolean? interrupted
function Editor:read(prompt)
  self.job:end_line()
  self.prompt, self.interrupted = prompt, false
  self:take_terminal(true)
  local line = self.library.el_gets(self.state, ffi.new "int[1]")
  self:take_terminal(false)
  if line == nil or self.interrupted then
    self.typed, self.pasted = "", 0
    self.job:write(self.interrupted and "^C\n" or "\n")
    return nil, self.interrupted
  end
  return (ffi.string(line):gsub("\n$", ""))
end

function Editor:is_pasting()
  return self.pasted > 0
end

function Editor:remember(text)
  self:history(H_ENTER, text)
  if self.history_file then self:history(H_SAVE, self.history_file) end
end

function Editor:configure(choices_for)
  local library, state = self.library, self.state
  library.el_set(state, EL_EDITOR, "emacs")
  library.el_set(state, EL_HIST, ffi.cast("void *", library.history), self.past)
  library.el_set(state, EL_PROMPT, ffi.cast("const char *(*)(void *)", function() return self.prompt end))
  library.el_set(state, EL_GETCFN, ffi.cast("int (*)(void *, int32_t *)", function(_, place)
    local code = self:next_character()
    place[0] = code or 0
    return code and 1 or 0
  end))
  library.el_set(state, EL_ADDFN, BINDINGS["^I"], "complete a name",
    ffi.cast("unsigned char (*)(void *, int)", function() return self:complete(choices_for) end))
  for keys, command in unordered(BINDINGS) do
    library.el_set(state, EL_BIND, keys, command, nil)
  end
  library.el_source(state, nil)
  self:history(H_SETSIZE, int(HISTORY_SIZE))
  self:history(H_SETUNIQUE, int(1))
  if self.history_file then self:history(H_LOAD, self.history_file) end
end

local function load_library()
  for _, name in ipairs { "libedit.so.2", "libedit.so.0", "libedit.so" } do
    local loaded, library = pcall(ffi.load, name)
    if loaded then return library end
  end
end

---@param job dtlua.repl.Job
---@param choices_for fun(before: string): string[] the sorted names that could end the text before the cursor
---@return dtlua.repl.Editor? editor nil without libedit
local function open(job, choices_for)
  local library = load_library()
  if not library then return nil end
  if sys.setlocale(LC_CTYPE, "C.UTF-8") == nil then sys.setlocale(LC_CTYPE, "") end
  local home = system.getenv "HOME"
  local file = system.getenv "DTLUA_HISTORY" or (home and home .. "/.dtlua_history")
  local editor = setmetatable({
    job = job, library = library, typed = "", pasted = 0, past = library.history_init(),
    state = library.el_init("dtlua", sys.stdin, sys.stdout, sys.stderr),
    -- libedit sets the mode of what it saves to, and as root would so take /dev/null from all other users.
    history_file = file and not is_special_file(file) and file or nil,
  }, Editor)
  editor:configure(choices_for)
  job.before_exit = function() editor:take_terminal(false) end
  return editor
end

return { open = open }
