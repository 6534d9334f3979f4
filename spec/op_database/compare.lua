-- Compares dtlua with a sample of PyTorch's op database: the results, the gradients, and the bytes that move.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local exceptions = require "spec.op_database.exceptions"
local gradient_case = require "spec.support.gradient_case"
local layouts = require "spec.support.layouts"
local op_sweep = require "spec.support.op_sweep"
local spelling = require "spec.op_database.spelling"

jit.off(true, true) -- code that branches so much takes longer to compile than to interpret

local compare = {}

local TOLERANCE = {bfloat16 = 4e-2, float16 = 8e-3, float32 = 1e-4, complex64 = 1e-4, float64 = 1e-9}

local function is_close(expected, actual, tolerance, noise)
  if type(expected) == "cdata" then
    return is_close(expected.re, actual.re, tolerance, noise) and is_close(expected.im, actual.im, tolerance, noise)
  end
  if expected == actual or (expected ~= expected and actual ~= actual) then return true end
  return type(expected) == "number" and type(actual) == "number"
    and math.abs(expected - actual) < tolerance * (1 + math.abs(expected)) + 8 * noise
end

-- The coarsest input limits the precision of every float result.
local function tolerance_of(sample, dtype)
  local tolerance = TOLERANCE[dtype]
  for _, input in ipairs(tolerance and sample.inputs or {}) do
    tolerance = math.max(tolerance, TOLERANCE[input.dtype] or 0)
  end
  return tolerance or 0
end

local function difference(sample, expected, actual, types_only)
  if type(expected) ~= "table" or type(actual) ~= "table" then
    local same = is_close(expected, actual, tolerance_of(sample, "float64"), 0)
    return not same and ("is %s, not %s"):format(actual, expected) or nil
  elseif arrays.type_text(expected) ~= arrays.type_text(actual) then
    return ("is %s, not %s"):format(arrays.type_text(actual), arrays.type_text(expected))
  end
  local tolerance = tolerance_of(sample, expected.dtype)
  for i, value in ipairs(types_only and {} or expected.values) do
    if not is_close(value, actual.values[i], tolerance, expected.noise or 0) then
      return ("has %s at %d, not %s"):format(actual.values[i], i - 1, value)
    end
  end
end

local function run_backward(results, place)
  for number, result in ipairs(results) do
    if dt.is_tensor(result) and result.requires_grad then
      result:backward(place(gradient_case.weights(result, number), result), {retain_graph = true})
    end
  end
end

local function replicated_like(array, result)
  local mesh = result.mesh
  return mesh and layouts.place(array, mesh, layouts.all(mesh, array)[1], "") or arrays.to_tensor(array)
end

local function run_forward(sample, tensors)
  for _, position in ipairs(sample.leaves) do tensors[position]:requires_grad_() end
  dt.manual_seed(7)
  return (sample.call or spelling.call)(sample, tensors)
end

-- Gives what is wrong, or raises the error of a refusal. What the plain tensors drew, every layout must draw.
local function check_values(sample, tensors)
  local results, values = run_forward(sample, tensors), {}
  for i, result in ipairs(results) do
    values[i] = dt.is_tensor(result) and arrays.from_tensor(result) or result
  end
  if #values > #sample.results then return ("gives %d results, not %d"):format(#values, #sample.results) end
  for i, value in ipairs(values) do
    local problem = difference(sample, sample.results[i], value, sample.random or sample.unset)
      or sample.drawn and difference(sample, sample.drawn[i], value)
    if problem then return ("result %d %s"):format(i, problem) end
  end
  if #values < #sample.results then error("gives fewer results than PyTorch", 0) end
  sample.drawn = sample.drawn or sample.random and values
  run_backward(#sample.leaves > 0 and results or {}, replicated_like)
  for i, position in ipairs(sample.leaves) do
    local problem = difference(sample, sample.gradients[i], gradient_case.read(tensors[position]))
    if problem then return ("the gradient of input %d %s"):format(position, problem) end
  end
end

local function plain_inputs(sample)
  local tensors = {}
  for i, input in ipairs(sample.inputs) do tensors[i] = arrays.to_tensor(input) end
  return tensors
end

local function without_place(message)
  return (tostring(message):gsub("^%S+%.lua:%d+: ", ""))
end

-- Terms would lose the sign of a zero, or turn a complex infinity into NaN.
local function splits_into_terms(input)
  for _, value in ipairs(input.values) do
    if type(value) == "cdata" and (value.re + value.im) * 0 ~= 0 then return false end
    if type(value) == "number" and 1 / value == -math.huge then return false end
  end
  return true
end

-- Gives "right", "refused" or "wrong", and the reason. It tries plain tensors, and then about `count` layouts.
-- A layout never changes the answer, so it is wrong to refuse one.
local function judge_values(sample, count)
  local ok, problem = pcall(dt.scope, check_values, sample, plain_inputs(sample))
  if problem then return ok and "wrong" or "refused", sample.name .. ": " .. without_place(problem) end
  local failures = {}
  op_sweep.run(sample, #sample.inputs > 0 and count or 0, failures, function(trial)
    for i, layout in ipairs(trial.layouts) do
      if layouts.has_terms(layout) and not splits_into_terms(sample.inputs[i]) then return nil end
    end
    local _, failure = pcall(check_values, sample, (op_sweep.place_inputs(trial)))
    return failure and without_place(failure)
  end)
  return failures[1] and "wrong" or "right", failures[1]
end

local function variant(sample, fields)
  return setmetatable(fields, {__index = sample})
end

local function call_on_copy(sample, tensors)
  return spelling.call(sample, {tensors[1]:clone(), unpack(tensors, 2)})
end

-- Says what is wrong with the in-place form of a sample that is right, if there is one and the result fits.
local function check_in_place(sample, count)
  local target, result, first = sample.inputs[1], sample.results[1], sample.parameters[1]
  local fits = target and #sample.results == 1 and type(result) == "table" and type(first[3]) == "table"
    and first[3].input == 1
    and arrays.type_text(target) == arrays.type_text(result) and not (sample.random or sample.unset)
  if fits and spelling.find(sample.op .. "_") then
    local name = "in place, " .. sample.name
    return select(2, judge_values(variant(sample, {op = sample.op .. "_", name = name, call = call_on_copy}), count))
  end
end

-- A pcall for a check whose arguments may be refused. A GPU reports bad ids only at its next wait.
local function attempt(fn, ...)
  local ok, problem = pcall(fn, ...)
  local waited, late = pcall(dt.synchronize)
  return ok and waited, ok and not waited and late or problem
end

-- Records a sample on other floats, and replays it on its own. An op whose result has a size that depends on the
-- values may refuse that, but none may give the values of the recording.
local function check_captured(sample)
  if sample.random or #sample.inputs == 0 then return nil end
  local program = dt.capture(function(tensors) return spelling.call(sample, tensors) end)
  local others = plain_inputs(sample)
  for i, x in ipairs(others) do
    if gradient_case.is_float(x.dtype) then others[i] = x * 0.5 end
  end
  local replayed = variant(sample, {leaves = {}, call = function(_, tensors) return program(tensors) end})
  local ok, problem = attempt(function() return program(others) and check_values(replayed, plain_inputs(sample)) end)
  return ok and problem and ("%s, captured: %s"):format(sample.name, problem) or nil
end

-- Runs a sample as a pipeline's stage, one row at a time. The batch is the first input, and then all those with as many
-- rows. The pipeline may refuse an op that it cannot follow, but it may not change the result.
local function check_pipelined(sample)
  local rows = sample.inputs[1] and sample.inputs[1].shape[1] or 0
  if rows < 2 or rows > 8 or sample.random or sample.unset or type(sample.results[1]) ~= "table" then return nil end
  for _, takes_all in ipairs {false, sample.inputs[2] and true} do
    local tensors, batch, positions = {}, {}, {}
    for i, input in ipairs(sample.inputs) do
      tensors[i] = layouts.place(input, dt.mesh(), {{placement = dt.Replicate()}}, "")
      if input.shape[1] == rows and (i == 1 or takes_all) then
        batch[#batch + 1], positions[#positions + 1] = tensors[i], i
      end
    end
    local pipeline = dt.pipeline({function(...)
      for i, position in ipairs(positions) do tensors[position] = select(i, ...) end
      return unpack(spelling.call(sample, tensors))
    end}, {microbatches = rows})
    local staged = variant(sample, {leaves = {}, call = function() return {pipeline:forward(unpack(batch))} end})
    local ok, problem = attempt(check_values, staged, {})
    if ok and problem then return ("%s, in a pipeline: %s"):format(sample.name, problem) end
  end
end

---- Bytes ----

-- The most that any rank receives during a call, and that call's result.
local function bytes_of(fn, ...)
  local before = dt.comm_stats().bytes_received
  local result = fn(...)
  local own = dt.tensor(dt.comm_stats().bytes_received - before, {dtype = "int64"})
  return dt.from_local(own, nil, {dt.Partial "max"}):item(), result
end

-- The inputs, cut along `dims`, which are repeated `times` times.
local function sharded_inputs(sample, dims, times)
  local tensors = plain_inputs(sample)
  for i, dim in ipairs(dims) do
    local copies = {}
    for copy = 1, dim and times or 1 do copies[copy] = tensors[i] end
    tensors[i] = dt.distribute_tensor(dim and dt.cat(copies, dim) or tensors[i], nil,
      {dim and dt.Shard(dim) or dt.Replicate()})
  end
  return tensors
end

local function laid_out_like(array, result)
  local placement = tostring(result.placements[1]):find "Partial" and dt.Replicate() or result.placements[1]
  return dt.distribute_tensor(arrays.to_tensor(array), nil, {placement})
end

local CHECKS = {}

function CHECKS.kept(sample, dims)
  local bytes, results = bytes_of(run_forward, sample, sharded_inputs(sample, dims, 1))
  if bytes > 0 then return ("moves %d bytes, though the result keeps that dim"):format(bytes) end
  for _, position in ipairs(sample.leaves) do
    if not dims[position] then return nil end -- the gradient of a replicated input is a sum over the ranks
  end
  local seeds = {}
  for number, result in ipairs(#sample.leaves > 0 and results or {}) do
    seeds[result] = result.requires_grad and laid_out_like(gradient_case.weights(result, number), result)
  end
  bytes = bytes_of(run_backward, #sample.leaves > 0 and results or {}, function(_, result) return seeds[result] end)
  return bytes > 0 and ("moves %d bytes in backward, though the result keeps that dim"):format(bytes) or nil
end

-- What a reduction moves depends on the size of its result, and not on how many elements it reduces.
function CHECKS.reduced(sample, dims)
  local short = bytes_of(spelling.call, sample, sharded_inputs(sample, dims, 120))
  local long = bytes_of(spelling.call, sample, sharded_inputs(sample, dims, 240))
  if long <= 1.5 * short then return nil end
  return ("moves %d bytes, and %d once that reduced dim is twice as long"):format(short, long)
end

-- Says what a sample that is right moves without need, or gives nil.
local function check_bytes(sample)
  for _, claim in ipairs(dt.world_size() > 1 and sample.roles or {}) do
    local ok, problem = attempt(dt.scope, CHECKS[claim.role], sample, claim.dims)
    if problem and (ok or claim.role == "kept") then -- the other arguments may not suit a longer dim
      return ("%s, cut along dim %d: %s"):format(sample.name, claim.dims[1], without_place(problem))
    end
  end
end

-- Gives "right", "refused", "gathers" or "wrong", and the reason. It tries about `count` layouts.
function compare.judge(entry_name, sample, count)
  sample.unset = sample.unset or exceptions.not_unique[entry_name] ~= nil
  sample.leaves = sample.unset and {} or sample.leaves
  local verdict, reason = judge_values(sample, count)
  if verdict ~= "right" then return verdict, reason end
  reason = check_in_place(sample, math.ceil(count / 4))
  if dt.world_size() == 1 then
    reason = reason or dt.scope(check_captured, sample)
      or not exceptions.reads_sizes[entry_name] and dt.scope(check_pipelined, sample)
  end
  if reason then return "wrong", reason end
  reason = not exceptions.moves[entry_name] and check_bytes(sample)
  return reason and "gathers" or "right", reason or nil
end

-- Whether a sample is right on plain tensors.
function compare.is_right(sample)
  return judge_values(sample, 0) == "right"
end

return compare
