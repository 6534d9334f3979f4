-- The safetensors format on one rank: what Python wrote, what it would refuse, and what is written for it.

local dt = require "dtlua"
local files = require "spec.support.files"
local job = require "spec.support.job"

local function contains(text, message)
  assert.matches(text, message, 1, true)
end

local function entry(dtype, shape, offsets)
  return ('{"dtype":"%s","shape":%s,"data_offsets":%s}'):format(dtype, shape, offsets)
end

local BYTE = entry("U8", "[1]", "[0,1]")
local LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"

describe("safetensors", function()
  local folder
  before_each(function() folder = job.temp_dir() end)

  local function open_bytes(bytes)
    return dt.safetensors.open(files.write(folder .. "/x.safetensors", bytes))
  end

  describe("a file that Python wrote", function()
    it("gives every dtype's values", function()
      local file = dt.safetensors.open(files.fixture("dtypes.safetensors"))
      for _, sample in ipairs(files.SAMPLES) do
        assert.same({dtype = sample.dtype, shape = {2, 3}}, file:info(sample.dtype))
        assert.equal(sample.dtype, file:read(sample.dtype).dtype)
        assert.same(sample.values, file:read(sample.dtype):tolist())
        assert.is_nil(file:read(sample.dtype).mesh)
      end
      dt.npy.save(folder .. "/complex.npy", file:read("complex64"))
      assert.equal(files.read(files.fixture("npy/complex64.npy")), files.read(folder .. "/complex.npy"))
    end)

    it("converts to the dtype that is asked for", function()
      local file = dt.safetensors.open(files.fixture("dtypes.safetensors"))
      local wide = file:read("bfloat16", {dtype = "float64"})
      assert.equal("float64", wide.dtype)
      assert.same({{0.5, -1.5, 2}, {-256, 0.125, 96}}, wide:tolist())
      assert.same({{0, -1, 2}, {-256, 0, 96}}, file:read("float32", {dtype = "int16"}):tolist())
    end)

    it("lists sorted names and metadata, in tables that are the caller's own", function()
      local file = dt.safetensors.open(files.fixture("shapes.safetensors"))
      file:names()[1] = "changed"
      file:info("cube").shape[1] = 0
      assert.same({"cube", "empty", "matrix", "row", "scalar"}, file:names())
      assert.same({5, 3, 7}, file:info("cube").shape)
      assert.same({}, file:info("scalar").shape)
      assert.same({}, file:metadata())
      assert.same({format = "pt", ["café"] = 'a "b"\n'},
        dt.safetensors.open(files.fixture("dtypes.safetensors")):metadata())
    end)

    it("lists what no tensor can hold, and refuses only to read it", function()
      local file = dt.safetensors.open(files.fixture("unsupported.safetensors"))
      assert.same({dtype = "F8_E4M3", shape = {2, 3}}, file:info("eighth"))
      assert.equal(9, #file:info("deep").shape)
      assert.same({1}, file:read("fine"):tolist())
      contains('unsupported.safetensors": tensor "eighth": no dtype holds its type, F8_E4M3',
        files.failure(file.read, file, "eighth"))
      contains("its type, U64", files.failure(file.read, file, "unsigned", {dtype = "int64"}))
      contains("it has 9 dims", files.failure(file.read, file, "deep"))
    end)
  end)

  describe("an unusual file", function()
    it("may be misaligned and unpadded, with any key order, extra fields and null metadata", function()
      local file = open_bytes(files.safetensors(' {"b":{"data_offsets":[1,5],"more":[{}],"shape":[],'
        .. '"dtype":"F32"},"__metadata__":null,"a":' .. BYTE .. "}", "\7\0\0\192\63"))
      assert.same({7}, file:read("a"):tolist())
      assert.equal(1.5, file:read("b"):item())
    end)

    it("may have no tensors", function()
      assert.same({}, open_bytes(files.safetensors("{}")):names())
    end)

    it("may have a header whose length looks like the start of a pickle", function()
      assert.same({}, open_bytes(files.safetensors("{}" .. (" "):rep(0x0280 - 2))):names())
    end)

    it("has true for every bool byte but 0", function()
      local bools = entry("BOOL", "[4]", "[0,4]")
      local file = open_bytes(files.safetensors('{"a":' .. bools .. "}", "\0\1\2\255"))
      assert.equal(3, file:read("a"):sum():item())
      dt.npy.save(folder .. "/bools.npy", file:read("a"))
      assert.equal("\0\1\1\1", files.read(folder .. "/bools.npy"):sub(-4))
    end)

    it("may list an empty tensor whose other sizes are too large to make", function()
      local huge = entry("U8", "[0,4611686018427387904,4611686018427387904]", "[0,0]")
      local file = open_bytes(files.safetensors('{"a":' .. huge .. "}"))
      contains("overflows", files.failure(file.read, file, "a"))
    end)
  end)

  describe("a malformed file", function()
    local function one(text, data) return files.safetensors('{"a":' .. text .. "}", data) end
    local function two(first, second, data) return one(first .. ',"b":' .. second, data) end
    local cases = {
      {"no bytes", "", "the file is empty"},
      {"only a part of the length", "\2\0\0", "3 bytes are too few"},
      {"a header over the limit", files.little_endian(100000001, 8) .. "{}", "over the limit of 100000000"},
      {"a header length near 2^64", ("\255"):rep(8) .. "{}", "claims 18446744073709551615 bytes"},
      {"a header longer than the file", files.little_endian(640, 8) .. "{}", "cut short"},
      {"an empty header", files.safetensors("", "x"), "not valid JSON"},
      {"broken JSON", files.safetensors('{"a":'), "not valid JSON"},
      {"a list for a header", files.safetensors("[]"), "not a JSON object"},
      {"NUL padding", files.safetensors("{}\0\0"), "NUL byte"},
      {"text after the JSON", files.safetensors("{} x"), "not valid JSON"},
      {"a name that is not UTF-8", files.safetensors('{"\255":' .. BYTE .. "}", "x"), "not valid JSON"},
      {"deep nesting", one(("["):rep(100000)), "not valid JSON"},
      {"a repeated name", one(BYTE .. ',"a":' .. BYTE, "x"), "duplicate"},
      {"a number for an entry", one("3"), 'tensor "a": its entry is not a JSON object'},
      {"no dtype", one('{"shape":[],"data_offsets":[0,1]}', "x"), '"dtype" must be a string'},
      {"no shape", one('{"dtype":"U8","data_offsets":[0,1]}', "x"), '"shape" must be a list'},
      {"no offsets", one('{"dtype":"U8","shape":[]}', "x"), '"data_offsets" must be two'},
      {"an unknown dtype", one(entry("F33", "[1]", "[0,1]"), "x"), 'the dtype "F33" is unknown'},
      {"a negative size", one(entry("U8", "[-1,-1]", "[0,1]"), "x"), '"shape" must be a list'},
      {"a float size", one(entry("U8", "[1.0]", "[0,1]"), "x"), '"shape" must be a list'},
      {"a size past 2^63", one(entry("U8", "[18446744073709551617]", "[0,1]"), "x"), "too big"},
      {"sizes that overflow", one(entry("U8", "[4294967296,4294967296]", "[0,0]")), "overflows"},
      {"half a byte", one(entry("F4", "[3]", "[0,1]"), "x"), "do not fill whole bytes"},
      {"three offsets", one(entry("U8", "[1]", "[0,1,2]"), "x"), '"data_offsets" must be two'},
      {"a negative offset", one(entry("U8", "[1]", "[-1,0]"), "x"), '"data_offsets" must be two'},
      {"reversed offsets", one(entry("U8", "[1]", "[1,0]"), "x"), "its offsets are 1 to 0"},
      {"a size unlike its shape's", one(entry("F32", "[2]", "[0,4]"), "xxxx"), "need 8 bytes"},
      {"a gap at the start", one(entry("U8", "[1]", "[1,2]"), "xx"), 'gap of 1 bytes before tensor "a"'},
      {"a gap inside", two(BYTE, entry("U8", "[1]", "[3,4]"), "xxxx"), 'gap of 2 bytes before tensor "b"'},
      {"an overlap", two(BYTE, entry("U8", "[2]", "[0,2]"), "xx"), 'tensors "a" and "b" overlap'},
      {"missing bytes", one(BYTE), "need 1 bytes of data, and it has 0"},
      {"trailing bytes", one(BYTE, "xxx"), "2 trailing bytes"},
      {"a number in the metadata", files.safetensors('{"__metadata__":{"n":1}}'), '"n" is not a string'},
      {"a list for metadata", files.safetensors('{"__metadata__":[]}'), "not an object of strings"},
      {"a Git LFS pointer", LFS_POINTER, "this is a Git LFS pointer"},
      {"a zip archive", files.read(files.fixture("archive.npz")), "this is a zip archive"},
      {"a pickle", files.read(files.fixture("list.pickle")), "this is a Python pickle"},
      {"an .npy file", files.read(files.fixture("npy/vector.npy")), "this is an .npy file"},
      {"a web page", "<!DOCTYPE html><title>Not found</title>", "this is a web page"},
    }
    for _, case in ipairs(cases) do
      it("is refused by name: " .. case[1], function()
        local message = files.failure(open_bytes, case[2])
        contains(('safetensors.open: "%s/x.safetensors": '):format(folder), message)
        contains(case[3], message)
      end)
    end

    it("is refused wherever it is cut", function()
      local whole = files.read(files.fixture("unsupported.safetensors"))
      for length = 0, #whole - 1 do
        contains("x.safetensors", files.failure(open_bytes, whole:sub(1, length)))
      end
    end)

    it("is an error to read if it shrinks while open", function()
      local file = open_bytes(files.read(files.fixture("shapes.safetensors")))
      files.write(folder .. "/x.safetensors", "")
      contains("cut short after it was opened", files.failure(file.read, file, "cube"))
    end)

    it("is refused without waiting if it is missing or a pipe", function()
      contains('/none": cannot open it: No such file', files.failure(dt.safetensors.open, folder .. "/none"))
      files.shell("mkfifo %s", folder .. "/pipe")
      contains("not a regular file", files.failure(dt.safetensors.open, folder .. "/pipe"))
    end)
  end)

  describe("a model", function()
    local function put(name, value)
      files.write(folder .. "/" .. name, files.safetensors('{"a":' .. BYTE .. "}", string.char(value)))
    end
    local function put_index(map, name)
      files.write(folder .. "/" .. (name or "model.safetensors.index.json"), '{"weight_map":' .. map .. "}")
    end
    local function value_in(path) return dt.safetensors.open(path):read("a"):item() end

    it("is opened by its folder or its index", function()
      for _, path in ipairs({"sharded", "sharded/", "sharded/model.safetensors.index.json"}) do
        local model = dt.safetensors.open(files.fixture(path))
        assert.same({"cube", "matrix", "row"}, model:names())
        assert.same({format = "pt"}, model:metadata())
        assert.same({{0, 1}}, model:read("row"):tolist())
        assert.equal(104 * 105 / 2, model:read("cube"):sum():item())
      end
    end)

    it("is found in a folder by the usual names first, then as the only one", function()
      put("adapter.safetensors", 1)
      put("._adapter.safetensors", 0)
      assert.equal(1, value_in(folder))
      put("part.safetensors", 2)
      contains("has 2 files named *.safetensors", files.failure(value_in, folder))
      put_index('{"a":"part.safetensors"}', "other.safetensors.index.json")
      assert.equal(2, value_in(folder))
      put_index('{"a":"adapter.safetensors"}')
      assert.equal(1, value_in(folder))
      put("model.safetensors", 3)
      assert.equal(3, value_in(folder))
    end)

    it("may consist of links, as in a Hugging Face cache", function()
      put("blob1", 5)
      put_index('{"a":"sub/é 1..safetensors"}', "blob2")
      files.shell("cd %s && mkdir -p snapshot/sub && ln -s ../../blob1 'snapshot/sub/é 1..safetensors' && "
        .. "ln -s ../blob2 snapshot/model.safetensors.index.json", folder)
      assert.equal(5, value_in(folder .. "/snapshot"))
    end)

    it("may not name a file outside its folder", function()
      put("out", 1)
      files.shell("mkdir -p %s", folder .. "/model/sub")
      for _, name in ipairs({"../out", "sub/../../out", ".//../out", "..", folder .. "/out"}) do
        put_index(('{"a":"%s"}'):format(name), "model/model.safetensors.index.json")
        contains(('index.json": tensor "a" maps to "%s", which leaves the folder'):format(name),
          files.failure(value_in, folder .. "/model"))
      end
    end)

    it("says which of its files is missing or wrong", function()
      contains("the folder has no safetensors file", files.failure(value_in, folder))
      files.write(folder .. "/pytorch_model.bin", "PK\3\4")
      contains("pytorch_model.bin is a PyTorch pickle", files.failure(value_in, folder))
      put("one", 1)
      files.write(folder .. "/pointer", LFS_POINTER)
      for _, case in ipairs({
        {'{"a":"two"}', '/two": cannot open it'},
        {'{"a":"one","b":"one"}', '/one": it has no tensor "b"'},
        {'{"a":"one","b":"pointer"}', '/pointer": this is a Git LFS pointer'},
        {'{"a":3}', 'index.json": tensor "a" does not map to a file name'},
        {'{"a":""}', "does not map to a file name"},
        {'{"a":"one\\u0000"}', "the index is not valid JSON"},
        {'{"a":"one","a":"one"}', "duplicate"},
        {"[]", 'it has no "weight_map" object'},
      }) do
        put_index(case[1])
        contains(case[2], files.failure(value_in, folder))
      end
    end)
  end)

  describe("an open file", function()
    local path = files.fixture("shapes.safetensors")

    it("reports a wrong argument at the caller's line", function()
      local file = dt.safetensors.open(path)
      for _, case in ipairs({
        {function() file:read("matrx") end, 'has no tensor "matrx" (did you mean "matrix"?)'},
        {function() file:info(3) end, "the name must be a string"},
        {function() file.read("row") end, "call methods with a colon"},
        {function() file:read("row", {dtpye = "int8"}) end, "dtpye"},
        {function() file:read("row", {placements = {dt.Shard(2)}}) end, "cannot shard dim 2"},
        {function() dt.safetensors.open() end, "the path must be a string"},
        {function() dt.safetensors.open("") end, "the path is empty"},
        {function() dt.safetensors.open(path .. "\0.json") end, "NUL byte"},
      }) do
        local message = files.failure(case[1])
        contains(("safetensors_spec.lua:%d: "):format(debug.getinfo(case[1]).linedefined), message)
        contains(case[2], message)
      end
    end)

    it("is an error to use once closed, while its tensors live on", function()
      local file = dt.safetensors.open(path)
      local row = file:read("row")
      file:close()
      file:close()
      for _, call in ipairs({{"names"}, {"info", "row"}, {"metadata"}, {"read", "row"}}) do
        contains('shapes.safetensors" is closed', files.failure(file[call[1]], file, unpack(call, 2)))
      end
      assert.same({{0, 1}}, row:tolist())
    end)

    it("need not be closed, even with few descriptors to spare", function()
      local script = files.write(folder .. "/script.lua", [[
        local dt = require "dtlua"
        local total = 0
        for _ = 1, 500 do
          collectgarbage("stop")
          total = total + #dt.safetensors.open(arg[1]):names()
        end
        print(total)]])
      assert.equal("2500\n", files.shell("ulimit -n 64 && %s %s %s", job.root .. "/bin/dtlua",
        script, path))
    end)
  end)

  describe("saving", function()
    it("writes the same bytes as Python", function()
      local source, tensors = dt.safetensors.open(files.fixture("shapes.safetensors")), {}
      for _, name in ipairs(source:names()) do tensors[name] = source:read(name) end
      dt.safetensors.save(folder .. "/x", tensors)
      assert.equal(files.read(files.fixture("shapes.safetensors")), files.read(folder .. "/x"))
    end)

    it("sorts the names, and aligns the data by putting wide dtypes first", function()
      dt.safetensors.save(folder .. "/x", {b = dt.tensor(1.5), a = dt.tensor({7}, {dtype = "uint8"})},
        {metadata = {z = "1", y = "é"}})
      local json = '{"__metadata__":{"y":"é","z":"1"},"a":' .. entry("U8", "[1]", "[4,5]") .. ',"b":'
        .. entry("F32", "[]", "[0,4]") .. "}"
      local padded = json .. (" "):rep(-#json % 8)
      assert.equal(files.safetensors(padded, "\0\0\192\63\7"), files.read(folder .. "/x"))
    end)

    it("keeps every dtype, any name, and no tensors at all", function()
      local path, tensors = folder .. "/modèle à moi.safetensors", {}
      for _, sample in ipairs(files.SAMPLES) do
        tensors['"%s" \\ 🙂\n' .. sample.dtype] = dt.tensor(sample.values, {dtype = sample.dtype})
      end
      dt.safetensors.save(path, tensors)
      local file = dt.safetensors.open(path)
      for _, sample in ipairs(files.SAMPLES) do
        local x = file:read('"%s" \\ 🙂\n' .. sample.dtype)
        assert.same({sample.dtype, sample.values}, {x.dtype, x:tolist()})
      end
      dt.safetensors.save(path, {})
      assert.same({}, dt.safetensors.open(path):names())
    end)

    it("replaces a file through a link, keeps its mode, and does not disturb its readers", function()
      local path, link = folder .. "/x", folder .. "/link"
      dt.safetensors.save(path, {a = dt.tensor(1)})
      local old = dt.safetensors.open(path)
      files.shell("chmod 600 %s && ln -s x %s", path, link)
      dt.safetensors.save(link, {a = dt.tensor(2)})
      assert.equal(1, old:read("a"):item())
      assert.equal(2, dt.safetensors.open(path):read("a"):item())
      assert.equal("600\n", files.shell("stat -c %%a %s", path))
      assert.equal("link x", files.list(folder))
    end)

    it("refuses what the format cannot hold, and leaves nothing behind", function()
      local path, x, freed = folder .. "/x", dt.zeros({2}), dt.zeros({2})
      freed:free()
      files.shell("mkfifo %s", folder .. "/pipe")
      for _, case in ipairs({
        {"must be a table keyed by name", path, x},
        {"must be a table keyed by name", path},
        {"a key of tensors must be a string", path, {x}},
        {'"a"', path, {a = 3}},
        {"freed", path, {a = freed}},
        {"NUL byte", path, {["a\0b"] = x}},
        {"not UTF-8", path, {["\255"] = x}},
        {'reserves the name "__metadata__"', path, {__metadata__ = x}},
        {'metadata "n" must be a string', path, {a = x}, {metadata = {n = 1}}},
        {"not UTF-8", path, {a = x}, {metadata = {n = "\255"}}},
        {"metadata must be a table", path, {a = x}, {metadata = false}},
        {'did you mean "metadata"', path, {a = x}, {metdata = {}}},
        {'/none/x": cannot create it: No such file', folder .. "/none/x", {a = x}},
        {"this is a folder", folder, {a = x}},
        {"not a regular file", folder .. "/pipe", {a = x}},
      }) do
        contains(case[1], files.failure(dt.safetensors.save, unpack(case, 2, 4)))
      end
      assert.equal("pipe", files.list(folder))
    end)
  end)
end)
