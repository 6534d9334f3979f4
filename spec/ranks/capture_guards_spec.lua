-- A captured function gives what the plain function gives, whatever changes in Lua between calls or during them.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local places = require "dtlua.capture.places"
local warnings = require "spec.support.warnings"

local nn = dt.nn
local CALLS = 12

local function input(i)
  return dt.tensor({ i, 1 }, { placements = { dt.Replicate() } })
end

--- `build` gives a function, what to do before call i, and what else to read at the end. This makes the calls twice,
--- plain and captured, compares all that they give, and returns the number of recordings and the warnings.
local function compare(build)
  local function run(wrap)
    dt.manual_seed(1)
    math.randomseed(1)
    local fn, before, finally = build()
    local call, seen = wrap(fn), {}
    for i = 1, CALLS do
      seen[i] = call(input(i), before and before(i)):tolist()
    end
    return { seen, finally and finally() }, call
  end
  local got, program
  local text = warnings(function() got, program = run(dt.capture) end)
  assert.same((run(function(fn) return fn end)), got)
  return program.recordings, text
end

local function records(count, name, build)
  it(name, function() assert.same({ count, "" }, { compare(build) }) end)
end

local function warns(words, name, build)
  it(name, function()
    local recordings, text = compare(build)
    assert.equal(CALLS, recordings)
    assert.equal(dt.rank() == 0 and 1 or 0, select(2, text:gsub("warning", "")))
    for _, word in ipairs(dt.rank() == 0 and words or {}) do
      assert.matches(word, text, 1, true)
    end
  end)
end

local function spread(module)
  return dt.distribute_module(module, dt.mesh())
end

describe("a program records once for each value of", function()
  records(2, "an upvalue, also of a function that it calls or defines", function()
    local scale
    local function helper(x) return x * scale end
    return function(x) return dt.no_grad(function() return helper(x) end) end, function(i) scale = i % 2 end
  end)

  records(2, "a tensor's variable", function()
    local choices, chosen = { input(5), input(7) }, nil
    return function(x) return x * chosen end, function(i) chosen = choices[i % 2 + 1] end
  end)

  records(3, "a global, which may be nil", function()
    local environment = {}
    return setfenv(assert(loadstring "return ... * (gain or 5)"), environment),
      function(i) environment.gain = ({ 2, 3 })[i % 3] end
  end)

  records(2, "a variable of stripped code", function()
    local source = "local a, b = 1, 2; return function(x) return (function() return x * b + a end)() end, "
      .. "function(i) b = i % 2 end"
    return assert(loadstring(string.dump(assert(loadstring(source)), true)))()
  end)

  records(2, "a table to which entries are added", function()
    local terms = { 1 }
    return function(x)
      for _, term in ipairs(terms) do x = x + term end
      return x
    end, function(i) terms[2] = i % 2 == 0 and 10 or nil end
  end)

  records(2, "the fields that it reads, beside others that change", function()
    local state = { config = { scale = 1 }, step = 0, log = {} }
    return function(x) return x * state.config.scale end, function(i)
      state.step, state.log[i], state.config.scale, state.config.unused = i, i, i > 5 and 3 or 2, i
    end
  end)

  records(3, "an object among its arguments, and its class", function()
    local Trainer = {}
    Trainer.__index = Trainer
    function Trainer:scaled(x) return x * self.scale end
    local trainer = setmetatable({ scale = 2 }, Trainer)
    return function(x, own) return own:scaled(x) end, function(i)
      trainer.steps, trainer.scale = i, i > 3 and 5 or 2
      if i == 7 then function Trainer:scaled(x) return x + self.scale end end
      return trainer
    end
  end)

  records(2, "a table's entry under a key that the function moves and puts back", function()
    local scales, key = { 1, 2 }, 1
    local function move(to) key = to end
    return function(x)
      move(2)
      x = x * scales[key]
      move(1)
      return x
    end, function(i) scales[2] = i % 2 end
  end)

  records(2, "whether a tensor that it only looks at requires a gradient", function()
    local w = input(1)
    return function(x) return w.requires_grad and x * 2 or x end, function(i) w:requires_grad_(i > 6) end
  end)

  records(2, "whether a parameter in a list requires a gradient", function()
    local model = spread(nn.Linear(1, 1))
    return function(x)
      for _, parameter in ipairs(model:parameters()) do
        x = x * (parameter.requires_grad and 2 or 3)
      end
      return (x + 1).requires_grad and x or -x
    end, function(i) model.bias.requires_grad = i % 2 == 0 end
  end)

  records(2, "the fields that it reads through locals, loops and helpers", function()
    local trainer, helpers = { config = { scale = 1 }, data = { 1, 2 } }, {}
    function helpers.scaled(x, config) return x * config.scale end
    local function forward(own, x)
      local config, m = own.config, math
      for _ = 1, 100 do -- which the JIT compiler rewrites
        if config then x = x + m.floor(#own.data) end
      end
      return helpers.scaled(x, config)
    end
    for _ = 1, 3 do forward(trainer, 1) end
    return function(x) return forward(trainer, x) end, function(i)
      trainer.step, trainer.data[1], trainer.config.unused, trainer.config.scale = i, i, i, i % 2
    end
  end)

  records(2, "a list's length", function()
    local list = { 1 }
    return function(x) return x * #list end, function(i) list[2] = i % 2 == 0 and i or nil end
  end)

  for name, body in pairs {
    ["a closure shares"] = "local c; local function get() return c.k end; c = t; return get()",
    ["a later round of a loop reads"] = "local c, k = {k = 0}; for _ = 1, 2 do k = c.k; c = t end; return k",
    ["a chain of links leads to"] = "local c = t.first; while c.next do c = c.next end; return c.k",
    ["one of two helpers reads"] = "return (t.first and read or ignore)(t)",
    ["a helper reads that takes another's place"] = "ignore, read = read, ignore; local k = ignore(t); "
      .. "ignore, read = read, ignore; return k",
    ["a helper returns the table of"] = "return same(t).k",
    ["a helper takes among any number of arguments"] = "return second(1, t)",
  } do
    records(2, "a field that " .. name, function()
      local t = {}
      t.first = { next = { next = t } }
      local get = assert(loadstring([[
        local t = ...
        local read, ignore, same = function(c) return c.k end, function() return 0 end, function(c) return c end
        local function second(...) return select(2, ...).k end
        return function() ]] .. body .. " end"))(t)
      return function(x) return x * get() end, function(i) t.k = i % 2 end
    end)
  end

  records(2, "what a string method of the user's reads", function()
    local gain
    rawset(string, "gain", function() return gain end)
    return function(x) return x * ("x"):gain() end, function(i) gain = i % 2 end,
      function() rawset(string, "gain", nil) end
  end)

  records(3, "a tensor or table argument that it can also reach, as a key or otherwise", function()
    local special, config = input(9), {}
    local scales = { [special] = 2, [config] = 3 }
    return function(x, own) return x * (scales[own] or 1) * (own == config and 5 or 1) end,
      function(i) return i % 3 == 0 and special or i % 3 == 1 and input(i) or config end
  end)

  records(2, "whether two of its arguments are one table", function()
    return function(x, own)
      own[1].scale = 5
      return x * own[2].scale
    end, function(i)
      local first = { scale = 1 }
      return { first, i % 2 == 0 and first or { scale = 1 } }
    end
  end)

  records(2, "an FFI array", function()
    local scales = ffi.new("double[2]")
    return function(x) return x * scales[1] end, function(i) scales[1] = i % 2 end
  end)

  records(4, "what a local_map, a custom op and another program hold", function()
    local a, b, c = 1, 1, 1
    local mapped = dt.local_map(function(x) return x * a end, { out_placements = { { dt.Replicate() } } })
    local custom = dt.custom_op { forward = function(_, x) return x * b end, backward = function(_, g) return g end }
    local inner = dt.capture(function(x) return x * c end)
    return function(x) return inner(custom(mapped(x))) end,
      function(i) a, b, c = i > 2 and 2 or 1, i > 4 and 3 or 1, i > 6 and 5 or 1 end
  end)

  records(7, "a module's children, hooks, methods and the fields that it reads", function()
    local Gain = nn.Module:extend "Gain"
    function Gain:forward(x) return x * self.gain end
    local gain, shift = Gain(), 1
    gain.gain = 2
    local model = spread(nn.Sequential { nn.Linear(2, 2), gain })
    local changes = {
      function() model["0"] = spread(nn.Linear(2, 2)) end,
      function() model:append(spread(nn.Linear(2, 2))) end,
      function() gain:register_forward_hook(function(_, _, y) return y + shift end) end,
      function() shift = 4 end,
      function() gain.gain = 3 end,
      function() function Gain:forward(x) return x - self.gain end end,
    }
    return model, function(i)
      gain.step = i
      if i % 2 == 0 then changes[i / 2]() end
    end
  end)

  for name, change in pairs {
    ["a field"] = function(own) own.gain.gain = 3 end,
    ["the mode"] = function(own) own.eval(own.model) end,
    ["a hook that is removed"] = function(own) own.hook:remove() end,
    ["a parameter that is cast"] = function(own) own.model:to("float64"):to("float32") end,
    ["a field that another program assigns"] = function(own) own.assign(5) end,
  } do
    records(2, name .. ", in a model that is not touched otherwise", function()
      local Gain = nn.Module:extend "Gain"
      function Gain:forward(x) return x * self.gain * (self.training and 1 or 7) end
      local gain = Gain()
      local model = spread(nn.Sequential { nn.Linear(2, 2), gain })
      local own = { model = model, gain = gain, eval = model.eval, assign = dt.capture(function(k) gain.gain = k end) }
      own.hook = gain:register_forward_hook(function(_, _, y) return y + 1 end)
      gain.gain = 2
      own.assign(5) -- so that the next such call is a replay
      gain.gain = 2
      return model, function(i) if i == 5 then change(own) end end
    end)
  end

  it("the dtype that a quantized weight stands for", function()
    local layer = nn.quantize(nn.Embedding(4, 32), "int8", { filter = function() return true end })
    local program, ids = dt.capture(layer), dt.tensor({ 1 }, { dtype = "int64" })
    assert.same({ "float32", "float32" }, { program(ids).dtype, program(ids).dtype })
    layer:to "bfloat16"
    assert.same({ "bfloat16", 2 }, { program(ids).dtype, program.recordings })
  end)

  records(2, "a variable that changes on one rank", function()
    local own = 1
    return function(x) return dt.from_local(x:to_local() * own, nil, { dt.Partial() }):redistribute {} end,
      function(i) own = dt.rank() == 0 and i > 4 and 2 or 1 end
  end)
end)

describe("a program whose function assigns", function()
  records(3, "a counter that wraps round assigns it in replays too", function()
    local turn = 0
    return function(x)
      turn = (turn + 1) % 3
      return x * turn
    end, nil, function() return turn end
  end)

  records(2, "state at its first call replays from the third", function()
    local total, generator
    return function(x)
      total, generator = total or dt.zeros_like(x), generator or dt.generator(3)
      return total:add_(x) + dt.rand({ 2 }, { generator = generator, placements = x.placements })
    end
  end)

  records(1, "to modules and tables of its own making replays", function()
    return function(x)
      local own = nn.Dropout(0.5)
      own.p = 0.25
      return own(x)
    end
  end)

  records(2, "requires_grad assigns it in replays too", function()
    local model, seen = spread(nn.Linear(2, 2)), {}
    return function(x)
      model:requires_grad_(false)
      return x * 2
    end, function(i)
      seen[i] = model.weight.requires_grad
      model:requires_grad_(i % 2 == 0)
    end, function() return seen end
  end)

  records(2, "in a table argument assigns in the caller's table", function()
    local cache = { inner = { sum = input(0) }, stale = true }
    return function(x, own)
      own.inner.sum, own.stale = own.inner.sum + x, nil
      return x
    end, function() return cache end, function() return { cache.inner.sum:tolist(), cache.stale } end
  end)
end)

describe("a program", function()
  it("returns the tables that it was given or can reach as they are", function()
    local config = { scale = 2 }
    local program = dt.capture(function(own) return own, config, own.x.shape end)
    for i = 1, 3 do
      local x = input(i)
      local given = { x = x }
      local own, reached = program(given)
      assert.is_true(own == given and reached == config and rawequal(given.x, x))
    end
    assert.equal(1, program.recordings)
  end)

  it("does not compare a model again until that is touched", function()
    local model, read, reads = spread(nn.Sequential { nn.Linear(2, 2), nn.ReLU() }), places.structure.read, 0
    local program = dt.capture(model)
    program(input(1))
    program(input(2))
    finally(function() places.structure.read = read end)
    function places.structure.read(state)
      reads = reads + 1
      return read(state)
    end
    program(input(3))
    assert.equal(0, reads)
    model:train()
    program(input(4))
    assert.same({ 3, 1 }, { reads, program.recordings })
  end)

  it("returns a new object from each call", function()
    for _, make in ipairs {
      function() return setmetatable({}, {}) end,
      function() return { function() return input end } end,
      function() return { dt.generator(1) } end,
      function() return { nn.ReLU() } end,
    } do
      local program = dt.capture(make)
      local first, second = program(), program()
      assert.is_false(rawequal(first[1] or first, second[1] or second))
    end
  end)

  it("leaves a table argument its own tensors after an error", function()
    local x = input(1)
    local given = { x }
    expect.failure(function() dt.capture(function() error "stop" end)(given) end, "stop")
    assert.is_true(rawequal(x, given[1]))
  end)

  it("refuses a tensor argument that a module holds as a key", function()
    local w, layer = input(1), nn.Module:extend "Keyed"()
    layer.scales = { [w] = 2 }
    expect.failure(function() dt.capture(function(x) return layer.scales[x] end)(w) end, "also an argument")
  end)

  it("freezes the argument of each call", function()
    local freeze = dt.capture(function(x) x:requires_grad_(false) end)
    for i = 1, 3 do
      local w = input(i):requires_grad_()
      freeze(w)
      assert.is_false(w.requires_grad)
    end
  end)
end)

describe("a program that must record at every call stays right, and warns once of", function()
  warns({ "capture_guards_spec.lua:", '"config.rate" keeps changing', "0-d tensor" }, "a number", function()
    local config = {}
    return function(x) return x * config.rate end, function(i) config.rate = 1 / i end
  end)

  warns({ "argument 2 keeps changing" }, "an argument", function()
    return function(x, scale) return x * scale end, function(i) return i end
  end)

  warns({ 'changes "count"', "Move that out" }, "a counter", function()
    local count = 0
    return function(x)
      count = count + 1
      return count % 4 == 0 and x * 2 or x
    end, nil, function() return count end
  end)

  warns({ 'changes "Cell.hidden"', "in place" }, "a tensor that is updated by assignment", function()
    local Cell = nn.Module:extend "Cell"
    function Cell:forward(x)
      self.hidden = self.hidden + x
      return self.hidden
    end
    local cell = Cell()
    cell.hidden = input(0)
    return cell
  end)

  warns({ '"math.random"' }, "Lua's random numbers", function()
    return function(x) return x * math.random(100) end
  end)

  warns({ '"following"' }, "an iterator", function()
    local following = ("123456789012"):gmatch "."
    return function(x) return x * tonumber(following()) end
  end)

  warns({ '"os.getenv"' }, "the environment", function()
    return function(x) return x * #(os.getenv "HOME" or "") end
  end)

  warns({ 'string buffer "text"' }, "a string buffer", function()
    local text = require("string.buffer").new()
    return function(x) return x * #text end, function() text:put "a" end
  end)

  warns({ "dt.clock" }, "the clock", function()
    return function(x) return x * (dt.clock() > 0 and 1 or 2) end
  end)

  warns({ "loader:epoch" }, "a loader's epoch", function()
    local loader = dt.data.loader(dt.arange(0, 8), { batch_size = 2 })
    return function(x) return x * loader:epoch() end, function(i) loader:set_epoch(i) end
  end)

  local samples = {}
  for i = 1, 100001 do samples[i] = 1 end
  warns({ 'more than 100000 values, through "samples"' }, "a table that is too large to compare", function()
    return function(x) return x * samples[#samples] end, function(i) samples[#samples] = i end
  end)
end)
