-- `help(x)` and `:help`.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local terminal = require "dtlua.base.terminal"

local INTRODUCTION = [[
Every line runs on all ranks. Results that are equal print once, and the others by rank.
`_` is the last result, and a `;` at the end of a line hides it. Top-level locals last.

  help(dt.local_map)   the reference for a function, a class, an object or a name
  help(dt.nn)          what a table holds
  :sharding x          draw which rank holds which part of x
  :piece [RANK] x      the piece of x that one rank holds, or that each does
  :comm                what the last line communicated
  :rescue model, opt   make variables usable again after an error left the ranks at different steps
  :quit                leave, as Ctrl-D does

Tab completes, and Ctrl-R searches the history. Ctrl-C stops all ranks at the same op.]]

local function wrap(text, width)
  return (text:gsub("[^\n]+", function(line)
    local margin = line:match "^ *"
    local column = #margin
    margin = margin == "" and "" or margin .. "    "
    return line:gsub("( ?)(%S+)", function(space, word)
      column = column + #space + #word
      if column <= width or space == "" then return nil end
      column = #margin + #word
      return "\n" .. margin .. word
    end)
  end))
end

local function entry_text(entry)
  local lines = { terminal.paint("1", entry.signature), entry.text }
  for _, item in ipairs(entry.details) do
    lines[#lines + 1] = ("%s%s: %s%s"):format(("  "):rep(item.depth), item.name, item.type,
      item.text ~= "" and "  " .. item.text or "")
  end
  if entry.members then
    lines[#lines + 1] = "\n" .. table.concat(entry.members, ", ")
  end
  return wrap(table.concat(lines, "\n"), math.min(terminal.columns(), 120) - 1)
end

---@param ... any a function, a class, an object or a name; or nothing
---@return string
return function(...)
  if select("#", ...) == 0 then return INTRODUCTION end
  local reference, subject, texts = require "dtlua.reference", ..., {}
  for i, entry in ipairs(reference.find(subject)) do
    texts[i] = entry_text(entry)
  end
  if #texts > 0 then return table.concat(texts, "\n\n") end
  local described = type(subject) == "function" and reference.describe(subject)
  if described then return entry_text(described) end
  local hint = type(subject) == "string" and errors.suggest(subject:match "[^.:]*$", reference.names()) or ""
  errors.raise("help", "there is no reference text for %s%s; help(dt) lists the names", checks.describe(subject), hint)
  return ""
end
