-- The Lua functions of the op table's rows. Each is compiled at its first call, so start-up pays only for a closure.

local call = require "dtlua.ops.call"
local checks = require "dtlua.base.checks"
local generate = require "dtlua.ops.generate"
local handles = require "dtlua.base.handles"
local rows = require "dtlua.ops.rows"

-- Errors skip the frames whose source lies in the library's folder.
local source = debug.getinfo(1, "S").source:gsub("init%.lua$", "(generated)")

local ops = {
  ---@type dt.TableOps
  functions = {}, ---@diagnostic disable-line: missing-fields

  ---The functions of the rows that are named as "linalg.solve" is, by the word before the dot and then the one after.
  ---@type table<string, table<string, function>>
  namespaces = {},

  ---The whole name of each of those functions.
  ---@type table<function, string>
  names = {},
}

local function compile(text, row, ...)
  return assert(loadstring(text, source))(call, row, handles, checks, ...)
end

---By row: its function under any name, with every parameter in order, also those that users cannot give.
---@type table<string, fun(op: string, in_place: boolean, ...: any): dt.Tensor, ...>
ops.flat = setmetatable({}, {
  __index = function(flat, name)
    local row = rows.find(name)
    flat[name] = row and compile(generate.flat(row), row)
    return rawget(flat, name)
  end,
})

local function compile_public(name, row_name, in_place)
  local row = assert(rows.find(row_name))
  return compile(generate.public(row, name, in_place), row, ops.flat[row_name])
end

rows.each_name(function(name, row_name, in_place)
  local compiled
  local function public(...)
    compiled = compiled or compile_public(name, row_name, in_place)
    return compiled(...)
  end
  local owner, dot = ops.functions, name:find(".", 1, true)
  if dot then
    local namespace = name:sub(1, dot - 1)
    owner = ops.namespaces[namespace] or {}
    ops.namespaces[namespace] = owner
  end
  local key = dot and name:sub(dot + 1) or name
  assert(not owner[key], "two rows of the op table have one name: " .. name)
  owner[key], ops.names[public] = public, name
end)

return ops
