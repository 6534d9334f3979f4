local dt = require "dtlua"
local expect = require "spec.support.expect"
local sampling = require "spec.support.sampling"

local function live()
  jit.flush() -- compiled traces keep the closures of earlier tests, and so their tensors
  collectgarbage()
  return dt.memory_stats().live
end

describe("bad input", function()
  local x = dt.zeros { 2, 3 }
  local cases = {
    { function() x:add "1" end, "needs a tensor" },
    { function() x:add() end, "got nil" },
    { function() x:mul(1, { alpha = 2 }) end, 'unknown option "alpha"' },
    { function() x:squeeze(0, 1) end, "unexpected argument 1" },
    { function() x:clone { dtype = "int32" } end, 'unknown option "dtype"' },
    { function() x:sum(0, nil, { keepdim = true }) end, "unknown option" },
    { function() dt.randint(0, 4096, { 1 }, { dtype = "bfloat16" }) end, "does not fit" },
    { function() dt.logspace(0, 3, 4, { dtype = "int8" }) end, "1000 does not fit" },
    { function() x.sum() end, "got nil; was a method called with a dot in place of a colon?" },
    { function() x.sum(0) end, "with a colon" },
    { function() x.redistribute {} end, "with a colon" },
    { function() dt.nn.ReLU().parameters() end, "in place of a colon" },
    { function() dt:zeros { 2 } end, "with a dot, not a colon" },
    { function() dt.zeros({ 2 }, { dtype = dt.float64 }) end, 'dtypes are strings: write "float64"' },
    { function() dt.zeros({ 2 }, { dtype = dt.long }) end, 'write "int64"' },
    { function() x:data() end, "use x:detach()" },
    { function() x:index_add(0, x, x, { dim = 0 }) end, "write x:index_add(dim, ids, source)" },
    { function() dt.zeros({ 2 }, { placements = { dt.Shard(1) } }) end, "dims count from 0" },
    { function() dt.add(1, 2) end, "needs a tensor" },
    { function() x:matmul { 1 } end, "dt.tensor" },
    { function() x:matmul(x) end, "[2, 3] and [2, 3]" },
    { function() x:add(dt.zeros { 2 }) end, "do not broadcast" },
    { function() x:add(dt.zeros({ 3 }, { mesh = dt.mesh() })) end, "distribute_tensor" },
    { function() x:sum(2) end, "out of range (-2 to 1); dims count from 0" },
    { function() x:sum(2 ^ 32) end, "out of range" },
    { function() x:sum(0.5) end, "whole number" },
    { function() x:sum { 0, -2 } end, "twice" },
    { function() x:sum(0, { keepdims = true }) end, 'did you mean "keepdim"' },
    { function() x:transpose(0, 5) end, "out of range" },
    { function() x:permute { 0, 0 } end, "once" },
    { function() x:reshape { 4, -1 } end, "cannot reshape" },
    { function() x:reshape { 2 ^ 40, 2 ^ 40 } end, "cannot reshape" },
    { function() x:expand { 2 ^ 40, 2 ^ 40, 2, 3 } end, "overflows" },
    { function() x:slice(0, 0, 1, 0) end, "step" },
    { function() x:split({ 1, 1 }, 1) end, "do not cut" },
    { function() x:to "float" end, "not a dtype" },
    { function() x:item() end, "one element" },
    { function() x:to("int32"):add_(0.5) end, "does not fit" },
    { function() x:to("uint8"):clamp(0, 300) end, "300 does not fit uint8" },
    { function() x:to("int32"):remainder(0) end, "zero" },
    { function() x:to("int32"):mean() end, "floating-point" },
    { function() x:slice(0, 0, 0):max() end, "empty" },
    { function() x[2] = 1 end, "out of range" },
    { function() x[{ 0, 0, 0 }] = 1 end, "too many" },
    { function() x[0] = dt.zeros { 2 } end, "does not broadcast" },
    { function() x[x] = 1 end, "ids must be integers" },
    { function() x.shape = { 6 } end, "cannot set" },
    { function() print(x.shape[0]) end, "x:size(0)" },
    { function() print(x.shap) end, 'did you mean "shape"' },
    { function() print(x < 1) end, "x:lt(y)" },
    { function() dt.zeros { -1 } end, "negative" },
    { function() dt.zeros { 2 ^ 31, 2 ^ 31, 4 } end, "overflows" },
    { function() dt.zeros { 1e300 } end, "too large" },
    { function() dt.zeros { 0 / 0 } end, "whole number" },
    { function() dt.zeros { 2 ^ 50 } end, "memory" },
    { function() dt.zeros { 1, 1, 1, 1, 1, 1, 1, 1, 1 } end, "at most 8" },
    { function() dt.zeros(2, 3) end, "trailing table" },
    { function() dt.zeros({ 1 }, { dtpye = "int8" }) end, 'did you mean "dtype"' },
    { function() dt.full({ 1 }, 200, { dtype = "int8" }) end, "does not fit" },
    { function() dt.tensor { { 1, 2 }, { 3 } } end, "ragged" },
    { function() dt.tensor { 1, "2" } end, "needs a number" },
    { function() dt.arange(0, 1, 0) end, "never" },
    { function() dt.rand({ 1 }, { dtype = "int32" }) end, "randint" },
    { function() dt.cat {} end, "needs 1 tensor" },
  }

  it("is an error at the user's line that says what is wrong", function()
    for _, case in ipairs(cases) do
      expect.failure(unpack(case))
      local line = debug.getinfo(case[1], "S").linedefined
      assert.matches(("tensor_spec.lua:%d: "):format(line), select(2, pcall(case[1])), 1, true)
    end
    assert.same({ { 0, 0, 0 }, { 0, 0, 0 } }, x:tolist())
  end)

  it("names the op that was called and never crashes it, whatever the arguments", function()
    local freed = dt.ones { 2 }
    freed:free()
    local junk = {
      x, x:to "int64", x:to "bool", x:to "complex64", dt.tensor(1), dt.zeros { 0, 3 }, dt.ones { 1, 1, 2, 3 }, freed,
      dt.ones({ 2, 3 }, { placements = { dt.Shard(1) } }), dt.ones({ 3 }, { placements = { dt.Partial() } }),
      0, 1, -1, 3, 0.5, 2 ^ 53, -2 ^ 53, 0 / 0, true, "float16", {}, { 0 }, { 1, -1 }, { 2 ^ 53, 0 }, { x, x },
      { dt.Shard(0) }, dt.mesh(), type,
    }
    local seed = 1
    local function any(count)
      seed = seed * 16807 % 2147483647
      return junk[seed % count + 1]
    end
    local skipped = { print = true, visualize_sharding = true, scope = true, free = true, manual_seed = true }
    local names = {}
    for name, fn in pairs(dt) do
      names[#names + 1] = type(fn) == "function" and not skipped[name] and name or nil
    end
    table.sort(names)
    for _, name in ipairs(names) do
      for _ = 1, sampling.count(80, 300) do
        local ok, message = pcall(dt.scope, function()
          local arguments = { any(#junk + 10) or any(10), any(#junk + 5), any(2 * #junk), any(4 * #junk) }
          dt[name](unpack(arguments, 1, 4))
        end)
        pcall(dt.synchronize) -- a GPU reports bad data late, which the next op must not be blamed for
        local named = not ok and message:find "was freed" and "[%w_]+" or name -- it may be a field that tells
        assert(ok or message:find("tensor_spec.lua:%d+: " .. named .. ": "), name .. ": " .. tostring(message))
      end
    end
  end)
end)

describe("a freed tensor", function()
  it("is an error to use, even after its slot is reused", function()
    local x = dt.ones { 2 }
    local view = x[0]
    x:free()
    local other = dt.zeros { 2 }
    expect.failure(function() x:add(other) end, "freed")
    expect.failure(function() print(x.shape) end, "freed")
    expect.failure(function() x:free() end, "freed")
    assert.equal("tensor(freed)", tostring(x))
    assert.equal(1, view:item())
  end)
end)

describe("a scope", function()
  it("frees what it made, also after an error", function()
    local before, inner = live(), nil
    assert.has_error(function()
      dt.scope(function()
        inner = dt.ones { 1000 }
        error("stop", 0)
      end)
    end, "stop")
    assert.equal(before, dt.memory_stats().live)
    expect.failure(function() inner:sum() end, "dt.scope")
  end)

  it("passes what it returns to the enclosing scope, and leaves what is kept", function()
    local direct, nested, kept
    dt.scope(function()
      local outer = dt.ones { 1 }
      direct, nested = dt.scope(function(n)
        kept = dt.keep(outer + 3)
        local cyclic = { deep = { outer + n } }
        cyclic.self = cyclic
        return outer + 1, cyclic
      end, 2)
      assert.same({ 1, 2, 3 }, { outer:item(), direct:item(), nested.deep[1]:item() })
    end)
    expect.failure(function() direct:item() end, "freed")
    expect.failure(function() nested.deep[1]:item() end, "freed")
    assert.equal(4, kept:item())
  end)
end)

describe("an unreachable tensor", function()
  it("is freed by a collection, and a reachable one is not", function()
    local before, held = live(), {}
    for i = 1, 50000 do
      held[i % 100 + 1] = dt.full({ 4 }, i) + 0
    end
    assert.equal(before + 100 * 16, live())
    assert.same({ 50000, 49901 }, { held[1][0]:item(), held[2][0]:item() })
  end)
end)

describe("the caches of specs and decisions", function()
  it("can be emptied under tensors that still use them #cpu", function()
    local x = dt.arange(0, 20000, { placements = { dt.Shard(0) } })
    for length = 1, 20000, 1 do
      dt.scope(function() assert(x:slice(0, 0, length):max():item() == length - 1) end)
    end
    assert.equal(19999, x:max():item())
  end)
end)

describe("tostring", function()
  it("shows a plain tensor's values, shortened if there are many, and a distributed one's layout", function()
    assert.equal("tensor([[1, 2.5],\n        [3, 4]], shape=[2, 2], dtype=float32)",
      tostring(dt.tensor { { 1, 2.5 }, { 3, 4 } }))
    assert.equal("tensor([0, 1, 2, ..., 1997, 1998, 1999], shape=[2000], dtype=int64)", tostring(dt.arange(0, 2000)))
    assert.equal("dtensor(shape=[2], dtype=bool, placements=[Shard(0)], mesh(1))",
      tostring(dt.tensor({ true, false }, { placements = { dt.Shard(0) } })))
  end)
end)
