-- visualize_sharding and format_sharding, against tables worked out from the rules for cutting a dim.

local dt = require "dtlua"

local Shard, StridedShard, Replicate, Partial = dt.Shard, dt.StridedShard, dt.Replicate, dt.Partial

-- Runs `fn` and returns what this rank wrote, then what `fn` returned.
local function captured(fn, ...)
  local file, previous = io.tmpfile(), io.output()
  io.output(file)
  local ok, result = pcall(fn, ...)
  io.output(previous)
  assert(ok, result)
  file:seek("set")
  local written = file:read("*a")
  file:close()
  return written, result
end

-- States a drawing, in jobs that have enough ranks for it. Any others are outside the mesh, and draw it too.
local function draws(what, example, lines)
  if dt.world_size() < #example.ranks then return end
  it("draws " .. what, function()
    local mesh = dt.mesh(example.mesh or {#example.ranks}, {ranks = example.ranks, device = "cpu"})
    local x = dt.zeros(example.shape, {mesh = mesh, placements = example.placements})
    assert.equal(table.concat(lines, "\n"), dt.format_sharding(x, {dims = example.dims}))
  end)
end

describe("format_sharding", function()
  draws("one rank", {ranks = {0}, shape = {2, 3}, placements = {Shard(0)}}, {
    "         Col 0-2",
    "-------  -------",
    "Row 0-1  cpu:0",
  })

  draws("a 1-D tensor", {ranks = {0, 1}, shape = {21}, placements = {Shard(0)}}, {
    "           Held by",
    "---------  -------",
    "Row 0-10   cpu:0",
    "Row 11-20  cpu:1",
  })

  draws("uneven columns on a permuted mesh", {ranks = {1, 0}, shape = {2, 5}, placements = {Shard(1)}}, {
    "         Col 0-2  Col 3-4",
    "-------  -------  -------",
    "Row 0-1  cpu:1    cpu:0",
  })

  draws("copies", {ranks = {0, 1}, shape = {2, 2}, placements = {Replicate()}}, {
    "         Col 0-1",
    "-------  ------------",
    "Row 0-1  cpu:0, cpu:1",
  })

  draws("terms", {ranks = {0, 1}, shape = {2, 2}, placements = {Partial("max")}}, {
    "         Col 0-1",
    "-------  -----------------",
    "Row 0-1  max(cpu:0, cpu:1)",
  })

  draws("an empty piece", {ranks = {0, 1, 2}, shape = {4, 2}, placements = {Shard(0)}}, {
    "         Col 0-1",
    "-------  -------",
    "Row 0-1  cpu:0",
    "Row 2-3  cpu:1",
    "Empty on cpu:2",
  })

  draws("an empty tensor", {ranks = {0, 1}, shape = {4, 0}, placements = {Shard(0)}}, {
    "Empty on cpu:0, cpu:1",
  })

  draws("strided pieces", {ranks = {0, 1, 2, 3}, shape = {9}, placements = {StridedShard(0, 2)}}, {
    "         Held by",
    "-------  -------",
    "Row 0-1  cpu:0",
    "Row 2-3  cpu:1",
    "Row 4-4  cpu:2",
    "Row 5-5  cpu:0",
    "Row 6-6  cpu:1",
    "Row 7-7  cpu:2",
    "Row 8-8  cpu:3",
  })

  local function on_2x2(shape, ...)
    return {mesh = {2, 2}, ranks = {0, 1, 2, 3}, shape = shape, placements = {...}}
  end

  draws("blocks", on_2x2({3, 4}, Shard(1), Shard(0)), {
    "         Col 0-1  Col 2-3",
    "-------  -------  -------",
    "Row 0-1  cpu:0    cpu:2",
    "Row 2-2  cpu:1    cpu:3",
  })

  draws("blocks of which some are empty", on_2x2({1, 4}, Shard(0), Shard(1)), {
    "         Col 0-1  Col 2-3",
    "-------  -------  -------",
    "Row 0-0  cpu:0    cpu:1",
    "Empty on cpu:2, cpu:3",
  })

  draws("nested cuts", on_2x2({10, 1}, Shard(0), Shard(0)), {
    "         Col 0-0",
    "-------  -------",
    "Row 0-2  cpu:0",
    "Row 3-4  cpu:1",
    "Row 5-7  cpu:2",
    "Row 8-9  cpu:3",
  })

  draws("terms of pieces", on_2x2({5, 4}, Shard(0), Partial("sum")), {
    "         Col 0-3",
    "-------  -----------------",
    "Row 0-2  sum(cpu:0, cpu:1)",
    "Row 3-4  sum(cpu:2, cpu:3)",
  })

  draws("copies of terms", on_2x2({2}, Partial("sum"), Replicate()), {
    "         Held by",
    "-------  ------------------------------------",
    "Row 0-1  sum(cpu:0, cpu:2), sum(cpu:1, cpu:3)",
  })

  draws("terms of terms", on_2x2({2}, Partial("sum"), Partial("avg")), {
    "         Held by",
    "-------  -----------------------------------------",
    "Row 0-1  sum(avg(cpu:0, cpu:1), avg(cpu:2, cpu:3))",
  })

  draws("a 0-d tensor", on_2x2({}, Partial("sum"), Partial("sum")), {
    "       Held by",
    "-----  -------------------------------",
    "Value  sum(cpu:0, cpu:1, cpu:2, cpu:3)",
  })

  draws("the dims that are cut, by default", on_2x2({9, 2, 9, 3}, Shard(3), Shard(1)), {
    "         Col 0-1  Col 2-2",
    "-------  -------  -------",
    "Row 0-0  cpu:0    cpu:2",
    "Row 1-1  cpu:1    cpu:3",
    "Rows are dim 1 and columns dim 3",
  })

  local hidden = on_2x2({4, 5, 3}, Shard(0), Shard(2))
  hidden.dims = {-1, 1}
  draws("any two dims", hidden, {
    "         Col 0-4",
    "-------  -------------",
    "Row 0-1  cpu:0 | cpu:2",
    "Row 2-2  cpu:1 | cpu:3",
    "Rows are dim 2 and columns dim 1; | separates the pieces of dim 0",
  })
end)

describe("visualize_sharding", function()
  local function sharded(shape, mesh)
    return dt.zeros(shape, {mesh = mesh or dt.mesh(), placements = {Shard(0)}})
  end

  it("prints on the mesh's first rank only, and returns the text everywhere", function()
    local last = dt.world_size() - 1
    local x = sharded({4, 4}, dt.mesh({1}, {ranks = {last}}))
    local written, text = captured(dt.visualize_sharding, x, {header = "weights"})
    assert.equal("weights\n" .. dt.format_sharding(x), text)
    assert.equal(dt.rank() == last and text .. "\n" or "", written)
  end)

  it("needs no other rank", function()
    local x = sharded({4, 4})
    local before = dt.comm_stats()
    if dt.rank() == 0 then assert.matches("Row 0%-", (captured(dt.visualize_sharding, x))) end
    assert.same(before, dt.comm_stats())
    dt.barrier()
  end)

  it("refuses what it cannot draw, at the caller's line", function()
    local function refuses(message, x, opts)
      local ok, problem = pcall(function() return (dt.visualize_sharding(x, opts)) end)
      assert.is_false(ok)
      assert.matches("visualize_spec.lua:%d+: visualize_sharding: .*" .. message, problem)
    end
    refuses("3%-D tensor has no dim 3", sharded({2, 2, 2}), {dims = {0, 3}})
    refuses("dim 1 twice", sharded({2, 2}), {dims = {1, -1}})
    refuses("one or two dims", sharded({2, 2, 2}), {dims = {0, 1, 2}})
    local vector = sharded({2})
    if dt.rank() == 0 then refuses("cannot write the SVG: /dev/full", vector, {svg = "/dev/full"}) end
    refuses("distribute_tensor", dt.zeros({2}))
    refuses("needs a distributed tensor", {1, 2})
    refuses("header must be a string", sharded({2}), {header = 1})
    refuses('did you mean "header"', sharded({2}), {heder = "x"})
  end)
end)
