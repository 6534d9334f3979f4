-- Gradients through to_local, full_tensor, from_local and local_map. Each is that of the global function.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, R, P = dt.Shard, dt.Replicate(), dt.Partial
local rank, size = dt.rank(), dt.world_size()

local function leaf(values, ...)
  return dt.tensor(values, { placements = { ... }, requires_grad = true })
end

local function on(shape, name, test)
  expect.on_mesh(it, shape, name, test)
end

describe("local_map", function()
  it("sums a replicated input's summands", function()
    for _, case in ipairs { { S(0), dt.mul }, { P(), function(x, w) return (x * w):sum() end } } do
      local x, w = leaf({ 1, 2, 3, 4 }, S(0)), leaf({ 2 }, R)
      dt.local_map(case[2], { out_placements = { { case[1] } } })(x, w):sum():backward()
      assert.same({ { 10 }, { 2, 2, 2, 2 } }, { w.grad:tolist(), x.grad:tolist() })
    end
  end)

  it("counts a whole part once, also beside summands", function()
    local x, w = leaf({ 1, 2, 3, 4 }, S(0)), leaf({ 2 }, R)
    local cut, whole = dt.local_map(function(piece, weight)
      local square = weight * weight
      return piece * square, square * 100
    end, { out_placements = { { S(0) }, { R } } })(x, w)
    dt.add(cut:sum(), whole:sum()):backward()
    assert.same({ 440 }, w.grad:to_local():tolist())
  end)

  on({ 2, 2 }, "gives an argument that some ranks skip the layout that the others give it", function(mesh)
    local x, w = leaf({ { 1, 2 }, { 3, 4 } }, S(0), R), leaf({ 1, 1 }, R, R)
    local uses = mesh:coordinate()[1] == 1
    dt.local_map(function(a, b) return uses and a * b or a end, { out_placements = { { S(0), R } } })(x, w)
      :sum():backward()
    assert.same({ 3, 4 }, w.grad:to_local():tolist())
    local whole, cut = dt.local_map(function(a, b) return b * 10, uses and a * b or a end,
      { out_placements = { { R, R }, { S(0), R } } })(x, w)
    dt.add(whole:sum(), cut:sum()):backward()
    assert.same({ 16, 18 }, w.grad:to_local():tolist())
  end)

  on({ 2 }, "scales the terms of an average", function()
    local x = leaf({ 1, 2, 6, 3 }, S(0))
    dt.local_map(dt.mean, { out_placements = { { P "avg" } } })(x):backward()
    assert.same({ 0.25, 0.25, 0.25, 0.25 }, x.grad:tolist())
  end)

  on({ 2, 2 }, "treats each axis by itself", function()
    local x = dt.tensor({ { 1, 2 }, { 3, 4 } }, { placements = { S(0), R } })
    local w = leaf({ 5, 6 }, R, R)
    dt.local_map(dt.mul, { out_placements = { { S(0), R } } })(x, w):sum():backward()
    assert.same({ 4, 6 }, w.grad:to_local():tolist())
  end)

  it("lets ranks take different branches", function()
    local x, w = leaf({ 3 }, S(0)), leaf({ 2 }, R)
    dt.local_map(function(piece, weight)
      return piece:numel() == 0 and dt.zeros { 0 } or piece * weight
    end, { out_placements = { { S(0) } } })(x, w):sum():backward()
    assert.same({ { 3 }, { 2 } }, { w.grad:to_local():tolist(), x.grad:tolist() })
  end)

  it("carries gradients back to ranks outside its mesh", function()
    local w = leaf({ 1, 2, 3 }, S(0))
    local last = dt.mesh({ 1 }, { ranks = { size - 1 } })
    dt.local_map(function(x) return x * x end,
      { in_placements = { { R } }, out_placements = { { R } }, mesh = last, reshard_inputs = true })(w):sum():backward()
    assert.same({ 2, 4, 6 }, w.grad:tolist())
  end)

  it("passes through code that is linear in a Partial's terms", function()
    for _, case in ipairs { { "sum", "sum", 3 }, { "avg", "avg", 3 }, { "avg", "sum", 3 * size } } do
      local x = leaf({ 1, 2 }, P(case[1]))
      dt.local_map(function(term) return term * 3 end, { out_placements = { { P(case[2]) } } })(x):sum():backward()
      assert.near(case[3], x.grad[1]:item(), 1e-5)
    end
  end)

  on({ 2 }, "asks where there is no global function", function()
    local square = dt.local_map(function(term) return term * term end, { out_placements = { { P() } } })
    local loss = square(leaf({ 1, 2 }, P())):sum()
    expect.failure(function() loss:backward() end, "different gradients", "grad_placements")
    local unequal = dt.local_map(dt.sum, { out_placements = { { R } } })
    expect.failure(function() unequal(leaf({ 1, 1 }, S(0))):backward() end, "same on every rank", "grad_placements")
    local largest = dt.local_map(dt.max, { out_placements = { { P "max" } } })
    expect.failure(function() largest(leaf({ 1, 2 }, S(0))):backward() end, "Partial(max)")
  end)

  on({ 2 }, "takes in_grad_placements over its default", function()
    local x, w = leaf({ 1, 2, 3, 4 }, S(0)), leaf({ 2 }, R)
    local options = { out_placements = { { S(0) } }, in_grad_placements = { false, { P "avg" } } }
    dt.local_map(dt.mul, options)(x, w):sum():backward()
    assert.same({ 5 }, w.grad:tolist())
    expect.failure(function() dt.local_map(dt.neg, options)(x) end, "1 argument", "in_grad_placements has 2")
  end)
end)

describe("a plain root", function()
  it("is whole after full_tensor, or on a replicated piece", function()
    local x, w = leaf({ 1, 2, 3 }, S(0)), leaf({ 2 }, R)
    dt.sum(x:full_tensor() * w:to_local()):backward()
    assert.same({ { 2, 2, 2 }, { 6 } }, { x.grad:tolist(), w.grad:to_local():tolist() })
  end)

  on({ 2 }, "that depends on a rank's own piece needs grad_placements", function()
    local data, w = dt.tensor({ 1, 2, 3, 4 }, { placements = { S(0) } }), leaf({ 2 }, R)
    expect.failure(function() dt.sum((data:to_local() + 0) * w:to_local()):backward() end, "grad_placements")
    expect.failure(function() leaf({ 1, 2 }, S(0)):to_local():sum():backward() end, "differs between ranks")
    assert.is_nil(w.grad)
    dt.sum(data:to_local() * w:to_local { grad_placements = { P() } }):backward()
    assert.same({ 10 }, w.grad:tolist())
    local x = leaf({ 1, 2 }, S(0))
    dt.sum(x:full_tensor { grad_placements = { P() } } * data:to_local()):backward()
    assert.same({ 4, 6 }, x.grad:tolist())
  end)

  it("refuses grad_placements that would change the piece's shape", function()
    local x = leaf({ 1, 2 }, S(0))
    expect.failure(function() x:to_local { grad_placements = { R } } end, "must cut the gradient")
    expect.failure(function() x:full_tensor { grad_placements = { P "max" } } end, "sum or an average")
    expect.failure(function() dt.ones({ 1 }):to_local { grad_placements = { R } } end, "plain")
  end)
end)

describe("from_local", function()
  it("gives a plain leaf its own part of the gradient", function()
    local weights = dt.arange(0, size, { dtype = "float32", placements = { S(0) } })
    local cut, copy = dt.ones({ 1 }, { requires_grad = true }), dt.ones({ 1 }, { requires_grad = true })
    dt.sum((dt.from_local(cut, nil, { S(0) }) + dt.from_local(copy, nil, { R })) * weights):backward()
    assert.same({ { rank }, { size * (size - 1) / 2 } }, { cut.grad:tolist(), copy.grad:tolist() })
  end)

  it("leaves the summands apart if grad_placements say so", function()
    local weights = dt.arange(0, size, { dtype = "float32", placements = { S(0) } })
    local copy = dt.ones({ 1 }, { requires_grad = true })
    local loss = dt.sum(dt.from_local(copy, nil, { R }, { grad_placements = { P() } }) * weights)
    expect.no_traffic(function() loss:backward() end)
    assert.same({ rank }, copy.grad:tolist())
  end)

  on({ 2, 2 }, "on another mesh is followed only where that is certain", function(mesh)
    local w = leaf({ 2 }, R, R)
    dt.from_local(w:to_local() * rank, mesh:flatten(), { S(0) }):sum():backward()
    assert.same({ 6 }, w.grad:tolist())
    expect.failure(function() dt.from_local(w:to_local(), mesh:sub(0), { S(0) }):sum():backward() end, "another mesh")
  end)
end)
