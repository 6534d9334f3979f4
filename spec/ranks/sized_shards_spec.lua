local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, R = dt.Shard, dt.Replicate()
local RANKS, RANK = dt.world_size(), dt.rank()

local function counting(shape, placements, mesh)
  local count = 1
  for _, size in ipairs(shape) do count = count * size end
  local whole = dt.arange(0, count, {dtype = "float32"}):reshape(shape)
  return dt.distribute_tensor(whole, mesh, placements, {src_data_rank = false}), whole
end

local function lengths(x, dim)
  local list = {}
  for position, rank in ipairs(x.mesh.ranks) do
    list[position] = 0
    for _, range in ipairs(x:local_ranges(rank)[dim + 1]) do list[position] = list[position] + range[2] - range[1] end
  end
  return list
end

local function by_rank(size_of)
  local sizes, total = {}, 0
  for rank = 0, RANKS - 1 do
    sizes[rank + 1] = size_of(rank)
    total = total + sizes[rank + 1]
  end
  return sizes, total
end

local function refuses(fragment, fn, a, b, c)
  expect.failure(function() fn(a, b, c) end, fragment)
end

local function bytes_received(fn)
  local before = dt.comm_stats().bytes_received
  fn()
  return dt.comm_stats().bytes_received - before
end

describe("a shard of chosen sizes", function()
  it("gives each rank its size, or a share in proportion", function()
    local sizes, total = by_rank(function(rank) return rank * 2 + 1 end)
    assert.same(sizes, lengths(counting({total, 2}, {S(0, {sizes = sizes})}), 0))
    assert.same(by_rank(function(rank) return rank * 6 + 3 end),
      lengths(counting({2, 3 * total}, {S(-1, {sizes = sizes})}), 1))
  end)

  it("is one object for equal sizes, reads back from its text, and is a Shard if they are even", function()
    assert.equal(S(0, {sizes = {1, 3}}), S(0, {sizes = {1, 3}}))
    local text = "[Shard(0, sizes=[1, 3]), StridedShard(1, 3, block=64), StridedShard(0, 2, sizes=[0, 5])]"
    assert.equal(text, tostring(dt.parse_placements(text)))
    assert.same({1, 3}, dt.parse_placements(text)[1].sizes)
    assert.equal(S(0), counting({3 * RANKS}, {S(0, {sizes = by_rank(function() return 3 end)})}).placements[1])
  end)

  it("refuses bad sizes", function()
    refuses("cannot be negative", S, 0, {sizes = {1, -1}})
    refuses("a size", S, 0, {sizes = {1.5}})
    refuses("got none", S, 0, {sizes = {}})
    refuses("not both", S, 0, {sizes = {1}, block = 2})
    refuses("a block has 1 to", S, 0, {block = 0})
    refuses("has 5 sizes, but axis 0", dt.zeros, {5}, {placements = {S(0, {sizes = {1, 1, 1, 1, 1}})}})
  end)

  it("keeps blocks whole, so that heads are split off and merged without moving", function()
    local x, whole = counting({2, 5 * 4}, {S(1, {block = 4})})
    local per_rank = math.ceil(5 / RANKS)
    assert.same(by_rank(function(rank) return 4 * math.max(0, math.min(per_rank, 5 - rank * per_rank)) end),
      lengths(x, 1))
    local heads, merged, flat = unpack(expect.no_traffic(function()
      local split = x:reshape({2, 5, 4})
      return {split, split:flatten(1, 2), split:reshape({-1})}
    end))
    assert.equal(S(1), heads.placements[1])
    assert.equal(x.placements[1], merged.placements[1])
    assert.same(whole:reshape({-1}):tolist(), flat:tolist())
  end)

  it("moves its cuts to the edges of a reshape's rows, and is not gathered", function()
    local sizes, total = by_rank(function(rank) return rank == 0 and 41 or rank == 1 and 39 or 40 end)
    if RANKS == 1 then return end
    local x, whole = counting({total}, {S(0, {sizes = sizes})})
    local rows
    assert.is_true(bytes_received(function() rows = x:reshape({-1, 4}) + 0 end) <= 4)
    assert.equal(S(0), rows.placements[1])
    assert.same(whole:reshape({-1, 4}):tolist(), rows:tolist())
  end)

  it("lets go of sizes that are no longer used", function()
    local alive = setmetatable({}, {__mode = "k"})
    for i = 1, 100 do alive[dt.zeros({i + 1}, {placements = {S(0, {block = i})}}).placements[1]] = true end
    expect.live_bytes()
    for placement in pairs(alive) do assert.equal(S(0), placement) end
  end)
end)

describe("from_local with pieces of any sizes", function()
  local meshes = {dt.mesh(), RANKS == 4 and dt.mesh({2, 2}, {ranks = {2, 0, 3, 1}}) or nil}

  it("joins them in the order of the mesh, and gives each its gradient", function()
    for _, mesh in ipairs(meshes) do
      local expected, own = {}, nil
      for position, rank in ipairs(mesh.ranks) do
        if rank == RANK then own = dt.arange(#expected, #expected + position * 5 % 4, {dtype = "float32"}) end
        for _ = 1, position * 5 % 4 do expected[#expected + 1] = #expected end
      end
      own:requires_grad_()
      local x = dt.from_local(own, mesh, {S(0), mesh.ndim == 2 and S(0) or nil})
      assert.same(expected, x:tolist())
      local squares = x * x
      squares:sum():backward()
      assert.same((own:detach() * 2):tolist(), own.grad:tolist())
    end
  end)

  it("keeps the parts that the placements list, which the pieces' lengths do not tell", function()
    local sizes = by_rank(function(rank) return rank + 1 end)
    for rank = 1, RANKS do sizes[RANKS + rank] = RANKS + 1 - rank end -- so all pieces are equally long
    local x, whole = counting({RANKS * (RANKS + 1), 2}, {dt.StridedShard(0, 2, {sizes = sizes})})
    assert.same(whole:tolist(), dt.from_local(x:to_local(), x.mesh, x.placements):tolist())
  end)

  it("tells a rank outside the mesh the shape by the sizes", function()
    if RANKS < 3 then return end
    local x = dt.from_local(dt.ones({RANK == 1 and 7 or 3}), dt.mesh({2}, {ranks = {0, 1}}), {S(0, {sizes = {3, 7}})})
    assert.equal(10, x:redistribute(dt.mesh(), {R}):sum():item())
  end)

  it("refuses pieces that make no tensor", function()
    if RANKS == 1 then return end
    refuses("do not fit", dt.from_local, dt.zeros({2, RANK + 1}), dt.mesh(), {S(0)})
  end)
end)

describe("a slice", function()
  it("keeps the cuts of its base, with any step, and shares its memory", function()
    local layouts = {{dt.mesh(), {S(0)}}, RANKS == 4 and {dt.mesh({2, 2}), {S(0), S(0)}} or nil}
    for _, layout in ipairs(layouts) do
      for _, range in ipairs {{1, 12, 1}, {0, 3, 1}, {7, 7, 1}, {9, 13, 1}, {1, 13, 3}, {0, 13, 5}, {2, 9, 20}} do
        local x, whole = counting({13, 2}, layout[2], layout[1])
        local part = expect.no_traffic(function() return x:slice(0, unpack(range)):add_(100) end)
        assert.same(whole:slice(0, unpack(range)):add_(100):tolist(), part:tolist())
        assert.same(whole:tolist(), x:tolist())
      end
    end
  end)

  it("makes a stencil receive only its halo", function()
    for _, n in ipairs {16, 18, 67} do
      local u, whole = counting({n, n}, {S(0)})
      local inner, low, high = {1, n - 1}, {0, n - 2}, {2, n}
      local function sweep(x)
        x[{inner, inner}] = (x[{inner, low}] + x[{inner, high}] + x[{low, inner}] + x[{high, inner}]) * 0.25
      end
      local neighbours = (RANK > 0 and 1 or 0) + (RANK < RANKS - 1 and 1 or 0)
      assert.equal(neighbours * (n - 2) * 4, bytes_received(function() sweep(u) end))
      sweep(whole)
      assert.same(whole:tolist(), u:tolist())
    end
  end)

  it("is spread evenly by chunk, and for a local_map that asks for a Shard", function()
    local x = counting({8 * RANKS}, {S(0)})
    assert.equal(S(0), x:chunk(2)[1].placements[1])
    local size_of = dt.local_map(function(piece) return piece:size(0) end,
      {out_placements = {false}, in_placements = {{S(0)}}})
    assert.equal(4, size_of(x:slice(0, 0, 4 * RANKS)))
  end)
end)

describe("a parameter that was made from a slice", function()
  it("gets the even pieces of its parallel style", function()
    local layer, fused, whole = dt.nn.Linear(2, 4 * RANKS), counting({12 * RANKS, 2}, {S(0)})
    layer.weight = dt.nn.Parameter(fused:slice(0, 0, 4 * RANKS):clone())
    dt.parallelize(layer, dt.mesh(), {[""] = dt.parallel.Colwise()})
    assert.same(whole:slice(0, 4 * RANK, 4 * RANK + 4):tolist(), layer.weight:to_local():tolist())
  end)
end)

describe("local_map on slices", function()
  local n = 6 * RANKS
  local function fill(piece) piece:fill_(-1) end

  it("gives the function pieces that go together", function()
    for _, in_placements in ipairs {false, {false, {S(0)}}} do
      local x, whole = counting({n}, {S(0)})
      local multiply = dt.local_map(dt.mul, {out_placements = {{S(0)}}, in_placements = in_placements or nil})
      local function run(u, product)
        local y = product(u:requires_grad_():slice(0, 0, n - 5), u:slice(0, 5, n))
        y:sum():backward()
        return {y:tolist(), u.grad:tolist()}
      end
      assert.same(run(whole, dt.mul), run(x, multiply))
    end
  end)

  it("cuts a result as its argument, given out_shapes or outside the mesh", function()
    local x, whole = counting({n}, {S(0)})
    local negate = dt.local_map(dt.neg, {out_placements = {{S(0)}}, out_shapes = {{n - 3}}})
    local expected = whole:slice(0, 3):neg():tolist()
    assert.same(expected, expect.no_traffic(function() return negate(x:slice(0, 3)) end):tolist())
    if RANKS < 3 then return end
    x = counting({n}, {S(0)}, dt.mesh({2}, {ranks = {2, 0}}))
    local y = dt.local_map(dt.neg, {out_placements = {{S(0)}}})(x:slice(0, 3))
    assert.same(expected, y:redistribute(dt.mesh(), {R}):tolist())
  end)

  it("lets a write reach an argument that has not moved, and refuses one that would be lost", function()
    local blocks = {S(0, {block = 4})}
    local x = counting({n}, blocks)
    dt.local_map(fill, {out_placements = {}, in_placements = {blocks}})(x)
    assert.equal(-n, x:sum():item())
    if RANKS == 1 then return end
    local fill_evenly = dt.local_map(fill, {out_placements = {}, in_placements = {{S(0)}}})
    expect.failure(function() fill_evenly(counting({n}, {S(0)}):slice(0, 4)) end, "wrote to argument 1, but had a copy")
  end)
end)

describe("tensor parallelism with a block", function()
  local nn, parallel, DIM = dt.nn, dt.parallel, 4
  local Attention = nn.Module:extend("BlockAttention")
  function Attention:init(heads, groups)
    self.q, self.kv, self.out = nn.Linear(6, heads * DIM), nn.Linear(6, 2 * groups * DIM), nn.Linear(heads * DIM, 6)
  end
  function Attention:forward(x)
    local function heads(y) return y:reshape({2, 3, -1, DIM}):transpose(1, 2) end
    local k, v = unpack(self.kv(x):chunk(2, -1))
    return self.out(dt.attention(heads(self.q(x)), heads(k), heads(v), {causal = true}):transpose(1, 2):flatten(2, 3))
  end

  it("keeps whole heads on any number of ranks, so that only the output is reduced", function()
    for _, counts in ipairs {{9, 3}, {5, 5}, {14, 7}} do
      local heads, groups = unpack(counts)
      dt.manual_seed(1)
      local whole, x = Attention(heads, groups), dt.randn({2, 3, 6})
      dt.manual_seed(1)
      local model = dt.parallelize(Attention(heads, groups), dt.mesh(), {
        q = parallel.Colwise {block = heads / groups * DIM},
        kv = parallel.Colwise {fused = 2, block = DIM},
        out = parallel.Rowwise {block = heads / groups * DIM},
      })
      local input, before = dt.distribute_tensor(x, dt.mesh(), {R}), dt.comm_stats().collectives
      local y = model(input)
      assert.equal(RANKS > 1 and 1 or 0, dt.comm_stats().collectives - before)
      y:pow(2):sum():backward()
      whole(x):pow(2):sum():backward()
      assert.is_true((model.kv.weight.grad:full_tensor() - whole.kv.weight.grad):abs():max():item() < 1e-4)
    end
  end)
end)
