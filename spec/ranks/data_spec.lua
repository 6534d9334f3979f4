-- The data loader on a mesh: the same batches in every layout, and each rank reads only its part.

local arrays = require "spec.support.arrays"
local batches = require "spec.support.batches"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local layouts = require "spec.support.layouts"
local sampling = require "spec.support.sampling"

local function shuffled(source, mesh, placements)
  return dt.data.loader(source, {batch_size = 5, shuffle = true, seed = 9, mesh = mesh, placements = placements})
end

describe("a data loader", function()
  -- Eleven samples of three numbers, so the last batch has one row.
  local whole, array_file, token_file, order

  setup(function()
    local folder = files.shared_folder()
    whole, array_file, token_file = dt.arange(33):reshape({11, 3}), folder .. "/rows.npy", folder .. "/tokens"
    if dt.rank() == 0 then
      dt.npy.save(array_file, whole)
      files.write(token_file, string.char(unpack(dt.arange(34):tolist())))
    end
    dt.barrier()
    order = batches.samples(shuffled(dt.arange(11)))
  end)

  local function all_sources()
    return {whole, array_file, dt.data.tokens(token_file, {dtype = "uint8", sequence_length = 3})}
  end

  -- The rows of the batch that starts at a position, plus `shift`.
  local function expected(position, shift)
    local values = {}
    for row = position + 1, math.min(position + 5, 11) do
      for i = 0, 2 do values[#values + 1] = 3 * order[row] + i + shift end
    end
    return {dtype = "int64", shape = {#values / 3, 3}, values = values}
  end

  it("gives the one-rank batches in every layout, without communicating", function()
    for _, mesh in ipairs(layouts.meshes()) do
      local all = layouts.all(mesh, expected(0, 0))
      for number = 1, #all, sampling.every(1) do
        local layout = all[number]
        local text = layouts.text(layouts.placements(layout))
        local loader = shuffled(all_sources(), mesh, layouts.placements(layout))
        for position = 0, 10, 5 do
          for i, x in ipairs(expect.no_traffic(function() return {loader:next()} end)) do
            local array = expected(position, i == 4 and 1 or 0)
            local is_scaled = array.shape[1] < 5 and text:find "Shard%(0, sizes" -- the last batch is short
            if not is_scaled then assert.equal(text, layouts.text(x.placements)) end
            if is_scaled or layouts.has_terms(layout) then
              assert.same(array, arrays.from_tensor(x), text)
            else
              assert.same(select(2, layouts.place(array, mesh, layout, "")), arrays.from_tensor(x:to_local()), text)
            end
          end
        end
      end
    end
  end)

  it("gives each tensor its own placements", function()
    local mesh = dt.mesh({-1}, {names = {"tp"}})
    local x, y = shuffled({array_file, dt.arange(11)}, mesh, {{tp = dt.Shard(-1)}, {}}):next()
    assert.same({dt.Shard(1), dt.Replicate()}, {x.placements[1], y.placements[1]})
    assert.same(expected(0, 0), arrays.from_tensor(x))
    assert.same({unpack(order, 1, 5)}, y:tolist())
  end)

  it("brings the rows of a tensor on the CPU to the mesh's device", function()
    local x = shuffled(whole:to("cpu"), dt.mesh(), {dt.Shard(0)}):next()
    assert.equal(dt.default_device(), x.device)
    assert.same(expected(0, 0), arrays.from_tensor(x))
  end)

  it("takes batches from a distributed tensor", function()
    for _, placement in ipairs {dt.Replicate(), dt.Shard(0), dt.Shard(1)} do
      local x = shuffled(dt.distribute_tensor(whole, dt.mesh(), {placement}), nil, {dt.Shard(0)}):next()
      assert.equal(dt.Shard(0), x.placements[1])
      assert.same(expected(0, 0), arrays.from_tensor(x))
    end
  end)

  it("continues on another mesh, whose outsiders get only the shape", function()
    local original = shuffled(all_sources(), dt.mesh(), {dt.Shard(0)})
    original:next()
    local last = dt.mesh({1}, {ranks = {dt.world_size() - 1}})
    local resumed = shuffled(all_sources(), last, {dt.Shard(1)})
    resumed:load_state_dict(original:state_dict())
    for i, x in ipairs {resumed:next()} do
      assert.same({5, 3}, {x:size(0), x:size(1)})
      assert.equal(last:coordinate() and 15 or 0, x:to_local():numel())
      assert.same(expected(5, i == 4 and 1 or 0), arrays.from_tensor(x:redistribute(dt.mesh(), {dt.Replicate()})))
    end
  end)

  it("lets one rank take replicated batches of a plain tensor while the others wait", function()
    local loader = dt.data.loader(dt.arange(4), {batch_size = 2, mesh = dt.mesh()})
    local function take() assert.same({0, 1}, loader:next():to_local():tolist()) end
    if dt.rank() == 0 then take() end
    dt.barrier()
    if dt.rank() > 0 then take() end
  end)

  it("reads only this rank's bytes", function()
    local path, length = files.shared_folder() .. "/long", 12 * 4096
    if dt.rank() == 0 then files.write(path, ("x"):rep(24 * length + 1)) end
    dt.barrier()
    local function bytes_read() return tonumber(files.read("/proc/self/io"):match("rchar: (%d+)")) end
    for dim = 0, 1 do
      local source = dt.data.tokens(path, {dtype = "uint8", sequence_length = length})
      local loader = shuffled(source, dt.mesh(), {dt.Shard(dim)})
      local before = bytes_read()
      local x = loader:next()
      assert.near(2 * x:to_local():numel(), bytes_read() - before, 1000)
    end
  end)
end)
