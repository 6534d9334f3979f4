-- einsum of two operands, as one batched matrix product.
--
-- A term is a tensor with a string of labels, one per dim. The dims of "..." are labelled with digits, counted
-- from the last, which is how they broadcast.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local flat = require("dtlua.ops").flat

---@class dt.EinsumOps
local ops = {}

local DIGITS = "87654321"

local function refuse(format, ...)
  errors.raise("einsum", format, ...)
end

local function has(labels, label)
  return labels:find(label, 1, true) ~= nil
end

local function keep(labels, test)
  return (labels:gsub(".", function(label) return not test(label) and "" end))
end

local function without(labels, position)
  return labels:sub(1, position - 1) .. labels:sub(position + 1)
end

-- Gives the labels, and how many of them stand for "...", which is as many as count_dots(letters) says.
local function read_labels(text, count_dots)
  local before, after = text:match("^(%a*)%.%.%.(%a*)$")
  if not before then
    if text:find("%A") then
      refuse('"%s" must be letters, with at most one "..."', text)
    end
    return text, 0
  end
  local dots = math.max(count_dots(#before + #after), 0)
  return before .. DIGITS:sub(#DIGITS - dots + 1) .. after, dots
end

local function read_term(text, x, number)
  local labels, dots = read_labels(text, function(letters) return x.ndim - letters end)
  if #labels ~= x.ndim then
    refuse('"%s" does not fit operand %d, of shape [%s]', text, number, table.concat(x.shape, ", "))
  end
  return { tensor = x, labels = labels }, dots
end

-- With no "->", the result has the dots and then the letters that appear once, in alphabetical order.
local function read_output(text, inputs, dots)
  if not text then
    local once = {}
    for letter in inputs:gmatch("%a") do
      once[#once + 1] = select(2, inputs:gsub(letter, "")) == 1 and letter or nil
    end
    table.sort(once)
    text = "..." .. table.concat(once)
  end
  local labels = read_labels(text, function() return dots end)
  for position, label in labels:gmatch("()(.)") do
    if not has(inputs, label) or has(without(labels, position), label) then
      refuse('each letter of the result "%s" must appear there once, and in an operand; "%s" does not', text, label)
    end
  end
  return labels
end

local function size_of(term, label)
  local position = term.labels:find(label, 1, true)
  return position and term.tensor.shape[position]
end

local function arrange(term, labels)
  local dims = {}
  for label in labels:gmatch(".") do
    dims[#dims + 1] = term.labels:find(label, 1, true) - 1
    term.labels = term.labels:gsub(label, " ", 1)
  end
  term.tensor, term.labels = term.tensor:permute(dims), labels
end

-- A label that repeats within a term means a diagonal.
local function take_diagonals(term)
  while true do
    local first, last, label = term.labels:find("(.).-%1")
    if not first then
      return
    end
    local size, other = term.tensor.shape[first], term.tensor.shape[last]
    if size ~= other then
      refuse('"%s" names dims of sizes %d and %d in one operand', label, size, other)
    end
    local rest = without(without(term.labels, last), first)
    arrange(term, rest .. label .. label)
    term.tensor, term.labels = term.tensor:flatten(-2, -1):slice(-1, 0, size * size, size + 1), rest .. label
  end
end

local function check_sizes(left, right)
  for label in left.labels:gmatch(".") do
    local a, b = size_of(left, label), size_of(right, label)
    if b and a ~= b and a ~= 1 and b ~= 1 then
      local name = label:find("%a") and label or "..."
      refuse('"%s" has size %d in the first operand, but %d in the second', name, a, b)
    end
  end
end

local function drop_broadcast_dims(term, other)
  for position = #term.labels, 1, -1 do
    if term.tensor.shape[position] == 1 and (size_of(other, term.labels:sub(position, position)) or 1) ~= 1 then
      term.tensor, term.labels = term.tensor:squeeze(position - 1), without(term.labels, position)
    end
  end
end

local function sum_unshared(term, other, output)
  local needed, dims = other.labels .. output, {}
  for position, label in term.labels:gmatch("()(.)") do
    dims[#dims + 1] = not has(needed, label) and position - 1 or nil
  end
  if #dims > 0 then
    term.tensor = term.tensor:sum(dims):to(term.tensor.dtype)
    term.labels = keep(term.labels, function(label) return has(needed, label) end)
  end
end

local function add_sizes(shape, term, labels)
  for label in labels:gmatch(".") do
    shape[#shape + 1] = size_of(term, label)
  end
  return shape
end

-- Makes one dim of each string of labels.
local function regroup(term, groups)
  local shape = {}
  for i, labels in ipairs(groups) do
    shape[i] = 1
    for label in labels:gmatch(".") do
      shape[i] = shape[i] * size_of(term, label)
    end
  end
  arrange(term, table.concat(groups))
  return (term.tensor:reshape(shape))
end

-- Joining dims can lose an uneven cut, so those in front of the matrices stay apart if there is room.
local function with_leading(labels, rows, columns)
  local groups = {}
  for group in labels:gmatch(#labels + 2 <= #DIGITS and "." or ".+") do
    groups[#groups + 1] = group
  end
  groups[#groups + 1] = rows
  groups[#groups + 1] = columns
  return groups
end

local function contract(left, right, output)
  take_diagonals(left)
  take_diagonals(right)
  check_sizes(left, right)
  drop_broadcast_dims(left, right)
  drop_broadcast_dims(right, left)
  sum_unshared(left, right, output)
  sum_unshared(right, left, output)
  local batch = keep(output, function(label) return has(left.labels, label) and has(right.labels, label) end)
  local rows = keep(output, function(label) return not has(right.labels, label) end)
  local columns = keep(output, function(label) return not has(left.labels, label) end)
  local inner = keep(left.labels, function(label) return not has(output, label) end)
  local shape = add_sizes(add_sizes({}, left, batch .. rows), right, columns)
  local leading = batch == "" and rows:sub(1, -2) or ""
  local a = regroup(left, with_leading(batch .. leading, rows:sub(#leading + 1), inner))
  local b = regroup(right, with_leading(batch, inner, columns))
  local matrices = flat.matmul("einsum", false, a, b)
  local product = { tensor = matrices:reshape(shape), labels = batch .. rows .. columns }
  arrange(product, output)
  return product.tensor
end

---A sum of products, such as "bij,bjk->bik". "..." stands for dims that broadcast.
---@param equation string
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.einsum(equation, a, b, ...)
  local text = checks.typed("einsum", "the equation", equation, "string"):gsub("%s", "")
  local inputs, output = text:match("^(.-)%->(.*)$")
  local first, second = (inputs or text):match("^([^,]*),([^,]*)$")
  if not first or table.maxn({ ... }) > 0 then
    refuse('needs an equation and two operands, as in dt.einsum("ij,jk->ik", a, b)')
  end
  handles.of("einsum", a)
  handles.of("einsum", b)
  local left, left_dots = read_term(first, a, 1)
  local right, right_dots = read_term(second, b, 2)
  output = read_output(output, left.labels .. right.labels, math.max(left_dots, right_dots))
  return (handles.scope(contract, left, right, output))
end

return ops
