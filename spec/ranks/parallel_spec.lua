-- dt.distribute_module and dt.parallelize, against the same modules on one rank.

local dt = require "dtlua"
local nn, Colwise, Rowwise = dt.nn, dt.parallel.Colwise, dt.parallel.Rowwise

local function layout_of(tensor)
  local names = {}
  for axis, placement in ipairs(tensor.mesh and tensor.placements or {"plain"}) do
    names[axis] = tostring(placement)
  end
  return table.concat(names, " ")
end

local function layouts_of(module)
  local layouts = {}
  for name, tensor in pairs(module:state_dict()) do
    layouts[name] = layout_of(tensor)
  end
  return layouts
end

local function assert_close(expected, found)
  assert.same(expected.shape, found.shape)
  assert.near(0, (expected - (found.mesh and found:full_tensor() or found)):abs():max():item(), 1e-5)
end

local function assert_raises(message, fn)
  local ok, raised = pcall(fn)
  assert.is_false(ok)
  assert.matches("parallel_spec.lua:%d+: ", raised)
  assert.matches(message, raised, 1, true)
end

local function count_collectives(fn)
  local before = dt.comm_stats().collectives
  fn()
  return dt.comm_stats().collectives - before
end

local MLP = nn.Module:extend("MLP")

function MLP:init(width, hidden)
  self.up = nn.Linear(width, hidden)
  self.down = nn.Linear(hidden, width)
end

function MLP:forward(x)
  return self.down(self.up(x):gelu())
end

local Model = nn.Module:extend("Model")

function Model:init()
  self.embed = nn.Embedding(7, 3)
  self.blocks = nn.Sequential {MLP(3, 5), MLP(3, 2)}
  self.head = nn.Linear(3, 7, {bias = false})
  self.head.weight = self.embed.weight
  self:register_buffer("shift", dt.tensor({1, 2, 3}))
end

function Model:forward(ids)
  return self.head(self.blocks(self.embed(ids)) + self.shift)
end

local function some_ids()
  return dt.tensor({{0, 6, 3}, {5, 5, 1}, {2, 4, 0}}, {dtype = "int64"})
end

local function whole_plan()
  return {embed = Rowwise(), ["blocks.*.up"] = Colwise(), ["blocks.*.down"] = Rowwise(), head = Colwise()}
end

before_each(function() dt.manual_seed(3) end)

describe("distribute_module", function()
  local mesh = dt.mesh()

  it("calls its three callbacks, and replicates what they leave plain", function()
    local module, x, seen = MLP(3, 5), dt.randn({2, 3}), {}
    local expected = module(x)
    assert.equal(module, dt.distribute_module(module, mesh, {
      partition_fn = function(name, child, given)
        table.insert(seen, name)
        if name == "up" then child.weight = dt.distribute_tensor(child.weight, given, {dt.Shard(0)}) end
      end,
      input_fn = function(_, inputs, given) return {dt.distribute_tensor(inputs[1], given)} end,
      output_fn = function(_, output, _) return output:full_tensor() end,
    }))
    assert.same({"", "up", "down"}, seen)
    assert.same({
      ["up.weight"] = "Shard(0)", ["up.bias"] = "Replicate()",
      ["down.weight"] = "Replicate()", ["down.bias"] = "Replicate()",
    }, layouts_of(module))
    assert.equal("plain", layout_of(module(x)))
    assert_close(expected, module(x))
  end)

  it("replicates the first rank's parameters and buffers on the default mesh", function()
    local module = nn.Module()
    module.gain = nn.Parameter(dt.tensor({dt.rank() + 1}))
    module:register_buffer("count", dt.tensor({dt.rank() + 2}), {persistent = false})
    dt.distribute_module(module)
    assert.is_true(module.gain.mesh == mesh and module.count.mesh == mesh)
    assert.same({{1}, {2}}, {module.gain:to_local():tolist(), module.count:to_local():tolist()})
  end)

  it("leaves inputs and outputs alone when the callbacks return nil", function()
    local calls = 0
    local function count(...) calls = calls + select("#", ...) end
    local module = dt.distribute_module(nn.ReLU(), mesh, {input_fn = count, output_fn = count})
    assert.same({0, 2}, module(dt.tensor({-1, 2})):tolist())
    assert.equal(6, calls)
  end)

  it("keeps a tied weight as one parameter, even when only its second name is sharded", function()
    local model = Model()
    local expected = model(some_ids())
    dt.distribute_module(model, mesh, {partition_fn = function(name, child)
      if name == "head" then child.weight = dt.distribute_tensor(child.weight, mesh, {dt.Shard(0)}) end
    end})
    assert.equal(9, #model:parameters())
    assert.is_true(model.embed.weight == model.head.weight)
    assert.equal("Shard(0)", layout_of(model.embed.weight))
    assert_close(expected, model(dt.distribute_tensor(some_ids(), mesh)))
  end)

  it("refuses two layouts for a tied weight", function()
    local model = Model()
    local weight, dims = model.embed.weight, {embed = 0, head = 1}
    assert_raises("is tied to a parameter that is [Shard(0)]", function()
      dt.distribute_module(model, mesh, {partition_fn = function(name, child)
        if dims[name] then child.weight = dt.distribute_tensor(weight, mesh, {dt.Shard(dims[name])}) end
      end})
    end)
  end)

  it("shards a deferred module to the same values", function()
    local expected = MLP(3, 5).up.weight
    dt.manual_seed(3)
    local module = nn.deferred(function()
      return dt.distribute_module(MLP(3, 5), mesh, {partition_fn = function(name, child)
        if name == "up" then child.weight = dt.distribute_tensor(child.weight, mesh, {dt.Shard(1)}) end
      end})
    end)
    assert.same(expected:tolist(), module.up.weight:tolist())
    assert.equal("Replicate()", layout_of(module.down.weight))
  end)

  it("checks its arguments before it changes anything", function()
    local module = MLP(1, 1)
    local function distribute(opts) dt.distribute_module(module, mesh, opts) end
    assert_raises("input_fn must take three", function() distribute {input_fn = function(_, _) end} end)
    assert_raises("but takes 4", function() distribute {output_fn = function(_, _, _, _) end} end)
    assert_raises("partition_fn must be a function", function() distribute {partition_fn = 1} end)
    assert_raises('did you mean "input_fn"', function() distribute {inputfn = print} end)
    assert_raises("needs a module", function() dt.distribute_module({}, mesh) end)
    assert_raises("mesh", function() dt.distribute_module(module, "tp") end)
    assert.equal("plain", layout_of(module.up.weight))
    distribute()
    assert_raises("only once", distribute)
  end)
end)

describe("parallelize", function()
  local mesh = dt.mesh()

  it("keeps the answer, and the tie, with uneven and empty pieces", function()
    local model = Model()
    local expected = model(some_ids())
    assert.equal(model, dt.parallelize(model, mesh, whole_plan()))
    assert.same({
      ["embed.weight"] = "Shard(0)", ["head.weight"] = "Shard(0)", shift = "Replicate()",
      ["blocks.0.up.weight"] = "Shard(0)", ["blocks.0.up.bias"] = "Shard(0)",
      ["blocks.1.up.weight"] = "Shard(0)", ["blocks.1.up.bias"] = "Shard(0)",
      ["blocks.0.down.weight"] = "Shard(1)", ["blocks.0.down.bias"] = "Replicate()",
      ["blocks.1.down.weight"] = "Shard(1)", ["blocks.1.down.bias"] = "Replicate()",
    }, layouts_of(model))
    assert.equal(9, #model:parameters())
    assert_close(expected, model(some_ids()))
  end)

  it("shards an embedding by width", function()
    local model = Model()
    local expected = model(some_ids())
    dt.parallelize(model, nil, {embed = Colwise(), head = Rowwise()})
    assert.equal("Shard(1)", layout_of(model.embed.weight))
    assert.equal("Replicate()", layout_of(model(some_ids())))
    assert_close(expected, model(some_ids()))
  end)

  it("needs one collective for a Colwise layer and a Rowwise one", function()
    local module, x = dt.parallelize(MLP(4, 24), mesh, {up = Colwise(), down = Rowwise()}), dt.randn({2, 4})
    assert.equal(0, count_collectives(function() module.up(x) end))
    assert.equal(dt.world_size() > 1 and 1 or 0, count_collectives(function() module(x) end))
    assert.equal("Replicate()", layout_of(module(x)))
  end)

  it("takes inputs in any layout", function()
    local module, x = MLP(3, 5), dt.randn({4, 3})
    local expected = module(x)
    dt.parallelize(module, mesh, {up = Colwise(), down = Rowwise()})
    for _, placement in ipairs {dt.Shard(0), dt.Shard(1), dt.Partial()} do
      assert_close(expected, module(dt.distribute_tensor(x, mesh):redistribute({placement})))
    end
  end)

  it("cuts a fused layer's output in parts without communication", function()
    local layer, result = nn.Linear(1, 6, {bias = false}), nil
    layer.weight = dt.tensor({{1}, {2}, {3}, {4}, {5}, {6}})
    dt.parallelize(layer, mesh, {[""] = Colwise {fused = 3}})
    assert.equal("StridedShard(0, 3)", layout_of(layer.weight))
    assert.equal(0, count_collectives(function()
      local q, k, v = unpack(layer(dt.ones({1, 1})):chunk(3, -1))
      result = q * k + v
    end))
    assert.same({{8, 14}}, result:tolist())
  end)

  it("shards subclasses, shared layers and layers that an earlier plan replicated", function()
    local shared = nn.Linear:extend("Projection")(3, 3)
    local model, x = nn.Sequential {shared, shared, nn.Linear(3, 2)}, dt.randn({2, 3})
    local expected = model(x)
    dt.parallelize(model, mesh, {["2"] = Rowwise()})
    dt.parallelize(model, mesh, {["0"] = Colwise(), ["1"] = Colwise()})
    assert.equal("Shard(0)", layout_of(shared.weight))
    assert_close(expected, model(x))
  end)

  describe("on a mesh with two axes", function()
    local grid = dt.mesh({-1, dt.world_size() % 2 == 0 and 2 or 1}, {names = {"dp", "tp"}})

    it("leaves the batch sharded over the other axis", function()
      local model = Model()
      local expected = model(some_ids())
      dt.parallelize(model, grid, whole_plan(), {axis = "tp"})
      assert.equal("Replicate() Shard(1)", layout_of(model.blocks:get(0).down.weight))
      local logits = model(dt.distribute_tensor(some_ids(), grid, {dp = dt.Shard(0)}))
      if dt.world_size() == 4 then assert.equal("Shard(0) Shard(2)", layout_of(logits)) end
      assert_close(expected, logits)
    end)

    it("keeps a parameter's placement on the other axis", function()
      local module, x = MLP(3, 5), dt.randn({4, 3})
      local expected = module(x)
      module.up.weight = dt.distribute_tensor(module.up.weight, grid, {dp = dt.Shard(1)})
      dt.parallelize(module, grid, {up = Colwise()}, {axis = -1})
      assert.equal("Shard(1) Shard(0)", layout_of(module.up.weight))
      assert_close(expected, module(x))
    end)

    it("must be told the axis and the parameters' mesh", function()
      assert_raises("{axis = ...}", function() dt.parallelize(Model(), grid, {}) end)
      assert_raises("pp", function() dt.parallelize(Model(), grid, {}, {axis = "pp"}) end)
      assert_raises("pass the whole mesh", function()
        dt.parallelize(dt.distribute_module(Model(), grid), grid:sub("tp"), whole_plan())
      end)
    end)
  end)

  it("changes nothing when the plan is wrong", function()
    local model = Model()
    local before = layouts_of(model)
    local function refuse(message, pattern, style)
      local plan = whole_plan()
      plan[pattern] = style
      assert_raises(message, function() dt.parallelize(model, mesh, plan) end)
    end
    refuse('"blocks.*.upp" matches no module (did you mean "blocks.*.up"?)', "blocks.*.upp", Colwise())
    refuse("matches no module", "*.up", Colwise())
    refuse("matches no module", "blocks.*.u*", Colwise())
    refuse('overlap: both match "blocks.1.up"', "blocks.1.up", Colwise())
    refuse('cannot shard "blocks.0", which is a MLP', "blocks.*", Colwise())
    refuse('"embed.weight" and "head.weight" are tied', "head", Rowwise())
    refuse("it takes a Linear", "embed", Colwise {fused = 7})
    refuse('"blocks.0.up.weight" has 5 rows', "blocks.*.up", Colwise {fused = 3})
    refuse("needs a style", "head", Colwise)
    refuse("must be names of modules", 1, Colwise())
    assert.same(before, layouts_of(model))
    assert.equal("plain", layout_of(model(some_ids())))
  end)

  it("refuses a second style for a layer or its tied weight", function()
    local model = dt.parallelize(Model(), mesh, {embed = Rowwise()})
    assert_raises("has a style on this axis", function() dt.parallelize(model, mesh, {embed = Rowwise()}) end)
    assert_raises("is Shard(0) on this axis", function() dt.parallelize(model, mesh, {head = Rowwise()}) end)
  end)

  it("checks the options of a style", function()
    assert_raises("at least 1", function() Colwise {fused = 0} end)
    assert_raises("fused", function() Rowwise {fused = 3} end)
  end)
end)
