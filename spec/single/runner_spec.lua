-- The spec runner itself: no failure on any rank may go unreported.

local job = require "spec.support.job"

local function run(files)
  local folder = job.temp_dir()
  job.shell("mkdir ranks", {cwd = folder})
  for name, text in pairs(files) do
    job.write_file(("%s/ranks/%s_spec.lua"):format(folder, name), 'local dt = require "dtlua"; ' .. text)
  end
  local runner = job.root .. "/spec/support/runner.lua"
  return job.run {script = runner, args = {"--ranks", "2", "ranks"}, cwd = folder}
end

describe("the spec runner", function()
  it("merges the ranks' outcomes, and goes on after a job that cannot", function()
    local result = run {
      a = 'it("passes", function() end) it("differs", function() assert.equal(0, dt.rank()) end)',
      b = 'it("strands", function() assert.equal(0, dt.rank()) dt.barrier() dt.barrier() end)',
      c = 'it("dies", function() if dt.rank() == 1 then os.exit(9) end end)',
      d = 'describe("block", function() error "outside" end) it("passes", function() end)',
      e = "not Lua",
    }
    assert.equal(1, result.status)
    assert.matches("a_spec.lua: differs\n    on rank 1: ranks/a_spec.lua:1: Expected", result.stdout, 1, true)
    assert.matches("b_spec.lua: strands\n    on rank 1: ranks/b_spec.lua:1: Expected", result.stdout, 1, true)
    assert.matches("c_spec.lua: dies\n[^\n]*status 9", result.stdout)
    assert.matches("d_spec.lua:1: outside", result.stdout, 1, true)
    assert.matches("FAILED [2 ranks] ranks/e_spec.lua", result.stdout, 1, true)
    assert.matches("\n2 passed, 5 failed\n$", result.stdout)
  end)

  it("counts the specs that ran once beside those that ran on ranks", function()
    local folder = job.temp_dir()
    job.shell("mkdir ranks", {cwd = folder})
    job.write_file(folder .. "/ranks/a_spec.lua", 'it("passes", function() end)')
    job.write_file(folder .. "/b_spec.lua", 'it("passes", function() end) it("fails", function() error "no" end)')
    local result = job.run {script = job.root .. "/spec/support/runner.lua", args = {"--ranks", "1", "."}, cwd = folder}
    assert.equal(1, result.status)
    assert.matches("b_spec.lua: fails.*\n2 passed, 1 failed\n$", result.stdout)
  end)

  it("does not call an empty run a success", function()
    assert.equal(1, run {}.status)
    assert.equal(0, run {a = 'it("passes", function() end)'}.status)
  end)
end)
