-- The job of `dtlua doctor --cluster`: measures its machines, and has the first rank write the file.
--
-- Its arguments are the file's name, and the seconds of a timed run.

local clusters = require "dtlua.plan.clusters"
local dt = require "dtlua"
local files = require "dtlua.models.files"
local is_special_file = require "dtlua.base.is_special_file"
local json = require "dtlua.models.json"
local measure = require "dtlua.plan.measure"
local system = require "dtlua.cli.system"
local unordered = require "dtlua.base.unordered"

local name, seconds = ...
local path = system.resolve(name) or name -- so that a link stays one

if dt.rank() == 0 and is_special_file(path) then
  error(("cannot write %s: it is not a regular file"):format(name), 0)
elseif dt.rank() == 0 and not files.is_folder(path:match "^.*/" or ".") then
  error(("cannot write %s: its folder does not exist"):format(name), 0)
end

local fields = {}
for key, value in unordered(measure(tonumber(seconds))) do
  fields[key] = type(value) == "number" and key ~= "devices_per_node" and tonumber(("%.3g"):format(value)) or value
end
fields.name = nil

if dt.rank() == 0 then
  local text = json.encode(fields)
  io.write(text)
  files.write(path, text)
  local word = (clusters.BUILT_IN[name:lower()] and "./" or "") .. name
  print(("\nTo plan for these machines: dtlua plan --cluster %s -n %d script.lua")
    :format(word:find "[^%w/._-]" and system.command_line {word} or word, dt.world_size()))
end
