local dt = require "dtlua"
local expect = require "spec.support.expect"
local sampling = require "spec.support.sampling"

local S, SS, R, P = dt.Shard, dt.StridedShard, dt.Replicate(), dt.Partial
local size, rank = dt.world_size(), dt.rank()

local function nested(shape, element)
  local count = 0
  local function build(depth)
    if depth > #shape then
      count = count + 1
      return element(count - 1)
    end
    local list = {}
    for i = 1, shape[depth] do
      list[i] = build(depth + 1)
    end
    return list
  end
  return build(1)
end

local function layouts_of(mesh, ndim)
  local choices = { R, P "sum", P "avg", P "max", P "min", P "product" }
  for d = 0, ndim - 1 do
    choices[#choices + 1], choices[#choices + 2] = S(d), SS(d, 2)
  end
  local function linear(op) return op == "sum" or op == "avg" end
  local all = {}
  for _, first in ipairs(choices) do
    for _, second in ipairs(mesh.ndim == 2 and choices or { false }) do
      local a, b = first.op, second and second.op
      if not (a and b) or a == b or (linear(a) and linear(b)) then
        all[#all + 1] = { first, second or nil }
      end
    end
  end
  return all
end

-- Element i of the value is i + 1, as terms that differ from rank to rank.
local TERMS = {
  sum = function(x, at, n) return at == 0 and x - 3 * (n - 1) or x * 0 + 3 end,
  avg = function(x, at, n) return x + (at == 0 and 1 - n or 1) end,
  max = function(x, at, n) return x - (at == n - 1 and 0 or at + 1) end,
  min = function(x, at) return x + at end,
  product = function(x, at, n) return at == n - 1 and x * (-1) ^ (n - 1) or x * 0 - 1 end,
}

local function counting(shape, mesh, layout)
  local numel, cuts = 1, {}
  for _, length in ipairs(shape) do
    numel = numel * length
  end
  for axis, placement in ipairs(layout) do
    cuts[axis] = placement.op and R or placement
  end
  local whole = dt.arange(1, numel + 1, { dtype = "float32" }):reshape(shape)
  local piece = dt.distribute_tensor(whole, mesh, cuts, { src_data_rank = false }):to_local()
  for axis, at in ipairs(mesh:coordinate() or {}) do
    piece = layout[axis].op and TERMS[layout[axis].op](piece, at, mesh.shape[axis]) or piece
  end
  return dt.from_local(piece, mesh, layout, { shape = shape })
end

local function check_pairs(from_mesh, to_mesh, every)
  local seed = 1
  for _, shape in ipairs { { 5, 3 }, { 1, 2 }, { 0, 4 }, {}, { 7 } } do
    local expected = nested(shape, function(i) return i + 1 end)
    for _, from in ipairs(layouts_of(from_mesh, #shape)) do
      dt.scope(function()
        local x = counting(shape, from_mesh, from)
        for _, to in ipairs(layouts_of(to_mesh, #shape)) do
          seed = seed * 16807 % 2147483647
          if seed % sampling.every(every) == 0 then
            local y = x:redistribute(to_mesh, to)
            assert.same(to, y.placements)
            if to_mesh:coordinate() then
              assert.same(expected, y:tolist(), x:explain(to_mesh, to))
            end
          end
        end
      end)
    end
  end
end

local function reversed_mesh()
  local ranks = {}
  for i = 1, size do
    ranks[i] = size - i
  end
  return dt.mesh({ size }, { ranks = ranks })
end

describe("redistribute #transport", function()
  it("keeps the value between every pair of layouts on a 1-D mesh", function()
    check_pairs(dt.mesh(), dt.mesh(), 1)
  end)

  if size == 4 then
    it("keeps the value between pairs of layouts on a 2x2 mesh", function()
      check_pairs(dt.mesh { 2, 2 }, dt.mesh { 2, 2 }, 4)
    end)

    it("keeps the value between a 2x2 mesh and one of three ranks", function()
      local three = dt.mesh({ 3 }, { ranks = { 3, 0, 2 } })
      check_pairs(dt.mesh { 2, 2 }, three, 3)
      check_pairs(three, dt.mesh { 2, 2 }, 3)
    end)
  end

  it("keeps the value between reordered and disjoint meshes", function()
    check_pairs(dt.mesh(), reversed_mesh(), 2)
    check_pairs(dt.mesh():select(0, -1), dt.mesh { math.max(size - 1, 1) }, 2)
  end)

  it("keeps the value of every dtype", function()
    for dtype in ("bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"):gmatch "%S+" do
      local whole = (dt.arange(0, 35) % 5):reshape { 7, 5 }:to(dtype)
      local x = dt.distribute_tensor(whole, nil, { S(0) })
      for _, placement in ipairs { S(1), P "sum", SS(0, 3), P "product", R, P "avg", S(0) } do
        x = x:redistribute { placement }
        assert.equal(dtype, x.dtype)
        assert.is_true(x:full_tensor():eq(whole):all():item(), dtype .. " " .. tostring(placement))
      end
    end
  end)

  it("moves tensors of many frames, from strided memory too", function()
    local rows, columns = (os.getenv "DTLUA_CHUNK_BYTES" and 1 or sampling.count(30)) * 37, 1013
    local whole = dt.arange(0, rows * columns, { dtype = "int32" }):reshape { rows, columns }
    local x = dt.distribute_tensor(whole, nil, { S(1) }):transpose(0, 1)
    for _, placement in ipairs { SS(1, 3), S(0), P(), S(1), P(), R } do
      x = x:redistribute { placement }
      assert.is_true(x:full_tensor():eq(whole:transpose(0, 1)):all():item())
    end
  end)

  it("reduces in the order of the mesh, so that replicas are identical #cpu #direct", function()
    local terms = { 1e8, 1, -1e8, 1 }
    local total = dt.from_local(dt.full({ 50 }, terms[rank + 1]), nil, { P() }):redistribute { R }
    assert.same(nested({ 50 }, function() return ({ 1e8, 1e8, 0, 1 })[size] end), total:to_local():tolist())
  end)

  it("wraps 8-bit sums everywhere in a buffer", function()
    local x = dt.from_local(dt.full({ 70 }, 200, { dtype = "uint8" }), nil, { P() })
    assert.same(nested({ 70 }, function() return 200 * size % 256 end), x:tolist())
  end)

  it("keeps the sign of a zero in a new Partial", function()
    assert.equal(-math.huge, 1 / dt.full({}, -0.0, { placements = { R } }):redistribute { P() }:item())
  end)

  it("gives a copy, even in the same layout", function()
    local x = dt.ones({ 4 }, { placements = { R } })
    x:redistribute { R }:zero_()
    x:full_tensor():zero_()
    assert.same({ 1, 1, 1, 1 }, x:tolist())
  end)

  it("receives only what a rank lacks #direct", function()
    local x = dt.zeros({ 12, 12 }, { placements = { S(0) } })
    local function received(from, placement)
      local before = dt.comm_stats().bytes_received
      from:redistribute { placement }
      return dt.comm_stats().bytes_received - before
    end
    local bytes = 12 * 12 * 4
    assert.equal(bytes - bytes / size, received(x, R))
    assert.equal(bytes / size - bytes / size ^ 2, received(x, S(1)))
    assert.equal(0, received(x, P()))
    assert.equal(0, received(x:redistribute { R }, S(1)))
    assert.equal(bytes / size * (size - 1), received(x:redistribute { P() }, S(0)))
    assert.equal(2 * bytes / size * (size - 1), received(x:redistribute { P() }, R))
  end)

  it("casts on the way, without rounding the terms of a Partial", function()
    local x = dt.tensor({ 1.5, 2.5, 3.5, 4.5 }, { placements = { S(0) } })
    local y = x:redistribute({ R }, { forward_dtype = "bfloat16" })
    assert.same({ "bfloat16", { 1.5, 2.5, 3.5, 4.5 } }, { y.dtype, y:tolist() })
    local term = size == 1 and 1 or ({ 70000, -69999, 0, 0 })[rank + 1]
    local terms = dt.from_local(dt.tensor { term }, nil, { P() })
    assert.same({ 1 }, terms:redistribute({ R }, { forward_dtype = "float16" }):tolist())
    local halves = dt.from_local(dt.tensor({ rank == 0 and 256 or 1 }, { dtype = "bfloat16" }), nil, { P() })
    assert.same({ 255 + size }, halves:redistribute({ R }, { forward_dtype = "float32" }):tolist())
  end)

  it("sends the terms of a Partial in their own dtype, and casts the sum #direct", function()
    local wide = dt.ones({ 1200 }, { placements = { P() } })
    local before = dt.comm_stats().bytes_sent
    wide:redistribute({ S(0) }, { forward_dtype = "bfloat16" })
    assert.equal(4800 / size * (size - 1), dt.comm_stats().bytes_sent - before)
  end)
end)

describe("an async redistribute #transport", function()
  local count = os.getenv "DTLUA_CHUNK_BYTES" and 3000 or sampling.count(1000000)
  local function ramp()
    return dt.arange(0, count, { placements = { S(0) } })
  end

  it("may be waited for in any order, around other collectives", function()
    local first = ramp():redistribute({ R }, { async = true })
    local second = (ramp() * 2):redistribute { P() }:redistribute({ R }, { async = true })
    assert.equal(count - 1, ramp():max():item())
    if rank % 2 == 0 then
      second:wait()
    end
    assert.equal(count * (count - 1) / 2, first:sum():item())
    assert.equal(count * (count - 1), second:sum():item())
  end)

  it("sends the values that the source had, though it is then changed or freed", function()
    local changed, freed = ramp(), ramp()
    local first, second = changed:redistribute({ R }, { async = true }), freed:redistribute({ R }, { async = true })
    freed:free()
    changed:zero_()
    assert.equal(count * (count - 1), (first + second):sum():item())
  end)

  if size >= 3 then
    it("returns before its other ranks have started #cpu", function()
      local x = dt.arange(0, count, { mesh = dt.mesh { 2 }, placements = { S(0) } })
      local relay = { dt.mesh({ 2 }, { ranks = { 0, 2 } }), dt.mesh({ 2 }, { ranks = { 2, 1 } }) }
      local y = rank == 0 and x:redistribute({ R }, { async = true })
      dt.barrier(relay[1]) -- rank 1 is held back, through rank 2, until rank 0 has come this far
      dt.barrier(relay[2])
      y = y or x:redistribute({ R }, { async = true })
      if rank < 2 then
        assert.equal(count - 1, y[-1]:item())
      end
    end)
  end
end)

describe("explain", function()
  expect.on_mesh(it, { 2 }, "names the collective and counts each rank's bytes", function()
    local x = dt.zeros({ 5, 3 }, { placements = { S(0) } })
    local text = expect.no_traffic(function() return x:explain { R } end)
    assert.matches("all-gather", text, 1, true)
    assert.matches("rank 0: sends 36 bytes, receives 24 bytes", text, 1, true)
    assert.matches("rank 1: sends 24 bytes, receives 36 bytes", text, 1, true)
    assert.matches("all-to-all", x:explain { S(1) }, 1, true)
    assert.matches("all-reduce", x:sum(0):explain { R }, 1, true)
    assert.matches("reduce-scatter", x:sum(0):explain { S(0) }, 1, true)
  end)
end)
