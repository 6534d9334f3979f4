-- Moving between the CPU and CUDA, and refusing to mix them.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local job = require "spec.support.job"

local S, SS, R, P = dt.Shard, dt.StridedShard, dt.Replicate(), dt.Partial
local size, rank = dt.world_size(), dt.rank()
local OTHER = {cpu = "cuda", cuda = "cpu"}
local VALUES = {{0, 1, 2}, {3, 4, 5}, {6, 7, 8}, {9, 10, 11}, {12, 13, 14}}
local TRANSPOSED = {{0, 3, 6, 9, 12}, {1, 4, 7, 10, 13}, {2, 5, 8, 11, 14}}

local function mesh_on(device)
  return dt.mesh({size}, {names = {"all"}, device = device})
end

for _, here in ipairs {"cpu", "cuda"} do
  local there = OTHER[here]

  describe(("a move from %s to %s #transport"):format(here, there), function()
    local function values(placement)
      return dt.tensor(VALUES, placement and {mesh = mesh_on(here), placements = {placement}} or {device = here})
    end

    it("copies a plain tensor, whatever its strides", function()
      local x = values()
      local y = x:transpose(0, 1):to(there)
      x:zero_()
      assert.same({there, TRANSPOSED}, {y.device, y:tolist()})
      assert.is_true(rawequal(x, x:to(here)))
      assert.same({0, 3}, x:slice(0, 0, 0):to(there).shape)
    end)

    it("keeps a distributed tensor's layout, and communicates nothing", function()
      for _, placement in ipairs {S(0), SS(1, 2), R, P()} do
        local x = values(placement)
        local y = expect.no_traffic(function() return x:to(there) end)
        assert.equal(mesh_on(there), y.mesh)
        assert.same({there, {placement}, x:to_local():tolist()}, {y.device, y.placements, y:to_local():tolist()})
        assert.same(VALUES, y:tolist())
      end
    end)

    it("may be made by one rank alone", function()
      local x = values(S(0))
      if rank == 0 then x:to(there) end
      assert.same(VALUES, x:to(there):tolist())
      assert.same(VALUES, dt.tensor(VALUES, {mesh = mesh_on(there), placements = {S(0)}}):tolist())
    end)

    it("is part of redistribute, also to other ranks, with a cast, or async", function()
      local last = dt.mesh({1}, {ranks = {size - 1}, device = there})
      for _, from in ipairs {S(0), P(), R} do
        for _, to in ipairs {S(1), P(), R} do
          local x = values(from):transpose(0, 1)
          assert.same(TRANSPOSED, x:redistribute(mesh_on(there), {to}, {async = to == R}):tolist())
          local y = x:redistribute(last, {to}, {forward_dtype = "float16"})
          assert.same({there, "float16"}, {y.device, y.dtype})
          if last:coordinate() then assert.same(TRANSPOSED, y:tolist()) end
        end
      end
    end)

    it("is part of distribute_tensor and from_local", function()
      for _, source in ipairs {0, size - 1, false} do
        local given = (source == false or rank == source) and values() or values():zero_()
        local x = dt.distribute_tensor(given, mesh_on(there), {S(1)}, {src_data_rank = source})
        assert.same({there, VALUES}, {x:to_local().device, x:tolist()})
      end
      local x = dt.from_local(values(S(0)):to_local(), mesh_on(there), {S(0)})
      assert.same({there, VALUES}, {x:to_local().device, x:tolist()})
    end)

    it("passes gradients back", function()
      for _, move in ipairs {
        {function(x) return x:to(there) end},
        {function(x) return x:to(there) end, S(0)},
        {function(x) return x:redistribute(mesh_on(there), {S(1)}) end, S(0)},
        {function(x) return dt.from_local(x:to_local(), mesh_on(there), {S(0)}) end, S(0)},
      } do
        local x = values(move[2]):requires_grad_()
        local y = move[1](x);
        (y * y / 2):sum():backward()
        assert.same({here, VALUES}, {x.grad.device, x.grad:tolist()})
      end
    end)

    it("takes a module's parameters along, sharded or not", function()
      for _, sharded in ipairs {false, true} do
        local layer = dt.nn.Linear(3, 4, {device = here})
        local x = values(sharded and R or nil)
        if sharded then dt.parallelize(layer, mesh_on(here), {[""] = dt.parallel.Colwise()}) end
        local expected = layer(x):detach():to(there)
        layer:to(there)
        assert.same({there, there}, {layer.weight.device, layer.bias.device})
        assert.near(0, (layer(x:to(there)) - expected):abs():max():item(), 1e-5)
      end
    end)

    it("can go through a file", function()
      local path = job.temp_dir() .. "/x.safetensors"
      dt.safetensors.save(path, {x = values():transpose(0, 1)})
      local x = dt.safetensors.open(path):read("x", {device = there, dtype = "int16"})
      assert.same({there, TRANSPOSED}, {x.device, x:tolist()})
    end)
  end)

  describe(("operands on %s and %s"):format(here, there), function()
    it("are an error that names both, plain or distributed", function()
      for _, distributed in ipairs {false, true} do
        local function ones(device, dtype)
          return dt.ones({2, 2}, {device = device, dtype = dtype, mesh = distributed and mesh_on(device) or nil})
        end
        local a, b, ids = ones(here), ones(there), ones(there, "int64")
        for _, misuse in ipairs {
          function() return a + b end,
          function() a:mul_(b) end,
          function() a:copy_(b) end,
          function() a[0] = b[0] end,
          function() a:matmul(b) end,
          function() dt.where(a:gt(0), 1, b) end,
          function() dt.cat({a, b}, 0) end,
          function() dt.stack({a, b}, 0) end,
          function() dt.embedding(ids, a) end,
          function() a:gather(0, ids) end,
          function() a:scatter_add(0, ids, a) end,
          function() dt.layer_norm(a, b[0], b[0]) end,
          function() dt.cross_entropy(a, ids[0]) end,
          function() dt.einsum("ij,jk->ik", a, b) end,
        } do
          expect.failure(misuse, "different devices", "cpu", "cuda")
        end
      end
    end)
  end)
end

describe("a plain 0-d tensor", function()
  it("on the CPU mixes with tensors on CUDA, and gets its gradient", function()
    for _, placement in ipairs {false, S(0), P()} do
      local x = dt.tensor({1, 2, 3}, {placements = placement and {placement} or nil})
      local two = dt.tensor(2, {device = "cpu", requires_grad = true})
      local y = two * x + two
      assert.same({"cuda", {4, 6, 8}}, {y.device, y:tolist()})
      y:sum():backward()
      assert.same({"cpu", 9}, {two.grad.device, two.grad:item()})
      x[1] = two:detach() * 5
      assert.same({3, 12, 5}, x:add_(two:detach()):tolist())
    end
  end)

  it("on the CPU is not written to from CUDA, and one on CUDA does not mix", function()
    local on_cpu, on_cuda = dt.tensor(1, {device = "cpu"}), dt.tensor(1)
    expect.failure(function() on_cpu:add_(on_cuda) end, "different devices")
    expect.failure(function() on_cpu:copy_(on_cuda) end, "different devices")
    expect.failure(function() return dt.ones({2}, {device = "cpu"}) + on_cuda end, "different devices")
  end)
end)
