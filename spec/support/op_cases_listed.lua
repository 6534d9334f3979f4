-- The op cases that do not follow from a row of the op table. cases[name] calls add(op, ...) for each.

local op_case = require "spec.support.op_case"

local operand = op_case.operand
local INFINITY, NAN = math.huge, 0 / 0
local DTYPES = {
  "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64",
}
local OTHER_FLOATS = {"float16", "bfloat16", "float64"}

local function floats(...) return operand("float32", {...}) end
local function integers(...) return operand("int32", {...}) end
local function mask(...) return operand("bool", {...}) end

local cases = {}

-- The family of each group that has no row of its own.
local families = {
  operators = "elementwise", fill = "elementwise", chunk = "shape", split = "shape", index = "shape",
  assign = "shape", einsum = "product",
}

---- Element-wise ----

function cases.add(add)
  add("add", operand("int64", {3}, {16777217, -2 ^ 40, 1}), operand("int64", {3}, {2, 1, 2 ^ 52}))
  add("add", operand("uint8", {3}, {200, 255, 1}), operand("uint8", {3}, {200, 1, 1}))
  add("add", mask(5), 2)
  add("add_", integers(3), 0.5).refused = true
end

function cases.mul(add)
  add("mul", operand("int32", {3}, {65537, -46341, 3}), operand("int32", {3}, {65537, 46341, 5}))
  add("mul", floats(5), -2) -- turns the terms of a max into those of a min
  add("mul", floats(5), 0)
end

function cases.div(add)
  add("div", integers(5), operand("int32", {5}, {0, 2})).infinite = true
  add("div_", integers(3), 2).refused = true
end

function cases.pow(add)
  for _, exponent in ipairs({0, 3, -1, 0.5}) do add("pow", operand("float32", {7}, "nonzero"), exponent) end
  add("pow", operand("int32", {6}, {1, -1, 2}), operand("int32", {6}, {-1, -2}))
end

function cases.remainder(add)
  add("remainder", integers(7), -3)
  add("remainder", floats(7), -0.75)
end

function cases.lt(add)
  add("lt", operand("int64", {2}, {2 ^ 40, 2 ^ 40 + 1}), 2 ^ 40 + 1)
end

local LARGE = operand("float32", {8}, {-200, -30, -9, -2 ^ -20, 2 ^ -20, 9, 30, 200})

for _, name in ipairs({"exp", "sin", "cos", "tanh", "erf", "sigmoid", "silu"}) do
  cases[name] = function(add) add(name, LARGE) end
end

function cases.gelu(add)
  add("gelu", LARGE)
  add("gelu", LARGE, {approximate = "tanh"})
  add("gelu", floats(5, 3), {approximate = "tanh"})
  for _, dtype in ipairs(OTHER_FLOATS) do add("gelu", operand(dtype, {5}), {approximate = "tanh"}) end
end

function cases.clamp(add)
  add("clamp", floats(5, 3), -1, 1.5)
  add("clamp", integers(7), -2, 3)
  add("clamp", integers(7), -2.5, 3)
  add("clamp", floats(5), 2, 1)
  add("clamp", operand("float32", {12}, "special"), -1, 1)
  add("clamp_", floats(5), 0, 1)
  add("clamp", floats(5, 3), floats(3))
  add("clamp", floats(5, 3), floats(5, 1), floats(3))
  add("clamp_", floats(5, 3), floats(3))
end

function cases.where(add)
  add("where", mask(5, 3), floats(5, 3), floats(5, 3))
  add("where", mask(3, 1), floats(4), floats())
  add("where", mask(0, 2), floats(2), floats(1, 1))
  add("where", mask(), floats(), floats())
  add("where", mask(12), operand("float32", {12}, "special"), operand("float32", {12}, "special"))
  for _, dtype in ipairs(DTYPES) do add("where", mask(5), operand(dtype, {5}), integers(5)) end
  add("where", mask(5), integers(5), 0.5)
  add("where", mask(5), 1, operand("float16", {5}))
  add("where", mask(5), 1, 0)
  add("where", mask(4), floats(2), floats(4)).refused = true
  add("where", floats(5), floats(5), floats(5)).refused = true
end

function cases.masked_fill(add)
  for _, op in ipairs({"masked_fill", "masked_fill_"}) do
    add(op, floats(5, 3), mask(5, 3), 7)
    add(op, floats(5, 3), mask(3), -INFINITY)
    add(op, floats(0, 3), mask(3), 1)
    add(op, floats(), mask(), 1)
    add(op, integers(5), mask(5), 2.5)
    add(op, floats(5), integers(5), 1).refused = true
    add(op, floats(4), mask(2), 1).refused = true
  end
  for _, dtype in ipairs(DTYPES) do add("masked_fill", operand(dtype, {5}), mask(5), 1) end
end

function cases.to(add)
  for _, from in ipairs(DTYPES) do
    for _, to in ipairs(DTYPES) do
      -- C leaves the cast of a negative float to an unsigned type undefined.
      add("to", operand(from, {4}, to == "uint8" and from:find("float") and "positive" or "any"), to)
    end
  end
  for _, to in ipairs({"bool", "float16", "bfloat16", "float64"}) do
    add("to", operand("float32", {7}, {NAN, -INFINITY, 70000, 2049, 2051, 257, 2 ^ -24}), to)
  end
  add("to", operand("int64", {3}, {2 ^ 32 + 5, -129, 16777217}), "int8")
  add("to", operand("int64", {3}, {2 ^ 32 + 5, -129, 16777217}), "float32")
  for _, shape in ipairs({{5, 3}, {0, 4}, {}}) do add("to", operand("float32", shape), "int64") end
end

function cases.operators(add)
  for _, operator in ipairs({"+", "-", "*", "/", "^", "%"}) do
    for _, dtype in ipairs({"int32", "float32"}) do
      local x = operand(dtype, {5}, "positive")
      add(operator, x, x)
      add(operator, x, 3)
      add(operator, 3, x)
      add(operator, 2.5, x)
    end
    add(operator, op_case.plain_scalar("float32", 2), operand("float32", {5}, "positive"))
  end
  add("negate", floats(5))
end

-- Each element is replaced by a number in [low, high).
local function expect_draws(low, high)
  return function(case, results)
    local x, values = case.inputs[1], {}
    for i, old in ipairs(x.values) do
      local new = results[1].values[i]
      values[i] = new ~= old and new >= low and new < high and new or high
    end
    return {{dtype = x.dtype, shape = x.shape, values = values}}
  end
end

function cases.fill(add)
  for _, shape in ipairs({{5, 3}, {0, 4}, {}}) do
    local x = operand("float32", shape)
    add("fill_", x, 5)
    add("zero_", x)
    add("copy_", x, x)
    add("uniform_", x).random = expect_draws(0, 1)
    add("normal_", x).random = expect_draws(-5, 5)
  end
  for _, dtype in ipairs(DTYPES) do
    add("fill_", operand(dtype, {3}), 3)
    add("copy_", operand(dtype, {2, 3}), operand("float32", {3}, "positive"))
  end
  add("copy_", floats(3), floats(2, 3)).refused = true
end

---- Reductions ----

function cases.sum(add)
  add("sum", operand("float16", {3000}, {1})) -- a running sum in float16 would stop at 2048
  add("sum", operand("bfloat16", {300, 2}, {1}), 0)
  add("sum", operand("float16", {4}, {60000, 60000, -60000, -59008})) -- a piece's own sum overflows float16
  add("sum", operand("int8", {5}, {100}))
  add("sum", operand("int64", {3}, {2 ^ 40, 1, 16777217}))
end

function cases.mean(add)
  add("mean", operand("float16", {5}, {60000}))
  add("mean", operand("bfloat16", {300, 2}, {1}), 0)
end

for _, name in ipairs({"max", "min", "argmax", "argmin"}) do
  cases[name] = function(add)
    add(name, operand("float32", {2, 2}, {0, 9, 9, 0}))
    add(name, operand("float32", {5}, {1, 2, NAN, 3, NAN}))
    add(name, operand("int64", {3}, {2 ^ 40 + 1, 2 ^ 40 + 2, 2 ^ 40}))
    add(name, floats(0, 4)).refused = true
    add(name, floats(0, 4), 0).refused = true
  end
end

for _, name in ipairs({"var", "std"}) do
  cases[name] = function(add)
    for _, correction in ipairs({0, 2, 0.5}) do add(name, floats(5, 3), 0, {correction = correction}) end
    add(name, floats(5, 3), 0, {correction = 9}).infinite = true
    add(name, operand("float32", {4}, {4096, 4098})) -- defeats E[x^2] - E[x]^2
    add(name, operand("float16", {4}, {60000, 60064}))
    add(name, integers(5)).refused = true
  end
end

function cases.logsumexp(add)
  add("logsumexp", operand("float32", {3}, {1000, 999, -1000}))
  add("logsumexp", operand("float32", {3, 2}, {-INFINITY, -INFINITY, INFINITY, 1, -INFINITY, 2}), 1)
end

function cases.norm(add)
  for _, p in ipairs({0, 0.5, 1, 3, INFINITY, -INFINITY}) do
    add("norm", floats(5, 3), 1, {p = p})
    add("norm", operand("float32", {7}, "nonzero"), {p = p})
    add("norm", operand("float32", {4, 3}, "special"), 1, {p = p, keepdim = true})
    add("norm", floats(0, 2), 0, {p = p}).refused = math.abs(p) == INFINITY and "no extreme of nothing"
  end
  add("norm", operand("float16", {2}, {300, 400})) -- the squares overflow float16
  add("norm", integers(5)).refused = true
end

---- Orders ----

function cases.cumsum(add)
  for _, call in ipairs({{{5, 3}, 0}, {{5, 3}, -1}, {{2, 12, 2}, 1}, {{19}, 0}, {{1, 2}, 0}, {{0, 4}, 1}, {{}, 0}}) do
    add("cumsum", operand("float32", call[1]), call[2])
  end
  for _, dtype in ipairs(DTYPES) do add("cumsum", operand(dtype, {7}), 0) end
  add("cumsum", operand("float32", {7}, {1, 2, INFINITY, 3, 4, -INFINITY, 5}), 0)
  add("cumsum", operand("int8", {5}, {100}), 0)
  add("cumsum", operand("bfloat16", {300}, {1}), 0) -- a running sum in bfloat16 would stop at 256
  add("cumsum", floats(5, 3), 2).refused = true
end

function cases.sort(add)
  for _, content in ipairs({"any", "ties", "special"}) do
    add("sort", operand("float32", {5, 3}, content), 0)
    add("sort", operand("float32", {2, 7}, content), {descending = true})
  end
  add("sort", operand("float32", {70}, "special"))
  add("sort", floats(2, 3, 2), 1)
  for _, shape in ipairs({{0, 4}, {2, 0}, {1}, {}}) do add("sort", operand("float32", shape)) end
  for _, dtype in ipairs(DTYPES) do add("sort", operand(dtype, {5})) end
  add("sort", operand("int64", {3}, {2 ^ 40 + 1, 2 ^ 40, -2 ^ 40}))
  add("sort", floats(5, 3), 2).refused = true
end

function cases.topk(add)
  for _, content in ipairs({"any", "ties", "special"}) do
    add("topk", operand("float32", {13, 2}, content), 2, 0)
    add("topk", operand("float32", {2, 17}, content), 3, {largest = false})
  end
  for _, k in ipairs({0, 1, 5}) do add("topk", floats(3, 5), k) end
  -- What fills up the last rank's block must not win, even against these.
  add("topk", operand("float32", {13}, {-INFINITY}), 2)
  add("topk", operand("float32", {13}, {NAN}), 2, {largest = false})
  add("topk", operand("int8", {13}, {127}), 2, {largest = false})
  for _, dtype in ipairs(DTYPES) do add("topk", operand(dtype, {11}), 2) end
  add("topk", floats(0, 4), 2)
  add("topk", floats(), 1)
  add("topk", floats(5), 6).refused = true
  add("topk", floats(5), -1).refused = true
end

---- Products ----

function cases.matmul(add)
  for _, shapes in ipairs({
    {{5, 3}, {3, 2}}, {{1, 19}, {19, 5}}, {{3, 1}, {1, 2}}, {{5}, {5}}, {{3}, {3, 5}}, {{5, 3}, {3}},
    {{2, 3, 5}, {5, 2}}, {{3, 2}, {3, 2, 2}}, {{3, 2, 3}, {3, 3, 2}}, {{2, 1, 2, 3}, {3, 3, 1}},
    {{3}, {2, 3, 2}}, {{0, 3}, {3, 2}}, {{2, 0}, {0, 3}}, {{0, 2, 3}, {3, 2}},
  }) do
    add("matmul", operand("float32", shapes[1]), operand("float32", shapes[2]))
  end
  for _, dtype in ipairs({"int8", "int32", "int64", "float16", "bfloat16", "float64"}) do
    add("matmul", operand(dtype, {2, 5}), operand(dtype, {5, 3}))
  end
  add("matmul", operand("bfloat16", {1, 600}, {1}), operand("bfloat16", {600, 2}, {1}))
  add("matmul", operand("float32", {4, 2}, "special"), operand("float32", {2, 4}, "ties")).infinite = true
  add("matmul", floats(2, 3), floats(2, 3)).refused = true
  add("matmul", floats(2, 1), floats(3, 2)).refused = true
  add("matmul", floats(2, 2, 3), floats(3, 3, 2)).refused = true
  add("matmul", floats(4, 2, 3), floats(2, 3, 2)).refused = true
  add("matmul", floats(2, 4), floats(2, 3)).refused = true
  add("matmul", floats(), floats(3)).refused = true
end

function cases.linear(add)
  for _, shape in ipairs({{5, 3}, {3}, {2, 2, 3}, {0, 3}}) do
    add("linear", operand("float32", shape), floats(4, 3))
    add("linear", operand("float32", shape), floats(4, 3), floats(4))
  end
  add("linear", floats(2, 0), floats(3, 0), floats(3))
  for _, dtype in ipairs({"int64", "float16", "bfloat16", "float64"}) do
    add("linear", operand(dtype, {2, 5}), operand(dtype, {3, 5}), operand(dtype, {3}))
  end
  add("linear", floats(2, 3), floats(3, 4)).refused = true
  add("linear", floats(2, 3), floats(4, 3), floats(3)).refused = true
end

function cases.einsum(add)
  local function einsum(equation, a, b) return add("einsum", equation, operand("float32", a), operand("float32", b)) end
  einsum("ij,jk->ik", {5, 3}, {3, 2})
  einsum("bij, bkj -> kbi", {2, 3, 2}, {2, 3, 2})
  einsum("ijk,kjl->li", {2, 3, 2}, {2, 3, 3})
  einsum("ab,cd->dbca", {2, 3}, {1, 2})
  einsum("ij,ij->ij", {3, 2}, {3, 2})
  einsum("ij,kl->ik", {3, 2}, {2, 3})
  einsum("i,i", {5}, {5})
  einsum("bsd,de->bse", {3, 2, 2}, {2, 3})
  einsum("...,...", {2, 1, 1, 1, 1, 1, 3}, {2, 1, 1, 1, 1, 1, 3})
  einsum("cb,bA", {2, 3}, {3, 4})
  einsum(",i->i", {}, {3})
  einsum("...ij,...j->...i", {2, 1, 2, 3}, {3, 3})
  einsum("i...,...i", {3, 2}, {2, 2, 3})
  einsum("...i,...i->i", {2, 3}, {3})
  einsum("ij,jk->ik", {2, 1}, {3, 2})
  einsum("iji,j->i", {3, 2, 3}, {2})
  einsum("ii,jjj", {3, 3}, {2, 2, 2})
  einsum("ij,jk->ik", {2, 0}, {0, 3})
  for _, dtype in ipairs({"int64", "bfloat16", "float64"}) do
    add("einsum", "ij,kj", operand(dtype, {2, 5}), operand(dtype, {3, 5}))
  end
  for _, equation in ipairs({"ij,jk->ii", "ij,jk->z", "ij,kj", "ii,jk", "i,jk", "ijk...,jk", "i1,1k", "ij", "i.,jk"}) do
    einsum(equation, {2, 3}, {3, 2}).refused = true
  end
end

---- Shapes ----

-- Lists an op's calls as {input shape, arguments...}. The first is repeated in other dtypes.
local function shape_op(name, calls, refusals)
  cases[name] = function(add)
    local function call(dtype, entry) return add(name, operand(dtype, entry[1]), unpack(entry, 2)) end
    for _, entry in ipairs(calls) do call("float32", entry) end
    for _, dtype in ipairs({"bool", "int32", "bfloat16", "float64", "complex64"}) do call(dtype, calls[1]) end
    for _, entry in ipairs(refusals or {}) do call("int32", entry).refused = true end
  end
end

shape_op("reshape", {
  {{6, 2}, {12}}, {{12}, {6, 2}}, {{12}, {2, -1}}, {{5, 3}, {3, 5}}, {{4, 6}, {4, 2, 3}}, {{4, 6}, {2, 2, 6}},
  {{2, 3, 4}, {6, 4}}, {{2, 3, 4}, {2, 12}}, {{2, 3, 4}, {4, 6}}, {{5, 3}, {5, 1, 3}}, {{1, 5}, {5}},
  {{24}, {3, 4, 2}}, {{18}, {3, 3, 2}}, {{5, 3}, {5, 3}}, {{0, 4}, {2, 0, 2}}, {{}, {1, 1}}, {{1, 1}, {}},
}, {{{5, 3}, {4, 4}}, {{5, 3}, {-1, -1}}, {{5, 3}, {2, -1}}, {{0, 4}, {0, -1}}})

shape_op("flatten", {
  {{5, 3}}, {{4, 2}}, {{2, 3, 4}, 1, 2}, {{2, 3, 4}, 0, -2}, {{3, 2}, 1, 1}, {{1, 5}}, {{0, 4}}, {{}},
}, {{{2, 3}, 1, 0}})

shape_op("transpose", {{{5, 3}, 0, 1}, {{2, 3, 4}, -1, 0}, {{3, 2}, 1, 1}, {{0, 4}, 0, 1}}, {{{5, 3}, 0, 2}})

shape_op("permute", {
  {{5, 3}, {1, 0}}, {{2, 3, 4}, {2, 0, 1}}, {{2, 1, 3, 2}, {0, -2, 1, 3}}, {{0, 4}, {1, 0}}, {{}, {}},
}, {{{5, 3}, {0, 0}}, {{5, 3}, {0}}})

shape_op("squeeze", {{{1, 5}, 0}, {{3, 1, 2}, -2}, {{3, 2}, 0}, {{1}, 0}, {{0, 1}, 1}}, {{{1, 5}, 2}})

shape_op("unsqueeze", {{{5, 3}, 0}, {{5, 3}, 1}, {{5, 3}, -1}, {{0}, 1}, {{}, 0}}, {{{5, 3}, 3}})

shape_op("expand", {
  {{3, 1}, {3, 4}}, {{1, 3}, {5, -1}}, {{3}, {2, 3}}, {{1}, {0}}, {{}, {2, 3}}, {{1, 1}, {2, 1, 3}},
}, {{{3, 2}, {3, 4}}, {{3, 2}, {2}}})

shape_op("slice", {
  {{5, 3}, 0, 1, 4}, {{5, 3}, 1, 0, 3}, {{5, 3}, -1, -2, 3}, {{11}, 0, 1, 10, 3}, {{8}, 0, 0, 8, 2},
  {{8}, 0, 0, 4}, {{5}, 0, 2, 99}, {{5}, 0, -99, -1}, {{5, 3}, 0, 3, 3}, {{5}, 0, 4, 2}, {{0, 4}, 1, 1, 3},
}, {{{5}, 0, 0, 5, 0}, {{5}, 0, 4, 0, -1}, {{5}, 1, 0, 1}})

shape_op("select", {
  {{5, 3}, 0, 3}, {{5, 3}, 1, -1}, {{2, 3, 4}, 1, 0}, {{5}, 0, 4}, {{1, 2}, 0, 0}, {{0, 4}, 1, 2},
}, {{{5, 3}, 0, 5}, {{5, 3}, 1, -4}, {{0, 4}, 0, 0}})

for _, name in ipairs({"tril", "triu"}) do
  shape_op(name, {{{5, 3}}, {{3, 5}, 1}, {{4, 4}, -1}, {{2, 3, 3}}, {{2, 2}, 9}, {{1, 2}}, {{0, 4}}}, {{{5}}})
end

for _, name in ipairs({"clone", "contiguous"}) do
  shape_op(name, {{{5, 3}}, {{2, 3, 2}}, {{0, 4}}, {{}}})
end

shape_op("chunk", {
  {{5, 3}, 2, 0}, {{2, 6}, 3, 1}, {{2, 12}, 3, -1}, {{8}, 2, 0}, {{9}, 2, 0}, {{5}, 4, 0}, {{2}, 3, 0},
  {{0, 4}, 2, 1}, {{0, 4}, 2, 0},
}, {{{5}, 0, 0}})

shape_op("split", {
  {{5, 3}, {1, 4}, 0}, {{2, 6}, {2, 2, 2}, 1}, {{5}, {2, 0, 3}, -1}, {{7}, 3, 0}, {{0, 4}, {1, 3}, 1},
}, {{{5}, {2, 2}, 0}, {{5}, {6, -1}, 0}})

shape_op("index", {
  {{5, 3}, 3}, {{5}, -1}, {{5, 3}, {4, 1}}, {{5, 3}, {{1, 4}}}, {{5, 3}, {{}, 2}},
  {{5, 3}, {{-3, 5}, {0, 2}}}, {{2, 3, 4}, {1, {1, 3}, {}}}, {{5, 3}, {{2, 2}}}, {{0, 4}, {{}, 1}},
}, {{{5, 3}, 5}, {{5, 3}, {0, 0, 0}}})

function cases.cat(add)
  add("cat", {floats(2, 3), floats(3, 3)}, 0)
  add("cat", {floats(5, 1), floats(5, 2)}, -1)
  add("cat", {floats(4), floats(4), floats(4)}, 0)
  add("cat", {floats(2, 0, 2), floats(2, 3, 2)}, 1)
  add("cat", {integers(0, 2), integers(0, 1)}, 1)
  add("cat", {mask(5)}, 0)
  add("cat", {floats(2), operand("complex64", {3})}, 0)
  add("cat", {operand("int8", {2}), operand("float16", {3})}, 0)
  add("cat", {operand("uint8", {2}), operand("int8", {3})}, 0)
  add("cat", {floats(2, 3), floats(2, 2)}, 0).refused = true
  add("cat", {floats(2, 3), floats(2, 1)}, 0).refused = true
  add("cat", {floats(), floats()}, 0).refused = true
end

function cases.stack(add)
  for _, dim in ipairs({0, 1, -1}) do add("stack", {floats(3, 2), floats(3, 2)}, dim) end
  add("stack", {floats(), floats(), floats()}, 0)
  add("stack", {floats(0), floats(0)}, 1)
  add("stack", {integers(3), operand("float64", {3})}, 0)
  add("stack", {floats(3), floats(2)}, 0).refused = true
end

function cases.assign(add)
  add("assign_", floats(5), 0, 7)
  add("assign_", floats(5), -1, floats())
  add("assign_", floats(5), 2, op_case.plain_scalar("float32", 9))
  add("assign_", floats(5, 3), 3, floats(3))
  add("assign_", floats(5, 3), {4, 1}, 0.5)
  add("assign_", floats(5, 3), {{1, 4}}, floats(3, 3))
  add("assign_", floats(5, 3), {{1, 4}}, floats(3))
  add("assign_", floats(5, 3), {{}, 1}, floats(5))
  add("assign_", floats(5, 3), {{}, {}}, floats(5, 1))
  add("assign_", floats(5, 3), {{2, 2}}, 1)
  add("assign_", integers(2, 3, 4), {{}, {1, 2}, {}}, integers(2, 1, 4))
  add("assign_", integers(7), {{2, 6}}, floats(4))
  add("assign_", mask(7), {{2, 6}}, mask(4))
  add("assign_", floats(5, 3), 5, 1).refused = true
  add("assign_", floats(5, 3), 0, floats(2)).refused = true
end

for name, list in pairs(require "spec.support.op_cases_networks") do cases[name] = list end

return {cases = cases, families = families}
