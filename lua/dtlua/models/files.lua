-- Reads and writes the files of a model folder. Each function acts on this rank alone.

local ffi = require "ffi"
local errors = require "dtlua.base.errors"
local is_special_file = require "dtlua.base.is_special_file"
local json = require "dtlua.models.json"
local sys = require "dtlua.base.sys"

local O_RDONLY, O_WRONLY, O_CREAT, O_TRUNC, O_CLOEXEC = 0, 1, 0x40, 0x200, 0x80000
local LOCK_EX, LOCK_NB = 2, 4
local ENOENT, EINTR, EWOULDBLOCK = 2, 4, 11
local FILE_MODE, FOLDER_MODE = ffi.new("int", tonumber("666", 8)), tonumber("777", 8)
local NAME_IN_DIRENT = 19

local files = {null = json.null, removed = json.removed, update_json = json.update}

local fail = errors.fail_at_line

local function last_error()
  return ffi.string(sys.strerror(ffi.errno()))
end

local function parent_of(path)
  return path:match "^(.*[^/])/+[^/]" or path:match "^/" or "."
end

---Whether there is a file or a folder.
---@param path string
---@return boolean
function files.exists(path)
  return sys.access(path, 0) == 0
end

---@param path string
---@return boolean
function files.is_folder(path)
  return path ~= "" and files.exists(path .. "/.")
end

---@param path string
---@return string? contents
---@return string? reason which starts with the path
function files.read(path)
  local file, reason = io.open(path, "rb")
  if not file then return nil, reason end
  local text, failure = file:read("*a")
  file:close()
  return text, failure and path .. ": " .. failure
end

local function contents(path)
  local text, reason = files.read(path)
  if not text then fail("cannot read %s", reason) end
  return text --[[@as string]]
end

---The object in a JSON file. Fields that are null are left out.
---@param path string
---@return table object
---@return string text for `update_json`
function files.read_json(path)
  local text = contents(path)
  local object, problem = json.decode(text)
  if not object then fail("%s %s", path, problem) end
  return object --[[@as table]], text
end

---Waits until a file, or a folder's list of names, is on the disk.
---@return string? reason
local function sync(path)
  local descriptor = sys.open(path, O_RDONLY + O_CLOEXEC)
  local reason = (descriptor < 0 or sys.fsync(descriptor) ~= 0) and last_error() or nil
  sys.close(descriptor)
  return reason
end

---Gives a file or a folder another name. After a crash the new name has the whole file or what it had before.
---@param from string
---@param to string
function files.rename(from, to)
  local reason = sync(from) or not os.rename(from, to) and last_error()
  if reason then fail("cannot write %s: %s", to, reason) end
  sync(parent_of(to)) -- not every file system can sync a folder
end

---Replaces a file in one step, which lasts through a crash.
---@param path string
---@param text string
function files.write(path, text)
  if is_special_file(path) and not files.is_folder(path) then
    fail("cannot write %s: it is not a regular file", path)
  end
  local partial = ("%s.%d.partial"):format(path, sys.getpid())
  local descriptor = sys.open(partial, O_WRONLY + O_CREAT + O_TRUNC + O_CLOEXEC, FILE_MODE)
  if descriptor < 0 then fail("cannot write %s: %s", path, last_error()) end
  errors.finally(function()
    sys.close(descriptor)
    os.remove(partial)
  end, errors.attempt(function()
    while text ~= "" do
      local count = tonumber(sys.write(descriptor, text, #text))
      if count < 0 then fail("cannot write %s: %s", path, last_error()) end
      text = text:sub(count + 1)
    end
    files.rename(partial, path)
  end))
end

---Indented, with sorted keys. A whole number is an integer, an empty table is {}, and `files.null` is null.
---@param path string
---@param object table
function files.write_json(path, object)
  files.write(path, json.encode(object))
end

---Copies a file that fits in memory, as `write` does.
---@param from string
---@param to string
function files.copy(from, to)
  files.write(to, contents(from))
end

---Makes a folder and its parents, unless they exist.
---@param path string
function files.make_folder(path)
  if files.is_folder(path) then return end
  if not files.exists(parent_of(path)) then files.make_folder(parent_of(path)) end
  local reason = sys.mkdir(path, FOLDER_MODE) ~= 0 and last_error()
  if not files.is_folder(path) then fail("cannot make the folder %s: %s", path, reason) end
end

---The names in a folder, hidden ones too, sorted.
---@param folder string
---@return string[]
function files.list(folder)
  local stream = sys.opendir(folder)
  if stream == nil then fail("cannot read the folder %s: %s", folder, last_error()) end
  local names, entry = {}, sys.readdir64(stream)
  while entry ~= nil do
    local name = ffi.string(entry + NAME_IN_DIRENT)
    if name ~= "." and name ~= ".." then names[#names + 1] = name end
    entry = sys.readdir64(stream)
  end
  sys.closedir(stream)
  table.sort(names)
  return names
end

---Removes a folder with all that it holds, if it exists. Links are removed, and not followed.
---@param path string
function files.remove_folder(path)
  path = path:gsub("(.)/+$", "%1") -- with a slash at its end, a link's name stands for its target
  local removed, reason, code = os.remove(path)
  if removed or code == ENOENT then return end
  if files.is_folder(path) and sys.readlink(path, ffi.new "char[1]", 1) < 0 then
    for _, name in ipairs(files.list(path)) do
      files.remove_folder(path .. "/" .. name)
    end
    removed, reason = os.remove(path)
  end
  if not removed then fail("cannot remove %s", reason) end
end

---Takes a folder's lock, which is on its file ".lock". The system releases it when the process ends.
---@param folder string
---@param wait? boolean whether to sleep until the lock is free
---@return fun()? unlock nil if another has the lock
function files.lock(folder, wait)
  local descriptor = sys.open(folder .. "/.lock", O_WRONLY + O_CREAT + O_CLOEXEC, FILE_MODE)
  if descriptor < 0 then fail("cannot write to the folder %s: %s", folder, last_error()) end
  while sys.flock(descriptor, wait and LOCK_EX or LOCK_EX + LOCK_NB) ~= 0 do
    local code, reason = ffi.errno(), last_error()
    if code ~= EINTR then
      sys.close(descriptor)
      if code == EWOULDBLOCK then return nil end
      fail("cannot lock %s: %s; use a folder on a file system that has locks", folder, reason)
    end
  end
  return function()
    sys.close(descriptor)
    descriptor = -1
  end
end

return files
