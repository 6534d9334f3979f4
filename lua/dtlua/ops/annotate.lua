-- Writes the LuaLS annotations of the ops from their rows. Editors, `help` and the reference read them.

local generate = require "dtlua.ops.generate"
local overloads = require "dtlua.ops.overloads"
local rows = require "dtlua.ops.table"

local list = generate.list

local annotate = {}

-- The rows whose function is written in Lua, to take more, and is annotated there.
local WIDENED = { to = true, squeeze = true }

local function add(lines, format, ...)
  lines[#lines + 1] = format:format(...)
end

local LUA_TYPES = {
  tensor = "dt.Tensor", operand = "dt.Operand", tensors = "dt.Tensor[]", integer = "integer",
  integers = "integer|integer[]", real = "number", boolean = "boolean", dtype = "dt.Dtype", generator = "dt.Generator",
}

---As in "eps? number|dt.Tensor added to the variance; default 1e-05".
local function annotation(parameter)
  local kinds = { parameter.blank and "integer|(integer|false)[]" or LUA_TYPES[parameter.type] }
  kinds[#kinds + 1] = parameter.choices and ('"%s"'):format(table.concat(parameter.choices, '"|"'))
  local kind = table.concat(kinds, "|")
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

local function options_class(row)
  return ("dt.ops.%sOptions"):format((("_" .. row.name):gsub("[_.](%w)", string.upper)))
end

local function is_variable(name)
  return loadstring("local " .. name) ~= nil
end

local function add_function(lines, row, name, text)
  if overloads[name] then return end -- it has annotations of its own
  local names = list(row, "positional", function(parameter)
    return is_variable(parameter.name) and parameter.name or parameter.name .. "_"
  end)
  add(lines, "")
  if text then add_wrapped(lines, text) end
  for i, positional in ipairs(list(row, "positional", annotation)) do
    add_wrapped(lines, "@param " .. positional:gsub("^[%w_]+", names[i]))
  end
  if list(row, "keyword", annotation)[1] then
    add(lines, "---@param options? %s", options_class(row))
    names[#names + 1] = "options"
  end
  for i, result in ipairs(row.results) do
    local condition = i == #row.results and row.request and " only with " .. row.request or ""
    add(lines, "---@return dt.Tensor%s%s", result == "" and "" or " " .. result, condition)
  end
  if generate.spreads_last_list(row) and #names == 2 then
    add(lines, "---@overload fun(%s: dt.Tensor, ...: integer): dt.Tensor", names[1])
  end
  local form = name:find(".", 1, true) and "function %s" or is_variable(name) and "function ops.%s"
    or 'ops["%s"] = function'
  add(lines, form .. "(%s) end", name, table.concat(names, ", "))
end

local function add_row(lines, row)
  local keywords = list(row, "keyword", annotation)
  if keywords[1] then add(lines, "\n---@class %s", options_class(row)) end
  for _, keyword in ipairs(keywords) do
    add_wrapped(lines, "@field " .. keyword)
  end
  for i, name in ipairs(row.names) do
    add_function(lines, row, name, i == 1 and row.doc or ("Another name for `%s`."):format(row.name))
    if row.in_place and not name:find(".", 1, true) then add_function(lines, row, name .. "_") end
  end
end

local function heading(body)
  local lines = {
    "---@meta\n-- Written from the op table by `make reference`.", "\n---@class dt.TableOps\nlocal ops = {}",
  }
  local seen = { ops = true }
  for namespace in body:gmatch "\nfunction (%w+)%." do
    if not seen[namespace] then
      seen[namespace] = true
      add(lines, "\n---@class dt.ops.%s\nlocal %s = {}", namespace, namespace)
    end
  end
  return table.concat(lines, "\n") .. "\n"
end

---@return table<string, string> files a LuaLS definition file for each family of rows
function annotate.files()
  local lines, files = {}, {}
  for _, row in ipairs(rows) do
    lines[row.family] = lines[row.family] or {}
    if not WIDENED[row.name] then add_row(lines[row.family], row) end
  end
  for _, row in ipairs(rows) do
    if not files[row.family] then
      local body = table.concat(lines[row.family], "\n") .. "\n"
      files[row.family] = heading(body) .. body
    end
  end
  return files
end

return annotate
