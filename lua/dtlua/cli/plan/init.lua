-- dtlua plan: runs a script as one rank of a job that does not exist, and reports on all its ranks.

local figures_of = require "dtlua.cli.plan.figures"
local format = require "dtlua.cli.plan.format"
local sys = require "dtlua.base.sys"
local watch = require "dtlua.cli.plan.watch"

local STDOUT, STDERR = 1, 2

---Starts watching a dry run. With --json, what the script prints goes to stderr.
---@param settings table<string, string> by flag
---@return fun() report to be called when the script has ended well
return function(settings)
  watch.start()
  local stdout = settings["--json"] and sys.dup(STDOUT)
  if stdout then
    sys.dup2(STDERR, STDOUT)
  end
  return function()
    watch.finish()
    local figures, collectives = figures_of(watch, {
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
