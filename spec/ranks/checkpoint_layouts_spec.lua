-- Checkpoints and layouts: what any layout saves, any other loads, and no rank does more than its share.

local arrays = require "spec.support.arrays"
local checkpoints = require "spec.support.checkpoints"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local layouts = require "spec.support.layouts"
local sampling = require "spec.support.sampling"

local save, load = dt.checkpoint.save, dt.checkpoint.load
local rank, ranks = dt.rank(), dt.world_size()
local S0, S1 = dt.Shard(0), dt.Shard(1)

local function counting(shape, opts)
  local whole = dt.arange(0, arrays.count(shape), {dtype = "float32"}):reshape(shape)
  return opts and dt.distribute_tensor(whole, opts.mesh or dt.mesh(), opts.placements, {src_data_rank = false}) or whole
end

describe("a checkpoint", function()
  local root, path, count = nil, nil, 0
  setup(function() root = files.shared_folder() end)
  before_each(function()
    count = count + 1
    path = root .. "/" .. count
  end)

  it("goes from any layout and strides to any other", function()
    local draw, meshes = arrays.generator("checkpoint"), layouts.meshes()
    local SHAPES = {{5, 3, 7}, {0, 4}, {5, 3}, {1, 2}, {9}, {}}
    local function place(array, seed)
      local mesh, storage = meshes[draw(0, #meshes)], arrays.STORAGES[draw(1, 3)]
      if not mesh then return arrays.to_tensor(array, storage) end
      local all = layouts.all(mesh, array)
      return (layouts.place(array, mesh, all[draw(1, #all)], seed, storage))
    end
    local expected, saved, state = {}, {}, {}
    for i = 1, sampling.count(150, 5000) do
      local shape, dtype = SHAPES[draw(1, #SHAPES)], ({"float32", "int16", "float64"})[draw(1, 3)]
      local other = files.counting(shape, dtype)
      for j in ipairs(other.values) do other.values[j] = 1 end
      expected[i] = files.counting(shape, dtype)
      saved[i], state[i] = place(expected[i], "saved" .. i), place(other, "state" .. i)
    end
    save(path, saved)
    load(path, state)
    for i, x in ipairs(state) do
      assert.same(expected[i], arrays.from_tensor(x),
        layouts.text(saved[i].placements or {}) .. " to " .. layouts.text(x.placements or {}))
    end
  end)

  it("reshards tensors whose rows are shorter and longer than a block", function()
    local LAYOUTS = {{S0}, {S1}, {dt.StridedShard(1, 3)}, {dt.StridedShard(0, 2)}, {dt.Replicate()}}
    for _, shape in ipairs {{1001, 101}, {3, 40001}, {2, 3, 20011}} do
      local saved, state = {}, {}
      for i, placements in ipairs(LAYOUTS) do
        saved[i] = counting(shape, {placements = placements})
        state[i] = dt.zeros(shape, {placements = LAYOUTS[i % #LAYOUTS + 1]})
      end
      save(path, saved)
      load(path, state)
      for _, x in ipairs(state) do assert.is_true(x:full_tensor():eq(counting(shape)):all():item()) end
    end
  end)

  it("keeps every dtype", function()
    local saved, state = {}, {}
    for _, sample in ipairs(files.SAMPLES) do
      saved[sample.dtype] = dt.tensor(sample.values, {dtype = sample.dtype, placements = {S0}})
      state[sample.dtype] = dt.zeros({2, 3}, {dtype = sample.dtype, placements = {S1}})
    end
    save(path, saved, {async = true}):wait()
    load(path, state)
    for _, sample in ipairs(files.SAMPLES) do assert.same(sample.values, state[sample.dtype]:tolist()) end
  end)

  it("reduces a Partial first", function()
    local terms = dt.tensor({10 ^ rank, 2 * 10 ^ rank})
    save(path, {x = dt.from_local(terms, dt.mesh(), {dt.Partial()})})
    local state, sum = {x = dt.zeros({2})}, (10 ^ ranks - 1) / 9
    load(path, state)
    assert.same({sum, 2 * sum}, state.x:tolist())
  end)

  it("writes through views, also those that had to be copied", function()
    save(path, {a = dt.tensor({1, 2}), b = dt.tensor({3, 4, 5})})
    local base = dt.zeros({7}, {placements = {S0}})
    local earlier = base[{{0, 3}}]
    load(path, {a = base[{{1, 3}}], b = base[{{4, 7}}]})
    assert.same({0, 1, 2, 0, 3, 4, 5}, base:tolist())
    assert.same({0, 1, 2}, earlier:tolist())
  end)

  it("stores each element once, and spreads replicas over the ranks", function()
    local shape = {1024, 1024}
    local large = counting(shape, {placements = {dt.Replicate()}})
    save(path, {large = large, tied = large, plain = counting(shape)})
    local listed, total = checkpoints.manifest(path).files, 0
    assert.equal(ranks, #listed)
    for _, file in ipairs(listed) do
      assert.near(2 ^ 23 / ranks, file.bytes, 2 ^ 15)
      total = total + file.bytes
    end
    assert.near(2 ^ 23, total, 1000)
    local state = {large = dt.zeros(shape), tied = dt.zeros(shape, {placements = {S1}}), plain = dt.zeros(shape)}
    load(path, state)
    for _, x in ipairs {state.large, state.tied:full_tensor(), state.plain} do
      assert.is_true(x:eq(counting(shape)):all():item())
    end
  end)

  it("has a rank read only the blocks that it needs, and send no tensor data", function()
    local saved = {x = counting({2048, 1024}, {placements = {S0}}), y = counting({2048, 1024}, {placements = {S0}})}
    expect.no_traffic(function() save(path, saved) end)
    local state = {x = dt.zeros({2048, 1024}, {placements = {dt.StridedShard(0, 2)}})}
    local before, live = files.reads_so_far(), dt.memory_stats().live
    expect.no_traffic(function() load(path, state) end)
    local read = files.reads_so_far() - before
    assert.is_true(read < 2 * 2 ^ 23 / ranks + 2 ^ 20, read) -- once to check them, and once to use them
    assert.is_true(dt.memory_stats().live <= live)
    assert.is_true(state.x:eq(saved.x):all():item())
  end)

  if ranks == 2 then
    it("holds ten thousand tensors", function()
      local total = sampling.count(10000, 10000)
      local saved, state, mesh = {}, {}, dt.mesh()
      for i = 1, total do
        saved[i] = dt.full({4}, i, {mesh = mesh, placements = {S0}})
        state[i] = dt.empty({4})
      end
      save(path, saved)
      load(path, state)
      assert.is_true(dt.stack(state, 1):eq(dt.arange(1, total + 1)):all():item())
    end)
  end

  if ranks == 1 then return end

  it("takes different keys and meshes from different ranks", function()
    local last, others = dt.mesh({1}, {ranks = {ranks - 1}}), dt.mesh({ranks - 1})
    local first_stage = dt.full({5}, 1, {mesh = others, placements = {S0}})
    local last_stage = dt.full({5}, 2, {mesh = last})
    save(path, {
      first = first_stage, -- which the last rank lists, but has none of
      last = last:coordinate() and last_stage or nil,
      own = {[rank] = {value = 10 * rank, tensor = dt.full({2}, rank)}},
    })
    local state = {
      first = dt.zeros({5}, {mesh = last}), last = dt.zeros({5}, {placements = {S0}}),
      own = {[(rank + 1) % ranks] = {value = -1, tensor = dt.zeros({2})}},
    }
    assert.same({{}, {}}, {load(path, state)})
    local neighbour = (rank + 1) % ranks
    assert.equal(neighbour, next(state.own))
    assert.is_nil(next(state.own, neighbour))
    assert.same({10 * neighbour, {neighbour, neighbour}},
      {state.own[neighbour].value, state.own[neighbour].tensor:tolist()})
    assert.same({2, 2, 2, 2, 2}, state.last:tolist())
    assert.same(last:coordinate() and {1, 1, 1, 1, 1} or {}, state.first:to_local():tolist())
  end)

  it("keeps a tie that only some ranks have", function()
    local x = dt.tensor({1, 2})
    save(path, {a = rank == 0 and x or nil, b = x})
    local state = {a = dt.zeros({2}), b = dt.zeros({2})}
    load(path, state)
    assert.same({{1, 2}, {1, 2}}, {state.a:tolist(), state.b:tolist()})
  end)

  it("refuses, on every rank, what would lose one rank's state", function()
    local is_last, last = rank == ranks - 1, ranks - 1
    local a, b = dt.ones({4}, {placements = {S0}}), dt.zeros({4}, {placements = {S0}})
    local function refused(state, ...) expect.failure(function() save(path, state) end, ...) end
    refused({x = dt.full({3}, is_last and 1 or 0)}, "x has different values on ranks 0 and " .. last, "dt.rank()")
    refused({step = is_last and 8 or 7}, "step is the number 7 on rank 0, but the number 8 on rank " .. last)
    refused({x = dt.zeros({is_last and 2 or 3})}, "x is float32 [3] on rank 0, but float32 [2] on rank " .. last)
    refused({g = dt.generator(rank)}, "g.seed is the number 0 on rank 0")
    refused({x = not is_last and a or nil}, ("rank %d has no piece of it"):format(last))
    refused({x = is_last and b or a}, ("rank %d has another tensor under that key"):format(last))
    refused({f = is_last and print or nil}, "f is a function")
    assert.is_false(dt.checkpoint.exists(path))
  end)

  it("refuses replicas that differ, and keeps the checkpoint that it had", function()
    local state = {x = dt.zeros({300000}, {mesh = dt.mesh()})}
    save(path, state)
    state.x:to_local()[7] = rank == ranks - 1 and 1 or 0
    expect.failure(function() save(path, state, {async = true}) end,
      ("x has different values on ranks 0 and %d, which are its replicas"):format(ranks - 1))
    load(path, state)
    assert.equal(0, state.x:to_local():max():item())
  end)

  it("changes no rank's state when only the last rank's value would overflow", function()
    save(path, {x = dt.arange(1, ranks + 1, {placements = {S0}}):to("float32") * (66000 / ranks)})
    local state = {x = dt.zeros({ranks}, {dtype = "float16", placements = {S0}})}
    expect.failure(function() load(path, state) end, "x: 66000 does not fit float16")
    assert.equal(0, state.x:max():item())
  end)

  it("resumes a sharded model in the other kind of mixed precision", function()
    local function start(dtype, compute_dtype)
      local model = dt.fully_shard(dt.nn.Linear(3, 5):to(dtype), dt.mesh(), {compute_dtype = compute_dtype})
      return {model = model, optimizer = dt.optim.AdamW(model)}
    end
    local first, second, third = start("float32", "bfloat16"), start "bfloat16", start("float32", "bfloat16")
    first.model(dt.ones({2, 3})):sum():backward()
    first.optimizer:step()
    save(path, first)
    load(path, second)
    save(path, second)
    load(path, third)
    assert.same(first.model.weight:tolist(), third.model.weight:tolist())
  end)

  it("refuses to load a tensor on only some ranks of its mesh", function()
    save(path, {x = dt.ones({4}), step = 1})
    local spread, on_first = dt.zeros({4}, {placements = {S0}}), dt.zeros({4}, {mesh = dt.mesh({1}, {ranks = {0}})})
    for _, x in ipairs {spread, on_first} do
      local state = {x = rank > 0 and x or nil, step = 0}
      expect.failure(function() load(path, state) end, "x lies on", "rank 0 has no piece of it")
      assert.equal(0, state.step)
    end
    assert.same({0, 0, 0, 0}, spread:tolist())
  end)

  it("stores once the equal copies that sub-meshes hold, and refuses unequal ones", function()
    local mesh = dt.mesh({2, -1}, {ranks = ranks == 3 and {0, 1} or nil})
    local row = mesh:coordinate() and mesh:sub(1)
    local x = row and counting({6}, {mesh = row, placements = {S0}}) or nil
    save(path, {x = x})
    assert.equal(math.floor(ranks / 2), #checkpoints.manifest(path).entries.x.pieces)
    local state = {x = dt.zeros({6})}
    load(path, state)
    assert.same({0, 1, 2, 3, 4, 5}, state.x:tolist())
    expect.failure(function() save(path, {x = x and x + mesh:coordinate()[1]}) end, "x has different values")
  end)

  it("changes no rank's state when only the last rank's block is damaged", function()
    local shape = {ranks * 64, 1024}
    save(path, {step = 5, x = counting(shape, {placements = {S0}})})
    if rank == 0 then
      local file = checkpoints.data_files(path)[ranks]
      local bytes = files.read(file)
      files.write(file, checkpoints.flip(bytes, #bytes, 7))
    end
    dt.barrier()
    local state = {step = 0, x = dt.zeros(shape, {placements = {S0}})}
    expect.failure(function() load(path, state) end, "x: ", ("rank-%d.safetensors"):format(ranks - 1), "damaged")
    assert.same({0, 0}, {state.step, state.x:abs():sum():item()})
  end)

  it("changes no rank's state when only the last rank's is refused", function()
    local function loader(samples) return dt.data.loader(dt.zeros({samples}), {batch_size = 2}) end
    local saved = {loader = loader(8), step = 5, x = dt.ones({3})}
    saved.loader:next()
    save(path, saved)
    local state = {loader = loader(rank == ranks - 1 and 9 or 8), step = 0, x = dt.zeros({3})}
    expect.failure(function() load(path, state) end, "loader: ", "another data set")
    assert.same({0, 0, {0, 0, 0}}, {state.loader:state_dict().position, state.step, state.x:tolist()})
  end)
end)
