-- The rows of the C op table, each read when it is first needed. dispatch/parameters.h explains the fields.

local ffi = require "ffi"
local C = require("dtlua.base.native").C

jit.off(true, true) -- it runs once for each op

---@class dtlua.ops.Parameter
---@field name string
---@field type "tensor"|"operand"|"tensors"|"integer"|"integers"|"real"|"boolean"|"choice"|"dtype"|"generator"
---@field is_operand boolean
---@field optional boolean
---@field keyword boolean whether it may be given in the table of options
---@field positional boolean
---@field hidden boolean
---@field run_time boolean
---@field default any
---@field choices? string[] of a choice, or the words that may stand in place of a list of integers
---@field blank? integer what an entry of false stands for in such a list
---@field doc? string
---@field position integer from 1

---@class dtlua.ops.Row
---@field name string
---@field names string[] by which users call it: its own, and then its aliases
---@field family string such as "elementwise", "reduction" or "shape"
---@field doc? string nil for an op that only the library calls
---@field domain "any"|"positive"|"nonzero"|"ids"
---@field parameters dtlua.ops.Parameter[]
---@field results string[] their names, which may be empty
---@field request? string the boolean parameter without which it lacks its last result
---@field in_place boolean whether it has a form that writes to its first operand
---@field pointer ffi.cdata*

local TYPES = {
  [0] = "tensor", "operand", "tensors", "integer", "integers", "real", "boolean", "choice", "dtype", "generator",
}

local function text(pointer)
  return pointer ~= nil and ffi.string(pointer) or nil
end

local function read_parameter(given, position)
  local kind, initial = TYPES[tonumber(given.type)], given.initial
  local parameter = {
    name = text(given.name), type = kind, is_operand = given.type <= C.DT_TYPE_TENSORS, doc = text(given.doc),
    optional = given.optional or given.keyword or given.hidden, keyword = given.keyword, hidden = given.hidden,
    positional = not given.hidden and (given.optional or not given.keyword), run_time = given.run_time,
    position = position,
  }
  for choice in (text(given.choices) or ""):gmatch "[^|]+" do
    parameter.choices = parameter.choices or {}
    table.insert(parameter.choices, choice)
  end
  if kind == "choice" then
    parameter.default = parameter.choices[initial + 1]
  elseif kind == "integers" and initial ~= 0 then
    parameter.blank = initial
  elseif kind == "boolean" then
    parameter.default = initial ~= 0
  elseif (kind == "integer" or kind == "real") and parameter.optional and initial == initial then
    parameter.default = initial
  end
  return parameter
end

local rows = {}

local info = ffi.new("dt_op_info") --[[@as any]]
local known = {}

local function read_names()
  local names = { ffi.string(info.name) }
  for alias in (text(info.aliases) or ""):gmatch "[^|]+" do
    names[#names + 1] = alias
  end
  return names
end

---@param name string the row's own
---@return dtlua.ops.Row?
function rows.find(name)
  local pointer = not known[name] and C.dt_describe_op(name, info) or nil
  if pointer ~= nil then
    local row = {
      name = name, names = read_names(), family = text(info.family), doc = text(info.doc), domain = text(info.domain),
      parameters = {}, results = {}, in_place = info.in_place, pointer = pointer,
    }
    for i = 1, info.parameter_count do
      row.parameters[i] = read_parameter(info.parameters[i - 1], i)
    end
    for i = 1, info.result_count do
      row.results[i] = text(info.results[i - 1].name) or ""
      row.request = text(info.results[i - 1].requested_by)
    end
    known[name] = row
  end
  return known[name]
end

---Calls `visit` for each name by which users call a row. It reads no parameters, since start-up waits for it.
---@param visit fun(name: string, row_name: string, in_place: boolean)
function rows.each_name(visit)
  local pointer = C.dt_describe_next_op(nil, info)
  while pointer ~= nil do
    local names = info.doc ~= nil and read_names() or {}
    for _, name in ipairs(names) do
      visit(name, names[1], false)
      if info.in_place and not name:find(".", 1, true) then visit(name .. "_", names[1], true) end
    end
    pointer = C.dt_describe_next_op(pointer, info)
  end
end

return rows
