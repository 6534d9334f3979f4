-- A checkpoint on the disk: its format, damage to it, the folder that it lives in, and `dtlua checkpoint`.

local cjson = require "cjson"
local checkpoints = require "spec.support.checkpoints"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local files = require "spec.support.files"
local job = require "spec.support.job"
local sampling = require "spec.support.sampling"

local save, load = dt.checkpoint.save, dt.checkpoint.load

-- Saved by three ranks. Every later release must load it, so it is never made again.
local VERSION_1 = job.root .. "/spec/fixtures/checkpoint"
local MATRIX = {{0, 1, 2, 3, 4}, {5, 6, 7, 8, 9}, {10, 11, 12, 13, 14}, {15, 16, 17, 18, 19}}

local function blank_state()
  return {
    model = {rows = dt.zeros({4, 5}), strided = dt.zeros({4, 5}, {dtype = "int64"}), tied = dt.zeros({4, 5})},
    scalar = dt.zeros({}, {dtype = "bfloat16"}), empty = dt.zeros({0, 2}), mask = dt.zeros({2}, {dtype = "bool"}),
    random = dt.generator(0), step = 0, notes = {},
  }
end

describe("a checkpoint's files", function()
  local root, path, count = job.temp_dir(), nil, 0
  before_each(function()
    count = count + 1
    path = root .. "/" .. count
  end)

  local function copy_fixture()
    files.shell("rm -rf %s && cp -r %s %s", path, VERSION_1, path)
  end

  local function refused(...)
    local state = blank_state()
    expect.failure(function() load(path, state) end, ...)
    assert.same({0, 0, 0}, {state.step, state.model.rows:abs():sum():item(), state.random:state().seed})
  end

  it("load as version 1 wrote them", function()
    local state = blank_state()
    assert.same({{}, {}}, {load(VERSION_1, state)})
    for _, matrix in pairs(state.model) do assert.same(MATRIX, matrix:tolist()) end
    assert.same({1.5, {true, false}, 1200}, {state.scalar:item(), state.mask:tolist(), state.step})
    assert.same({"café\0", -math.huge, {}, ["a.b"] = true}, state.notes)
    assert.is_true(state.random:state().seed == 0xfedcba9876543211ULL)
  end)

  it("are safetensors files, with the checksums that the manual describes", function()
    save(path, {x = dt.arange(0, 50000)})
    local manifest, text = checkpoints.manifest(path), files.read(path .. "/manifest.json")
    assert.equal(checkpoints.checksum(text:sub(32)), manifest.checksum)
    local file, expected = checkpoints.data_files(path)[1], ""
    local bytes, block = files.read(file), manifest.files[1].block_bytes
    for start = 1, #bytes, block do expected = expected .. checkpoints.checksum(bytes:sub(start, start + block - 1)) end
    assert.same({expected, #bytes}, {manifest.files[1].checksums, manifest.files[1].bytes})
    assert.is_true(dt.safetensors.open(file):read("x"):eq(dt.arange(0, 50000)):all():item())
  end)

  it("are refused with any bit flipped, cut anywhere, extended or missing", function()
    copy_fixture()
    for _, file in ipairs {path .. "/manifest.json", unpack(checkpoints.data_files(path))} do
      local bytes, name = files.read(file), file:match "[^/]*$"
      for position = 1, #bytes do
        if position <= 16 or position == #bytes or position % sampling.every(7) == 0 then
          files.write(file, checkpoints.flip(bytes, position, position % 8))
          refused(name)
          files.write(file, bytes:sub(1, position - 1))
          refused(name)
        end
      end
      files.write(file, bytes .. "\n")
      refused(name, "damaged")
      files.write(file, "version https://git-lfs.github.com/spec/v1\n")
      refused(name, "Git LFS pointer")
      os.remove(file)
      refused(name)
      files.write(file, bytes)
    end
    load(path, blank_state())
  end)

  it("are refused if the manifest is newer, or wrong in spite of its checksum", function()
    for _, case in ipairs {
      {'"version":1', '"version":2', "format version 2", "newer dtlua"},
      {'"generation":"', '"generation":"../', "a plain name inside the folder"},
      {'"name":"rank-0', '"name":"/tmp/rank-0', "a plain name inside the folder"},
      {'"block_bytes":65536', '"block_bytes":0', "a power of two"},
      {'"file":0', '"file":3', "one of the files"},
      {"[[0,2]],[[0,5]]", "[[0,1]],[[0,5]]", "model.rows", "exactly once"},
      {"[[2,4]],[[0,5]]", "[[1,3]],[[0,5]]", "model.rows", "exactly once"},
      {"[[2,4]],[[0,5]]", "[[2,5]],[[0,5]]", "within the shape"},
      {'"shape":[0,2]', '"shape":[0,4611686018427387904]', "too large"},
      {'"shape":[0,2]', '"shape":[0,1,1,1,1,1,1,1,1]', "at most 8"},
      {'"dtype":"bfloat16"', '"dtype":"float16"', "scalar: ", "lacks the float16 piece"},
      {'"tied":"model.rows"', '"tied":"model.tied"', "holds no tensor"},
      {'"value":"1200"', '"value":"os.exit()"', "step is not a valid number"},
      {'"entries":', '"entries":' .. ("["):rep(100000), "not valid JSON"},
    } do
      copy_fixture()
      checkpoints.forge(path, case[1], case[2])
      refused(unpack(case, 3))
    end
  end)

  it("are refused unread if the manifest is huge, or is not a file", function()
    copy_fixture()
    files.shell("truncate -s 5G %s", path .. "/manifest.json")
    refused("manifest.json", "over the limit")
    files.shell("cd %s && rm manifest.json && mkfifo manifest.json", path)
    refused("manifest.json", "not a regular file")
  end)

  it("are not read through links", function()
    local generation = checkpoints.manifest(VERSION_1).generation
    for _, name in ipairs {"manifest.json", generation, generation .. "/rank-1.safetensors"} do
      copy_fixture()
      files.shell("rm -r %s && ln -s %s %s", path .. "/" .. name, VERSION_1 .. "/" .. name, path .. "/" .. name)
      refused(name, "link")
    end
  end)

  it("never replace a file, or a folder that is not a checkpoint", function()
    files.shell("mkdir %s", path)
    for _, name in ipairs {"notes.txt", "manifest.json"} do
      local file = files.write(path .. "/" .. name, '{"name": "of some other program"}' .. (" "):rep(100))
      expect.failure(function() save(path, {step = 1}) end, name, "is not a checkpoint")
      expect.failure(function() save(file, {step = 1}) end, "a checkpoint is a folder")
      assert.equal(name, files.list(path))
      os.remove(file)
    end
    refused("not a checkpoint")
    save(path, {step = 1})
    assert.is_true(dt.checkpoint.exists(path))
  end)

  it("are kept, and do not pass for a new run, if the manifest was deleted", function()
    copy_fixture()
    os.remove(path .. "/manifest.json")
    files.write(path .. "/.dtlua-checkpoint", "")
    assert.is_true(dt.checkpoint.exists(path))
    refused("has no manifest.json", "data-651f721b4300665c holds the data of a finished save")
    expect.failure(function() save(path, {step = 0}) end, "put the manifest back")
    files.shell("cp %s %s", VERSION_1 .. "/manifest.json", path)
    local state = blank_state()
    load(path, state)
    assert.same(MATRIX, state.model.rows:tolist())
  end)

  it("of a first save that was killed just before its last step do not block the next", function()
    save(path, {x = dt.ones({2})})
    local generation = path .. "/" .. checkpoints.manifest(path).generation
    assert(os.rename(path .. "/manifest.json", generation .. "/manifest.draft"))
    assert.is_false(dt.checkpoint.exists(path))
    save(path, {step = 1})
    assert.equal(".dtlua-checkpoint " .. checkpoints.manifest(path).generation .. " manifest.json", files.list(path))
  end)

  -- NFS forgets that a name was missing when its folder is opened and found to have changed.
  it("are called missing only after each folder on the way has been opened anew", function()
    local NONBLOCK, IN_OPEN, EVENT_BYTES = 2048, 32, 16
    ffi.cdef [[
      int watch_start(int) asm("inotify_init1"); int watch_add(int, const char *, uint32_t) asm("inotify_add_watch");
      long watch_read(int, void *, size_t) asm("read"); int watch_stop(int) asm("close");
    ]]
    files.shell("mkdir %s", path)
    for _, look in ipairs {dt.checkpoint.exists, dt.npy.load, function(missing) load(missing, {step = 0}) end} do
      local watch = ffi.C.watch_start(NONBLOCK)
      assert.is_true(ffi.C.watch_add(watch, path, IN_OPEN) >= 0)
      pcall(look, path .. "/runs/first")
      assert.equal(EVENT_BYTES, tonumber(ffi.C.watch_read(watch, ffi.new("char[256]"), 256)))
      ffi.C.watch_stop(watch)
    end
  end)

  it("replace a checkpoint, even a damaged one, and only what saves wrote in it", function()
    save(path, {x = dt.ones({2})})
    local old = checkpoints.manifest(path).generation
    files.shell("cd %s && mkdir data-0123456789abcdef data-mine && touch data-0123456789abcdef/rank-7.safetensors "
      .. "data-mine/rank-0.safetensors notes.txt %s && echo broken > manifest.json", path, old .. "/mine.txt")
    save(path .. "/", {x = dt.ones({2})})
    local new = checkpoints.manifest(path).generation
    local expected = {".dtlua-checkpoint", old, new, "data-mine", "manifest.json", "notes.txt"}
    table.sort(expected)
    assert.equal(table.concat(expected, " "), files.list(path))
    assert.same({"mine.txt", "rank-0.safetensors", "rank-0.safetensors"},
      {files.list(path .. "/" .. old), files.list(path .. "/" .. new), files.list(path .. "/data-mine")})
  end)

  describe("under `dtlua checkpoint`", function()
    local function run(...)
      return job.run {options = {"checkpoint", ...}}
    end

    it("are listed", function()
      local listing = run("inspect", VERSION_1).stdout:gsub("  +", "  ")
      for _, line in ipairs {
        "format version 1, 13 keys", "model.rows  float32 [4, 5] in 2 pieces", "model.tied  tied to model.rows",
        "step  1200", 'notes[1]  "caf\\195\\169\\000"',
      } do
        assert.matches(line, listing, 1, true)
      end
    end)

    it("are verified", function()
      copy_fixture()
      assert.matches("is intact", run("verify", path).stdout)
      local file = checkpoints.data_files(path)[3]
      files.write(file, checkpoints.flip(files.read(file), 20, 0))
      for _, result in ipairs {run("verify", path), run("export", path, path .. ".safetensors")} do
        assert.equal(1, result.status)
        assert.matches('rank-2.safetensors": the file is damaged', result.stderr, 1, true)
      end
      assert.is_nil(io.open(path .. ".safetensors"))
    end)

    it("are exported, whole or in part", function()
      assert.equal(0, run("export", VERSION_1, path).status)
      local whole = dt.safetensors.open(path)
      assert.same({"empty", "mask", "model.rows", "model.strided", "model.tied", "scalar"}, whole:names())
      assert.same({MATRIX, 1.5, "1200"},
        {whole:read("model.strided"):tolist(), whole:read("scalar"):item(), whole:metadata().step})
      assert.equal(0, run("export", VERSION_1, path, "model").status)
      assert.same(MATRIX, dt.safetensors.open(path):read("tied"):tolist())
      assert.same({format = "pt"}, cjson.decode(files.read(path):match("%b{}", 9)).__metadata__)
      assert.matches("no tensor under mode;", run("export", VERSION_1, path, "mode").stderr)
    end)

    it("need a known action", function()
      local result = run("verfy", VERSION_1)
      assert.same({2, 2}, {result.status, run("export", VERSION_1).status})
      assert.matches('did you mean "verify"', result.stderr)
    end)
  end)
end)
