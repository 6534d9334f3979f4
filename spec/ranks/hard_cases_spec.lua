-- Small inputs that other distributed-tensor systems get wrong.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, SS, R, P = dt.Shard, dt.StridedShard, dt.Replicate(), dt.Partial
local rank = dt.rank()

local function on(ranks, name, test)
  expect.on_mesh(it, { ranks }, name, test)
end

local function placed(values, placement, dtype)
  return dt.tensor(values, { placements = { placement }, dtype = dtype })
end

local function pieces(first, second, placement, options)
  return dt.from_local(dt.tensor(rank == 0 and first or second, options), nil, { placement })
end

describe("means", function()
  on(2, "divide by the global count", function()
    local x = placed({ 1, 2, 6 }, S(0))
    assert.near(3, x:mean():item(), 1e-6)
    assert.near(7, x:var():item(), 1e-5)
    assert.near(13.6667, dt.mse_loss(x, dt.zeros_like(x)):item(), 1e-4)
  end)

  on(2, "do so in their gradients", function()
    local x = placed({ 1, 2, 6 }, S(0), "float64"):requires_grad_()
    x:mean():backward()
    assert.same({ 1 / 3, 1 / 3, 1 / 3 }, x.grad:tolist())
    x = placed({ 1, 2, 6, 3 }, S(0)):requires_grad_()
    dt.mse_loss(x, placed({ 0, 0, 0, 0 }, S(0))):backward()
    assert.same({ 0.5, 1, 3, 1.5 }, x.grad:tolist())
  end)

  on(2, "count only the labels that are not ignored", function()
    local scores, ids = placed({ { -1 }, { -2 }, { -6 }, { -9 } }, S(0)), placed({ 0, 0, 0, -100 }, S(0), "int64")
    local loss = dt.nll_loss(scores, ids)
    assert.equal(3, expect.no_traffic(function() return loss:item() end))
  end)
end)

describe("a Partial", function()
  on(2, "counts a number once", function()
    local total = placed({ 1, 2, 3, 4 }, S(0)):sum()
    assert.equal(10, total:item())
    assert.equal(20, (total + 10):item())
    assert.equal(20, (total + dt.tensor(10)):item())
    assert.equal(-7, (3 - total):item())
  end)

  on(2, "is reduced before what is not linear", function()
    local x = pieces({ 1.5, -2 }, { 1.5, 3 }, P())
    assert.same({ 3, 1 }, x:to("int64"):tolist())
    assert.same({ 3, 1 }, x:relu():tolist())
    assert.same({ 9, 1 }, (x * x):tolist())
    assert.equal(1, pieces(70000, -69999, P()):to("float16"):item())
  end)

  on(2, "is filled and made with the global value", function()
    assert.same({ 5, 5 }, pieces({ 1.5, -2 }, { 1.5, 3 }, P()):fill_(5):tolist())
    for _, op in ipairs { "sum", "avg", "max", "min", "product" } do
      assert.same({ 3, 3 }, dt.full({ 2 }, 3, { placements = { P(op) } }):tolist())
    end
    assert.same({ 1, 1 }, dt.ones({ 2 }, { placements = { P() } }):tolist())
  end)

  on(2, "of integers stays exact", function()
    local total = pieces(1, 2, P(), { dtype = "int64" }) + placed(16777218, R, "int64")
    assert.same({ "int64", 16777221 }, { total.dtype, total:item() })
  end)

  on(2, "gets a bias once", function()
    local a, b = placed({ { 0, 1, 2 }, { 3, 4, 5 } }, S(1)), placed({ { 0, 1 }, { 2, 3 }, { 4, 5 } }, S(0))
    local bias = placed({ 10, 20 }, R)
    assert.same({ { 20, 33 }, { 38, 60 } }, (bias + a:matmul(b)):tolist())
    assert.same({ { 20, 33 }, { 38, 60 } }, dt.linear(a, b:transpose(0, 1), bias):tolist())
  end)

  on(2, "of a half type does not overflow on the way", function()
    local x = placed({ 60000, 60000, -60000, -60000 }, S(0), "float16")
    assert.equal(0, x:sum():item())
    assert.equal(0, x:matmul(dt.ones_like(x)):item())
  end)
end)

describe("extremes and lookups", function()
  on(2, "give global positions, and the first of a tie", function()
    local x = placed({ { 1, 2, 9, 4 }, { 8, 3, 5, 6 } }, S(1))
    assert.same({ { 9, 8 }, { 2, 0 } }, { x:max(1):tolist(), x:argmax(1):tolist() })
    assert.equal(1, placed({ { 0, 9 }, { 9, 0 } }, S(1)):argmax():item())
  end)

  on(4, "pass over an empty shard", function()
    local x = placed({ 1, 9, 3 }, S(0))
    assert.same({ 9, 1 }, { x:max():item(), x:argmax():item() })
  end)

  on(4, "fail on an empty shard as on the others", function()
    expect.failure(function() print(placed({ 1, 9, 3 }, S(0), "int64") % 0) end, "division by zero")
  end)

  on(2, "let NaN win on any rank", function()
    local x = placed({ 1, 2, 0 / 0, 3 }, S(0))
    assert.is_true(x:max():isnan():item())
    assert.is_true(x:norm({ p = math.huge }):isnan():item())
    assert.equal(2, x:argmax():item())
  end)

  on(2, "share a gradient among ties on different ranks", function()
    local x = placed({ 5, 1, 5, 2 }, S(0)):requires_grad_()
    x:max():backward()
    assert.same({ 0.5, 0, 0.5, 0 }, x.grad:tolist())
  end)

  on(2, "refuse an id that is no class, on every rank that has it", function()
    local x, source = placed({ { 1, 2, 3 }, { 4, 5, 6 } }, S(1)), placed({ { 1 }, { 2 } }, R)
    for _, id in ipairs { 3, -1 } do
      local ids, message = placed({ 0, id }, R, "int64"), ("index %d is out of range for a dim of size 3"):format(id)
      local function refused(op, ...)
        local operands, culprit = { ... }, dt.default_device() == "cpu" and op or "an earlier op on the GPU"
        expect.failure(function()
          dt[op](x, unpack(operands))
          dt.synchronize()
        end, culprit, message)
      end
      refused("cross_entropy", ids)
      refused("nll_loss", ids)
      refused("gather", 1, ids:unsqueeze(1))
      refused("scatter_add", 1, ids:unsqueeze(1), source)
    end
  end)

  on(2, "check ids against the whole table, and can be added", function()
    local weight = placed({ { 1 }, { 2 }, { 3 }, { 4 } }, S(0))
    local function rows(ids) return (dt.embedding(placed(ids, R, "int64"), weight)) end
    expect.failure(function() rows { 0, 7 }:tolist() end, "7")
    assert.same({ { 4 }, { 6 } }, (rows { 0, 3 } + rows { 2, 1 }):tolist())
  end)
end)

describe("views and writes", function()
  on(2, "reach the original", function()
    local x = placed({ 1, 2, 3, 4 }, S(0))
    x:slice(0, 0, 2):zero_()
    assert.same({ 0, 0, 3, 4 }, x:tolist())
    x = placed({ 0, 1, 2, 3 }, S(0))
    x[0] = 7
    assert.same({ 7, 1, 2, 3 }, x:tolist())
  end)

  on(4, "flatten uneven rows", function()
    local x = dt.distribute_tensor(dt.arange(0, 12):reshape { 6, 2 }, nil, { S(0) })
    assert.same({ 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 }, x:flatten():tolist())
  end)

  on(2, "cut fused q, k and v without communication", function()
    local fused = placed({ 1, 2, 3, 4, 5, 6 }, SS(0, 3))
    local result = expect.no_traffic(function()
      local q, k, v = unpack(fused:chunk(3, 0))
      return q * k + v
    end)
    assert.same({ { 8, 14 }, { S(0) } }, { result:tolist(), result.placements })
  end)
end)

describe("orders", function()
  on(2, "run across ranks", function()
    local x = placed({ 3, 1, 4, 1.5, 5 }, S(0))
    local values, indices = x:topk(2)
    assert.same({ 3, 4, 8, 9.5, 14.5 }, x:cumsum(0):tolist())
    assert.same({ { 5, 4 }, { 4, 2 } }, { values:tolist(), indices:tolist() })
  end)
end)

describe("random numbers", function()
  local function draws(options)
    dt.manual_seed(3)
    return { dt.rand({ 4 }, options):tolist(), dt.zeros({ 4 }, options):normal_():tolist(),
      dt.dropout(dt.ones({ 8 }, options), 0.5):tolist() }
  end

  it("are those of one rank", function()
    assert.same(draws(), draws { placements = { S(0) } })
  end)
end)

describe("local pieces", function()
  on(2, "may be uneven", function()
    assert.same({ 1, 2, 3, 4, 5 }, pieces({ 1, 2, 3 }, { 4, 5 }, S(0)):tolist())
    local double = dt.local_map(function(x) return x * 2 end, { out_placements = { { S(0) } } })
    assert.same({ 0, 2, 4, 6, 8 }, double(placed({ 0, 1, 2, 3, 4 }, S(0))):tolist())
  end)

  on(2, "must have one dtype", function()
    expect.failure(function()
      pieces({ 1 }, { 1 }, S(0), { dtype = rank == 0 and "float32" or "int32" })
    end, "rank 0 has float32", "rank 1 has int32")
  end)

  on(2, "must fit the layout, if the shape is given", function()
    assert.same({ 1, 2, 3, 4, 5 }, pieces({ 1, 2 }, { 3, 4, 5 }, S(0)):tolist())
    expect.failure(function()
      dt.from_local(dt.zeros { 2 + rank }, nil, { S(0) }, { shape = { 5 } })
    end, "does not fit", "as [3], [2]")
  end)

  on(2, "are compared on request", function()
    expect.failure(function() dt.from_local(dt.tensor { rank }, nil, { R }, { run_check = true }) end, "values differ")
    assert.same({ 3 }, dt.from_local(dt.tensor { 3 }, nil, { R }, { run_check = true }):tolist())
  end)
end)

describe("layouts and meshes", function()
  on(2, "scatter into a strided layout", function()
    local x = dt.distribute_tensor(dt.arange(0, 5) * (1 - rank), nil, { SS(0, 2) })
    assert.same({ 0, 1, 2, 3, 4 }, x:tolist())
  end)

  on(2, "follow the order in which ranks are listed", function()
    local mesh = dt.mesh({ 2 }, { ranks = { 1, 0 } })
    local x = dt.distribute_tensor(dt.arange(0, 4), mesh, { S(0) }, { src_data_rank = false })
    assert.same(rank == 1 and { 0, 1 } or { 2, 3 }, x:to_local():tolist())
    assert.same({ 0, 1, 2, 3 }, x:tolist())
  end)

  if dt.world_size() > 2 then
    it("give a rank outside the mesh metadata, but no value", function()
      local x = dt.tensor({ 1, 2, 3, 4 }, { mesh = dt.mesh { 2 }, placements = { S(0) } })
      local total = x:sum()
      assert.same({ { 4 }, {} }, { x.shape, total.shape })
      if rank < 2 then
        assert.equal(10, total:item())
      else
        assert.same({ 0 }, total:to_local().shape)
        expect.failure(function() total:item() end, "outside")
        expect.failure(function() x:full_tensor() end, "outside")
      end
    end)
  end
end)
