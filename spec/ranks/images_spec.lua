-- The ops on images: any cut of an image gives what one rank gives, and moves only halos. PyTorch's op database has the
-- values for one rank, except for the ops under "by hand".

local dt = require "dtlua"
local expect = require "spec.support.expect"

local R, S = dt.Replicate(), dt.Shard
local RANKS, RANK = dt.world_size(), dt.rank()

jit.off(true, true)

local function assert_close(expected, actual, tolerance, what)
  actual = actual:detach():full_tensor()
  assert.same(expected.shape, actual.shape, what)
  local error = (expected:detach():to("float64") - actual):abs():max():item()
  assert(error <= tolerance, ("%s is off by %g"):format(what, error))
end

local function waves(shape, options)
  local count = 1
  for _, size in ipairs(shape) do count = count * size end
  local values = (dt.arange(0, count, {dtype = "float64", mesh = options.mesh}) ^ 2):sin():reshape(shape)
  values = values:to(options.dtype or "float64")
  return options.placements and values:redistribute(options.mesh, options.placements) or values
end

local function backward(y)
  (y * waves(y.shape, {mesh = y.mesh, dtype = y.dtype})):sum():backward()
end

describe("a sharded image", function()
  local CALLS = {
    {"conv2d", function(x, w) return dt.conv2d(x, w, w[{{0, 4}, 0, 0, 0}], {padding = 1, groups = 2}) end},
    {"a strided conv2d", function(x, w) return dt.conv2d(x, w, nil, {3, 2}, {4, 0}, {2, 1}, 2) end},
    {"a dilated conv2d", function(x, w) return dt.conv2d(x, w, {padding = "same", dilation = 3, groups = 2}) end},
    {"conv_transpose2d", function(x, w)
      return dt.conv_transpose2d(x, w, w[{0, {0, 2}, 0, 0}], {4, 1}, {2, 0}, {1, 0})
    end},
    {"max_pool2d", function(x)
      local values, indices = (x * 2):floor():add(x - x:detach()):max_pool2d(3, 2, 1, {return_indices = true})
      return values + indices
    end},
    {"avg_pool2d", function(x) return x:avg_pool2d({4, 2}, {3, 1}, 1, true, false) end},
    {"adaptive pools", function(x) return x:adaptive_max_pool2d {3, 1} + x:adaptive_avg_pool2d {1, 7} end},
    {"pad", function(x)
      return x:pad({2, -1, 5, 3}, "circular") + x:pad({0, 1, 6, 2}, "reflect") + x:pad {-2, 3, 9, -1}
    end},
    {"interpolate", function(x) return x:interpolate({16, 3}, {mode = "bicubic", antialias = true}):interpolate(2) end},
    {"im2col and fold", function(x) return x:im2col(2, {padding = 1, dilation = 2}):fold({8, 6}, 2) end},
    {"the norms", function(x, w)
      return x:batch_norm {weight = w[{{0, 4}, 0, 0, 0}], training = true} + x:group_norm(2) + x:instance_norm()
    end},
  }

  -- Some pieces are empty, and some thinner than a halo.
  local function layouts()
    local line, sizes = dt.mesh(), {}
    for rank = 1, RANKS do sizes[rank] = rank == RANKS and 8 - math.max(RANKS - 1, 1) or rank > 1 and 1 or 0 end
    local list = {
      {line, {S(2)}}, {line, {S(3)}, {S(0)}}, {line, {S(2, {sizes = sizes})}}, {line, {dt.StridedShard(2, 2)}},
    }
    if RANKS ~= 4 then return list end
    local square = dt.mesh({2, 2}, {ranks = {2, 0, 3, 1}})
    return {
      list[3], {square, {S(3), S(2)}}, {square, {S(2), S(2)}}, {square, {S(2), S(1)}}, {square, {R, S(3)}, {S(0), R}},
    }
  end

  for _, call in ipairs(RANKS > 1 and CALLS or {}) do
    it("gives the values and gradients of one rank in " .. call[1], function()
      local function run(mesh, of_image, of_weight)
        local x = waves({2, 4, 7, 5}, {mesh = mesh, placements = of_image}):requires_grad_()
        local w = waves({4, 2, 3, 2}, {mesh = mesh, placements = of_weight}):requires_grad_()
        local y = call[2](x, w)
        backward(y)
        return {y, x.grad, w.grad}
      end
      local expected = run()
      for number, layout in ipairs(layouts()) do
        for i, actual in ipairs(run(unpack(layout))) do
          assert_close(expected[i], actual, 1e-12, ("value %d in layout %d"):format(i, number))
        end
      end
    end)
  end

  -- Each rank has 12 rows. A case says how many it gets from the rank before it and from the one after it.
  local ROW_BYTES, WHOLE = 2 * 3 * 10 * 8, {mesh = dt.mesh()}
  for _, case in ipairs(RANKS > 1 and {
    {"a 3x3 convolution", 1, 1, function(x) return dt.conv2d(x, waves({5, 3, 3, 3}, WHOLE), {padding = 1}) end},
    {"a 7x7 one with a stride", 3, 2, function(x) return dt.conv2d(x, waves({5, 3, 7, 7}, WHOLE), nil, 2, 3) end},
    {"a 1x1 one with a stride", 0, 0, function(x) return dt.conv2d(x, waves({5, 3, 1, 1}, WHOLE), nil, 2) end},
    {"a transposed one", 1, 1, function(x)
      return dt.conv_transpose2d(x, waves({3, 3, 4, 1}, WHOLE), nil, {2, 1}, {1, 0})
    end},
    {"max pooling", 1, 0, function(x) return x:max_pool2d({3, 1}, {2, 1}, {1, 0}) end},
    {"average pooling", 0, 0, function(x) return x:avg_pool2d(2) end},
    {"a shift by padding", 2, 0, function(x) return x:pad {0, 0, 2, -2} end},
    {"a shift by reflection", 0, 3, function(x) return x:pad({0, 0, -3, 3}, "reflect") end},
    {"interpolation", 1, 1, function(x) return x:interpolate {scale_factor = {2, 1}, mode = "bilinear"} end},
  } or {}) do
    it(("moves only halos in %s, forward and backward"):format(case[1]), function()
      local x = dt.ones({2, 3, 12 * RANKS, 10}, {placements = {S(2)}, dtype = "float64", requires_grad = true})
      local has_before, has_after = RANK > 0 and 1 or 0, RANK < RANKS - 1 and 1 or 0
      local seed = dt.ones_like(dt.no_grad(case[4], x))
      local function received(fn, ...)
        local before = dt.comm_stats().bytes_received
        local result = fn(...)
        return (dt.comm_stats().bytes_received - before) / ROW_BYTES, result
      end
      local rows, y = received(case[4], x)
      assert.same({S(2)}, {y.placements[1]})
      assert.equal(case[2] * has_before + case[3] * has_after, rows)
      assert.equal(case[3] * has_before + case[2] * has_after, (received(y.backward, y, seed)))
    end)
  end

  expect.on_mesh(it, {2, 2}, "gets one row, one column and a corner on a 2-D mesh", function()
    local x, before = dt.ones({1, 1, 20, 30}, {placements = {S(2), S(3)}}), dt.comm_stats().bytes_received
    dt.conv2d(x, dt.ones({1, 1, 3, 3}, {placements = {R, R}}), {padding = 1})
    assert.equal(4 * (15 + 12), dt.comm_stats().bytes_received - before) -- the column includes its padding
  end)

  it("is replayed by a captured function", function()
    local weight = waves({4, 4, 3, 3}, WHOLE)
    local function net(x)
      x = dt.conv_transpose2d(dt.conv2d(x, weight, {padding = 1}):max_pool2d(3, 2, 1), weight, {stride = 2})
      return x:pad({1, 1, 2, 2}, "circular"):interpolate {scale_factor = 1.5, mode = "bilinear"}
    end
    local program = dt.capture(net)
    for scale = 1, 3 do
      local x = waves({1, 4, 9, 4}, {mesh = dt.mesh(), placements = {S(2)}}) * scale
      assert_close(net(x):full_tensor(), program(x), 1e-12, "the replay")
    end
    assert.equal(1, program.recordings)
  end)
end)

describe("a convolution", function()
  it("moves nothing for a sharded batch, output channels, input channels or groups", function()
    for _, case in ipairs {
      {S(0), R, 1, S(0)}, {R, S(0), 1, S(1)}, {S(1), S(1), 1, dt.Partial()}, {S(1), S(0), 12, S(1)},
    } do
      local x = dt.ones({12, 12, 5}, {placements = {case[1]}})
      local weight = dt.ones({12, 12 / case[3], 2}, {placements = {case[2]}})
      local y = expect.no_traffic(function() return dt.conv1d(x, weight, {groups = case[3]}) end)
      assert.is_true(RANKS == 1 or case[4] == y.placements[1])
      assert.equal(24 / case[3], y:min():item())
    end
  end)

  it("rounds a half type once, also where ranks add terms", function()
    local options = {mesh = dt.mesh(), dtype = "bfloat16"}
    local weight = waves({4, 4, 3, 3}, options)
    for _, dim in ipairs {1, 2} do
      options.placements = {S(dim)}
      local x = waves({1, 4, 7, 5}, options)
      local exact = dt.conv_transpose2d(x:to("float64"), weight:to("float64")):full_tensor()
      assert.is_true((dt.conv_transpose2d(x, weight):full_tensor() - exact):abs():le(exact:abs() / 255):all():item())
    end
  end)

  if RANKS > 1 then return end

  it("has tiles in float32 that cross rows and samples", function()
    for _, case in ipairs {{{5, 30, 9, 7}, {26, 30, 3, 3}, 1, 1}, {{2, 3, 41, 37}, {7, 3, 7, 5}, 2, 3}} do
      local x, weight, bias = waves(case[1], {}), waves(case[2], {}), waves({case[2][1]}, {})
      local single = dt.conv2d(x:to("float32"), weight:to("float32"), bias:to("float32"), case[3], case[4])
      assert_close(dt.conv2d(x, weight, bias, case[3], case[4]), single, 1e-4, "float32")
    end
  end)

  it("that is depthwise has in float32 the values and gradients of float64", function()
    for _, case in ipairs {
      {{2, 3, 9, 11}, {3, 1, 3, 3}, {padding = 1}},
      {{2, 3, 9, 23}, {6, 1, 2, 5}, {stride = {3, 2}, padding = {4, 1}}},
      {{1, 2, 2, 3}, {2, 1, 3, 3}, {padding = 4, dilation = {4, 3}}}, -- some taps meet only padding
      {{3, 2, 301}, {4, 1, 4}, {padding = 3}},
    } do
      local found = {}
      for i, dtype in ipairs {"float64", "float32"} do
        local function leaf(shape) return waves(shape, {dtype = dtype}):requires_grad_() end
        local x, weight, bias = leaf(case[1]), leaf(case[2]), leaf {case[2][1]}
        case[3].groups = x:size(1)
        local y = (x.ndim == 3 and dt.conv1d or dt.conv2d)(x, weight, bias, case[3])
        backward(y)
        found[i] = {y, x.grad, weight.grad}
      end
      for i, what in ipairs {"the result", "the input's gradient", "the weight's"} do
        assert_close(found[1][i], found[2][i], 1e-4, what)
      end
    end
  end)

  it("unfolds a part of a large image at a time #cpu", function()
    local x = dt.ones({2, 1, 2 ^ 15}, {dtype = "float64", requires_grad = true})
    local weight = dt.ones({1, 1, 257}, {dtype = "float64", requires_grad = true})
    local y = dt.conv1d(x, weight, {padding = 128})
    y:sum():backward()
    local at = dt.arange(0, 2 ^ 15, {dtype = "float64"})
    local overlaps = (at:clamp(nil, 128) + (2 ^ 15 - 1 - at):clamp(nil, 128) + 1):expand(2, 1, -1)
    assert_close(overlaps, y, 0, "the result")
    assert_close(overlaps, x.grad, 0, "the input's gradient")
    assert_close(2 * (2 ^ 15 - (at:slice(0, 0, 257) - 128):abs()):reshape(1, 1, -1), weight.grad, 0, "the weight's")
  end)
end)

describe("by hand,", function()
  local function image(rows) return dt.tensor({{rows}}, {placements = {S(2)}}) end

  it("im2col lists windows, and fold adds them up", function()
    local columns = image({{1, 2, 3}, {4, 5, 6}}):im2col(2)
    assert.same({{{1, 2}, {2, 3}, {4, 5}, {5, 6}}}, columns:tolist())
    assert.same({{{{1, 4, 3}, {4, 10, 6}}}}, columns:fold({2, 3}, 2):tolist())
  end)

  it("an lp pool is the norm of each window, with no gradient where that is 0", function()
    local x = image({{3, 0, 0, 0}, {0, -4, 0, 0}}):requires_grad_()
    local y = x:lp_pool2d(2, 2)
    y:sum():backward()
    assert.same({{{{5, 0}}}}, y:tolist())
    assert_close(dt.tensor {{{{0.6, 0, 0, 0}, {0, -0.8, 0, 0}}}}, x.grad, 1e-6, "the gradient")
    assert.same({{{3, 0}, {4, 0}}}, x[0]:lp_pool1d(math.huge, 2):tolist())
    assert.same({{{{-1}}}}, x:lp_pool3d(1, {1, 2, 4}):tolist())
  end)

  it("antialiasing stretches each filter, with the values that PyTorch gives", function()
    for _, case in ipairs {
      {"bilinear", 12 / 7, 26 / 7}, {"bicubic", 1.549587, 3.871901}, {"lanczos", 1.468832, 3.926065},
    } do
      local y = image({{1}, {2}, {3}, {5}}):resize_image({2, 1}, case[1], {antialias = true})
      assert_close(dt.tensor {{{{case[2]}, {case[3]}}}}, y, 1e-6, case[1])
    end
  end)

  it("a batch norm keeps a small variance beside a large mean", function()
    local x = dt.tensor({{10000}, {10001}, {10000}, {10001}}, {placements = {S(0)}})
    assert.same({{-1}, {1}, {-1}, {1}}, x:batch_norm {training = true, eps = 0}:tolist())
  end)
end)

describe("a bad call", function()
  local x, w = dt.ones {2, 4, 5, 5}, dt.ones {6, 4, 3, 3}
  for _, case in ipairs {
    {"conv2d: the weight [6, 4, 3, 3] in 2 groups takes 8 channels", function() dt.conv2d(x, w, {groups = 2}) end},
    {"conv2d: the kernel spans 7 in image dim 0", function() dt.conv2d(x, w, {dilation = 3}) end},
    {'conv2d: the padding "same" needs a stride of 1', function() dt.conv2d(x, w, nil, 2, "same") end},
    {'conv2d: padding must be "valid" or "same"', function() dt.conv2d(x, w, {padding = "full"}) end},
    {"conv2d: padding must be from 0", function() dt.conv2d(x, w, {padding = -1}) end},
    {"conv2d: stride needs one number, or one for each of the 2", function() dt.conv2d(x, w, nil, {1, 1, 1}) end},
    {"conv2d: the bias must be [6]", function() dt.conv2d(x, w, dt.ones {4}) end},
    {"conv2d: the weight must have the input's dtype", function() dt.conv2d(x, w:to("float64")) end},
    {"conv1d: needs [batch, channels] or [channels] and then 1 image dim", function() dt.conv1d(x, w) end},
    {"conv_transpose2d: the output_padding, 1,", function() dt.conv_transpose2d(x, w[{{0, 4}}], nil, 1, 0, 1) end},
    {"max_pool2d: the padding, 2, may be at most half", function() x:max_pool2d(3, 1, 2) end},
    {"max_pool2d: kernel_size needs one number", function() x:max_pool2d() end},
    {"pad: this mode can pad dim 3 of [2, 4, 5, 5] by at most 4", function() x:pad({5, 0}, "reflect") end},
    {"pad: the paddings [-3, -3] cut more than the 5", function() x:pad {-3, -3} end},
    {"interpolate: needs either a size or a scale_factor", function() x:interpolate {mode = "area"} end},
    {'interpolate: needs [batch, channels] and then an image', function() x:interpolate(3, {mode = "linear"}) end},
    {"fold: needs [batch, channels * 4 taps, 2 * 2 windows]", function() x[0]:fold(3, 2) end},
    {"batch_norm: needs both running_mean and running_var", function() x:batch_norm() end},
    {"batch_norm: weight must have the shape [4]", function() x:batch_norm {weight = w, training = true} end},
    {"has only one value to take each variance from", function() dt.ones {1, 4}:batch_norm {training = true} end},
    {"group_norm: num_groups must be positive and divide the 4", function() x:group_norm(3) end},
  } do
    it("says: " .. case[1], function() expect.failure(case[2], case[1]) end)
  end
end)
