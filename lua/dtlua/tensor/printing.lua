-- Tensors as text.

local ffi = require "ffi"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local ops = require("dtlua.ops").functions
local target = require "dtlua.tensor.target"

local C = native.C
local printing = {}

local MOST_ELEMENTS = 1000 -- beyond this, only the edges of each dim are fetched and shown
local EDGE = 3
local DIGITS = { float16 = 4, bfloat16 = 3, float32 = 7, float64 = 15, complex64 = 7 }

local function number_text(value, digits)
  if type(value) == "cdata" and digits then
    local imaginary = number_text(value.im, digits)
    return number_text(value.re, digits) .. (imaginary:find("^-") and "" or "+") .. imaginary .. "i"
  elseif type(value) ~= "number" then
    return (tostring(value):gsub("LL$", ""))
  end
  return value ~= value and "nan" or ("%." .. (digits or 17) .. "g"):format(value)
end
printing.number_text = number_text

---A tensor's global values; if it has more than `most`, only those at the edges of each long dim.
---@param x dt.Tensor
---@param most integer
---@return any values as from tolist
---@return boolean[] shortened by dim
function printing.edges(x, most)
  local shape, shortened = x.shape, {}
  for d = 1, x:numel() > most and #shape or 0 do
    shortened[d] = shape[d] > 2 * EDGE
    if shortened[d] then
      x = ops.cat({ ops.slice(x, d - 1, 0, EDGE), ops.slice(x, d - 1, -EDGE) }, d - 1)
    end
  end
  return x:tolist(), shortened
end

---@param x dt.Tensor
---@param indent integer columns before the first bracket
---@return string
local function value_text(x, indent)
  if x:numel() == 0 then
    return "[]"
  end
  local shape, digits, values, shortened = x.shape, DIGITS[x.dtype], printing.edges(x, MOST_ELEMENTS)
  local function nest(value, depth)
    if depth > #shape then
      return number_text(value, digits)
    end
    local parts = {}
    for i, entry in ipairs(value) do
      parts[i] = nest(entry, depth + 1)
    end
    if shortened[depth] then
      table.insert(parts, EDGE + 1, "...")
    end
    return "[" .. table.concat(parts, depth == #shape and ", " or ",\n" .. (" "):rep(indent + depth)) .. "]"
  end
  return nest(values, 1)
end

---A plain tensor's values, or a distributed one's metadata. It never communicates.
---@param x dt.Tensor
---@return string
function printing.describe(x)
  if not pcall(handles.info, "tostring", x) then
    return "tensor(freed)"
  end
  local about = ("shape=%s, dtype=%s"):format(tostring(x.shape), x.dtype)
  if x.device ~= target.device("tostring", nil) then
    about = about .. ", device=" .. x.device
  end
  if x.mesh then
    return ("dtensor(%s, placements=%s, %s)"):format(about, tostring(x.placements), tostring(x.mesh))
  end
  -- A stale view has no values to show. Other failures, such as a kernel's deferred fault, must not be lost.
  if not pcall(handles.call, "tostring", C.dt_wait, handles.of("tostring", x)) then
    return ("tensor(%s)"):format(about)
  end
  return ("tensor(%s, %s)"):format(handles.scope(value_text, x, #"tensor("), about)
end

---The text of the lowest rank that has one.
---@param text? string
---@return string
local function first_text(text)
  local size = C.dt_world_size()
  local lengths = ffi.new("int32_t[?]", size)
  native.check(C.dt_all_gather_bytes("dt.print", ffi.new("int32_t[1]", text and #text or -1), 4, lengths), "print")
  local owner = 0
  while owner < size - 1 and lengths[owner] < 0 do
    owner = owner + 1
  end
  if owner == 0 then
    return text or ""
  end
  local length = math.max(lengths[owner], 0)
  local all = ffi.new("char[?]", size * length + 1)
  local mine = C.dt_rank() == owner and text or (" "):rep(length)
  native.check(C.dt_all_gather_bytes("dt.print", mine, length, all), "print")
  return ffi.string(all + owner * length, length)
end

local function argument_text(value)
  if not handles.is_tensor(value) then
    return tostring(value)
  end
  local mesh = value.mesh
  local text = (not mesh or mesh:coordinate()) and errors.as_op("print", handles.scope, value_text, value, 0) or nil
  return mesh and mesh:size() < C.dt_world_size() and first_text(text) or text
end

---Prints once for the whole job, with tensors as their global values. All ranks call it.
---@param ... any
function printing.print(...)
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = argument_text((select(i, ...)))
  end
  if C.dt_rank() == 0 then
    io.stdout:write(table.concat(texts, "\t") .. "\n")
    io.stdout:flush()
  end
end

return printing
