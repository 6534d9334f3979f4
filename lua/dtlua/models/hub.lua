-- Finds a model's files in a folder, or downloads them from the Hugging Face hub into a cache.
--
-- Nothing here is collective. Whichever process first needs a file takes the lock of the model's folder and downloads
-- it, and the others, of this job or another, wait for that. A file that is in the cache needs no lock and no network.

local Remote = require "dtlua.models.hub.remote"
local cache = require "dtlua.models.hub.cache"
local errors = require "dtlua.base.errors"
local files = require "dtlua.models.files"
local native = require "dtlua.base.native"
local system = require "dtlua.cli.system"
local tokenizer_files = require "dtlua.models.tokenizer.pretrained"
local unordered = require "dtlua.base.unordered"

local WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"

-- These come with the first download, so that a model that has been used in one way can be used offline in all.
local SMALL_FILES = {"config.json", "generation_config.json", unpack(tokenizer_files.FILES)}

---Where a model's files are.
---@class dtlua.models.Source
---@field folder string
---@field commit? string on the hub, once a file has been asked for
---@field remote? dtlua.models.Remote nil for a user's folder
---@field revision string
---@field home string the folder of the model's main branch in the cache
local Source = {}
Source.__index = Source

local fail = errors.fail_at_line

local warned = {}

local function warn_once(folder, text)
  if not warned[folder] and native.C.dt_rank() == 0 then io.stderr:write("dtlua: warning: ", text, "\n") end
  warned[folder] = true
end

local function is_plain_name(name)
  return type(name) == "string" and #name <= 200 and name:find "^[%w_][%w_.-]*$" ~= nil
end

local function is_commit(revision)
  return revision ~= nil and #revision == 40 and not revision:find "%X"
end

-- Chooses the folder and gives its pin. A source keeps to its commit, even if the folder is deleted and filled again.
local function locate(self)
  self.revision = self.commit or self.revision
  local pin = cache.pin(self.folder)
  if is_commit(self.revision) and (pin or {}).revision ~= self.revision then
    self.folder = self.home .. "@" .. self.revision
    pin = cache.pin(self.folder)
  end
  self.commit = pin and is_commit(pin.revision) and pin.revision or self.commit
  return pin
end

-- What the cache knows without reading the file: its path, false if the model has none, or nil. A folder that has no
-- pinned revision has nothing to check against, so its files are taken as they are.
---@return string|false|nil
local function look_up(self, name)
  local pin = locate(self) or {}
  local path, record = self.folder .. "/" .. name, cache.record(self.folder, name)
  if record and record.absent then return false end
  local _, stamp = cache.stat(path)
  return stamp and (record and record.stamp == stamp or not (record or pin.revision)) and path or nil
end

-- The hub's present commit, if the files that are in the folder already belong to it.
local function choose_pin(self, name)
  local present = cache.list(self.folder)
  local first = self.remote:describe(self.revision, present[1] or name)
  if first.absent and not first.commit then
    return present[1] and error(self.remote.host .. " has no such model", 0)
  end
  local revision, hashes = first.commit or self.revision, {}
  for i, each in ipairs(present) do
    local expected = i == 1 and first or self.remote:describe(revision, each)
    hashes[i] = not expected.absent and cache.verify(self.folder .. "/" .. each, expected)
    if not hashes[i] then return {differs = each} end
  end
  for i, each in ipairs(present) do
    cache.write_record(self.folder, each, hashes[i])
  end
  return {revision = revision}
end

-- Makes the file what its record, or else the hub, says it is. Gives false if the model has no such file.
local function refresh(self, revision, name)
  local path, record = self.folder .. "/" .. name, cache.record(self.folder, name)
  local expected = record and record.hash and record or self.remote:describe(revision, name)
  if expected.absent then
    cache.write_record(self.folder, name, nil)
    return false
  end
  local hash = cache.verify(path, expected)
  if not hash then
    if files.exists(path) then io.stderr:write(("%s is damaged, so it is downloaded again\n"):format(path)) end
    hash = self.remote:download(revision, name, expected, cache.partial(self.folder, name))
    files.rename(cache.partial(self.folder, name), path)
  end
  cache.write_record(self.folder, name, hash)
  return path
end

-- Gives the pin, or nil if the hub has no such model. A folder that worked without a pin gets one last, so that it
-- still works if this fails.
local function prepare_folder(self, name)
  local old_pin, is_new = cache.pin(self.folder), cache.list(self.folder)[1] == nil
  local pin = old_pin or choose_pin(self, name)
  if not pin then return nil end
  if not old_pin and (is_new or pin.differs) then cache.write_pin(self.folder, pin) end
  if pin.differs then
    error(("the cached %s is damaged or of another version; delete %s to update it")
      :format(pin.differs, self.folder), 0)
  end
  local function complete(names)
    for _, each in ipairs(names) do
      if not cache.record(self.folder, each) then refresh(self, pin.revision, each) end
    end
  end
  complete(SMALL_FILES)
  if not files.exists(self.folder .. "/tokenizer.json") then complete(tokenizer_files.OTHER_FORMATS) end
  if not (old_pin or is_new) then cache.write_pin(self.folder, pin) end
  return pin
end

-- `ask_again` is for a file that the hub has once said it lacks.
local function fetch(self, name, ask_again)
  if cache.is_read_only(self.folder) then
    local path, record = self.folder .. "/" .. name, cache.record(self.folder, name)
    if record and record.hash and cache.verify(path, record) then return path end
    error(("it is missing or damaged in %s, which is read-only; XDG_CACHE_HOME moves the cache"):format(self.folder), 0)
  end
  local function is_done()
    local known = look_up(self, name)
    return known or (known == false and not ask_again)
  end
  local unlock = cache.lock(self.folder, is_done)
  if not unlock then return look_up(self, name) end
  return errors.finally(unlock, errors.attempt(function()
    local pin = not is_done() and prepare_folder(self, name)
    if pin and not is_done() then return refresh(self, pin.revision, name) end
    return look_up(self, name)
  end))
end

local function is_unpinned(folder)
  return not (cache.pin(folder) or {}).revision and cache.list(folder)[1] ~= nil
end

---@return string? path nil if the model has no such file
local function find(self, name, is_needed)
  if not is_plain_name(name) then fail("%q is not the name of a model's file", tostring(name)) end
  if not self.remote then return files.exists(self.folder .. "/" .. name) and self.folder .. "/" .. name or nil end
  local known = look_up(self, name)
  if known then return known end
  if known == false and not is_needed then return nil end
  if not is_needed and warned[self.folder] and is_unpinned(self.folder) then return nil end

  native.C.dt_set_downloading(1)
  local ok, result = pcall(fetch, self, name, is_needed)
  native.C.dt_set_downloading(0)
  if ok then return result --[[@as string|false]] or nil end
  local reason = tostring(result):gsub("^.-:%d+: cannot ", "cannot ") -- `fail` names the user's line again
  if is_needed or not is_unpinned(self.folder) then
    local may_be_mistyped = name == "config.json" and not cache.pin(self.folder)
    fail("%scannot download %s of %s: %s", may_be_mistyped and "there is no such folder, and dtlua " or "", name,
      self.remote.name, reason)
  end
  warn_once(self.folder, ("going on without %s of %s, which cannot be downloaded: %s")
    :format(name, self.remote.name, reason))
end

---@return string never
local function lacks(self, wanted)
  if not self.remote then fail("the folder %s has no %s", self.folder, wanted) end
  if (cache.pin(self.folder) or {}).revision then
    fail("%s has no %s at revision %s", self.remote.name, wanted, self.revision)
  end
  error(errors.locate(("%s is not a folder, and %s has no model of that name with %s%s"):format(self.remote.name,
    self.remote.host, wanted, self.revision == "main" and "" or " at revision " .. self.revision)), 0)
end

---The path of one of the model's files.
---@param name string
---@return string
function Source:file(name)
  return find(self, name, true) or lacks(self, name)
end

---The same for a file that the model may lack. The cache remembers that, and does not ask again.
---@param name string
---@return string?
function Source:optional_file(name)
  return find(self, name, false)
end

---The folder, once all of the model's weights are in it, and the config.json that describes them.
---@return string
function Source:weights()
  self:file "config.json"
  local is_sharded = files.exists(self.folder .. "/" .. WEIGHTS_INDEX)
  if not is_sharded and find(self, WEIGHTS, true) then return self.folder end
  local index = find(self, WEIGHTS_INDEX, true) or lacks(self, WEIGHTS .. " or " .. WEIGHTS_INDEX)
  if not self.remote then return self.folder end

  local weight_map, shards, is_listed = files.read_json(index).weight_map, {}, {}
  if type(weight_map) ~= "table" then fail("%s has no weight_map", index) end
  for _, shard in unordered(weight_map) do
    if not is_plain_name(shard) then fail("%s names a file outside its folder: %q", index, tostring(shard)) end
    shards[#shards + 1], is_listed[shard] = not is_listed[shard] and shard or nil, true
  end
  table.sort(shards)
  for _, shard in ipairs(shards) do
    self:file(shard)
  end
  return self.folder
end

local hub = {}

---Opens a model folder or, if there is none of that name, a model on the hub such as "openai-community/gpt2".
---@param name string
---@param options? {revision: string?} a branch, tag or commit
---@return dtlua.models.Source
function hub.open(name, options)
  local revision = options and options.revision
  if revision ~= nil and not (type(revision) == "string" and revision:find "^[%w_]%C*$" and #revision <= 100) then
    fail("revision must be the name of a branch, tag or commit, got %q", tostring(revision))
  end
  if files.is_folder(name) then
    if revision then fail("%s is a folder, so it has no revision %q", name, revision) end
    return setmetatable({folder = name}, Source)
  end
  if files.exists(name) then fail("%s is a file; give the folder that holds config.json", name) end
  local owner, model = name:match "^([^/]*)/([^/]*)$"
  if not (is_plain_name(name) or (is_plain_name(owner) and is_plain_name(model))) or name:find "%-[-/]" then
    fail("there is no folder %q, and it is not a hub name such as openai-community/gpt2", name)
  end
  local root = system.getenv "XDG_CACHE_HOME"
    or (system.getenv "HOME" or fail "set XDG_CACHE_HOME or HOME, to say where models are kept") .. "/.cache"
  local home = root .. "/dtlua/models/" .. name:gsub("/", "--")
  revision = revision or "main"
  local folder = (revision == "main" or is_commit(revision)) and home or home .. "@" .. Remote.escape(revision)
  return setmetatable({remote = Remote.new(name), revision = revision, home = home, folder = folder}, Source)
end

return hub
