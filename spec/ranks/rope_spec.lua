-- rope with given positions and frequencies, against the same rotation in Lua's doubles.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, R = dt.Shard, dt.Replicate()
local SHAPE = {3, 2, 5, 6}
local IDS = {{0, 1, 2, 0, 1}, {100000, 100001, 7, 8, 131071}, {5000000, 4, -3, 2, 1}}
local FREQUENCIES = {1, 0.1875, 2 ^ -11}

local function plain(values, dtype) return dt.tensor(values, {dtype = dtype}) end

local function place(x, placement) return dt.distribute_tensor(x, dt.mesh(), {placement}) end

--- `angle` takes the row of the batch, the time and the pair, from 1.
local function rotated(x, angle)
  local values = x:to("float64"):tolist()
  for b, heads in ipairs(values) do
    for _, rows in ipairs(heads) do
      for t, row in ipairs(rows) do
        for j = 1, 3 do
          local cos, sin = math.cos(angle(b, t, j)), math.sin(angle(b, t, j))
          row[j], row[j + 3] = row[j] * cos - row[j + 3] * sin, row[j + 3] * cos + row[j] * sin
        end
      end
    end
  end
  return plain(values, "float64")
end

local function assert_close(expected, actual, tolerance)
  local whole = actual.mesh and actual:full_tensor() or actual
  assert.is_true((expected - whole:to("float64")):abs():max():item() <= tolerance)
end

local function given(b, t, j) return IDS[b][t] * FREQUENCIES[j] end

describe("rope", function()
  local x
  before_each(function()
    dt.manual_seed(3)
    x = dt.randn(SHAPE)
  end)

  it("turns by the given positions and frequencies, in every layout", function()
    local expected = rotated(x, given)
    for _, of_x in ipairs {R, S(0), S(1), S(2), S(3), dt.StridedShard(2, 2), dt.Partial()} do
      for i, of_ids in ipairs {R, S(0), S(1), dt.Partial()} do
        local ids = place(plain(IDS, i % 2 == 0 and "int32" or "int64"), of_ids)
        local frequencies = place(plain(FREQUENCIES, "float32"), i == 2 and S(0) or R)
        assert_close(expected, place(x, of_x):rope {position_ids = ids, frequencies = frequencies}, 2e-6)
      end
    end
  end)

  it("shares one list of positions among the batch, and adds the offset", function()
    local expected = rotated(x, function(_, t, j) return (IDS[2][t] + 9) / 500 ^ ((j - 1) / 3) end)
    local column = plain(IDS, "int64"):transpose(0, 1):contiguous():select(1, 1)
    for _, ids in ipairs {column, column:unsqueeze(0)} do
      assert_close(expected, x:rope {position_ids = ids, offset = 9, theta = 500}, 2e-6)
      assert_close(expected, place(x, S(0)):rope {position_ids = place(ids, R), offset = 9, theta = 500}, 2e-6)
    end
  end)

  it("is as accurate far into a text as at its start", function()
    for dtype, tolerance in pairs {float64 = 1e-8, float32 = 2e-6, bfloat16 = 0.02} do
      local expected = rotated(x:to(dtype), function(_, t, j) return (2999999 + t) / 10000 ^ ((j - 1) / 3) end)
      assert_close(expected, place(x:to(dtype), S(2)):rope {offset = 3000000}, tolerance)
    end
  end)

  it("moves nothing when the ids are whole, or cut as x is", function()
    local ids = plain(IDS, "int64")
    for _, case in ipairs {{S(0), S(0)}, {S(2), S(1)}, {S(2), R}, {S(1), R}} do
      local cut, own = place(x, case[1]), place(ids, case[2])
      assert.equal(case[1], expect.no_traffic(function() return cut:rope {position_ids = own} end).placements[1])
    end
  end)

  it("gives gradients to x and to the frequencies", function()
    local weights = dt.randn(SHAPE, {dtype = "float64"})
    for _, ids in ipairs {false, {{0, 1, 2, 0, 1}, {9, 8, 7, 6, 5}, {0, 0, 3, 4, 5}}} do
      local function angle(b, t, j) return (2 + (ids and ids[b][t] or t - 1)) * FREQUENCIES[j] end
      local slopes = {}
      for pair = 1, 3 do
        local function loss(step)
          local function nudged(b, t, j) return angle(b, t, j) * (j == pair and 1 + step / FREQUENCIES[j] or 1) end
          return (rotated(x, nudged) * weights):sum():item()
        end
        slopes[pair] = (loss(1e-6) - loss(-1e-6)) / 2e-6
      end
      for _, placement in ipairs {R, S(0), S(2), S(3)} do
        local leaf = place(x:to("float64"), placement):requires_grad_()
        local frequencies = place(plain(FREQUENCIES, "float64"), R):requires_grad_()
        local own = ids and place(plain(ids, "int64"), S(1)) or nil
        local y = leaf:rope {position_ids = own, frequencies = frequencies, offset = 2};
        (y * place(weights, R)):sum():backward()
        assert_close(rotated(weights, function(...) return -angle(...) end), leaf.grad, 1e-12)
        assert_close(plain(slopes, "float64"), frequencies.grad, 1e-5)
      end
    end
  end)

  it("reads new positions in each replay", function()
    local frequencies, cut = place(plain(FREQUENCIES, "float32"), R), place(x, S(2))
    local step = dt.capture(function(ids) return cut:rope {position_ids = ids, frequencies = frequencies} end)
    for shift = 0, 3 do
      local expected = rotated(x, function(b, t, j) return (IDS[b][t] + shift) * FREQUENCIES[j] end)
      assert_close(expected, step(place(plain(IDS, "int64") + shift, S(1))), 2e-6)
    end
  end)

  it("keeps each row's positions in a pipeline", function()
    local frequencies = dt.parallel.shared(plain(FREQUENCIES, "float32"))
    local function stage(h, ids, own) return h:rope {position_ids = ids, frequencies = own} end
    assert_close(rotated(x, given), dt.pipeline({stage}, {microbatches = 2})(x, plain(IDS, "int64"), frequencies), 2e-6)
  end)

  it("refuses ids and frequencies that do not fit", function()
    local ids = plain(IDS, "int64")
    for _, bad in ipairs {ids:slice(0, 0, 2), ids:slice(1, 0, 1), ids:unsqueeze(0), ids[{0, 0}]} do
      expect.failure(function() x:rope {position_ids = bad} end, "position_ids must be [time] or [batch, time]")
    end
    expect.failure(function() x[{0, 0}]:rope {position_ids = ids} end, "position_ids must be")
    expect.failure(function() x:rope {position_ids = ids:to("float32")} end, "rope", "float32")
    expect.failure(function() x:rope {frequencies = dt.ones({6})} end, "a frequency for each pair")
    expect.failure(function() x:rope {frequencies = dt.ones({3}), theta = 5} end, "only one of them")
  end)
end)
