-- Times dtlua beside PyTorch, on 2 CPU ranks of one thread or on one GPU. Every round runs each system once, as a job
-- of its own, so that a machine whose speed drifts treats them alike. Each job checks a result before it times it.

local USAGE = [[
usage: make bench BENCH='options', or luajit bench/run.lua [options]

  --device D    cpu or cuda (default: cuda if dtlua finds a GPU)
  --small       with cuda, tiny sizes, which only show that the benchmark runs
  --rows A,B    only the rows whose names contain one of these, such as add, 4KiB, GPT-2 or Training
  --alone       time only dtlua; needs no Python
  --rounds N    how many times each system is started (default 3)
  --seconds S   the least time spent sampling a row in a round (default 0.5)
  --tokens N    how many tokens GPT-2 decodes after the first, at most 32 (default 32)
  --model DIR   a folder with the published GPT-2 124M (default: with cpu, download it to dtlua's cache;
                with cuda, use random weights)
  --json FILE   also write the figures to this file
]]

local root = arg[0]:match("^(.*)bench/[^/]*$") or "../"
package.path = ("%sbench/?.lua;%sexamples/?.lua;%s"):format(root, root, package.path)

local report = require "report"

-- "The capital of France is", and how transformers continues it.
local PROMPT_IDS = {464, 3139, 286, 4881, 318}
local EXPECTED_IDS = {
  262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139, 286, 262, 4141, 2066, 318, 262, 3139, 286, 262, 4141,
  2066, 13, 198, 198, 464, 4141, 2066, 318, 262, 3139, 286, 262, 4141,
}

local scratch -- the folder of a model with random weights

local function remove_scratch()
  for _, name in ipairs(scratch and {"/model.safetensors", "/config.json", ""} or {}) do os.remove(scratch .. name) end
end

local function fail(status, format, ...)
  remove_scratch()
  io.stderr:write("bench: ", format:format(...), "\n")
  os.exit(status)
end

local function quote(text)
  return "'" .. tostring(text):gsub("'", [['\'']]) .. "'"
end

local PYTORCH = quote(root .. "bench/python") .. " " .. quote(root .. "bench/pytorch_side.py")
local KEEP_PAGES = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967295"
local SYSTEMS = {
  {name = "dtlua", command = quote(root .. "bin/dtlua") .. " -n 2 --threads 1 --device cpu "
    .. quote(root .. "bench/dtlua_side.lua")},
  {name = "DTensor", command = "OMP_NUM_THREADS=1 " .. PYTORCH .. " dtensor"},
  {name = "DTensor, tuned malloc", command = KEEP_PAGES .. " OMP_NUM_THREADS=1 " .. PYTORCH .. " dtensor"},
  {name = "DDP", command = "OMP_NUM_THREADS=1 " .. PYTORCH .. " dtensor"},
  {name = "transformers", command = "OMP_NUM_THREADS=2 " .. PYTORCH .. " transformers"},
}

local PYTORCH_CUDA = quote(root .. "bench/python") .. " -B " .. quote(root .. "bench/pytorch_cuda.py") .. " cuda"
local CUDA_SYSTEMS = {
  {name = "dtlua", command = quote(root .. "bin/dtlua") .. " --device cuda " .. quote(root .. "bench/dtlua_side.lua")},
  {name = "PyTorch", command = PYTORCH_CUDA .. " torch"},
  {name = "DTensor", command = PYTORCH_CUDA .. " torch"},
  {name = "transformers", command = PYTORCH_CUDA .. " transformers"},
}

local function number_up_to(limit, whole)
  return function(text)
    local value = tonumber(text)
    return value and value > 0 and value <= limit and not (whole and value % 1 ~= 0) and value or nil
  end
end

local PARSERS = {
  device = function(text) return (text == "cpu" or text == "cuda") and text or nil end,
  rows = tostring,
  rounds = number_up_to(1000, true),
  seconds = number_up_to(3600),
  tokens = number_up_to(#EXPECTED_IDS - 1, true),
  model = tostring,
  json = tostring,
}

local function parse_options()
  local options, index = {rounds = 3, seconds = 0.5, tokens = #EXPECTED_IDS - 1}, 1
  while arg[index] do
    local name = arg[index]:match("^%-%-(.+)$")
    if name == "help" then
      io.write(USAGE)
      os.exit(0)
    elseif name == "alone" or name == "small" then
      options[name] = true
    elseif PARSERS[name] then
      index = index + 1
      options[name] = arg[index] and PARSERS[name](arg[index])
        or fail(2, "--%s has a bad or missing value\n%s", name, USAGE)
    else
      fail(2, "unknown option %s\n%s", arg[index], USAGE)
    end
    index = index + 1
  end
  return options
end

local function select_rows(all_rows, words)
  if not words then return all_rows end
  local wanted, rows = {}, {}
  for word in (words .. ","):gmatch("(.-),") do
    local found = false
    for _, row in ipairs(all_rows) do
      if word ~= "" and row.name:lower():find(word:lower(), 1, true) then wanted[row], found = true, true end
    end
    if not found then fail(2, "no row's name contains %q", word) end
  end
  for _, row in ipairs(all_rows) do
    if wanted[row] then rows[#rows + 1] = row end
  end
  return rows
end

-- The work that the rows ask of a system, each piece once.
local function works_for(system, rows)
  local works, seen = {}, {}
  for _, row in ipairs(rows) do
    local is_peer = system.name == row.peer
    local work = is_peer and row.peer_work or row.work
    if (is_peer or system.name == "dtlua") and not seen[work] then
      seen[work] = true
      works[#works + 1] = work
    end
  end
  return works
end

local function output_of(command)
  local pipe = assert(io.popen(command))
  local text = pipe:read("*a")
  pipe:close()
  return text
end

-- Runs one job, and adds a round to samples[work] for each of its works.
local function run_job(system, works, options, samples, versions)
  local words = {
    system.command, options.seconds, quote(options.model or ""), table.concat(PROMPT_IDS, ","),
    options.expected or table.concat(EXPECTED_IDS, ",", 1, options.tokens + 1), table.concat(works, " "),
  }
  local output = output_of(table.concat(words, " ") .. " </dev/null && echo done")
  if not output:match("done\n$") then fail(1, "the %s job failed", system.name) end
  for _, work in ipairs(works) do
    local round = {}
    for name, seconds in output:gmatch("sample (%S+) (%S+)") do
      if name == work then round[#round + 1] = tonumber(seconds) end
    end
    if #round == 0 then fail(1, "the %s job gave no time for %s", system.name, work) end
    samples[work] = samples[work] or {}
    table.insert(samples[work], round)
  end
  for name, version in output:gmatch("version (%S+) (%S+)") do versions[name] = version end
end

local function fetch_gpt2()
  local source = require("lib.hub").open("openai-community/gpt2")
  source:file("config.json")
  return source:weights()
end

-- A GPU machine is often offline, and the weights' values do not change the time.
local function make_random_gpt2(options)
  scratch = output_of("mktemp -d"):match("[^\n]+") or fail(1, "cannot make a temporary folder")
  options.expected = output_of(table.concat({
    quote(root .. "bin/dtlua"), "--device cpu", quote(root .. "bench/random_gpt2.lua"), quote(scratch),
    options.small and "small" or "full", table.concat(PROMPT_IDS, ","), options.tokens + 1,
  }, " ")):match("[%d,]+") or fail(1, "cannot make a model in %s", scratch)
  return scratch
end

local function default_device()
  return output_of(quote(root .. "bin/dtlua") .. [[ -e 'io.write(require("dtlua").default_device())']])
end

local function main()
  local options = parse_options()
  local on_gpu = (options.device or default_device()) == "cuda"
  local systems = on_gpu and CUDA_SYSTEMS or SYSTEMS
  local all_rows = on_gpu and require("cuda_rows")(options.small and "small" or "full") or require "rows"
  local rows = select_rows(all_rows, options.rows)
  local json_file
  if options.json then json_file = io.open(options.json, "w") or fail(2, "cannot write %s", options.json) end
  for _, row in ipairs(rows) do
    if row.work == "gpt2" then options.model = options.model or on_gpu and make_random_gpt2(options) or fetch_gpt2() end
  end

  local samples, versions = {}, {}
  for round = 1, options.rounds do
    for _, system in ipairs(options.alone and {systems[1]} or systems) do
      local works = works_for(system, rows)
      if #works > 0 then
        io.stderr:write(("round %d of %d: %s\n"):format(round, options.rounds, system.name))
        samples[system.name] = samples[system.name] or {}
        run_job(system, works, options, samples[system.name], versions)
      end
    end
  end

  remove_scratch()

  local results = report.results(rows, samples)
  local machine = {
    processor = output_of("cat /proc/cpuinfo"):match("model name%s*: ([^\n]*)") or jit.arch,
    cores = tonumber(output_of("nproc")),
  }
  local setting = on_gpu and "One rank on one GPU; float32 unless named."
    or "float32, 2 ranks of one thread; transformers has 2 threads."
  print(("%s, %d cores. %s"):format(machine.processor, machine.cores, setting))
  for _, name in ipairs({"GPU", "PyTorch", "transformers"}) do
    if versions[name] then print(name .. " " .. versions[name]) end
  end
  print(("Time per call: the median of %d rounds (fastest-slowest).\n"):format(options.rounds))
  print(report.table(results))
  if json_file then
    json_file:write(report.json({machine = machine, versions = versions, results = results}), "\n")
    json_file:close()
  end
end

main()
