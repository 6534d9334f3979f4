-- The fixtures of the file specs, the values that Python put in them, and files made byte by byte.

local dt = require "dtlua"
local job = require "spec.support.job"

local files = {}

function files.fixture(name)
  return job.root .. "/spec/fixtures/files/" .. name
end

local FLOATS = {{0.5, -1.5, 2}, {-256, 0.125, 96}}

-- As in spec/fixtures/files/record.py. Lua has no complex numbers, so those are compared as bytes.
files.SAMPLES = {
  {dtype = "bool", values = {{true, false, true}, {false, false, true}}},
  {dtype = "uint8", values = {{0, 1, 2}, {127, 128, 255}}},
  {dtype = "int8", values = {{0, 1, -2}, {127, -128, 5}}},
  {dtype = "int16", values = {{0, 1, -2}, {32767, -32768, 258}}},
  {dtype = "int32", values = {{0, 1, -2}, {2 ^ 31 - 1, -2 ^ 31, 66051}}},
  {dtype = "int64", values = {{0, 1, -2}, {2 ^ 53, -2 ^ 53, 2 ^ 32 + 2}}},
  {dtype = "float16", values = FLOATS},
  {dtype = "bfloat16", values = FLOATS},
  {dtype = "float32", values = FLOATS},
  {dtype = "float64", values = {{0.1, -1.5, 2}, {-1e300, 5e-324, 96}}},
}

-- 0, 1, 2, ... in a shape, as an array of spec.support.arrays.
function files.counting(shape, dtype)
  local count, values = 1, {}
  for _, size in ipairs(shape) do count = count * size end
  for i = 1, count do values[i] = i - 1 end
  return {dtype = dtype or "float32", shape = shape, values = values}
end

files.read, files.write = job.read_file, job.write_file

-- What a command prints. Each argument fills a %s, quoted.
function files.shell(format, ...)
  local words = {...}
  for i, word in ipairs(words) do words[i] = job.quote(word) end
  local result = job.shell(format:format(unpack(words)))
  assert(result.status == 0, result.stderr)
  return result.stdout
end

-- The names in a folder, hidden ones too, on one line.
function files.list(folder)
  return (files.shell("LC_ALL=C ls -A %s", folder):gsub("\n$", ""):gsub("\n", " "))
end

-- A new folder that all ranks know.
function files.shared_folder()
  local codes = {}
  local name = dt.rank() == 0 and job.temp_dir() or ""
  for i = 1, 1024 do codes[i] = name:byte(i) or 0 end
  local shared = dt.distribute_tensor(dt.tensor(codes, {dtype = "int32"}), dt.mesh()):tolist()
  return (string.char(unpack(shared)):gsub("%z", ""))
end

function files.little_endian(number, size)
  local bytes = {}
  for i = 1, size do bytes[i] = math.floor(number / 256 ^ (i - 1)) % 256 end
  return string.char(unpack(bytes))
end

function files.safetensors(json, data)
  return files.little_endian(#json, 8) .. json .. (data or "")
end

function files.npy(dict, data)
  return "\x93NUMPY\1\0" .. files.little_endian(#dict, 2) .. dict .. (data or "")
end

-- How many bytes this process has read, and in how many calls.
function files.reads_so_far()
  local counts = files.read("/proc/self/io")
  return tonumber(counts:match("rchar: (%d+)")), tonumber(counts:match("syscr: (%d+)"))
end

-- The message of the error that a call must raise.
function files.failure(fn, ...)
  local ok, message = pcall(fn, ...)
  assert(not ok, "the call raised no error")
  return message
end

return files
