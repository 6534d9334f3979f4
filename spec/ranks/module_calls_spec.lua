-- A sharded module's methods, and tensors inside its table arguments, against the same module on one rank.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local nn, mesh = dt.nn, dt.mesh()

local Coder = nn.Module:extend("Coder")

function Coder:init()
  dt.manual_seed(6)
  self.basis, self.layer = nn.Parameter(dt.randn { 4, 4 }), nn.Linear(4, 4)
end

function Coder:encode(x) return self.layer(x):matmul(self.basis) end
function Coder:forward(batch) return self:encode(batch.x) + batch.extra[1].shift end
function Coder:stored() return self.basis end
function Coder.describe(_, x) return x.dtype .. (x.mesh and " distributed" or " plain") end

function Coder:remember(x, cache)
  cache.rows[0] = x[0]
  cache.latest, cache.count, cache.stale = x, cache.count + 1, nil
end

local PLANS = {
  fully_shard = function(model) return dt.fully_shard(model, mesh) end,
  parallelize = function(model) return dt.parallelize(model, mesh, { layer = dt.parallel.Colwise() }) end,
  distribute_module = function(model) return dt.distribute_module(model, mesh) end,
}

local function halved(model)
  return dt.fully_shard(model, mesh, { compute_dtype = "bfloat16" })
end

local function assert_close(expected, actual, tolerance)
  assert.equal(expected.dtype, actual.dtype)
  assert.near(0, (expected - actual:full_tensor()):abs():max():item(), tolerance or 1e-5)
end

local x, shift = dt.randn { 3, 4 }, dt.randn { 4 }

for _, name in ipairs { "fully_shard", "parallelize", "distribute_module" } do
  describe("after " .. name, function()
    it("any method takes plain tensors, and gives their gradients", function()
      local reference, model = Coder(), PLANS[name](Coder())
      reference:encode(x):sum():backward()
      local encoded = model:encode(x)
      encoded:sum():backward()
      assert_close(reference:encode(x), encoded)
      assert_close(reference.basis.grad, model.basis.grad)
    end)

    it("tensors may be inside tables, which stay as they were", function()
      local model, inner = PLANS[name](Coder()), { shift = shift }
      local batch = { x = x, extra = { inner } }
      batch.itself = batch
      assert_close(Coder()(batch), model(batch))
      assert_close(Coder()(batch), model:forward(batch))
      assert.is_true(rawequal(batch.x, x) and batch.extra[1] == inner and rawequal(inner.shift, shift))
    end)

    it("what a method writes to a table reaches the caller", function()
      local rows = dt.zeros { 2, 4 }
      local cache = { rows = rows, count = 0, stale = true }
      PLANS[name](Coder()):remember(x, cache)
      assert.same({ x[0]:tolist(), { 0, 0, 0, 0 } }, rows:tolist())
      assert.same({ true, 1, x:tolist() }, { rawequal(cache.rows, rows), cache.count, cache.latest:tolist() })
      assert.is_nil(cache.stale)
    end)
  end)
end

describe("with a compute_dtype", function()
  it("methods and table arguments compute in it", function()
    local reference, model = Coder():to("bfloat16"), halved(Coder())
    local function batch(dtype) return { x = x:to(dtype), extra = { { shift = shift:to(dtype) } } } end
    assert_close(reference:encode(x:to("bfloat16")), model:encode(x), 0.05)
    assert_close(reference(batch "bfloat16"), model(batch "float32"), 0.05)
  end)

  it("a write to a table's tensor leaves its other elements exact", function()
    local rows = dt.full({ 2, 4 }, 1 + 2 ^ -12)
    halved(Coder()):remember(dt.full({ 1, 4 }, 3), { rows = rows, count = 0 })
    assert.same({ 3, 1 + 2 ^ -12 }, { rows[{ 0, 0 }]:item(), rows[{ 1, 0 }]:item() })
  end)

  it("a method that is given no tensor sees the stored parameters", function()
    local model = halved(Coder())
    assert.equal(model:parameters()[1], model:stored())
  end)

  it("a method may load weights at full precision, but not write to the cast ones", function()
    local Loader = Coder:extend("Loader")
    function Loader:load(tensors) self:load_state_dict(tensors, { strict = false }) end
    function Loader:overwrite(value) dt.no_grad(dt.copy_, self.basis, value) end
    local model, basis = halved(Loader()), dt.randn { 4, 4 }
    model:load { basis = basis }
    expect.failure(function() model:overwrite(basis * 2) end, "outside methods that are given tensors")
    assert_close(basis, model.basis, 0)
  end)

  it("the module's own calls of its methods are left alone, also when recomputed", function()
    local Inner = Coder:extend("Inner")
    function Inner:forward(input)
      return dt.recompute(function(h)
        local found = self:describe(dt.ones { 1 })
        if found ~= "float32 plain" then error("the argument became " .. found) end
        return self:encode(h):tanh()
      end, input)
    end
    local model = halved(Inner())
    model(x):sum():backward()
    assert.equal("float32", model.basis.grad.dtype)
    assert.same({ "bfloat16 distributed", "float32 plain" }, { model:describe(x), Inner.describe(model, x) })
  end)
end)

it("forward runs a plan's callbacks, but not the user's hooks", function()
  local layer = dt.distribute_module(nn.ReLU(), mesh, {
    input_fn = function(_, inputs, _) return dt.distribute_tensor(inputs[1] + 1, mesh) end,
    output_fn = function(_, output, _) return output:full_tensor() end,
  })
  layer:register_forward_hook(function(_, _, output) return output * 10 end)
  assert.same({ { 2 }, { 20 } }, { layer:forward(dt.ones { 1 }):tolist(), layer(dt.ones { 1 }):tolist() })
end)
