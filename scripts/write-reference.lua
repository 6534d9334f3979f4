-- Prints docs/reference.md. `make reference` runs this.

local reference = require "dtlua.reference"

local OPENING = [[
# Reference

`make reference` writes this page from the annotations in the source, and `help(x)` in the [REPL](repl.md) shows the
same text. Arguments in [brackets] may be left out. Dims, indices, ids, ranks and mesh axes count from 0.
]]
local OPS = "Each of these is both `dt.op(x, ...)` and `x:op(...)`."
local WORDS = { returns = "Returns", also = "Also" }

local sections, by_name = {}, {}
for _, entry in ipairs(reference.entries()) do
  if not by_name[entry.section] then
    by_name[entry.section] = { name = entry.section }
    table.insert(sections, by_name[entry.section])
  end
  table.insert(by_name[entry.section], entry)
end

local links = {}
for i, section in ipairs(sections) do
  links[i] = ("[%s](#%s)"):format(section.name, (section.name:lower():gsub("%.", "")))
end
io.write(OPENING, "\n", table.concat(links, " ·\n"), "\n")

for _, section in ipairs(sections) do
  io.write("\n## ", section.name, "\n", section.name == "Ops" and "\n" .. OPS .. "\n" or "")
  for _, entry in ipairs(section) do
    io.write(entry.name == section.name and "" or "\n### `" .. entry.signature .. "`\n", "\n", entry.text, "\n")
    for i, item in ipairs(entry.details) do
      io.write(i == 1 and "\n" or "", ("  "):rep(item.depth - 1), "- ", WORDS[item.name]
        or "`" .. item.name .. "`:", " `", item.type, "`", item.text == "" and "" or " " .. item.text, "\n")
    end
  end
end
