-- Files and layouts: each rank reads its own piece, and one rank saves the global value for all.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local ffi = require "ffi"
local files = require "spec.support.files"
local layouts = require "spec.support.layouts"
local sampling = require "spec.support.sampling"

local SHAPES = {cube = {5, 3, 7}, empty = {0, 4}, matrix = {5, 3}, row = {1, 2}, scalar = {}}
local NAMES = {"cube", "empty", "matrix", "row", "scalar"}

-- Calls check(mesh, layout) for every layout of an array.
local function in_every_layout(array, check)
  for _, mesh in ipairs(layouts.meshes()) do
    for _, layout in ipairs(layouts.all(mesh, array)) do dt.scope(check, mesh, layout) end
  end
end

local function check_reads(array, read)
  in_every_layout(array, function(mesh, layout)
    local placements = layouts.placements(layout)
    local x = read({mesh = mesh, placements = placements, dtype = array.dtype})
    local text = layouts.text(placements)
    assert.equal(text, layouts.text(x.placements))
    assert.same(array, arrays.from_tensor(x), text)
    if not layouts.has_terms(layout) then
      local _, piece = layouts.place(array, mesh, layout, "")
      assert.same(piece, arrays.from_tensor(x:to_local()), text)
    end
  end)
end

describe("files", function()
  local folder
  before_each(function() folder = files.shared_folder() end)

  -- An .npy file that counts in the order of its bytes, and the plain tensor that it holds.
  local function counting_file(shape, fortran)
    local path, count = folder .. "/counting.npy", arrays.count(shape)
    if dt.rank() == 0 then
      local data = ffi.new("int32_t[?]", count)
      for i = 0, count - 1 do data[i] = i end
      files.write(path, files.npy(("{'descr':'<i4','fortran_order':%s,'shape':(%s,)}"):format(
        fortran and "True" or "False", table.concat(shape, ",")), ffi.string(data, 4 * count)))
    end
    dt.barrier()
    local flat = dt.arange(0, count, {dtype = "int32"})
    if not fortran then return path, flat:reshape(shape) end
    return path, flat:reshape({shape[3], shape[2], shape[1]}):permute({2, 1, 0})
  end

  describe("reading", function()
    for _, name in ipairs(NAMES) do
      it("gives the " .. name .. " of a safetensors file in every layout", function()
        local file = dt.safetensors.open(files.fixture("shapes.safetensors"))
        check_reads(files.counting(SHAPES[name]), function(opts) return file:read(name, opts) end)
      end)
    end

    it("gives a list of stored tensors as one stack, in every layout", function()
      local path, cube = folder .. "/parts.safetensors", dt.arange(0, 30, {dtype = "float32"}):reshape {3, 2, 5}
      if dt.rank() == 0 then dt.safetensors.save(path, {c = cube[0], a = cube[1], b = cube[2], odd = cube}) end
      dt.barrier()
      local file = dt.safetensors.open(path)
      check_reads(files.counting {3, 2, 5}, function(opts) return file:read({"c", "a", "b"}, opts) end)
      assert.matches('"odd"', files.failure(file.read, file, {"a", "odd"}))
    end)

    it("gives a range of the stored rows, in every layout", function()
      local path = folder .. "/rows.safetensors"
      if dt.rank() == 0 then dt.safetensors.save(path, {x = dt.arange(-10, 20):to("float32"):reshape {6, 5}}) end
      dt.barrier()
      local file = dt.safetensors.open(path)
      check_reads(files.counting {3, 5}, function(opts)
        return file:read("x", {mesh = opts.mesh, placements = opts.placements, rows = {2, 5}})
      end)
      for _, rows in ipairs {{-1, 2}, {3, 2}, {0, 7}} do
        assert.matches("no rows from", files.failure(file.read, file, "x", {rows = rows}))
      end
    end)

    it("gives a Fortran-order array in every layout, converted", function()
      check_reads(files.counting(SHAPES.cube, "int16"), function(opts)
        return dt.npy.load(files.fixture("npy/cube_fortran.npy"), opts)
      end)
    end)

    it("gives the pieces of arrays that take many staging blocks", function()
      local meshes = layouts.meshes()
      local mesh = meshes[#meshes]
      local cuts = {dt.Replicate(), dt.Shard(0), dt.Shard(1), dt.Shard(2), dt.StridedShard(1, 7),
        dt.StridedShard(2, 3)}
      for _, shape in ipairs({{3, 67, 3001}, {140001, 2, 3}}) do
        for _, fortran in ipairs({false, true}) do
          local path, whole = counting_file(shape, fortran)
          for i = #cuts, 1, -sampling.every(1) do
            local placements = {cuts[i], mesh.ndim == 2 and cuts[#cuts + 1 - i] or nil}
            local x = dt.npy.load(path, {mesh = mesh, placements = placements,
              dtype = i % 2 == 0 and "float64" or nil})
            assert.equal(0, x:full_tensor():ne(whole):sum():item(), layouts.text(placements))
          end
          dt.barrier()
        end
      end
    end)

    it("reads only this rank's rows or wide columns, and narrow columns in few calls", function()
      local ranks = dt.world_size()
      local function measure(shape, dim)
        local path = counting_file(shape)
        local bytes, calls = files.reads_so_far()
        dt.npy.load(path, {placements = {dt.Shard(dim)}})
        local bytes_after, calls_after = files.reads_so_far()
        dt.barrier()
        return bytes_after - bytes, calls_after - calls
      end
      for dim = 0, 1 do
        local samples = ranks > 1 and 16 * 4096 or 0
        assert.near(48 * 12288 * 4 / ranks + samples, measure({48, 12288}, dim), 16384) -- the header's read
      end
      assert.is_true(select(2, measure({50000, 12}, 1)) < 50)
    end)

    it("does not communicate, and gives a rank outside the mesh only the metadata", function()
      local last = dt.world_size() - 1
      local mesh, before = dt.mesh({1}, {ranks = {last}}), dt.comm_stats()
      local x = dt.npy.load(files.fixture("npy/cube.npy"), {mesh = mesh, placements = {dt.Shard(1)}})
      dt.npy.load(files.fixture("npy/cube.npy"), {placements = {dt.Partial()}})
      assert.same(before, dt.comm_stats())
      assert.equal(105, x:numel())
      assert.equal(dt.rank() == last and 105 or 0, x:to_local():numel())
    end)
  end)

  describe("saving", function()
    it("writes the global value from every layout, before any rank returns", function()
      local array, expected, count = files.counting(SHAPES.cube), files.read(files.fixture("npy/cube.npy")), 0
      local mesh = table.remove(layouts.meshes())
      for _, layout in ipairs(layouts.all(mesh, array)) do
        count = count + 1
        local path = ("%s/%d.npy"):format(folder, count)
        dt.npy.save(path, (layouts.place(array, mesh, layout, "save", arrays.STORAGES[count % 3 + 1])))
        assert.equal(expected, files.read(path), layouts.text(layouts.placements(layout)))
      end
    end)

    it("puts tensors from different meshes, and plain ones, in one file #transport", function()
      local last = dt.mesh({1}, {ranks = {dt.world_size() - 1}})
      local source = dt.safetensors.open(files.fixture("shapes.safetensors"))
      dt.safetensors.save(folder .. "/x", {
        cube = source:read("cube", {placements = {dt.StridedShard(2, 3)}}),
        empty = source:read("empty", {placements = {dt.Shard(1)}}),
        matrix = source:read("matrix", {mesh = last}),
        row = source:read("row"),
        scalar = source:read("scalar", {placements = {dt.Partial("max")}}),
      })
      assert.equal(files.read(files.fixture("shapes.safetensors")), files.read(folder .. "/x"))
      assert.equal("x", files.list(folder))
    end)

    it("writes large views, and results that are still in flight", function()
      local path, whole = counting_file({3, 67, 3001}, true)
      local sharded = dt.npy.load(path, {placements = {dt.Shard(2)}})
      local moving = sharded:redistribute({dt.Replicate()}, {async = true})
      dt.safetensors.save(folder .. "/x", {moving = moving, view = whole})
      local file = dt.safetensors.open(folder .. "/x")
      assert.equal(0, file:read("moving"):ne(whole):sum():item())
      assert.equal(0, file:read("view"):ne(whole):sum():item())
    end)

    it("needs only the ranks of the mesh", function()
      local last = dt.world_size() - 1
      local x = dt.arange(0, 9, {dtype = "float32", mesh = dt.mesh({1}, {ranks = {last}})})
      dt.npy.save(folder .. "/all", x)
      if dt.rank() == last then dt.npy.save(folder .. "/alone", x) end
      dt.barrier()
      assert.equal(files.read(files.fixture("npy/vector.npy")), files.read(folder .. "/all"))
      assert.equal(files.read(files.fixture("npy/vector.npy")), files.read(folder .. "/alone"))
    end)

    it("lets any rank save plain tensors, even to the same path as the others", function()
      for _ = 0, 3 * dt.rank() do
        dt.npy.save(folder .. "/x", dt.full({100000}, dt.rank()))
        local x = dt.npy.load(folder .. "/x")
        assert.equal(x:min():item(), x:max():item())
      end
      dt.barrier()
      assert.equal("x", files.list(folder))
    end)

    if dt.world_size() > 1 then
      it("refuses replicas, plain tensors and metadata that differ, on every rank", function()
        local last = dt.world_size() - 1
        local odd, x = dt.rank() == last and 1 or 0, dt.ones({5}, {placements = {dt.Shard(0)}})
        local replicated = dt.zeros({3}, {mesh = dt.mesh()})
        replicated:to_local():fill_(odd)
        local function refused(text, save, ...)
          assert.matches(text:format(last), files.failure(save, folder .. "/x", ...), 1, true)
        end
        refused("on ranks 0 and %d, which are its replicas", dt.npy.save, replicated)
        refused('"y" has different values on ranks 0 and %d', dt.safetensors.save, {x = x, y = dt.tensor(odd)})
        refused("ranks 0 and %d give different", dt.safetensors.save, {x = x}, {metadata = {note = tostring(odd)}})
        dt.barrier()
        assert.equal("", files.list(folder))
      end)
    end

    it("gives every rank the writer's error, and can go on afterwards #transport", function()
      local x = dt.ones({5}, {placements = {dt.Shard(0)}})
      assert.matches(('npy.save: "%s/none/x": cannot create it: No such file'):format(folder),
        files.failure(dt.npy.save, folder .. "/none/x", x), 1, true)
      assert.equal(5, x:sum():item())
    end)
  end)
end)
