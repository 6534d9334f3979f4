-- The reference, which is read from the annotations.

local dt = require "dtlua"
local job = require "spec.support.job"
local reference = require "dtlua.reference"

describe("the reference", function()
  it("has a text for every public name", function()
    local missing = {}
    for _, entry in ipairs(reference.entries()) do
      missing[#missing + 1] = entry.text == "" and entry.name or nil
    end
    assert.same({}, missing)
  end)

  it("has every op of the op table, and the methods of the objects that the API gives", function()
    for _, row in ipairs(require "dtlua.ops.table") do
      assert(not row.doc or #reference.find(row.name) > 0, row.name)
    end
    local layer = dt.nn.Linear(1, 1)
    for name, object in pairs {
      Tensor = layer.weight, Mesh = dt.mesh(), Generator = dt.generator(1), Program = dt.capture(print),
      Placement = dt.Shard(0), Optimizer = dt.optim.SGD(layer, {lr = 1}), ["dt.nn.Linear"] = layer,
      ["dt.nn.Module"] = dt.nn.Module:extend "Mine", Loader = dt.data.loader(dt.ones {2}, {batch_size = 1}),
    } do
      assert.equal(name, (reference.find(object)[1] or {}).name)
    end
    assert.equal("module:train([mode])", reference.find(layer.train)[1].signature)
  end)

  it("gives signatures, also for ops that are made from the table", function()
    assert.equal("dt.sum(x [, dim [, options]])", reference.find(dt.sum)[1].signature)
    assert.equal("dt.mul_(x, y)", reference.find("x:mul_")[1].signature)
    assert.equal("dt.cat(list [, dim])", reference.find("dt.cat")[1].signature)
    assert.same({}, reference.find "no_such_name")
  end)

  it("is what its pages in docs/ hold", function()
    local folder = job.temp_dir()
    job.shell("mkdir reference", {cwd = folder})
    assert.equal("", job.run {script = job.root .. "/scripts/write-reference.lua", args = {folder}}.stderr)
    for _, name in ipairs {"reference.md", "reference"} do
      local command = ("diff -r %s %s"):format(name, job.quote(job.root .. "/docs/" .. name))
      assert(job.shell(command, {cwd = folder}).status == 0, "it is stale: run `make reference`")
    end
  end)

  it("gives the type checker the ops as they are", function()
    for family, text in pairs(require("dtlua.ops.annotate").files()) do
      local held = job.read_file(("%s/lua/dtlua/ops/annotations/%s.lua"):format(job.root, family))
      assert(text == held, family .. " is stale: run `make reference`")
    end
  end)
end)
