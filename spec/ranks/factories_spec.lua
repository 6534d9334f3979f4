local ffi = require "ffi"
local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, SS, R, P = dt.Shard, dt.StridedShard, dt.Replicate(), dt.Partial
local size = dt.world_size()

local function each_layout(ndim, test)
  for _, placement in ipairs { R, S(0), S(ndim - 1), SS(ndim - 1, 3), P(), P "avg", P "min", P "product" } do
    test { placements = { placement } }
    if size == 4 then
      test { mesh = dt.mesh({ 2, 2 }, { ranks = { 2, 0, 3, 1 } }), placements = { placement, S(0) } }
    end
  end
end

describe("factories", function()
  it("give the stated values in every layout", function()
    each_layout(1, function(options)
      expect.no_traffic(function() dt.arange(0, 100, options) end)
      assert.same({ 0, 0, 0 }, dt.zeros({ 3 }, options):tolist())
      assert.same({ 2.5, 2.5 }, dt.full({ 2 }, 2.5, options):tolist())
      assert.same({ 10, 7, 4, 1, -2 }, dt.arange(10, -3, -3, options):tolist())
      assert.same({ 0, 0.25, 0.5, 0.75, 1 }, dt.linspace(0, dt.tensor(1), 5, options):tolist())
      assert.same({ 3 }, dt.linspace(3, 9, 1, options):tolist())
      assert.same({ 1, 10, 100, 1000 }, dt.logspace(0, 3, 4, options):tolist())
      assert.same(dt.linspace(0.1, 0.9, 23):tolist(), dt.linspace(0.1, 0.9, 23, options):tolist())
      assert.same({ 1, 1 }, dt.ones_like(dt.empty({ 2 }, options)):tolist())
    end)
    assert.same({ 0.5, 1, 2 }, dt.logspace(-1, 1, 3, { base = 2 }):tolist())
  end)

  it("choose dtypes", function()
    assert.equal("float32", dt.tensor { 1, 2 }.dtype)
    assert.equal("bool", dt.tensor { true }.dtype)
    assert.equal("float32", dt.full({ 1 }, 3).dtype)
    assert.equal("bool", dt.full({ 1 }, false).dtype)
    assert.equal("int16", dt.full({ 1 }, dt.tensor(3, { dtype = "int16" })).dtype)
    assert.equal("int64", dt.arange(0, 3).dtype)
    assert.equal("float32", dt.arange(0, 3, 0.5).dtype)
    assert.equal("int64", dt.randint(0, 3, { 1 }).dtype)
  end)

  it("take the global value of a distributed 0-d tensor", function()
    assert.same({ 6, 6 }, dt.full({ 2 }, dt.arange(0, 4, { placements = { S(0) } }):sum()):tolist())
    local total = dt.tensor({ 1, 2, 3.5 }, { placements = { S(0) }, requires_grad = true }):sum()
    local last = dt.mesh({ 1 }, { ranks = { dt.world_size() - 1 } })
    for _, value in ipairs { total, dt.tensor(6.5, { requires_grad = true }) } do
      for _, placement in ipairs { S(0), dt.Replicate(), dt.Partial() } do
        local x = dt.full({ 3 }, value, { placements = { placement }, dtype = "int32" })
        assert.same({ { 6, 6, 6 }, { placement } }, { x:tolist(), x.placements })
      end
      local x = dt.full({ 2 }, value)
      assert.same({ { 6.5, 6.5 }, false }, { x:tolist(), x.requires_grad })
      assert.same({ 0, 2 }, dt.full({ 0, 2 }, value).shape)
      assert.same(last:coordinate() and { 6.5 } or {}, dt.full({ 1 }, value, { mesh = last }):to_local():tolist())
    end
  end)

  it("hold complex values and large integers exactly", function()
    local z = dt.full({ 3 }, ffi.new("complex", 1, 2), { placements = { S(0) } })
    local total = (z * z):sum():item()
    assert.same({ -9, 12 }, { total.re, total.im })
    local large = ffi.new("int64_t", 2 ^ 60) + 1
    assert.is_true((dt.tensor(large) + 2):item() == large + 2)
  end)
end)

describe("random numbers", function()
  it("are Philox4x32-10, with one offset for each draw", function()
    dt.manual_seed(42)
    local first, second = dt.rand({ 5 }, { placements = { S(0) } }), dt.rand { 1 }
    assert.same({ 0x9ceaf0, 0x77f549, 0x12bf50, 0x5742b3, 0x029337 }, (first * 2 ^ 24):tolist())
    assert.equal(0xfcdb21, second:item() * 2 ^ 24)
  end)

  it("do not depend on the layout", function()
    local function draws(options)
      local function with(dtype) return { dtype = dtype, mesh = options.mesh, placements = options.placements } end
      dt.manual_seed(7)
      return {
        dt.rand({ 5, 7 }, options):tolist(),
        dt.randn({ 5, 7 }, options):tolist(),
        dt.randn({ 3, 5 }, with "float64"):tolist(),
        dt.rand({ 3, 5 }, with "bfloat16"):tolist(),
        dt.randint(-5, 1000, { 5, 7 }, options):tolist(),
        dt.empty({ 4, 3 }, options):normal_(2, 3):tolist(),
        dt.empty({ 4, 3 }, options):transpose(0, 1):uniform_(-1, 1):tolist(),
        dt.dropout(dt.ones({ 8, 2 }, options), 0.5):tolist(),
      }
    end
    local expected = draws {}
    each_layout(2, function(options) assert.same(expected, draws(options)) end)
  end)

  it("of complex64 are pairs of float32 draws", function()
    dt.manual_seed(5)
    local parts = dt.rand { 3, 2 }:tolist()
    dt.manual_seed(5)
    for i, z in ipairs(dt.rand({ 3 }, { dtype = "complex64", placements = { S(0) } }):tolist()) do
      assert.same(parts[i], { z.re, z.im })
    end
  end)

  it("advance on ranks outside the mesh too", function()
    dt.manual_seed(1)
    dt.rand({ 2 }, { mesh = dt.mesh { 1 } })
    assert.same({ seed = 1, offset = 1 }, dt.default_generator():state())
  end)

  it("from a generator leave the shared stream alone", function()
    dt.manual_seed(3)
    local own = dt.rand({ 4 }, { generator = dt.generator(3) }):tolist()
    assert.same(own, dt.rand { 4 }:tolist())
  end)

  if size > 1 then
    it("are refused when the ranks' streams differ", function()
      dt.manual_seed(0)
      if dt.rank() == 1 then
        dt.rand { 1 }
      end
      expect.failure(function() dt.rand({ 4 }, { placements = { S(0) } }) end, "dt.generator")
      dt.manual_seed(0)
    end)
  end
end)
