-- dt.strict: what it refuses, that its advice works, and what it lets through.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local transformer = require "spec.support.transformer"

local S, R, P, size = dt.Shard, dt.Replicate(), dt.Partial(), dt.world_size()

local function draw(shape, placement, dtype)
  return dt.randn(shape, {placements = {placement}, dtype = dtype})
end

local function refused(fn, ...)
  local fragments = {...}
  expect.no_traffic(function() expect.failure(function() dt.strict(fn) end, "inside dt.strict", unpack(fragments)) end)
end

describe("dt.strict", function()
  it("gives the function's results, and allows reshards that move nothing", function()
    local x, w = draw({8, 12}, S(1)), draw({12, 4}, R)
    local y, extra = expect.no_traffic(function() return dt.strict(dt.matmul, x, w) end), dt.strict(math.max, 1, 2)
    assert.same({x:matmul(w):tolist(), 2}, {y:tolist(), extra})
    local alone = dt.distribute_tensor(dt.ones({4}), dt.mesh({1, size}), {S(0), R})
    assert.equal(4, dt.strict(dt.sort, alone):size(0))
    expect.failure(function() dt.strict(1) end, "strict: needs a function")
  end)

  if size == 1 then return end

  it("names the op, the layouts and the way out, and then ends", function()
    local x, y = draw({96, 12}, S(0)), draw({12, 4}, S(0))
    refused(function() x:matmul(y) end, "matmul: would communicate", "all-gather of float32 [12, 4]",
      "is [Shard(0)], ", ":redistribute {dt.Replicate()}", "dt.lenient")
    assert.same(x:matmul(y):tolist(), dt.strict(dt.lenient, dt.matmul, x, y):tolist())
    local partial = draw({4}, P)
    refused(function()
      dt.lenient(dt.relu, x)
      partial:relu()
    end, "all-reduce")
  end)

  it("gives advice that avoids the transfer and keeps the result", function()
    local function operand(name, ...) return {name = name, tensor = draw(...)} end
    for _, case in ipairs {
      {dt.relu, operand("x", {6, 4}, P)},
      {dt.add, operand("x", {6, 4}, S(0)), operand("y", {6, 4}, S(1))},
      {dt.add, operand("x", {9, 4}, S(0, {block = 9})), operand("y", {9, 1}, S(0))},
      {dt.attention, operand("q", {1, 1, 8, 2}, S(2)),
        operand("k", {1, 1, 8, 2}, S(2)), operand("v", {1, 1, 8, 2}, S(2))},
      {dt.layer_norm, operand("x", {6, 4}, S(1))},
      {function(x) return x:softmax(0) end, operand("x", {6, 4}, S(0))},
      {dt.matmul, operand("a", {4, 8}, S(1), "bfloat16"), operand("b", {8, 4}, S(0), "bfloat16")},
      {function(x) return x:reshape({5, 7}) end, operand("x", {7, 5}, S(0))},
      {function(x) return x[1] end, operand("x", {8, 3}, S(0))},
      {function(x) return (x:sort(0)) end, operand("x", {8, 3}, S(0))},
      {function(a, b) return dt.cat({a, b}, 2) end,
        operand("tensors[1]", {6, 4, 1}, S(0)), operand("tensors[2]", {6, 4, 1}, S(1))},
    } do
      local given, moved = {}, {}
      for i = 2, #case do given[i - 1] = case[i].tensor end
      local message = assert(select(2, pcall(dt.strict, case[1], unpack(given))):match "Pass it (.*)")
      for i, x in ipairs(given) do
        local _, last = message:find(case[i + 1].name .. ":redistribute", 1, true)
        local code = last and (message:match("^ (%b{})", last + 1) or message:match("^%b()", last + 1))
        moved[i] = code and x:redistribute(load("local dt, x, y = ...; return " .. code)(dt, unpack(given))) or x
      end
      local result = dt.strict(case[1], unpack(moved)):full_tensor():to("float32")
      assert.near(0, (result - case[1](unpack(given)):full_tensor()):abs():max():item(), 0.05)
    end
  end)

  it("refuses on all ranks, also those that would move nothing", function()
    local pair = dt.mesh({2}, {ranks = {0, 1}})
    local x = dt.ones({4}, {mesh = pair, placements = {P}})
    refused(function() x:exp() end)
  end)

  it("names the operand whose sizes another needs, and the function that cuts a tensor", function()
    local u = draw({6 * size}, S(0))
    refused(function() u:slice(0, 1):sub_(u:slice(0, 0, -1)) end, "Pass it y:redistribute(x.placements), or")
    refused(function() u:chunk(2) end, "chunk: would communicate")
  end)

  it("refuses a write before it has changed anything", function()
    local x, y, partial = draw({6, 4}, S(0)), draw({6, 4}, S(1)), draw({6, 4}, P)
    local row = x[0]
    local before = {x:tolist(), row:tolist(), partial:tolist()}
    refused(function() x:add_(y) end, "Pass it y:redistribute {dt.Shard(0)}, or")
    refused(function() x:copy_(y) end, ":redistribute {dt.Shard(0)}")
    refused(function() x[{{1, 3}}] = y[{{0, 2}}] end)
    refused(function() partial:relu_() end, "x is [Partial(sum)]. Call the op")
    local turned = draw({7, 5}, S(0))
    local view = turned:reshape({5, 7})
    local values = view:tolist()
    dt.strict(function() x[1] = 0 end)
    before[1][2] = {0, 0, 0, 0}
    refused(function() row:exp() end, "the view's base has changed")
    if view.placements[1] ~= R then refused(function() view:zero_() end, "writes to a view") end
    assert.same(before, {x:tolist(), row:tolist(), partial:tolist()})
    assert.same(values, turned:reshape({5, 7}):tolist())
  end)

  it("allows the calls that exist to move data", function()
    local folder, x = files.shared_folder(), draw({40, 40}, S(0))
    local model = dt.fully_shard(dt.nn.Linear(5, 3), dt.mesh())
    dt.strict(function()
      assert.same(x:tolist(), x:redistribute({S(1)}, {async = true}):full_tensor():tolist())
      assert.near(x:full_tensor():sum():item(), x:sum():item(), 1e-3)
      assert.equal(40, dt.distribute_tensor(dt.ones({40}), dt.mesh(), {S(0)}):sum():item())
      assert.is_string(tostring(x))
      dt.checkpoint.save(folder, {model = model, x = x})
      dt.checkpoint.load(folder, {model = model, x = x})
      model:load_state_dict(model:state_dict())
      for _, source in ipairs {x, x:full_tensor()} do
        local loader = dt.data.loader(source, {batch_size = 8, mesh = dt.mesh(), placements = {S(0)}})
        assert.equal(8, loader:next():size(0))
      end
    end)
  end)

  it("leaves backward alone, with its second runs, unless it is entered again there", function()
    local w, x = draw({4, 4}, R):requires_grad_(), draw({8, 4}, S(0))
    local loss = dt.recompute(function() return x:matmul(w):softmax(0):pow(2) end):sum()
    dt.strict(loss.backward, loss)
    assert.equal(R, w.grad.placements[1])
    local inner = dt.custom_op {
      forward = function(_, y) return y * 1 end,
      backward = function(_, grad) return dt.strict(dt.softmax, grad, 0) end,
    }
    expect.failure(function() inner(x:matmul(w)):mul(x):sum():backward() end, "inside dt.strict")
  end)

  it("checks a captured function, also one that was recorded outside", function()
    local x = draw({8, 4}, S(0))
    local gathers = dt.capture(function(y) return y:softmax(0) end)
    local stays = dt.capture(function(y) return y:softmax(1) end)
    gathers(x)
    refused(function() gathers(x) end)
    gathers(x)
    for _ = 1, 3 do dt.strict(stays, x) end
    stays(x)
    assert.same({1, 1}, {gathers.recordings, stays.recordings})
  end)

  it("allows a training step with the parallel styles and FSDP", function()
    local mesh = dt.mesh({size % 2 == 0 and size / 2 or size, size % 2 == 0 and 2 or 1}, {names = {"dp", "tp"}})
    local config = {vocabulary = 12, width = 8, heads = 2, time = 4, layers = 1, fused = true, recompute = true}
    for _, dtype in ipairs {"float32", "bfloat16"} do
      for _, sequence in ipairs {false, true} do
        local model = transformer.Model(config):to(dtype)
        dt.parallelize(model, mesh, transformer.plan(config, sequence), {axis = "tp"})
        for _, part in ipairs {model.blocks:get(0), model} do dt.fully_shard(part, mesh, {axis = "dp"}) end
        local ids = dt.randint(0, 12, {6, 4}, {mesh = mesh, placements = {dp = S(0)}})
        local optimizer = dt.optim.AdamW(model)
        local block, h = model.blocks:get(0), dt.randn({6, 4, 8}, {
          mesh = mesh, dtype = dtype, placements = {dp = S(0), tp = sequence and S(1) or R},
        })
        dt.strict(function()
          dt.recompute(block, h):to("float32"):sum():backward()
          dt.lenient(dt.cross_entropy, dt.lenient(model, ids), ids):backward()
          assert.is_true(dt.clip_grad_norm(model, 1):item() > 0)
          optimizer:step()
        end)
      end
    end
  end)

  it("allows a mixture of experts", function()
    local moe, x = dt.nn.MoE(4, 6, {experts = 5}), draw({5, 3, 4}, S(0))
    dt.parallelize(moe, dt.mesh(), {[""] = dt.parallel.ExpertParallel()})
    assert.same(moe(x):tolist(), dt.strict(moe, x):tolist())
    local ids = dt.randint(0, 5, {5, 3, 1}, {placements = {S(0)}})
    assert.equal(15, dt.strict(dt.moe_dispatch, x, ids, moe.up):size(0))
  end)

  it("checks a pipeline's stages, but not its cutting of the batch or its loss", function()
    local x, target = draw({9, 4}, S(0)):requires_grad_(), draw({9, 4}, S(0))
    local options = {microbatches = 2, loss = dt.mse_loss}
    local pipeline = dt.pipeline({{dt.tanh, mesh = dt.mesh()}, dt.sin}, options)
    assert.near(dt.mse_loss(x:tanh():sin(), target):item(), dt.strict(pipeline.step, pipeline, x, target):item(), 1e-5)
    assert.same({9, 4}, {unpack(dt.strict(pipeline, x).shape)})
    local function across(h) return h:redistribute {S(1)}:softmax(1) end
    local gathering = dt.pipeline({{across, mesh = dt.mesh()}}, options)
    expect.failure(function() dt.strict(gathering.step, gathering, x, target) end, "softmax: would communicate")
  end)
end)
