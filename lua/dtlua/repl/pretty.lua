-- Values as the prompt shows them. Equal values give equal texts on all ranks, so no text holds an address.

local ffi = require "ffi"
local dt = require "dtlua"
local handles = require "dtlua.base.handles"
local next = require "dtlua.base.next"
local ordered_pairs = require "dtlua.cli.ordered_pairs"
local printing = require "dtlua.tensor.printing"
local source = require "dtlua.repl.source"
local terminal = require "dtlua.base.terminal"

local pretty = {}

local MOST_ELEMENTS, MOST_INLINE, MOST_ENTRIES, MOST_DEPTH, MOST_CHARACTERS = 256, 8, 100, 4, 2000
local ESCAPES = { ["\n"] = "\\n", ["\t"] = "\\t", ["\r"] = "\\r", ['"'] = '\\"', ["\\"] = "\\\\" }

local function leaves(value, list)
  for _, entry in ipairs(type(value) == "table" and value or {}) do
    leaves(entry, list)
  end
  list[#list + 1] = type(value) ~= "table" and { value } or nil
  return list
end

---One format for all the numbers of a tensor, so that they line up.
local function number_format(numbers)
  local whole, least, most = true, math.huge, 0
  for _, leaf in ipairs(numbers) do
    local size = type(leaf[1]) == "number" and math.abs(leaf[1]) or 0
    if size > 0 and size < math.huge then
      whole, least, most = whole and size % 1 == 0, math.min(least, size), math.max(most, size)
    end
  end
  if whole and most < 2 ^ 53 + 1 then return "%.0f" end
  return (most >= 1e8 or most < 1e-2 or least < 1e-4) and "%.4e" or "%.4f"
end

local function element_text(value, format)
  if type(value) ~= "number" then
    return printing.number_text(value, ffi.istype("complex", value) and 5 or nil)
  end
  return value ~= value and "nan" or format:format(value)
end

local function values_text(x, indent)
  if x:numel() == 0 then return "[]" end
  local values, shortened = dt.no_grad(handles.scope, printing.edges, x, MOST_ELEMENTS)
  local numbers, ndim, width = leaves(values, {}), x.ndim, 0
  local format = number_format(numbers)
  for _, leaf in ipairs(numbers) do
    width = math.max(width, #element_text(leaf[1], format))
  end
  local per_line = math.max(math.floor((terminal.columns() - indent - ndim - 3) / (width + 2)), 1)
  local function nest(value, depth)
    if depth > ndim then
      return ("%" .. width .. "s"):format(element_text(value, format))
    end
    local parts, margin = {}, (" "):rep(indent + depth)
    for i, entry in ipairs(value) do
      parts[i] = nest(entry, depth + 1)
    end
    if shortened[depth] then table.insert(parts, #parts / 2 + 1, "...") end
    for i = 2, #parts do
      local same_line = depth == ndim and (i - 1) % per_line ~= 0
      parts[i] = (same_line and " " or (depth < ndim - 1 and "\n\n" or "\n") .. margin) .. parts[i]
    end
    return "[" .. table.concat(parts, ",") .. "]"
  end
  return nest(values, 1)
end

local function about(x)
  local text = ("shape=%s, dtype=%s"):format(tostring(x.shape), x.dtype)
    .. (x.device ~= dt.default_device() and ", device=" .. x.device or "")
    .. (x.requires_grad and ", requires_grad" or "")
  return text, x.mesh and ("placements=%s, %s"):format(tostring(x.placements), tostring(x.mesh))
end

---A tensor with its global values. The ranks of its mesh call this together.
---@param x dt.Tensor
---@return string
function pretty.tensor(x)
  local head = x.mesh and "dtensor(" or "tensor("
  local text, margin = head .. values_text(x, #head), "\n" .. (" "):rep(#head)
  for _, part in ipairs { about(x) } do
    local is_tall = text:find "\n" and text:sub(-1) == "]"
    local fits = not is_tall and #text:match "[^\n]*$" + #part + 3 <= terminal.columns()
    text = text .. "," .. (fits and " " or margin) .. part
  end
  return text .. ")"
end

local function brief_tensor(x)
  if not handles.version(x) or x.mesh then return tostring(x) end
  return x:numel() <= MOST_INLINE and x.ndim <= 1 and pretty.tensor(x) or "tensor(" .. about(x) .. ")"
end

local function quote(text)
  local quoted = text:sub(1, MOST_CHARACTERS):gsub('[%c"\\]', function(character)
    return ESCAPES[character] or ("\\%03d"):format(character:byte())
  end)
  return '"' .. quoted .. (#text > MOST_CHARACTERS and ('"... (%d bytes)'):format(#text) or '"')
end

local function function_text(fn)
  local entry, info = require("dtlua.reference").find(fn)[1], debug.getinfo(fn, "S")
  return "function " .. (entry and entry.signature or info.what == "C" and "(built in)"
    or ("at %s:%d"):format(info.short_src, info.linedefined))
end

local show

local function table_text(subject, depth, open)
  if next(subject) == nil then return "{}" end
  if open[subject] then return "<cycle>" end
  if depth > MOST_DEPTH then return "{...}" end
  open[subject] = true
  local parts, count, position, is_list = {}, 0, 1, true
  for key, value in ordered_pairs(subject) do
    count = count + 1
    if count <= MOST_ENTRIES then
      local label = ""
      if rawequal(key, position) then
        position = position + 1
      else
        local is_name = type(key) == "string" and key:find "^[%a_][%w_]*$" and not source.KEYWORDS[key]
        label, is_list = (is_name and key or "[" .. show(key, MOST_DEPTH + 1, open) .. "]") .. " = ", false
      end
      parts[count] = label .. show(value, depth + 1, open)
    end
  end
  open[subject] = nil
  parts[#parts + 1] = count > MOST_ENTRIES and ("... (%d more)"):format(count - MOST_ENTRIES) or nil
  local room, line = terminal.columns() - 2 * depth - 2, table.concat(parts, ", ")
  if #line <= room and not line:find "\n" then return "{" .. line .. "}" end
  local lines = { parts[1] .. "," }
  for i = 2, #parts do
    local joins = is_list and #parts[i] < 24 and #lines[#lines] + #parts[i] + 2 <= room and not lines[#lines]:find "\n"
    lines[#lines + (joins and 0 or 1)] = (joins and lines[#lines] .. " " or "") .. parts[i] .. ","
  end
  return ("{\n" .. table.concat(lines, "\n")):gsub("\n", "\n  ") .. "\n}"
end

function show(value, depth, open)
  local kind = type(value)
  if dt.is_tensor(value) then
    return brief_tensor(value)
  elseif kind == "string" then
    return depth == 1 and value:find "\n" and value:gsub("\n$", "") or quote(value)
  elseif kind == "function" then
    return function_text(value)
  elseif kind == "table" and not rawget(debug.getmetatable(value) or {}, "__tostring") then
    return table_text(value, depth, open)
  end
  return (tostring(value):gsub(": 0x%x+$", ""):gsub(" %(0x%x+%)$", ""))
end

---Never communicates, so a distributed tensor has no values here.
---@param value any
---@return string
function pretty.value(value)
  if dt.is_tensor(value) and handles.version(value) and not value.mesh then
    return pretty.tensor(value)
  end
  return (show(value, 1, {}))
end

return pretty
