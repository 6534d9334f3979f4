-- The rows of the C op table.

local ffi = require "ffi"
local C = require("dtlua.base.native").C

---@class dt.OpRow
---@field name string
---@field family "elementwise"|"reduction"|"product"|"shape"|"lookup"|"network"|"order"|"loss"
---@field domain "any"|"positive"|"nonzero"|"ids"
---@field inputs integer 0 for a list
---@field internal boolean
---@field pointer ffi.cdata*

---@type dt.OpRow[]
local rows = {}

local info = ffi.new("dt_op_info") --[[@as any]]
while C.dt_get_op_info(#rows, info) ~= 0 do
  rows[#rows + 1] = {
    name = ffi.string(info.name),
    family = ffi.string(info.family),
    domain = ffi.string(info.domain),
    inputs = info.inputs,
    internal = info.internal ~= 0,
    pointer = info.op,
  }
end

return rows
