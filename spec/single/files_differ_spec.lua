-- Data that differs between ranks, or between one read and the next.

local dt = require "dtlua"
local files = require "spec.support.files"
local job = require "spec.support.job"

-- Each case is made twice: as it is on every rank, which must pass, and with `odd` at 1 on rank 1, which must not.
local SCRIPT = [[
local dt = require "dtlua"
local native = require "dtlua.base.native"
local path, SHARDED = arg[1] .. "/" .. dt.rank(), {placements = {dt.Shard(0)}}
local function batch(source)
  return dt.data.loader(source, {batch_size = 2, placements = {dt.Shard(0)}}):next()
end
local function ones_but(index, odd)
  local x = dt.ones({100000})
  x[index] = 1 + odd
  return x
end
local function npy(x)
  dt.npy.save(path, x)
  return path
end
local function tokens(text, stride)
  local file = assert(io.open(path, "w"))
  file:write(text)
  file:close()
  return dt.data.tokens(path, {dtype = "uint8", sequence_length = 4, stride = stride})
end
local function safetensors(x, revision)
  dt.safetensors.save(path, {x = x}, {metadata = {revision = revision}})
  return dt.safetensors.open(path):read("x", SHARDED)
end
for _, case in ipairs {
  {"fine-tunes", function(odd) return safetensors(ones_but(0, 0) + odd) end},
  {"metadata", function(odd) return safetensors(dt.ones({2}), tostring(odd)) end},
  {"last element", function(odd) return dt.npy.load(npy(ones_but(99999, odd)), SHARDED) end},
  {"replicas", function(odd)
    return dt.npy.load(npy(ones_but(1300, odd)), {mesh = dt.mesh()}):redistribute(SHARDED.placements)
  end},
  {"samples", function(odd) return batch(npy(ones_but(0, odd))) end},
  {"tokens", function(odd) return batch(tokens("a few tokens " .. odd, 4)) end},
  {"stride", function(odd) return batch(tokens("eleven byte", 4 + odd)) end},
  {"targets", function(odd) return (select(1 + odd, batch(tokens("a few tokens", 4)))) end},
  {"tensor", function(odd) return batch(ones_but(2000, odd)) end},
  {"written tensor", function(odd)
    local x = dt.ones({4})
    local loader = dt.data.loader(x, {batch_size = 2, placements = {dt.Shard(0)}})
    loader:next()
    x[2] = odd
    return loader:next()
  end},
  {"seed", function(odd)
    local source = dt.arange(0, 8, SHARDED)
    return dt.data.loader(source, {batch_size = 8, shuffle = true, seed = odd, placements = {dt.Replicate()}}):next()
  end},
} do
  case[2](0):tolist()
  local ok, message = pcall(function() return case[2](dt.rank()):tolist() end)
  assert(not ok and message:find "ranks disagree", case[1] .. " were mixed: " .. tostring(message))
  native.check(native.C.dt_start_epoch(), "recovering") -- as the REPL does, so that one job serves for all cases
end]]

describe("ranks that read different data", function()
  it("get an error before they mix it, and none if only their paths differ", function()
    local folder = job.temp_dir()
    local result = job.run {ranks = 2, script = files.write(folder .. "/script.lua", SCRIPT), args = {folder}}
    assert.equal(0, result.status, result.stderr)
  end)

  it("are found under --check by any one element of a large file", function()
    local result = job.run {ranks = 2, options = {"--check"}, args = {job.temp_dir()}, code = [[
      local dt = require "dtlua"
      local x, path = dt.ones({100000}), arg[1] .. "/" .. dt.rank()
      x[1300] = dt.rank()
      dt.npy.save(path, x)
      dt.npy.load(path, {placements = {dt.Shard(0)}}):tolist()]]}
    assert.matches("ranks disagree", result.stderr)
  end)
end)

describe("a safetensors file that is written to while it is open", function()
  it("is refused, so that no model has tensors of both versions", function()
    local path = job.temp_dir() .. "/model"
    dt.safetensors.save(path, {x = dt.ones({2})})
    files.shell("touch --date yesterday %s", path)
    local file = dt.safetensors.open(path)
    files.write(path, files.read(path):sub(1, -2) .. "\0")
    assert.matches("was changed after it was opened", files.failure(file.read, file, "x"))
  end)
end)
