-- einsum, as one batched matrix product for each pair of operands.
--
-- A term is a tensor with a string of labels, one per dim. The dims of "..." are labelled with digits, counted
-- from the last, which is how they broadcast.

local checks = require "dtlua.base.checks"
local composite = require "dtlua.ops.composite"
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
    refuse('"%s" does not fit operand %d, of shape %s', text, number, x.shape)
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
    term.tensor = term.tensor:diagonal(0, first - 1, last - 1)
    term.labels = without(without(term.labels, last), first) .. label
  end
end

-- The size of each label. One of 1 broadcasts.
local function sizes_of(terms)
  local sizes, owners = {}, {}
  for number, term in ipairs(terms) do
    for label in term.labels:gmatch(".") do
      local size = size_of(term, label)
      if size ~= 1 and (sizes[label] or 1) ~= 1 and size ~= sizes[label] then
        refuse('"%s" has size %d in operand %d, but %d in operand %d', label:find("%a") and label or "...",
          sizes[label], owners[label], size, number)
      elseif (sizes[label] or 1) == 1 then
        sizes[label], owners[label] = size, number
      end
    end
  end
  return sizes
end

local function drop_broadcast_dims(term, sizes)
  for position = #term.labels, 1, -1 do
    if term.tensor.shape[position] ~= sizes[term.labels:sub(position, position)] then
      term.tensor, term.labels = term.tensor:squeeze(position - 1), without(term.labels, position)
    end
  end
end

local function sum_unneeded(term, needed)
  local dims = {}
  for position, label in term.labels:gmatch("()(.)") do
    dims[#dims + 1] = not has(needed, label) and position - 1 or nil
  end
  if #dims > 0 then
    term.tensor = term.tensor:sum(dims)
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
  local batch = keep(output, function(label) return has(left.labels, label) and has(right.labels, label) end)
  local rows = keep(output, function(label) return not has(right.labels, label) end)
  local columns = keep(output, function(label) return not has(left.labels, label) end)
  local inner = keep(left.labels, function(label) return not has(output, label) end)
  local shape = add_sizes(add_sizes({}, left, batch .. rows), right, columns)
  local leading = batch == "" and rows:sub(1, -2) or ""
  local a = regroup(left, with_leading(batch .. leading, rows:sub(#leading + 1), inner))
  local b = regroup(right, with_leading(batch, inner, columns))
  local matrices = flat.matmul("einsum", false, a, b)
  return { tensor = matrices:reshape(shape), labels = batch .. rows .. columns }
end

-- The labels of the result, and of the terms other than two.
local function needed_beside(terms, i, j, output)
  for number, term in ipairs(terms) do
    output = output .. (number ~= i and number ~= j and term.labels or "")
  end
  return output
end

-- The two terms whose product is smallest, and that product's labels.
local function best_pair(terms, sizes, output)
  local best, least = nil, math.huge
  for i = 1, #terms do
    for j = i + 1, #terms do
      local needed, labels, size = needed_beside(terms, i, j, output), "", 1
      for label in needed:gmatch(".") do
        if has(terms[i].labels .. terms[j].labels, label) and not has(labels, label) then
          labels, size = labels .. label, size * sizes[label]
        end
      end
      if size < least then best, least = { i, j, labels }, size end
    end
  end
  return unpack(best --[[@as table]])
end

local function evaluate(terms, output)
  for _, term in ipairs(terms) do
    take_diagonals(term)
  end
  local sizes = sizes_of(terms)
  for _, term in ipairs(terms) do
    drop_broadcast_dims(term, sizes)
  end
  for number, term in ipairs(terms) do
    local dtype = term.tensor.dtype
    sum_unneeded(term, needed_beside(terms, number, nil, output))
    term.tensor = #terms > 1 and term.tensor:to(dtype) or term.tensor -- a sum widens integers
  end
  while #terms > 1 do
    local i, j, labels = best_pair(terms, sizes, output)
    terms[i] = contract(terms[i], table.remove(terms, j), labels)
  end
  arrange(terms[1], output)
  return terms[1].tensor
end

---A sum of products, such as "bij,bjk->bik". "..." stands for dims that broadcast, and a letter that repeats within
---an operand for a diagonal. Of many operands, the two with the smallest product are multiplied first.
---@param equation string
---@param ... dt.Tensor|dt.Tensor[] the operands, or one list of them
---@return dt.Tensor
function ops.einsum(equation, ...)
  local text = checks.typed("einsum", "the equation", equation, "string"):gsub("%s", "")
  local inputs, output = text:match("^(.-)%->(.*)$")
  local operands = select("#", ...) == 1 and type((...)) == "table" and ... or { ... }
  local count = select(2, (inputs or text):gsub(",", "")) + 1
  if count ~= table.maxn(operands) then
    refuse('"%s" has %d operand%s, but the call has %d', equation, count, count == 1 and "" or "s",
      table.maxn(operands))
  end
  local terms, labels, most_dots = {}, "", 0
  for letters in ((inputs or text) .. ","):gmatch("([^,]*),") do
    local number = #terms + 1
    handles.of("einsum", operands[number])
    local term, dots = read_term(letters, operands[number], number)
    terms[number], labels, most_dots = term, labels .. term.labels, math.max(most_dots, dots)
  end
  return evaluate(terms, read_output(output, labels, most_dots))
end

return composite(ops)
