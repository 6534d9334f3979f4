local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, R, P = dt.Shard, dt.Replicate(), dt.Partial
local rank = dt.rank()

local function on_two(name, test)
  expect.on_mesh(it, { 2 }, name, function(mesh)
    test(dt.from_local(dt.arange(0, 4, { dtype = "float32" }) + rank, mesh, { S(0) }), mesh)
  end)
end

local function double(x)
  return x * 2
end

describe("local_map", function()
  on_two("wraps a result of work that differs by rank", function(x, mesh)
    local function masked_mean(piece)
      local mask = dt.zeros_like(piece)
      mask[{ { rank + 1, rank + 2 } }] = 1
      return (piece * mask):sum() / mask:sum()
    end
    local y = dt.local_map(masked_mean, {
      out_placements = { { P "sum" } }, in_placements = { { S(0) } }, mesh = mesh, reshard_inputs = true,
    })(x)
    assert.equal(rank == 0 and 1 or 3, y:to_local():item())
    assert.equal(4, y:item())
  end)

  on_two("wraps results when no argument is distributed", function(_, mesh)
    local y = dt.local_map(double, { out_placements = { { S(0) } }, mesh = mesh })(dt.ones { 2 })
    assert.same({ 2, 2, 2, 2 }, y:tolist())
  end)

  on_two("passes other results through, and leaves the pieces of a result as they are", function(x)
    local y, text = dt.local_map(function(piece) return piece:sum(), "hello" end, {
      out_placements = { { R }, false }, in_placements = { { S(0) } },
    })(x)
    assert.same({ rank == 0 and 6 or 10, "hello" }, { y:to_local():item(), text })
  end)

  on_two("refuses the value of a replicated result that differs between the ranks", function(x)
    local options = { out_placements = { { R } }, out_shapes = { {} } }
    local y = dt.local_map(dt.sum, options)(x)
    for _, use in ipairs { dt.item, dt.neg, dt.clone, dt.full_tensor } do
      expect.failure(function() use(y:reshape { 1 }) end, "values differ", "Partial()")
    end
    assert.equal(0, dt.local_map(function(piece) return piece:sum() * 0 end, options)(x):item())
  end)

  on_two("passes plain arguments through", function(x)
    local y = dt.local_map(function(a, b, c, d) return a + b * d, c end, {
      out_placements = { { S(0) }, false }, in_placements = { { S(-1) }, false, false, false },
    })(x, dt.ones { 4 }, nil, 10)
    assert.same({ 10, 11, 12, 13, 11, 12, 13, 14 }, y:tolist())
  end)

  on_two("takes the mesh and the placements of its arguments", function()
    local mesh = dt.mesh({ 2 }, { names = { "x" } })
    local x = dt.ones({ 8 }, { mesh = mesh, placements = { S(0) } })
    local y = dt.local_map(double, { out_placements = { { R } }, in_placements = { false } })(x)
    assert.same({ mesh, { 2, 2, 2, 2 } }, { y.mesh, y:tolist() })
  end)

  on_two("reshards arguments only when told to", function(x)
    local options = { out_placements = { { R } }, in_placements = { { R } }, reshard_inputs = true }
    local y = dt.local_map(double, options)(x)
    assert.same({ { R }, { 0, 2, 4, 6, 2, 4, 6, 8 } }, { y.placements, y:tolist() })
    options.reshard_inputs = false
    expect.failure(function() dt.local_map(double, options)(x) end, "in_placements", "[Shard(0)]")
  end)

  on_two("takes global shapes in place of exchanging sizes", function(x)
    local y = dt.local_map(double, { out_placements = { { S(0) } }, out_shapes = { { 8 } } })(x)
    assert.same({ 0, 2, 4, 6, 2, 4, 6, 8 }, y:tolist())
  end)

  on_two("checks its options and results", function(x)
    local function run(fn, options) dt.local_map(fn, options)(x) end
    expect.failure(function() run(double, {}) end, "out_placements")
    expect.failure(function() run(double, { out_placements = { S(0) } }) end, "list or false")
    expect.failure(function() run(double, { out_placements = { { R }, { R } } }) end, "gave 1 result")
    expect.failure(function() run(tostring, { out_placements = { { R } } }) end, "plain tensor")
    expect.failure(function() run(double, { out_placements = { { R } }, in_placements = {} }) end, "got 1 argument")
  end)

  on_two("refuses the shared random stream, but only while it runs", function(x)
    local options = { out_placements = { { S(0) } } }
    expect.failure(function() dt.local_map(dt.rand_like, options)(x) end, "dt.generator")
    local function own(piece) return dt.rand_like(piece, { generator = dt.generator(rank) }) end
    assert.same({ 8 }, dt.local_map(own, options)(x).shape)
    assert.same({ 1 }, dt.rand({ 1 }).shape)
    dt.manual_seed(0)
  end)

  it("gives ranks outside the mesh the metadata of its results", function()
    dt.manual_seed(0)
    local x = dt.ones({ 5, 3 }, { mesh = dt.mesh { math.min(dt.world_size(), 2) }, placements = { S(0) } })
    local y = dt.local_map(function(piece) return piece:argmax(1) end, { out_placements = { { S(0) } } })(x)
    assert.same({ { 5 }, "int64" }, { y.shape, y.dtype })
    assert.same({ 0, 0, 0, 0, 0 }, y:redistribute(dt.mesh(), { R }):tolist())
  end)
end)
