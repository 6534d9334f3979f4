-- dt.linalg, beyond what op_database_spec.lua compares with PyTorch.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local linalg = dt.linalg

local ranks, mesh = dt.world_size(), dt.mesh()
local grid = dt.mesh({ranks % 2 == 0 and 2 or 1, -1})
local R, S = dt.Replicate(), dt.Shard
local DOUBLE = {dtype = "float64"}

local function T(x) return x:transpose(-2, -1) end

local function eye(n) return dt.ones({n, n}, DOUBLE):tril():triu() end

local function assert_close(expected, found, tolerance)
  expected = dt.is_tensor(expected) and expected or dt.tensor(expected, DOUBLE)
  found = found.mesh and found:detach():full_tensor() or found:detach()
  assert.near(0, (expected:detach() - found):abs():max():item(), tolerance or 1e-10)
end

-- Compares the gradient of a weighted sum of all results with a central difference in a random direction.
local function check_gradient(fn, a)
  local function total(x)
    local sum = 0
    for i, result in ipairs {fn(x)} do
      sum = sum + (result * dt.arange(i, i + result:numel(), DOUBLE):sin():reshape(result.shape)):sum()
    end
    return sum
  end
  local leaf, direction = a:clone():requires_grad_(), dt.randn(a.shape, DOUBLE)
  total(leaf):backward()
  local slope = (total(a + 1e-6 * direction) - total(a - 1e-6 * direction)):item() / 2e-6
  assert.near(slope, (leaf.grad * direction):sum():item(), 1e-6 * (1 + math.abs(slope)))
end

before_each(function() dt.manual_seed(5) end)

describe("eigh and svd", function()
  it("give orthonormal vectors that rebuild the matrix, with their largest entries positive", function()
    local values, vectors = dt.linalg.eigh(dt.tensor({{2, 0 / 0}, {1, 2}}, DOUBLE))
    assert_close({1, 3}, values)
    assert_close({{1, 1}, {-1, 1}}, vectors * math.sqrt(2))
    for _, shape in ipairs {{2, 6, 4}, {2, 4, 6}, {5, 5}} do
      local a = dt.randn(shape, DOUBLE)
      local u, s, vh = dt.linalg.svd(a, {full_matrices = false})
      assert_close(a, (u * s:unsqueeze(-2)):matmul(vh))
      assert.is_true(u:max(-2):ge(-0.99 * u:min(-2)):all():item())
      assert_close(T(vh), (select(3, a:svd())))
      u, s, vh = linalg.svd(a)
      assert.is_true(s:select(-1, 0):eq(s:max(-1)):all():item())
      assert_close(eye(a:size(-2)), T(u):matmul(u))
      assert_close(eye(a:size(-1)), T(vh):matmul(vh))
    end
    assert_close(eye(3), (linalg.svd(dt.zeros({3, 0}, DOUBLE))))
  end)

  it("give the same signs for a matrix that was summed in another order", function()
    local x = dt.randn {24, 48, 12}
    local sharded = dt.distribute_tensor(x, mesh, {S(1)})
    local plain, summed = T(x):matmul(x), T(sharded):matmul(sharded)
    assert_close(select(2, linalg.eigh(plain)), select(2, linalg.eigh(summed)), 0.01)
    assert_close(linalg.svd(plain), linalg.svd(summed), 0.01)
    assert_close(select(2, linalg.eigh(plain:to("float64"))), select(2, linalg.eigh(plain)), 0.01)
  end)

  it("have the gradients that differences give", function()
    for _, shape in ipairs {{2, 5, 3}, {3, 5}, {4, 4}} do
      check_gradient(function(a) return linalg.svd(a, {full_matrices = false}) end, dt.randn(shape, DOUBLE))
    end
    check_gradient(function(a) return linalg.eigh(a + T(a), {UPLO = "U"}) end, dt.randn({2, 4, 4}, DOUBLE))
  end)

  it("give the values a finite gradient where some are equal", function()
    local a = eye(3):requires_grad_()
    dt.add(linalg.eigh(a):sum(), select(2, linalg.svd(a)):sum()):backward()
    assert_close(2 * eye(3), a.grad)
  end)
end)

describe("linear algebra", function()
  it("has gradients at singular matrices, and through broadcasting", function()
    check_gradient(linalg.det, dt.tensor({{{1, 2}, {2, 4}}, {{0, 0}, {0, 3}}, {{0, 0}, {0, 0}}}, DOUBLE))
    local right = dt.randn({2, 4}, DOUBLE)
    check_gradient(function(left) return linalg.pinv(left:matmul(right)) end, dt.randn({5, 2}, DOUBLE))
    local a, b = dt.randn({2, 1, 3, 3}, DOUBLE), dt.randn({4, 3, 2}, DOUBLE)
    check_gradient(function(x) return linalg.solve(x, b) end, a)
    check_gradient(function(x) return linalg.solve(a, x) end, b)
    check_gradient(function(x) return linalg.solve(x, T(b), {left = false}) end, a)
  end)

  it("has an exponential that is accurate at any size", function()
    assert_close({{math.cos(300), -math.sin(300)}, {math.sin(300), math.cos(300)}},
      dt.tensor({{0, -300}, {300, 0}}, DOUBLE):matrix_exp())
    assert.near(1, dt.linalg.matrix_exp(dt.tensor({{-50}}, DOUBLE)):item() / math.exp(-50), 1e-12)
  end)

  it("has short names, and computes half types in float32", function()
    local a = dt.tensor({{4, 2}, {2, 2}}, {dtype = "bfloat16"})
    assert.same({"bfloat16", {{0.5, -0.5}, {-0.5, 1}}}, {a:inverse().dtype, a:inverse():tolist()})
    assert.same({{2, 0}, {1, 1}}, a:cholesky():tolist())
    assert.same({4, 1}, {a:det():item(), (a:slogdet()):item()})
    assert.same({{20, 12}, {12, 8}}, a:matrix_power(2):tolist())
    assert.equal("float32", linalg.norm(a, {dtype = "float32"}).dtype)
  end)

  it("keeps a sharded batch where it is, forward and backward, with the bits of one rank", function()
    local x = dt.randn {5, 3, 3}
    local plain = x:matmul(T(x)) + eye(3):to("float32")
    for _, name in ipairs {"inv", "cholesky", "qr", "svd", "eigh", "det", "lu_factor", "matrix_exp", "pinv"} do
      local a = dt.distribute_tensor(plain, grid, {R, S(0)}):requires_grad_()
      local result = expect.no_traffic(function() return (linalg[name](a)) end)
      expect.no_traffic(function() result:backward(dt.ones_like(result)) end)
      assert.same(a.placements, result.placements)
      assert.same(linalg[name](plain):tolist(), result:tolist())
    end
  end)

  it("fails on every rank for one bad matrix, also in a replay, and goes on", function()
    local good = dt.distribute_tensor(eye(2):expand {2, 3, 2, 2}, grid, {S(0), S(1)})
    local singular, infinite = good:clone(), good:clone()
    singular[{1, 2}], infinite[{1, 2}] = 0, math.huge
    local function solve_triangular(a) return linalg.solve_triangular(a, good, {upper = true}) end
    for _, case in ipairs {
      {linalg.inv, singular, "linalg.inv", "is singular"},
      {solve_triangular, singular, "linalg.solve_triangular", "is singular"},
      {linalg.cholesky, singular, "linalg.cholesky", "is not positive definite"},
      {linalg.svdvals, infinite, "linalg.svdvals", "has a NaN or an infinity"},
    } do
      local fn, bad, name, fault = unpack(case)
      expect.failure(function() fn(bad) end, name .. ": matrix [1, 2] of the batch " .. fault)
      local program = dt.capture(function(a) return fn(a):sum() end)
      local total = program(good):item()
      expect.failure(function() program(bad) end, "matrix [1, 2] of the batch " .. fault)
      assert.same({total, 1}, {program(good):item(), program.recordings})
    end
    assert.same({{0, 0, 0}, {0, 0, 1}}, select(2, linalg.inv_ex(singular)):tolist())
  end)

  it("works under dt.recompute", function()
    local a = dt.randn({3, 4, 4}, {dtype = "float64", placements = {S(0)}, requires_grad = true})
    local function loss(x) return linalg.svdvals(linalg.solve(x, T(x) + 1)):sum() end
    loss(a):backward()
    local expected = a.grad:full_tensor()
    a.grad = nil
    dt.recompute(loss, a):backward()
    assert_close(expected, a.grad)
  end)

  it("runs on micro-batches of matrices, but not of one matrix's rows", function()
    local function stage(a) return linalg.solve(a, T(a)) + linalg.svdvals(a):unsqueeze(-1) end
    local batch = dt.randn({4, 3, 3}, DOUBLE)
    assert_close(stage(batch), dt.pipeline({stage}, {microbatches = 2})(batch))
    expect.failure(function() dt.pipeline({linalg.pinv}, {microbatches = 2})(dt.randn {8, 3}) end, "combines the rows")
  end)

  it("names the op for a bad argument", function()
    local a, wide = eye(3), dt.ones({2, 3}, DOUBLE)
    for fragment, call in pairs {
      ["linalg.inv: needs square matrices, not shape [2, 3]"] = function() linalg.inv(wide) end,
      ["linalg.qr: needs a matrix or a batch"] = function() linalg.qr(a[0]) end,
      ["det: needs real floating-point values, not int64"] = function() a:to("int64"):det() end,
      ["linalg.solve: shapes [3, 3] and [2, 3] do not fit"] = function() linalg.solve(a, wide) end,
      ["linalg.solve: the operands must have one dtype"] = function() linalg.solve(a, a:to("float32")) end,
      ["linalg.solve_triangular: say which triangle"] = function() linalg.solve_triangular(a, a) end,
      ['linalg.svd: unknown option "full"'] = function() linalg.svd(a, {full = true}) end,
      ['linalg.qr: mode must be "reduced", "complete" or "r"'] = function() linalg.qr(a, "thin") end,
      ["linalg.lu_solve: the matrix has a pivot that names no row"] = function()
        linalg.lu_solve(a, dt.tensor({0, 1, 2}, {dtype = "int32"}), a)
      end,
    } do
      expect.failure(call, fragment)
    end
  end)
end)
