-- The benchmark's arithmetic, and the part of it that runs without PyTorch.

local job = require "spec.support.job"
local report = require "bench.report"

local function bench(options)
  return job.shell("luajit bench/run.lua --device cpu " .. options, {cwd = job.root})
end

-- Runs one short round, and gives its rows by "name / peer", all its figures, and what was printed.
local function figures_of(options)
  local path = job.temp_dir() .. "/figures.json"
  local result = bench(options .. " --rounds 1 --seconds 0.001 --json " .. job.quote(path))
  assert.equal(0, result.status, result.stderr)
  local figures, by_name = require("cjson").decode(job.read_file(path)), {}
  for _, row in ipairs(figures.results) do by_name[row.name .. " / " .. (row.peer or "")] = row end
  return by_name, figures, result.stdout
end

describe("the benchmark", function()
  it("compares the medians of the rounds' medians with the target", function()
    local rows = {
      {name = "near", work = "ours", peer = "Peer", peer_work = "theirs", target = 10},
      {name = "far", work = "ours", peer = "Peer", peer_work = "theirs", target = 11},
    }
    local results = report.results(rows, {
      dtlua = {ours = {{9, 1, 1}, {7}, {1, 3}}},
      Peer = {theirs = {{30}, {10}}},
    })
    assert.same({median = 2, fastest = 1, slowest = 7, rounds = {1, 7, 2}}, results[1].dtlua_seconds)
    assert.equal(10, results[1].ratio)
    assert.matches("near[^\n]*10x, met[^\n]*\n| far[^\n]*11x, MISSED", report.table(results))
  end)

  it("scales a peer's time, gives its bandwidth, and shows once a work whose peers did not run", function()
    local results = report.results({
      {name = "alone", work = "a", peer = "Absent"},
      {name = "alone", work = "a", peer = "Also absent"},
      {name = "scaled", work = "a", peer = "Absent"},
      {name = "scaled", work = "a", peer = "dtlua", label = "even", peer_work = "b", peer_scale = 3, peer_bytes = 18e9},
    }, {dtlua = {a = {{2}, {6}}, b = {{1}, {3}}}})
    assert.equal(2, #results)
    assert.is_nil(results[1].peer)
    assert.same({1.5, 1.5}, results[2].round_ratios)
    assert.matches("| scaled +| 4000 ms %(2000%-6000%) +| even at 3.00 GB/s +| 6000 ms", report.table(results))
  end)

  it("names the strongest peer of a work, which is never a floor, a limit or dtlua itself", function()
    local results = report.results({
      {name = "a", work = "a", peer = "Slow"}, {name = "a", work = "a", peer = "Fast"},
      {name = "a", work = "a", peer = "Floor"}, {name = "a", work = "a", peer = "dtlua, 2 threads"},
      {name = "a", work = "a", peer = "dtlua", limit = 1, target = 1},
      {name = "b", work = "a", peer = "Slow", system = "dtlua, 2 threads"},
    }, {
      dtlua = {a = {{4}, {4}}}, ["dtlua, 2 threads"] = {a = {{2}}},
      Slow = {a = {{12}}}, Fast = {a = {{8}}}, Floor = {a = {{1}}},
    })
    local found = {}
    for i, result in ipairs(report.strongest(results)) do found[i] = {result.name, result.peer, result.ratio} end
    assert.same({{"a", "Fast", 2}, {"b", "Slow", 6}}, found)
    assert.same({0.25, 0.25}, results[5].round_ratios)
    assert.is_false(results[5].target_met)
  end)

  it("turns AVX-512 off for every job, and changes nothing on a processor without it", function()
    local function choose(flags, off)
      local script = ([[local instructions = require "bench.instructions"
        io.write(instructions.choose(%q, %s), "; ", instructions.build, "; ",
          io.popen("echo $DTLUA_CPU_ISA $ATEN_CPU_CAPABILITY"):read "*l")]]):format("flags : " .. flags, off)
      return job.shell("env -u DTLUA_CPU_ISA luajit -e " .. job.quote(script), {cwd = job.root}).stdout
    end
    assert.equal("AVX-512; native; ", choose("avx2 avx512f", false))
    assert.equal("AVX2, with AVX-512 turned off; avx2; avx2 avx2", choose("avx2 avx512f", true))
    assert.equal("AVX2; native; ", choose("avx avx2", true))
  end)

  it("calls a target met only if all its rows were measured and meet theirs", function()
    local function section(name, ...)
      local rows = {}
      for i, each in ipairs {...} do rows[i] = {name = each[1], work = each[1], peer = "Peer", target = each[2]} end
      return {name = name, target_rows = rows, rows = rows}
    end
    local sections = {
      section("A", {"fast", 2}, {"slow"}), section("B", {"fast", 2}, {"slow", 0.7}, {"lost", 1}),
      section("C", {"fast", 2}, {"lost", 1}), {name = "D", rows = {{name = "slow", work = "slow", peer = "Peer"}}},
    }
    local samples = {dtlua = {fast = {{1}}, slow = {{4}}}, Peer = {fast = {{2}}, slow = {{2}}, lost = {{2}}}}
    local text = report.targets(sections, samples)
    local verdicts = {}
    for line in text:gmatch "%f[^%z\n]%S[^\n]*" do verdicts[#verdicts + 1] = line end
    assert.same({"A: met", "B: MISSED", "C: NOT MEASURED"}, verdicts)
    assert.matches("2.00x +needs 2x +met +fast.*0.50x +needs 0.7x +MISSED +slow", text)
    assert.matches("| lost +| not measured +| Peer +| 2000 ms", report.table(report.results(sections[3].rows, samples)))
  end)

  it("writes each result at once, and goes on after a job that fails or hangs", function()
    local folder = job.temp_dir()
    local python = job.write_file(folder .. "/python", [[#!/bin/sh
      case $* in
      *:token) cp "${0%/*}/table" "${0%/*}/table-so-far"; echo "sample llama:small:token 1000"; exit 1 ;;
      *:static) exec sleep 60 ;;
      *) echo "sample ceiling:4192 1e-9" ;;
      esac]])
    local dtlua = job.write_file(folder .. "/luajit", '#!/bin/sh\necho "sample llama:small:token 1"')
    local result = job.shell(("chmod +x %s/* && luajit bench/run.lua --device cuda --small --rows 'Llama token' "
      .. "--rounds 1 --timeout 2 --text %s/table"):format(job.quote(folder), job.quote(folder)),
      {cwd = job.root, env = {DTLUA_PYTHON = python, DTLUA_LUAJIT = dtlua}})
    assert.equal(1, result.status)
    assert.matches("the transformers job for llama:small:token failed\n.*the static cache job", result.stderr)
    assert.matches("%- +needs 3x.*needs 0.7x +MISSED", job.read_file(folder .. "/table-so-far"))
    assert.matches("1000x +needs 3x +met.*bench: the transformers job", result.stdout)
    assert.equal(result.stdout, job.read_file(folder .. "/table"))
  end)

  it("times the chosen rows of dtlua alone, as a table and as JSON", function()
    local _, figures, printed = figures_of("--alone --rows 8x8,4KiB")
    assert.equal(9, #figures.results)
    for _, row in ipairs(figures.results) do
      assert.is_true(row.dtlua_seconds.median > 0)
      assert.matches("| " .. row.name, printed, 1, true)
    end
  end)

  it("times plain MPI and the floors with no Python", function()
    local rows, figures = figures_of("--quick --rows 4KiB,memory")
    assert.equal(9, #figures.results)
    assert.is_true(rows["4KiB Shard(0) to Shard(1) / Floor"].peer_seconds.median > 0)
    assert.is_true(rows["4KiB Partial to Shard(0) / Open MPI"].peer_seconds.median > 0)
    assert.is_true(rows["Idle memory per rank / Open MPI"].dtlua_bytes.median > 2 ^ 20)
    assert.matches("^%d+%.%d+", figures.versions["Open MPI"])
  end)

  it("gets the right results from the large works, at small sizes", function()
    local works = {
      "all-gather:33", "all-reduce:33", "reduce-scatter:33", "all-to-all:33", "strided-gather:32",
      "strided-to-shard:32", "reversed-gather:32", "reversed-to-columns:32", "transfer:32", "product:32",
      "op:chain:32", "op:gelu:32", "op:sum-of-each-column:32", "op:softmax:32",
      "op:layer-norm:32", "op:transpose:32",
    }
    local result = job.shell("bin/dtlua -n 2 --device cpu bench/dtlua_side.lua 0 '' 0 0 " .. table.concat(works, " "),
      {cwd = job.root})
    assert.equal(0, result.status, result.stderr)
    for _, work in ipairs(works) do assert.matches("sample " .. work, result.stdout, 1, true) end
  end)

  it("times a training step, whose losses are PyTorch's", function()
    local rows, _, printed = figures_of("--quick --rows Training")
    assert.matches("tensor parallel +| [%d.]+ ms.*data parallel +| [%d.]+ ms", printed)
    assert.is_true(rows["Training step, data parallel, captured / Floor, products"].ratio > 0)
  end)

  it("refuses bad options before it starts anything", function()
    local bad = {"--rows nothing", "--peers nobody", "--rounds 0", "--tokens 99", "--seconds", "--fast"}
    for _, options in ipairs(bad) do
      local result = bench(options)
      assert.equal(2, result.status, options)
      assert.matches("^bench: ", result.stderr)
    end
  end)
end)
