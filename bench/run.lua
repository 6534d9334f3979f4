-- Times dtlua beside its peers and the hardware's floors, on 2 CPU ranks of one thread or on one GPU.
--
-- The rows come in sections. In every round, each system gets a job of its own for each section, so the systems that a
-- row compares run close together, and a machine whose speed drifts treats them alike. Each job checks a result before
-- it times it. A job that fails does not stop the others, and the files of results are written after each one.

local root = arg[0]:match("^(.*)bench/[^/]*$") or "../"
package.path = ("@bench/?.lua;@examples/?.lua;@lua/?.lua;@lua/?/init.lua;"):gsub("@", {["@"] = root}) .. package.path

local Jobs = require "jobs"
local instructions = require "instructions"
local models = require "models"
local options = require "options"
local report = require "report"
local shell = require "shell"

local SECONDS = {cuda = 0.5, cpu = 0.25, quick = 0.05}
local SETTINGS = {
  cpu = "float32 and 2 ranks of one thread unless named; transformers and llama.cpp have 2 threads, kernels one.",
  cuda = "One rank on one GPU; the Llama is bfloat16, and the rest float32 unless named.",
}

local function filter(list, keep)
  local kept = {}
  for _, item in ipairs(list) do
    if keep(item) then kept[#kept + 1] = item end
  end
  return kept
end

local function choose_rows(given)
  local rows = given.device == "cuda" and require("cuda_rows")(given.small and "small" or "full") or require "rows"
  if given.quick then rows = filter(rows, function(row) return not row.section.full_only end) end
  if given.targets then
    rows = filter(rows, function(row) return (row.section.target_rows ~= nil) == (given.targets == "only") end)
  end
  return options.select(rows, given.rows, "row")
end

local function choose_systems(given)
  local all, named = require("systems")[given.device], {}
  for _, system in ipairs(options.select(all, given.peers, "peer")) do named[system] = true end
  return filter(all, function(system)
    if given.warm_up then return named[system] and not system.own end
    return system.own or named[system] and not given.alone and (system.native or not given.quick)
  end)
end

local function sections_of(rows)
  local sections = {}
  for _, row in ipairs(rows) do
    local section = row.section
    if not section.rows then section.rows, sections[#sections + 1] = {}, section end
    table.insert(section.rows, row)
  end
  return sections
end

local function set_up_machine(given)
  local cpuinfo = shell.output("cat /proc/cpuinfo")
  return {
    processor = cpuinfo:match("model name%s*: ([^\n]*)") or jit.arch,
    instructions = instructions.choose(cpuinfo, given.no_avx512),
    cores = tonumber(shell.output("nproc")),
  }
end

local function text_of(figures, targets, given)
  local machine, versions = figures.machine, {}
  for name, version in pairs(figures.versions) do versions[#versions + 1] = name .. " " .. version end
  table.sort(versions)
  local lines = {
    ("%s, %d cores, %s. %s"):format(machine.processor, machine.cores, machine.instructions, SETTINGS[given.device]),
    table.concat(versions, ", "),
    ("Time per call: the median of %d rounds (least-greatest). Ratio: the peer's over dtlua's.\n"):format(given.rounds),
    report.table(figures.results),
  }
  local strongest = report.strongest(figures.results)
  if strongest[1] then lines[#lines + 1] = "\nEach work beside its strongest peer:\n\n" .. report.table(strongest) end
  if targets ~= "" then lines[#lines + 1] = "\n" .. targets end
  if figures.failures then lines[#lines + 1] = "\nbench: " .. table.concat(figures.failures, "\nbench: ") end
  return table.concat(lines, "\n")
end

local function write(path, text)
  local file = io.open(path, "w") or options.refuse("cannot write %s", path)
  file:write(text, "\n")
  file:close()
end

local function run_rounds(jobs, sections, systems, given)
  for round = 1, given.rounds do
    for _, section in ipairs(sections) do
      section.model = section.model or models.arguments(section.rows, given)
      for _, system in ipairs(systems) do jobs:run(system, section, round) end
    end
  end
end

local function main()
  local given = options.parse(arg)
  given.device = given.device or given.quick and "cpu"
    or shell.output(shell.file "bin/dtlua", [[-e 'print(require("dtlua").default_device())']]) or "cpu"
  local rows, systems, machine = choose_rows(given), choose_systems(given), set_up_machine(given)
  local sections, jobs, text = sections_of(rows), nil, nil
  local function save()
    if given.warm_up then return end
    local figures = {machine = machine, versions = jobs.versions, results = report.results(rows, jobs.samples)}
    figures.failures = jobs.failures[1] and jobs.failures
    text = text_of(figures, report.targets(sections, jobs.samples), given)
    if given.json then write(given.json, report.json(figures)) end
    if given.text then write(given.text, text) end
  end
  jobs = Jobs(systems, {
    seconds = given.seconds or SECONDS[given.quick and "quick" or given.device], timeout = given.timeout,
    on_result = save,
  })
  jobs.versions.LuaJIT = jit.version:match("%S+$")
  save()

  local ok, problem = pcall(run_rounds, jobs, sections, systems, given)
  models.clean_up()
  if not ok then table.insert(jobs.failures, problem) end
  save()
  if text then print(text) end
  for _, failure in ipairs(jobs.failures) do io.stderr:write("bench: ", failure, "\n") end
  os.exit(#jobs.failures == 0)
end

main()
