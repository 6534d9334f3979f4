-- Sums whose terms cancel, overflow or are zero: a Partial gives what the sum on one rank gives.

local dt = require "dtlua"

local R, S, INF = dt.Replicate(), dt.Shard(0), math.huge

-- With two ranks or more, the first two ranks hold a term each.
local function sum_of(a, b, dtype)
  return dt.tensor({a, b}, {placements = {S}, dtype = dtype}):sum()
end

local function replicated(values)
  return dt.tensor(values, {placements = {R}})
end

describe("a Partial sum", function()
  local TINY = 2 ^ -30

  it("keeps a small number that is added to it", function()
    assert.equal(TINY, (sum_of(1, -1) + TINY):item())
    assert.equal(TINY, (TINY - sum_of(1, -1)):item())
    assert.equal(TINY, (sum_of(1, -1) + replicated(TINY)):item())
    assert.equal(TINY, (dt.tensor(TINY) + sum_of(1, -1)):item())
    assert.equal(TINY, sum_of(1, -1):add_(TINY):item())
    assert.equal(2 ^ -60, (sum_of(1, -1, "float64") + 2 ^ -60):item())
  end)

  it("does so as an average too", function()
    local term = dt.tensor(({1, -1})[dt.rank() + 1] or 0) * (dt.world_size() > 1 and 1 or 0)
    assert.equal(TINY, (dt.from_local(term, nil, {dt.Partial "avg"}) + TINY):item())
  end)

  it("is infinite, not NaN, when a rank with a term of 0 is scaled by infinity", function()
    assert.equal(INF, (sum_of(1, 0) * INF):item())
    assert.equal(INF, (sum_of(2, -1) / 0):item())
    assert.equal(-INF, sum_of(1, 0):mul_(-INF):item())
    assert.equal(INF, sum_of(1, 0):reshape({1}):matmul(replicated {INF}):item())
    assert.equal(INF, dt.linear(sum_of(1, 0):reshape({1}), replicated {{INF}}):item())
  end)

  it("does not overflow where its terms would", function()
    local LARGE = 2 ^ 127
    assert.equal(0, (sum_of(LARGE, -LARGE) * 4):item())
    assert.equal(0, (sum_of(LARGE, -LARGE) / 0.25):item())
    assert.same({0, 0, 0, 0}, dt.dropout(sum_of(LARGE, -LARGE):expand({4}), 0.75):tolist())
  end)

  it("is not rounded term by term", function()
    assert.equal(dt.tensor(8):mul(0.1):item(), (sum_of(2 ^ 26 + 8, -2 ^ 26) * 0.1):item())
  end)

  it("follows the same rules as a gradient", function()
    local w = dt.zeros({}, {placements = {R}, requires_grad = true})
    local loss = (w:sqrt() * dt.tensor({1, 0}, {placements = {S}})):sum()
    loss:backward()
    assert.equal(INF, w.grad:item())
  end)
end)
