-- The benchmark's arithmetic, and the part of it that runs without PyTorch.

local job = require "spec.support.job"
local report = require "bench.report"

local function bench(options)
  return job.shell("luajit bench/run.lua --device cpu " .. options, {cwd = job.root})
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

  it("times the chosen rows of dtlua alone, as a table and as JSON", function()
    local path = job.temp_dir() .. "/figures.json"
    local result = bench("--alone --rows add,4KiB --rounds 1 --seconds 0.001 --json " .. job.quote(path))
    assert.equal(0, result.status, result.stderr)
    local figures = require("cjson").decode(job.read_file(path)).results
    assert.equal(6, #figures)
    for _, row in ipairs(figures) do
      assert.is_true(row.dtlua_seconds.median > 0)
      assert.matches("| " .. row.name, result.stdout, 1, true)
    end
  end)

  it("times a training step, whose losses are PyTorch's", function()
    local result = bench("--device cpu --alone --rows Training --rounds 1 --seconds 0.001")
    assert.equal(0, result.status, result.stderr)
    assert.matches("tensor parallel +| [%d.]+ ms.*data parallel +| [%d.]+ ms", result.stdout)
  end)

  it("refuses bad options before it starts anything", function()
    for _, options in ipairs({"--rows nothing", "--rounds 0", "--tokens 99", "--seconds", "--fast"}) do
      local result = bench(options)
      assert.equal(2, result.status, options)
      assert.matches("^bench: ", result.stderr)
    end
  end)
end)
