-- Looking into checkpoints, and forging them, without dtlua's own reader.

local cjson = require "cjson"
local ffi = require "ffi"
local files = require "spec.support.files"

ffi.cdef "uint64_t XXH3_64bits(const void *data, size_t bytes);"
local xxhash = ffi.load "libxxhash.so.0"

local checkpoints = {}

function checkpoints.checksum(bytes)
  return bit.tohex(xxhash.XXH3_64bits(bytes, #bytes), 16)
end

function checkpoints.manifest(folder)
  return cjson.decode(files.read(folder .. "/manifest.json"))
end

-- The paths of the safetensors files, in the manifest's order.
function checkpoints.data_files(folder)
  local manifest, paths = checkpoints.manifest(folder), {}
  for i, file in ipairs(manifest.files) do paths[i] = ("%s/%s/%s"):format(folder, manifest.generation, file.name) end
  return paths
end

-- Replaces the first `old` in the manifest, and gives it a checksum that matches.
function checkpoints.forge(folder, old, new)
  local rest = files.read(folder .. "/manifest.json"):sub(32)
  local first, last = assert(rest:find(old, 1, true))
  rest = rest:sub(1, first - 1) .. new .. rest:sub(last + 1)
  files.write(folder .. "/manifest.json", ('{"checksum":"%s",%s'):format(checkpoints.checksum(rest), rest))
end

-- `position` counts from 1.
function checkpoints.flip(bytes, position, which_bit)
  local flipped = string.char(bit.bxor(bytes:byte(position), 2 ^ which_bit))
  return bytes:sub(1, position - 1) .. flipped .. bytes:sub(position + 1)
end

return checkpoints
