-- The tape: leaves, accumulation, writes, custom ops and recomputation. Expected values are worked by hand.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, R, P = dt.Shard, dt.Replicate(), dt.Partial
local size = dt.world_size()

local function leaf(values, placement, dtype)
  return dt.tensor(values, { placements = { placement or S(0) }, dtype = dtype, requires_grad = true })
end

local function constant(values, placement, dtype)
  return dt.tensor(values, { placements = { placement or S(0) }, dtype = dtype })
end

local function collectives(fn)
  local before = dt.comm_stats().collectives
  fn()
  return dt.comm_stats().collectives - before
end

local live_bytes = expect.live_bytes

describe("a leaf", function()
  it("gets its gradient in its own layout", function()
    for _, placement in ipairs { S(0), dt.StridedShard(0, 2), R, P(), P "avg", P "max" } do
      local w = leaf({ 1, 2, 3 }, placement)
      dt.sum(w * constant { 4, 5, 6 } * w):backward()
      assert.same({ 8, 20, 36 }, w.grad:tolist())
      assert.same({ placement }, w.grad.placements)
    end
  end)

  it("accumulates into one object, until it is cleared", function()
    local w = leaf({ 1, 2 }, R)
    assert.is_nil(w.grad)
    dt.sum(w * constant { 3, 4 }):backward()
    local grad = w.grad
    dt.scope(function() dt.sum(w * constant { 1, 1 }):backward() end)
    assert.is_true(rawequal(grad, w.grad))
    assert.same({ 4, 5 }, grad:tolist())
    w.grad = nil
    assert.is_nil(w.grad)
    w:sum():backward()
    assert.same({ { 1, 1 }, { 4, 5 } }, { w.grad:tolist(), grad:tolist() })
  end)

  it("owns its gradient's memory", function()
    local a, b, given = leaf { 1, 2 }, leaf { 3, 4 }, constant { 5, 6 }
    dt.add(a, b):backward(given)
    a.grad:mul_(10)
    assert.same({ { 50, 60 }, { 5, 6 }, { 5, 6 } }, { a.grad:tolist(), b.grad:tolist(), given:tolist() })
  end)

  it("keeps a gradient that was made in a scope", function()
    local w = leaf { 1, 2 }
    dt.scope(function()
      dt.sum(w * 3):backward()
      assert.is_not_nil(w.grad)
    end)
    assert.same({ 3, 3 }, w.grad:tolist())
  end)

  it("takes an assigned gradient of its own kind only", function()
    local w, grad = leaf { 1, 2 }, constant { 5, 6 }
    w.grad = grad
    w:sum():backward()
    assert.is_true(rawequal(grad, w.grad))
    assert.same({ 6, 7 }, grad:tolist())
    expect.failure(function() w.grad = constant { 1, 2, 3 } end, "float32 [3]", "float32 [2]")
    expect.failure(function() w.grad = dt.tensor { 1, 2 } end, "but the tensor is")
    expect.failure(function() w.grad = w * 2 end, "detach")
    expect.failure(function() (w * 2).grad = grad end, "not a leaf")
  end)

  it("is a float, and can be frozen", function()
    expect.failure(function() leaf({ 1 }, R, "int64") end, "floating-point", "int64")
    local w = leaf { 1, 2 }
    assert.same({ true, true, true, false }, { w.requires_grad, w.is_leaf, (w * 2).requires_grad, (w * 2).is_leaf })
    expect.failure(function() (w * 2):requires_grad_(false) end, "not a leaf")
    assert.is_false(w:gt(1).requires_grad or w:detach().requires_grad or dt.no_grad(dt.mul, w, 2).requires_grad)
    w.requires_grad = false
    assert.is_false((w * 2).requires_grad)
  end)

  it("is what distribute_tensor takes and makes", function()
    local plain = dt.tensor({ 1, 2, 3 }, { requires_grad = true })
    local spread = dt.distribute_tensor(plain, nil, { S(0) })
    dt.sum(spread * 2):backward()
    assert.same({ 2, 2, 2 }, spread.grad:tolist())
    assert.is_nil(plain.grad)
    assert.is_false(dt.distribute_tensor(plain:detach()).requires_grad)
    expect.failure(function() dt.distribute_tensor(plain * 2) end, "needs a leaf")
  end)

  it("may be a plain number among distributed tensors", function()
    local scale = dt.tensor(2, { requires_grad = true })
    dt.sum(constant { 1, 2, 3 } * scale):backward()
    assert.is_nil(scale.grad.mesh)
    assert.equal(6, scale.grad:item())
  end)
end)

describe("the parts of one tensor", function()
  it("add their gradients where they overlap, in every layout", function()
    local rows = { { 1, 2, 3, 4 }, { 5, 6, 7, 8 }, { 9, 10, 11, 12 } }
    for _, placement in ipairs { S(0), S(1), dt.StridedShard(1, 2), R, P() } do
      for _, other in ipairs { S(0), R, P() } do
        local w = leaf(rows, placement)
        local x = w * 1
        local function weighed(part, values) return dt.sum(part * constant(values, other)) end
        local loss = weighed(x:slice(1, 0, 2), { { 1, 2 }, { 3, 4 }, { 5, 6 } })
          + weighed(x:slice(1, 2, 4), { { 10, 20 }, { 30, 40 }, { 50, 60 } })
          + weighed(x:select(1, 1), { 100, 200, 300 })
          + weighed(x[{ 2, { 1, 4 } }], { 1000, 2000, 3000 })
          + weighed(x:slice(0, 0, 3, 2):select(1, 0), { 7, 8 })
          + x:slice(1, 2, 2):sum()
          + x:sum()
        loss:backward()
        assert.same({ { 9, 103, 11, 21 }, { 4, 205, 31, 41 }, { 14, 1307, 2051, 3061 } }, w.grad:tolist())
      end
    end
  end)

  it("leave alone a gradient that the script or another tensor has", function()
    local a, b, given = leaf({ 1, 2 }, R), leaf({ 3, 4 }, R), constant({ 1, 1 }, R)
    local first = a[0];
    (a + b + first):backward(given)
    assert.same({ { 3, 1 }, { 1, 1 }, { 1, 1 } }, { a.grad:tolist(), b.grad:tolist(), given:tolist() })
  end)

  it("join their gradients with no communication, if the split needed none", function()
    local w = dt.ones({ 8, 1024 * size }, { placements = { dt.StridedShard(1, 4) }, requires_grad = true })
    local parts = w:chunk(4, 1)
    local total, ones = parts[1] + parts[2] + parts[3] + parts[4], dt.ones_like(parts[1])
    assert.equal(0, collectives(function() total:backward(ones) end))
    assert.is_true(w.grad:eq(1):all():item())
  end)
end)

describe("backward", function()
  it("needs a gradient that fits a root of several elements", function()
    local y = leaf { 1, 2 } * 2
    expect.failure(function() y:backward() end, "[2]", "needs its gradient")
    expect.failure(function() y:backward(constant { 1, 2, 3 }) end, "shape [2]", "[3]")
    expect.failure(function() y:backward(dt.tensor { 1, 2 }) end, "must be distributed")
    expect.failure(function() y:backward { synch = false } end, '"sync"')
    expect.failure(function() constant({ 1 }):backward() end, "requires_grad")
  end)

  it("frees what it has used, unless asked not to", function()
    local w = dt.ones({ 4096 * size }, { placements = { S(0) }, requires_grad = true })
    local before = live_bytes()
    local loss = dt.scope(function() return w:exp():exp():sum() end)
    assert.is_true(live_bytes() - before >= 2 * 16384)
    loss:backward { retain_graph = true }
    loss:backward()
    assert.near(16384, live_bytes() - before, 64)
    assert.near(2 * math.exp(math.exp(1) + 1), w.grad[0]:item(), 1e-4)
    expect.failure(function() loss:backward() end, "earlier backward", "retain_graph")
  end)

  it("runs and frees a chain deeper than the C stack", function()
    local w = dt.tensor(0, { requires_grad = true })
    local total = w
    for _ = 1, size == 1 and 200000 or 1000 do
      total = total + w
    end
    total:backward()
    total:free()
    assert.equal(size == 1 and 200001 or 1001, w.grad:item())
  end)

  it("changes no gradient if it fails", function()
    local a, b = leaf { 1, 2 }, leaf { 3, 4 }
    local broken = dt.custom_op { forward = function(_, x) return x * 1 end, backward = function() error "no" end }
    local loss = broken(a):sum() + b:sum()
    expect.failure(function() loss:backward() end, "no")
    assert.same({}, { a.grad, b.grad })
    assert.is_true((a * 1).requires_grad)
  end)

  it("passes between meshes, and through casts", function()
    local first, last = dt.mesh({ 1 }, { ranks = { 0 } }), dt.mesh({ 1 }, { ranks = { size - 1 } })
    local w = leaf { 1, 2, 3 }
    local moved = w:redistribute(first, { R }, { forward_dtype = "float64" })
    moved = moved:redistribute(last, { S(0) }, { async = true })
    dt.sum(moved * moved):backward()
    assert.same({ "float32", { 2, 4, 6 } }, { w.grad.dtype, w.grad:tolist() })
  end)

  it("moves a gradient in backward_dtype", function()
    local w = leaf { 1, 2, 3 }
    w:redistribute({ R }, { backward_dtype = "bfloat16" }):backward(constant({ 257, 1, 2 }, R))
    assert.same({ "float32", { 256, 1, 2 } }, { w.grad.dtype, w.grad:tolist() })
    expect.failure(function() w:redistribute({ R }, { backward_dtype = "int32" }) end, "floating-point")
  end)

  it("splits a tie in maximum, but not at the bound of a clamp", function()
    local a, b = leaf { -1, 0, 1 }, leaf { -1, 0, 1 }
    dt.sum(a:maximum(0) + b:clamp(0)):backward()
    assert.same({ { 0, 0.5, 1 }, { 0, 1, 1 } }, { a.grad:tolist(), b.grad:tolist() })
  end)
end)

describe("data-parallel gradients", function()
  local x = {}
  for i = 1, 2 * size do
    x[i] = { i, 1 }
  end
  local total = size * (2 * size + 1)
  local shared = size > 1 and 1 or 0

  local function model(dtype)
    local w, b = leaf({ { 1, 0 }, { 0, 1 } }, R), leaf({ 0, 0 }, R)
    return w, b, function() return dt.linear(constant(x, S(0), dtype), w:to(dtype), b:to(dtype)) end
  end

  for _, dtype in ipairs { "float32", "bfloat16" } do
    it("are reduced together, and only by an ordinary backward: " .. dtype, function()
      local w, b, forward = model(dtype)
      local ones = dt.ones_like(forward())
      assert.equal(0, collectives(function() forward():backward(ones, { sync = false }) end))
      assert.same({ P() }, w.grad.placements)
      local grad = w.grad
      assert.equal(shared, collectives(function() forward():backward(ones) end))
      assert.is_true(rawequal(grad, w.grad))
      assert.same({ { R }, { R } }, { w.grad.placements, b.grad.placements })
      assert.same({ { 2 * total, 4 * size }, { 2 * total, 4 * size } }, w.grad:tolist())
      assert.same({ 4 * size, 4 * size }, b.grad:tolist())
    end)
  end

  -- 16 weights of 4 KiB. Their gradients are far larger than the activations of one row.
  for _, case in ipairs { { "float32", R }, { "bfloat16", R }, { "float32", S(0) } } do
    local dtype, rows = case[1], case[2]
    it(("are added to in little memory with atomic = false: %s, %s"):format(dtype, tostring(rows)), function()
      local weights, input = {}, dt.ones({ size, 32 }, { dtype = dtype, placements = { rows } })
      for i = 1, 16 do
        weights[i] = dt.zeros({ 32, 32 }, { dtype = dtype, placements = { R }, requires_grad = true })
      end
      local function forward()
        local loss = dt.linear(input, weights[1]):sum()
        for i = 2, 16 do
          loss = loss + dt.linear(input, weights[i]):sum()
        end
        return loss
      end
      local function growth(options)
        local loss = dt.scope(forward)
        local before = dt.memory_stats().peak
        local ballast = dt.empty({ before - expect.live_bytes() }, { dtype = "uint8" }) -- now any more raises the peak
        loss:backward(options)
        ballast:free()
        return dt.memory_stats().peak - before
      end
      forward():backward { sync = false }
      local first = weights[1].grad
      assert.is_true(growth { sync = false } >= 16 * 4096)
      assert.is_true(growth { sync = false, atomic = false } <= 4 * 4096)
      -- All that are to be reduced fit one bucket, which holds their terms, a shard of each sum, and the sums.
      local most = (4 + (rows == R and 0 or 16 * (2 + 1 / size))) * 4096
      assert.is_true(growth { atomic = false } <= most)
      assert.is_true(growth { atomic = false } <= most)
      assert.is_true(rawequal(first, weights[1].grad))
      for _, weight in ipairs(weights) do
        assert.same({ dtype, { R } }, { weight.grad.dtype, weight.grad.placements })
        assert.is_true(weight.grad:eq(5 * size):all():item())
      end
    end)
  end

  it("are reduced by the next ordinary backward, even if it does not reach them", function()
    local w, _, forward = model "float32"
    forward():sum():backward { sync = false }
    leaf({ 1 }, R):sum():backward()
    assert.same({ R }, w.grad.placements)
    assert.same({ { total, 2 * size }, { total, 2 * size } }, w.grad:to_local():tolist())
  end)

  expect.on_mesh(it, { 2, 2 }, "share a bucket though another axis cuts them unevenly", function()
    local rows = dt.tensor({ { 1, 2, 3 }, { 10, 20, 30 } }, { placements = { S(0), S(1) } })
    local a = dt.ones({ 3 }, { placements = { R, S(0) }, requires_grad = true })
    local b = dt.ones({ 1, 3 }, { placements = { R, S(1) }, requires_grad = true })
    local y = rows * a + b
    assert.equal(1, collectives(function() y:backward(dt.ones_like(y)) end))
    assert.same({ { 11, 22, 33 }, { { 2, 2, 2 } } }, { a.grad:tolist(), b.grad:tolist() })
  end)
end)

describe("a write", function()
  it("to a leaf or its view needs no_grad", function()
    local w = leaf { 1, 2 }
    expect.failure(function() w:add_(1) end, "leaf", "no_grad")
    expect.failure(function() w[0] = 1 end, "leaf")
    expect.failure(function() w:reshape({ 2, 1 }):zero_() end, "leaf")
    assert.same({ 1, 2 }, w:tolist())
    dt.no_grad(function() w:to_local():add_(1) end)
    assert.same({ 2, 3 }, w:tolist())
  end)

  it("to a saved tensor is an error, also through a view or a piece", function()
    for _, write in ipairs {
      function(x) x:add_(1) end,
      function(x) x[{ { 1, 3 } }]:zero_() end,
      function(x) x:to_local():zero_() end,
    } do
      local x = constant { 1, 2, 3, 4 }
      local loss = dt.sum(leaf { 1, 1, 1, 1 } * x)
      write(x)
      expect.failure(function() loss:backward() end, "mul needs", "changed in place")
    end
  end)

  it("in place is differentiated", function()
    local a, b = leaf { 1, 2, 3 }, leaf({ 4, -5, 6 }, R)
    local y = a * 1
    y:mul_(b):relu_()
    y:mul_(y):sum():backward()
    assert.same({ { 32, 0, 216 }, { 8, 0, 108 } }, { a.grad:tolist(), b.grad:tolist() })
  end)

  it("by index cuts off what it overwrites, and reaches what it writes", function()
    local a, b = leaf { 1, 2, 3, 4 }, leaf({ 5 }, R)
    local y = a * 2
    y[{ { 1, 3 } }] = b * 3
    y[0] = 7
    dt.sum(y * constant { 1, 10, 100, 1000 }):backward()
    assert.same({ { 0, 0, 0, 2000 }, { 330 } }, { a.grad:tolist(), b.grad:tolist() })
  end)

  it("gives a buffer a history", function()
    local w, buffer = leaf { 1, 2 }, dt.zeros({ 3, 2 }, { placements = { S(0) } })
    buffer[1] = w * w
    buffer[1]:sum():backward()
    assert.same({ 2, 4 }, w.grad:tolist())
  end)

  it("through one view is an error in the others, and not a wrong gradient", function()
    local buffer = dt.zeros({ 3, 2 }, { placements = { S(0) } })
    buffer[1]:copy_(leaf { 1, 2 })
    expect.failure(function() buffer:sum() end, "another view", "x[index] = value")
    assert.equal(3, buffer:detach():sum():item())
  end)
end)

describe("custom_op", function()
  local scaled_square = dt.custom_op {
    forward = function(ctx, x, factor)
      ctx:save(x, factor)
      return x * x * factor, x + 1, x:gt(0), "text"
    end,
    backward = function(ctx, of_square, of_sum)
      local x, factor = ctx:saved()
      return of_square * x * 2 * factor + of_sum
    end,
  }

  it("runs its backward, with zeros for the results that were not used", function()
    local w = leaf { 1, 2, 3 }
    local loss = dt.scope(function()
      local square, _, positive, text = scaled_square(w * 1, 5)
      assert.same({ true, false, "text" }, { square.requires_grad, positive.requires_grad, text })
      return square:sum()
    end)
    loss:backward()
    assert.same({ 10, 20, 30 }, w.grad:tolist())
    local square, sum = scaled_square(w, 1)
    dt.sum(square + sum * 100):backward()
    assert.same({ 112, 124, 136 }, w.grad:tolist())
  end)

  it("notices a changed saved tensor", function()
    local x = leaf { 1, 2 } * 1
    local loss = scaled_square(x, 1):sum()
    dt.no_grad(dt.zero_, x)
    expect.failure(function() loss:backward() end, "custom_op needs", "changed in place")
  end)

  it("refuses gradients that do not fit", function()
    local function giving(backward, ...)
      local op = dt.custom_op { forward = function(_, x) return x * 2 end, backward = backward }
      op(leaf { 1, 2 }, ...):sum():backward()
    end
    expect.failure(function() giving(function(_, grad) return grad:sum() end) end, "argument 1", "shape [2]")
    expect.failure(function() giving(function(_, grad) return grad, grad end) end, "2 results", "1 argument")
    expect.failure(function() giving(function(_, grad) return grad end, leaf { 1 }) end, "1 result", "2 arguments")
    expect.failure(function() giving(function() return 1 end) end, "must be a tensor")
    expect.failure(function() giving(print, { leaf { 1 } }) end, "argument 2 is a table")
    expect.failure(function() dt.custom_op { forward = print } end, "backward must be a function")
  end)

  it("lets go of its closure with the graph", function()
    local weak = setmetatable({}, { __mode = "v" })
    dt.scope(function()
      dt.custom_op {
        forward = function(ctx, x)
          weak[1] = ctx
          return x * 1
        end,
        backward = print,
      }(leaf { 1 })
    end)
    leaf({ 1 }):sum():backward()
    live_bytes()
    assert.is_nil(weak[1])
  end)
end)

describe("a write to a gradient", function()
  it("is not recorded, so it leaves the others of its bucket alone", function()
    local a = dt.tensor({ 1, 2 }, { placements = { R }, requires_grad = true })
    local b = dt.tensor({ 3 }, { placements = { R }, requires_grad = true })
    dt.sum(dt.tensor({ { 1, 1 }, { 2, 1 } }, { placements = { S(0) } }) * a * b):backward()
    a.grad:add_(a)
    b.grad:add_(b)
    assert.same({ { 10, 8 }, { 10 }, false }, { a.grad:tolist(), b.grad:tolist(), a.grad.requires_grad })
  end)
end)

describe("recompute", function()
  local function gradients(wrap)
    dt.manual_seed(3)
    local own = dt.generator(4)
    local w = dt.randn({ 8, 8 }, { placements = { S(0) }, requires_grad = true })
    local x = dt.randn({ 6, 8 }, { placements = { R }, requires_grad = true })
    local function inner(h) return h:matmul(w):dropout(0.3):tanh() end
    local function outer(h) return wrap(inner, h:sin()):dropout(0.3, { generator = own }):matmul(w) end
    dt.scope(function() return wrap(outer, wrap(outer, x * 1)):sum() end):backward()
    return { w.grad:tolist(), x.grad:tolist(), dt.default_generator():state(), own:state() }
  end

  it("gives the same gradients and random streams, also nested and for upvalues", function()
    assert.same(gradients(function(fn, h) return fn(h) end), gradients(dt.recompute))
  end)

  it("keeps none of the function's tensors", function()
    local w = dt.ones({ 4096 * size }, { placements = { S(0) }, requires_grad = true })
    local before = live_bytes()
    local loss = dt.recompute(function(x) return x:sin():sin():sin():sum() end, w)
    assert.near(0, live_bytes() - before, 64)
    loss:backward()
    assert.near(math.cos(1) * math.cos(math.sin(1)) * math.cos(math.sin(math.sin(1))), w.grad[0]:item(), 1e-6)
  end)

  it("uses the tensors that its upvalues named at first, also after a scope", function()
    for _, run in ipairs { dt.scope, function(fn) return fn() end } do
      local w = leaf { 1, 2 }
      local h = w
      run(function()
        for _ = 1, 3 do
          h = dt.recompute(function() return (h * 1) ^ 2 end)
        end
        return h
      end):sum():backward()
      assert.same({ { 8, 1024 }, { 1, 256 } }, { w.grad:tolist(), h:tolist() })
    end
  end)

  it("refuses to run on changed tensors, or to run other ops", function()
    local w, shift, other = leaf { 1, 2 }, constant { 1, 1 }, leaf { 1, 2 }
    local loss = dt.recompute(function() return (w + shift):exp():sum() end)
    shift:add_(1)
    expect.failure(function() loss:backward() end, "dt.recompute needs", "changed in place")
    loss = dt.recompute(function() return (w:exp() * other):sum() end)
    other:requires_grad_(false)
    expect.failure(function() loss:backward() end, "other ops the second time")
  end)
end)

describe("the gradient of a remainder's divisor", function()
  it("is the quotient that goes with the remainder, also where x / y rounds up to the next", function()
    local y = dt.tensor({0.1, 0.1, -0.75}, {dtype = "float64", placements = {dt.Shard(0)}, requires_grad = true})
    dt.tensor({1, -1, 2}, {dtype = "float64", placements = {dt.Shard(0)}}):remainder(y):sum():backward()
    assert.same({-9, 10, 3}, y.grad:tolist())
  end)
end)
