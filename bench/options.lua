-- The benchmark's command line.

local models = require "models"

local options = {}

function options.refuse(format, ...)
  io.stderr:write("bench: ", format:format(...), "\n")
  os.exit(2)
end

local function add_number(parser, name, limit, whole, description)
  parser:option(name, description):argname(whole and "N" or "S"):convert(function(text)
    local value = tonumber(text)
    return value and value > 0 and value <= limit and not (whole and value % 1 ~= 0) and value
      or options.refuse("%s needs a %snumber above 0 and up to %d, got %q", name, whole and "whole " or "", limit, text)
  end)
end

local function make_parser()
  local found, argparse = pcall(require, "argparse")
  if not found then options.refuse("needs argparse: run make setup, or luarocks install argparse") end
  local parser = argparse("bench"):usage("usage: make bench BENCH='options', or luajit bench/run.lua [options]")
  parser:option("--device", "by default cuda if dtlua finds a GPU"):choices {"cpu", "cuda"}
  parser:flag("--small", "with cuda, tiny sizes, which only show that the benchmark runs")
  parser:option("--rows", "only the rows whose names contain one of these, such as 8x8, 4KiB, GPT-2 or Kernel")
    :argname("A,B")
  parser:option("--peers", "only the peers whose names contain one of these, such as DTensor, llama, MPI or Floor")
    :argname("A,B")
  parser:option("--targets", "with cuda, only the rows of the four main targets, or only the others")
    :choices {"only", "none"}
  parser:flag("--warm-up", "run only the peers, and report nothing, to fill the cache of torch.compile")
  parser:flag("--alone", "time only dtlua; needs no Python")
  parser:flag("--quick", "on the cpu, only what needs no Python and no download, with shorter samples")
  parser:flag("--no-avx512", "keep dtlua, every peer and the floors from AVX-512")
  add_number(parser, "--rounds", 1000, true, "how many times each system is started (default 3; with --quick 2)")
  add_number(parser, "--seconds", 3600, false,
    "the least time spent sampling a row in a round (default 0.5; with cpu 0.25; with --quick 0.05)")
  add_number(parser, "--timeout", 86400, false, "the most time that a job may take (default: no limit)")
  add_number(parser, "--tokens", models.MOST_TOKENS, true,
    "how many tokens GPT-2 decodes after the first, at most 32 (default 32)")
  parser:option("--model", "a folder with the published GPT-2 124M (default: download it to dtlua's cache;\n"
    .. "with cuda or --quick, use random weights)"):argname("DIR")
  parser:option("--json", "also write the figures to this file, after each job"):argname("FILE")
  parser:option("--text", "likewise the table"):argname("FILE")
  return parser
end

function options.parse(words)
  local ok, given = make_parser():pparse(words)
  if not ok then options.refuse("%s\nSee --help for the options.", given) end
  given.tokens = given.tokens or models.MOST_TOKENS
  if given.quick and given.device == "cuda" then options.refuse("--quick has no rows for cuda") end
  if given.targets and given.device ~= "cuda" then options.refuse("--targets needs --device cuda") end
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
