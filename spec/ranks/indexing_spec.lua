local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local layouts = require "spec.support.layouts"

local S, R = dt.Shard, dt.Replicate()
local RANKS = dt.world_size()
local NAN, INF = 0 / 0, math.huge

local function counting(shape, options)
  local whole = dt.arange(0, arrays.count(shape), {dtype = "float32"}):reshape(shape)
  return options and dt.distribute_tensor(whole, nil, options, {src_data_rank = false}) or whole
end

local function ids(values, placement)
  return dt.tensor(values, {dtype = "int64", placements = placement and {placement}})
end

local function shape_of(x) return table.concat(x.shape, "x") end

local function bytes_received(fn)
  local before = dt.comm_stats().bytes_received
  fn()
  return dt.comm_stats().bytes_received - before
end

describe("indexing by tensors", function()
  local x = counting {2, 3, 4}

  it("takes slices, elements and masks, and counts negative ids from the end", function()
    assert.same({{{8, 9, 10, 11}}, {{0, 1, 2, 3}}}, x[0][ids {{-1}, {0}}]:tolist())
    assert.same({{12, 13}, {8, 9}}, x[{ids {1, 0}, ids {0, -1}, {0, 2}}]:tolist())
    assert.same({{3, 7, 11}, {12, 16, 20}}, x[{ids {0, 1}, {}, ids {3, 0}}]:tolist())
    assert.same({21, 22, 23}, x[x:gt(20)]:tolist())
    assert.same({{1, 9}, {13, 21}}, x[{{}, dt.tensor {true, false, true}, 1}]:tolist())
    assert.same({{3, 7, 11}, {15, 19, 23}}, x[{"...", -1}]:tolist())
  end)

  it("puts the dims of the ids where PyTorch does", function()
    local big, five = dt.zeros {2, 3, 4, 6}, ids {0, 0, 0, 0, 0}
    assert.equal("2x5x6", shape_of(big[{{}, five, five}]))
    assert.equal("5x2x4", shape_of(big[{{}, five, {}, five}]))
    assert.equal("2x5x6", shape_of(big[{{}, five, 0}]))
    assert.equal("3x5x6", shape_of(big[{0, {}, five}]))
    assert.equal("3x5x6", shape_of(big[{ids(0), {}, five}]))
    assert.equal("2x3x4x5", shape_of(big[{"...", five}]))
    assert.equal("0x2x3x4x6", shape_of(big[dt.tensor(false)]))
  end)

  it("gives a copy", function()
    local y = counting {3}
    for _, part in ipairs {y[ids {0, 1}], y[y:ge(0)], y:flip({}), y:roll(0), y:repeat_interleave(1), y:take(ids {0})} do
      part:fill_(9)
    end
    assert.same({0, 1, 2}, y:tolist())
  end)

  it("writes numbers and values that broadcast, and the last of equal ids", function()
    local y = dt.zeros {3, 2}
    y[ids {2, 0, -1}] = dt.tensor {{1}, {2}, {3}}
    assert.same({{2, 2}, {0, 0}, {3, 3}}, y:tolist())
    y[y:eq(0)] = dt.tensor {7, 8}
    y[{dt.tensor {true, false, true}, 1}] = -1
    assert.same({{2, -1}, {7, 8}, {3, -1}}, y:tolist())
    y[{ids {0, 1}, ids {1, 0}}] = 5
    y:index_put_({false, ids {0, 0}}, dt.tensor {10, 100}, {accumulate = true})
    assert.same({{112, 5}, {115, 8}, {113, -1}}, y:tolist())
    assert.same({0, 6, 0}, dt.zeros({3}):scatter(0, ids {1, 1}, dt.tensor {5, 6}):tolist())
  end)

  it("touches only the slices that ids name, even in dims that lie apart", function()
    local cache, rows, places = dt.zeros {4, 2, 2 ^ 12, 8}, ids {0, 3}, ids {5, -1}
    local program = dt.capture(function()
      cache[{rows, {}, places}] = counting {2, 2, 8}
      return cache[{rows, {}, places}]
    end)
    assert.same(counting({2, 2, 8}):tolist(), program():tolist())
    assert.same(counting({2, 2, 8})[1]:tolist(), cache[{3, {}, -1}]:tolist())
    assert.is_true(tonumber(program:describe():match "temporaries take (%d+) bytes") < 2 ^ 12)
  end)

  it("passes a gradient only to the values that stay", function()
    local base, values = dt.ones({2, 2}, {requires_grad = true}), dt.ones({3}, {requires_grad = true})
    local y = base * 1
    y[{ids {0, 1, 0}, ids {1, 1, 1}}] = values
    y:backward(dt.tensor {{1, 2}, {3, 4}})
    assert.same({{{1, 0}, {3, 0}}, {0, 4, 2}}, {base.grad:tolist(), values.grad:tolist()})
  end)

  it("refuses what does not fit, and writes nothing then #cpu", function()
    local y = counting {3, 4}
    for _, case in ipairs {
      {function() local _ = y[{ids {0}, ids {4}}] end, "index: index 4 is out of range for a dim of size 4"},
      {function() y[ids {0, -4}] = 1 end, "assignment: index -4 is out of range for a dim of size 3"},
      {function() y[y:gt(8)] = dt.ones {2} end, "assignment: there must be one value, or one for each", "number 3"},
      {function() y[ids {0, 1}] = dt.ones {3, 4} end, "assignment: a value of shape [3, 4] does not broadcast"},
      {function() local _ = y[dt.tensor {true, false}] end, "index: a mask of shape [2] does not fit"},
      {function() local _ = y[{ids {0, 1}, ids {0, 1, 2}}] end, "index: ids of shapes [2] and [3] do not broadcast"},
      {function() local _ = y[{0, 0, ids {0}}] end, "index: too many indices: 3"},
      {function() local _ = y[{ids {0}, nil, 1}] end, "index: entry 2 of the index is nil"},
      {function() dt.embedding(ids {0}, y, {max_norm = -1}) end, "embedding: max_norm must be 0 or more"},
      {function() local _ = y[ids({0}):to "uint8"] end, "index: uint8 could mean ids or a mask"},
      {function() y:masked_scatter_(y:gt(8), dt.ones {2}) end, "masked_scatter_: the source has too few values"},
      {function() y:index_add_(0, ids {0}, dt.ones {1, 3}) end, "index_add_: the source needs the shape [1, 4]"},
      {function() y:repeat_interleave(ids {1, -1, 1}, 0) end, "repeat_interleave: repeats must be 0 or more"},
      {function() ids({0, 3}):one_hot(3) end, "one_hot: index 3 is out of range"},
      {function() ids({1, -1}):bincount() end, "bincount: index -1 is out of range"},
      {function() y:roll({1, 2}, 0) end, "roll: needs a shift for each dim"},
      {function() y:quantile(dt.tensor {0.5, 2}) end, "quantile: q must be from 0 to 1, but it has 2"},
      {function() dt.embedding_bag(ids {0, 1}, y, ids {1}) end, "embedding_bag: offsets must ascend from 0"},
    } do
      expect.failure(unpack(case))
    end
    assert.same(counting({3, 4}):tolist(), y:tolist())
  end)
end)

describe("sorted orders", function()
  it("put NaN last, and keep each one distinct", function()
    local x = dt.tensor({2, NAN, -INF, 2, NAN, INF}, {placements = {S(0)}})
    local values, inverse, counts = x:unique {return_inverse = true, return_counts = true}
    assert.same({{-INF, 2, INF}, {1, 3, 0, 1, 4, 2}, {1, 2, 1, 1, 1}},
      {values[{{0, 3}}]:tolist(), inverse:tolist(), counts:tolist()})
    assert.same({1, 4, 0, 1, 4, 3}, dt.searchsorted(x:sort(), x):tolist())
    assert.same({true, false, true, true, false, true}, x:isin(x):tolist())
    assert.same({1, 2}, {select(2, x:median(0)):item(), x:nanmedian():item()})
  end)

  it("are the same where the ranks search for a place, and do not sort", function()
    for _, case in ipairs {
      {"float32", {1e-45, NAN, -INF, 0, 3e38, -1e-45, INF, -0.0, 1e-45}}, {"bfloat16", {-2, INF, 0.5}},
      {"float64", {1 + 2 ^ -52, 1, -1e308, NAN, 5e-324, NAN}}, {"bool", {true, false}}, {"uint8", {255, 0, 128}},
      {"int64", {2LL ^ 62 + 1, -2LL ^ 63, -1, 2LL ^ 62}},
    } do
      local dtype, values = unpack(case)
      local whole = dt.tensor(values, {dtype = dtype}):expand(32, #values):flatten()
      local x, order = dt.distribute_tensor(whole, nil, {S(0)}), whole:argsort():tolist()
      for k = 1, #order, 31 do assert.equal(order[k], select(2, x:kthvalue(k)):item(), dtype) end
    end
  end)

  it("give ties to the lowest index in topk, and to the last in mode", function()
    local x = dt.tensor({3, 1, 3, 1, 2}, {placements = {S(0)}})
    assert.same({0, 2, 4}, select(2, x:topk(3)):tolist())
    assert.same({1, 3}, {x:mode():item(), select(2, x:mode()):item()})
    local grid = dt.tensor({{5, 1, 5}, {2, 7, 4}}, {requires_grad = true})
    local second, common = grid:kthvalue(2, 1, {keepdim = true}), grid:mode(0);
    (second:sum() + 10 * common:sum()):backward()
    assert.same({{{5}, {4}}, {2, 1, 4}, {{1, 10, 0}, {10, 0, 11}}},
      {second:tolist(), common:tolist(), grid.grad:tolist()})
  end)
end)

describe("an embedding's padding row", function()
  it("starts as zeros and gets no gradient, also if it is deferred and sharded", function()
    local layer = dt.nn.deferred(function() return dt.nn.Embedding(5, 2, {padding_idx = -2}) end)
    dt.parallelize(layer, dt.mesh(), {[""] = dt.parallel.Rowwise()})
    assert.same({true, true, true, false, true}, layer.weight:any(1):tolist())
    layer(ids {3, 0, 3, 4, 4}):sum():backward()
    assert.same({2, 0, 0, 0, 4}, layer.weight.grad:sum(1):tolist())
    assert.same({0, 0}, dt.nn.Embedding(2, 2, {padding_idx = 0}).weight[0]:tolist())
  end)
end)

-- PyTorch's op database checks one rank's answers, and plain shards. These go through all the other layouts.
describe("every layout gives the values and gradients of one rank", function()
  local function array(dtype, shape, lo, hi)
    local draw, values = arrays.generator(dtype .. table.concat(shape, "x")), {}
    for i = 1, arrays.count(shape) do values[i] = draw(lo, hi) end
    return {dtype = dtype, shape = shape, values = values}
  end
  local function floats(...) return array("float32", {...}, -3, 3) end
  local function whole(hi, ...) return array("int64", {...}, 0, hi) end
  local function mask(...) return array("bool", {...}, 0, 1) end
  local function written(x, key, value)
    x = x:clone()
    x[key] = value
    return x
  end
  local function seeded() return {generator = dt.generator(3)} end
  local X, IDS = floats(5, 4), whole(3, 5, 4)
  local function reducing(how, include_self)
    return {function(x, i, y) return x:scatter_reduce(0, i, y, how, {include_self = include_self}) end,
      X, whole(4, 7, 3), floats(7, 4)}
  end

  local CASES = {
    ids = {function(x, i) return x[i - 2], x[{i, i - 4}], x[{{1, 4}, i}] end, X, whole(3, 2, 3)},
    apart = {function(x, i) return x[{i, {}, i}], written(x, {i, {}, i}, x[{0, {}, 0}]) end,
      floats(3, 2, 4), whole(2, 5)},
    masks = {function(x, m) return x[m], x[m:any(1)], x[{{}, m[0]}], x:masked_select(m[1]) end, X, mask(5, 4)},
    write = {function(x, i, y) return written(x, i, y), x:index_put({i}, y, true) end, X, whole(4, 7), floats(7, 4)},
    write_mask = {function(x, m, y) return written(x, m, y[m]), written(x, m, y[{0, 0}]) end, X, mask(5, 4), X},
    masked_scatter = {function(x, m, y) return x:masked_scatter(m, y) end, X, mask(5, 1), floats(6, 4)},
    scatter = {function(x, i, y) return x:scatter(1, i, y), x:scatter(0, i, 9) end, X, IDS, floats(6, 5)},
    prod = reducing("prod", true), mean = reducing("mean", false), amax = reducing("amax", true),
    amin = reducing("amin", false),
    slices = {function(x, i, y) return x:index_add(1, i, y, {alpha = 2}), x:index_fill(0, i, 1) end,
      X, whole(3, 6), floats(5, 6)},
    nonzero = {function(x) return x:nonzero(), x:nonzero_static {size = 19}, dt.where(x:gt(9))[2] end, X},
    repeats = {function(x, n) return x:repeat_interleave(n, 0), x:repeat_interleave(2, 1), n:repeat_interleave() end,
      X, whole(3, 5)},
    flips = {function(x) return x:flip(0), x:flip(0, 1), x:rot90(), x:roll({2, -1}, {0, 1}), x:roll(7) end, X},
    unique = {function(x) return x:unique {return_inverse = true, return_counts = true} end, X},
    runs = {function(m) return m:unique_consecutive {return_inverse = true, return_counts = true} end, mask(5, 4)},
    rows = {function(m) return m:unique {dim = 0, return_inverse = true} end, mask(7, 2)},
    counts = {function(i, x) return i:bincount(x), x:histc(3), i:one_hot(), x:isin(i) end, whole(5, 9), floats(9)},
    search = {function(i, x) return dt.searchsorted(i:cumsum(1), x * 2, {right = true}) end, IDS, floats(5, 3)},
    orders = {function(x) return x:median(), x:mode(0), x:quantile(0.3, 1), x:kthvalue(2, 0) end, X},
    bags = {function(i, x) return dt.embedding_bag(i, x, {padding_idx = 1, mode = "max"}) end, IDS, X},
    draws = {function(x) return x:exp():multinomial(3, seeded()), x:exp():multinomial(6, true, seeded()),
      x:sigmoid():bernoulli(seeded()), x:exponential(seeded()) end, X},
  }

  -- The results, and then the gradients of a sum that weighs each of their elements differently.
  local function outcome(case, tensors)
    local found, loss = {}, nil
    for _, x in ipairs(tensors) do x:requires_grad_(x.dtype == "float32") end
    for i, result in ipairs {case[1](unpack(tensors))} do
      found[i] = arrays.from_tensor(result)
      if result.requires_grad then
        local weights = dt.arange(0, result:numel(), {mesh = result.mesh}):reshape(result.shape) % 5 + i
        loss = (result * weights):sum() + (loss or 0)
      end
    end
    if loss then loss:backward() end
    for _, x in ipairs(tensors) do found[#found + 1] = x.grad and arrays.from_tensor(x.grad) end
    return found
  end

  local function compare(name, case, expected, mesh, draw)
    local tensors, texts = {}, {}
    for i = 2, #case do
      local all = layouts.all(mesh, case[i])
      local layout = all[draw(1, #all)]
      tensors[i - 1] = layouts.place(case[i], mesh, layout, name, arrays.STORAGES[draw(1, 3)])
      texts[i - 1] = layouts.text(layouts.placements(layout))
    end
    local ok, found = pcall(outcome, case, tensors)
    assert(ok, table.concat(texts, " ") .. ": " .. tostring(found))
    assert.equal(#expected, #found)
    for i = 1, #expected do
      assert.is_nil(arrays.difference(expected[i], found[i], 8), ("value %d in %s"):format(i, table.concat(texts, " ")))
    end
  end

  for _, name in ipairs(require("spec.support.op_case").option_names(CASES)) do
    it(name, function()
      local case, plain, draw = CASES[name], {}, arrays.generator(name .. RANKS)
      for i = 2, #case do plain[i - 1] = arrays.to_tensor(case[i]) end
      local expected = outcome(case, plain)
      for _, mesh in ipairs(layouts.meshes()) do
        dt.scope(compare, name, case, expected, mesh, draw)
      end
    end)
  end
end)

describe("along a sharded dim", function()
  local x = counting({8 * RANKS, 4}, {S(0)})
  local rows = (x:select(1, 0) % 32):lt(dt.tensor(12))

  it("a selection stays on the ranks that held it, and so does its gradient", function()
    local leaf, three = x:clone():requires_grad_(), rows:to("int64") * 2
    for _, select in ipairs {
      function() return leaf[rows], 3 end,
      function() return leaf:masked_select(rows:unsqueeze(1)), 12 end,
      function() return rows:nonzero(), 3 end,
      function() return leaf:repeat_interleave(three, 0), 6 end,
    } do
      expect.no_traffic(function()
        local result, length = select()
        assert.same({length, length * RANKS}, {result:to_local():size(0), result:size(0)})
        if result.requires_grad then result:backward(result:detach()) end
      end)
    end
    local y = x:clone()
    expect.no_traffic(function() y[rows] = y[rows] * 0 end)
    assert.equal(12 * RANKS, y:eq(0):sum():item())
  end)

  it("flip and roll move each element at most once", function()
    for parts, placement in ipairs {S(0), dt.StridedShard(0, 2)} do
      local y = x:redistribute {placement}
      assert.is_true(bytes_received(function() assert.equal(y.placements[1], y:flip(0).placements[1]) end) <= 8 * 16)
      assert.equal(RANKS == 1 and 0 or 16 * parts, bytes_received(function() y:roll(1, 0) end))
    end
  end)

  it("unique, searchsorted, multinomial and median gather nothing", function()
    local long = dt.arange(0, 4096 * RANKS, {dtype = "float32", placements = {S(0)}})
    for _, run in ipairs {
      function() assert.same({0, 1, 2}, (long % 3):unique():tolist()) end,
      function() assert.equal(101, dt.searchsorted(long, 100.5):item()) end,
      function() long:multinomial(4, true) end,
      function() long:multinomial(4) end,
      function() assert.equal(2048 * RANKS - 1, long:median():item()) end,
    } do
      assert.is_true(bytes_received(run) < 400 * RANKS)
    end
  end)

  if RANKS > 1 then
    it("ranks that made a mask in different ways get an error", function()
      expect.failure(function() x:gt(dt.rank()):nonzero() end, "nonzero: ranks 0 and 1 computed the mask")
    end)
  end
end)

describe("under dt.capture", function()
  it("a size that depends on values is an error", function()
    local x = counting({4}, {S(0)})
    expect.failure(function() dt.capture(function(y) local _ = y[y:gt(1)] end)(x) end,
      "index: the result's size depends")
    expect.failure(function() dt.capture(function(y) y:unique() end)(x) end, "unique: the result's size depends")
  end)

  it("the other ops replay with new ids, masks and draws", function()
    local function step(x, i)
      local y, chosen = x:flip(0):roll(1, 0), i:lt(2)
      y[i] = x[{i:flip(0), {0, 1}}]
      y[chosen] = -1
      y = y:masked_scatter(chosen:unsqueeze(1), x):scatter_reduce(0, i:unsqueeze(1), x, "amax")
      local counts = i:one_hot(4):sum(0)
      return y + x:repeat_interleave(counts, 0, {output_size = 4}) + y:softmax(1):multinomial(2) + x:bernoulli(0.5)
    end
    local program = dt.capture(step)
    for seed, values in ipairs {{0, 1, 2, 3}, {3, 3, 0, 2}, {1, 1, 1, 0}} do
      local x, i = counting({4, 2}, {S(0)}) / seed, ids(values, S(0))
      dt.manual_seed(seed)
      local expected = step(x, i):tolist()
      dt.manual_seed(seed)
      assert.same(expected, program(x, i):tolist())
    end
    assert.equal(1, program.recordings)
  end)
end)

describe("sampling", function()
  local N = 20000
  before_each(function() dt.manual_seed(5) end)

  -- Each count must be within 4.5 standard deviations of what its probability gives.
  local function assert_frequencies(probabilities, draws)
    local counts = draws:flatten():to("int64"):bincount {minlength = #probabilities}:tolist()
    assert.equal(#probabilities, #counts)
    for i, p in ipairs(probabilities) do
      assert.near(draws:numel() * p, counts[i], 4.5 * math.sqrt(draws:numel() * p * (1 - p)))
    end
  end

  it("multinomial draws in proportion to the weights", function()
    local weights = dt.tensor({0, 1, 2, 0, 5, 0}, {placements = {S(0)}})
    local shares = {0, 1 / 8, 2 / 8, 0, 5 / 8, 0}
    assert_frequencies(shares, weights:multinomial(N, {replacement = true}))
    assert_frequencies(shares, (weights * 1e-30):expand(N, 6):multinomial(1))
  end)

  it("multinomial without replacement draws each next one from those that are left", function()
    local pairs_drawn = dt.tensor({1, 0, 2, 3}, {placements = {S(0)}}):expand(N, 4):multinomial(2)
    local weights, probabilities = {1, 0, 2, 3}, {}
    for first, a in ipairs(weights) do
      for second, b in ipairs(weights) do table.insert(probabilities, first == second and 0 or a / 6 * b / (6 - a)) end
    end
    assert_frequencies(probabilities, pairs_drawn:select(1, 0) * 4 + pairs_drawn:select(1, 1))
  end)

  it("randperm gives every order equally often, and the same one in any layout", function()
    local codes = {}
    for i = 1, 600 do
      local order = dt.randperm(3):tolist()
      codes[i] = order[1] * 2 + (order[2] < order[3] and 0 or 1)
    end
    assert_frequencies({1 / 6, 1 / 6, 1 / 6, 1 / 6, 1 / 6, 1 / 6}, dt.tensor(codes))
    local order = dt.randperm(11, {generator = dt.generator(1), placements = {S(0)}})
    assert.same(dt.randperm(11, {generator = dt.generator(1)}):tolist(), order:tolist())
    assert.same(dt.arange(11):tolist(), order:sort():tolist())
  end)

  it("the other draws follow their distributions", function()
    local x = dt.empty({N}, {placements = {S(0)}})
    local function assert_quartiles(bounds, draws)
      assert_frequencies({0.25, 0.25, 0.25, 0.25}, draws:bucketize(dt.tensor(bounds, {placements = {R}})))
    end
    local z = 0.67449
    assert_frequencies({0.7, 0.3}, dt.full_like(x, 0.3):bernoulli())
    assert_frequencies({0.5, 0.5}, x:bernoulli_())
    assert_frequencies({0, 0, 0.5, 0.5}, dt.randint_like(x, 2, 4))
    assert_frequencies({0, 0.25, 0.1875, 0.5625}, x:geometric_(0.25):minimum(3))
    assert_quartiles({math.log(4 / 3) / 2, math.log(2) / 2, math.log(4) / 2}, x:exponential_(2))
    assert_quartiles({-1, 1, 3}, x:cauchy_(1, 2))
    assert_quartiles({math.exp(1 - 2 * z), math.exp(1), math.exp(1 + 2 * z)}, x:log_normal_())
    assert_quartiles({3 - 2 * z, 3, 3 + 2 * z}, dt.normal(dt.full_like(x, 3), 2))
    assert_quartiles({3 - 2 * z, 3, 3 + 2 * z}, dt.normal(3, 2, {N}, {placements = {S(0)}}))
  end)

  it("draws the same again when it is recomputed", function()
    local function gradient(call)
      dt.manual_seed(1)
      local x = counting({4, 6}, {S(1)}):requires_grad_()
      local function block(y) return (y * y:bernoulli(0.5)):gather(1, y:multinomial(3)):pow(2) end
      call(block, x):sum():backward()
      return x.grad:tolist()
    end
    assert.same(gradient(function(fn, x) return fn(x) end), gradient(dt.recompute))
  end)

  it("refuses a bad weight by the next wait, on any device", function()
    expect.failure(function()
      dt.tensor({1, -1}):multinomial(1)
      dt.synchronize()
    end, dt.default_device() == "cpu" and "the weights of a row" or "out of range")
  end)

  it("refuses what is no distribution #cpu", function()
    expect.failure(function() dt.tensor({1, -1}):multinomial(1) end, "multinomial: the weights of a row must be")
    expect.failure(function() dt.zeros({2}):multinomial(1) end, "multinomial: the weights of a row must be")
    expect.failure(function() dt.tensor({1, 0, 0}):multinomial(2) end, "multinomial: without replacement", "is 1")
    expect.failure(function() dt.tensor({0.5, 1.5}):bernoulli() end, "bernoulli: a probability must be", "1.5")
    expect.failure(function() dt.normal(0, dt.tensor {-2}) end, "normal: a standard deviation must be 0 or more")
  end)
end)
