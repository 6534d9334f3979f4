-- Jobs in which saving fails halfway, or in which the ranks disagree about a file.

local files = require "spec.support.files"
local job = require "spec.support.job"

describe("files in a job", function()
  local folder
  before_each(function() folder = job.temp_dir() end)

  local function run(code)
    local script = files.write(folder .. "/script.lua", 'local dt = require "dtlua"\n' .. code)
    return job.run{ranks = 2, script = script, args = {folder, files.fixture("dtypes.safetensors")}}
  end

  it("keeps the old file when a write fails, and tells every rank", function()
    files.write(folder .. "/weights", "old")
    local result = run([[
      local ffi = require "ffi"
      ffi.cdef "int setrlimit(int, const uint64_t *); void *signal(int, uintptr_t);"
      local RLIMIT_FSIZE, SIGXFSZ, SIG_IGN = 1, 25, 1
      local x = dt.ones({1000}, {placements = {dt.Shard(0)}})
      dt.barrier()
      ffi.C.signal(SIGXFSZ, SIG_IGN)
      ffi.C.setrlimit(RLIMIT_FSIZE, ffi.new("uint64_t[2]", 6000, 6000))
      print(select(2, pcall(dt.safetensors.save, arg[1] .. "/weights", {a = x, b = x, c = x})))
      print(select(2, pcall(dt.safetensors.save, arg[1] .. "/weights", {a = x, b = x})))]])
    assert.equal(0, result.status, result.stderr)
    assert.equal(4, select(2, result.stdout:gsub('weights": cannot write it: File too large', "")))
    assert.equal("old", files.read(folder .. "/weights"))
    assert.equal("script.lua weights", files.list(folder))
  end)

  it("fails if the ranks save a distributed tensor to different paths", function()
    local result = run('dt.npy.save(arg[1] .. "/rank" .. dt.rank(), dt.ones({4}, {mesh = dt.mesh()}))')
    assert.equal(1, result.status)
    assert.matches("/rank0", result.stderr)
    assert.matches("/rank1", result.stderr)
    assert.is_nil(files.list(folder):find("rank"))
  end)

  it("fails if the ranks take different names for one distributed tensor", function()
    local result = run([[
      local name = dt.rank() == 0 and "float16" or "bfloat16"
      local x = dt.safetensors.open(arg[2]):read(name, {dtype = "float32", placements = {dt.Shard(0)}})
      x:full_tensor()]])
    assert.equal(1, result.status)
    assert.matches("script.lua:4:", result.stderr)
  end)
end)
