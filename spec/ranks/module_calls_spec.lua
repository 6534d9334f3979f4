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

local Remembering = Coder:extend("Remembering")
Remembering.forward = Coder.remember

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

    it("a method that mixes nothing leaves its arguments alone, and may run on one rank", function()
      local Helped = Coder:extend("Helped")
      function Helped.same(_, value) return value end
      local model, batch = PLANS[name](Helped()), { x = x }
      if dt.rank() == 0 then
        assert.same({ "float32 plain", true }, { model:describe(x + x), rawequal(batch, model:same(batch)) })
      end
      assert_close(Coder():encode(x), model:encode(x))
    end)

    it("a method joins and overwrites plain tensors with distributed ones, but only while it runs", function()
      local Cached = Coder:extend("Cached")
      function Cached:append(input, rows)
        rows[0] = self:encode(input)[0]
        rows[1]:add_(self:encode(input)[1])
        return dt.cat({ rows, self:encode(input) }, -2)
      end
      local model, expected, rows = PLANS[name](Cached()), dt.ones { 2, 4 }, dt.ones { 2, 4 }
      assert_close(dt.no_grad(Cached.append, Cached(), x, expected), dt.no_grad(model.append, model, x, rows))
      assert.near(0, (expected - rows):abs():max():item(), 1e-5)
      expect.failure(function() model:encode(dt.ones { 5 }) end, "linear")
      expect.failure(function() x:matmul(model.basis) end, "cannot mix")
    end)

    it("tensors may be inside tables, which stay as they were", function()
      local model, inner = PLANS[name](Coder()), { shift = shift }
      local batch = { x = x, extra = { inner } }
      batch.itself = batch
      assert_close(Coder()(batch), model(batch))
      assert_close(Coder()(batch), model:forward(batch))
      assert.is_true(rawequal(batch.x, x) and batch.extra[1] == inner and rawequal(inner.shift, shift))
    end)

    it("what forward writes to a table reaches the caller", function()
      local rows = dt.zeros { 2, 4 }
      local cache = { rows = rows, count = 0, stale = true }
      PLANS[name](Remembering())(x, cache)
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
    halved(Remembering())(dt.full({ 1, 4 }, 3), { rows = rows, count = 0 })
    assert.same({ 3, 1 + 2 ^ -12 }, { rows[{ 0, 0 }]:item(), rows[{ 1, 0 }]:item() })
  end)

  it("a method sees the stored parameters", function()
    local model = halved(Coder())
    assert.equal(model:parameters()[1], model:stored(x))
  end)

  it("a method's targets keep their digits", function()
    local Scored = Coder:extend("Scored")
    function Scored:residual(input, target) return self:encode(input * 0) * 0 - target end
    assert.equal(-257, halved(Scored()):residual(x, dt.full({ 3, 4 }, 257)):max():item())
  end)

  it("a method's products run in it, also on a view of a parameter and when recomputed", function()
    local Tied = Coder:extend("Tied")
    function Tied:project(input) return input:matmul(self.basis) end
    function Tied:back(input)
      return dt.recompute(function(h)
        return self.layer(h):matmul(self.basis:transpose(0, 1)) + self.layer.bias
      end, input)
    end
    local reference, model = Tied():to("bfloat16"), halved(Tied())
    assert_close(reference:project(x:to("bfloat16")), model:project(x), 0.05)
    local expected, actual = reference:back(x:to("bfloat16")), model:back(x)
    expected:sum():backward()
    actual:sum():backward()
    assert_close(expected, actual, 0.05)
    assert_close(reference.basis.grad:to("float32"), model.basis.grad, 0.05)
  end)

  it("a method may train the stored parameters by hand, for several steps", function()
    local Trained = Coder:extend("Trained")
    function Trained:fit(input)
      for _ = 1, 2 do
        self:zero_grad()
        input:matmul(self.basis):sum():backward()
        dt.no_grad(function() self.basis:copy_(self.basis - self.basis.grad * 2 ^ -12) end)
      end
    end
    local model = halved(Trained())
    model:fit(dt.ones { 1, 4 })
    assert_close(Trained().basis - 2 ^ -11, model.basis, 1e-6)
  end)

  it("a method may load and write weights at full precision, which forward may not", function()
    local Loader = Coder:extend("Loader")
    function Loader:load(tensors) self:load_state_dict(tensors, { strict = false }) end
    function Loader:overwrite(value) dt.no_grad(dt.copy_, self.basis, value) end
    local model, basis = halved(Loader()), dt.randn { 4, 4 }
    model:load { basis = basis }
    assert_close(basis, model.basis, 0)
    model:overwrite(basis * 2)
    Loader.forward = Loader.overwrite
    expect.failure(function() model(basis) end, "write to it outside forward")
    assert_close(basis * 2, model.basis, 0)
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
