-- That no layer, parameter or loaded value of a module is dropped without a word.

local dt = require "dtlua"
local expect = require "spec.support.expect"

local nn, size = dt.nn, dt.world_size()
local line = dt.mesh({ size }, { names = { "pp" } })

local function holder(fields)
  local module = nn.Module()
  module.head = nn.Linear(2, 2)
  for name, value in pairs(fields) do
    module[name] = value
  end
  return module
end

describe("a Lua table in a module's field", function()
  it("cannot hold a layer or a parameter of its own, however the tree is used", function()
    local model = nn.Sequential { holder { parts = { up = { nn.Linear(2, 2) } } } }
    for _, use in ipairs {
      model.parameters, model.state_dict, model.eval, model.named_modules, dt.optim.SGD, dt.fully_shard,
      dt.distribute_module, function() model:to("float64") end, function() dt.parallelize(model, line, {}) end,
      function() dt.pipeline { model } end,
    } do
      expect.failure(function() use(model) end, "Sequential.0.parts.up[1] is a module inside", "dt.nn.ModuleList")
    end
    expect.failure(function() holder { gains = { nn.Parameter(dt.ones { 2 }) } }:parameters() end,
      "Module.gains[1] is a parameter", "a field of its own")
    expect.failure(function() holder { list = setmetatable({ nn.Dropout() }, {}) }:eval() end, "Module.list[1]")
    expect.failure(function() holder { list = model:get(0).head:parameters() }:parameters() end, "Module.list[1]")
  end)

  it("cannot hide a layer by being callable, though a class or a captured program may be kept", function()
    local block = setmetatable({ inner = nn.Linear(2, 2) }, { __call = function(self, x) return self.inner(x) end })
    expect.failure(function() holder { block = block }:parameters() end, "Module.block.inner is a module")
    assert.equal(2, #holder { class = nn.Linear, program = dt.capture(block.inner) }:parameters())
  end)

  it("may refer to a layer for as long as any field holds it", function()
    local model = holder {}
    model.alias, model.used = model.head, { model.head, model.head.bias }
    model.alias = nil
    assert.equal(2, #model:parameters())
    model.head = nil
    expect.failure(function() model:parameters() end, "Module.used[1]")
  end)

  it("is looked at again after it has grown", function()
    local model = holder { layers = {} }
    assert.equal(2, #model:parameters())
    table.insert(model.layers, nn.Linear(2, 2))
    expect.failure(function() model:parameters() end, "Module.layers[1]")
    model.layers = nn.ModuleList(model.layers)
    assert.equal(4, #model:parameters())
  end)

  it("may refer to other parts of the model, and a function may hide a layer", function()
    local teacher = nn.Linear(2, 2)
    local model = holder { teacher = function() return teacher end }
    model.order = { model.head, model.head.weight, dt.ones { 2 } }
    model.order.again = model.order
    model.child = holder { others = { model, model.head } }
    dt.fully_shard(model, line)
    assert.same({ 4, 2 }, { #model:parameters(), #model.child:parameters() })
  end)
end)

describe("load_state_dict", function()
  local function stages(dtype)
    local model = nn.Sequential { nn.Linear(1, 2, { bias = false }), nn.Linear(1, 2, { bias = false }) }:to(dtype)
    for i = 0, 1 do
      dt.no_grad(dt.fill_, model:get(i).weight, 7)
      dt.distribute_module(model:get(i), i == 0 and line or line:select("pp", size - 1))
    end
    return model
  end
  local function column(a, b, dtype) return dt.tensor({ { a }, { b } }, { dtype = dtype }) end
  local function values(model, i) return model:get(i).weight:redistribute(line, {}):flatten():tolist() end

  it("refuses on every rank a finite value that would become infinite, and changes nothing", function()
    for _, case in ipairs {
      { "float16", column(1, -65520) }, { "float16", column(1, 70000, "int32") }, { "bfloat16", column(3.4e38, 1) },
      { "float32", dt.distribute_tensor(column(1, 1e39, "float64"), line, { dt.Shard(0) }) },
    } do
      local model = stages(case[1])
      expect.failure(function() model:load_state_dict { ["0.weight"] = column(1, 2), ["1.weight"] = case[2] } end,
        '"1.weight" is ' .. case[2].dtype, case[1] .. " cannot hold")
      assert.same({ 7, 7 }, values(model, 0))
    end
  end)

  it("loads infinities, and values that only round", function()
    local model = stages "float16"
    model:load_state_dict { ["0.weight"] = column(-math.huge, 65519), ["1.weight"] = column(1e-30, 2049) }
    assert.same({ { -math.huge, 65504 }, { 0, 2048 } }, { values(model, 0), values(model, 1) })
  end)

  it("refuses what a buffer of whole numbers cannot hold", function()
    local model = nn.Module()
    model:register_buffer("count", dt.zeros({}, { dtype = "uint8" }))
    for _, value in ipairs { dt.tensor(256, { dtype = "int64" }), dt.tensor(-1, { dtype = "int8" }), dt.tensor(0.5) } do
      expect.failure(function() model:load_state_dict { count = value } end, "uint8 cannot hold")
    end
    model:load_state_dict { count = dt.tensor(255) }
    assert.equal(255, model.count:item())
  end)

  it("refuses two values for a tied weight or a shared layer, unless they are the same", function()
    local layer, other = nn.Linear(1, 2, { bias = false }), nn.Linear(1, 2, { bias = false })
    other.weight = layer.weight
    for _, model in ipairs { nn.Sequential { layer, other }, dt.fully_shard(nn.Sequential { layer, layer }, line) } do
      model:load_state_dict { ["0.weight"] = column(1, 0 / 0), ["1.weight"] = column(1, 0 / 0, "float64") }
      expect.failure(function() model:load_state_dict { ["0.weight"] = column(2, 3), ["1.weight"] = column(2, 4) } end,
        '"0.weight" and "1.weight" are tied')
      assert.equal(1, values(model, 0)[1])
    end
  end)

  it("may swap the module's own tensors", function()
    local model = stages "float32"
    model:load_state_dict { ["0.weight"] = column(1, 2), ["1.weight"] = column(3, 4) }
    model:load_state_dict { ["0.weight"] = model:get(1).weight, ["1.weight"] = model:get(0).weight }
    assert.same({ { 3, 4 }, { 1, 2 } }, { values(model, 0), values(model, 1) })
  end)
end)
