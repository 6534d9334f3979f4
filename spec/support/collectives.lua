-- Runs the jobs that check collectives across hosts, and judges what they print.

local cjson = require "cjson"
local job = require "spec.support.job"
local assert = require "luassert"

local collectives = {}

--- Runs collectives_job.lua with the options of job.run, on hosts of which the first has the most ranks.
function collectives.check(options, hosts, ranks_per_host)
  options.script = job.root .. "/spec/support/collectives_job.lua"
  local result = job.run(options)
  assert.same({0, ""}, {result.status, result.stderr})
  -- A leader has a message for each round of doubling, and two for each rank that it stands in for: those of its
  -- host, and another leader unless the hosts are a power of two. A broadcast needs only one of those two.
  local rounds = select(2, math.frexp(hosts)) - 1
  local represented = ranks_per_host - 1 + (hosts > 2 ^ rounds and 1 or 0)
  local most = rounds + 2 * represented
  assert.same({
    barrier = most, all_gather = most, all_reduce = most, reduce_scatter = most, draw = most, replay = most,
    broadcast = rounds + represented,
  }, cjson.decode(result.stdout))
end

--- Runs faults_job.lua with the options of job.run.
function collectives.check_faults(options, ranks)
  options.script = job.root .. "/spec/support/faults_job.lua"
  local result = job.run(options)
  local last, others = "\n  rank " .. ranks - 1 .. ": ", "\n  ranks 0%-" .. ranks - 2 .. ": "
  local expected = {
    {"they gave different tensors", last .. "all%-gather", others .. "all%-gather"},
    {"disagree about what comes next", last .. "all%-reduce", others .. "barrier"},
    {"disagree about what comes next", last .. "all%-reduce of float32 %[%d%d+%]", others .. "all%-reduce"},
    {"disagree about what comes next", last .. "all%-to%-all", others .. "all%-gather"},
    {"disagree about what comes next", last .. "broadcast[^\n]* on mesh%(1; ranks? 1%)"},
    {"wait for each other in a cycle", last .. "barrier on mesh%(2;", others .. "barrier"},
  }
  local messages = {}
  for message in result.stdout:gmatch "(.-)\n%-%-%-\n" do messages[#messages + 1] = message end
  assert.same({0, #expected}, {result.status, #messages}, result.stderr)
  for i, patterns in ipairs(expected) do
    for _, pattern in ipairs(patterns) do assert.matches(pattern, messages[i]) end
  end
end

return collectives
