-- That LuaJIT compiles the library's hot paths whole. Its interpreter is several times slower at FFI calls.

local dt = require "dtlua"
local util = require "jit.util"
local vmdef = require "jit.vmdef"

local S, R = dt.Shard, dt.Replicate()
local nn = dt.nn

-- With hotloop=1, recording starts before the first round, so no other trace can come first.
local LOOP = [[
  local work, rounds = ..., 0
  jit.on()
  while rounds < 20 do
    work()
    rounds = rounds + 1
  end
  jit.off()
]]

---Calls `work` in a new loop, and tells how the trace of that loop ended.
---@return string outcome "loop" if it holds the whole round
local function compile(work)
  local loop, outcome = assert(loadstring(LOOP)), nil
  local function watch(event, trace, fn, pc, code, detail)
    if event == "abort" and not outcome then
      local reason = tostring(vmdef.traceerr[code] or code):gsub("%%[ds]", tostring(detail))
      outcome = ("aborted at %s: %s"):format(util.funcinfo(fn, pc).loc or "a built-in", reason)
    elseif event == "stop" and not outcome then
      outcome = util.traceinfo(trace).linktype
    end
  end

  -- First calls fill caches, and collections free tensors, by rare paths that need not be compiled.
  jit.off()
  work()
  work()
  collectgarbage()
  collectgarbage "stop"
  dt.empty {0}
  jit.flush()
  jit.opt.start "hotloop=1"
  jit.attach(watch, "trace")
  local ok, failure = pcall(loop, work)
  jit.off()
  jit.attach(watch)
  jit.opt.start "hotloop=56"
  jit.flush()
  jit.on()
  collectgarbage "restart"
  assert(ok, failure)
  return outcome
end

local function spread(shape, placement, requires_grad)
  return dt.randn(shape, {mesh = dt.mesh(), placements = {placement}, requires_grad = requires_grad})
end

local OPS = {
  {"tensor operands", function(x, y) return x + y end},
  {"number operands", function(x) return 2 * x - 0.5 end},
  {"a unary op", function(x) return x:relu() end},
  {"an op with options", function(x) return x:gelu {approximate = "tanh"} end},
  {"where", function(x, y) return dt.where(x:gt(0), x, y) end},
  {"matmul", function(x, _, weight) return x:matmul(weight) end},
  {"linear", function(x, _, weight) return dt.linear(x, weight) end},
  {"softmax", function(x) return x:softmax(1) end},
  {"a whole reduction", function(x) return x:sum() end},
  {"a reduction over dims", function(x) return x:mean({0, 1}, {keepdim = true}) end},
  {"reshape", function(x) return x:reshape {x:size(0), 2, -1} end},
  {"transpose", function(x) return x:transpose(0, 1) end},
  {"slice", function(x) return x:slice(1, 2, 5) end},
  {"chunk", function(x) return x:chunk(3, 1) end},
  {"cat", function(x, y) return dt.cat({x, y}, 1) end},
  {"an index", function(x) return x[1] end},
  {"an index of ranges", function(x) return x[{{}, {1, 3}}] end},
  {"redistribute", function(x) return x:redistribute {R} end},
  {"metadata", function(x) return x.shape, x.dtype, x.mesh, x.placements, x.requires_grad end},
}

describe("a hot loop compiles whole #cpu", function()
  for _, case in ipairs(OPS) do
    local name, op = case[1], case[2]
    it("with " .. name .. ": plainly, with gradients, and in a scope", function()
      for _, requires_grad in ipairs {false, true} do
        local x, y, weight = spread({8, 8}, S(0), requires_grad), spread({8, 8}, S(0)), spread({8, 8}, R)
        local function work()
          op(x, y, weight)
        end
        assert.equal("loop", compile(work))
        assert.equal("loop", dt.scope(compile, work))
      end
    end)
  end

  it("with writes", function()
    local x, y = spread({8, 8}, S(0)), spread({8, 2}, S(0))
    assert.equal("loop", compile(function() x:mul_(1) end))
    assert.equal("loop", compile(function() x[{{}, {1, 3}}] = y end))
  end)

  it("with a scope or no_grad in each round", function()
    local x = spread({8, 8}, S(0), true)
    local function step(a) return a * a + 1 end
    assert.equal("loop", compile(function() dt.scope(step, x) end))
    assert.equal("loop", compile(function() dt.no_grad(step, x) end))
  end)

  it("with a module", function()
    local x = spread({8, 8}, R)
    for _, layer in ipairs {nn.Linear(8, 8), nn.LayerNorm(8), nn.RMSNorm(8)} do
      dt.distribute_module(layer, dt.mesh())
      assert.equal("loop", compile(function() layer(x) end))
    end
  end)

  it("with the hooks of a tensor-parallel plan, given room for their constants", function()
    jit.opt.start "maxirconst=2000" -- by default such a call is split over several traces
    finally(function() jit.opt.start "maxirconst=500" end)
    local plan = {["0"] = dt.parallel.Colwise(), ["1"] = dt.parallel.Rowwise()}
    local layers = dt.parallelize(nn.Sequential {nn.Linear(8, 8), nn.Linear(8, 8)}, dt.mesh(), plan)
    local up, down, x = layers:get(0), layers:get(1), spread({8, 8}, R)
    local hidden = up(x)
    assert.equal("loop", compile(function() up(x) end))
    assert.equal("loop", compile(function() down(hidden) end))
  end)

  it("with a captured program", function()
    local x, y = spread({8, 8}, S(0)), spread({8, 8}, S(0))
    local program = dt.capture(function(a, b, scale) return (a + b) * scale, a:redistribute {R} end)
    assert.equal("loop", compile(function() program(x, y, 0.5) end))
    local settings, shift = {scale = 2, sizes = {8, 8}}, 1
    local guarded = dt.capture(function(a) return dt.add(a:reshape(settings.sizes) * settings.scale, y) + shift end)
    assert.equal("loop", compile(function() guarded(x) end))
  end)
end)
