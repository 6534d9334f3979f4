-- Times single large ops on the CPU, for dtlua_side.lua: "op:NAME:SIDE" on one rank, and "product:SIDE" with the rows
-- shared among the ranks. pytorch_ops.py is its twin.

local dt = require "dtlua"

local function sum_of(list, term)
  local total = 0
  for _, value in ipairs(list) do total = total + (term and term(value) or value) end
  return total
end

local function last(x)
  return x:flatten()[-1]:item()
end

local function chain(x, y)
  return ((((x + y) * 0.5 - 1):abs() * x + y):relu() * 2 + x) * y
end

-- `run` is the op. `last` works out the last element of its result another way, from the operands.
local OPS = {
  copy = {run = function(x) return x:clone() end, last = last},
  add = {run = function(x, y) return x + y end, last = function(x, y) return last(x) + last(y) end},
  chain = {
    run = dt.capture(chain),
    last = function(x, y)
      local a, b = last(x), last(y)
      return (math.max(math.abs((a + b) / 2 - 1) * a + b, 0) * 2 + a) * b
    end,
  },
  gelu = {
    run = function(x) return x:gelu() end,
    last = function(x) return last(x) * (1 + dt.tensor(last(x) / math.sqrt(2)):erf():item()) / 2 end,
  },
  sum = {run = function(x) return x:sum() end, last = function(x) return sum_of(x:to("float64"):sum(1):tolist()) end},
  ["sum-of-each-row"] = {run = function(x) return x:sum(1) end, last = function(x) return sum_of(x[-1]:tolist()) end},
  ["sum-of-each-column"] = {
    run = function(x) return x:sum(0) end,
    last = function(x) return sum_of(x:select(1, -1):tolist()) end,
  },
  max = {run = function(x) return x:max() end, last = function(x) return x:flatten()[x:argmax():item()]:item() end},
  softmax = {
    run = function(x) return x:softmax(1) end,
    last = function(x) return math.exp(last(x)) / sum_of(x[-1]:tolist(), math.exp) end,
  },
  ["layer-norm"] = {
    run = function(x, _, weight, bias) return dt.layer_norm(x, weight, bias) end,
    last = function(x, _, weight, bias)
      local row = x[-1]:tolist()
      local mean = sum_of(row) / #row
      local variance = sum_of(row, function(value) return (value - mean) ^ 2 end) / #row
      return (last(x) - mean) / math.sqrt(variance + 1e-5) * last(weight) + last(bias)
    end,
  },
  transpose = {
    run = function(x) return x:transpose(0, 1):contiguous() end,
    last = last,
    also = function(result, x) return result[0]:eq(x:select(1, 0)):all():item() end,
  },
}

local function is_close(found, expected)
  return math.abs(found - expected) <= 1e-3 * math.abs(expected)
end

-- These give the call to time, or false if its result is wrong.
local function prepare_op(name, side)
  local op = OPS[name]
  local x, y, weight, bias = dt.randn({side, side}), dt.randn({side, side}), dt.randn({side}), dt.randn({side})
  local right = dt.scope(function()
    op.run(x, y, weight, bias) -- a captured op is checked when it is replayed
    local result = op.run(x, y, weight, bias)
    return is_close(last(result), op.last(x, y, weight, bias)) and (not op.also or op.also(result, x))
  end)
  return right and function() return op.run(x, y, weight, bias) end
end

local function prepare_product(_, side)
  local a, b = dt.rand({side, side}, {placements = {dt.Shard(0)}}), dt.rand({side, side}, {mesh = dt.mesh()})
  local expected = (a:to_local()[-1] * b:to_local():select(1, -1)):sum():item()
  return is_close(last(a:matmul(b):to_local()), expected) and function() return a:matmul(b) end
end

return function(work, measure)
  local name, side = work:match("([^:]+):(%d+)$")
  local prepare = name == "product" and prepare_product or prepare_op
  local op = assert(prepare(name, tonumber(side)), work .. " gave a wrong result")
  measure(work, function(count)
    for _ = 1, count do op() end
  end)
end
