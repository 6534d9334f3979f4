-- Writes the Lua functions of the ops, and their annotations, from the rows of the op table.
--
-- The functions are straight code, which LuaJIT compiles into its caller's trace. For the row of `sum` they are:
--
--   function flat.sum(op, in_place, x, dim, keepdim)   -- takes every parameter in order, and fills the slots
--   function ops.sum(x, dim, options)                  -- is what users call

local rows = require "dtlua.ops.table"
local C = require("dtlua.base.native").C

jit.off(true, true) -- it runs once, at start-up

local generate = {}

local function add(lines, format, ...)
  lines[#lines + 1] = format:format(...)
end

---`form` of each parameter that `wanted` accepts.
local function list(row, wanted, form)
  local chosen = {}
  for _, parameter in ipairs(row.parameters) do
    if wanted(parameter) then chosen[#chosen + 1] = form and form(parameter) or parameter.name end
  end
  return chosen
end

local function any() return true end
local function is_positional(parameter) return not parameter.keyword and not parameter.hidden end
local function is_keyword(parameter) return parameter.keyword end
local function itself(parameter) return parameter end

local function joined(names)
  return table.concat(names, ", ")
end

-- ---- Functions ----

local function write_slot(lines, parameter)
  local name, slot = parameter.name, "slot" .. parameter.position
  local set = ("set.%s(op, %s, %s, parameter%d)"):format(parameter.type, slot, name, parameter.position)
  if not parameter.optional or parameter.type == "generator" then
    add(lines, "  %s", set)
  else -- false stands for a missing tensor, as in dt.linear(x, weight, has_bias and bias)
    local given = (parameter.is_operand or parameter.type == "integer") and name or ('type(%s) ~= "nil"'):format(name)
    add(lines, "  if %s then %s else leave_out(%s) end", given, set, slot)
  end
end

local function write_flat(lines, row)
  local names, count, first = joined(list(row, any)), #row.parameters, row.parameters[1]
  add(lines, "local row = rows.%s", row.name)
  add(lines, "local pointer, %s = row.pointer, unpack(row.parameters)",
    joined(list(row, any, function(parameter) return "parameter" .. parameter.position end)))
  add(lines, "function flat.%s(op, in_place, %s)", row.name, names)
  add(lines, "  if call.observer then return call.observer(op, row, in_place, %s) end", names)
  for _, parameter in ipairs(row.parameters) do
    write_slot(lines, parameter)
  end
  if row.in_place then
    add(lines, "  if in_place then return (run_in_place(op, pointer, %d, %s)) end", count, first.name)
  end
  local results = { (first.type == "tensors" and "(run_on_list(op, pointer, %d, %s))" or "(run(op, pointer, %d))")
    :format(count, first.name) }
  for i = 2, #row.results do
    results[i] = ("(next_result(%d))"):format(i - 1)
  end
  if row.request then
    add(lines, "  if not %s then return %s end", row.request, table.concat(results, ", ", 1, #results - 1))
  end
  add(lines, "  return %s\nend", joined(results))
end

local function heading(row, name)
  local names = list(row, is_positional)
  names[#names + 1] = list(row, is_keyword)[1] and "options" or nil
  return ("function ops.%s(%s"):format(name, joined(names))
end

local function write_options(lines, row, name)
  local has_dim = false
  for _, parameter in ipairs(list(row, is_positional, itself)) do
    has_dim = has_dim or parameter.name == "dim"
    if parameter.optional then
      add(lines, ("  if options == nil and is_options(X) then X, options = nil, X end"):gsub("X", parameter.name))
    end
  end
  local usage = has_dim and ("%q"):format(table.concat(list(row, is_positional), ", ", 2))
  add(lines, "  options = check_options(%q, options, allowed, %s)", name, usage)
end

local function write_public(lines, row, name)
  local keywords = list(row, is_keyword, function(parameter) return ("%q"):format(parameter.name) end)
  local last = row.parameters[#list(row, is_positional)]
  if keywords[1] then
    add(lines, "local allowed = {%s}\n%s)", joined(keywords), heading(row, name))
    write_options(lines, row, name)
  elseif last.type == "integers" and not last.optional then -- its entries may be arguments, as in x:reshape(2, 3)
    add(lines, "%s, ...)", heading(row, name))
    add(lines, ('  if type(X) == "number" then X = {X, ...} elseif select("#", ...) > 0 then no_more(%q, ...) end')
      :gsub("X", last.name), name)
  else
    add(lines, "%s)", heading(row, name))
  end
  local values = list(row, any, function(parameter)
    return parameter.keyword and "options." .. parameter.name or parameter.hidden and "nil" or parameter.name
  end)
  add(lines, "  return flat.%s(%q, %s, %s)\nend", row.name, name, name ~= row.name, joined(values))
end

---A chunk that takes `call`, `rows`, `handles` and `checks`, and gives the tables `ops` and `flat`.
---@return string
function generate.functions()
  local lines = { [[
local call, rows, handles, checks = ...
local set, leave_out, is_options, check_options = call.set, call.leave_out, call.is_options, call.options
local run, run_in_place, run_on_list = call.run, call.run_in_place, call.run_on_list
local next_result, no_more, type, select = handles.next_result, checks.no_more, type, select
local ops, flat = {}, {}]] }
  for position = 1, C.DT_MAX_PARAMETERS do
    add(lines, "local slot%d = call.slots[%d]", position, position - 1)
  end
  for _, row in ipairs(rows) do
    if row.doc then
      add(lines, "do")
      write_flat(lines, row)
      write_public(lines, row, row.name)
      if row.in_place then write_public(lines, row, row.name .. "_") end
      add(lines, "end")
    end
  end
  add(lines, "return ops, flat")
  return table.concat(lines, "\n")
end

-- ---- Annotations ----

local LUA_TYPES = {
  tensor = "dt.Tensor", operand = "dt.Operand", tensors = "dt.Tensor[]", integer = "integer",
  integers = "integer|integer[]", real = "number", boolean = "boolean", dtype = "dt.Dtype", generator = "dt.Generator",
}

---As in "eps? number|dt.Tensor added to the variance; default 1e-05".
local function annotation(parameter)
  local kind = LUA_TYPES[parameter.type] or ('"%s"'):format(table.concat(parameter.choices, '"|"'))
  local notes, default = { parameter.doc }, parameter.default
  if default and default ~= 2 ^ 53 then
    table.insert(notes, ("default %s"):format(type(default) == "string" and ("%q"):format(default) or default))
  end
  local other = parameter.run_time and "|dt.Tensor" or parameter.is_operand and parameter.optional and "|false" or ""
  return (("%s%s %s%s %s"):format(parameter.name, parameter.optional and "?" or "", kind, other,
    table.concat(notes, "; ")):gsub(" $", ""))
end

local function add_wrapped(lines, text)
  while #text > 117 do
    local line = text:sub(1, 118):match "^(.*) "
    add(lines, "---%s", line)
    text = text:sub(#line + 2)
  end
  add(lines, "---%s", text)
end

local function annotate(lines, row, name)
  local options = ("dt.ops.%sOptions"):format((("_" .. row.name):gsub("_(%l)", string.upper)))
  local keywords = list(row, is_keyword, annotation)
  if keywords[1] and name == row.name then
    add(lines, "\n---@class %s", options)
    for _, keyword in ipairs(keywords) do
      add_wrapped(lines, "@field " .. keyword)
    end
  end
  add(lines, "")
  if name == row.name then add_wrapped(lines, row.doc) end
  for _, positional in ipairs(list(row, is_positional, annotation)) do
    add_wrapped(lines, "@param " .. positional)
  end
  if keywords[1] then add(lines, "---@param options? %s", options) end
  for i, result in ipairs(row.results) do
    local condition = i == #row.results and row.request and " only with " .. row.request or ""
    add(lines, "---@return dt.Tensor%s%s", result == "" and "" or " " .. result, condition)
  end
  add(lines, "%s) end", heading(row, name))
end

---A LuaLS definition file.
---@return string
function generate.annotations()
  local lines = {
    "---@meta\n-- Written from the op table by `make reference`.\n", "---@class dt.TableOps\nlocal ops = {}",
  }
  for _, row in ipairs(rows) do
    if row.doc and row.name ~= "to" then
      annotate(lines, row, row.name)
      if row.in_place then annotate(lines, row, row.name .. "_") end
    end
  end
  return table.concat(lines, "\n") .. "\n"
end

return generate
