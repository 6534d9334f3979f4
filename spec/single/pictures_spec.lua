-- Boxes, SVG, and meshes larger than a spec can start.

local boxes = require "dtlua.layout.visualize.boxes"
local dt = require "dtlua"
local grids = require "dtlua.layout.visualize.grid"
local job = require "spec.support.job"

-- What a script prints as rank 0 of a job of 64 that does not exist.
local function on_64_ranks(code)
  local result = job.run {env = {NO_COLOR = "1", COLUMNS = "80"}, code = [[
    local S, R = require("dtlua").Shard, require("dtlua").Replicate()
    local function draw(shape, mesh, ...)
      local dt = require "dtlua"
      dt.visualize_sharding(dt.empty(shape, {mesh = dt.mesh(mesh, {device = "cpu"}), placements = {...}}))
    end
  ]] .. code .. " os.exit(3)", options = {"plan", "-n", "64"}}
  assert.equal(3, result.status, result.stderr)
  return result.stdout
end

describe("a picture", function()
  -- Columns 0-5 on rank 0 and 6-7 on rank 1.
  local named = {__tostring = function() return "name" end}
  local uneven = {
    ndim = 2, shape = "[1, 8]", placements = setmetatable({dt.Shard(1)}, named),
    mesh = setmetatable({ndim = 1, shape = {2}, ranks = {0, 1}, device = "cpu"}, named),
    local_ranges = function(_, rank) return {{{0, 1}}, {rank == 0 and {0, 6} or {6, 8}}} end,
  }

  it("has boxes in proportion", function()
    local lines = boxes(grids.make(uneven, {0, 1}), 80, false)
    assert.equal("  ┌" .. ("─"):rep(29) .. "┬" .. ("─"):rep(9) .. "┐", lines[3])
    assert.equal("0 │              0              │    1    │", lines[6])
    local svg = require "dtlua.layout.visualize.svg"(grids.make(uneven, {0, 1}), "a < b")
    local first, second = svg:match '<rect x="%d+" y="%d+" width="(%d+)".-cpu:0.-<rect x="%d+" y="%d+" width="(%d+)"'
    assert.equal(3, first / second)
    assert.matches(">a &lt; b<", svg)
  end)

  it("stays readable at 64 ranks", function()
    local code = [[
      draw({4, 4}, {64}, R) draw({8, 4}, {8, 8}, R, S(0)) draw({4, 640}, {64}, S(1)) draw({2, 4}, {64}, S(0))
      draw({8, 4, 6}, {4, 4, 4}, R, require("dtlua").Partial(), S(2))
      draw({64, 64}, {8, 8}, S(0), S(1)) draw({1e5}, {64}, require("dtlua").StridedShard(0, 100))
    ]]
    local text = on_64_ranks(code)
    for _, part in ipairs {
      "Row 0-3  cpu:0-63\n", "Row 7-7  cpu:7, 15, .., 63\n", "Col 630-639\n", "Empty on cpu:2-63\n", "  ...\n",
    } do
      assert(text:find(part, 1, true), part)
    end
    assert.is_true(select(2, text:gsub("\n", "")) < 120)
    local drawn = on_64_ranks('require("dtlua.cli.system").setenv("DTLUA_STDOUT_TTY", "1")' .. code)
    assert.matches("│ +63 +│", drawn)
    for width, picture in pairs {[120] = text, [80] = drawn} do
      for line in picture:gmatch "[^\n]+" do
        assert.is_true(#line:gsub("[\128-\191]", "") <= width, line)
      end
    end
  end)
end)
