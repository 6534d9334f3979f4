-- dt.optim.define, Muon, and groups that are added later. optim_spec.lua compares defined optimizers with PyTorch's.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local own = require "spec.support.own_optimizers"
local nn, optim = dt.nn, dt.optim

local file = assert(io.open("spec/fixtures/optimizers/recorded.json"))
local recorded = require("cjson").decode(file:read("*a")).muon
file:close()

local ranks, mesh = dt.world_size(), dt.mesh()
local grid = dt.mesh({ranks % 2 == 0 and 2 or 1, -1})
local R, S = dt.Replicate(), dt.Shard

local function whole(x)
  return (x.mesh and x:detach():full_tensor() or x:detach()):to("float64")
end

local function assert_close(expected, found, tolerance)
  assert.near(0, (whole(expected) - whole(found)):abs():max():item(), tolerance)
end

local function new_model(dtype)
  dt.manual_seed(3)
  return nn.Sequential {nn.Linear(5, 7, {bias = false}), nn.Linear(7, 3, {bias = false})}:to(dtype or "float32")
end

local function sharded_model(dtype)
  return dt.fully_shard(new_model(dtype), mesh)
end

local function step(model, optimizer, x)
  optimizer:zero_grad()
  model(x):to("float32"):pow(2):mean():backward()
  optimizer:step()
end

local function batch(number, dtype, target)
  local x = dt.arange(0, 20, {dtype = "float32", mesh = target}):reshape {4, 5}
  return (x * number):sin():to(dtype or "float32")
end

local function assert_same_weights(expected, found, tolerance)
  for i, parameter in ipairs(expected:parameters()) do
    assert_close(parameter, found:parameters()[i], tolerance)
  end
end

describe("a defined optimizer", function()
  it("replays with each step's rate and count, and records again for another setting", function()
    for _, dtype in ipairs {"float32", "bfloat16"} do
      for _, make in ipairs {own.Adamax, optim.Muon} do
        local options = {lr = optim.schedules.linear(0.1, {steps = 20})}
        local eager, model = sharded_model(dtype), sharded_model(dtype)
        local reference, optimizer = make(eager, options), make(model, options)
        local program = dt.capture(function(x) for _ = 1, 2 do step(model, optimizer, x) end end, {merge = false})
        local recordings
        for call = 1, 5 do
          if call == 5 then reference.param_groups[1].eps, optimizer.param_groups[1].eps = 0.5, 0.5 end
          for _ = 1, 2 do step(eager, reference, batch(call, dtype, mesh)) end
          program(batch(call, dtype, mesh))
          recordings = call == 2 and program.recordings or recordings
          if call >= 2 then assert.equal(recordings + (call == 5 and 1 or 0), program.recordings) end
        end
        assert_same_weights(eager, model, 1e-6)
      end
    end
  end)

  it("records again when a variable of its formula changes, but not for a setting that is a tensor", function()
    local shift, w = 1, dt.zeros({2}, {mesh = mesh, requires_grad = true})
    local optimizer = optim.define {
      name = "Shift", defaults = {lr = 0, gain = 1}, as_tensors = {"gain"},
      update = function(weight, _, _, settings) weight:add_(shift * settings.gain) end,
    } {w}
    w.grad = dt.ones_like(w)
    local program = dt.capture(function() optimizer:step() end)
    program()
    optimizer.param_groups[1].gain = 10
    program()
    assert.equal(1, program.recordings)
    shift = 2
    program()
    assert.same({31, 31}, w:tolist())
    if ranks > 1 then
      optimizer.lr = dt.rank()
      expect.failure(function() program() end, "ranks disagree about the settings")
    end
  end)

  it("skips a step in which float16 overflowed, also among the steps of one replay", function()
    local clean, model = sharded_model "float16", sharded_model "float16"
    local reference, optimizer = own.Adamax(clean, {lr = 0.1}), own.Adamax(model, {lr = 0.1})
    local program = dt.capture(function(x, y) step(model, optimizer, x); step(model, optimizer, y) end)
    local good = batch(1, "float16", mesh)
    local bad = good * math.huge
    step(model, optimizer, bad)
    for _, inputs in ipairs {{good, bad}, {good, good}, {bad, good}, {good, good}} do program(unpack(inputs)) end
    for _ = 1, 6 do step(clean, reference, good) end
    assert.same({3, 6}, {optimizer.skipped_steps, optimizer:state_dict().state[1].step})
    assert_close(reference:state_dict().state[1].master, optimizer:state_dict().state[1].master, 1e-6)
  end)

  it("resumes from a checkpoint on another mesh, and follows a model that is sharded later", function()
    for _, make in ipairs {own.Rowwise, own.Adamax, optim.Muon} do
      local options = {lr = 0.1, ns_dtype = make == optim.Muon and "float32" or nil}
      local plain, model, folder = new_model(), new_model(), files.shared_folder() .. "/state"
      local reference, optimizer = make(plain, options), make(model, options)
      for number = 1, 3 do step(plain, reference, batch(number)) end
      step(model, optimizer, batch(1))
      step(dt.fully_shard(model, mesh), optimizer, batch(2, nil, mesh))
      dt.checkpoint.save(folder, {model = model, optimizer = optimizer})

      model = dt.parallelize(new_model(), grid, {["*"] = dt.parallel.Rowwise()}, {axis = 1})
      optimizer = make(model)
      dt.checkpoint.load(folder, {model = model, optimizer = optimizer})
      step(model, optimizer, batch(3, nil, grid))
      assert_same_weights(plain, model, 1e-5)
    end
  end)

  it("takes over a write to a half parameter", function()
    local w = dt.ones({2}, {dtype = "bfloat16", mesh = mesh, placements = {S(0)}, requires_grad = true})
    local optimizer = optim.define {
      name = "Plain", defaults = {lr = 2 ^ -12},
      update = function(weight, grad, _, settings) weight:sub_(settings.lr * grad) end,
    } {w}
    w.grad = dt.ones_like(w)
    optimizer:step()
    dt.no_grad(function() w[1] = 4 end)
    optimizer:step()
    assert.same({1 - 2 ^ -11, 4 - 2 ^ -12}, optimizer:state_dict().state[1].master:tolist())
  end)

  it("refuses a bad definition, bad settings, and state that it would lose", function()
    local function define(fields)
      fields.name, fields.defaults = "Own", fields.defaults or {lr = 1}
      return function() return (optim.define(fields)) end
    end
    local function update(_, grad, state) state.sum = grad end
    expect.failure(define {}, "define: give either update or update_all")
    expect.failure(define {update = update, defaults = {}}, "the default of lr")
    expect.failure(define {update = update, state = {"master"}}, "state cannot be named")
    expect.failure(define {update = update, as_tensors = {"beta"}}, "as_tensors lists")
    local w = dt.ones({2}, {requires_grad = true})
    w.grad = dt.ones {2}
    expect.failure(function() own.RMSprop({w}, {alpha = "high"}) end, "RMSprop: alpha must be a number")
    expect.failure(function() define {update = update}() {w}:step() end, 'list "sum" in the `state`')
    expect.failure(function() define {update = update, state = {"sum"}}() {w}:step() end, "did not write to the weight")
    expect.failure(function() optim.Muon {w}:step() end, "Muon: takes only matrices", "[2]")
    expect.failure(function() optim.Muon({w}, {adjust_lr_fn = "rms"}) end, "Muon: adjust_lr_fn must be")
  end)
end)

describe("Muon", function()
  local LAYOUTS = {
    {}, {mesh = mesh}, {mesh = mesh, placements = {S(0)}}, {mesh = grid, placements = {S(1), S(0)}},
    {mesh = grid, placements = {R, dt.StridedShard(0, 3)}}, {mesh = mesh, placements = {S(0, {block = 3})}},
  }

  it("gives PyTorch's weights in every layout", function()
    for _, case in ipairs(recorded.cases) do
      for _, layout in ipairs(LAYOUTS) do
        local params, where = {}, {dtype = "float64", mesh = layout.mesh, placements = layout.placements}
        for i, values in ipairs(recorded.weights) do params[i] = dt.tensor(values, where):requires_grad_() end
        case.options.ns_dtype = case.ns_dtype
        local optimizer = optim.Muon(params, case.options)
        for _, grads in ipairs(recorded.grads) do
          for i, values in ipairs(grads) do params[i].grad = dt.tensor(values, where) end
          optimizer:step()
        end
        for i, values in ipairs(case.weights) do
          assert_close(dt.tensor(values, {dtype = "float64"}), params[i], case.ns_dtype == "float64" and 1e-12 or 0.02)
        end
      end
    end
  end)

  -- Twelve matrices of one shape, in groups of their own, and a wider one for each rank.
  local function twelve_and_more(placement)
    local groups = {}
    for i = 1, 12 + ranks do
      local w = dt.randn({12, i <= 12 and 24 or 36}, {placements = {placement}, requires_grad = true})
      w.grad, groups[i] = dt.randn_like(w), {params = {w}, lr = 0.1 / i}
    end
    return optim.Muon(groups), groups, 2 * 12 * (12 * 24 + ranks * 36)
  end

  it("sends each matrix to one rank and back, in two collectives for each shape", function()
    local optimizer, _, bytes = twelve_and_more(S(0))
    local before = dt.comm_stats()
    optimizer:step()
    assert.equal(ranks > 1 and 4 or 0, dt.comm_stats().collectives - before.collectives)
    assert.equal(2 * bytes * (ranks - 1) / ranks ^ 2, dt.comm_stats().bytes_received - before.bytes_received)
  end)

  it("shares out the work on replicated matrices, which stay identical", function()
    local optimizer, groups, bytes = twelve_and_more(R)
    local before = dt.comm_stats()
    optimizer:step()
    assert.equal(bytes * (ranks - 1) / ranks, dt.comm_stats().bytes_received - before.bytes_received)
    for _, group in ipairs(groups) do
      dt.from_local(group.params[1]:detach():to_local(), mesh, {R}, {run_check = true})
    end
  end)
end)

describe("add_param_group", function()
  it("adds parameters to a running optimizer, and to the programs that step it", function()
    for _, make in ipairs {optim.SGD, own.RMSprop} do
      local old, new, alone = unpack(dt.zeros({3, 4}, {placements = {S(1)}}):split(1))
      old, new, alone = old:clone():requires_grad_(), new:clone():requires_grad_(), alone:clone():requires_grad_()
      local optimizer, reference = make({old}, {lr = 1}), make({alone}, {lr = 0.25})
      local program = dt.capture(function()
        optimizer:zero_grad()
        dt.add(old, new):sum():backward()
        optimizer:step()
      end)
      for _ = 1, 3 do program() end
      optimizer:add_param_group {params = {new}, lr = 0.25}
      alone.grad = dt.ones_like(alone)
      for _ = 1, 2 do
        program()
        reference:step()
      end
      assert.same(alone:tolist(), new:tolist())
      local state = optimizer:state_dict().state
      assert.same({5, 2}, {state[1].step, state[2].step})
    end
  end)

  it("adds nothing if the group is bad", function()
    local a, b = dt.ones({1}, {requires_grad = true}), dt.ones({1}, {requires_grad = true})
    local optimizer = optim.AdamW {a}
    expect.failure(function() optimizer:add_param_group {params = {b, a}} end, "groups 1 and 2 share a parameter")
    expect.failure(function() optimizer:add_param_group {params = {b}, lr = -1} end, "add_param_group: lr must be")
    expect.failure(function() optimizer:add_param_group {b} end, "must be a table such as")
    optimizer:add_param_group {params = {b}}
    assert.equal(2, #optimizer.param_groups)
  end)
end)
