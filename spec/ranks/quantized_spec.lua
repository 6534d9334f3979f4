-- Quantized matrices and layers, against the format and the product written out in Lua's doubles.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local sampling = require "spec.support.sampling"

local nn, S, R = dt.nn, dt.Shard, dt.Replicate()
local RANKS = dt.world_size()
local ROWS, COLUMNS = 70, 96
local FORMATS = (RANKS == 1 or sampling.full) and {"int8", "int4"} or {"int4"}

-- Two ranks already cut three tiles unevenly, and with these sizes one of them holds nothing.
if RANKS > 2 and not sampling.full then return end
local ALL_ON_FIRST = {sizes = RANKS == 2 and {3, 0} or nil}

local function whole(x) return x.mesh and x:full_tensor() or x end
local function place(x, placement) return dt.distribute_tensor(x, dt.mesh(), {placement}) end

local function assert_close(expected, actual, tolerance)
  expected = dt.is_tensor(expected) and whole(expected):to("float64") or dt.tensor(expected, {dtype = "float64"})
  assert.same(expected.shape, actual.shape)
  local worst = (expected - whole(actual):to("float64")):abs():max():item()
  assert(worst <= tolerance * expected:abs():max():item(), "differs by " .. worst)
end

-- The weights that codes and scales stand for, as the manual lays them out.
local function decode(codes, scales, rows)
  local narrow, weights = codes.dtype == "uint8", {}
  codes, scales = codes:tolist(), scales:tolist()
  for i = 0, rows - 1 do
    local tile, row = math.floor(i / 32) + 1, i % 32 + 1
    weights[i + 1] = {}
    for j = 0, #codes[1] * 32 - 1 do
      local block, group = math.floor(j / 32) + 1, math.floor(j % 32 / 4)
      local code = codes[tile][block][(narrow and group % 4 or group) + 1][row][j % 4 + 1]
      if narrow then code = (group < 4 and code % 16 or math.floor(code / 16)) - 8 end
      weights[i + 1][j + 1] = code * scales[tile][block][row]
    end
  end
  return weights
end

local function largest_in_block(row, j)
  local first, largest = j - (j - 1) % 32, 0
  for i = first, first + 31 do largest = math.max(largest, math.abs(row[i])) end
  return largest
end

local function multiply(x, weights, bias)
  local out = {}
  for i, row in ipairs(x:tolist()) do
    local rounded = {}
    for j, value in ipairs(row) do
      local step = largest_in_block(row, j) / 127
      rounded[j] = step > 0 and math.floor(value / step + 0.5) * step or 0
    end
    out[i] = bias:tolist()
    for n, weight in ipairs(weights) do
      for j, value in ipairs(rounded) do out[i][n] = out[i][n] + value * weight[j] end
    end
  end
  return out
end

-- Exact in every float dtype, and never half-way between two codes, where rounding could go either way.
local function inputs(rows)
  local x = dt.randint(-100, 101, {rows, COLUMNS / 32, 32}):to("float32")
  x[{{}, {}, 5}] = -101
  x[{0, 1}] = 0
  return (x * 2 ^ dt.randint(-8, -4, {rows, COLUMNS / 32, 1}):to("float32")):flatten(1, 2)
end

for _, format in ipairs(FORMATS) do
  describe("a matrix in " .. format, function()
    local weight, bias, codes, scales, weights
    setup(function()
      dt.manual_seed(1)
      weight, bias = dt.randn {ROWS, COLUMNS} * dt.rand {ROWS, 1}, dt.randint(-9, 9, {ROWS}):to("float32")
      weight[{3, {32, 64}}] = 0
      codes, scales = dt.quantize(weight, format)
      weights = decode(codes, scales, ROWS)
    end)

    it("takes 34 or 18 bytes for 32 weights", function()
      assert.same({{3, 3, format == "int8" and 8 or 4, 32, 4}, {3, 3, 32}}, {codes.shape, scales.shape})
      assert.same({format == "int8" and "int8" or "uint8", "float16"}, {codes.dtype, scales.dtype})
    end)

    it("is nearer to the weights than a scale from the largest magnitude would make it", function()
      local reach, found, plain = format == "int8" and 127 or 7, 0, 0
      for i, row in ipairs(weight:tolist()) do
        for j, value in ipairs(row) do
          local step = largest_in_block(row, j) / reach
          assert(math.abs(weights[i][j] - value) <= 1.25 * step)
          found = found + (weights[i][j] - value) ^ 2
          plain = plain + (step > 0 and math.floor(value / step + 0.5) * step - value or 0) ^ 2
        end
      end
      assert.is_true(found < plain * (format == "int8" and 1.02 or 0.8))
    end)

    it("is the same from any layout, strides and float dtype #cpu", function()
      local rounded = weight:to("bfloat16")
      local expected = {dt.quantize(rounded:to("float32"), format)}
      for _, given in ipairs {
        rounded:to("float64"), rounded:transpose(0, 1):contiguous():transpose(0, 1), place(rounded, S(0)),
        place(rounded, S(1)), place(rounded, S(0, {block = 32})), place(rounded, dt.StridedShard(1, 3)),
      } do
        local made = {dt.quantize(given, format)}
        assert.is_true(dt.equal(expected[1], whole(made[1])) and dt.equal(expected[2], whole(made[2])))
      end
    end)

    it("is read whole or by rows, in any layout", function()
      local ids = place(dt.tensor({{69, 0}, {33, 69}}, {dtype = "int32"}), S(0))
      for _, cut in ipairs {R, S(0), S(1), S(2)} do
        local a, b = place(codes, cut), place(scales, cut)
        assert_close(weights, dt.dequantize(a, b, {rows = ROWS}), 0)
        assert_close({{weights[70], weights[1]}, {weights[34], weights[70]}},
          dt.quantized_embedding(ids, a, b, {rows = ROWS}), 0)
      end
    end)

    it("multiplies one row, a few or many, with any strides", function()
      local x = inputs(71)
      local all = dt.quantized_linear(x, codes, scales, bias, {rows = ROWS})
      assert_close(multiply(x, weights, bias), all, 1e-6)
      assert_close(all[70], dt.quantized_linear(x[70], codes, scales, bias, {rows = ROWS}), 1e-6)
      local strided = x:slice(0, 0, 6):reshape {2, 3, COLUMNS}:transpose(0, 1)
      assert_close((all:slice(0, 0, 6) - bias):reshape {2, 3, ROWS}:transpose(0, 1),
        dt.quantized_linear(strided, codes, scales, {rows = ROWS}), 1e-6)
      assert.same({0, 96}, dt.quantized_linear(x:slice(0, 0, 0), codes, scales).shape)
    end)

    it("gives the same bits when few rows read a tall matrix in several streams", function()
      local tall_codes, tall_scales = dt.quantize(dt.randn {32 * 107, COLUMNS}, format)
      local x, tall_bias = inputs(4):to("bfloat16"), dt.randn {32 * 107}:to("bfloat16")
      local all = dt.quantized_linear(x, tall_codes, tall_scales, tall_bias)
      for rows = 1, 3 do
        assert_close(all:slice(0, 0, rows), dt.quantized_linear(x:slice(0, 0, rows), tall_codes, tall_scales,
          tall_bias), 0)
      end
    end)

    it("multiplies in any layout and float dtype", function()
      local x = inputs(5)
      local expected = multiply(x, weights, bias)
      for i, of_x in ipairs {R, S(0), S(1), S(1, {block = 32}), dt.Partial()} do
        local cuts = {R, S(0), S(1), dt.StridedShard(0, 3), S(1, ALL_ON_FIRST)}
        for j = i, i + sampling.count(#cuts, #cuts) - 1 do
          local cut = cuts[j % #cuts + 1]
          local dtype = ({"float32", "float64", "float32", "bfloat16", "float16"})[(i + j) % 5 + 1]
          local y = dt.quantized_linear(place(x:to(dtype), of_x), place(codes, cut), place(scales, cut),
            place(bias:to(dtype), R), {rows = ROWS})
          assert.equal(dtype, y.dtype)
          assert_close(expected, y, dtype:find "16" and 4e-3 or 1e-6)
        end
      end
    end)

    it("sums the largest codes without overflow", function()
      local narrow = format == "int4"
      for _, case in ipairs(narrow and {{255, 7}, {0, -8}} or {{127, 127}, {-128, -128}}) do
        local y = dt.quantized_linear(dt.tensor({{1}, {-1}, {1}, {-1}, {-1}}):expand {5, COLUMNS} * 127,
          dt.full_like(codes, case[1]), dt.ones_like(scales))
        assert_close(dt.tensor({{1}, {-1}, {1}, {-1}, {-1}}):expand {5, 96} * (127 * COLUMNS * case[2]), y, 0)
      end
    end)

    it("gives NaN wherever an infinity or a NaN took part", function()
      for _, bad in ipairs {0 / 0, math.huge, -math.huge} do
        local x, spoiled = inputs(5), weight:clone()
        x[{1, 40}], x[{4, 0}], spoiled[{2, 7}] = bad, bad, bad
        assert.same({0, 96, 0, 0, 96}, dt.quantized_linear(x, codes, scales):isnan():sum(1):tolist())
        local y = dt.quantized_linear(x[0], dt.quantize(spoiled, format))
        assert.same({{2}}, y:isnan():nonzero():tolist())
      end
    end)

    it("passes gradients to x and the bias, as the matrix that it stands for would", function()
      local grad = dt.randn {5, ROWS}
      for _, cut in ipairs {R, S(0), S(1)} do
        local x, b = place(inputs(5), R):requires_grad_(), place(bias, R):requires_grad_()
        dt.quantized_linear(x, place(codes, cut), place(scales, cut), b, {rows = ROWS}):backward(place(grad, R))
        assert_close(grad:matmul(dt.tensor(weights)), x.grad, 1e-5)
        assert_close(grad:sum(0), b.grad, 1e-6)
      end
    end)
  end)
end

describe("a stack of quantized matrices", function()
  local ENDS = {2, 2, 7}

  it("multiplies each group of rows by its own, and passes gradients to the rows", function()
    dt.manual_seed(3)
    local stack, x, grad = dt.randn {3, 64, COLUMNS}, inputs(7), dt.randn {7, 64}
    local expected, gradient, batched = {}, {}, {}
    for e, last in ipairs(ENDS) do
      local codes, scales = dt.quantize(stack[e - 1], "int8")
      local weights, first = decode(codes, scales, 64), ENDS[e - 1] or 0
      for i, row in ipairs(multiply(x:slice(0, first, last), weights, dt.zeros {64})) do expected[first + i] = row end
      gradient[e] = grad:slice(0, first, last):matmul(dt.tensor(weights))
      batched[e] = multiply(x:slice(0, 0, 2), weights, dt.zeros {64})
    end
    local packed = {dt.quantize(place(stack, S(1)), "int8")}
    for _, cut in ipairs(RANKS == 1 and {R} or {R, S(0), S(1), S(2), S(0, ALL_ON_FIRST)}) do
      local codes, scales = packed[1]:redistribute {cut}, packed[2]:redistribute {cut}
      local rows = place(x, S(0)):requires_grad_()
      local y = dt.quantized_grouped_matmul(rows, codes, scales, place(dt.tensor(ENDS, {dtype = "int32"}), R))
      assert_close(expected, y, 1e-6)
      y:backward(place(grad, R))
      assert_close(dt.cat(gradient), rows.grad, 1e-5)
      local same_rows = place(x:slice(0, 0, 2):expand {3, 2, COLUMNS}:to("bfloat16"), R)
      assert_close(batched, dt.quantized_grouped_matmul(same_rows, codes, scales), 4e-3)
    end
  end)

  it("serves the experts of an MoE, in either style and with or without a capacity #cpu", function()
    local function layer()
      dt.manual_seed(4)
      return nn.MoE(32, 96, {experts = 3, balance = "none"})
    end
    local x = dt.randn {2, 5, 32}
    for _, style in ipairs {dt.parallel.ExpertParallel(), dt.parallel.ExpertTensorParallel()} do
      local model = nn.deferred(function() return dt.parallelize(nn.quantize(layer(), "int8"), nil, {[""] = style}) end)
      assert.same({"float32", "int8"}, {model.router.weight.dtype, model.down_codes.dtype})
      assert.is_true(model.down_codes:to_local():numel() <= math.ceil(3 / RANKS) * 32 * 96)
      for _, options in ipairs {{}, {capacity = 5}} do
        local given, plain = place(x, R):requires_grad_(), x:clone():requires_grad_()
        local y, expected = model(given, options), layer()(plain, options)
        assert_close(expected, y, 0.03)
        y:sum():backward()
        expected:sum():backward()
        assert_close(plain.grad, given.grad, 0.03)
      end
    end
  end)
end)

describe("the quantized ops", function()
  it("give a row the same bits alone as in a batch that the threads share #cpu", function()
    local x, codes, scales = dt.randn {70, 512}, dt.quantize(dt.randn {1184, 512}, "int4")
    local all = dt.quantized_linear(x, codes, scales)
    assert_close(x:matmul(dt.dequantize(codes, scales):transpose(0, 1)), all, 0.01)
    for _, rows in ipairs {{0, 1}, {63, 66}, {60, 69}} do
      assert.is_true(dt.equal(all[{rows}], dt.quantized_linear(x[{rows}], codes, scales)))
    end
  end)

  it("refuse what does not fit", function()
    local codes, scales = dt.quantize(dt.ones {40, 32}, "int4")
    local x, id = dt.ones {32}, dt.tensor({40}, {dtype = "int64"})
    expect.failure(function() dt.quantize(dt.ones {32, 48}, "int8") end, "a multiple of 32", "[32, 48]")
    expect.failure(function() dt.quantize(dt.ones {32, 32}, "int2") end, "int2")
    expect.failure(function() dt.dequantize(scales, codes) end, "the codes and scales that dt.quantize gives")
    expect.failure(function() dt.dequantize(codes, scales:to("float32")) end, "float32 [2, 1, 32]")
    expect.failure(function() dt.dequantize(codes, scales, {rows = 32}) end, "33 to 64")
    expect.failure(function() dt.quantized_linear(dt.ones {31}, codes, scales) end, "takes 32 features")
    expect.failure(function() dt.quantized_linear(x, codes, scales, dt.ones {40}) end, "must be float32 [64]")
    expect.failure(function() dt.quantized_embedding(id, codes, scales, {rows = 40}):tolist() end, "40")
  end)
end)

describe("dt.nn.quantize #cpu", function()
  local function network()
    dt.manual_seed(2)
    local model = nn.Sequential {
      nn.Embedding(ROWS, 64), nn.Linear(64, 160), nn.GELU(), nn.Linear(160, 64), nn.Linear(64, ROWS, {bias = false}),
    }
    model:get(4).weight = model:get(0).weight
    return model
  end
  local function ids() return dt.tensor({{1, 69, 35}, {0, 2, 68}}, {dtype = "int64"}) end
  local function names(model)
    local list = {}
    for name in model:named_parameters() do list[#list + 1] = name end
    return table.concat(list, " ")
  end

  it("stores a tied weight once, and gives nearly the float results", function()
    local model = nn.quantize(network(), "int8")
    assert.equal("0.codes 0.scales 1.bias 1.codes 1.scales 3.bias 3.codes 3.scales", names(model))
    assert.equal(model:get(0).codes, model:get(4).codes)
    assert_close(network()(ids()), model(ids()), 0.02)
  end)

  it("leaves odd widths, routers, subclasses, weights with other uses and what a filter refuses", function()
    local model = nn.Sequential {
      nn.Linear(40, 32), nn.MoE(32, 8, {experts = 2}), nn.Linear:extend("Mine")(32, 32), nn.Linear(32, 32), nn.Module(),
      nn.Embedding(4, 32), nn.Linear(32, 32), nn.Linear(32, 32, {dtype = "complex64"}),
    }
    model:get(4).table, model:get(6).weight = model:get(3).weight, model:get(2).weight
    local before = names(model)
    expect.failure(function() nn.quantize(model, "int4") end, "found nothing to quantize", "a multiple of 32")
    assert.equal(before, names(model))
    nn.quantize(model, "int4", {filter = function(name) return name == "5" or name == "6" end})
    assert.equal(before:gsub("5.weight", "5.codes 5.scales"), names(model))
  end)

  it("refuses another format or a new weight for a layer that is quantized", function()
    local layer = nn.quantize(nn.Linear(32, 32), "int8")
    expect.failure(function() nn.quantize(layer, "int4") end, "found nothing to quantize", "still floats")
    expect.failure(function() layer.weight = nn.Embedding(32, 32).weight end, '"weight" has been quantized')
    assert.equal("bias codes scales", names(layer))
  end)

  it("keeps the scales frozen and in float16", function()
    local model = nn.quantize(network(), "int4"):to("bfloat16"):requires_grad_()
    assert.same({"float16", false}, {model:get(1).scales.dtype, model:get(1).scales.requires_grad})
    assert.equal("bfloat16", model(ids()).dtype)
    model = dt.fully_shard(nn.quantize(network(), "int4"), nil, {compute_dtype = "bfloat16"})
    assert_close(nn.quantize(network(), "int4")(ids()), model(ids()), 0.03)
  end)

  it("has a captured function follow a cast, and the quantizing itself", function()
    local model = nn.Embedding(ROWS, 32):requires_grad_(false)
    local call = dt.capture(function(given) return model(given) end)
    local exact = call(ids())
    nn.quantize(model, "int4", {filter = function() return true end})
    assert.is_true(dt.equal(model(ids()), call(ids())) and not dt.equal(exact, call(ids())))
    model:to("bfloat16")
    assert.equal("bfloat16", call(ids()).dtype)
  end)

  it("is cut by the parallel styles, with no other transfers than theirs", function()
    local Colwise, Rowwise = dt.parallel.Colwise, dt.parallel.Rowwise
    local plan = {["0"] = Rowwise(), ["1"] = Colwise(), ["3"] = Rowwise(), ["4"] = Colwise()}
    local expected = nn.quantize(network(), "int4")
    local model = nn.deferred(function() return dt.parallelize(nn.quantize(network(), "int4"), nil, plan) end)
    assert.is_true(dt.equal(expected:get(3).codes, whole(model:get(3).codes)))
    assert.is_true(model:get(3).codes:to_local():size(1) <= math.ceil(5 / RANKS))
    assert_close(expected(ids()), dt.strict(model, ids()), 0.005)
    assert_close(expected(ids()), nn.quantize(dt.parallelize(network(), nil, plan), "int4")(ids()), 0.005)
  end)

  it("refuses a fully sharded module, and leaves it as it was", function()
    local model = dt.fully_shard(network())
    expect.failure(function() nn.quantize(model, "int8") end, "quantize a module before laying it out")
    expect.failure(function() nn.quantize(model, "int3") end, "int3")
    assert.equal(names(network()), names(model))
  end)
end)
