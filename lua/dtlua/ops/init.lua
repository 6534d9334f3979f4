-- The Lua functions of the op table's rows.

local call = require "dtlua.ops.call"
local checks = require "dtlua.base.checks"
local generate = require "dtlua.ops.generate"
local handles = require "dtlua.base.handles"
local rows = require "dtlua.ops.table"

-- Errors skip the frames whose source lies in the library's folder.
local source = debug.getinfo(1, "S").source:gsub("init%.lua$", "(generated)")
local functions, flat = assert(loadstring(generate.functions(), source))(call, rows, handles, checks)

return {
  ---@type dt.TableOps
  functions = functions,

  ---By row: its function under any name, with every parameter in order, also those that users cannot give.
  ---@type table<string, fun(op: string, in_place: boolean, ...: any): dt.Tensor, ...>
  flat = flat,

  source = source,
}
