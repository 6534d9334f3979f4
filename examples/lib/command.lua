-- An example's command line and output. Every rank calls these functions, and the first one writes.

local dt = require "dtlua"

local command = {}

local script = arg and arg[0]:match("[^/]*$")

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
  command.exit(2, io.stderr, ("%s: %s\nSee %s --help.\n"):format(script, format:format(...), script))
end

---A new parser of the argparse library, for `command.option` and `command.parse`.
function command.parser(usage)
  local found, argparse = pcall(require, "argparse")
  if not found then
    command.exit(1, io.stderr, script .. " needs argparse: apt install lua-argparse, or luarocks install argparse\n")
  end
  local parser = argparse(script):usage(("usage: dtlua [-n RANKS] %s %s"):format(script, usage))
  return parser:help_description_margin(28):add_help {
    action = function() command.exit(0, io.stdout, parser:get_help() .. "\n") end,
  }
end

-- argparse takes any word that starts with a dash for an option. `command.parse` puts this before those that cannot
-- be one, such as "-1" or a prompt, and `command.text` takes it off.
local ESCAPE = "\0"

function command.text(word)
  return word:sub(1, 1) == ESCAPE and word:sub(2) or word
end

-- By the word that stands for a value in the help: what the value must be, and a test of it as a number.
local NUMBERS = {
  N = {"a whole number from 1", function(x) return x >= 1 and x % 1 == 0 and x <= 2 ^ 53 end},
  WHOLE = {"a whole number from 0", function(x) return x >= 0 and x % 1 == 0 and x <= 2 ^ 53 end},
  RATE = {"a positive number", function(x) return x > 0 and x < math.huge end},
  P = {"a number from 0 to below 1", function(x) return x >= 0 and x < 1 end},
}

---Adds an option. `value` is a list of choices, or the word that stands for the value in the help.
function command.option(parser, name, value, description, default)
  local option, kind = parser:option(name, description, default), NUMBERS[value]
  if type(value) == "table" then return option:choices(value) end
  return option:argname(value):convert(function(word)
    local text = command.text(word)
    local number = tonumber(text)
    if not kind then return text end
    return number and kind[2](number) and number or command.refuse("%s needs %s, got %q", name, kind[1], text)
  end)
end

---Reads the script's arguments. `--batch-size` gives the field `batch_size`.
function command.parse(parser)
  local words = {}
  for i, word in ipairs(arg) do
    local is_option = word == "-h" or word:find("^%-%-[^%s=]*$") or word:find("^%-%-[^%s=]+=")
    words[i] = word:find("^%-") and not is_option and ESCAPE .. word or word
  end
  local ok, result = parser:pparse(words)
  return ok and result or command.refuse("%s", (result:gsub("\n", ". ")))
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
