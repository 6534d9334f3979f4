-- Fills in the man page's template from the text of --help, so that the two cannot drift apart.
--
--     bin/dtlua --help | luajit scripts/make-man-page.lua docs/dtlua.1.in VERSION

local template, version = ...

local function escape(text)
  return "\\&" .. text:gsub("\\", "\\e"):gsub("%-", "\\-"):gsub("`(.-)`", "\\fB%1\\fR")
end

local function describe_option(flag, rest)
  local value, help = rest:match "^ (%u+) +(.*)$"
  help = help or rest:match "^ *(.*)$"
  local heading = "\\fB" .. escape(flag) .. "\\fR" .. (value and " \\fI" .. value .. "\\fR" or "")
  return ".TP\n" .. heading .. "\n" .. escape(help):gsub(" +(DTLUA_[%u_]+)$", " [\\fB%1\\fR]")
end

local synopsis, options = {}, {}
for line in io.lines() do
  local usage = line:match "^Usage: dtlua(.*)$" or line:match "^ +dtlua(.*)$"
  local flag, rest = line:match "^  (%-%S+)(.*)$"
  if usage then
    table.insert(synopsis, "\\fBdtlua\\fR" .. escape(usage))
  elseif flag then
    table.insert(options, describe_option(flag, rest))
  elseif line ~= "" then
    table.insert(options, ".PP\n" .. escape(line))
  end
end
assert(#synopsis > 0 and #options > 0, "the input is not the text of dtlua --help")

local file = assert(io.open(template))
io.write((file:read("*a"):gsub("@(%u+)@", {
  VERSION = version,
  SYNOPSIS = table.concat(synopsis, "\n.br\n"),
  OPTIONS = table.concat(options, "\n"):gsub("^%.PP\n", ""),
})))
