-- The folder of a fine-tuning run. It belongs to that run alone, which may be started again to resume it.
--
-- One rank works with the folder, and tells the others.

local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local files = require "dtlua.models.files"
local first_rank = require "dtlua.models.first_rank"
local json = require "dtlua.models.json"
local unordered = require "dtlua.base.unordered"

local RECORD, LOG, CHECKPOINT = "/finetune.json", "/log.csv", "/checkpoint"
local VERSION = 1
local COLUMNS = {"step", "loss", "held_out_loss", "lr", "grad_norm", "tokens", "tokens_per_second"}
local ADVICE = "give another --output"

---@class dtlua.finetune.Output
---@field folder string
---@field checkpoint string
---@field settings table<string, any> all that decides the run's result
---@field is_finished boolean
---@field unlock? function
---@field log? file*
local Output = {}
Output.__index = Output

local fail = errors.fail

local function refuse_strangers(folder)
  if files.exists(folder .. RECORD) or not files.exists(folder) then return end
  if not files.is_folder(folder) then fail("%s is a file; %s", folder, ADVICE) end
  for _, name in ipairs(files.list(folder)) do
    if name ~= ".lock" and not name:find("^finetune%.json%.%d+%.partial$") then
      fail("%s already holds %s, and is not the folder of a run to resume; %s", folder, name, ADVICE)
    end
  end
end

---Refuses a folder that holds anything but a run. It writes nothing, so it can come before any long work.
---@param folder string
function Output.check(folder)
  first_rank(dt.mesh(), function() refuse_strangers(folder) end)
end

local function describe_difference(old, new)
  local names, seen = {}, {}
  for _, settings in ipairs {old, new} do
    for name in unordered(settings) do
      if old[name] ~= new[name] and not seen[name] then names[#names + 1], seen[name] = name, true end
    end
  end
  table.sort(names)
  for i, name in ipairs(names) do
    local flag = "--" .. name:gsub("_digest$", ""):gsub("_", "-")
    names[i] = name:find("_digest$") and "other contents of " .. flag
      or old[name] == nil and "no " .. flag or ("%s %s"):format(flag, old[name])
  end
  return names[1] and table.concat(names, ", ")
end

-- The rows of the log up to a step. A kill may have cut the last one short.
local function read_log(folder, last_step)
  local rows = {}
  for row, step in (files.read(folder .. LOG) or ""):gmatch("%f[^\n]((%d+),[^\n]*\n)") do
    if tonumber(step) <= last_step then rows[#rows + 1] = row end
  end
  return rows
end

local function write_record(self)
  files.write_json(self.folder .. RECORD, {version = VERSION, finished = self.is_finished, settings = self.settings})
end

-- A run that failed before its first step, as for lack of memory, has left nothing to keep.
local function has_output(folder, record)
  return record.finished or dt.checkpoint.exists(folder .. CHECKPOINT)
    or #read_log(folder, math.huge) > #read_log(folder, 0)
end

local function claim(self)
  local folder = self.folder
  files.make_folder(folder)
  self.unlock = files.lock(folder) or fail("another run is writing to %s; wait for it, or %s", folder, ADVICE)
  refuse_strangers(folder)
  local record = files.exists(folder .. RECORD) and files.read_json(folder .. RECORD)
  if record and (record.version ~= VERSION or type(record.settings) ~= "table") then
    fail("%s was not written by this version of dtlua; %s", folder .. RECORD, ADVICE)
  elseif not (record and has_output(folder, record)) then
    return write_record(self)
  end
  local difference = describe_difference(record.settings, json.decode(json.encode(self.settings)))
  if difference then
    fail("%s holds another run, which had %s; %s%s", folder, difference, ADVICE,
      record.finished and "" or ", or the same options to resume it")
  elseif record.finished and not files.exists(folder .. "/config.json") then
    fail("%s holds a finished run, but no longer its model; %s", folder, ADVICE)
  end
  return record.finished and "finished" or nil
end

---Takes a new folder, or that of a run with the same settings, for as long as this process lives.
---@param folder string
---@param settings table<string, any> by the names of their options, which end in "_digest" for a file's contents
---@return dtlua.finetune.Output
function Output.open(folder, settings)
  local self = setmetatable({folder = folder, checkpoint = folder .. CHECKPOINT, settings = settings}, Output)
  self.is_finished = false -- as `claim` records a new run
  self.is_finished = first_rank(dt.mesh(), function() return claim(self) end) == "finished"
  return self
end

---Opens the log, without any rows after the step from which the run goes on.
---@param step integer
function Output:start_log(step)
  first_rank(dt.mesh(), function()
    local rows = step > 0 and read_log(self.folder, step) or {}
    files.write(self.folder .. LOG, table.concat(COLUMNS, ",") .. "\n" .. table.concat(rows))
    self.log = assert(io.open(self.folder .. LOG, "a"))
  end)
end

---@param row table<string, number> by column
function Output:append(row)
  if not self.log then return end
  local cells = {}
  for i, column in ipairs(COLUMNS) do
    cells[i] = row[column] and ("%.9g"):format(row[column]) or ""
  end
  self.log:write(table.concat(cells, ","), "\n")
  local ok, reason = self.log:flush()
  if not ok then fail("cannot write %s: %s", self.folder .. LOG, reason) end
end

---Records that the model has been saved, and deletes the checkpoint.
function Output:finish()
  self.is_finished = true
  first_rank(dt.mesh(), function()
    write_record(self)
    files.remove_folder(self.checkpoint)
  end)
end

return Output
