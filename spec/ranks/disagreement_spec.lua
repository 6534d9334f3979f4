-- Each argument of each public function is given another value on one rank. If that changes the result, the
-- ranks must get an error before they put their pieces together.

local arity = require "dtlua.base.arity"
local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local groups = require "spec.support.op_cases"
local op_case = require "spec.support.op_case"
local reference = require "dtlua.reference"
local sampling = require "spec.support.sampling"
local variations = require "spec.support.variations"
local C = require("dtlua.base.native").C

jit.off(true, true)

-- Makes the ranks exchange the pieces of each result, and gives all the values as one text.
local function observe(result)
  if not dt.is_tensor(result) then
    local texts = {}
    for i, entry in ipairs(result) do texts[i] = observe(entry) end
    return table.concat(texts, "; ")
  end
  local texts = {}
  for i, value in ipairs(result:detach():flatten():redistribute({dt.Shard(0)}):tolist()) do
    texts[i] = tostring(value)
  end
  return #texts > 0 and table.concat(texts, " ") or error "an empty result shows nothing"
end

local function on_all_ranks(flag)
  return dt.from_local(dt.tensor(flag), nil, {dt.Partial "min"}):item()
end

-- An error may reach only some ranks, and may leave the others waiting.
local function attempt(call, choice)
  dt.manual_seed(1)
  local ok, seen = pcall(dt.scope, function() return observe(call(choice)) end)
  if ok and pcall(dt.barrier) then return true, seen end
  if not tostring(seen):find "ranks disagree" then C.dt_raise_alarm(tostring(seen)) end
  assert(C.dt_start_epoch() == 0)
  return false, seen
end

-- `call(0)` and `call(1)` differ in one argument. Gives nil if that does not show in the results.
local function is_caught(call)
  local first_ok, first = attempt(call, 0)
  local second_ok, second = attempt(call, 1)
  if not (first_ok and second_ok) or first == second then return nil, first_ok and second or first end
  local ok, mixed = attempt(call, dt.rank())
  return not ok or on_all_ranks(mixed == first) or on_all_ranks(mixed == second)
end

-- The paths to the numbers, booleans and operands among a case's arguments.
local function list_paths(value, path, paths)
  if type(value) == "table" and not op_case.is_operand(value) then
    for key, entry in pairs(value) do list_paths(entry, {key, unpack(path)}, paths) end
  elseif type(value) ~= "string" then
    paths[#paths + 1] = path
  end
  return paths
end

local function other_value(value, step)
  if type(value) == "boolean" then return not value end
  if type(value) == "number" then return value + step end
  return value.ndim == 0 and value:eq(0):to(value.dtype) or dt.zeros_like(value)
end

local function vary(case, path, step)
  return function(choice)
    local tensors = {}
    for i, input in ipairs(case.inputs) do
      local layout = not input.plain and {#input.shape > 0 and dt.Shard(0) or dt.Replicate()} or nil
      tensors[i] = arrays.to_tensor(input)
      tensors[i] = layout and dt.distribute_tensor(tensors[i], nil, layout) or tensors[i]
    end
    local arguments = op_case.arguments_with(case, tensors)
    local owner = arguments
    for depth = #path, 2, -1 do owner = owner[path[depth]] end
    local other = other_value(owner[path[1]], step) -- on every rank, so that only the choice differs
    if choice == 1 then owner[path[1]] = other end
    return op_case.call(case, arguments)
  end
end

describe("ranks that differ in one argument get an error from", function()
  if dt.world_size() ~= 2 then return end
  -- Ranks take a tenth of a second to word a disagreement, so only `make test-full` tries all of these.
  local draw = arrays.generator "disagreement"

  for _, group in ipairs(groups) do
    if draw(1, sampling.every(8)) == 1 then
      it(group.name, function()
        local caught, missed = {}, {}
        for _, case in ipairs(group.cases) do
          for _, path in ipairs(case.refused and {} or list_paths(case.arguments, {}, {})) do
            local argument = case.op .. " " .. table.concat(path, " of ")
            for step = -1, 1, 2 do
              if sampling.full or caught[argument] == nil then
                caught[argument] = is_caught(vary(case, path, step))
                missed[#missed + 1] = caught[argument] == false and argument .. " in " .. case.name or nil
              end
            end
          end
        end
        assert.same({}, missed)
        assert(next(caught), "no argument changed the result")
      end)
    end
  end

  for name, calls in pairs(variations.calls) do
    if draw(1, sampling.every(2)) == 1 then
      it(name, function()
        for i, call in ipairs(calls) do
          local caught, reason = is_caught(call)
          assert(caught, ("variation %d %s"):format(i, caught == nil and "shows nothing: " .. reason or "mixed data"))
        end
      end)
    end
  end
end)

-- Dispatch hashes the arguments of every row, and the ops that are written in Lua pass theirs on to rows.
local function is_op(fn)
  return debug.getinfo(arity.original(fn), "S").source:find "dtlua/ops/" ~= nil
end

describe("the variations", function()
  it("cover every public function that takes an argument", function()
    local covered, missing = {}, {}
    for _, group in ipairs(groups) do
      covered["dt." .. group.name .. "_"] = true
      for _, case in ipairs(group.cases) do covered["dt." .. case.op] = true end
    end
    for _, entry in ipairs(reference.entries()) do
      local name = entry.name
      covered[name] = covered[name] or type(entry.value) == "function" and is_op(entry.value)
      if entry.signature:find "%([^)]" and not (covered[name] or variations.calls[name] or variations.exempt[name]) then
        missing[#missing + 1] = name
      end
    end
    assert.same({}, missing)
  end)
end)
