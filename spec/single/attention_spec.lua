-- Attention across many blocks, what it refuses, and its memory and time in dry runs.

local attention = require "spec.support.attention"
local cjson = require "cjson"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local job = require "spec.support.job"

local MIB = 2 ^ 20

describe("attention", function()
  it("equals the textbook's across several blocks of queries and keys", function()
    local documents = attention.documents(1, 290, {150, 3, 70})
    for _, case in ipairs {
      {sizes = {1, 2, 1, 200, 290}, window = 100, dropout_p = 0.1, return_lse = true},
      {sizes = {1, 1, 1, 290, 290}, causal = true, documents = documents, mask = {290}, dtype = "bfloat16"},
      {sizes = {1, 1, 1, 140, 290}, mask = {140, 290, dtype = "float64"}, length = 270, dtype = "float64"},
      {sizes = {1, 4, 2, 1, 600}, window = 550, mask = {4, 1, 600}, return_lse = true},
    } do
      attention.check(case, dt.mesh(), {})
    end
  end)

  it("never reads the blocks that a window, documents or a mask hide #cpu", function()
    local q, v = dt.randn {1, 1, 8, 4}, dt.ones {1, 1, 1200, 4}
    v[{0, 0, {0, 600}}] = 0 / 0
    local late = dt.arange(0, 1200):ge(600)
    for _, options in ipairs {{window = 500}, {documents = late:to("int64"):unsqueeze(0)}, {mask = late}} do
      local own = q:clone():requires_grad_()
      local out = dt.attention(own, v, v, options)
      out:sum():backward()
      assert.near(32, out:sum():item(), 1e-4)
      assert.near(0, own.grad:abs():sum():item(), 1e-4)
    end
  end)

  it("gives the logsumexp only on request", function()
    local x = dt.zeros {1, 1, 3, 2}
    assert.equal(1, select("#", dt.attention(x, x, x)))
    local _, lse = dt.attention(x, x, x, {causal = true, length = 2, return_lse = true})
    assert.same({1, 1, 3}, lse.shape)
    assert.equal(-math.huge, lse[{0, 0, 0}]:item())
    assert.near(math.log(2), lse[{0, 0, 2}]:item(), 1e-6)
  end)

  it("drops every weight at 1, and leaves the shared stream alone with a generator or at 0", function()
    local x = dt.ones {1, 1, 3, 2}
    assert.equal(0, dt.attention(x, x, x, {dropout_p = 1}):abs():sum():item())
    dt.manual_seed(2)
    local first = dt.rand({1}):item()
    dt.manual_seed(2)
    dt.attention(x, x, x, {dropout_p = 0})
    dt.attention(x, x, x, {dropout_p = 0.5, generator = dt.generator(1)})
    assert.equal(first, dt.rand({1}):item())
  end)

  it("refuses bad options", function()
    local x, ids = dt.ones {2, 1, 3, 2}, dt.zeros({2, 3}, {dtype = "int64"})
    local function refuses(options, ...)
      expect.failure(function() dt.attention(x, x, x, options) end, "attention", ...)
    end
    refuses({window = 0}, "the window must be 1 or more")
    refuses({dropout_p = 1.5}, "dropout_p must be from 0 to 1, not 1.5")
    refuses({documents = ids[0]}, "an id for each key, in the shape [2, 3], not [3]")
    refuses({documents = ids:to("float32")}, "ids must be integers")
    expect.failure(function() dt.attention(dt.ones {2, 1, 4, 2}, x, x, {documents = ids}) end, "4 queries and 3 keys")
  end)
end)

describe("a dry run of attention #cpu", function()
  local function plan(ranks, time, options, mesh)
    local script = job.write_file(job.temp_dir() .. "/step.lua", ([[
local dt = require "dtlua"
local mesh, time = %s, %d
local function heads(count)
  local options = {dtype = "bfloat16", mesh = mesh, placements = {dt.Shard(2)}, requires_grad = true}
  return dt.randn({1, count, time, 128}, options)
end
dt.scope(function() dt.attention(heads(32), heads(8), heads(8), %s):sum():backward() end)
]]):format(mesh or "dt.mesh()", time, options))
    local run = job.shell(("bin/dtlua plan --json -n %d %s"):format(ranks, job.quote(script)), {cwd = job.root})
    assert.equal(0, run.status, run.stderr)
    return cjson.decode(run.stdout)
  end

  local function total_flops(figures)
    local total, most = 0, 0
    for _, rank in ipairs(figures.ranks) do total, most = total + rank.flops, math.max(most, rank.flops) end
    return total, most
  end

  -- Forward and backward take seven products of 128 terms for a pair, in each of 32 heads.
  local PAIR_FLOPS = 7 * 2 * 128 * 32

  it("holds no scores under a mask, documents and dropout", function()
    local figures = plan(1, 8192, [[{dropout_p = 0.1, mask = dt.ones({time, time}, {dtype = "bool", mesh = mesh}),
      documents = dt.zeros({1, time}, {dtype = "int64", mesh = mesh})}]])
    assert.is_true(figures.peak_bytes < 1024 * MIB) -- the scores would take 8 GiB
  end)

  it("takes less time and memory in proportion to the ranks, also past the number of heads", function()
    local few, many = plan(8, 2 ^ 17, "{causal = true}"), plan(64, 2 ^ 17, "{causal = true}")
    assert.is_true(few.estimated_seconds > 5 * many.estimated_seconds)
    assert.is_true(few.peak_bytes > 6 * many.peak_bytes)
    local total, most = total_flops(many)
    assert.equal(2 ^ 17 * (2 ^ 17 + 1) / 2 * PAIR_FLOPS, total)
    assert.is_true(most < 1.07 * total / 64)
  end)

  it("charges a window for the keys in it, in each ring of a larger job", function()
    local figures = plan(6, 1000, "{window = 100}", [[dt.mesh({2, 3}, {names = {"dp", "cp"}}):sub "cp"]])
    assert.equal(2 * (100 * 101 / 2 + 900 * 100) * PAIR_FLOPS, (total_flops(figures)))
  end)
end)
