-- The benchmark's command line.

local models = require "models"

local USAGE = [[
usage: make bench BENCH='options', or luajit bench/run.lua [options]

  --device D    cpu or cuda (default: cuda if dtlua finds a GPU)
  --small       with cuda, tiny sizes, which only show that the benchmark runs
  --rows A,B    only the rows whose names contain one of these, such as 8x8, 4KiB, GPT-2, Training or Kernel
  --peers A,B   only the peers whose names contain one of these, such as DTensor, JAX, MPI or Floor
  --alone       time only dtlua; needs no Python
  --quick       on the cpu, only what needs no Python and no download, with shorter samples
  --rounds N    how many times each system is started (default 3; with --quick 2)
  --seconds S   the least time spent sampling a row in a round (default 0.5; with cpu 0.25; with --quick 0.05)
  --tokens N    how many tokens a model decodes after the first, at most 32 (default 32)
  --model DIR   a folder with the published GPT-2 124M (default: download it to dtlua's cache;
                with cuda or --quick, use random weights)
  --json FILE   also write the figures to this file
]]

local options = {}

function options.refuse(format, ...)
  io.stderr:write("bench: ", format:format(...), "\n")
  os.exit(2)
end

local function number_up_to(limit, whole)
  return function(text)
    local value = tonumber(text)
    return value and value > 0 and value <= limit and not (whole and value % 1 ~= 0) and value or nil
  end
end

local FLAGS = {alone = true, quick = true, small = true}
local PARSERS = {
  device = function(text) return (text == "cpu" or text == "cuda") and text or nil end,
  rows = tostring,
  peers = tostring,
  rounds = number_up_to(1000, true),
  seconds = number_up_to(3600),
  tokens = number_up_to(models.MOST_TOKENS, true),
  model = tostring,
  json = tostring,
}

function options.parse(words)
  local given, index = {tokens = models.MOST_TOKENS}, 1
  while words[index] do
    local name = words[index]:match("^%-%-(.+)$")
    if name == "help" then
      io.write(USAGE)
      os.exit(0)
    elseif FLAGS[name] then
      given[name] = true
    elseif PARSERS[name] then
      index = index + 1
      given[name] = words[index] and PARSERS[name](words[index])
        or options.refuse("--%s has a bad or missing value\n%s", name, USAGE)
    else
      options.refuse("unknown option %s\n%s", words[index], USAGE)
    end
    index = index + 1
  end
  if given.quick and given.device == "cuda" then options.refuse("--quick has no rows for cuda") end
  given.rounds = given.rounds or given.quick and 2 or 3
  return given
end

---The items whose names contain one of the words between commas, or without words, all. `noun` is for the error.
function options.select(items, words, noun)
  if not words then return items end
  local wanted, chosen = {}, {}
  for word in (words .. ","):gmatch("(.-),") do
    local found = false
    for _, item in ipairs(items) do
      if word ~= "" and item.name:lower():find(word:lower(), 1, true) then wanted[item], found = true, true end
    end
    if not found then options.refuse("no %s's name contains %q", noun, word) end
  end
  for _, item in ipairs(items) do
    if wanted[item] then chosen[#chosen + 1] = item end
  end
  return chosen
end

return options
