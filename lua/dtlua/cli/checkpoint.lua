-- `dtlua checkpoint`: looking at a checkpoint, checking it, and exporting it, in one process.

local ffi = require "ffi"
local errors = require "dtlua.base.errors"
local system = require "dtlua.cli.system"

local command = {}

local FAILURE, BAD_USAGE = 1, 2

local USAGE = [[
Usage: dtlua checkpoint inspect DIR             list the keys
       dtlua checkpoint verify DIR              check every byte against its checksum
       dtlua checkpoint export DIR FILE [KEY]   write the tensors to one safetensors file; with KEY,
                                                only those under it, named without it]]

local function count(number, noun)
  return ("%d %s%s"):format(number, noun, number == 1 and "" or "s")
end

---@param checkpoint dtlua.checkpoint.Stored
local function summary(checkpoint)
  local info = checkpoint.info
  return ("format version %d, %s, %s in %s"):format(info.version, count(#checkpoint.entries, "key"),
    count(info.bytes, "byte"), count(info.files, "file"))
end

---@param entry dtlua.checkpoint.Entry
local function describe(entry)
  if entry.type then
    local text = #entry.text > 60 and entry.text:sub(1, 60) .. "..." or entry.text
    return entry.type == "string" and '"' .. text .. '"' or text
  elseif entry.stored ~= entry then
    return "tied to " .. entry.stored.key
  end
  return ("%s [%s] in %s"):format(entry.dtype, table.concat(entry.shape, ", "), count(entry.pieces, "piece"))
end

---@param checkpoint dtlua.checkpoint.Stored
local function inspect(_, checkpoint)
  local width = 0
  for _, entry in ipairs(checkpoint.entries) do
    width = math.max(width, math.min(#entry.key, 60))
  end
  print(("%s: %s"):format(checkpoint.path, summary(checkpoint)))
  for _, entry in ipairs(checkpoint.entries) do
    print(("  %s%s  %s"):format(entry.key, (" "):rep(width - #entry.key), describe(entry)))
  end
end

---@param checkpoint dtlua.checkpoint.Stored
local function verify(native, checkpoint)
  native.check(native.C.dt_checkpoint_verify(checkpoint.pointer), "checkpoint verify")
  print(("%s is intact: %s"):format(checkpoint.path, summary(checkpoint)))
end

---@return string? name what is left of a key that lies under another
local function name_under(root, key)
  if not root or key == root then return key end
  return key:sub(1, #root) == root and (key:match("^%.(.*)", #root + 1) or key:match("^%[.*", #root + 1)) or nil
end

---@param checkpoint dtlua.checkpoint.Stored
local function export(native, checkpoint, path, root)
  local indices, names, metadata, has_format = {}, {}, {}, false
  for _, entry in ipairs(checkpoint.entries) do
    local name = name_under(root, entry.key)
    if name and entry.type then
      metadata[#metadata + 1], metadata[#metadata + 2] = name, entry.text
      has_format = has_format or name == "format"
    elseif name then
      indices[#indices + 1], names[#names + 1] = entry.index, name
    end
  end
  if root and #names == 0 then
    errors.raise("checkpoint export", '"%s" has no tensor under %s; `dtlua checkpoint inspect` lists the keys',
      checkpoint.path, root)
  elseif not has_format then
    metadata[#metadata + 1], metadata[#metadata + 2] = "format", "pt" -- which transformers asks for
  end
  native.check(native.C.dt_checkpoint_export(checkpoint.pointer, path, #names, ffi.new("int32_t[?]", #names, indices),
    ffi.new("const char *[?]", #names, names), #metadata / 2, ffi.new("const char *[?]", #metadata, metadata)),
    "checkpoint export")
  print(("wrote %s and %s to %s"):format(count(#names, "tensor"), count(#metadata / 2 - (has_format and 0 or 1),
    "value"), path))
end

local ACTIONS = {
  inspect = { run = inspect, least = 1, most = 1 },
  verify = { run = verify, least = 1, most = 1 },
  export = { run = export, least = 2, most = 3 },
}

---@param words string[] those after "checkpoint"
---@param quit fun(status: integer, message: string)
---@return integer status
function command.run(words, quit)
  local name = words[1]
  for _, word in ipairs(words) do
    if word == "--help" or word == "-h" then
      print(USAGE)
      return 0
    end
  end
  local action = ACTIONS[name]
  if not action then
    local hint = name and errors.suggest(name, { "inspect", "verify", "export" }) or ""
    quit(BAD_USAGE, ("checkpoint needs inspect, verify or export%s\n%s"):format(hint, USAGE))
  elseif #words - 1 < action.least or #words - 1 > action.most then
    quit(BAD_USAGE, ("checkpoint %s got %s\n%s"):format(name, count(#words - 1, "argument"), USAGE))
  end
  system.restore_interrupt()
  system.setenv("DTLUA_DEVICE", "cpu")
  local ok, failure = pcall(function()
    local native, op = require "dtlua.base.native", "checkpoint " .. name
    native.check(native.C.dt_init(), op)
    require("dtlua.io.checkpoint.stored").with(op, words[2], function(checkpoint)
      action.run(native, checkpoint, unpack(words, 3))
    end)
  end)
  if not ok then quit(FAILURE, tostring(failure)) end
  return 0
end

return command
