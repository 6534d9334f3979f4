-- dt.capture. A replay must do what the function does when it is called eagerly.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local sampling = require "spec.support.sampling"

local S, R, P = dt.Shard, dt.Replicate(), dt.Partial
local rank, size = dt.rank(), dt.world_size()
local EXACT = { fold = false, merge = false }

local function placed(values, placement, options)
  options = options or {}
  options.placements = { placement or S(0) }
  return dt.tensor(values, options)
end

--- The collectives of a replay.
local function collectives(program, ...)
  program(...)
  local before = dt.comm_stats().collectives
  program(...)
  return dt.comm_stats().collectives - before
end

local function occurrences(text, word)
  return select(2, text:gsub(word:gsub("%p", "%%%0"), ""))
end

describe("a program", function()
  it("runs its function once, and gives each call results of its own", function()
    local total = placed({ 0, 0, 0 })
    local program = dt.capture(function(x, parts)
      total:add_(x)
      return x * parts.scale + parts[1], { total = total, name = "sum" }, x
    end)
    local first, state, same = program(placed { 1, 2, 3 }, { placed { 10, 10, 10 }, scale = 2 })
    local x = placed { 4, 5, 6 }
    local second, later, copy = program(x, { placed { 0, 1, 2 }, scale = 2 })
    program(x:zero_(), { placed { 7, 7, 7 }, scale = 2 })
    assert.equal(1, program.recordings)
    assert.same({ { 12, 14, 16 }, { 8, 11, 14 } }, { first:tolist(), second:tolist() })
    assert.same({ { 1, 2, 3 }, { 5, 7, 9 }, "sum" }, { state.total:tolist(), later.total:tolist(), later.name })
    assert.same({ { 1, 2, 3 }, { 4, 5, 6 } }, { same:tolist(), copy:tolist() })
  end)

  it("records again for other shapes, layouts, strides and values, and forgets the oldest", function()
    local program = dt.capture(function(x, n) return x * n end)
    local square = placed { { 1, 2 }, { 3, 4 } }
    for _ = 1, 2 do
      assert.same({ 2, 4 }, program(placed { 1, 2 }, 2):tolist())
      assert.same({ 2, 4, 6 }, program(placed { 1, 2, 3 }, 2):tolist())
      assert.same({ 2, 4 }, program(placed({ 1, 2 }, R), 2):tolist())
      assert.same({ 3, 6 }, program(placed { 1, 2 }, 3):tolist())
      assert.same({ { 1, 2 }, { 3, 4 } }, program(square:redistribute { S(1) }, 1):tolist())
      assert.same({ { 1, 3 }, { 2, 4 } }, program(square:transpose(0, 1), 1):tolist())
    end
    assert.equal(6, program.recordings)
    for n = 10, 30 do
      program(placed { 1, 2 }, n)
      program(placed { 1, 2 }, n)
    end
    local before = program.recordings
    program(placed { 1, 2 }, 30)
    program(placed { 1, 2 }, 2)
    assert.equal(1, program.recordings - before)
  end)

  it("tells an argument from the same tensor as an upvalue", function()
    local b = placed { 1, 2 }
    local program = dt.capture(function(a) return a * 10 + b end)
    assert.same({ 11, 22 }, program(b):tolist())
    assert.same({ 51, 62 }, program(placed { 5, 6 }):tolist())
    local shift = dt.capture(function(to, from) to:copy_(from) end)
    local x, y = dt.arange(0, 4), dt.arange(10, 14)
    shift(x[{ { 1, 4 } }], y[{ { 0, 3 } }])
    shift(y[{ { 1, 4 } }], y[{ { 0, 3 } }])
    assert.same({ { 0, 10, 11, 12 }, { 10, 10, 11, 12 } }, { x:tolist(), y:tolist() })
  end)

  it("reads and writes views of other memory, and keeps their copies fresh", function()
    local rows = placed({ { 1, 2 }, { 3, 4 }, { 5, 6 } }, S(1))
    local flat = rows:reshape { 6 }
    local program = dt.capture(function(row) row:mul_(10) end)
    program(rows[0])
    program(rows[2])
    assert.same({ 1, { 10, 20, 3, 4, 50, 60 } }, { program.recordings, flat:tolist() })
  end)

  it("records on all ranks when one rank's local argument changes", function()
    local program = dt.capture(function(own) return dt.from_local(own:sum(), nil, { P() }):redistribute { R } end)
    assert.equal(2 * size, program(dt.ones { 2 }):item())
    assert.equal(2 * size + 1, program(dt.ones { rank == 0 and 3 or 2 }):item())
    assert.equal(2 * size, program(dt.ones { 2 }):item())
    assert.equal(2, program.recordings)
  end)

  it("does so also when it only wraps local work", function()
    local program = dt.capture(function(own) return dt.from_local(own * 2, nil, { S(0) }) end)
    assert.equal(4 * size, program(dt.ones { 2 }):sum():item())
    assert.equal(4 * size - 2, program(dt.ones { rank == size - 1 and 1 or 2 }):sum():item())
  end)

  it("draws as the function would", function()
    local function draws(wrap)
      dt.manual_seed(5)
      local own, all = dt.generator(9), {}
      local fn = wrap(function(x)
        local fixed = dt.rand({ 2 }, { generator = dt.generator(1) })
        return x:dropout(0.5), dt.rand({ 2 }, { generator = own }), fixed
      end)
      for _ = 1, 3 do
        for _, drawn in ipairs { fn(dt.randn({ 9 }, { placements = { S(0) } })) } do
          all[#all + 1] = drawn:tolist()
        end
      end
      return { all, own:state(), dt.default_generator():state() }
    end
    assert.same(draws(function(fn) return fn end), draws(dt.capture))
  end)

  it("refuses to read a value, and says why", function()
    local x = placed { 1, 2 }
    local program = dt.capture(function(t, peek) return peek and t:sum():item() or t + 1 end)
    expect.failure(function() program(x, true) end, "cannot read a value", "replay")
    expect.failure(function() dt.capture(function() return (dt.default_generator():state()) end)() end, "cannot read")
    local loader = dt.data.loader(dt.arange(0, 8), { batch_size = 2 })
    expect.failure(function() dt.capture(loader.next)(loader) end, "cannot take a batch")
    assert.same({ 2, 3 }, program(x, false):tolist())
    expect.failure(function() dt.capture(1) end, "needs a function")
    expect.failure(function() dt.capture(print):describe() end, "first call")
    expect.failure(function() program:describe { stage = "folded" } end, '"lowered"')
    expect.failure(function() program:describe { rank = size } end, "no rank")
  end)

  it("refuses what a replay of an optimizer would miss", function()
    local w = placed({ 1, 2 }, R, { requires_grad = true })
    local optimizer = dt.optim.SGD { w }
    expect.failure(function() dt.capture(function(lr) optimizer.lr = lr end)(0.5) end, "cannot set lr")
    expect.failure(function() dt.capture(function() return optimizer.lr end)() end, "cannot use lr")
    expect.failure(function() dt.capture(function() optimizer.param_groups[1].lr = 1 end)() end, "param_groups")
    expect.failure(function() dt.capture(dt.optim.AdamW) { w } end, "cannot make an optimizer")
    expect.failure(function() dt.capture(optimizer.state_dict)(optimizer) end, "optimizer's state")
    assert.equal(1e-3, optimizer.lr)
  end)

  it("draws the same twice under dt.recompute", function()
    local w = placed({ 1, 1, 1 }, R, { requires_grad = true })
    local noise = dt.capture(function() return dt.rand({ 3 }, { placements = { R } }) end)
    noise()
    local offset = dt.default_generator():state().offset
    local y = dt.recompute(function(x) return x * noise() end, w)
    y:sum():backward()
    assert.same({ y:tolist(), offset + 1 }, { w.grad:tolist(), dt.default_generator():state().offset })
  end)

  it("replays a function that makes a leaf of its argument", function()
    local program = dt.capture(function(x)
      local leaf = x:detach():requires_grad_()
      dt.sum(leaf * leaf):backward()
      return leaf.grad
    end)
    for i = 1, 3 do
      assert.same({ 2 * i, 4 }, program(placed { i, 2 }):tolist())
    end
    assert.equal(1, program.recordings)
  end)

  it("outdates the tensors that it leaves where no guard looks, except constants", function()
    local base, library_object = placed { 1, 2 }, dt.generator(1)
    local program = dt.capture(function(x)
      local own = { table = base * 10, argument = x, hidden = x + 1, noise = dt.rand { 2 } }
      own.result = own.hidden * own.table
      rawset(library_object, "left", own)
      return own.result
    end)
    local x = placed { 1, 1 }
    local first, left = program(x), rawget(library_object, "left")
    assert.same({ 2, 2 }, left.hidden:tolist())
    local reader = dt.capture(function() return left.hidden * 2 end)
    reader()
    assert.same({ 30, 60 }, program(placed { 2, 2 }):tolist())
    assert.same({ { 20, 40 }, { 1, 1 }, { 10, 20 } }, { first:tolist(), x:tolist(), left.table:tolist() })
    for _, name in ipairs { "argument", "hidden", "noise", "result" } do
      expect.failure(function() left[name]:tolist() end, "left behind", "return it")
    end
    expect.failure(function() reader() end, "left behind")
  end)

  it("fills a new tensor with the 0-d one of each call", function()
    local program = dt.capture(function(value, x)
      return dt.full({ 3 }, value, { placements = { P() } }), dt.full_like(x, x:sum())
    end)
    for i = 1, 2 do
      local terms, sums = program(dt.tensor(i), placed { i, 10 })
      assert.same({ { i, i, i }, { i + 10, i + 10 } }, { terms:tolist(), sums:tolist() })
    end
    assert.equal(1, program.recordings)
  end)

  it("can compare replicas, and the gradients of a Partial's terms, while it records", function()
    local w = placed({ 1, 2 }, P(), { requires_grad = true })
    local program = dt.capture(function(x)
      dt.sum(dt.from_local(w:to_local() * 2, nil, { P() }) * dt.from_local(x, nil, { R }, { run_check = true }))
        :backward()
    end)
    for _ = 1, 3 do
      program(dt.tensor { 1, 3 })
    end
    assert.same({ 6, 18 }, w.grad:tolist())
  end)

  it("follows a parameter that is replaced, also when it is fully sharded or only clipped", function()
    local layer = dt.fully_shard(dt.nn.Linear(1, 1, { bias = false }))
    local forward, norm = dt.capture(layer), dt.capture(function() return dt.clip_grad_norm(layer, math.huge) end)
    for i = 1, 3 do
      layer.weight = dt.nn.Parameter(placed { { i } })
      layer.weight.grad = placed { { 2 * i } }
      assert.same({ 10 * i, 2 * i }, { forward(dt.tensor { 10 }):item(), norm():item() })
    end
  end)

  it("lets no gradient in or out", function()
    local w = placed({ 1, 2 }, S(0), { requires_grad = true })
    local double = dt.capture(function(x) return x * w end)
    for _ = 1, 2 do
      expect.failure(function() dt.sum(double(w) + w):backward() end, "captured program")
    end
    expect.failure(function() dt.capture(function(x) x:sum():backward() end)(w * 2) end, "captured program")
  end)

  it("accumulates gradients, for upvalues and for each call's arguments", function()
    local w = placed({ 1, 1 }, R, { requires_grad = true })
    local program = dt.capture(function(x, sync) dt.sum(x * w):backward { sync = sync } end)
    for step = 1, 8 do
      local x = placed({ { step, 0 }, { 0, 1 } }, S(0), { requires_grad = true })
      program(x, step % 2 == 0)
      assert.same({ { 1, 1 }, { 1, 1 } }, x.grad:tolist())
      assert.same({ step * (step + 1) / 2, step }, w.grad:tolist())
    end
    assert.same({ { R }, true }, { w.grad.placements, program.recordings <= 4 })
  end)
end)

describe("the passes", function()
  local x = dt.arange(0, 24 * size, { dtype = "float32", placements = { S(0) } }):reshape { 2 * size, 12 }
  local function case(name, eager, folded, fn)
    it(name, function()
      local expected = { fn(x) }
      for mode, count in ipairs { eager, folded } do
        local program = dt.capture(fn, mode == 1 and EXACT or nil)
        program(x * 0)
        for i, result in ipairs { program(x) } do
          assert.same(expected[i]:tolist(), result:tolist())
          assert.same(expected[i].placements, result.placements)
        end
        assert.equal(size > 1 and count or 0, collectives(program, x))
      end
    end)
  end

  case("fold a round trip", 2, 0, function(t) return t:redistribute({ S(1) }):redistribute({ S(0) }) + 1 end)
  case("fold a chain", 2, 1, function(t) return t:redistribute({ S(1) }):redistribute { R } end)
  case("fold a duplicate", 2, 1, function(t) return t:redistribute { R } * t:redistribute { R } end)
  case("fold what is dead", 1, 0, function(t) return t + 1, t:redistribute({ R }):exp() and nil end)
  case("keep a reshard whose source has changed", 2, 2, function(t)
    local own = t * 1
    local before = own:redistribute { R }
    return before + own:add_(1):redistribute { R }
  end)
  case("merge all-reduces", 3, 1, function(t)
    return t:sum(0):redistribute { R }, (t * 2):sum():redistribute { R }, t:mean(0):redistribute { R }
  end)
  case("merge all-gathers", 2, 1, function(t)
    return t:redistribute { R }, (t * 2):transpose(0, 1):redistribute { R }
  end)
  case("merge reduce-scatters", 2, 1, function(t)
    return t:sum(0):redistribute { S(0) }, t:transpose(0, 1):matmul(t):redistribute { S(1) }
  end)
  case("wait for an async reshard", 1, 1, function(t)
    return dt.add(t:exp():redistribute({ R }, { async = true }), 1), t * 3
  end)

  it("drop the copy of a transpose that is only a reshape", function()
    local program = dt.capture(function(t) return t:unsqueeze(0):transpose(0, 1):clone() + 1 end)
    program(x)
    assert.equal(1, occurrences(program:describe { stage = "traced" }, "transpose"))
    assert.same({ 0, 0 }, { occurrences(program:describe(), "transpose"), occurrences(program:describe(), "copy") })
  end)

  it("give way where the ranks' local code differs", function()
    local program = dt.capture(function(t)
      local whole = t:redistribute { R }
      return rank == 0 and whole:to_local():sum() or dt.zeros {}
    end)
    program(x)
    assert.equal(rank == 0 and 12 * size * (24 * size - 1) or 0, program(x):item())
  end)

  it("let temporaries share memory", function()
    local program = dt.capture(function(t)
      for _ = 1, 50 do
        t = t + 1
      end
      return t
    end, { fuse = false })
    program(dt.zeros { 1024 })
    assert.matches("temporaries take 8192 bytes", program:describe())
  end)
end)

describe("describe", function()
  expect.on_mesh(it, { 2 }, "shows each stage", function(mesh)
    local w = placed({ { 1 }, { 2 } }, S(0))
    local program = dt.capture(function(x) return (x:matmul(w):relu()) end)
    program(placed({ { 1, 2 } }, S(1)))
    local head = ("%%0 = argument 1 : float32[1, 2] [Shard(1)] on %s\n"):format(tostring(mesh))
      .. "%1 = captured : float32[2, 1] [Shard(0)]\n%2 = matmul %0, %1 : float32[1, 1] [Partial(sum)]"
    local line = "; " .. debug.getinfo(1, "S").short_src .. ":" .. debug.getinfo(1, "l").currentline - 4 .. "\n"
    assert.equal("traced program\n" .. head .. line .. "%3 = relu %2 : float32[1, 1] [Replicate()]" .. line
      .. "result 1 is %3", program:describe { stage = "traced" })
    local tail = " %2 : float32[1, 1] [Replicate()]; inserted; sends 4 bytes, receives 4 bytes"
    assert.matches("%3 = reshard" .. tail, program:describe { stage = "partitioned" }, 1, true)
    assert.matches("%3 = all-reduce" .. tail, program:describe { stage = "lowered", rank = 1 }, 1, true)
  end)

  it("shows the ops as they were called, with their attributes, and backward by derivatives", function()
    local w = dt.ones({ 2, 3 }, { requires_grad = true })
    local program = dt.capture(function(x)
      local y = dt.cat({ x, w * 2.5 }, 1):softmax(-1)
      local values, indices = y:detach():topk(2, { largest = false })
      values:add_(1)
      y:sum({ 0, 1 }):backward()
      return indices
    end)
    program(dt.zeros { 2, 3 })
    local calls = {}
    for call in program:describe { stage = "traced" }:gmatch "\n([^:\n]*) :" do
      calls[#calls + 1] = call
    end
    assert.same({
      "%0 = argument 1", "%1 = captured", "%2 = mul %1, 2.5", "%3 = cat %0, %2, dim=1", "%4 = softmax %3, dim=-1",
      "%5, %6 = topk %4, k=2, largest=false", "%5 <- add %5, 1", "%7 = sum %4, dim=[0, 1]", "%8 = fill",
      "%9 = derivative of sum %8, dim=[0, 1]", "%10 = derivative of softmax %9, result=%4, dim=-1",
      "%11 = derivative of cat %10, dim=1", "%12 = derivative of mul %11",
    }, calls)
  end)

  it("names optional operands, and shows the gradient that a derivative adds to", function()
    local w = dt.ones({ 2 }, { requires_grad = true })
    local program = dt.capture(function() (w[0] + w[1]):clamp(nil, 0.5):backward() end)
    program()
    local text = program:describe { stage = "traced" }
    assert.matches("clamp %%%d+, max=0.5", text)
    local made = text:match "(%%%d+) = derivative of index"
    assert.matches(made .. " <- derivative of index", text, 1, true)
  end)

  if size >= 3 then
    it("prunes a rank's program to its own meshes, also when it has traced only those", function()
      local first, rest = dt.mesh({ 1 }, { ranks = { 0 } }), dt.mesh({ 2 }, { ranks = { 1, 2 } })
      local program = dt.capture(function(x) return x:exp():redistribute(rest, { S(0) }):sin() end)
      for _ = 1, 2 do
        local result = program(dt.zeros({ 2 }, { mesh = first }))
        assert.is_true(not rest:coordinate() or math.abs(result:tolist()[2] - math.sin(1)) < 1e-6)
      end
      for other = 0, size - 1 do
        local text = program:describe { rank = other }
        assert.same({ other == 0 and 1 or 0, (other == 1 or other == 2) and 1 or 0 },
          { occurrences(text, "exp"), occurrences(text, "sin") })
      end

      local pairs_of_ranks = { dt.mesh({ 2 }, { ranks = { 0, 1 } }), rest }
      local chain = dt.capture(function(own)
        for _, mesh in ipairs(pairs_of_ranks) do
          own = mesh:coordinate() and dt.from_local(own:sum(), mesh, { P() }):full_tensor() or own
        end
        return own
      end)
      for _, length in ipairs { 1, 1, 5 } do
        local total = chain(dt.ones { rank == 0 and length or 1 }):item()
        assert.equal(rank == 0 and length + 1 or rank < 3 and length + 2 or 1, total)
      end
      assert.equal(rank < 3 and 2 or 1, chain.recordings)
    end)
  end
end)

describe("local_map in a program", function()
  local function twice(x) return x * 2 end
  local function run(options, placement)
    local program = dt.capture(dt.local_map(twice, options))
    program(dt.from_local(dt.zeros { 4 }, nil, { S(0) }))
    local result = program(dt.from_local(dt.ones { 4 }, nil, { S(0) }))
    assert.same({ dt.mesh(), { placement } }, { result.mesh, result.placements })
    return result:sum():item()
  end

  it("infers its mesh, and reshards its inputs only if asked", function()
    assert.equal(8, run({ out_placements = { { R } }, in_placements = { { S(0) } } }, R))
    assert.equal(8 * size, run({ out_placements = { { R } }, in_placements = { { R } }, reshard_inputs = true }, R))
    assert.equal(8, run({ out_placements = { { R } }, in_placements = { false } }, R))
    expect.failure(function() run({ out_placements = { { R } }, in_placements = { { R } } }) end, "in_placements")
  end)
end)

describe("a seeded random program", function()
  local mesh = dt.mesh(size == 4 and { 2, 2 } or { size })
  local choices = { R, S(0), S(1), P(), dt.StridedShard(0, 2) }

  local function build(seed)
    local state = seed
    local function pick(n)
      state = (state * 48271 + 11) % 2147483647
      return state % n + 1
    end
    local function layout()
      return { choices[pick(#choices)], mesh.ndim == 2 and choices[pick(#choices)] or nil }
    end
    local steps = {
      function(a, b) return a + b end,
      function(a, b) return a:matmul(b) * 0.1 end,
      function(a) return a:tanh() end,
      function(a) return a:transpose(0, 1) end,
      function(a) return a:flatten():reshape { 4, 4 } end,
      function(a) return a:clone() end,
      function(a) return a:dropout(0.25) end,
      function(a, b) return a * b:sum(0):redistribute {} end,
      function(a, b) return a:add_(b:cos()) end,
      function(a, b)
        a[{ { 1, 3 } }] = b[0]
        return b
      end,
      function(a, _, goal) return a:redistribute(goal) end,
      function(a, _, goal) return a:redistribute(goal) end,
      function(a, _, goal) return a:redistribute(goal, { async = true }) end,
      function(a) return a:redistribute {} end,
    }
    local plan = {}
    for i = 1, 14 do
      plan[i] = { steps[pick(#steps)], pick(i + 2), pick(i + 2), layout() }
    end
    return { layout(), layout(), layout() }, function(outer, ...)
      local values = { outer, ... }
      for i, step in ipairs(plan) do
        values[i + 3] = step[1](values[step[2]], values[step[3]], step[4])
      end
      return unpack(values, #values - 3)
    end
  end

  local function outcomes(seed, wrap)
    local layouts, fn = build(seed)
    dt.manual_seed(seed)
    local function input(i) return dt.randn({ 4, 4 }, { mesh = mesh, placements = layouts[i] }) end
    local outer, numbers = input(1), {}
    local call = wrap(function(a, b) return fn(outer, a, b) end)
    for _ = 1, 3 do
      local a, b = input(2), input(3)
      for _, tensor in ipairs { a, b, outer, call(a, b) } do
        for _, number in ipairs(tensor:clone():flatten():tolist()) do
          numbers[#numbers + 1] = number
        end
      end
    end
    return numbers
  end

  it("replays bit for bit without the passes, and to rounding with them", function()
    for seed = 1, sampling.count(40, 2000) do
      local eager = outcomes(seed, function(fn) return fn end)
      assert.same(eager, outcomes(seed, function(fn) return dt.capture(fn, EXACT) end), "seed " .. seed)
      for i, number in ipairs(outcomes(seed, dt.capture)) do
        if math.abs(number - eager[i]) > 1e-4 * (1 + math.abs(eager[i])) then
          assert.equal(eager[i], number, "seed " .. seed)
        end
      end
    end
  end)
end)
