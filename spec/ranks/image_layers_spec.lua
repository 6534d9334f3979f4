-- The layers for images, and above all that a batch norm's running statistics see each whole batch once.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local job = require "spec.support.job"
local resnet = require "spec.support.resnet"

local nn, S = dt.nn, dt.Shard
local RANKS = dt.world_size()

jit.off(true, true)

local function assert_near(expected, actual)
  assert.near(0, (actual:full_tensor() - dt.tensor(expected)):abs():max():item(), 1e-5)
end

describe("a layer for images", function()
  it("has PyTorch's parameters, and its bounds for their first values", function()
    for _, case in ipairs {
      {nn.Conv2d(8, 200, {5, 3}, {groups = 2}), {200, 4, 5, 3}, 60},
      {nn.ConvTranspose1d(30, 200, 2), {30, 200, 2}, 400},
      {nn.Conv1d(6, 200, {kernel_size = 5, stride = 2}), {200, 6, 5}, 30},
    } do
      assert.same({case[2], {200}}, {case[1].weight.shape, case[1].bias.shape})
      for _, parameter in ipairs(case[1]:parameters()) do
        assert.near(0.95, parameter:abs():max():item() * math.sqrt(case[3]), 0.0501)
      end
    end
    assert.same({2, 0, 1}, {#nn.GroupNorm(2, 4):parameters(), #nn.InstanceNorm2d(4):parameters(),
      #nn.Conv3d(1, 1, 1, {bias = false}):parameters()})
  end)

  it("passes its arguments to its op", function()
    local x = dt.tensor {{{1, 2, 3, 5}}}
    local circular = nn.Conv1d(1, 1, 2, {padding = "same", padding_mode = "circular", bias = false})
    dt.no_grad(dt.fill_, circular.weight, 1)
    for _, case in ipairs {
      {circular, {3, 5, 8, 6}}, {nn.MaxPool1d(3, {ceil_mode = true}), {3, 5}}, {nn.LPPool1d(1, 2), {3, 8}},
      {nn.AvgPool1d(2, {padding = 1, count_include_pad = false}), {1, 2.5, 5}}, {nn.AdaptiveAvgPool1d(2), {1.5, 4}},
      {nn.MaxPool1d(3, 2, 1), {2, 5}}, {nn.Identity(), {1, 2, 3, 5}},
      {nn.Sequential {nn.PixelShuffle(1), nn.PixelUnshuffle {downscale_factor = 1}}, {1, 2, 3, 5}},
      {nn.AdaptiveMaxPool1d(1), {5}}, {nn.ConstantPad1d({1, -2}, 9), {9, 1, 2}}, {nn.ZeroPad1d(-1), {2, 3}},
      {nn.ReflectionPad1d {1, -3}, {2, 1}}, {nn.Upsample {scale_factor = 0.5, mode = "linear"}, {1.5, 4}},
      {nn.LocalResponseNorm(1, {alpha = 1, beta = 0.5, k = 0}), {1, 1, 1, 1}},
      {nn.Sequential {nn.Fold({1, 5}, {1, 1}, {stride = 4, padding = {2, 0}}), nn.Unfold(1)}, {0, 0, 0, 0, 0}},
    } do
      assert_near({{case[2]}}, case[1](x))
    end
    assert.same({1, 4}, nn.Flatten()(x).shape)
  end)

  it("normalizes several last dims together", function()
    local x = dt.tensor({{{1, 1}, {7, 7}}, {{3, -3}, {3, -3}}}, {placements = {S(1)}})
    assert_near({{{-1, -1}, {1, 1}}, {{1, -1}, {1, -1}}}, dt.distribute_module(nn.LayerNorm({2, 2}, {eps = 0}))(x))
    local plain = nn.RMSNorm({2, 2}, {elementwise_affine = false})
    assert_near({{{0.2, 0.2}, {1.4, 1.4}}, {{1, -1}, {1, -1}}}, plain(x))
    expect.failure(function() plain(x[0][0]) end, "rms_norm: the normalized_shape [2, 2] must be the end")
  end)

  it("refuses bad arguments under its own name", function()
    expect.failure(function() nn.Conv2d(3, 4, 3, {groups = 2}) end, "Conv2d: groups must be positive and divide")
    expect.failure(function() nn.Conv2d(3, 4, {3}) end, "Conv2d: kernel_size needs one number or a list of 2")
    expect.failure(function() nn.ZeroPad2d {1, 2} end, "ZeroPad2d: padding needs one number or a list of 4")
    expect.failure(function() nn.BatchNorm2d(3)(dt.ones {2, 3, 4}) end, "BatchNorm2d: needs a tensor of 4 dims")
  end)
end)

describe("running statistics", function()
  -- One channel, with the mean 3 and the variance 10.
  local function batch() return dt.tensor({{0}, {1}, {2}, {4}, {8}}, {placements = {S(0)}}) end

  local function assert_updates(count, layer)
    local kept = 0.9 ^ count
    assert_near({3 * (1 - kept)}, layer.running_mean)
    assert_near({kept + 10 * (1 - kept)}, layer.running_var)
    assert.equal(count, layer.num_batches_tracked:item())
  end

  local function trainer(layer, recomputes)
    return function(x) (recomputes and dt.recompute(layer, x) or layer(x)):pow(3):sum():backward() end
  end

  for _, case in ipairs {
    {"by default", function(layer) return trainer(layer) end},
    {"under dt.capture", function(layer) return dt.capture(trainer(layer)) end},
    {"under dt.recompute", function(layer) return trainer(layer, true) end},
    {"under both", function(layer) return dt.capture(trainer(layer, true)) end},
  } do
    it("are updated once a step " .. case[1], function()
      for _, spread in ipairs {dt.distribute_module, dt.fully_shard} do
        local layer = spread(nn.BatchNorm1d(1))
        local step = case[2](layer)
        for _ = 1, 4 do step(batch()) end
        assert_updates(4, layer)
      end
    end)
  end

  it("keep their precision beside a compute_dtype", function()
    local layer = dt.fully_shard(nn.BatchNorm1d(1), nil, {compute_dtype = "bfloat16"})
    assert.equal("bfloat16", layer(batch()).dtype)
    assert_updates(1, layer)
  end)

  it("count all batches alike without a momentum", function()
    local layer = dt.distribute_module(nn.BatchNorm1d(1, {momentum = false}))
    local step = dt.capture(function(x) layer(x) end)
    for scale = 1, 3 do step(batch() * scale) end
    assert_near({6}, layer.running_mean)
  end)

  it("serve eval(), which leaves them alone, as a refused call does", function()
    local layer = dt.distribute_module(nn.BatchNorm1d(1, {eps = 0}))
    layer(batch())
    expect.failure(function() layer(batch()[{{0, 1}}]) end, "only one value")
    assert_near({{-0.3 / math.sqrt(1.9)}}, layer:eval()(batch()[{{0, 1}}]))
    assert_updates(1, layer)
  end)

  it("go into a checkpoint", function()
    local folder = files.shared_folder()
    local saved, loaded = dt.fully_shard(nn.BatchNorm1d(1)), dt.distribute_module(nn.BatchNorm1d(1))
    saved(batch())
    dt.checkpoint.save(folder, {model = saved})
    dt.checkpoint.load(folder, {model = loaded})
    assert_updates(1, loaded)
  end)
end)

describe("a pipeline", function()
  local function run(norm, microbatches)
    dt.manual_seed(1)
    local model = nn.Sequential {nn.Conv2d(2, 4, 3), norm, nn.MaxPool2d(2), nn.Upsample {size = 3}, nn.ZeroPad2d(1)}
    local x = dt.randn {4, 2, 6, 6}
    local function loss(y) return y:pow(2):mean() end
    local expected = dt.no_grad(function() return loss(model(x)):item() end)
    local stages = {{dt.distribute_module(model), mesh = dt.mesh()}}
    assert.near(expected, dt.pipeline(stages, {loss = loss, microbatches = microbatches}):step(x):item(), 1e-5)
  end

  it("cuts a batch of images whose norms keep the samples apart", function()
    for _, norm in ipairs {nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.BatchNorm2d(4):eval()} do run(norm, 2) end
  end)

  it("refuses the statistics of a micro-batch", function()
    expect.failure(function() run(nn.BatchNorm2d(4), 2) end, "batch_norm")
    expect.failure(function() run(nn.InstanceNorm2d(4, {track_running_stats = true}), 2) end, "instance_norm")
    run(nn.BatchNorm2d(4), 1)
  end)

  it("takes them, and updates once for each, if mix_rows asks for that", function()
    local norm = dt.distribute_module(nn.BatchNorm1d(1, {eps = 0}))
    local function loss(y) return (y * dt.tensor({{1}, {2}, {4}, {8}}, {mesh = y.mesh})):sum() end
    local pipeline = dt.pipeline({{norm, mesh = dt.mesh()}}, {loss = loss, microbatches = 2, mix_rows = true})
    assert.near(5, pipeline:step(dt.tensor {{1}, {3}, {10}, {30}}):item(), 1e-5)
    assert.equal(2, norm.num_batches_tracked:item())
  end)
end)

describe("a tiny ResNet gives transformers' logits and training step", function()
  local function check(mesh, placements, dtype, spread)
    local errors = resnet.errors("tiny",
      {folder = resnet.FIXTURES, dtype = dtype, mesh = mesh, placements = placements, spread = spread})
    assert.near(0, errors.logits + errors.loss, dtype == "float64" and 1e-12 or 1e-5)
    assert.near(0, errors.changes, dtype == "float64" and 1e-9 or 1e-2)
  end

  it("with the batch sharded, under FSDP", function() check(dt.mesh(), {S(0)}, "float32", dt.fully_shard) end)
  it("with the image sharded", function() check(dt.mesh(), {S(2)}, "float64") end)
  expect.on_mesh(it, {2, 2}, "with both dims of the image sharded", function(mesh)
    check(mesh, {S(2), S(3)}, "float64")
  end)

  if RANKS > 1 then return end

  it("and the example trains it on pictures", function()
    local path = job.write_file(job.temp_dir() .. "/stripes.ppm",
      "P6\n# a comment\n8 6\n255\n" .. ("\0\128\255\10"):rep(36))
    local run = job.run {ranks = 2, script = job.root .. "/examples/resnet.lua", args = {
      "--model", resnet.FIXTURES, "--mesh", "rows=2", "--size", "32",
      "--steps", "30", "--lr", "0.1", "--labels", "3", path,
    }}
    assert.equal(0, run.status, run.stderr)
    assert.matches("^step 1: loss .*stripes.ppm: LABEL_3 ", run.stdout)
  end)
end)
