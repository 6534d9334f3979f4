-- What a checkpoint's state may hold, and how it is put back.

local checkpoints = require "spec.support.checkpoints"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local job = require "spec.support.job"

local save, load = dt.checkpoint.save, dt.checkpoint.load

local Tied = dt.nn.Module:extend("Tied")
function Tied:init()
  self.embed = dt.nn.Embedding(5, 3)
  self.head = dt.nn.Linear(3, 5)
  self.head.weight = self.embed.weight
  self:register_buffer("count", dt.randint(0, 1000, {2}))
  self:register_buffer("cache", dt.zeros({2}), {persistent = false})
end
function Tied:forward(ids) return self.head(self.embed(ids)) end

local function values_of(module)
  local values = {}
  for name, tensor in pairs(module:state_dict()) do values[name] = tensor:tolist() end
  return values
end

local function keys_of(path)
  local keys = {}
  for key in pairs(checkpoints.manifest(path).entries) do keys[#keys + 1] = key end
  table.sort(keys)
  return keys
end

local function bits(number)
  return ffi.string(ffi.new("double[1]", number), 8)
end

describe("a checkpoint's state", function()
  local root, path, count = job.temp_dir(), nil, 0
  before_each(function()
    count = count + 1
    path = ("%s/new folder %d/café"):format(root, count)
  end)

  local function refused(state, ...)
    expect.failure(function() load(path, state) end, ...)
  end

  it("keeps numbers and strings exactly", function()
    local numbers = {0.1, 1 / 3, -1 / math.huge, 5e-324, 1.7976931348623157e308, 2 ^ 53 + 2, math.huge, -math.huge}
    local bytes = {}
    for byte = 0, 255 do bytes[byte + 1] = string.char(byte) end
    local others = {table.concat(bytes), "", "\\065", true, false, 18446744073709551615ULL, -9223372036854775807LL - 1}
    save(path, {numbers = numbers, others = others, nan = 0 / 0})
    local state = {numbers = {}, others = {}, nan = 0}
    load(path, state)
    for i, number in ipairs(numbers) do assert.equal(bits(number), bits(state.numbers[i])) end
    for i, value in ipairs(others) do
      assert.same({type(value), tostring(value)}, {type(state.others[i]), tostring(state.others[i])})
    end
    assert.is_true(state.nan ~= state.nan)
  end)

  it("gives different paths different keys", function()
    local tree = {
      a = {b = 1}, ["a.b"] = 2, [1] = 3, ["1"] = 4, ["[1]"] = 5, [true] = 6, ["true"] = 7, [""] = 8, [0.5] = 9,
      ['é"]\0'] = 10, [false] = {{}},
    }
    save(path, {t = tree, __metadata__ = dt.ones({1})})
    assert.same({
      '["__metadata__"]', "t.1", "t.a.b", "t.true", 't[""]', 't["[1]"]', 't["\\195\\169\\034]\\000"]', 't["a.b"]',
      "t[0.5]", "t[1]", "t[false][1]", "t[true]",
    }, keys_of(path))
    local state = {t = {}, __metadata__ = dt.zeros({1})}
    load(path, state)
    assert.same(tree, state.t)
    assert.equal(1, state.__metadata__:item())
  end)

  it("refuses what it cannot store, by key", function()
    local cycle, deep, freed = {a = {}}, {}, dt.ones({1})
    cycle.a.b = cycle.a
    for _ = 1, 33 do deep = {deep} end
    freed:free()
    for _, case in ipairs {
      {cycle, "a.b is a again"}, {deep, "nested over 32 deep"}, {{a = {print}}, "a[1] is a function"},
      {{mesh = dt.mesh()}, "mesh is an object"}, {{a = {[{}] = 1}}, "a has a table as a key"}, {{x = freed}, "x: "},
      {dt.ones({1}), "the state must be a table"},
    } do
      expect.failure(function() save(path, case[1]) end, case[2])
    end
    expect.failure(function() save(path, {}, {asinc = true}) end, '"async"')
    expect.failure(function() save(path, {}, {dtype = "int8"}) end, "bfloat16")
    assert.is_false(dt.checkpoint.exists(path))
  end)

  it("loads a module into its own tensors, and stores a tied one once", function()
    local saved, model = Tied(), Tied()
    save(path, {model = saved})
    assert.same({"model.count", "model.embed.weight", "model.head.bias", "model.head.weight"}, keys_of(path))
    assert.same({tied = "model.embed.weight"}, checkpoints.manifest(path).entries["model.head.weight"])
    local weight = model.embed.weight
    local stale = (weight * weight):sum()
    load(path, {model = model})
    assert.same(values_of(saved), values_of(model))
    assert.is_true(rawequal(weight, model.embed.weight) and rawequal(weight, model.head.weight))
    assert.is_true(weight.is_leaf and weight.requires_grad)
    assert.has_error(function() stale:backward() end)
  end)

  it("loads a deferred module, which a failure leaves deferred", function()
    local saved = Tied()
    save(path, saved)
    dt.manual_seed(3)
    local expected = values_of(Tied())
    dt.manual_seed(3)
    local untouched, model = dt.nn.deferred(Tied), dt.nn.deferred(Tied)
    untouched.head.bias = dt.zeros({4})
    refused(untouched, "head.bias")
    assert.same(expected["embed.weight"], untouched.embed.weight:tolist())
    load(path, model)
    assert.same(values_of(saved), values_of(model))
    assert.is_true(rawequal(model.embed.weight, model.head.weight) and model.head.weight.requires_grad)
  end)

  for _, case in ipairs {{"AdamW", "float32"}, {"AdamW", "bfloat16"}, {"SGD", "float32", 0.9}} do
    it(("resumes a fresh %s, a loader and the random stream, in %s"):format(case[1], case[2]), function()
      local function start(seed)
        dt.manual_seed(seed)
        local model = Tied():to(case[2])
        return {
          model = model, random = dt.default_generator(),
          optimizer = dt.optim[case[1]](model, {lr = 0.01 * seed, momentum = case[3]}),
          loader = dt.data.loader(dt.arange(0, 10) % 5, {batch_size = 3, shuffle = true}),
        }
      end
      local function train(state)
        for _ = 1, 3 do
          state.optimizer:zero_grad()
          local ids = state.loader:next()
          dt.cross_entropy(dt.dropout(state.model(ids), 0.3), ids):backward()
          state.optimizer:step()
        end
        return values_of(state.model)
      end
      local unbroken = start(1)
      train(unbroken)
      save(path, unbroken)
      local expected, resumed = train(unbroken), start(2)
      load(path, resumed)
      assert.same(expected, train(resumed))
    end)
  end

  it("must hold something, so that a slip does not replace a checkpoint", function()
    save(path, {step = 1})
    expect.failure(function() save(path, {model = nil}) end, "the state holds nothing")
    assert.same({"step"}, keys_of(path))
  end)

  it("keeps a 64-bit seed", function()
    local saved, generator = dt.generator(0xfedcba9876543211ULL), dt.generator(0)
    save(path, {saved})
    load(path, {generator})
    assert.same(dt.rand({3}, {generator = saved}):tolist(), dt.rand({3}, {generator = generator}):tolist())
  end)

  it("takes any object with state_dict and load_state_dict", function()
    local Average = {}
    Average.__index = Average
    function Average:state_dict() return {sum = self.sum:clone(), count = self.count} end
    function Average:load_state_dict(dict) self.sum, self.count = dict.sum:clone(), dict.count end
    save(path, {mean = setmetatable({sum = dt.tensor(12), count = 4}, Average)})
    local mean = setmetatable({sum = dt.tensor(0), count = 0}, Average)
    load(path, {mean = mean})
    assert.same({12, 4}, {mean.sum:item(), mean.count})
  end)

  it("is said to be partly loaded if a file or an object fails after the checks", function()
    local function state(value, on_load)
      local x = dt.full({100000}, value) -- longer than the blocks that a load keeps
      return {state_dict = function() return {x = x} end, load_state_dict = function() on_load(x) end}
    end
    save(path, state(1))
    refused(state(0, function(x) assert(x[0]:item() == 0, "not zero") end), "not zero", "the state is partly loaded")
    local file = ("%s/%s/rank-0.safetensors"):format(path, checkpoints.manifest(path).generation)
    refused(state(0, function() job.write_file(file, "") end), "rank-0.safetensors", "the state is partly loaded")
  end)

  it("loads only the top-level keys that the state has", function()
    save(path, {step = 3, extra = {x = dt.ones({1})}})
    local state = {step = 0}
    assert.same({{}, {"extra.x"}}, {load(path, state)})
    assert.same({step = 3}, state)
  end)

  it("is left as it was by a key, shape or dtype that does not match", function()
    save(path, {a = dt.ones({2}), step = 3, z = {x = dt.ones({2}), y = dt.ones({2}, {dtype = "int32"})}})
    local a, x, y = dt.zeros({2}), dt.zeros({2}), dt.zeros({2}, {dtype = "int32"})
    for _, case in ipairs {
      {{x = x, y = y, w = dt.zeros({1})}, "has no z.w; {strict = false}"},
      {{x = x, y = y, n = 1}, "has no z.n"},
      {{x = x, y = y, list = {}}, "has no z.list"},
      {{x = x}, "has z.y, for which the state has no place"},
      {{x = dt.zeros({3}), y = y}, "z.x was saved with shape [2], but the state's has shape [3]"},
      {{x = y:clone(), y = y}, "z.x was saved as float32, but the state's is int32"},
      {{x = x, y = y:to("int8")}, "z.y was saved as int32, but the state's is int8"},
      {{x = 0, y = y}, "z.x was saved as a tensor, but the state has a number"},
      {{x = a, y = y}, "a and z.x are one tensor in the state"},
      {{x = dt.zeros({1}):expand({2}), y = y}, "z.x: cannot write to an expanded tensor"},
    } do
      local state = {a = a, step = 0, z = case[1]}
      refused(state, case[2])
      assert.same({{0, 0}, {0, 0}, {0, 0}, 0}, {a:tolist(), x:tolist(), y:tolist(), state.step})
    end
  end)

  it("fills a table that it has under two keys only if both were saved alike", function()
    local shared = {n = 0}
    save(path, {a = {n = 1}, b = {n = 2}})
    refused({a = shared, b = shared}, "a.n and b.n are one value in the state")
    local saved = {n = 1, list = {5}}
    save(path, {a = saved, b = saved, g = {seed = "none", offset = 0}})
    refused({a = shared, b = shared, g = dt.generator(0)}, "seed")
    assert.same({n = 0}, shared)
    load(path, {a = shared, b = shared})
    assert.same(saved, shared)
  end)

  it("is left as it was by an optimizer of another kind", function()
    local saved, model = Tied(), Tied()
    save(path, {model = saved, optimizer = dt.optim.SGD(saved, {lr = 0.5})})
    local before, optimizer = values_of(model), dt.optim.AdamW(model, {lr = 0.25})
    expect.failure(function() load(path, {model = model, optimizer = optimizer}, {strict = false}) end, "same kind")
    assert.same({before, 0.25}, {values_of(model), optimizer.lr})
  end)

  it("never gives a parameter the optimizer state of another", function()
    local function start(...)
      local model = dt.nn.Module()
      for _, name in ipairs {...} do model[name] = dt.nn.Parameter(dt.ones({1})) end
      return {model = model, optimizer = dt.optim.SGD(model, {lr = 0.5, momentum = 0.5})}
    end
    local function momenta(optimizer)
      local entries = optimizer:state_dict().state
      return {entries[1].momentum_buffer:item(), entries[2].momentum_buffer:item()}
    end
    local saved, swapped, same, alone = start("q", "k"), start("k", "q"), start("q", "k"), start("q", "k");
    (saved.model.q + 8 * saved.model.k):sum():backward()
    saved.optimizer:step()
    save(path, saved)
    refused(swapped, "optimizer.state[1].parameter was saved as model.q, but is now model.k")
    assert.same({1, {0, 0}}, {swapped.model.q:item(), momenta(swapped.optimizer)})
    assert.same({{}, {}}, {load(path, same)})
    load(path, {optimizer = alone.optimizer})
    load(path, {model = alone.model:state_dict(), optimizer = alone.optimizer})
    assert.same({{1, 8}, {1, 8}}, {momenta(same.optimizer), momenta(alone.optimizer)})
  end)

  it("loads what matches with strict = false, and lists the rest", function()
    save(path, {m = {a = dt.ones({2}), b = dt.ones({2})}})
    local state = {m = {a = dt.zeros({2}), c = dt.zeros({2})}, step = 7}
    assert.same({{"m.c", "step"}, {"m.b"}}, {load(path, state, {strict = false})})
    assert.same({{1, 1}, {0, 0}, 7}, {state.m.a:tolist(), state.m.c:tolist(), state.step})
  end)

  it("can be stored as bfloat16, and loads into wider types", function()
    save(path, {x = dt.tensor({1.001, 3.14159}), n = dt.tensor({1001}, {dtype = "int16"})}, {dtype = "bfloat16"})
    assert.equal("bfloat16", checkpoints.manifest(path).entries.x.dtype)
    local state = {x = dt.zeros({2}, {dtype = "float64"}), n = dt.zeros({1}, {dtype = "int64"})}
    load(path, state)
    assert.same({{1, 3.140625}, {1001}}, {state.x:tolist(), state.n:tolist()})
  end)

  it("is copied by an async save, which the next call waits for", function()
    local state = {x = dt.ones({1000000}), step = 1}
    local saving = save(path, state, {async = true})
    state.x:fill_(2)
    state.step = 2
    load(path, state)
    assert.same({1, 1, 1}, {state.x:min():item(), state.x:max():item(), state.step})
    saving:wait()
    expect.failure(function() saving.wait() end, "save:wait()")
  end)
end)
