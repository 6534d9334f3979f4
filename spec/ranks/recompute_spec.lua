-- A recomputed function gives the gradients and the side effects of a plain call, whatever changes before backward.

local Reach = require "dtlua.capture.reach"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local warnings = require "spec.support.warnings"

local nn, ROWS = dt.nn, 64 * dt.world_size()

local function plainly(fn, ...) return fn(...) end

local function live_bytes()
  collectgarbage()
  return dt.memory_stats().live
end

local function new_input()
  dt.manual_seed(2)
  math.randomseed(2)
  return dt.randn({ ROWS, 4 }, { placements = { dt.Shard(0) }, requires_grad = true })
end

--- `forward(call, x)` gives an output, and a function that reads the side effects after backward. This gives the
--- bytes that recomputation saved, and its warnings.
local function compare(forward)
  local function run(call)
    local x = new_input()
    local before = live_bytes()
    local y, effects = forward(call, x)
    local held = live_bytes() - before
    y:sum():backward()
    return { x.grad:tolist(), effects and effects() }, held
  end
  local got, held
  local text = warnings(function() got, held = run(dt.recompute) end)
  local expected, plain = run(plainly)
  assert.same(expected, got)
  return plain - held, text
end

local function saves(name, forward)
  it(name, function()
    local saved, text = compare(forward)
    assert.same({ true, "" }, { saved >= 1024, text })
  end)
end

local function wave(x) return x:sin():sin():sin():sin() end

local function layer_with(forward)
  local Layer = nn.Module:extend "Layer"
  Layer.forward = forward
  local layer = Layer()
  layer:register_buffer("bias", dt.ones { 4 })
  return dt.distribute_module(layer, dt.mesh())
end

local function read_then_write(self, x)
  local y = wave(x + self.bias)
  dt.no_grad(function() self.bias:mul_(0.5):add_(y:mean(0)) end)
  return wave(y + self.bias)
end

describe("a recomputed function", function()
  saves("sees the numbers, fields and tensors that forward saw", function(call, x)
    local scale, state = 1, { shifts = { 1 } }
    local function shift(h) return h + state.shifts[#state.shifts] + state.offset end
    for i = 1, 3 do
      state.offset = dt.full({}, i)
      x = call(function(h) return wave(shift(h) * scale) end, x)
      scale, state.shifts[i + 1] = scale + 1, i / 2
    end
    return x, function() return { scale, state.shifts, state.offset:item() } end
  end)

  saves("sees which tensors required gradients, and how long a list was", function(call, x)
    local list = { dt.ones({}, { requires_grad = true }) }
    local flags = { list[1] }
    local y = call(function(h) return wave(h * (flags[1].requires_grad and 2 or 3) * #list) end, x)
    list[1]:requires_grad_(false)
    list[2] = 1
    return y, function() return list[1].requires_grad end
  end)

  saves("gets its own arguments, which may be keys", function(call, x)
    local scales = { [x] = 2 }
    return call(function(h) return wave(h * (scales[h] or 1)) end, x)
  end)

  saves("assigns once", function(call, x)
    local count, log = 0, {}
    local y = call(function(h)
      count = count + 1
      log[#log + 1] = count
      return wave(h * count)
    end, x)
    return y, function() return { count, log } end
  end)

  saves("sees the children, hooks and mode that a module had", function(call, x)
    local model = dt.distribute_module(nn.Sequential { nn.Linear(4, 4), nn.Dropout(0.5) }, dt.mesh())
    local handle = model:register_forward_hook(function(_, _, y) return wave(y) end)
    local y = call(model, x)
    handle:remove()
    model:eval()
    model["0"], model["2"] = nil, nn.Dropout(0.1)
    return y, function() return { tostring(model), model["1"].training, model(x):tolist() } end
  end)

  saves("replaces a buffer once", function(call, x)
    local layer = layer_with(function(self, h)
      local y = wave(h + self.bias)
      self.bias = self.bias + 1
      return y
    end)
    return call(layer, call(layer, x)), function() return layer.bias:tolist() end
  end)

  saves("writes a buffer once, and reads what forward read, also when nested or called again", function(call, x)
    local layer = layer_with(read_then_write)
    local y = call(layer, call(function(h) return wave(call(layer, h)) end, x))
    return y, function() return layer.bias:tolist() end
  end)

  saves("writes part of a tensor once, also through a view that is a copy", function(call, x)
    local counts = dt.zeros({ 4, 2 }, { placements = { dt.Shard(1) } })
    local flat, rows = counts:flatten(), dt.zeros({ 3, 4 }, { placements = { dt.Shard(0) } })
    local y = call(function(h)
      h = wave(h + flat:sum() + rows:sum(0))
      flat:add_(1)
      rows[1] = rows[1] + 2
      return wave(h + counts:sum(1) + rows:sum(0))
    end, x)
    return y, function() return { flat:tolist(), counts:tolist(), rows:tolist() } end
  end)

  it("writes a buffer once in each replay of a captured step", function()
    local function run(call, wrap)
      local x, layer = new_input(), layer_with(read_then_write)
      local step = wrap(function()
        x.grad = nil
        call(layer, call(layer, x)):sum():backward()
      end)
      for _ = 1, 3 do step() end
      return { x.grad:tolist(), layer.bias:tolist() }, step
    end
    local got, program = run(dt.recompute, function(fn) return dt.capture(fn, { merge = false }) end)
    assert.same({ run(plainly, function(fn) return fn end), 1 }, { got, program.recordings })
  end)

  it("refuses a tensor that it read without gradients, and that has been written since", function()
    local scale = dt.ones {}
    local y = dt.recompute(function(h) return wave(h * dt.no_grad(dt.exp, scale)) end, new_input())
    scale:add_(1)
    expect.failure(function() y:sum():backward() end, "dt.recompute needs", "changed in place")
  end)

  it("keeps its tensors, and says so, if a second run could not do the same", function()
    local random = layer_with(function(_, h) return wave(h * math.random()) end)
    for word, forward in pairs {
      ['"math.random"'] = function(call, x) return call(function(h) return random(wave(h)) end, x) end,
      ["tensor's grad"] = function(call, x)
        local w = dt.ones({}, { requires_grad = true })
        w.grad = dt.full({}, 2)
        local y = call(function(h) return wave(h * w.grad) end, x)
        w.grad = dt.full({}, 3)
        return y
      end,
      ["in place"] = function(call, x) return call(function(h) return wave(h:mul_(2)) end, x * 1) end,
    } do
      local _, text = compare(forward)
      assert.matches(dt.rank() == 0 and word or "^$", text)
    end
  end)

  it("keeps its tensors on all ranks if one of them must", function()
    local last = dt.world_size() - 1
    local _, text = compare(function(call, x)
      local model = dt.fully_shard(nn.Sequential { nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 4) }, dt.mesh())
      if dt.rank() == last then model:register_forward_hook(function() dt.clock() end) end
      return call(model, x)
    end)
    assert.matches(dt.rank() > 0 and "^$" or last > 0 and "on another rank" or "dt.clock", text)
  end)

  it("keeps its tensors on both meshes if it moves one between them", function()
    local first, last = dt.mesh({ 1 }, { ranks = { 0 } }), dt.mesh({ 1 }, { ranks = { dt.world_size() - 1 } })
    local x = dt.ones({ 2 }, { mesh = first, requires_grad = true })
    local log = dt.rank() == 0 and os.time or function() end
    warnings(function()
      dt.recompute(function(h)
        log()
        h = (h * h):redistribute(last, { dt.Replicate() })
        return h * h
      end, x):sum():backward()
    end)
    if dt.rank() == 0 then assert.same({ 4, 4 }, x.grad:to_local():tolist()) end
  end)

  it("notes only what its helpers read of a large table, and warns if that is all of it", function()
    local config = { scale = 2, words = {} }
    for i = 1, 11000 do config.words[i] = i end
    local function block(own, h) return wave(h * own.scale / #own.words) end
    local function fn(h) return block(config, h) end
    assert.is_true(#Reach.new(fn, {}, true).snapshot.entries < 20)
    local y = dt.recompute(fn, new_input())
    table.insert(config.words, 1)
    expect.failure(function() y:sum():backward() end, '"#config.words" was 11000 in forward')
    local _, text = compare(function(call, x) return call(function(h) return h * table.maxn(config.words) end, x) end)
    assert.matches(dt.rank() == 0 and 'more than 10000 values, through "config.words"' or "^$", text)
  end)

  it("notes no more for a block of a deep model than for one of a shallow model", function()
    local function count_places(depth)
      local model, weights, i = nn.Module(), {}, 2
      model.blocks = nn.ModuleList()
      for j = 1, depth do
        model.blocks:append(nn.Linear(1, 1))
        weights[j] = { scale = j }
      end
      local function block(x, j) return model.blocks:get(i)(x) * weights[i].scale * weights[j].scale end
      local reach = Reach.new(block, { [2] = 3 })
      reach:during(block, dt.ones { 1 }, 3)
      return #reach.snapshot.entries
    end
    assert.equal(count_places(4), count_places(40))
  end)
end)
