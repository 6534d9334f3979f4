-- One measurement for growth.lua. It checks the work's result, and prints "result SECONDS BYTES": the least time of
-- a few calls, and by how much the process's peak resident memory grew. Both are the greatest over the ranks.
--
--     dtlua -n RANKS growth_work.lua WORK AMOUNT FOLDER

local dt = require "dtlua"

local root = arg[0]:match("^(.*)bench/[^/]*$") or "../"
package.path = ("%sbench/?.lua;%sexamples/?.lua;%s"):format(root, root, package.path)

local resident = require "resident"

local S, R = dt.Shard, dt.Replicate()
local CALLS, COLUMNS = 5, 1024

local work, amount, folder = arg[1], tonumber(arg[2]), arg[3]
local mesh = dt.mesh()
local is_dry = require("dtlua.base.native").is_dry

local function greatest(number)
  return is_dry and number or dt.from_local(dt.tensor(number, {dtype = "float64"}), mesh, {dt.Partial "max"}):item()
end

local function full(shape, value, placement)
  return dt.full(shape, value, {mesh = mesh, placements = {placement or S(0)}})
end

local function expect(x, value)
  assert(x:min():item() == value and x:max():item() == value, work .. " gave a wrong result")
end

-- Each gives the call to time, what checks its result, and how many times the call repeats the work.
local WORKS = {}

function WORKS.ops()
  local x = full({amount * 2 ^ 18 / COLUMNS, COLUMNS}, 3)
  return function() return (x * x + x):relu():sum(1) end, function(sums) expect(sums, 12 * COLUMNS) end
end

function WORKS.reshard()
  local x = full({amount * 2 ^ 18 / COLUMNS, COLUMNS}, 3)
  return function() return x:redistribute {S(1)} end, function(moved) expect(moved, 3) end
end

-- A step of `amount` ops and their backward. Every fourth op reshards another weight, which gets a gradient.
local function make_step()
  local weights = {}
  for i = 1, amount / 4 do weights[i] = full({8, 8}, 1, S(1)):requires_grad_() end
  local function step(x)
    local total = x
    for _, weight in ipairs(weights) do
      weight.grad = nil
      total = total + x * x:mul(weight:redistribute {S(0)})
    end
    total:sum():backward()
    return total:detach()
  end
  return step, full({8, 8}, 2), function(total)
    expect(total, 2 + 4 * #weights)
    expect(weights[1].grad, 4)
  end
end

function WORKS.tape()
  local step, x, check = make_step()
  return function() return step(x) end, check
end

function WORKS.record()
  local step, x, check = make_step()
  return function()
    collectgarbage() -- the program of the call before
    return dt.capture(step)(x)
  end, check
end

function WORKS.replay()
  local step, x, check = make_step()
  local program = dt.capture(step)
  dt.scope(program, x)
  return function() return program(x) end, check
end

local function make_state(placement, step)
  local state = {}
  for i = 1, amount do state["tensor" .. i] = full({32, 32}, i * step, placement) end
  return state
end

local function check_state(state)
  for i = 1, amount do dt.scope(expect, state["tensor" .. i], i) end
end

function WORKS.save()
  local state = make_state(S(0), 1)
  return function() dt.checkpoint.save(folder, state) end, function()
    for _, x in pairs(state) do x:zero_() end
    dt.checkpoint.load(folder, state)
    check_state(state)
  end
end

-- Reads what `save` has left.
function WORKS.load()
  local state = make_state(S(1), 0)
  return function() dt.checkpoint.load(folder, state) end, function() check_state(state) end
end

-- Every round has new shapes, so it finds nothing in a cache.
function WORKS.propagate()
  local grid, side, rounds = dt.mesh {-1, 8}, 4096, 8
  return function()
    local result
    for _ = 1, rounds do
      side = side + 4096
      local x = dt.empty({side, side}, {mesh = grid, placements = {S(0), R}})
      local weight = dt.empty({side, side}, {mesh = grid, placements = {S(1), S(0)}})
      result = (dt.linear(x, weight) + x):reshape({side, 8, -1}):sum(2)
    end
    return result
  end, function(result) assert(tostring(result.shape) == ("[%d, 8]"):format(side), "wrong shape") end, rounds
end

function WORKS.all_reduce()
  local terms, rounds = dt.from_local(dt.ones {32, 32}, mesh, {dt.Partial()}), 200
  return function()
    for _ = 2, rounds do terms:redistribute {R} end
    return terms:redistribute {R}
  end, function(sum) expect(sum, mesh:size()) end, rounds
end

function WORKS.train()
  local take_steps
  require "dtlua_gpt"("train:dp", function(_, loop) take_steps = loop end) -- which checks the first losses
  return function() take_steps(1) end, function() end
end

local before, peak, least, result = resident.peak(), 0, math.huge, nil
local call, check, rounds = WORKS[work]()
for _ = 1, CALLS do
  if result then result:free() end
  dt.barrier()
  local start = dt.clock()
  result = dt.scope(call)
  least = math.min(least, greatest(dt.clock() - start))
  peak = math.max(peak, resident.peak())
end
local bytes = greatest(peak - before)
check(result)
dt.print(("result %.9g %.0f"):format(least / (rounds or 1), bytes))
