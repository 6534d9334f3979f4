-- What a step of a Llama asks of the GPU, counted: eager and captured, in training and in decoding.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"

describe("a bfloat16 Llama #emulated", function()
  local COUNTS = {"launches", "cublasLtMatmul", "cudaMemcpyAsync", "cudaMemsetAsync", "cudaGraphLaunch", "waits"}

  -- Without a mesh, each rank has a model of its own.
  local function llama(layers, mesh)
    dt.manual_seed(1)
    return dt.models.from_config({
      model_type = "llama", vocab_size = 16, hidden_size = 32, intermediate_size = 32, num_hidden_layers = layers,
      num_attention_heads = 4, num_key_value_heads = 4, attention_dropout = mesh and 0.1 or 0,
      rope_scaling = {rope_type = "linear", factor = 2},
    }, {dtype = "bfloat16", mesh = mesh})
  end

  -- Gives the counts of the last step, and the losses.
  local function train(model, steps, wrap)
    local optimizer = dt.optim.AdamW(model, {lr = dt.optim.schedules.linear(0.01, {steps = 10})})
    local function step(ids)
      optimizer:zero_grad()
      local loss = model:forward_backward(ids, ids)
      dt.clip_grad_norm(model, 1)
      optimizer:step()
      return loss
    end
    local run, losses, counts = wrap and wrap(step, {fold = false, merge = false}) or step, {}, nil
    for i = 1, steps do
      local ids = dt.randint(0, 16, {1, 8}, {mesh = model.mesh})
      counts = emulated.during(COUNTS, function() losses[i] = run(ids) end)
    end
    return counts, dt.stack(losses):tolist()
  end

  -- The counts of one more token, once the first few have been recorded.
  local function per_token(model, counted)
    local counts = {}
    model:generate({1, 2}, {max_new_tokens = 6, eos_token_id = {}, on_token = function()
      for _, name in ipairs(counted) do
        counts[name] = {emulated.count(name), counts[name] and counts[name][1]}
      end
    end})
    for _, name in ipairs(counted) do
      counts[name] = counts[name][1] - counts[name][2]
    end
    return counts
  end

  local function per_layer(count)
    local one, two = count(llama(1)), count(llama(2))
    for name, value in pairs(one) do
      two[name] = two[name] - value
    end
    return two
  end

  it("takes at most 76 launches for a layer of an eager training step, and no wait", function()
    local counts = per_layer(function(model)
      local step = train(model, 2)
      assert.equal(0, step.waits)
      return step
    end)
    local launches = counts.launches + counts.cublasLtMatmul + counts.cudaMemcpyAsync + counts.cudaMemsetAsync
    assert.is_true(launches <= 76, launches)
  end)

  it("takes 17 kernels for a layer of a token", function()
    assert.same({launches = 17, cublasLtMatmul = 0, cudaMemcpyAsync = 0, waits = 0}, per_layer(function(model)
      local options = {cache = dt.models.KVCache {capacity = 4}}
      local function read() dt.no_grad(model, dt.zeros({1, 1}, {dtype = "int64"}), options) end
      read()
      return emulated.during({"launches", "cublasLtMatmul", "cudaMemcpyAsync", "waits"}, read)
    end))
  end)

  -- The two residual sums and the gate are epilogues.
  it("takes 14 of them when it is captured", function()
    assert.same({launches = 14}, per_layer(function(model)
      local cache, ids = dt.models.KVCache {capacity = 4}, dt.zeros({1, 1}, {dtype = "int64"})
      dt.no_grad(model, ids, {cache = cache})
      local read = dt.capture(function() return dt.no_grad(model, ids, {cache = cache}) end)
      read()
      return emulated.during({"launches"}, read)
    end))
  end)

  it("replays a training step as one graph, with the eager step's bits", function()
    local counts, losses = train(llama(1), 5, dt.capture)
    assert.same(select(2, train(llama(1), 5)), losses)
    -- The copies are of the ids, the optimizer's settings and the loss.
    assert.same({
      launches = 0, cublasLtMatmul = 0, cudaMemcpyAsync = 3, cudaMemsetAsync = 0, cudaGraphLaunch = 1, waits = 0,
    }, counts)
  end)

  it("generates a token with one graph, and waits only for that token", function()
    local counts = per_token(llama(1), {"launches", "cudaGraphLaunch", "waits"})
    assert.same({launches = 0, cudaGraphLaunch = 1, waits = 1}, counts)
  end)

  it("has only transfers between the graphs of a step with dropout on a mesh", function()
    local mesh = dt.mesh({dt.world_size()}, {names = {"tp"}})
    local counts, losses = train(llama(1, mesh), 4, dt.capture)
    assert.same(select(2, train(llama(1, mesh), 4)), losses)
    assert.same({0, 0}, {counts.waits, counts.cublasLtMatmul})
    assert.is_true(dt.world_size() > 1 or counts.cudaGraphLaunch == 1 and counts.launches == 0)
  end)
end)
