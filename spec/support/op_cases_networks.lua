-- The listed op cases of lookups, networks and losses. See op_cases_listed.lua.

local op_case = require "spec.support.op_case"

local operand = op_case.operand
local INFINITY, NAN = math.huge, 0 / 0
local OTHER_FLOATS = {"float16", "bfloat16", "float64"}

local function floats(...) return operand("float32", {...}) end
local function integers(...) return operand("int32", {...}) end
local function mask(...) return operand("bool", {...}) end
local function ids(shape, values) return operand("int64", shape, values) end

local cases = {}

---- Lookups ----

local SPECIAL_ROWS = operand("float32", {4, 2}, {1, NAN, INFINITY, 2, -INFINITY, 3, 4, 5})

function cases.embedding(add)
  add("embedding", ids({5}, {4, 0, 2, 2, 3}), floats(5, 3))
  add("embedding", ids({2, 3}, {6, 0, 1, 5, 3, 6}), floats(7, 2))
  add("embedding", ids({}, {1}), floats(2, 3))
  add("embedding", ids({0}, {0}), floats(5, 3))
  add("embedding", ids({3}, {3, 1, 0}), SPECIAL_ROWS)
  add("embedding", operand("int32", {3}, {0}), floats(1, 2))
  for _, dtype in ipairs({"bool", "int64", "bfloat16"}) do
    add("embedding", ids({3}, {2, 0, 4}), operand(dtype, {5, 2}))
  end
  add("embedding", operand("float32", {2}, {0, 1}), floats(5, 3)).refused = true
end

function cases.index_select(add)
  add("index_select", floats(5, 3), 0, ids({4}, {4, 0, 2, 2}))
  add("index_select", floats(5, 3), -1, ids({5}, {2, 0, 1}))
  add("index_select", integers(2, 3, 2), 1, operand("int32", {2}, {2, 0}))
  add("index_select", mask(7), 0, ids({3}, {6, 1, 3}))
  add("index_select", SPECIAL_ROWS, 0, ids({3}, {3, 2, 0}))
  add("index_select", floats(5, 3), 0, ids({0}, {0}))
  add("index_select", floats(0, 3), 1, ids({2}, {2, 0}))
  add("index_select", floats(5, 3), 2, ids({1}, {0})).refused = true
end

function cases.index_copy(add)
  for _, op in ipairs({"index_copy", "index_copy_"}) do
    add(op, floats(5, 3), 0, ids({3}, {4, 0, 2}), floats(3, 3))
    add(op, floats(2, 5), -1, ids({3}, {1, 2, 3}), floats(2, 3))
    add(op, floats(2, 4, 2), 1, op_case.plain_scalar("int64", 3), floats(2, 1, 2))
    add(op, SPECIAL_ROWS, 0, ids({}, {1}), floats(1, 2))
    add(op, floats(3, 2), 0, ids({0}, {0}), floats(0, 2))
    add(op, floats(0, 3), 1, ids({2}, {2, 0}), floats(0, 2))
    add(op, floats(5, 3), 0, ids({2}, {0, 1}), floats(2, 2)).refused = true
  end
  for _, dtype in ipairs({"bool", "int64", "bfloat16", "complex64"}) do
    add("index_copy_", operand(dtype, {7}), 0, ids({3}, {6, 1, 3}), operand(dtype, {3}))
  end
  add("index_copy", floats(3), 0, ids({1}, {0}), integers(1)).refused = true
  add("index_copy", floats(3), 1, ids({1}, {0}), floats(1)).refused = true
end

function cases.gather(add)
  add("gather", floats(5, 3), 0, ids({4, 3}, {4, 0, 2, 2, 3}))
  add("gather", floats(3, 5), -1, ids({3, 2}, {4, 0, 2, 2, 3}))
  add("gather", floats(2, 3, 2), 1, operand("int32", {2, 4, 2}, {2, 0, 1}))
  add("gather", floats(5, 3), 1, ids({3, 4}, {2, 0, 1}))
  add("gather", SPECIAL_ROWS, 0, ids({2, 2}, {2, 0, 1}))
  add("gather", floats(5, 3), 0, ids({0, 3}, {0}))
  add("gather", floats(), 0, ids({}, {0}))
  for _, dtype in ipairs({"bool", "int64", "bfloat16", "complex64"}) do
    add("gather", operand(dtype, {7}), 0, ids({3}, {6, 1, 3}))
  end
  add("gather", floats(5, 3), 0, ids({2}, {0})).refused = true
  add("gather", floats(5, 3), 0, ids({2, 4}, {0})).refused = true
  add("gather", floats(5), 0, operand("float32", {2}, {0})).refused = true
end

function cases.scatter_add(add)
  add("scatter_add", floats(5, 3), 0, ids({4, 3}, {4, 0, 2, 2, 3}), floats(4, 3))
  add("scatter_add", floats(2, 3), -1, ids({2, 5}, {2, 0, 2}), floats(2, 5))
  add("scatter_add", floats(2, 3, 2), 1, operand("int32", {2, 2, 2}, {2, 0, 1}), floats(2, 2, 2))
  add("scatter_add", floats(5, 3), 1, ids({3, 2}, {2, 0, 1}), floats(4, 3))
  add("scatter_add", floats(3), 0, ids({0}, {0}), floats(0))
  add("scatter_add", floats(), 0, ids({}, {0}), floats())
  for _, dtype in ipairs({"int8", "int64", "float16", "float64"}) do
    add("scatter_add", operand(dtype, {3}), 0, ids({5}, {2, 0, 2}), operand(dtype, {5}))
  end
  add("scatter_add", floats(3), 0, ids({3}, {0}), floats(2)).refused = true
  add("scatter_add", floats(3), 0, ids({2}, {0}), integers(2)).refused = true
end

---- Networks ----

for _, name in ipairs({"softmax", "log_softmax"}) do
  cases[name] = function(add)
    add(name, floats(5, 3), 0)
    add(name, floats(5, 3), -1)
    add(name, floats(2, 3, 2), 1)
    add(name, floats(19), 0)
    add(name, floats(1, 2), 0)
    add(name, floats(0, 4), 0)
    add(name, floats(0, 4), 1)
    add(name, operand("float32", {3}, {1000, 999, -1000}), 0)
    add(name, operand("float32", {4, 2}, {1, -INFINITY, -INFINITY, -INFINITY, INFINITY, 1, NAN, 1}), 1)
    for _, dtype in ipairs(OTHER_FLOATS) do add(name, operand(dtype, {2, 3}), 1) end
    add(name, floats(5, 3), 2).refused = true
  end
end

function cases.layer_norm(add)
  for _, shape in ipairs({{3, 5}, {19}, {2, 2, 3}, {3, 1}, {0, 4}}) do
    add("layer_norm", operand("float32", shape), floats(shape[#shape]), floats(shape[#shape]))
  end
  add("layer_norm", floats(2, 3), floats(3), floats(3), {eps = 0.5})
  add("layer_norm", operand("float32", {4}, {4096, 4098}), floats(4), floats(4)) -- defeats E[x^2] - E[x]^2
  add("layer_norm", SPECIAL_ROWS, floats(2), floats(2))
  for _, dtype in ipairs(OTHER_FLOATS) do
    add("layer_norm", operand(dtype, {2, 5}), operand(dtype, {5}), operand(dtype, {5}))
  end
  add("layer_norm", floats(2, 3), floats(2), floats(3)).refused = true
end

function cases.rms_norm(add)
  for _, shape in ipairs({{3, 5}, {19}, {2, 2, 3}, {3, 1}, {0, 4}}) do
    add("rms_norm", operand("float32", shape), floats(shape[#shape]), {eps = 1e-5})
  end
  add("rms_norm", operand("float32", {3}, {2 ^ -13, 2 ^ -12, 0}), floats(3)) -- shows the default eps
  add("rms_norm", operand("float16", {3}, {300, -400, 500}), operand("float16", {3}), {eps = 1e-5})
  for _, dtype in ipairs(OTHER_FLOATS) do
    add("rms_norm", operand(dtype, {2, 5}), operand(dtype, {5}), {eps = 0.5})
  end
  add("rms_norm", floats(2, 3), floats(2)).refused = true
end

function cases.attention(add)
  -- The sizes are batch, query heads, key heads, queries and keys.
  local function attend(sizes, options, dtype)
    local batch, heads, key_heads, queries, keys = unpack(sizes)
    local q = operand(dtype or "float32", {batch, heads, queries, 2})
    local k = operand(dtype or "float32", {batch, key_heads, keys, 2})
    return add("attention", q, k, k, options)
  end
  attend({2, 3, 3, 2, 3}, {})
  attend({1, 2, 2, 5, 5}, {causal = true})
  attend({1, 2, 2, 3, 5}, {causal = true})
  attend({1, 5, 5, 1, 7}, {causal = true, scale = 0.25})
  attend({1, 4, 2, 2, 3}, {causal = true})
  attend({1, 6, 3, 1, 3}, {})
  attend({2, 3, 1, 1, 2}, {})
  attend({0, 2, 2, 2, 2}, {})
  attend({1, 2, 2, 2, 5}, {causal = true, length = 3})
  attend({1, 4, 2, 1, 5}, {length = ids({}, {2})})
  attend({1, 2, 2, 3, 3}, {mask = operand("bool", {3, 3}, {1, 0, 1, 0, 1, 0, 0, 0, 0})})
  attend({2, 2, 2, 2, 3}, {mask = floats(2, 1, 2, 3)})
  attend({1, 4, 2, 2, 3}, {mask = floats(1, 4, 1, 3)})
  for _, dtype in ipairs(OTHER_FLOATS) do attend({1, 2, 2, 2, 3}, {causal = true}, dtype) end
  add("attention", floats(1, 2, 2, 3), floats(1, 2, 3, 3), floats(1, 2, 3, 2))
  for _, heads in ipairs({{2, 1}, {2, 4}, {4, 2}}) do
    local case = add("attention", floats(1, 4, 1, 2), floats(1, heads[1], 3, 2), floats(1, heads[2], 3, 2))
    case.refused, case.stricter = "k and v must have the same number of heads", true
  end
  attend({1, 3, 2, 2, 2}, {}).refused = true
  add("attention", floats(1, 2, 2, 3), floats(1, 2, 3, 2), floats(1, 2, 3, 2)).refused = true
end

function cases.rope(add)
  for _, shape in ipairs({{5, 4}, {2, 3, 2}, {1, 2, 3, 4}, {2, 22}, {0, 4}, {3, 0}}) do
    add("rope", operand("float32", shape))
  end
  add("rope", floats(3, 6), {offset = 5, theta = 100})
  add("rope", floats(2, 1, 2), {offset = 4000})
  add("rope", floats(3, 4), {offset = ids({}, {6}), theta = op_case.plain_scalar("float32", 100)})
  for _, dtype in ipairs(OTHER_FLOATS) do add("rope", operand(dtype, {3, 4}), {offset = 2}) end
  add("rope", floats(2, 3)).refused = true
  add("rope", floats(4)).refused = true
end

-- Each element is zeroed, or scaled to keep the mean.
local function expect_dropout(case, results)
  local x, p = case.inputs[1], case.arguments[2]
  local values = {}
  for i, value in ipairs(x.values) do values[i] = results[1].values[i] == 0 and 0 * value or value / (1 - p) end
  return {{dtype = x.dtype, shape = x.shape, values = values}}
end

function cases.dropout(add)
  add("dropout", floats(5, 3), 0)
  add("dropout", floats(5, 3), 1)
  for _, shape in ipairs({{5, 3}, {2, 3, 4}, {0, 4}, {}}) do
    add("dropout", operand("float32", shape, "nonzero"), 0.5).random = expect_dropout
  end
  for _, dtype in ipairs(OTHER_FLOATS) do
    add("dropout", operand(dtype, {9}, "nonzero"), 0.25).random = expect_dropout
  end
  add("dropout", floats(3), 1.5).refused = true
end

---- Losses ----

for _, name in ipairs({"cross_entropy", "nll_loss"}) do
  cases[name] = function(add)
    local labels, weight = ids({5}, {2, -100, 0, 2, 1}), operand("float32", {3}, "positive")
    for _, reduction in ipairs({"mean", "sum", "none"}) do
      add(name, floats(5, 3), labels, {reduction = reduction})
      add(name, floats(5, 3), labels, {reduction = reduction, weight = weight})
    end
    add(name, floats(2, 3, 5), ids({2, 3}, {4, 0, 1, 3}), {ignore_index = 1})
    add(name, floats(19), ids({}, {17}))
    add(name, floats(3, 1), operand("uint8", {3}, {0}))
    add(name, floats(2, 3), ids({2}, {-100}))
    add(name, floats(0, 3), ids({0}, {0}))
    add(name, operand("float32", {2, 3}, {1000, 999, -1000, -INFINITY, 1, 2}), ids({2}, {1, 2}))
    add(name, operand("float32", {2, 2}, {NAN, 1, 2, 3}), ids({2}, {-100, 1}))
    for _, dtype in ipairs(OTHER_FLOATS) do add(name, operand(dtype, {3, 5}), ids({3}, {4, 0, 2})) end
    add(name, floats(3, 2), ids({2}, {0})).refused = true
    add(name, floats(3, 2), ids({3}, {0}), {weight = floats(3)}).refused = true
    add(name, floats(3, 2), ids({3}, {0}), {reduction = "average"}).refused = true
  end
end

function cases.mse_loss(add)
  for _, reduction in ipairs({"mean", "sum", "none"}) do
    add("mse_loss", floats(5, 3), floats(5, 3), {reduction = reduction})
  end
  for _, shape in ipairs({{7}, {0, 4}, {}}) do add("mse_loss", operand("float32", shape), operand("float32", shape)) end
  add("mse_loss", floats(2, 3), floats(3))
  add("mse_loss", floats(3), operand("float64", {3}))
  for _, dtype in ipairs(OTHER_FLOATS) do add("mse_loss", operand(dtype, {5}), operand(dtype, {5})) end
  add("mse_loss", floats(3), floats(2)).refused = true
  add("mse_loss", integers(3), integers(3)).refused = true
end

return cases
