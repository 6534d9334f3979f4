-- Draws a table of which ranks hold which parts of a 1-D or 2-D tensor, from its metadata alone.
--
-- A 5x4 tensor placed {Shard(0), Partial("sum")} on a 2x2 mesh:
--
--              Col 0-3
--     -------  -----------------
--     Row 0-2  sum(cpu:0, cpu:1)
--     Row 3-4  sum(cpu:2, cpu:3)

local checks = require "dtlua.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.errors"

local visualize = {}

---A rank of the mesh, and what it holds.
---@class dt.Holder
---@field label string such as "cpu:3"
---@field coordinate integer[]
---@field rows integer[][] half-open ranges, none of them empty
---@field columns integer[][] likewise; a 1-D tensor counts as one column

local function without_empty(ranges)
  local kept = {}
  for _, range in ipairs(ranges) do
    if range[1] < range[2] then kept[#kept + 1] = range end
  end
  return kept
end

---@return dt.Holder[] holders in the mesh's order
local function holders_of(x)
  local mesh, holders = x.mesh, {}
  for position, rank in ipairs(mesh.ranks) do
    local coordinate, rest = {}, position - 1
    for axis = mesh.ndim, 1, -1 do
      coordinate[axis] = rest % mesh.shape[axis]
      rest = math.floor(rest / mesh.shape[axis])
    end
    local ranges = x:local_ranges(rank)
    holders[position] = {
      label = mesh.device .. ":" .. rank,
      coordinate = coordinate,
      rows = without_empty(ranges[1]),
      columns = without_empty(ranges[2] or {{0, 1}}),
    }
  end
  return holders
end

---The axes along which ranks hold the same elements: those with copies first, then those with terms.
---@return {axis: integer, reduction: string?}[]
local function sharing_axes(placements)
  local axes = {}
  for axis, placement in ipairs(placements) do
    if placement == dt.Replicate() then axes[#axes + 1] = {axis = axis} end
  end
  for axis, placement in ipairs(placements) do
    local reduction = tostring(placement):match("^Partial%((%a+)%)$")
    if reduction then axes[#axes + 1] = {axis = axis, reduction = reduction} end
  end
  return axes
end

---Names the holders of one cell. Commas separate copies, and the terms of a copy sit inside their reduction.
---@param holders dt.Holder[]
---@param depth integer the first of `axes` that has not been taken apart yet
---@return string
local function cell_text(holders, axes, depth)
  local sharing = axes[depth]
  if not sharing then return holders[1].label end
  local groups = {}
  for _, holder in ipairs(holders) do
    local index = holder.coordinate[sharing.axis] + 1
    groups[index] = groups[index] or {}
    table.insert(groups[index], holder)
  end
  local parts = {}
  for index, group in ipairs(groups) do
    parts[index] = cell_text(group, axes, depth + 1)
  end
  local text = table.concat(parts, ", ")
  return sharing.reduction and ("%s(%s)"):format(sharing.reduction, text) or text
end

---The distinct ranges of one dim, in order. Two ranks' ranges are either equal or disjoint.
---@param side "rows"|"columns"
local function distinct_ranges(holders, side)
  local seen, ranges = {}, {}
  for _, holder in ipairs(holders) do
    for _, range in ipairs(holder[side]) do
      if not seen[range[1]] then
        seen[range[1]] = true
        ranges[#ranges + 1] = range
      end
    end
  end
  table.sort(ranges, function(a, b) return a[1] < b[1] end)
  return ranges
end

local function range_label(word, range)
  return ("%s %d-%d"):format(word, range[1], range[2] - 1)
end

---@return string[][] grid the headings, then a line of cells per range of rows
local function grid_of(x, holders)
  local cells = {} -- by first row, then by first column
  for _, holder in ipairs(holders) do
    for _, rows in ipairs(holder.rows) do
      local line = cells[rows[1]] or {}
      cells[rows[1]] = line
      for _, columns in ipairs(holder.columns) do
        line[columns[1]] = line[columns[1]] or {}
        table.insert(line[columns[1]], holder)
      end
    end
  end

  local axes, column_ranges = sharing_axes(x.placements), distinct_ranges(holders, "columns")
  local grid = {{""}}
  for _, columns in ipairs(column_ranges) do
    table.insert(grid[1], x.ndim == 1 and "Held by" or range_label("Col", columns))
  end
  for _, rows in ipairs(distinct_ranges(holders, "rows")) do
    local line = {range_label("Row", rows)}
    for _, columns in ipairs(column_ranges) do
      line[#line + 1] = cell_text(cells[rows[1]][columns[1]], axes, 1)
    end
    grid[#grid + 1] = line
  end
  return grid
end

---Pads the cells into columns, with a rule under the headings.
---@param grid string[][]
---@return string[] lines
local function align(grid)
  local rule = {}
  for _, line in ipairs(grid) do
    for column, cell in ipairs(line) do
      if #cell >= #(rule[column] or "") then rule[column] = ("-"):rep(#cell) end
    end
  end
  local lines = {}
  for index, line in ipairs(grid) do
    local padded = {}
    for column, cell in ipairs(line) do
      padded[column] = column < #line and cell .. (" "):rep(#rule[column] - #cell) or cell
    end
    lines[index] = table.concat(padded, "  ")
  end
  table.insert(lines, 2, table.concat(rule, "  "))
  return lines
end

local function format(op_name, x, opts)
  local header = checks.options(op_name, opts, {"header"}).header
  if header ~= nil and type(header) ~= "string" then
    errors.raise(op_name, "header must be a string, not %s", checks.describe(header))
  end
  if not dt.is_tensor(x) then
    errors.raise(op_name, "needs a distributed tensor, not %s", checks.describe(x))
  elseif not dt.is_dtensor(x) then
    errors.raise(op_name, "a plain tensor has no sharding; spread it with dt.distribute_tensor")
  elseif x.ndim ~= 1 and x.ndim ~= 2 then
    errors.raise(op_name, "draws 1-D and 2-D tensors, and this one is %d-D; see x:local_ranges(rank)", x.ndim)
  end

  local holders, idle = {}, {}
  for _, holder in ipairs(holders_of(x)) do
    if #holder.rows > 0 and #holder.columns > 0 then
      holders[#holders + 1] = holder
    else
      idle[#idle + 1] = holder.label
    end
  end
  local lines = #holders > 0 and align(grid_of(x, holders)) or {}
  if #idle > 0 then lines[#lines + 1] = "Empty on " .. table.concat(idle, ", ") end
  if header and header ~= "" then table.insert(lines, 1, header) end
  return table.concat(lines, "\n")
end

---The table of which ranks hold which rows and columns. Its ranges include both ends.
---Any rank may call this alone, even one outside the mesh.
---@param x dt.Tensor a distributed tensor of one or two dims
---@param opts? {header: string?} `header` is a line to put above the table
---@return string
function visualize.format_sharding(x, opts)
  return (format("format_sharding", x, opts))
end

---Prints `format_sharding(x)` on the first rank of the tensor's mesh, and returns it on every rank.
---@param x dt.Tensor a distributed tensor of one or two dims
---@param opts? {header: string?} `header` is a line to put above the table
---@return string
function visualize.visualize_sharding(x, opts)
  local text = format("visualize_sharding", x, opts)
  if dt.rank() == x.mesh.ranks[1] then
    io.write(text .. "\n")
    io.flush()
  end
  return text
end

return visualize
