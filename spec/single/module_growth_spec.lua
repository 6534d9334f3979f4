-- Work on a model takes Lua instructions in proportion to its number of layers.

local dt = require "dtlua"

local nn, mesh = dt.nn, dt.mesh()

local function layers(count)
  local list = nn.Sequential()
  for _ = 1, count do list:append(nn.Linear(1, 1, {bias = false})) end
  return list
end

-- Compiled code calls no hooks.
local function instructions(fn, ...)
  local count, was_on = 0, jit.status()
  jit.off()
  jit.flush()
  debug.sethook(function() count = count + 100 end, "", 100)
  local ok, problem = pcall(fn, ...)
  debug.sethook()
  if was_on then jit.on() end
  assert(ok, problem)
  return count
end

local WORK = {
  {"appending and indexing", function(_, count)
    local list = nn.ModuleList()
    for _ = 1, count do list:append(nn.ReLU()):get(-1) end
  end},
  {"removing from the front", function(model, count)
    for i = 0, count - 1 do model[tostring(i)] = nil end
    assert.equal(0, model:size())
  end},
  {"as many hooks on one module, added, run and removed", function(model, count)
    local handles, runs, layer, x = {}, 0, model:get(0), dt.ones {1}
    for i = 1, count do handles[i] = layer:register_forward_hook(function() runs = runs + 1 end) end
    layer(x)
    for i = 1, count - 1 do handles[i]:remove() end
    layer(x)
    assert(runs == count + 1)
  end},
  {"a plan that names every layer", function(model, count)
    local plan = {}
    for i = 0, count - 1 do plan[tostring(i)] = dt.parallel.Colwise() end
    dt.parallelize(model, mesh, plan)
  end},
  {"sharding layer by layer, when each refers to its neighbour", function(model)
    for i = 1, model:size() - 1 do
      model:get(i).previous = {model:get(i - 1), model:get(i - 1).weight}
      dt.fully_shard(model:get(i), mesh)
    end
  end},
  {"casting, stepping and reloading", function(model)
    local optimizer = dt.optim.AdamW(model:to("float64"))
    model(dt.ones({1}, {dtype = "float64"})):backward()
    optimizer:step()
    model:load_state_dict(model:state_dict())
    optimizer:load_state_dict(optimizer:state_dict())
  end},
}

describe("eight times the layers take under ten times the instructions for", function()
  for _, work in ipairs(WORK) do
    it(work[1], function()
      local small, large = instructions(work[2], layers(50), 50), instructions(work[2], layers(400), 400)
      assert.is_true(large > small and large < 10 * small, ("%d, then %d"):format(small, large))
    end)
  end
end)

it("a list's positions follow the removal and replacement of its children", function()
  local list = layers(3)
  local second, third, new = list:get(1), list:get(2), nn.ReLU()
  list["0"] = nil
  list:append(new)
  assert.same({3, true, true, true}, {list:size(), list:get(0) == second, list:get(1) == third, list:get(2) == new})
  list["1"], list.gain = new, nn.Parameter(dt.ones {1})
  assert.same({3, true}, {list:size(), list:get(0) == new})
end)

it("hooks that are added or removed during a call count from the next one", function()
  local module, order, handles = nn.ReLU(), {}, {}
  local function add(name, action)
    handles[name] = module:register_forward_hook(function()
      table.insert(order, name)
      if action then action() end
    end)
  end
  add("a", function()
    handles.a:remove()
    handles.c:remove()
    add("e")
  end)
  for _, name in ipairs {"b", "c", "d"} do add(name) end
  handles.b:remove()
  handles.b:remove()
  for _ = 1, 2 do module(dt.ones {1}) end
  assert.same({"a", "c", "d", "d", "e"}, order)
end)

it("a sharded method costs the same for a table of any size", function()
  local Lookup, words = nn.Module:extend("Lookup"), {}
  function Lookup.find(_, list, i) return list[i] end
  local model = dt.distribute_module(Lookup(), mesh)
  for i = 1, 10000 do words[i] = i end
  assert.is_true(instructions(model.find, model, words, 1) < 1000)
end)
