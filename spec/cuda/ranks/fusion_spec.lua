-- What CUDA fuses, and in how many launches. spec/ranks/fusion_spec.lua has what holds on every device.

local dt = require "dtlua"
local emulated = require "spec.cuda.emulated"
local fusion = require "spec.support.fusion"

local check, kernels = fusion.check, fusion.kernels
local DTYPES = {"float32", "bfloat16", "float16"}

local function noise(shape, dtype) return dt.randn(shape, {dtype = dtype}) end

local function several(count, shape)
  local tensors = {}
  for i = 1, count do tensors[i] = noise(shape) end
  return tensors
end

local function total(sum, ...)
  for _, term in ipairs {...} do sum = sum + term end
  return sum
end

--- Of a first replay, which uses no graph.
local function launches(fn, inputs, options)
  local program = dt.capture(fn, options)
  program(unpack(inputs))
  return emulated.during({"launches"}, function() program(unpack(inputs)) end).launches
end

describe("fusion on CUDA", function()
  before_each(function() dt.manual_seed(7) end)

  it("takes one launch for a chain #emulated", function()
    local function chain(x, bias)
      for _ = 1, 5 do x = (x + bias) * 0.5 end
      return x
    end
    for _, width in ipairs {64, 7} do
      local inputs = {noise({3, width}, "bfloat16"), noise({width}, "bfloat16")}
      assert.same({1, 10}, {launches(chain, inputs), launches(chain, inputs, {fuse = false})})
    end
  end)

  -- Rows of 16 take packs of 8 halves, rows of 12 packs of 4, and rows of 7 the general kernel.
  it("gives eager's bits with packs of each width, and without", function()
    for _, width in ipairs {16, 12, 7} do
      for _, dtype in ipairs(DTYPES) do
        local program = check(function(x, row, column, mask)
          local y = (x * row - column):tanh()
          return y, x:copy_(dt.where(mask, y, 0.3):clamp(-0.5, 0.7) / 3):gt(row)
        end, {noise({70, width}, dtype), noise({width}, dtype), noise({70, 1}, dtype), noise({70, width}):gt(0)},
          dtype .. " " .. width)
        assert.matches("^fused%(mul, sub, tanh, where, clamp, div%)", kernels(program))
      end
    end
  end)

  it("mixes dtypes, and reads and writes at any address and stride", function()
    for _, first in ipairs {0, 1, 4} do
      local program = check(function(x, half, scale, other)
        x, half = x:slice(1, first, first + 16), half:slice(1, first, first + 16)
        return half:mul_(scale):add_(x):to("float16"), (other:t() + half:gt(0)):exp()
      end, {noise {5, 24}, noise({5, 24}, "bfloat16"), noise {}, noise {16, 5}}, "from " .. first)
      assert.equal("fused(mul, add, to, gt, add, exp)", kernels(program))
    end
  end)

  it("cuts a chain at 8 inputs, 12 values or 4 kinds of strides", function()
    assert.equal("fused(add, add, add, add, add, add, add); add", kernels(check(total, several(9, {4, 8}))))
    local program = check(function(...)
      local squares = {}
      for i, x in ipairs {...} do squares[i] = x * x end
      return total(unpack(squares))
    end, several(7, {4, 8}))
    assert.equal("fused(mul, mul, mul, mul, mul, mul, add, add, add, add, add); fused(mul, add)", kernels(program))
    local inputs = {noise {2, 3, 8}, noise {8}, noise {3, 1}, noise {2, 1, 1}, noise {2, 1, 8}}
    assert.equal("fused(add, add, add); add", kernels(check(total, inputs)))
  end)

  it("leaves apart a large chain that cannot use packs", function()
    for length, expected in pairs {[2 ^ 19 + 8] = "fused(add, mul)", [2 ^ 19 + 1] = "add; mul"} do
      local program = dt.capture(function(x) return (x + 1) * 2 end)
      program(dt.zeros({length}, {dtype = "bfloat16"}))
      assert.equal(expected, kernels(program))
    end
  end)

  local function layer(x, w, bias, residual)
    return (dt.linear(x, w, bias):gelu() * bias):add_(residual)
  end

  local function layer_inputs(rows, dtype)
    return {noise({1, rows, 40}, dtype), noise({37, 40}, dtype), noise({37}, dtype), noise({1, rows, 37}, dtype)}
  end

  it("gives the product of one row an epilogue", function()
    for _, dtype in ipairs(DTYPES) do
      assert.equal("fused(linear, gelu, mul, add)", kernels(check(layer, layer_inputs(1, dtype), dtype)))
      local program = check(function(x, w, heads, scale)
        heads:add_(x:matmul(w:t()):reshape {3, 4} * scale)
      end, {noise({40}, dtype), noise({12, 40}, dtype), noise({3, 4}, dtype), noise {3, 1}}, dtype)
      assert.equal("fused(matmul, mul, add)", kernels(program))
    end
  end)

  it("takes one launch for that #emulated", function()
    assert.equal(1, launches(layer, layer_inputs(1, "bfloat16")))
  end)

  it("gives none to a product by cuBLAS, or of float64", function()
    assert.equal("linear; fused(gelu, mul, add)", kernels(check(layer, layer_inputs(2))))
    assert.equal("linear; gelu; mul; add", kernels(check(layer, layer_inputs(1, "float64"))))
    local program = check(function(x, w) return x:matmul(w):relu() end, {noise {1, 8}, noise {8, 8}})
    assert.equal("matmul; relu", kernels(program))
  end)

  it("gives none to a product with a weight of over 16 MiB", function()
    local program = dt.capture(function(x, w) return dt.linear(x, w):relu() end)
    program(dt.zeros {1, 4096}, dt.zeros({1, 4096}):expand {1025, 4096})
    assert.equal("linear; relu", kernels(program))
  end)

  it("adds a residual in a norm's kernel, whether the sum is kept, dropped or in place", function()
    for i, shape in ipairs {{5, 16}, {2, 3, 7}, {1, 8208}} do
      local dtype = DTYPES[i]
      local program = check(function(x, y, weight)
        local sum = x + y
        return sum, sum:rms_norm(weight), (x + y):layer_norm(weight, weight), x:add_(y):rms_norm()
      end, {noise(shape, dtype), noise(shape, dtype), noise({shape[#shape]}, DTYPES[i == 3 and 1 or i])}, dtype)
      assert.equal("fused(add, rms_norm); fused(add, layer_norm); fused(add, rms_norm)", kernels(program))
    end
  end)

  it("takes one launch for that too #emulated", function()
    assert.equal(1, launches(function(x, y) return (x + y):rms_norm() end, several(2, {3, 16})))
  end)

  it("gives a norm no other prologue", function()
    local program = check(function(x, row, half)
      return (x + row):rms_norm(), (x + half):rms_norm(), (x * x):rms_norm(), (x + 1):rms_norm()
    end, {noise {3, 16}, noise {16}, noise({3, 16}, "bfloat16")})
    assert.not_matches("fused", kernels(program))
  end)

  it("runs fused kernels in a graph #emulated", function()
    local w = noise {16, 16}
    local function step(x)
      for _ = 1, 2 do x = ((dt.linear(x, w):tanh() + x):rms_norm() * 0.5):sin() end
      return x
    end
    local program, counts = dt.capture(step), nil
    for _ = 1, 4 do
      local x, found = noise {1, 16}, nil
      counts = emulated.during({"launches", "cudaGraphLaunch"}, function() found = program(x) end)
      assert.same(step(x):tolist(), found:tolist())
    end
    assert.same({launches = 0, cudaGraphLaunch = 1}, counts)
  end)
end)
