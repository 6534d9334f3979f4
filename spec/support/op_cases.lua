-- The project's own cases of the core ops, in groups {name=, family=, cases=}: one per row of the op table that has
-- any, then one per call that is built from rows. They go further than PyTorch's op database does, into promotion,
-- refusals and ops in place. Those of the rows in DERIVED follow from the row; the rest are listed. After changing
-- any, run `make record-ops`.

local listed = require "spec.support.op_cases_listed"
local op_case = require "spec.support.op_case"
local op_table = require "dtlua.ops.table"

local operand = op_case.operand

local OTHER_DTYPES = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64"}

local PROMOTIONS = {
  {"bool", "int8"}, {"uint8", "int8"}, {"int64", "int16"}, {"int64", "float16"}, {"float16", "bfloat16"},
  {"float32", "float64"},
}

local TAKES_COMPLEX = {
  add = true, sub = true, mul = true, div = true, pow = true, neg = true, abs = true, eq = true, ne = true,
  sum = true, mean = true,
}

local function set_of(names)
  local set = {}
  for name in names:gmatch("%S+") do set[name] = true end
  return set
end

local DERIVED = set_of [[
  abs add all any argmax argmin clamp cos div eq erf exp floor ge gelu gt isnan le log logical_and logical_not
  logical_or logsumexp lt max maximum mean min minimum mul ne neg norm pow prod relu remainder rsqrt sigmoid silu sin
  sqrt std sub sum tanh var
]]

-- What the ops refuse, as PyTorch does.
local REFUSES_BOOL = set_of "abs clamp floor neg pow relu remainder sub"
local GIVES_FLOATS = set_of "cos div erf exp gelu log rsqrt sigmoid silu sin sqrt tanh"
local NEEDS_FLOATS = set_of "mean norm std var"
local NEEDS_AN_ELEMENT = set_of "argmax argmin max min"

local function derive_elementwise(row, add)
  local inputs = 0
  for _, parameter in ipairs(row.parameters) do inputs = inputs + (parameter.is_operand and 1 or 0) end
  local function input(position, dtype, shape)
    local unrestricted = row.domain == "nonzero" and position < inputs
    return operand(dtype, shape, unrestricted and "any" or row.domain)
  end
  -- The first input has the first dtype and shape, and any others have the second.
  local function call(op, dtypes, shapes)
    local operands = {input(1, dtypes[1], shapes[1])}
    for i = 2, inputs do operands[i] = input(i, dtypes[2] or dtypes[1], shapes[2] or shapes[1]) end
    return add(op, unpack(operands))
  end

  local name, in_place = row.name, row.name .. "_"
  for _, shape in ipairs({{5, 3}, {19}, {1, 2}, {0, 4}, {}}) do call(name, {"float32"}, {shape}) end
  for _, dtype in ipairs(OTHER_DTYPES) do call(name, {dtype}, {{5}}) end
  if REFUSES_BOOL[name] then call(name, {"bool"}, {{5}}).refused = "does not take bool" end
  if TAKES_COMPLEX[name] then call(name, {"complex64"}, {{3, 2}}) end
  local specials = {}
  for i = 1, inputs do specials[i] = operand("float32", {12 * inputs}, "special") end
  add(name, unpack(specials))
  if row.in_place then
    call(in_place, {"float32"}, {{3, 2}, {2}})
    call(in_place, {"int32"}, {{5}}).refused = GIVES_FLOATS[name] and "does not fit the int32 target"
  end
  if inputs ~= 2 then return end

  for _, shapes in ipairs({{{3, 1}, {1, 3}}, {{3}, {2, 1, 3}}, {{}, {5}}, {{0, 1}, {3}}}) do
    call(name, {"float32"}, shapes)
  end
  for _, dtypes in ipairs(PROMOTIONS) do call(name, dtypes, {{3}}) end
  if TAKES_COMPLEX[name] then call(name, {"float32", "complex64"}, {{3}}) end
  call(name, {"float16", "float64"}, {{3}, {}})
  call(name, {"int8", "float64"}, {{3}, {}})
  call(in_place, {"float16", "float32"}, {{5}})
  for _, dtype in ipairs({"int8", "float32"}) do
    add(name, input(1, dtype, {5}), 2)
    add(name, input(1, dtype, {5}), 1.5)
  end
  add(name, input(1, "float32", {5}), op_case.plain_scalar("float64", 2))
  add(in_place, input(1, "float32", {5}), 3)
  for _, shapes in ipairs({{{5, 3}, {2}}, {{4}, {2}}, {{2}, {4}}, {{4, 1}, {2, 1}}, {{2}, {0}}}) do
    call(name, {"float32"}, shapes).refused = true
  end
  call(in_place, {"float32"}, {{3}, {2, 3}}).refused = true
end

local function derive_reduction(row, add)
  local name = row.name
  for _, content in ipairs({row.domain, "ties", "special"}) do
    local x = operand("float32", {5, 3}, content)
    add(name, x)
    add(name, x, 0)
    add(name, x, -1, {keepdim = true})
  end
  local cube = operand("float32", {2, 3, 4}, row.domain)
  add(name, cube, 1)
  add(name, cube, {0, 2})
  add(name, cube, {-1, 1}, {keepdim = true})
  add(name, operand("float32", {3, 2}, "ties"), {keepdim = true})
  for _, shape in ipairs({{}, {1, 2}, {0, 4}, {67}}) do add(name, operand("float32", shape, "ties")) end
  if NEEDS_AN_ELEMENT[name] then add(name, operand("float32", {0, 4}, "ties")).refused = "no extreme of nothing" end
  add(name, operand("float32", {0, 4}), 0)
  add(name, operand("float32", {0, 4}), 1)
  for _, dtype in ipairs(OTHER_DTYPES) do
    local refused = NEEDS_FLOATS[name] and not dtype:find("float") and "needs floating-point values"
    add(name, operand(dtype, {5}, row.domain)).refused = refused
    add(name, operand(dtype, {2, 3}, "ties"), 1).refused = refused
  end
  if TAKES_COMPLEX[name] then add(name, operand("complex64", {5, 2}), 0) end
  -- An empty piece must not pass off its identity as an element.
  add(name, operand("float32", {3}, {-math.huge}))
  add(name, operand("float32", {3}, {math.huge}))
  add(name, operand("int8", {3}, {-128})).refused = NEEDS_FLOATS[name] and "needs floating-point values"
  add(name, cube, 3).refused = true
  add(name, cube, {1, 1}).refused = true
end

local groups = {}

local function add_group(name, family, row)
  local cases, by_name = {}, {}
  local function add(op, ...)
    local case = op_case.new(op, ...)
    if not by_name[case.name] then
      by_name[case.name] = case
      cases[#cases + 1] = case
    end
    return by_name[case.name]
  end
  if DERIVED[name] and family == "elementwise" then derive_elementwise(row, add) end
  if DERIVED[name] and family == "reduction" then derive_reduction(row, add) end
  if listed.cases[name] then listed.cases[name](add) end
  groups[#groups + 1] = {name = name, family = family, cases = cases}
end

local has_row = {}
for _, row in ipairs(op_table) do
  if DERIVED[row.name] or listed.cases[row.name] then
    has_row[row.name] = true
    add_group(row.name, row.family, row)
  end
end
for _, name in ipairs(op_case.option_names(listed.cases)) do
  if not has_row[name] then
    local family = assert(listed.families[name], name .. " has cases, but no row in the op table")
    add_group(name, family)
  end
end

-- So that the recordings keep their order when a row moves.
table.sort(groups, function(a, b) return a.name < b.name end)

return groups
