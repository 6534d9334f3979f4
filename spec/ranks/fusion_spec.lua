-- Fusion in captured programs. It must give the bits of an eager call, in fewer kernels and less memory.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local ffi = require "ffi"
local fusion = require "spec.support.fusion"
local sampling = require "spec.support.sampling"

local S, R = dt.Shard, dt.Replicate()
local check, kernels = fusion.check, fusion.kernels
local size = dt.world_size()
local on_cpu = dt.default_device() == "cpu"

local function noise(shape, dtype, placement)
  return dt.randn(shape, {dtype = dtype, placements = {placement or S(0)}})
end

local function temporary_bytes(program)
  return tonumber(program:describe():match("take (%d+) bytes") or 0)
end

describe("fusion", function()
  local rows, width = 3 * size, on_cpu and 70 or 80 -- CUDA's fast kernel needs whole vectors
  before_each(function() dt.manual_seed(7) end)

  local function case(name, expected, fn)
    it(name, function()
      for _, dtype in ipairs {"float32", "bfloat16", "float64"} do
        local x, y = noise({rows, width}, dtype), noise({rows, width}, dtype)
        local w, bias = noise({width, width}, dtype, R), noise({width}, dtype, R)
        local program = check(function(...) return fn(...) end, {x, y, w, bias}, dtype)
        if dtype == "float64" and not on_cpu then
          assert.not_matches("fused", kernels(program))
        elseif expected then
          assert.equal(expected, kernels(program))
        end
      end
    end)
  end

  -- CUDA fuses less into its other kernels: see spec/cuda/ranks/fusion_spec.lua.
  local function beside(name, expected, fn) case(name, on_cpu and expected, fn) end

  case("joins a chain with constants and broadcasts", "fused(mul, add, relu, pow, sub)",
    function(x, y, _, bias) return (x * 2 + bias):relu() ^ 2 - y end)
  case("joins branches that meet", "fused(exp, mul, add, gt, where)", function(x, y)
    local e = x:exp()
    local twice, more = e * 2, e + 1
    return dt.where(y:gt(0), twice, more)
  end)
  case("stores the values that are needed later", "fused(add, tanh, mul)", function(x, y)
    local sum = x + y
    return sum, sum:tanh() * x
  end)
  case("joins an optimizer's updates in place", "fused(mul, mul, add, abs, sqrt, div, sub)",
    function(weights, first, _, grad)
      first:mul_(0.9):add_(weights * grad)
      weights:sub_(first / weights:abs():sqrt())
    end)
  it("puts a kernel off past a collective", function()
    local program = check(function(x) return x:exp() * x:max(0) end, {noise({rows, 5})})
    assert.matches("; fused%(exp, mul%)$", kernels(program))
  end)
  case("looks through a reshape", "fused(add, exp)", function(x, y) return (x + y):reshape({rows, -1, 10}):exp() end)
  case("keeps a transposed read apart from its writer", "add; mul", function(_, _, w)
    local more = w + 1
    return more * more:t()
  end)
  case("keeps a shifted read apart from a write in place", "mul; add", function(x)
    x:slice(1, 1, width):mul_(2)
    return x:slice(1, 0, width - 1) + 1
  end)
  case("does not put a kernel off past a write to its input", nil, function(x, y, w)
    local before = x * 2
    x:copy_(y:matmul(w))
    return before + x
  end)

  beside("gives a product an epilogue", "fused(linear, gelu, add)",
    function(x, y, w, bias) return dt.linear(x, w, bias):gelu() + y end)
  case("lets a product store its own result", "matmul; fused(relu, add)", function(x, y, w)
    local product = x:matmul(w)
    return product, product:relu() + y
  end)
  case("keeps a product apart from writes to its operand", "matmul; add",
    function(x, _, w) x:add_(x:matmul(w)) end)
  case("gives a norm a prologue", "fused(add, rms_norm)", function(x, y, _, bias)
    local sum = x + y
    return sum, sum:rms_norm(bias)
  end)
  beside("gives a norm an epilogue", "fused(layer_norm, silu, mul)",
    function(x, y) return x:layer_norm():silu() * y end)
  beside("gives softmax a prologue", "fused(mul, add, whole_softmax)",
    function(x, y) return (x * 0.125 + y):softmax(-1) end)
  beside("gives a reduction a prologue", "fused(sub, abs, max)", function(x, y) return (x - y):abs():max(1) end)

  it("gives a quantized product an epilogue", function()
    local codes, scales = dt.quantize(noise({96, 64}, nil, R), "int4")
    for _, count in ipairs {1, 70} do
      for _, dtype in ipairs {"float32", "bfloat16"} do
        local program = check(function(x, y) return y:swiglu(dt.quantized_linear(x, codes, scales)) end,
          {noise({count, 64}, dtype, R), noise({count, 96}, dtype, R)})
        if on_cpu then assert.equal("fused(tiled_product, swiglu)", kernels(program)) end
      end
    end
  end)

  it("rounds each cast", function()
    local program = check(function(x, ids)
      return (x:to("bfloat16") * ids):to("float32") + x:to("bool"):to("float16"), (x * 3):to("float16")
    end, {noise({rows, width}):relu(), (noise({rows, width}) * 300):to("int64")})
    assert.matches("fused%(to, mul, to, to, to, add%)", kernels(program))
  end)

  it("works on tensors that span many blocks, tiles and threads", function()
    local x, w = noise({2, 300, 530}, nil, S(1)), noise({530, 530}, nil, R)
    check(function(a, b)
      return (a * a):sum(), (a + 1):abs():mean({0, 1}), (a:matmul(b) * b[0]):tanh(), (a - 1):layer_norm(),
        a:slice(2, 0, 7):exp() * 2
    end, {x, w})
  end)

  it("works on many short rows", function()
    local x, y = noise({700 * size, 2, 5}), noise({700 * size, 1, 5})
    local program = check(function(a, b)
      a:slice(2, 1, 4):mul_(3):add_(b:slice(2, 0, 3))
      return (a * b + 1):softmax(-1), a:rms_norm() - b
    end, {x, y})
    if on_cpu then
      assert.equal("fused(mul, add); fused(mul, add, whole_softmax); fused(rms_norm, sub)", kernels(program))
    end
  end)

  it("keeps a long chain out of a kernel with too few parts for the threads", function()
    if size > 1 or not on_cpu then return end
    for _, sample in ipairs {
      {{1, 40000}, "softmax", 1, "tanh; whole_softmax"}, {{8, 20000}, "softmax", 1, "fused(tanh, whole_softmax)"},
      {{1, 40000}, "sum", 1, "tanh; sum"}, {{1, 2 ^ 20 + 5}, "sum", 1, "fused(tanh, sum)"},
      {{40, 70}, "sum", 0, "tanh; sum"}, {{40, 300}, "sum", 0, "fused(tanh, sum)"},
      {{4100, 257}, "sum", 0, "fused(tanh, sum)"},
    } do
      local shape, op, dim, expected = unpack(sample)
      assert.equal(expected, kernels(check(function(x) return dt[op](x:tanh(), dim) end, {noise(shape)})))
    end
  end)

  it("is described as a write to the tensor that it changes", function()
    local program = check(function(x, y) x:add_(y * 2) end, {noise({rows, width}), noise({rows, width})})
    assert.matches("%0 <- fused(mul, add) %1", program:describe(), 1, true)
  end)

  it("raises no peak under FSDP, whose parameters come and go", function()
    if size > 2 or not on_cpu then return end
    local Block = dt.nn.Module:extend "Block"
    function Block:init(residual) self.linear, self.residual = dt.nn.Linear(128, 128), residual end
    function Block:forward(x) return self.residual and self.linear(x:rms_norm()):gelu() + x or self.linear(x:relu()) end
    local function peak(batch, fuse)
      local model = dt.fully_shard(dt.nn.Sequential {Block(batch > 4), Block(batch > 4), Block(batch > 4)})
      local program = dt.capture(function(x) model(x):square():mean():backward() end, {fuse = fuse})
      program(noise({batch, 128}))
      assert.equal(fuse, kernels(program):find("fused") ~= nil)
      return temporary_bytes(program)
    end
    for _, batch in ipairs {4, 40, 128} do assert.is_true(peak(batch, true) <= peak(batch, false), batch) end
  end)

  it("writes results that are too large for the caches", function()
    if size > 1 or not on_cpu then return end
    local x = dt.arange(0, 2 ^ 22 + 77, {dtype = "float32"})
    local program = dt.capture(function(a)
      local half = a * 0.5
      return half, (half - 3):abs() + a
    end)
    program(x)
    local half, sum = program(x)
    assert.equal("fused(mul, sub, abs, add)", kernels(program))
    assert.is_true(half:eq(x * 0.5):logical_and(sum:eq((x * 0.5 - 3):abs() + x)):all():item())
  end)

  it("gives eager's infinities, zeros and NaN", function()
    local special = {0, -0, 1, -1, 1 / 0, -1 / 0, 0 / 0, 1e-40}
    special[2] = 1 / special[6]
    for _, dtype in ipairs {"float32", "bfloat16"} do
      local column = dt.tensor(special, {dtype = dtype}):reshape({8, 1}):expand({8, 8}):contiguous()
      for _, op in ipairs {"add", "sub", "mul", "div", "maximum", "minimum"} do
        check(function(a, b)
          return dt[op](-a, b), dt[op](b, -a), dt[op](a:abs(), 0), dt[op](0, a:relu()), dt[op](a, b):sqrt()
        end, {column, column:t():contiguous()}, op)
      end
    end
  end)

  it("takes no memory for what a chain passes on, and can be turned off", function()
    local function chain(x)
      for _ = 1, 5 do x = (x + 1) * 0.5 end
      return x
    end
    local x = noise({rows, 64})
    local apart = dt.capture(chain, {fuse = false})
    apart(x)
    assert.equal(0, temporary_bytes(check(chain, {x})))
    assert.equal(2 * 3 * 64 * 4, temporary_bytes(apart))
    assert.equal(("add; mul; "):rep(5):sub(1, -3), kernels(apart))
  end)

  it("cuts chains that need too many steps, arrays or registers", function()
    local inputs = {}
    for i = 1, 20 do inputs[i] = noise({rows, 5}) end
    check(function(...)
      local terms, total = {}, 0
      for i, x in ipairs {...} do terms[i] = (x + i) * (1 / i) end
      for i = #terms, 1, -1 do total = terms[i] - total end
      for _ = 1, 70 do total = total:sin() end
      return total
    end, inputs)
  end)

  it("fuses backward", function()
    local function gradient(x, y)
      local leaf = x:detach():requires_grad_()
      ;(leaf:sigmoid() * y):tanh():sum():backward()
      return leaf.grad
    end
    local listed = kernels(check(gradient, {noise({rows, width}), noise({rows, width})}))
    assert.matches("fused%(mul, sub, mul, mul, sub, mul, mul%)", listed)
  end)

  it("sees a write through other code's memory #cpu", function()
    local memory = ffi.new("float[4]")
    local function over(offset) return dt.from_pointer(memory + offset, {3}) end
    local program = dt.capture(function(a, b) return a:add_(1) + b end)
    program(dt.zeros({3}, {device = "cpu"}), dt.zeros({3}, {device = "cpu"}))
    for call = 1, 3 do
      assert.same({2 * call, 2 * call, call}, program(over(0), over(1)):tolist())
    end
  end)

  -- Each takes two values of one shape, and a matrix.
  local STEPS = {
    function(a, b) return a + b end,
    function(a, b) return a * b end,
    function(a, b) return a:maximum(b) end,
    function(a) return a:tanh() end,
    function(a) return 1.5 - a end,
    function(a) return a:clamp(-1) ^ 2 end,
    function(a, b) return a:masked_fill(b:lt(0), 3) end,
    function(a, _, w) return a * w[0] end,
    function(a) return a:to("bfloat16"):to(a.dtype) end,
    function(a, b) return a:sub_(b) end,
    function(a) return a:mul_(0.75) end,
    function(a, b) return a:copy_(b:neg()) end,
    function(a) a:slice(1, 2, 66):relu_() return a end,
    function(a) return a:reshape({rows, 2, -1}):sin():reshape(a.shape) end,
    function(a, _, w) return a:matmul(w) * 0.1 end,
    function(a) return a:rms_norm() end,
    function(a) return a:softmax(-1) end,
    function(a, b) return a:mean(1, {keepdim = true}) + b end,
    function(a, b) return a:max(0, {keepdim = true}) - b end,
  }

  it("gives eager's bits in random programs", function()
    local draw = arrays.generator("fusion")
    for number = 1, sampling.count(40, 3000) do
      local script, dtype = {}, ({"float32", "bfloat16", "float64"})[number % 3 + 1]
      for i = 1, draw(2, 24) do
        script[i] = {draw(1, #STEPS), math.max(1, i + 2 - draw(1, 3)), draw(1, i + 1)}
      end
      local kept = draw(1, #script + 2)
      dt.scope(check, function(x, y, w)
        local values = {x, y}
        for i, step in ipairs(script) do values[i + 2] = STEPS[step[1]](values[step[2]], values[step[3]], w) end
        return values[#values], values[kept]
      end, {noise({rows, width}, dtype), noise({rows, width}, dtype), noise({width, width}, dtype, R)},
        "program " .. number)
    end
  end)
end)
