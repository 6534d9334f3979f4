local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local layouts = require "spec.support.layouts"
local sampling = require "spec.support.sampling"

local nn, parallel, S = dt.nn, dt.parallel, dt.Shard
local RANKS = dt.world_size()

local function whole(x) return x.mesh and x:full_tensor() or x end

local function assert_close(expected, actual, what, tolerance)
  assert.same(expected.shape, actual.shape, what)
  local gap = (whole(actual):to("float64") - expected:to("float64")):abs()
  assert.is_true(gap:numel() == 0 or gap:max():item() < (tolerance or 2e-5), what)
end

-- Every expert works on every token, and a matrix of weights picks among the results.
local function dense(moe, x, capacity)
  local probabilities = dt.linear(x, moe.router.weight):softmax(-1)
  local top, ids = probabilities:topk(moe.top_k)
  local chosen = dt.zeros_like(probabilities):scatter_add(-1, ids, dt.ones_like(top))
  local weights = probabilities * chosen / (moe.normalize and top:sum(-1, {keepdim = true}) or 1)
  if capacity then weights = weights * chosen:cumsum(-2):le(capacity) end
  local sum = 0
  for e = 0, moe.experts - 1 do
    local hidden = dt.linear(x, moe.gate[e]):silu() * dt.linear(x, moe.up[e])
    sum = dt.linear(hidden, moe.down[e]) * weights:slice(-1, e, e + 1) + sum
  end
  local function mean(t) return t:reshape({-1, moe.experts}):mean(0) end
  return sum, (mean(chosen) * mean(probabilities)):sum() * moe.experts / moe.top_k
end

local function make(options)
  dt.manual_seed(3)
  return nn.MoE(6, 5, options)
end

-- `spread` lays out a new layer, and `place` its input.
local function check_against_dense(options, shape, spread, place, what)
  local reference, moe = make(options), spread(make(options))
  local x = dt.randn(shape, {requires_grad = true})
  local input = place(x:detach()):requires_grad_()
  local expected, expected_loss = dense(reference, x, options.capacity)
  local y, loss = moe(input)
  assert_close(expected, y, what)
  assert_close(expected_loss, loss, what)
  local totals = {expected:pow(2):sum() + expected_loss, y:pow(2):sum() + loss}
  totals[1]:backward()
  totals[2]:backward()
  assert_close(x.grad, input.grad, what)
  for _, name in ipairs {"gate", "up", "down"} do assert_close(reference[name].grad, moe[name].grad, what .. name) end
  assert_close(reference.router.weight.grad, moe.router.weight.grad, what)
end

local function styled(mesh, styles)
  return function(moe)
    for axis, style in ipairs(styles) do
      if style == "fsdp" then
        dt.fully_shard(moe, mesh, {axis = axis - 1})
      else
        dt.parallelize(moe, mesh, {[""] = style or nil}, {axis = axis - 1})
      end
    end
    return moe
  end
end

local function placed(mesh, placements)
  return function(x) return dt.distribute_tensor(x, mesh, placements) end
end

local function itself(x) return x end

describe("an MoE", function()
  it("gives what its experts give one by one, for any number of leading dims", function()
    for _, shape in ipairs {{6}, {7, 6}, {3, 5, 6}, {2, 2, 3, 6}} do
      check_against_dense({experts = 5, top_k = #shape % 3 + 1}, shape, itself, itself, #shape .. " dims")
      if #shape > 1 then check_against_dense({experts = 4, capacity = 2}, shape, itself, itself, "capacity") end
    end
  end)

  it("equals one rank with its tokens in any layout, and its experts cut in any way", function()
    local EP, TP = parallel.ExpertParallel(), parallel.ExpertTensorParallel()
    local STYLES = {
      {{EP}, {TP}, {false}, {"fsdp"}}, {{false, EP}, {EP, false}, {EP, TP}, {TP, EP}, {"fsdp", EP}, {EP, EP}},
    }
    local shape, draw = {3, 5, 6}, arrays.generator("experts")
    for _, mesh in ipairs(layouts.meshes()) do
      local all = layouts.all(mesh, {shape = shape, dtype = "float32"})
      for _, styles in ipairs(STYLES[mesh.ndim]) do
        for trial = 1, sampling.full and 60 or 2 do
          local placements = layouts.placements(all[draw(1, #all)])
          local options = {experts = ({2, 5, 8})[draw(1, 3)], capacity = trial % 2 == 0 and 3 or nil}
          dt.scope(check_against_dense, options, shape, styled(mesh, styles), placed(mesh, placements),
            ("%s, %s and %s, %s: "):format(layouts.text(placements), styles[1], styles[2], options.capacity))
        end
      end
    end
  end)

  it("takes no tokens, and tokens that all choose one expert", function()
    local mesh = dt.mesh()
    local function spread(moe) return styled(mesh, {parallel.ExpertParallel()})(moe) end
    assert.same({0, 4, 6}, spread(make {experts = 3})(dt.zeros({0, 4, 6}, {placements = {S(0)}})).shape)
    local x = dt.randn({1, 1, 6}):expand({4, 3, 6})
    local options = {experts = 3, top_k = 1}
    assert_close(dense(make(options), x), (spread(make(options))(placed(mesh, {S(0)})(x))))
  end)

  it("has the same output, and no loss, without balancing", function()
    local x = dt.randn {4, 3, 6}
    local y, loss = make {experts = 3, balance = "none"}(x)
    assert_close(dense(make {experts = 3}, x), y)
    assert.is_nil(loss)
  end)

  it("moves only the rows that were routed to another rank, in one exchange each way", function()
    local mesh = dt.mesh()
    dt.manual_seed(5)
    local moe = styled(mesh, {parallel.ExpertParallel()})(nn.MoE(16, 4, {experts = 2 * RANKS, balance = "sequence"}))
    local x = dt.randn({RANKS, 40, 16}, {placements = {S(0)}})
    local _, ids = moe.router(x):topk(2)
    local crossing = 0
    for rank, sequence in ipairs(ids:tolist()) do
      for _, choices in ipairs(sequence) do
        for _, expert in ipairs(choices) do
          local from_here, to_here = rank - 1 == dt.rank(), math.floor(expert / 2) == dt.rank()
          crossing = crossing + (from_here ~= to_here and 1 or 0)
        end
      end
    end
    local before = dt.comm_stats()
    moe(x)
    local extra = dt.comm_stats().bytes_received - before.bytes_received - crossing * 16 * 4
    assert.equal((RANKS - 1) * 4, extra) -- the terms of the loss
  end)

  expect.on_mesh(it, {2, 2}, "keeps tokens within their group of experts", function(mesh)
    local x = dt.arange(0, 16, {dtype = "float32"}):reshape({16, 1})
    local ids = dt.tensor({0, 1, 2, 3, 3, 3, 0, 0, 1, 1, 1, 2, 0, 3, 2, 1}, {dtype = "int64"}):reshape({16, 1})
    local place = placed(mesh, {S(0), S(0)})
    local experts = dt.zeros({4}, {placements = {dt.Replicate(), S(0)}})
    local rows, ends = dt.moe_dispatch(place(x), place(ids), experts)
    assert.same({0, 6, 7, 12, 1, 8, 9, 10, 15, 2, 11, 14, 3, 4, 5, 13}, rows:flatten():tolist())
    assert.same({4, 9, 12, 16}, ends:tolist())
    local OWN = {{0, 6, 7, 1}, {2, 3, 4, 5}, {12, 8, 9, 10, 15}, {11, 14, 13}}
    assert.same(OWN[dt.rank() + 1], rows:to_local():flatten():tolist())
  end)

  it("is captured with a capacity, and refused without one if the experts are cut", function()
    local mesh = dt.mesh()
    local function spread(options) return styled(mesh, {parallel.ExpertParallel()})(make(options)) end
    local moe, reference = spread {experts = 4, capacity_factor = 1}, make {experts = 4}
    local step = dt.capture(function(x)
      moe:zero_grad()
      moe(x):pow(2):sum():backward()
    end)
    for _ = 1, 3 do
      local x = dt.randn({3, 6, 6})
      step(placed(mesh, {S(0)})(x))
      reference:zero_grad()
      dense(reference, x, 3):pow(2):sum():backward()
      assert_close(reference.up.grad, moe.up.grad)
    end
    assert.equal(1, step.recordings)
    local dropless = spread {experts = 4}
    local x, program = dt.randn({2, 6}), dt.capture(function(y) return dropless(y) end)
    for _, placement in ipairs {S(0), dt.Replicate()} do
      if mesh:size() == 1 and x.device == "cpu" then
        assert_close(dense(reference, x), (program(placed(mesh, {placement})(x))))
      else
        expect.failure(function() program(placed(mesh, {placement})(x)) end, "without a capacity")
      end
    end
  end)

  it("is captured without a capacity on the CPU, where each rank has all tokens and a part of each expert", function()
    local mesh = dt.mesh()
    local moe, reference = styled(mesh, {parallel.ExpertTensorParallel()})(make {experts = 4}), make {experts = 4}
    if moe.up.device ~= "cpu" then return end
    local step = dt.capture(function(x)
      moe:zero_grad()
      local y = moe(x)
      y:pow(2):sum():backward()
      return y:detach()
    end)
    for _ = 1, 3 do
      local x = dt.randn({3, 2, 6})
      local y = step(placed(mesh, {dt.Replicate()})(x))
      reference:zero_grad()
      local expected = dense(reference, x)
      expected:pow(2):sum():backward()
      assert_close(expected, y)
      assert_close(reference.up.grad, moe.up.grad)
      assert_close(reference.router.weight.grad, moe.router.weight.grad)
    end
    assert.equal(1, step.recordings)
    assert.matches("grouped_product[^\n]*%[12, ", step:describe()) -- a row for each choice, and no empty slot
    local route = dt.capture(function(ids) return dt.moe_dispatch(dt.ones({1, 6}, {mesh = mesh}), ids, 4) end)
    local function ids_of(id) return dt.tensor({{id}}, {dtype = "int64", mesh = mesh}) end
    assert.same({0, 0, 1, 1}, select(2, route(ids_of(2))):tolist())
    expect.failure(function() route(ids_of(4)) end, "out of range")
  end)

  it("works under recompute, and in half types", function()
    local mesh = dt.mesh()
    local function spread(moe)
      styled(mesh, {parallel.ExpertParallel()})(moe)
      return setmetatable({}, {__index = moe, __call = function(_, x) return dt.recompute(moe, x) end})
    end
    check_against_dense({experts = 4}, {3, 5, 6}, spread, placed(mesh, {S(0)}), "recompute")
    for _, dtype in ipairs {"bfloat16", "float16"} do
      for _, capacity in ipairs {false, 3} do
        local options = {experts = 3, top_k = 3, capacity = capacity or nil, dtype = dtype}
        local moe, reference = styled(mesh, {parallel.ExpertParallel()})(make(options)), make(options):to("float32")
        local x = dt.randn({3, 5, 6}, {dtype = dtype})
        local y, expected = moe(placed(mesh, {S(1)})(x)), dense(reference, x:to("float32"), options.capacity)
        y:sum():backward()
        expected:sum():backward()
        assert.equal(dtype, y.dtype)
        assert_close(expected, y, dtype, 0.02)
        assert_close(reference.down.grad, moe.down.grad, dtype, 0.05)
      end
    end
  end)

  it("runs in a pipeline, whose micro-batches may share only a loss by sequence", function()
    local function run(options)
      local pipeline = dt.pipeline({styled(dt.mesh(), {parallel.ExpertParallel()})(make(options))}, {
        microbatches = 2, loss = function(y, balance) return y:pow(2):mean() + balance end,
      })
      local reference, x = make(options), dt.randn({4, 5, 6})
      local y, balance = reference(x)
      assert_close(y:pow(2):mean() + balance, pipeline:step(x))
    end
    run {experts = 4, balance = "sequence"}
    run {experts = 4, balance = "sequence", capacity = 2}
    expect.failure(function() run {experts = 4} end, "combines the rows")
  end)

  it("refuses bad options", function()
    expect.failure(function() nn.MoE(4, 4, {}) end, "experts")
    expect.failure(function() nn.MoE(4, 4, {experts = 2, top_k = 3}) end, "from 1 to the 2 experts")
    expect.failure(function() nn.MoE(4, 4, {experts = 2, capacity = 1, capacity_factor = 1}) end, "not both")
    expect.failure(function() dt.parallelize(nn.Linear(2, 2), nil, {[""] = parallel.ExpertParallel()}) end, "an MoE")
  end)
end)

describe("moe_dispatch", function()
  it("refuses an id on every rank, whichever holds it", function()
    local x, ids = dt.zeros({4, 2}, {placements = {S(0)}}), dt.tensor({{0}, {1}, {0}, {7}}, {dtype = "int64"})
    expect.failure(function() dt.moe_dispatch(x, placed(dt.mesh(), {S(0)})(ids), 2) end, "moe_dispatch", "id 7")
    expect.failure(function() dt.moe_dispatch(x, placed(dt.mesh(), {S(0)})(ids:slice(0, 1)), 2) end, "do not fit")
  end)
end)

describe("grouped_matmul", function()
  it("equals a product for each group, in every layout of both", function()
    local draw, ends = arrays.generator("grouped"), {2, 2, 6, 7}
    local rows, weight = dt.randn({7, 3}, {requires_grad = true}), dt.randn({4, 3, 2}, {requires_grad = true})
    local parts = {}
    for g = 1, 4 do parts[g] = rows:slice(0, ends[g - 1] or 0, ends[g]):matmul(weight[g - 1]) end
    local expected = dt.cat(parts)
    expected:pow(2):sum():backward()
    for _, mesh in ipairs(layouts.meshes()) do
      for _ = 1, sampling.full and 300 or 12 do
        local leaves, text = {}, ""
        for i, x in ipairs {rows, weight} do
          local all = layouts.all(mesh, {shape = x.shape, dtype = "float32"})
          leaves[i] = placed(mesh, layouts.placements(all[draw(1, #all)]))(x:detach()):requires_grad_()
          text = text .. tostring(leaves[i].placements)
        end
        local y = dt.grouped_matmul(leaves[1], leaves[2], dt.tensor(ends, {dtype = "int32", mesh = mesh}))
        y:pow(2):sum():backward()
        assert_close(expected, y, text)
        assert_close(rows.grad, leaves[1].grad, text)
        assert_close(weight.grad, leaves[2].grad, text)
      end
    end
  end)

  it("refuses ends that do not cover the rows", function()
    local rows, weight = dt.zeros({4, 2}), dt.zeros({2, 2, 2})
    expect.failure(function() dt.grouped_matmul(rows, weight, dt.tensor({1, 3}, {dtype = "int64"})) end, "entry 1 is 3")
    expect.failure(function() dt.grouped_matmul(rows, weight, dt.tensor({5, 4}, {dtype = "int64"})) end, "must ascend")
    expect.failure(function() dt.grouped_matmul(rows, weight) end, "the end of each of the 2 groups")
  end)
end)
