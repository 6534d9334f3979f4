-- Writes the Lua functions of an op from its row of the op table.
--
-- The functions are straight code, which LuaJIT compiles into its caller's trace. For the row of `sum` they are:
--
--   function(op, in_place, x, dim, keepdim)   -- the flat one takes every parameter in order, and fills the slots
--   function(x, dim, options, ...)            -- the public one is what users call
--
-- Each is a chunk that takes `call`, the row, `handles`, `checks` and the flat function. A parameter's variable is
-- named after its position, since its own name may be a word of Lua or of this code.

jit.off(true, true) -- it runs once for each op

local C = require("dtlua.base.native").C

local generate = {}

local function add(lines, format, ...)
  lines[#lines + 1] = format:format(...)
end

---`form` of each parameter that has the field `wanted`.
---@param row dtlua.ops.Row
---@param wanted string
---@param form fun(parameter: dtlua.ops.Parameter): any
---@return any[]
function generate.list(row, wanted, form)
  local chosen = {}
  for _, parameter in ipairs(row.parameters) do
    if parameter[wanted] then chosen[#chosen + 1] = form(parameter) end
  end
  return chosen
end

local list = generate.list

local function itself(parameter) return parameter end
local function variable(parameter) return "value" .. parameter.position end

local function joined(names)
  return table.concat(names, ", ")
end

-- ---- The flat function ----

local function write_slot(lines, parameter)
  local name, slot = variable(parameter), "slot" .. parameter.position
  local set = ("set.%s(op, %s, %s, parameter%d)"):format(parameter.type, slot, name, parameter.position)
  if not parameter.optional or parameter.type == "generator" then
    add(lines, "  %s", set)
  else -- false stands for a missing tensor, as in dt.linear(x, weight, has_bias and bias)
    local given = (parameter.is_operand or parameter.type == "integer") and name or ('type(%s) ~= "nil"'):format(name)
    add(lines, "  if %s then %s else %s.kind = %d end", given, set, slot, C.DT_ARGUMENT_NONE)
  end
end

---@param row dtlua.ops.Row
---@return string
function generate.flat(row)
  local lines = { [[
local call, row, handles = ...
local set, run, run_in_place = call.set, call.run, call.run_in_place
local next_result, pointer, slots, type = handles.next_result, row.pointer, call.slots, type]] }
  local names, count, tensors = joined(list(row, "name", variable)), #row.parameters, nil
  for i, parameter in ipairs(row.parameters) do
    add(lines, "local slot%d, parameter%d = call.slots[%d], row.parameters[%d]", i, i, i - 1, i)
    tensors = parameter.type == "tensors" and variable(parameter) or tensors
  end
  add(lines, "return function(op, in_place, %s)", names)
  add(lines, "  if call.observer then return call.observer(op, row, in_place, %s) end", names)
  for _, parameter in ipairs(row.parameters) do
    write_slot(lines, parameter)
  end
  local arguments = tensors and ("call.with_list(op, %d, %s)"):format(count, tensors) or "slots, " .. count
  if row.in_place then
    add(lines, "  if in_place then return (run_in_place(op, pointer, value1, %s)) end", arguments)
  end
  local results = { ("(run(op, pointer, %s))"):format(arguments) }
  for i = 2, #row.results do
    results[i] = ("(next_result(%d))"):format(i - 1)
  end
  for _, parameter in ipairs(row.parameters) do
    if parameter.name == row.request then
      add(lines, "  if not %s then return %s end", variable(parameter), table.concat(results, ", ", 1, #results - 1))
    end
  end
  add(lines, "  return %s\nend", joined(results))
  return table.concat(lines, "\n")
end

-- ---- The public function ----

-- A dim that comes last may be named too, as in x:softmax{dim = -1}.
local function is_option(row, parameter)
  return parameter.keyword or parameter.name == "dim" and parameter == table.remove(list(row, "positional", itself))
end

local function write_options(lines, row)
  local usage
  for _, parameter in ipairs(list(row, "positional", itself)) do
    if parameter.name == "dim" and not is_option(row, parameter) then
      usage = ("%q"):format(table.concat(list(row, "positional", function(other) return other.name end), ", ", 2))
    end
    if parameter.optional or is_option(row, parameter) then
      add(lines, ("  if options == nil and is_options(X) then X, options = nil, X end"):gsub("X", variable(parameter)))
    end
  end
  if usage then
    add(lines, "  options = check_options_and_dim(op, options, allowed, %s)", usage)
  else
    add(lines, "  options = check_options(op, options, allowed)")
  end
end

---Whether the entries of a row's last list may be arguments, as in x:reshape(2, 3).
---@param row dtlua.ops.Row
---@return boolean
function generate.spreads_last_list(row)
  local last = table.remove(list(row, "positional", itself))
  return last.type == "integers" and not last.optional and #list(row, "keyword", itself) == 0
end

local function value_of(row, parameter)
  if not is_option(row, parameter) then return parameter.hidden and "nil" or variable(parameter) end
  local option = ("options[%q]"):format(parameter.name)
  return parameter.positional and ("either(op, %q, %s, %s)"):format(parameter.name, variable(parameter), option)
    or option
end

---@param row dtlua.ops.Row
---@param name string what errors call it
---@param in_place boolean
---@return string
function generate.public(row, name, in_place)
  local keywords = list(row, "name", function(parameter)
    return is_option(row, parameter) and ("%q"):format(parameter.name) or nil
  end)
  local lines = { [[
local call, _, _, checks, flat = ...
local is_options, either = call.is_options, call.either
local check_options, check_options_and_dim = checks.options, call.options
local no_more, type, select = checks.no_more, type, select]] }
  add(lines, "local op, allowed = %q, {%s}", name, joined(keywords))
  add(lines, "return function(%s, %s...)", joined(list(row, "positional", variable)), keywords[1] and "options, " or "")
  local last, surplus = table.remove(list(row, "positional", itself)), 'select("#", ...) > 0 then no_more(op, ...) end'
  if generate.spreads_last_list(row) then
    add(lines, (('  if type(X) == "number" then X = {X, ...} elseif %s'):gsub("X", variable(last))), surplus)
  else
    add(lines, "  if %s", surplus)
  end
  if keywords[1] then write_options(lines, row) end
  local values = list(row, "name", function(parameter) return value_of(row, parameter) end)
  add(lines, "  return flat(op, %s, %s)\nend", in_place, joined(values))
  return table.concat(lines, "\n")
end

return generate
