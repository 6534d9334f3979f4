-- Reading which results dt.recompute is to keep.

local checks = require "dtlua.base.checks"
local errors = require "dtlua.base.errors"
local ffi = require "ffi"
local rows = require "dtlua.ops.rows"

local OP = "recompute"
local Ops = ffi.typeof("const struct dt_op *[?]")

---@class dtlua.Selection
---@field products boolean
---@field collectives boolean
---@field ops ffi.cdata* rows of the op table
---@field count integer

local selection = {}

local names, row_names = { "products", "collectives", "redistribute" }, nil

---@return dtlua.ops.Row
local function find_row(name)
  if not row_names then
    row_names = { redistribute = "redistribute" }
    rows.each_name(function(known, row_name, in_place)
      if not in_place then names[#names + 1], row_names[known] = known, row_name end
    end)
  end
  if not row_names[name] then
    errors.raise(OP, 'keep takes true, "products", "collectives", the name of an op in the op table, or a list of '
      .. "such names; got %s%s", checks.describe(name), type(name) == "string" and errors.suggest(name, names) or "")
  end
  return rows.find(row_names[name]) --[[@as dtlua.ops.Row]]
end

---@param keep any
---@return dtlua.Selection? selection nil if nothing is kept
function selection.read(keep)
  if not keep then return nil end
  local list = keep == true and { "products", "collectives" } or checks.is_plain_table(keep) and keep or { keep }
  local selected = { products = false, collectives = false, ops = Ops(checks.list(OP, "keep", list)), count = 0 }
  for _, name in ipairs(list) do
    if name == "products" or name == "collectives" then
      selected[name] = true
    else
      selected.ops[selected.count], selected.count = find_row(name).pointer, selected.count + 1
    end
  end
  return selected
end

return selection
