-- What PyTorch's op database does not ask of the shape ops and short spellings: writes through views, layouts, errors,
-- and the ops that it lacks.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local layouts = require "spec.support.layouts"

local R, S0, S1 = dt.Replicate(), dt.Shard(0), dt.Shard(1)

local function counting(shape, placement)
  local count = 1
  for _, size in ipairs(shape) do count = count * size end
  return dt.distribute_tensor(dt.arange(0, count, {dtype = "float32"}):view(shape), nil, {placement or R})
end

-- Calls `check` with the numbers 0 to 11 as [3, 4], in each layout that has no Partial.
local function in_every_layout(check)
  local array = {dtype = "float32", shape = {3, 4}, values = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11}}
  local meshes = layouts.meshes()
  for _, layout in ipairs(layouts.all(meshes[#meshes], array)) do
    if not layouts.has_terms(layout) then dt.scope(check, (layouts.place(array, meshes[#meshes], layout, ""))) end
  end
end

local function bytes_of(fn)
  local before = dt.comm_stats().bytes_received
  fn()
  return dt.comm_stats().bytes_received - before
end

describe("a dim that comes last", function()
  local x = counting({2, 3}, S1)

  it("may be given by name", function()
    assert.same({{3}, {12}}, x:sum {dim = 1, keepdim = true}:tolist())
    assert.same({{0, 1, 3}, {3, 7, 12}}, x:cumsum {dim = -1, dtype = "int32"}:tolist())
    assert.same({3, 4, 5}, x:max {dim = 0}:tolist())
    assert.same({2, 6}, dt.cat({x, x}, {dim = 1}).shape)
    assert.same({2, 3, 1}, x:unsqueeze {dim = 0}:unsqueeze {dim = 3}:squeeze {dim = 0}.shape)
    assert.same({2, 5}, x:unbind {dim = 1}[3]:tolist())
    assert.same({{2}, {5}}, x:chunk(2, {dim = -1})[2]:tolist())
    assert.same({{1, 2}, {4, 5}}, x:split({1, 2}, {dim = 1})[2]:tolist())
  end)

  it("must be given once, and with no unknown option", function()
    expect.failure(function() x:softmax(0, {dim = 1}) end, "softmax", "dim is given twice")
    expect.failure(function() x:softmax {dtype = "float32"} end, "softmax", "dim must be a whole number")
    expect.failure(function() x:chunk(2, {dim = 1, step = 2}) end, "chunk", 'unknown option "step"')
  end)
end)

describe("a triangle", function()
  it("is taken in place, also through a view", function()
    in_every_layout(function(x)
      x:triu_(1).T:tril_(-2)
      assert.same({{0, 0, 2, 3}, {0, 0, 0, 7}, {0, 0, 0, 0}}, x:tolist())
    end)
  end)
end)

describe("a view", function()
  it("of a diagonal passes writes to its base, and shows those of its base", function()
    in_every_layout(function(x)
      local above, below = x:diagonal(1), x:diagonal(-1)
      above:mul_(-1)
      assert.same({{0, -1, 2, 3}, {4, 5, -6, 7}, {8, 9, 10, -11}}, x:tolist())
      x:add_(1)
      assert.same({5, 10}, below:tolist())
    end)
  end)

  it("of a diagonal leaves each element on its rank", function()
    for _, placement in ipairs {S0, S1} do
      local x = counting({5, 5}, placement)
      assert.equal(0, bytes_of(function() assert.equal(0, x:diagonal().placements[1].dim) end))
    end
  end)

  it("of windows passes writes to its base, unless the windows overlap", function()
    in_every_layout(function(x)
      x:unfold(1, 1, 3):zero_()
      assert.same({{0, 1, 2, 0}, {0, 5, 6, 0}, {0, 9, 10, 0}}, x:tolist())
      expect.failure(function() x:unfold(1, 2, 1):add_(1) end, "add_", "overlapping windows")
      expect.failure(function() x:unfold(1, 3, 1):flatten():add_(1) end, "overlapping windows")
    end)
  end)

  it("under any other spelling passes writes to its base", function()
    local x = counting({2, 3}, S1)
    for _, view in ipairs {
      x.T, x.mT, x.H, x.mH, x:t(), x:adjoint(), x:view(-1), x:ravel(), x:view_as(x), x:reshape_as(x), x:expand_as(x),
      x:moveaxis(0, 1), x:swapaxes(0, 1), x:unflatten(0, {1, -1}), x:narrow(1, -3, 3), x:atleast_3d(),
      x:tensor_split(1)[1], dt.broadcast_tensors(x, x[0])[1], x:unsqueeze(0):unbind()[1], dt.einsum("ij->ji", x),
    } do
      view:add_(1)
    end
    assert.same({{20, 21, 22}, {23, 24, 25}}, x:tolist())
  end)
end)

describe("a copy", function()
  it("has its own memory, also where it has the values of x", function()
    local x = counting({1, 2, 2}, S1)
    for _, copy in ipairs {
      x:tile(1), x:tile(1, 1, 1, 1), x:pixel_shuffle(1), x:channel_shuffle(1), x[0]:diag(), x:fill(0),
      x:float {copy = true},
    } do
      copy:add_(1)
    end
    assert.same({{{0, 1}, {2, 3}}}, x:tolist())
  end)

  it("along a sharded dim is made where its elements are", function()
    local x = counting({dt.world_size() * 2, 3}, S0)
    assert.equal(0, bytes_of(function() x:tile(3, 2) end))
  end)
end)

describe("the short spellings", function()
  it("reorder dims and join tensors as their long ones do", function()
    local x = counting({2, 3}, S0)
    assert.same({{0, 3}, {1, 4}, {2, 5}}, x:adjoint():tolist())
    assert.same({{0, 3}, {1, 4}, {2, 5}}, x:moveaxis(-1, 0):tolist())
    assert.same({0, 1, 2, 3, 4, 5}, dt.concat({x[0], x[1]}):tolist())
  end)

  it("cast, and lay out memory as asked", function()
    local x = counting({1, 2, 2, 3}, S1)
    assert.same({"int8", "float32"}, {x:type_as(x:char()).dtype, x:double():to(x).dtype})
    assert.same({12, 1, 6, 2}, x:half {memory_format = "channels_last"}:stride())
    assert.same({"cpu", 66}, {x:cpu().device, x:cpu():sum():item()})
    assert.is_true(rawequal(x, x:float()))
    expect.failure(function() return dt.float end, 'dtypes are strings: write "float32"')
  end)

  it("move to a GPU, or say that there is none", function()
    local ok, result = pcall(function() return (dt.ones({2}, {device = "cpu"}):cuda()) end)
    assert(ok and result.device == "cuda" or tostring(result):find ": cuda: ")
  end)

  it("make tensors beside x, cut along the dims that they share", function()
    local x = counting({5, 3}, S0):double()
    local same_rows, others = x:new_ones {5, 7}, x:new_tensor {1, 2}
    assert.same({"float64", "Shard(0)"}, {same_rows.dtype, tostring(same_rows.placements[1])})
    assert.same({"float64", {1, 2}, true}, {others.dtype, others:tolist(), others.mesh == x.mesh})
    assert.same({{1, 0}, {0, 1}, {0, 0}}, dt.eye(3, 2, {placements = {S1}}):tolist())
    assert.same({{0, 0, 1}, {1, 2, 2}}, dt.triu_indices(3, 3, 1, {placements = {S1}}):tolist())
  end)

  it("replace a slice with a step, and pass gradients to both sides", function()
    local x, source = counting({5}, S0):requires_grad_(), counting({2}, S0):requires_grad_()
    local y = x:slice_scatter(source * 10, {start = 1, step = 2})
    y:backward(counting {5})
    assert.same({{0, 0, 2, 10, 4}, {0, 0, 2, 0, 4}, {10, 30}}, {y:tolist(), x.grad:tolist(), source.grad:tolist()})
  end)
end)

describe("kron", function()
  it("puts a multiple of the second matrix in place of each element of the first", function()
    in_every_layout(function(x)
      local product = x[{{1, 3}, {0, 2}}]:kron(x[{0, {1, 3}}])
      assert.same({{4, 8, 5, 10}, {8, 16, 9, 18}}, product:tolist())
    end)
  end)
end)

describe("einsum", function()
  it("takes any number of operands, with diagonals and dots", function()
    local a, b, v = counting({2, 2}, S0), counting({3, 2, 2}, S0), counting {2} + 1
    assert.equal(3, dt.einsum("ii", a):item())
    assert.same({6, 18, 30}, dt.einsum("...ii,i->...", b, v):tolist())
    assert.same({17, 37}, dt.einsum("ij,jk,k,l->i", {a + 1, a + 1, dt.ones_like(v), v[{{0, 1}}]}):tolist())
  end)

  it("multiplies the operands with the smallest product first", function()
    local column, row = dt.ones {4000, 1}, dt.ones {1, 4000}
    local before = dt.memory_stats().peak
    assert.equal(4000, dt.einsum("ia,aj,jb->ib", column, row, column)[{0, 0}]:item())
    assert(dt.memory_stats().peak - before < 4000 * 4000)
  end)
end)

describe("MultiheadAttention", function()
  local function wave(shape, phase, placement)
    return (counting(shape, placement):double() * 0.7 + phase):sin()
  end

  -- `expected` is from torch.nn.MultiheadAttention with the same waves as its parameters and inputs: the first feature
  -- of the result, the second query's weights for the first key, and the sum of the squared gradients.
  local function check(options, expected)
    options.dtype = "float64"
    local layer, state = dt.distribute_module(dt.nn.MultiheadAttention(4, 2, options), dt.mesh()), {}
    for name, parameter in pairs(layer:state_dict()) do state[name] = wave(parameter.shape, #name) end
    layer:load_state_dict(state)
    local q, k, v = wave({2, 2, 4}, 0, S0), wave({2, 2, options.kdim or 4}, 1, S0), wave({2, 2, 4}, 2, S0)
    local masks = {
      key_padding_mask = q:new_tensor {{0, 0}, {0, 1}}:bool(), attn_mask = q:new_tensor {{0, 1}, {0, 0}}:bool(),
    }
    local result, weights = layer(q, k, v, masks)
    result:backward(wave(result.shape, 3))
    local squares = 0
    for _, parameter in ipairs(layer:parameters()) do squares = squares + (parameter.grad ^ 2):sum() end
    masks.need_weights = false
    local lean, none = layer(q, k, v, masks)
    assert.is_nil(none)
    for _, output in ipairs {result, lean} do
      for i, value in ipairs(dt.hstack {output:select(2, 0):ravel(), weights[{{}, 1, 0}], squares}:tolist()) do
        assert.near(expected[i], value, 1e-6)
      end
    end
  end

  it("is PyTorch's with the batch first, and extra keys", function()
    check({batch_first = true, add_bias_kv = true, add_zero_attn = true},
      {-1.447241, -0.670763, -0.88433, -2.306163, 0.083503, 0.48005, 17.92509})
  end)

  it("is PyTorch's with keys of another width, and no bias", function()
    check({kdim = 3, bias = false}, {-0.723271, 0.189015, -0.287199, 0.189015, 0.361485, 1, 60.683132})
  end)
end)

describe("an error names the op that was called, though", function()
  local x = dt.ones {2, 3}

  it("it is an alias, or a formula in C", function()
    expect.failure(function() x:view(4) end, ": view: cannot reshape")
    expect.failure(function() x:addmm(x, x) end, ": addmm: ", "[2, 3]")
    expect.failure(function() x:addmm_(x[{{}, {0, 1}}], x[{{0, 1}}]:double()) end, ": addmm_: ", "one dtype")
    expect.failure(function() x:select_scatter(x[0], 0, 2) end, ": select_scatter: index 2 is out of range")
  end)

  it("it is a formula in Lua", function()
    expect.failure(function() dt.vstack {x, x.T} end, ": vstack: shapes [2, 3] and [3, 2]")
    expect.failure(function() x:inner(x:double()) end, ": inner: the operands must have one dtype")
    expect.failure(function() x:new_zeros {0.5} end, ": new_zeros: ")
    expect.failure(function() x:reshape(5) end, ": reshape: ")
  end)
end)
