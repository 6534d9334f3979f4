-- dtlua plan: runs a script as one rank of a job that does not exist, and reports on all its ranks.

local counterparts = require "dtlua.layout.counterparts"
local figures_of = require("dtlua.cli.plan.figures").all
local format = require "dtlua.cli.plan.format"
local meshes = require "dtlua.layout.mesh"
local sys = require "dtlua.base.sys"

local STDOUT, STDERR = 1, 2

---Starts a dry run. With --json, what the script prints goes to stderr.
---@param settings table<string, string> by flag
---@return fun() report to be called when the script has ended well
return function(settings)
  local stdout = settings["--json"] and sys.dup(STDOUT)
  if stdout then
    sys.dup2(STDERR, STDOUT)
  end
  return function()
    counterparts.finish(meshes.pointer)
    local figures, collectives = figures_of({
      flops = tonumber(settings["--flops"]) --[[@as number]],
      memory_bandwidth = tonumber(settings["--memory-bandwidth"]) --[[@as number]],
      bandwidth = tonumber(settings["--bandwidth"]) --[[@as number]],
      latency = tonumber(settings["--latency"]) --[[@as number]],
    })
    io.stdout:flush()
    if stdout then
      sys.dup2(stdout, STDOUT)
    end
    io.stdout:write(stdout and format.json(figures) .. "\n" or format.report(figures, collectives))
  end
end
