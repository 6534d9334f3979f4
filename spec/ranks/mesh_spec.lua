local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, SS, R, P = dt.Shard, dt.StridedShard, dt.Replicate(), dt.Partial
local size, rank = dt.world_size(), dt.rank()

describe("a mesh", function()
  it("is by default 1-D over all ranks", function()
    local mesh = dt.mesh()
    assert.same({ { size }, 1, { rank } }, { mesh.shape, mesh.ndim, mesh:coordinate() })
    assert.equal(os.getenv "DTLUA_DEVICE", mesh.device)
    assert.equal(mesh, dt.mesh { -1 })
    assert.equal(mesh, dt.zeros({ 2 }, { placements = { R } }).mesh)
    assert.is_nil(dt.zeros { 2 }.mesh)
  end)

  it("is the default while in use, also after an error", function()
    local named = dt.mesh({ -1 }, { names = { "x" } })
    assert.same({ named, 7 }, { named:use(function(n) return dt.distribute_tensor(dt.ones { 1 }).mesh, n end, 7) })
    assert.has_error(function() named:use(error, "stop", 0) end, "stop")
    assert.equal(dt.mesh(), dt.distribute_tensor(dt.ones { 1 }).mesh)
  end)

  it("refuses bad shapes, ranks and names", function()
    expect.failure(function() dt.mesh { size + 1 } end, "dtlua -n")
    expect.failure(function() dt.mesh { 0 } end, "positive")
    expect.failure(function() dt.mesh { -1, -1 } end, "one may be -1")
    expect.failure(function() dt.mesh { 2 ^ 32 + 1 } end, "too large")
    expect.failure(function() dt.mesh({ 2 }, { ranks = { 0, 0 } }) end, "twice")
    expect.failure(function() dt.mesh({ 1 }, { ranks = { size } }) end, "no rank")
    expect.failure(function() dt.mesh({ 1, 1 }, { names = { "a", "a" } }) end, "two axes")
    expect.failure(function() dt.mesh({ 1 }, { name = { "a" } }) end, 'did you mean "names"')
    expect.failure(function() dt.mesh({ 1 }, { names = { "tp" } }):size "dp" end, 'no axis "dp"')
  end)

  if size == 4 then
    it("has sub-meshes", function()
      local mesh = dt.mesh({ 2, -1 }, { names = { "dp", "tp" }, ranks = { 3, 1, 0, 2 } })
      assert.same(({ { 1, 0 }, { 0, 1 }, { 1, 1 }, { 0, 0 } })[rank + 1], mesh:coordinate())
      assert.same(rank % 2 == 1 and { 3, 1 } or { 0, 2 }, mesh:sub("tp").ranks)
      assert.same({ "tp" }, mesh:sub(-1).names)
      assert.same({ 3, 0, 1, 2 }, mesh:sub("tp", "dp").ranks)
      assert.same({ 1, 2 }, mesh:select("tp", 1).ranks)
      assert.equal(dt.mesh({ 4 }, { names = { "all" }, ranks = { 3, 1, 0, 2 } }), mesh:flatten "all")
      local x = dt.from_local(dt.tensor { rank }, mesh:sub "tp", { S(0) })
      assert.same(mesh:sub("tp").ranks, x:tolist())
    end)

    it("cuts nested and strided shards", function()
      local function held(x)
        local all = {}
        for other = 0, 3 do
          all[other + 1] = x:local_ranges(other)[1]
        end
        return all
      end
      assert.same({ { { 0, 3 } }, { { 3, 5 } }, { { 5, 8 } }, { { 8, 10 } } },
        held(dt.zeros({ 10 }, { mesh = dt.mesh { 2, 2 }, placements = { S(0), S(0) } })))
      local strided = dt.arange(0, 9, { placements = { SS(0, 2) } })
      assert.same({ { { 0, 2 }, { 5, 6 } }, { { 2, 4 }, { 6, 7 } }, { { 4, 5 }, { 7, 8 } }, { { 8, 9 } } },
        held(strided))
      assert.same(({ { 0, 1, 5 }, { 2, 3, 6 }, { 4, 7 }, { 8 } })[rank + 1], strided:to_local():tolist())
    end)
  end
end)

describe("placements", function()
  local mesh = dt.mesh({ 1, -1 }, { names = { "dp", "tp" } })
  local function make(placements)
    return (dt.zeros({ 4, 4 }, { mesh = mesh, placements = placements }))
  end

  it("compare, print and parse", function()
    local list = { S(0), R, P "sum", SS(0, 2) }
    assert.equal(P(), P "sum")
    assert.not_equal(S(0), S(1))
    assert.same(list, dt.parse_placements "Shard(0), Replicate(), Partial(sum), StridedShard(0, 2)")
    assert.equal("[Partial(max), Shard(1)]", tostring(make { P "max", S(-1) }.placements))
    assert.same({ P "max", S(1) }, dt.parse_placements "[Partial(max), Shard(1)]")
    expect.failure(function() dt.parse_placements "Shard(x)" end, "cannot read")
  end)

  it("may be keyed by axis name, or left out", function()
    assert.same({ R, S(1) }, make { tp = S(1) }.placements)
    assert.same({ R, R }, make().placements)
  end)

  it("are checked against the mesh and the tensor", function()
    expect.failure(function() make { S(0) } end, "needs 2 placements")
    expect.failure(function() make(S(0)) end, "write {Shard(0)}")
    expect.failure(function() make { S(0), "Shard(1)" } end, "the string")
    expect.failure(function() make { S(0), R, tp = R } end, "not both")
    expect.failure(function() make { pt = S(0) } end, 'did you mean "tp"')
    expect.failure(function() make { R, S(2) } end, "cannot shard dim 2")
    expect.failure(function() make { P "max", P "sum" } end, "only sum and avg mix")
    expect.failure(function() P "mean" end, "not a reduction")
  end)
end)

describe("distribute_tensor", function()
  it("takes the values from the chosen rank", function()
    for _, placement in ipairs { R, S(0), P() } do
      local x = dt.distribute_tensor(dt.full({ 3 }, rank), nil, { placement }, { src_data_rank = size - 1 })
      assert.same({ size - 1, size - 1, size - 1 }, x:tolist())
    end
  end)

  it("gives a distributed tensor back only in the layout that it has", function()
    local x = dt.distribute_tensor(dt.ones { 3 }, nil, { S(0) })
    assert.is_true(x == dt.distribute_tensor(x, nil, { S(0) }))
    expect.failure(function() dt.distribute_tensor(x, nil, { R }) end, "redistribute")
    expect.failure(function() dt.from_local(x) end, "already distributed")
    expect.failure(function() dt.distribute_tensor(dt.ones { 3 }, nil, nil, { src_data_rank = size }) end, "positions")
    expect.failure(function() dt.distribute_tensor(dt.ones { 3 }, nil, nil, { src_data_rank = -1 }) end, "negative")
  end)
end)
