-- An example's command line and output. Every rank calls these functions, and the first one writes.

local dt = require "dtlua"

local command = {}

function command.write(stream, text)
  if dt.rank() == 0 then
    stream:write(text)
    stream:flush()
  end
end

function command.exit(status, stream, text)
  command.write(stream, text)
  dt.barrier() -- so that no rank ends the job before the text is out
  os.exit(status)
end

---Ends the job for bad usage.
function command.refuse(format, ...)
  local script = arg[0]:match("[^/]*$")
  command.exit(2, io.stderr, ("%s: %s\nSee %s --help.\n"):format(script, format:format(...), script))
end

-- By the word that stands for a value in the usage text: what the value must be, and a test of it as a number.
local NUMBERS = {
  N = {"a whole number from 1", function(x) return x >= 1 and x % 1 == 0 and x <= 2 ^ 53 end},
  WHOLE = {"a whole number from 0", function(x) return x >= 0 and x % 1 == 0 and x <= 2 ^ 53 end},
  RATE = {"a positive number", function(x) return x > 0 and x < math.huge end},
  P = {"a number from 0 to below 1", function(x) return x >= 0 and x < 1 end},
}

local function convert(flag, text)
  local kind = NUMBERS[flag.word]
  if kind then
    local number = tonumber(text)
    return number and kind[2](number) and number or command.refuse("--%s needs %s, got %q", flag.name, kind[1], text)
  end
  if flag.word:find("|") and (text:find("|") or not ("|" .. flag.word .. "|"):find("|" .. text .. "|", 1, true)) then
    command.refuse("--%s must be one of %s, got %q", flag.name, flag.word:gsub("|", ", "), text)
  end
  return text
end

---Reads the script's arguments as its usage text describes them, in lines such as
---
---      --batch-size N   sequences in a step (default 16)
---
---which gives the field `batch_size`. A flag with no word after it is a switch, and `a|b` lists choices.
function command.parse(usage)
  local flags, options = {}, {}
  for name, word, help in usage:gmatch("\n  %-%-(%S+) ?(%S*) +([^\n]*)") do
    local flag, default = {name = name, word = word, field = name:gsub("-", "_")}, help:match("%(default (%S+)%)$")
    flags[name], options[flag.field] = flag, default and convert(flag, default)
  end
  local i = 1
  while arg[i] do
    if arg[i] == "--help" or arg[i] == "-h" then command.exit(0, io.stdout, usage) end
    local name, value = arg[i]:match("^%-%-([^=]+)=(.*)$")
    local flag = flags[name or arg[i]:match("^%-%-(.+)$")] or command.refuse("unknown option %q", arg[i])
    if flag.word == "" then
      options[flag.field] = not value or command.refuse("--%s takes no value", flag.name)
    else
      if not value then i = i + 1 end
      options[flag.field] = convert(flag, value or arg[i] or command.refuse("--%s needs a value", flag.name))
    end
    i = i + 1
  end
  return options
end

---The mesh with these axes that a text such as "dp=2,tp=2" describes. Axes that it leaves out have size 1.
---With no text, all ranks lie along the first axis.
function command.mesh(text, axes)
  text = text or axes[1] .. "=" .. dt.world_size()
  local positions, shape, ranks = {}, {}, 1
  for position, axis in ipairs(axes) do
    positions[axis], shape[position] = position, 1
  end
  for item in (text .. ","):gmatch("(.-),") do
    local axis, size = item:match("^%s*(%a+)=([1-9]%d*)%s*$")
    if not positions[axis] then
      command.refuse("--mesh needs sizes for some of the axes %s, each once, as in %s=2,%s=2; got %q",
        table.concat(axes, ", "), axes[1], axes[2], text)
    end
    shape[positions[axis]], positions[axis], ranks = tonumber(size), nil, ranks * tonumber(size)
  end
  if ranks ~= dt.world_size() then
    command.refuse("--mesh %s needs %.0f rank%s, but the job has %d; start it with dtlua -n %.0f", text, ranks,
      ranks == 1 and "" or "s", dt.world_size(), ranks)
  end
  return dt.mesh(shape, {names = axes})
end

return command
