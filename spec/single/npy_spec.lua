-- The .npy format on one rank: what NumPy wrote, what it would refuse, and what is written for it.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local files = require "spec.support.files"
local job = require "spec.support.job"

local function fixture(name)
  return files.fixture("npy/" .. name .. ".npy")
end

local function dict(descr, shape)
  return ("{'descr': '%s', 'fortran_order': False, 'shape': %s, }\n"):format(descr, shape)
end

describe("npy", function()
  local folder, path
  setup(function()
    folder = job.temp_dir()
    path = folder .. "/données 1.npy"
  end)

  local function load_bytes(bytes)
    return dt.npy.load(files.write(path, bytes))
  end

  local function saved_bytes(x)
    dt.npy.save(path, x)
    return files.read(path)
  end

  for _, sample in ipairs(files.SAMPLES) do
    local dtype = sample.dtype
    if dtype ~= "bfloat16" then
      it("loads NumPy's " .. dtype .. " in either byte order, and saves the same bytes", function()
        local one_byte = dtype == "bool" or dtype:find("int8")
        for _, name in ipairs({dtype, not one_byte and dtype .. "_big_endian" or nil}) do
          local x = dt.npy.load(fixture(name))
          assert.same({dtype, sample.values}, {x.dtype, x:tolist()})
        end
        assert.equal(files.read(fixture(dtype)), saved_bytes(dt.tensor(sample.values, {dtype = dtype})))
      end)
    end
  end

  it("swaps the two halves of a big-endian complex number separately", function()
    assert.equal(files.read(fixture("complex64")), saved_bytes(dt.npy.load(fixture("complex64_big_endian"))))
  end)

  it("widens uint16 and uint32", function()
    local short, long = dt.npy.load(fixture("uint16")), dt.npy.load(fixture("uint32_big_endian"))
    assert.same({"int32", {0, 258, 65535}}, {short.dtype, short:tolist()})
    assert.same({"int64", {0, 66051, 2 ^ 32 - 1}}, {long.dtype, long:tolist()})
    assert.same({0, 258, 65535}, dt.npy.load(fixture("uint16"), {dtype = "float32"}):tolist())
  end)

  it("loads every version and order, and saves as NumPy does", function()
    for _, case in ipairs({{"vector", {9}}, {"version2", {9}, "vector"}, {"version3", {9}, "vector"},
      {"cube", {5, 3, 7}}, {"cube_fortran", {5, 3, 7}, "cube"}, {"empty", {0, 4}}}) do
      local x = dt.npy.load(fixture(case[1]))
      assert.same(files.counting(case[2]), arrays.from_tensor(x))
      assert.equal(files.read(fixture(case[3] or case[1])), saved_bytes(x))
    end
    assert.same({dtype = "float32", shape = {}, values = {7}},
      arrays.from_tensor(dt.npy.load(fixture("scalar"))))
    assert.equal(files.read(fixture("scalar")), saved_bytes(dt.tensor(7)))
  end)

  it("saves a view's values, not its storage", function()
    for _, storage in ipairs(arrays.STORAGES) do
      local view = arrays.to_tensor(files.counting({5, 3, 7}), storage)
      assert.equal(files.read(fixture("cube")), saved_bytes(view))
    end
    local repeated = dt.tensor({{1}, {2}}, {dtype = "uint8"}):expand({2, 3})
    assert.equal("\n\1\1\1\2\2\2", saved_bytes(repeated):sub(-7))
  end)

  it("accepts the other ways to write the header, and bytes after the data", function()
    for _, text in ipairs({
      '{"shape":(1,2),"fortran_order":False,"descr":"u1"}',
      "{ 'descr' : '=u1' ,\n\t'fortran_order' : True , 'shape' : ( 1L , 2L , ) , }   \n",
    }) do
      assert.same({{3, 4}}, load_bytes(files.npy(text, "\3\4more")):tolist())
    end
  end)

  it("has true for every bool byte but 0", function()
    assert.equal("\0\1\1", saved_bytes(load_bytes(files.npy(dict("|b1", "(3,)"), "\0\2\255"))):sub(-3))
  end)

  for _, case in ipairs({
    {"no bytes", "", "the file is empty"},
    {"text", "1,2,3\n4,5,6\n", "this is not an .npy file"},
    {"an .npz archive", files.read(files.fixture("archive.npz")), "this is a zip archive"},
    {"a pickle", files.read(files.fixture("list.pickle")), "this is a Python pickle"},
    {"a Git LFS pointer", "version https://git-lfs.github.com/spec/v1\n", "this is a Git LFS pointer"},
    {"objects", files.read(fixture("object")), "object array, which is a Python pickle"},
    {"records", files.read(fixture("structured")), "structured array"},
    {"uint64", files.read(fixture("uint64")), 'no dtype holds NumPy\'s type "<u8"'},
    {"an empty type", files.npy(dict("", "()"), "x"), 'type ""'},
    {"version 4", "\x93NUMPY\4\0\2\0\0\0{}", "version is 4.0"},
    {"a header over NumPy's limit", files.npy(dict("|u1", "()") .. (" "):rep(10000), "x"), "limit of 10000"},
    {"a header of 4 GiB", "\x93NUMPY\2\0\255\255\255\255{}", "claims 4294967295 bytes"},
    {"a list for a header", files.npy("[1, 2]"), "expected a dict"},
    {"an open string", files.npy("{'descr"), "the end of a string"},
    {"a missing key", files.npy("{'descr': '|u1', 'shape': ()}", "x"), 'no "fortran_order"'},
    {"a missing comma", files.npy("{'descr': '|u1' 'shape': ()}", "x"), "expected a comma"},
    {"a repeated key", files.npy("{'shape': (), 'shape': ()}", "x"), '"shape" twice'},
    {"an unknown key", files.npy("{'strides': ()}", "x"), 'unknown key "strides"'},
    {"a number for the order", files.npy("{'fortran_order': 0}", "x"), "True or False"},
    {"text after the dict", files.npy(dict("|u1", "()") .. "x", "x"), "only spaces"},
    {"a number for a shape", files.npy(dict("|u1", "(1)"), "x"), "a comma in the shape"},
    {"a negative size", files.npy(dict("|u1", "(-1,)"), "x"), "a size of 0 or more"},
    {"a float size", files.npy(dict("|u1", "(1.0,)"), "x"), "a comma in the shape"},
    {"a size past 2^63", files.npy(dict("|u1", "(18446744073709551617,)"), "x"), "overflows"},
    {"sizes that overflow", files.npy(dict("|u1", "(4294967296, 4294967296)")), "overflows"},
    {"an empty array that overflows", files.npy(dict("|u1", "(0, 4294967296, 4294967296)")), "overflows"},
    {"nine dims", files.npy(dict("|u1", "(1,1,1,1,1,1,1,1,1)"), "x"), "more than the 8 dims"},
    {"missing data", files.npy(dict("<f4", "(2,)"), "xxxx"), "needs 8 bytes of data, and it has 4"},
  }) do
    it("refuses by name a file with " .. case[1], function()
      local message = files.failure(load_bytes, case[2])
      assert.matches(('npy.load: "%s": '):format(path), message, 1, true)
      assert.matches(case[3], message, 1, true)
    end)
  end

  it("refuses a file wherever it is cut", function()
    local whole = files.read(fixture("version2"))
    for length = 6, #whole - 1 do
      assert.matches("cut short", files.failure(load_bytes, whole:sub(1, length)))
    end
  end)

  it("refuses bad arguments", function()
    assert.matches("this is a folder", files.failure(dt.npy.load, folder))
    assert.matches("the path must be a string", files.failure(dt.npy.save, dt.zeros({1}), path))
    assert.matches("npy.save: .*tensor", files.failure(dt.npy.save, path, {1, 2}))
    assert.matches("NumPy has no bfloat16", files.failure(saved_bytes, dt.zeros({1}, {dtype = "bfloat16"})))
  end)
end)
