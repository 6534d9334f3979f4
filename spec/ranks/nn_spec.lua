-- dt.nn: fields, tying, hooks, state dicts, layers and deferred construction.

local dt = require "dtlua"
local nn = dt.nn

local function names_of(iterator)
  local names = {}
  for name in iterator do
    table.insert(names, name)
  end
  return names
end

local function values_of(module)
  local values = {}
  for name, tensor in pairs(module:state_dict()) do
    values[name] = tensor:tolist()
  end
  return values
end

local function assert_close(expected, tensor)
  local found = tensor:tolist()
  assert.equal(#expected, #found)
  for i, value in ipairs(expected) do
    assert.near(value, found[i], 1e-5)
  end
end

-- Errors name this file, as the caller's, and not a line of dtlua.
local function assert_raises(message, fn)
  local ok, raised = pcall(fn)
  assert.is_false(ok)
  assert.matches("nn_spec.lua:%d+: ", raised)
  assert.matches(message, raised, 1, true)
end

local Scale = nn.Module:extend("Scale")

function Scale:init(factor)
  self.factor = nn.Parameter(dt.tensor({factor}))
end

function Scale:forward(x)
  return x * self.factor
end

local Tied = nn.Module:extend("Tied")

function Tied:init(count, width)
  self.embed = nn.Embedding(count, width)
  self.norm = nn.LayerNorm(width)
  self.head = nn.Linear(width, count)
  self.head.weight = self.embed.weight
end

function Tied:forward(ids)
  return self.head(self.norm(self.embed(ids)))
end

describe("a module", function()
  it("orders its fields by first assignment", function()
    local module = nn.Module()
    module.z = nn.Linear(1, 1)
    module.gain = nn.Parameter(dt.ones({1}))
    module.a = nn.Sequential {nn.ReLU(), nn.Linear(1, 1, {bias = false})}
    module.note = dt.ones({1})
    module:register_buffer("count", dt.zeros({1}))
    module.z = Scale(2)
    assert.same({"gain", "z.factor", "a.1.weight"}, names_of(module:named_parameters()))
    assert.same({"", "z", "a", "a.0", "a.1"}, names_of(module:named_modules()))
    assert.same({"count"}, names_of(module:named_buffers()))
    module.z = nil
    assert.same({"gain", "a.1.weight"}, names_of(module:named_parameters()))
  end)

  it("inherits methods, and can call its parent's", function()
    local Shifted = Scale:extend("Shifted")
    function Shifted:forward(x) return Scale.forward(self, x) + 1 end
    assert.same({7}, Shifted(3)(dt.tensor({2})):tolist())
  end)

  it("takes an assigned tensor as the parameter itself", function()
    local module, tensor = Scale(1), dt.tensor({5})
    module.factor = tensor
    assert.is_true(rawequal(tensor, module.factor) and rawequal(tensor, module:parameters()[1]))
  end)

  it("keeps tied parameters tied until one is removed", function()
    local model, table_ = Tied(3, 2), dt.ones({3, 2})
    assert.same({"embed.weight", "norm.weight", "norm.bias", "head.bias"}, names_of(model:named_parameters()))
    model.head.weight = table_
    assert.is_true(model.embed.weight == table_)
    model:to("float64")
    assert.is_true(model.embed.weight == model.head.weight)
    model.head.weight = nil
    model.head.weight = nn.Parameter(dt.ones({3, 2}))
    assert.equal(5, #model:parameters())
  end)

  it("visits a shared child once, and ignores a reference to its parent", function()
    local shared = Scale(2)
    local model = nn.Sequential {shared, shared}
    shared.owner = model
    assert.same({"", "0"}, names_of(model:named_modules()))
    assert.same({["0.factor"] = {2}, ["1.factor"] = {2}}, values_of(model))
    assert.same({4}, model(dt.ones({1})):tolist())
  end)

  it("keeps its tensors when the scope that made them ends", function()
    local module = nn.Module()
    dt.scope(function()
      module.child, module.note, module.list = Scale(2), dt.tensor({3}), {dt.tensor({4})}
      module:register_buffer("count", dt.tensor({5}))
      module:to("float64")
    end)
    assert.same({14}, (module.child.factor + module.note + module.list[1] + module.count):tolist())
  end)

  it("frees its tensors when it is dropped", function()
    collectgarbage()
    collectgarbage()
    local before = dt.memory_stats().live
    local holder = {Tied(1000, 100)}
    assert.is_true(dt.memory_stats().live >= before + 400000)
    table.remove(holder)
    for _ = 1, 3 do collectgarbage() end
    assert.is_true(dt.memory_stats().live < before + 100000)
  end)

  it("casts only floating-point tensors", function()
    local module = Scale(2)
    module:register_buffer("steps", dt.arange(0, 2))
    assert.equal(module, module:to("bfloat16"))
    assert.same({"bfloat16", "int64"}, {module.factor.dtype, module.steps.dtype})
  end)

  it("prints its tree", function()
    assert.equal("Sequential\n  0: Sequential\n    0: Linear(weight [3, 2], bias [3])\n  1: ReLU",
      tostring(nn.Sequential {nn.Sequential {nn.Linear(2, 3)}, nn.ReLU()}))
  end)

  it("refuses misuse at the caller's line", function()
    local module, list = Scale(1), nn.ModuleList {nn.ReLU()}
    assert_raises("takes a tensor or nil", function() module.factor = 3 end)
    assert_raises("takes a module or nil", function() list["0"] = dt.ones({1}) end)
    assert_raises("hold a dot", function() module["a.b"] = nn.ReLU() end)
    assert_raises("needs a module", function() module.parameters() end)
    assert_raises("has no forward method", function() list(1) end)
    assert_raises("already a parameter", function() module:register_buffer("factor", dt.ones({1})) end)
    assert_raises("floating-point dtype", function() module:to("int32") end)
    assert_raises("needs a tensor", function() nn.Parameter({1}) end)
    assert_raises("needs a class and a name", function() nn.Module.extend("MLP") end)
    assert_raises("cannot be negative", function() nn.Linear(-1, 2) end)
    assert_raises('did you mean "bias"', function() nn.Linear(1, 2, {bais = false}) end)
    assert_raises("from 0 to 1", function() nn.Dropout(2) end)
    assert_raises("one list of modules", function() nn.Sequential(nn.ReLU(), nn.ReLU()) end)
    assert_raises("needs a module", function() nn.Sequential {nn.ReLU} end)
    assert_raises("outside a list of 1", function() list:get(1) end)
    assert_raises(":get(i)", function() return list[1] end)
    assert_raises(":size()", function() return #list end)
    assert.has_error(function() ipairs(list) end)
  end)
end)

describe("a list of modules", function()
  it("counts from 0", function()
    local first, last = nn.ReLU(), nn.GELU()
    local list = nn.ModuleList {first}:append(last)
    assert.equal(2, list:size())
    assert.is_true(list:get(0) == first and list:get(-1) == last and list["1"] == last)
    assert.same({first, last}, list:children())
  end)
end)

describe("hooks", function()
  it("replace inputs and outputs in order, until they are removed", function()
    local module, x = Scale(2), dt.tensor({1})
    local before = module:register_forward_pre_hook(function(_, inputs) return {inputs[1] + 1} end)
    module:register_forward_pre_hook(function(_, inputs) return inputs[1] * 10 end)
    local after = module:register_forward_hook(function(_, inputs, output) return output + inputs[1] end)
    assert.same({60}, module(x):tolist())
    before:remove()
    after:remove()
    after:remove()
    assert.same({20}, module(x):tolist())
  end)

  it("change nothing by returning nil, and may remove themselves", function()
    local module, calls, once = Scale(2), {}, nil
    once = module:register_forward_hook(function()
      table.insert(calls, "once")
      once:remove()
    end)
    module:register_forward_hook(function(self) table.insert(calls, self) end)
    assert.same({4}, module(module(dt.tensor({1}))):tolist())
    assert.same({"once", module, module}, calls)
  end)

  it("pass nil arguments on, and see several results as a list", function()
    local module = nn.Module()
    function module.forward(_, a, b, c) return c, b, a end
    module:register_forward_hook(function(_, _, output) return {output[1] * 10, output[2], output[3]} end)
    assert.same({30, nil, 1}, {module(1, nil, 3)})
  end)

  it("keep the number of results, also where those are nil", function()
    local function counted(...) return {n = select("#", ...), ...} end
    local module = nn.Module()
    function module.forward(_, results) return unpack(results, 1, results.n) end
    for _, register in ipairs {"register_forward_pre_hook", "register_forward_hook"} do
      module[register](module, function() end)
      for _, results in ipairs {{n = 0}, {n = 1}, {n = 2}, {1, n = 2}, {false, 2, n = 6}, {[5] = 5, n = 5}} do
        assert.same(results, counted(module(results)))
      end
    end
    module:register_forward_hook(function(_, _, output) output[3] = 3 end)
    assert.same({1, 2, 3, n = 3}, counted(module {1, 2, n = 2}))
  end)
end)

describe("load_state_dict", function()
  it("copies values into the same tensors, which keep their dtype", function()
    local module, value = Scale(1), dt.tensor({3}, {dtype = "float64"})
    local parameter = module.factor
    module:load_state_dict({factor = value})
    value:zero_()
    assert.is_true(module.factor == parameter)
    assert.same({{3}, "float32"}, {parameter:tolist(), parameter.dtype})
  end)

  it("keeps each parameter's layout, whatever the value's is", function()
    local mesh, rows = dt.mesh(), {{1, 2}, {3, 4}, {5, 6}}
    local sharded, plain = nn.Linear(2, 3, {bias = false}), nn.Linear(2, 3, {bias = false})
    sharded.weight = dt.distribute_tensor(sharded.weight, mesh, {dt.Shard(0)})
    for _, opts in ipairs {{}, {placements = {dt.Shard(1)}}, {placements = {dt.Partial()}}} do
      for _, module in ipairs {sharded, plain} do
        dt.no_grad(dt.zero_, module.weight)
        module:load_state_dict({weight = dt.tensor(rows, opts)})
        assert.same(rows, module.weight:tolist())
      end
      assert.is_true(sharded.weight.placements[1] == dt.Shard(0) and plain.weight.mesh == nil)
    end
  end)

  it("needs only one name of a tied parameter, and no transient buffer", function()
    local source, model = Tied(3, 2), Tied(3, 2)
    model:register_buffer("scratch", dt.zeros({1}), {persistent = false})
    local state = source:state_dict()
    state["embed.weight"] = nil
    model:load_state_dict(state)
    assert.same(values_of(source), values_of(model))
  end)

  it("changes nothing when any entry is wrong", function()
    local model, one = nn.Sequential {Scale(1), Scale(2)}, dt.tensor({9})
    local function load(second, extra)
      model:load_state_dict({["0.factor"] = one, ["1.factor"] = second, extra = extra})
    end
    assert_raises('no value for "1.factor"', function() load(nil) end)
    assert_raises('the module has no "extra"', function() load(one, one) end)
    assert_raises("has shape [], but the module's has shape [1]", function() load(dt.tensor(9)) end)
    assert_raises("must be a tensor", function() load(9) end)
    assert_raises("is complex", function() load(dt.ones({1}, {dtype = "complex64"})) end)
    assert.same({["0.factor"] = {1}, ["1.factor"] = {2}}, values_of(model))
  end)

  it("reports the names that it skips when it is not strict", function()
    local model, one = nn.Sequential {Scale(1), Scale(2)}, dt.tensor({9})
    assert.same({{"1.factor"}, {"extra"}},
      {model:load_state_dict({["0.factor"] = one, extra = one}, {strict = false})})
    assert.same({["0.factor"] = {9}, ["1.factor"] = {2}}, values_of(model))
  end)
end)

describe("layers", function()
  it("compute what their formulas say", function()
    local linear, embedding = nn.Linear(2, 3), nn.Embedding(2, 2)
    linear:load_state_dict({weight = dt.tensor({{1, 2}, {3, 4}, {5, 6}}), bias = dt.tensor({10, 20, 30})})
    embedding.weight = dt.tensor({{1, 2}, {3, 4}})
    assert.same({{9, 19, 29}}, linear(dt.tensor({{1, -1}})):tolist())
    assert.same({{3, 4}, {1, 2}}, embedding(dt.tensor({1, 0}, {dtype = "int64"})):tolist())
    assert_close({-0.5, 0.5}, nn.LayerNorm(2, {eps = 3})(dt.tensor({1, 3})))
    assert_close({0.2, 1.4}, nn.RMSNorm(2)(dt.tensor({1, 7})))
    assert_close({0, 2}, nn.ReLU()(dt.tensor({-1, 2})))
    assert_close({0.8413447}, nn.GELU()(dt.tensor({1})))
    assert_close({0.8411920}, nn.GELU {approximate = "tanh"}(dt.tensor({1})))
  end)

  it("start from PyTorch's distributions", function()
    dt.manual_seed(1)
    local linear, table_ = nn.Linear(100, 200), nn.Embedding(100, 200).weight
    for _, parameter in ipairs(linear:parameters()) do
      assert.near(0.0975, parameter:max():item(), 0.0025001)
      assert.near(-0.0975, parameter:min():item(), 0.0025001)
    end
    assert.near(0, table_:mean():item(), 0.03)
    assert.near(1, (table_ * table_):mean():item(), 0.05)
  end)

  it("drop values only while training", function()
    local model, x = nn.Sequential {nn.Dropout(0.75)}, dt.ones({4000})
    local dropped = model(x)
    assert.same({0, 4}, {dropped:min():item(), dropped:max():item()})
    assert.near(1, dropped:mean():item(), 0.15)
    assert.equal(1, model:eval()(x):min():item())
    assert.equal(0, model:train()(x):min():item())
  end)
end)

describe("deferred", function()
  local function build()
    local model = Tied(7, 4)
    model.noise = nn.Parameter(dt.randn({2}))
    model.extra = nn.Linear(4, 3):to("bfloat16"):to("float32")
    dt.no_grad(function()
      model.head.bias:normal_(0, 0.02)
      model.norm.weight:mul_(3)
    end)
    return model
  end

  it("gives the values, and leaves the random stream, as if nothing were deferred", function()
    dt.manual_seed(5)
    local expected, next_draw = values_of(build()), dt.rand({2}):tolist()
    dt.manual_seed(5)
    local model = nn.deferred(build)
    assert.same(next_draw, dt.rand({2}):tolist())
    dt.manual_seed(6)
    local state = dt.default_generator():state()
    assert.same(expected, values_of(model))
    assert.same(state, dt.default_generator():state())
    assert.is_true(model.head.weight == model.embed.weight)
  end)

  it("gives the same values when the parameters are sharded first", function()
    dt.manual_seed(5)
    local expected = values_of(build())
    dt.manual_seed(5)
    local model = dt.parallelize(nn.deferred(build), nil, {embed = dt.parallel.Rowwise()})
    assert.same(expected, values_of(model))
  end)

  it("takes no memory to build, tie or inspect", function()
    local before = dt.memory_stats().live
    local model = nn.deferred(function()
      local tied = Tied(2 ^ 30, 2 ^ 10)
      local weight = tied.head.weight:normal_(0, 0.02)
      assert.same({2, 2 ^ 10, 2 ^ 40}, {weight.ndim, weight:size(-1), weight:numel()})
      return tied
    end)
    assert.matches("weight [1073741824, 1024]", tostring(model), 1, true)
    assert.is_true(dt.memory_stats().live < before + 10000)
  end)

  it("makes only each rank's piece", function()
    collectgarbage()
    local before, whole = dt.memory_stats().live, 1024 * 1024 * 12 * 4
    local layer = nn.deferred(nn.Linear, 1024, 1024 * 12, {bias = false})
    dt.parallelize(layer, nil, {[""] = dt.parallel.Colwise()})
    assert.is_true(dt.memory_stats().live - before < 1.3 * whole / dt.world_size())
    layer.weight:free()
  end)

  it("loads, and runs, inside and outside the call", function()
    local state = {weight = dt.tensor({{1, 2}}), bias = dt.tensor({3})}
    local x, layer = dt.tensor({{10, 100}}), nn.deferred(nn.Linear, 2, 1)
    layer:load_state_dict(state)
    assert.same({{213}}, layer(x):tolist())
    nn.deferred(function()
      layer = nn.Linear(2, 1)
      layer.weight:copy_(state.weight)
      layer.bias:fill_(4)
      assert.same({{214}}, layer(x):tolist())
    end)
  end)

  it("ends when its function fails", function()
    assert.error_matches(function() nn.deferred(error, "stop") end, "stop")
    assert.is_true(dt.is_tensor(nn.Linear(1, 1).weight))
  end)
end)

describe("a parameter's gradient", function()
  local function trainable(module)
    local flags = {}
    for name, parameter in module:named_parameters() do
      assert.is_true(parameter.is_leaf, name)
      flags[name] = parameter.requires_grad
    end
    return flags
  end

  it("is required of floats, unless they are frozen", function()
    local module = nn.Module()
    module.gain = nn.Parameter(dt.ones({2}, {requires_grad = true}) * 2)
    module.fixed = nn.Parameter(dt.ones({2}), {requires_grad = false})
    module.count = nn.Parameter(dt.ones({2}, {dtype = "int64"}))
    module.again = nn.Parameter(module.fixed)
    module:register_buffer("mean", dt.ones({2}))
    assert.same({gain = true, fixed = false, count = false}, trainable(module))
    assert.same({gain = false, fixed = false, count = false}, trainable(module:requires_grad_(false)))
    assert.same({gain = true, fixed = true, count = false}, trainable(module:requires_grad_()))
    assert.is_false(module.mean.requires_grad)
  end)

  it("stays required, or not, through every change of the tensor", function()
    local function make()
      local layer = nn.Linear(2, 3)
      layer.bias:requires_grad_(false)
      return layer
    end
    for _, change in ipairs {
      function(layer) layer:to("bfloat16") end,
      function(layer) layer:load_state_dict(nn.Linear(2, 3):state_dict()) end,
      function(layer) layer.weight, layer.bias = dt.ones({3, 2}), dt.ones({3}) end,
      function(layer) layer.weight, layer.bias = layer.weight * 2, layer.weight:sum(1) end,
      function(layer) dt.parallelize(dt.distribute_module(layer), nil, {[""] = dt.parallel.Colwise()}) end,
      function(layer) dt.no_grad(dt.fully_shard, layer) end,
    } do
      for _, layer in ipairs {make(), nn.deferred(make)} do
        change(layer)
        assert.same({weight = true, bias = false}, trainable(layer))
      end
    end
  end)

  it("follows it through sharding and casting, until zero_grad", function()
    local layer = nn.Linear(2, 2)
    layer(dt.tensor({{3, 4}})):sum():backward()
    dt.scope(function() dt.fully_shard(layer):to("float64") end)
    local grad = layer.weight.grad
    assert.same({"float64", layer.weight.placements, {{3, 4}, {3, 4}}}, {grad.dtype, grad.placements, grad:tolist()})
    layer:zero_grad()
    assert.is_nil(layer.weight.grad)
  end)
end)
