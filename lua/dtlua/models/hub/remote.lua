-- Asks the hub about a model's files, and downloads them. An error here is a reason, to which the caller adds the file.

local cache = require "dtlua.models.hub.cache"
local errors = require "dtlua.base.errors"
local http = require "dtlua.models.hub.http"
local progress = require "dtlua.models.hub.progress"
local system = require "dtlua.cli.system"

local PAUSES, LONGEST_PAUSE = {1, 2, 4, 8, 16}, 300 -- seconds

local function set_of(list)
  local set = {}
  for _, member in ipairs(list) do
    set[member] = true
  end
  return set
end

local TRUE_WORDS = set_of {"1", "true", "yes", "on"}
local PASSING_STATUSES = set_of {408, 429, 500, 502, 503, 504}

-- Exit statuses of curl.
local CUT_SHORT = 18
local UNREACHABLE = set_of {5, 6, 7, 28} -- no such proxy or host, connection refused, silence
local BROKEN = set_of {16, CUT_SHORT, 35, 52, 55, 56, 92}

---One model on the hub.
---@class dtlua.models.Remote
---@field name string
---@field endpoint string
---@field host string the endpoint without a password, for messages
---@field has_answered boolean
local Remote = {}
Remote.__index = Remote

local fail = errors.fail

---Makes any text one part of a URL's path, or of a file's name.
---@param text string
---@return string
function Remote.escape(text)
  return (text:gsub("[^%w_.-]", function(byte) return ("%%%02X"):format(byte:byte()) end))
end

---@param name string
---@return dtlua.models.Remote
function Remote.new(name)
  local endpoint = (system.getenv "HF_ENDPOINT" or "https://huggingface.co"):gsub("/+$", "")
  local host = endpoint:gsub("//[^/]*@", "//")
  return setmetatable({name = name, endpoint = endpoint, host = host, has_answered = false}, Remote)
end

local function read_token()
  local token = (system.getenv "HF_TOKEN" or ""):match "^%s*(.-)%s*$"
  if token:find "[^!-~]" then fail("HF_TOKEN has a space or another character that no token has") end
  return token ~= "" and token or nil
end

local function request(self, revision, file, options)
  if TRUE_WORDS[(os.getenv "HF_HUB_OFFLINE" or ""):lower()] then
    fail("HF_HUB_OFFLINE is set")
  elseif not (self.endpoint:find "^https?://" or self.endpoint:find "^file://") then
    fail("HF_ENDPOINT must start with https://, http:// or file://, but it is %q", self.host)
  end
  options.url = ("%s/%s/resolve/%s/%s"):format(self.endpoint, self.name, Remote.escape(revision), file)
  options.token = read_token()
  local response = http.request(options)
  self.has_answered = self.has_answered or response.status ~= nil
  return response
end

local function explain(self, response)
  if response.failure then return response.failure end
  local message, advice = response.headers["x-error-message"], ""
  if response.status == 401 or response.status == 403 then
    advice = read_token() and ". Check the name, and that the account of HF_TOKEN has access to the model"
      or ". Check the name; for a gated or private model, set HF_TOKEN"
  end
  return ("%s answers %d%s%s"):format(self.host, response.status, message and " (" .. message:sub(1, 300) .. ")" or "",
    advice)
end

-- A machine that has never reached the hub is offline, and is told so at once.
local function may_pass(self, response)
  if not response.failure then return PASSING_STATUSES[response.status] end
  return BROKEN[response.exit_status] or (self.has_answered and UNREACHABLE[response.exit_status])
end

-- Repeats an attempt until it gives no failed response. One that has brought new bytes starts the count again.
local function retry(self, file, attempt)
  local failures = 0
  while true do
    local response, has_advanced = attempt()
    if not response then return end
    failures = has_advanced and 0 or failures + 1
    if failures > #PAUSES or not may_pass(self, response) then fail("%s", explain(self, response)) end
    local asked = tonumber((response.headers["retry-after"] or ""):match "^%d+$")
    local seconds = math.min(asked or PAUSES[failures] or 0, LONGEST_PAUSE)
    io.stderr:write(("%s: %s; trying again in %d s\n"):format(file, explain(self, response), seconds))
    system.sleep(seconds)
  end
end

local function hexadecimal(text)
  local digits = (text or ""):gsub("^W/", ""):match '^"?(%x+)"?$'
  return digits and (#digits == 40 or #digits == 64) and digits:lower() or nil
end

-- The hub describes a large file in its redirect, and the server that has the bytes uses ETags of its own. So do
-- mirrors that name no commit.
local function read_description(response)
  local found = response.previous and read_description(response.previous) or {}
  local headers, is_file = response.headers, response.status == 200
  local commit = hexadecimal(headers["x-repo-commit"])
  return {
    commit = found.commit or commit,
    hash = found.hash or hexadecimal(headers["x-linked-etag"] or (commit and is_file and headers.etag)),
    size = tonumber((headers["x-linked-size"] or (is_file and headers["content-length"]) or ""):match "^%d+$"),
  }
end

local function describes_file(response)
  return response.headers["x-linked-etag"] ~= nil and response.headers["x-linked-size"] ~= nil
end

---What the hub says of a file at a revision.
---@param revision string
---@param file string
---@return dtlua.models.Record
function Remote:describe(revision, file)
  local description
  retry(self, file, function()
    local response = request(self, revision, file, {is_enough = describes_file})
    local code = response.headers["x-error-code"] or "EntryNotFound" -- or it is the model or revision that is missing
    description = read_description(response)
    if response.status == 404 and code == "EntryNotFound" and not description.hash then
      description = {commit = description.commit, absent = true}
    elseif response.failure or not (response.status == 200 or (response.status < 400 and describes_file(response))) then
      return response
    elseif not description.commit and (response.headers["content-type"] or ""):find "^text/html" then
      fail("%s answers with a web page; check HF_ENDPOINT, and whether the network needs a login", self.host)
    end
  end)
  return description
end

local function written(result, reason)
  return result or fail("cannot write to the model cache, which XDG_CACHE_HOME moves: %s", reason)
end

-- Adds what it can to a partial file, and gives the response if that failed.
local function extend(self, revision, file, size, partial)
  local bytes, output = cache.stat(partial) or 0, nil
  if size and bytes >= size then return nil end
  local show, finish = progress(file, size)
  local function receive(block, response)
    if not output then
      bytes = response.status == 206 and bytes or 0 -- a server that cannot resume sends the whole file
      output = written(io.open(partial, bytes > 0 and "ab" or "wb"))
    end
    written(output:write(block))
    written(output:flush())
    bytes = bytes + #block
    show(bytes)
    return bytes <= (size or bytes)
  end
  local response = errors.finally(function()
    finish()
    if output then output:close() end
  end, errors.attempt(request, self, revision, file, {from = bytes, receive = receive}))
  if size and bytes >= size then return nil end
  if response.failure or not http.is_success(response) then return response end
  return size and {headers = {}, failure = "the connection ended early", exit_status = CUT_SHORT}
end

---Downloads a file, or the rest of it, and checks it.
---@param revision string
---@param file string
---@param expected dtlua.models.Record
---@param partial string the path that it goes to
---@return string hash
function Remote:download(revision, file, expected, partial)
  if not expected.hash then os.remove(partial) end -- nothing would show that it is of another version
  for _ = 1, 2 do
    written(io.open(partial, "ab")):close()
    local most = cache.stat(partial) or 0
    retry(self, file, function()
      local response = extend(self, revision, file, expected.size, partial)
      local bytes = cache.stat(partial) or 0
      local has_advanced = bytes > most
      most = math.max(most, bytes)
      return response, has_advanced
    end)
    local hash = cache.verify(partial, expected)
    if hash then return hash end
    os.remove(partial)
  end
  error("twice it came with another size or hash than it should have", 0)
end

return Remote
