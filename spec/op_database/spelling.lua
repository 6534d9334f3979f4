-- Turns a sample of PyTorch's op database into a call of dtlua. Ops are found by name, so a new one needs nothing here.

local dt = require "dtlua"
local samples = require "spec.op_database.samples"

jit.off(true, true)

local spelling = {}

local function need(condition, difference)
  if not condition then error("by design: " .. difference, 0) end
end

local function with_classes_last(loss)
  return function(given)
    local scores, target = given.input, given.target
    given.input, given.target = nil, nil
    if scores.ndim <= 2 then return loss(scores, target, given) end
    local order = {0}
    for dim = 2, scores.ndim - 1 do order[dim] = dim end
    order[scores.ndim] = 1
    return loss(scores:permute(order), target.ndim == scores.ndim and target:permute(order) or target, given)
  end
end

local function with_shape_as_option(norm)
  return function(given)
    local options = {eps = given.eps, normalized_shape = given.normalized_shape}
    if norm == dt.rms_norm then return norm(given.input, given.weight, options) end
    return norm(given.input, given.weight, given.bias, options)
  end
end

-- The ops whose documented arguments differ from PyTorch's. These get the arguments by their names in PyTorch.
local BY_NAME = {
  cross_entropy = with_classes_last(dt.cross_entropy),
  nll_loss = with_classes_last(dt.nll_loss),
  layer_norm = with_shape_as_option(dt.layer_norm),
  rms_norm = with_shape_as_option(dt.rms_norm),
  norm = function(given)
    local x, dim = given.input, given.dim
    given.input, given.dim = nil, nil
    return dt.norm(x, dim, given)
  end,
}

-- What Lua writes as syntax.
local SYNTAX = {
  __radd__ = function(x, left) return left + x end,
  __rsub__ = function(x, left) return left - x end,
  __rmul__ = function(x, left) return left * x end,
  __rdiv__ = function(x, left) return left / x end,
  __rmod__ = function(x, left) return left % x end,
  __rpow__ = function(x, left) return left ^ x end,
  __rmatmul__ = function(x, left) return left:matmul(x) end,
  __getitem__ = function(x, index)
    for i, entry in ipairs(index) do
      need(type(entry) ~= "table" or entry.range, "a list in an index is a range")
      index[i] = type(entry) == "table" and entry.range or entry
    end
    return x[index]
  end,
}

-- The name under `dt` of one of PyTorch's ops, such as "relu" or "linalg.solve".
function spelling.name_of(op)
  return (op:gsub("^nn%.functional%.", ""))
end

-- The function that does what one of PyTorch's ops does, or nil.
function spelling.find(op)
  local name, found = spelling.name_of(op), dt
  for word in name:gmatch "[^.]+" do
    found = type(found) == "table" and rawget(found, word) or nil
  end
  if SYNTAX[name] or type(found) == "function" then return SYNTAX[name] or found end
  local exists, member = pcall(function() return dt.zeros {1, 1}[name] end)
  return exists and (dt.is_tensor(member) and function(x) return x[name] end or member) or nil
end

local function fill_in(value, tensors)
  if type(value) ~= "table" then return value end
  if value.input or value == samples.NONE then return tensors[value.input] or false end
  local copy = {range = value.range and {unpack(value.range)}}
  for i, item in ipairs(value) do copy[i] = fill_in(item, tensors) end
  return copy
end

-- The arguments of a call that gives `count` parameters by position, and the others as options.
local function arguments_of(sample, tensors, count)
  local arguments, options, length = {}, {}, 0
  for name, value in pairs(sample.options) do options[name] = fill_in(value, tensors) end
  for i, parameter in ipairs(sample.parameters) do
    local name, kind, value = unpack(parameter)
    if value ~= samples.NONE and i <= count then
      arguments[i], length = fill_in(value, tensors), kind == "default" and length or i
    elseif value ~= samples.NONE and kind ~= "default" then
      options[name] = fill_in(value, tensors)
    end
  end
  if next(options) then
    length = count + 1
    arguments[length] = options
  end
  return unpack(arguments, 1, length)
end

local function flatten(value, list)
  for _, item in ipairs(value) do
    if type(item) == "table" then flatten(item, list) else list[#list + 1] = item end
  end
  return list
end

-- Calls a sample's op on a tensor for each input, and gives a list of results. Python takes most arguments either by
-- position or by name, and dtlua in one of those ways, so more and more go by position until the op takes them.
function spelling.call(sample, tensors)
  local by_name = BY_NAME[spelling.name_of(sample.op)]
  if by_name then return flatten({by_name(arguments_of(sample, tensors, 0))}, {}) end
  local fn, fewest = spelling.find(sample.op), 0
  for i, parameter in ipairs(sample.parameters) do
    if parameter[2] == "required" or parameter[1] == "dim" and parameter[2] == "given" then fewest = i end
  end
  local refusal
  for count = sample.count or fewest, sample.count or #sample.parameters do
    local outcome = {pcall(assert(fn, "there is no such op"), arguments_of(sample, tensors, count))}
    if table.remove(outcome, 1) then
      sample.count = count
      return flatten(outcome, {})
    end
    refusal = refusal or outcome[1]
  end
  error(refusal, 0)
end

return spelling
