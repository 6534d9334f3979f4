-- dt.optim and dt.clip_grad_norm, against values recorded from plain PyTorch.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local own_optimizers = require "spec.support.own_optimizers"
local nn, SGD, AdamW, schedules = dt.nn, dt.optim.SGD, dt.optim.AdamW, dt.optim.schedules

local file = assert(io.open("spec/fixtures/optimizers/recorded.json"))
local recorded = require("cjson").decode(file:read("*a"))
file:close()

local mesh = dt.mesh()
local grid = dt.mesh({dt.world_size() % 2 == 0 and 2 or 1, -1}, {names = {"dp", "tp"}})
local R, S, P = dt.Replicate(), dt.Shard, dt.Partial()

local function whole(x)
  return (x.mesh and x:detach():full_tensor() or x:detach()):to("float64")
end

local function assert_close(expected, found, tolerance)
  expected = dt.is_tensor(expected) and whole(expected) or dt.tensor(expected, {dtype = "float64"})
  assert.same(expected.shape, found.shape)
  assert.near(0, (expected - whole(found)):abs():max():item(), tolerance)
end

local function leaf(values, opts)
  return dt.tensor(values, opts):requires_grad_()
end

local function with_grad(grad, opts)
  local x = dt.tensor(grad, opts):zero_():requires_grad_()
  x.grad = dt.tensor(grad, opts)
  return x
end

-- Each puts the i-th recorded parameter, of 2, 1 or 0 dims, somewhere.
local function on(target, ...)
  local layouts = {...}
  return function(x, i) return dt.distribute_tensor(x, target):redistribute(layouts[i]) end
end
local LAYOUTS = {
  function(x) return x end,
  function(x, i) return i == 1 and x:transpose(0, 1):contiguous():transpose(0, 1) or x end,
  on(mesh, {S(0)}, {dt.StridedShard(0, 2)}, {R}),
  on(grid, {S(1), S(0)}, {R, S(0)}, {R, R}),
  on(mesh, {P}, {S(0)}, {P}),
}

local function start(case, dtype, lay_out)
  local params, groups = {}, case.groups and {}
  for i, values in ipairs(recorded.weights) do
    params[i] = lay_out(dt.tensor(values, {dtype = dtype}), i):detach():requires_grad_()
  end
  for g, group in ipairs(case.groups or {}) do
    groups[g] = {params = {}, lr = group.lr, weight_decay = group.weight_decay}
    for i, position in ipairs(group.params) do
      groups[g].params[i] = params[position]
    end
  end
  return params, (own_optimizers[case.algorithm] or dt.optim[case.algorithm])(groups or params, case.options)
end

local function train(case, params, optimizer, lay_out, first, last)
  for step = first or 1, last or #recorded.grads do
    optimizer:zero_grad()
    for i, values in ipairs(recorded.grads[step]) do
      if values then params[i].grad = lay_out(dt.tensor(values, {dtype = params[i].dtype}), i) end
    end
    local options = {norm_type = case.norm_type == "inf" and math.huge or case.norm_type}
    if case.clip then assert.near(case.norms[step], dt.clip_grad_norm(params, case.clip, options):item(), 1e-5) end
    dt.scope(optimizer.step, optimizer)
  end
end

describe("an optimizer", function()
  it("gives PyTorch's weights in every layout", function()
    for _, case in ipairs(recorded.cases) do
      for _, lay_out in ipairs(LAYOUTS) do
        for dtype, tolerance in pairs {float32 = 2e-6, float64 = 1e-13} do
          local params, optimizer = start(case, dtype, lay_out)
          train(case, params, optimizer, lay_out)
          for i, param in ipairs(params) do
            assert_close(case.weights[i], param, tolerance)
          end
        end
      end
    end
  end)

  it("trains a half type through float32 master weights", function()
    for _, case in ipairs {recorded.cases[2], recorded.cases[3], recorded.cases[12]} do
      for _, lay_out in ipairs(LAYOUTS) do
        for _, dtype in ipairs {"bfloat16", "float16"} do
          local params, optimizer = start(case, dtype, lay_out)
          train(case, params, optimizer, lay_out)
          for i, state in ipairs(optimizer:state_dict().state) do
            assert.equal("float32", state.master.dtype)
            assert_close(case.weights[i], state.master, 2e-6)
            assert_close(state.master:to(dtype), params[i], 0)
          end
        end
      end
    end
  end)

  it("sees a write to a half parameter, and keeps the master's digits elsewhere", function()
    local w = leaf({1, 1}, {dtype = "bfloat16", mesh = mesh, placements = {S(0)}})
    local optimizer = SGD({w}, {lr = 2 ^ -12})
    w.grad = dt.ones_like(w)
    optimizer:step()
    dt.no_grad(function() w[1] = 4 end)
    optimizer:step()
    assert.same({1 - 2 ^ -11, 4 - 2 ^ -12}, optimizer:state_dict().state[1].master:tolist())
    assert.same({1, 4}, w:tolist())
  end)

  it("updates every element of a long tensor", function()
    local w, g = dt.randn({70001}), dt.randn({70001})
    local expected = w * (1 - 0.1 * 0.01) - 0.1 * g / (g:abs() + 1e-8)
    w:requires_grad_().grad = g
    AdamW({w}, {lr = 0.1}):step()
    assert_close(expected, w, 1e-6)
  end)

  it("keeps its state in the parameter's layout, and steps without communication", function()
    local w = dt.ones({5, 4}, {mesh = grid, placements = {S(1), S(0)}, requires_grad = true})
    local optimizer = AdamW({w})
    w.grad = dt.ones_like(w)
    expect.no_traffic(function() dt.scope(optimizer.step, optimizer) end)
    local state = optimizer:state_dict().state[1]
    assert.same({w.placements, w.placements}, {state.exp_avg.placements, state.exp_avg_sq.placements})
    assert.near(2, state.exp_avg:sum():item(), 1e-5)
  end)

  it("reduces a gradient that was left unsynced", function()
    for _, clipped in ipairs {false, true} do
      local w = leaf({0}, {mesh = mesh})
      local loss = (dt.tensor({1, 2, 3, 4}, {mesh = mesh, placements = {S(0)}}) * w):sum()
      loss:backward({sync = false})
      if clipped then assert.equal(10, dt.clip_grad_norm({w}, 5):item()) end
      SGD({w}, {lr = 1}):step()
      assert.near(clipped and -5 or -10, w:to_local():item(), 1e-5)
    end
  end)

  it("counts as a write to tensors that the tape has saved", function()
    local w = with_grad({1, 2})
    local loss = (w * w):sum()
    SGD({w}):step()
    expect.failure(function() loss:backward() end, "changed")
  end)

  it("follows parameters that are sharded after it was made", function()
    local layer = nn.Linear(1, 2, {bias = false})
    layer.weight = dt.ones({2, 1})
    local early_list = layer:parameters()
    local optimizer = SGD(early_list, {lr = 1})
    dt.parallelize(layer, mesh, {[""] = dt.parallel.Colwise()})
    layer(dt.ones({1, 1})):sum():backward()
    optimizer:step()
    assert.same({{0}, {0}}, layer.weight:tolist())
    assert.near(math.sqrt(2), dt.clip_grad_norm(early_list, math.huge):item(), 1e-6)
    SGD(early_list, {lr = 1}):step()
    assert.same({{-1}, {-1}}, layer.weight:tolist())
  end)

  it("takes its state along when a parameter is sharded and cast between steps", function()
    local case, module = recorded.cases[4], nn.Module()
    for i, values in ipairs(recorded.weights) do
      module["p" .. i] = nn.Parameter(dt.tensor(values))
    end
    local optimizer = AdamW(module, case.options)
    train(case, module:parameters(), optimizer, LAYOUTS[1], 1, 2)
    dt.fully_shard(module, mesh):to("float64")
    train(case, module:parameters(), optimizer, on(mesh, module.p1.placements, {S(0)}, {R}), 3)
    assert_close(case.weights[1], module.p1, 2e-6)
    local moment = optimizer:state_dict().state[1].exp_avg
    assert.same({"float64", module.p1.placements}, {moment.dtype, moment.placements})
  end)

  it("gives a deferred module no memory", function()
    collectgarbage()
    local before = dt.memory_stats().live
    local optimizer = AdamW(nn.deferred(nn.Linear, 512, 512))
    optimizer:zero_grad()
    optimizer:step()
    assert.is_true(dt.memory_stats().live <= before)
  end)

  it("lets go of the gradients' memory at zero_grad, without a collection", function()
    local w = dt.ones({1000}, {requires_grad = true})
    local optimizer = SGD({w})
    dt.scope(function() w:sum():backward() end)
    dt.clip_grad_norm({w}, 1)
    optimizer:step()
    local before = dt.memory_stats().live
    optimizer:zero_grad()
    assert.is_true(dt.memory_stats().live <= before - 4000)
  end)

  it("updates a parameter that is listed twice once", function()
    local w = with_grad({1})
    SGD({w, w}, {lr = 1}):step()
    assert.same({-1}, w:tolist())
  end)

  it("takes new rates, for all groups or for one", function()
    local a, b = with_grad({1}), with_grad({1})
    local optimizer = SGD({{params = {a}}, {params = {b}, lr = 2}}, {lr = 1})
    optimizer:step()
    optimizer.lr = 10
    optimizer:step()
    optimizer.param_groups[2].lr = 100
    optimizer:step()
    assert.same({10, {-21}, {-112}}, {optimizer.lr, a:tolist(), b:tolist()})
  end)

  it("refuses bad arguments", function()
    local w = with_grad({1})
    expect.failure(function() SGD({}) end, "SGD: got no parameters")
    expect.failure(function() SGD(nil) end, "needs a module or a list")
    expect.failure(function() SGD({w, 3}) end, "entry 2", "must be a tensor")
    expect.failure(function() SGD({w * 2}) end, "result of an op")
    expect.failure(function() SGD({w}, {lr = -1}) end, "lr must be a finite number")
    expect.failure(function() SGD({w}, {momentun = 1}) end, 'did you mean "momentum"')
    expect.failure(function() AdamW({w}, {betas = {0.9, 1}}) end, "betas must be")
    expect.failure(function() AdamW({{params = {w}}, {params = {w}}}) end, "groups 1 and 2 share")
    expect.failure(function() AdamW({{params = {w}}, {w}}) end, "group 2 must be")
    expect.failure(function() SGD({w}).rate = 1 end, 'cannot set "rate"')
    expect.failure(function() SGD({w}).step() end, "optimizer:step()")
    expect.failure(function() SGD({w}, {lr = function() end}):step() end, "rate for step 0")
    local optimizer = SGD({w})
    optimizer.param_groups[1].lr = 0 / 0
    expect.failure(function() optimizer:step() end, "lr must be a finite number")
    assert.same({0}, w:tolist())
  end)
end)

describe("an optimizer's state_dict", function()
  it("resumes a run in another layout", function()
    for _, case in ipairs {recorded.cases[2], recorded.cases[5]} do
      local params, optimizer = start(case, "float32", LAYOUTS[3])
      train(case, params, optimizer, LAYOUTS[3], 1, 3)
      local blank = {algorithm = case.algorithm, groups = case.groups}
      local resumed, fresh = start(blank, "float32", LAYOUTS[4])
      fresh:load_state_dict(optimizer:state_dict())
      for i, param in ipairs(params) do
        dt.no_grad(dt.copy_, resumed[i], LAYOUTS[4](whole(param), i))
      end
      train(case, resumed, fresh, LAYOUTS[4], 4)
      for i, param in ipairs(resumed) do
        assert_close(case.weights[i], param, 2e-6)
      end
    end
  end)

  it("of a fresh optimizer has every tensor, and can be filled in place", function()
    local w, frozen = leaf({1}, {dtype = "bfloat16"}), dt.tensor({1})
    local optimizer = SGD({w, frozen}, {lr = function(step) return step end, momentum = 0.5})
    local saved = optimizer:state_dict()
    assert.same({{momentum = 0.5, weight_decay = 0}}, saved.param_groups)
    assert.same({step = 0}, saved.state[2])
    saved.step = 2
    saved.state[1].momentum_buffer:fill_(4)
    saved.state[1].master:fill_(1 + 2 ^ -10)
    optimizer:load_state_dict(saved)
    w.grad = dt.ones_like(w)
    optimizer:step()
    assert.same({1 + 2 ^ -10 - 2 * (0.5 * 4 + 1)}, optimizer:state_dict().state[1].master:tolist())
  end)

  it("is checked before anything is loaded", function()
    local optimizer = AdamW({leaf({1, 2})}, {lr = 3})
    local function load(other) optimizer:load_state_dict(other:state_dict()) end
    expect.failure(function() load(SGD({leaf({1, 2})})) end, "same kind, AdamW, got one of SGD")
    expect.failure(function() load(AdamW({leaf({1})})) end, "state[1].exp_avg has shape [1]")
    expect.failure(function() load(AdamW({leaf({1}), leaf({1})})) end, "state has 2 entries")
    assert.equal(3, optimizer.lr)
  end)
end)

describe("a schedule", function()
  it("gives the rates of transformers and PyTorch", function()
    for name, opts in pairs {
      constant = {warmup = 3},
      linear = {warmup = 3, steps = 10},
      cosine = {warmup = 3, steps = 10, final = 0.1},
      step = {every = 4},
    } do
      local w = with_grad({1}, {dtype = "float64"})
      local optimizer, total = SGD({w}, {lr = schedules[name](0.5, opts)}), 0
      for _, rate in ipairs(recorded.schedules[name]) do
        assert.near(rate, optimizer.lr, 1e-14)
        optimizer:step()
        total = total + rate
      end
      assert.near(-total, w:item(), 1e-14)
    end
  end)

  it("stays at its final rate, and checks its options", function()
    assert.equal(0.25, schedules.cosine(1, {steps = 4, final = 0.25})(7))
    expect.failure(function() schedules.cosine(1) end, "steps must be a whole number")
    expect.failure(function() schedules.step(1, {every = 0}) end, "every must be at least 1")
    expect.failure(function() schedules.linear(1, {steps = 4, warm_up = 1}) end, 'did you mean "warmup"')
  end)
end)

describe("clip_grad_norm", function()
  -- The gradients hold 3 and 4, so their norm is 5.
  local function check(a, b, most_collectives)
    local params = {with_grad({3, 0}, a), with_grad({0, 4}, b)}
    local before = dt.comm_stats().collectives
    local norm = dt.clip_grad_norm(params, 2.5)
    assert.is_true(dt.comm_stats().collectives - before <= most_collectives)
    assert.same({}, norm.shape)
    if not norm.mesh or norm.mesh:coordinate() then assert.equal(5, norm:to_local():item()) end
    for i, expected in ipairs {{1.5, 0}, {0, 2}} do
      if not params[i].mesh or params[i].mesh:coordinate() then assert_close(expected, params[i].grad, 1e-6) end
    end
    return norm
  end

  local function cut(target) return {mesh = target, placements = {S(0)}} end

  it("counts each element once on one mesh", function()
    assert.is_nil(check(nil, nil, 0).mesh)
    check({mesh = grid}, {mesh = grid}, 0)
    check({mesh = grid}, {mesh = grid, placements = {S(0), S(0)}}, 1)
    local norm = check({mesh = grid, placements = {dp = S(0)}}, {mesh = grid, placements = {tp = S(0)}}, 1)
    assert.same({grid, R, R}, {norm.mesh, unpack(norm.placements)})
  end)

  it("joins sub-meshes, disjoint meshes and plain tensors", function()
    check(cut(grid:sub("dp")), cut(grid:sub("tp")), 1)
    check({mesh = grid:sub("dp")}, {mesh = grid}, 1)
    check(cut(grid:select("dp", 0)), {mesh = grid:select("dp", -1)}, 1)
    check({mesh = mesh:select(0, 0)}, cut(mesh:select(0, -1)), 1)
    check(cut(mesh), cut(grid:select("tp", -1)), 1)
    check(cut(mesh:select(0, -1)), cut(mesh:select(0, -1)), 0)
    check(nil, cut(mesh), 1)
    check(cut(mesh:select(0, -1)), nil, 1)
  end)

  it("takes one collective for a whole model", function()
    local params = {}
    for i = 1, 16 do
      params[i] = with_grad({1, 0, 0}, {mesh = grid, placements = {i % 2 == 0 and S(0) or R, i > 5 and S(0) or R}})
    end
    local before = dt.comm_stats().collectives
    assert.equal(4, dt.clip_grad_norm(params, 10):item())
    assert.equal(mesh:size() > 1 and 1 or 0, dt.comm_stats().collectives - before)
    assert.same({1, 0, 0}, params[16].grad:tolist())
  end)

  it("adds half types in float32, passes NaN on, and skips missing gradients", function()
    assert.equal(500, dt.clip_grad_norm({with_grad({300, 400}, {dtype = "float16"}), leaf({1})}, 1):item())
    assert.is_true(dt.clip_grad_norm(with_grad({1, 0 / 0}, cut(mesh)), 1):isnan():item())
    assert.equal(0, dt.clip_grad_norm({leaf({1}, cut(mesh))}, 1):item())
    assert.equal(0, dt.clip_grad_norm({}, 1):item())
    expect.failure(function() dt.clip_grad_norm({}) end, "the largest norm must be a number")
  end)
end)

if mesh:size() > 1 then
  describe("ranks that disagree", function()
    local odd = dt.rank() == mesh:size() - 1 and 1 or 0

    local function sharded(target)
      return with_grad({3, 4}, {mesh = target or mesh, placements = {S(0)}})
    end

    it("about the largest norm get a message before any gradient changes", function()
      for _, params in ipairs {{sharded()}, {sharded(mesh:select(0, 0)), sharded(mesh)}} do
        expect.failure(function() dt.clip_grad_norm(params, 1 + odd) end, "disagree", "different largest norms")
        assert.same({3, 4}, params[#params].grad:tolist())
      end
    end)

    it("about a gradient get a message from clipping, in any layout", function()
      for _, placement in ipairs {R, S(0)} do
        local w = with_grad({3, 4}, {placements = {placement}})
        w.grad = w.grad * (1 + odd)
        expect.failure(function() dt.clip_grad_norm(w, math.huge) end, "different gradients")
        w.grad = odd == 0 and w.grad or nil
        expect.failure(function() dt.clip_grad_norm(w, math.huge) end, "different gradients")
      end
    end)

    it("about a plain gradient beside distributed ones get a message, also from a replay", function()
      local w, plain = sharded(), with_grad({12})
      local function norm() return dt.clip_grad_norm({w, plain}, math.huge) end
      for _, call in ipairs {norm, dt.capture(norm)} do
        for _ = 1, 2 do
          plain.grad = dt.tensor({12})
          assert.equal(13, call():item())
        end
        plain.grad = dt.tensor({12 - 24 * odd})
        expect.failure(function() call() end, "plain parameters have different gradients", "distribute_module")
      end
    end)

    it("about an optimizer's state have different weights afterwards", function()
      local w = sharded()
      local optimizer = AdamW({w})
      optimizer:state_dict().state[1].exp_avg:fill_(odd)
      optimizer:step()
      w.grad = w:detach()
      expect.failure(function() dt.clip_grad_norm(w, 1) end, "different gradients")
    end)

    it("about a replay's rate get a message, whatever the rates are", function()
      local w = sharded()
      local optimizer = SGD({w})
      local step = dt.capture(function() optimizer:step() end)
      step()
      for rate = 1, 32 do
        optimizer.lr = rate + odd
        expect.failure(function() step() end, "disagree about the settings")
      end
    end)
  end)
end
