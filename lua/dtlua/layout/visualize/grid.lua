-- Works out which ranks hold which parts of two dims of a tensor, from its metadata alone.

local MOST_RANGES = 128 -- of one dim; beyond this, only the first and the last few are drawn
local EDGE_RANGES = 12
local LEAST_RUN, LONG_TEXT = 5, 80

local grids = {}

---@class dtlua.visualize.Holder
---@field rank integer
---@field coordinate integer[]
---@field piece integer the same for ranks that hold the same elements, from 0
---@field rows integer[][] half-open ranges, none of them empty
---@field columns integer[][]

---A half-open range, or the gap that stands for those left out.
---@alias dtlua.visualize.Range {[1]: integer, [2]: integer, gap: boolean?}

---@class dtlua.visualize.Grid
---@field dims integer[] that of the rows and that of the columns, as far as the tensor has them
---@field rows dtlua.visualize.Range[]
---@field columns dtlua.visualize.Range[]
---@field cells {piece: integer?, text: fun(prefix: string): string}[][] by row and column
---@field prefix string such as "cpu:"
---@field notes string[]
---@field caption string

local function without_empty(ranges)
  local kept = {}
  for _, range in ipairs(ranges) do
    if range[1] < range[2] then kept[#kept + 1] = range end
  end
  return kept
end

---Long even runs are shortened, as in "0-7" and "0, 8, .., 56".
---@param ranks integer[]
---@param prefix string
local function list_ranks(ranks, prefix, separator)
  local parts, first = {}, 1
  while ranks[first] do
    local last, step = first, (ranks[first + 1] or 0) - ranks[first]
    while ranks[last + 1] and ranks[last + 1] - ranks[last] == step do
      last = last + 1
    end
    if last - first + 1 < LEAST_RUN then
      parts[#parts + 1], last = prefix .. ranks[first], first
    elseif step == 1 and separator == ", " then
      parts[#parts + 1] = ("%s%d-%d"):format(prefix, ranks[first], ranks[last])
    else
      parts[#parts + 1] = prefix .. table.concat({ ranks[first], ranks[first + 1], "..", ranks[last] }, separator)
    end
    first = last + 1
  end
  return table.concat(parts, separator)
end

---@return dtlua.visualize.Holder[] holders in the mesh's order
---@return integer[] idle the ranks that hold nothing
local function holders_of(x, dims)
  local mesh, placements, holders, idle, pieces, count = x.mesh, x.placements, {}, {}, {}, 0
  for position, rank in ipairs(mesh.ranks) do
    local coordinate, rest, key = {}, position - 1, ""
    for axis = mesh.ndim, 1, -1 do
      coordinate[axis], rest = rest % mesh.shape[axis], math.floor(rest / mesh.shape[axis])
      key = placements[axis].dim and key .. " " .. coordinate[axis] or key
    end
    local ranges, is_empty = x:local_ranges(rank), false
    for d in ipairs(ranges) do
      ranges[d] = without_empty(ranges[d])
      is_empty = is_empty or #ranges[d] == 0
    end
    if is_empty then
      idle[#idle + 1] = rank
    else
      pieces[key], count = pieces[key] or count, count + (pieces[key] and 0 or 1)
      holders[#holders + 1] = {
        rank = rank, coordinate = coordinate, piece = pieces[key],
        rows = dims[1] and ranges[dims[1] + 1] or { { 0, 1 } },
        columns = dims[2] and ranges[dims[2] + 1] or { { 0, 1 } },
      }
    end
  end
  return holders, idle
end

---The axes along which ranks share a cell: those that cut a dim that is not drawn, then copies, then terms.
---@return {axis: integer, hidden_dim: integer?, reduction: string?}[]
local function sharing_axes(placements, dims)
  local axes = {}
  for axis, placement in ipairs(placements) do
    if placement.dim and placement.dim ~= dims[1] and placement.dim ~= dims[2] then
      axes[#axes + 1] = { axis = axis, hidden_dim = placement.dim }
    end
  end
  for _, kind in ipairs { "Replicate", "Partial" } do
    for axis, placement in ipairs(placements) do
      if placement.kind == kind then axes[#axes + 1] = { axis = axis, reduction = placement.op } end
    end
  end
  return axes
end

local function are_alike(one, other)
  return other and not one.hidden_dim == not other.hidden_dim and one.reduction == other.reduction
end

---Names the holders of one cell. Commas separate copies, the terms of a copy sit inside their reduction, and bars
---separate the pieces of a dim that is not drawn.
---@param holders dtlua.visualize.Holder[]
---@param depth integer the first of `axes` that has not been taken apart yet
---@return string
local function cell_text(holders, axes, depth, prefix)
  local sharing, last = axes[depth], depth
  if not sharing then return prefix .. holders[1].rank end
  while are_alike(sharing, axes[last + 1]) do
    last = last + 1
  end
  local groups, by_key, ranks = {}, {}, {}
  for i, holder in ipairs(holders) do
    local key = ""
    for level = depth, last do
      key = key .. " " .. holder.coordinate[axes[level].axis]
    end
    groups[#groups + 1] = not by_key[key] and {} or nil
    by_key[key], ranks[i] = by_key[key] or groups[#groups], holder.rank
    table.insert(by_key[key], holder)
  end
  local separator, parts = sharing.hidden_dim and " | " or ", ", {}
  for i, group in ipairs(last < #axes and groups or {}) do
    parts[i] = cell_text(group, axes, last + 1, prefix)
  end
  if #parts > 3 and #table.concat(parts) > LONG_TEXT then parts = { parts[1], parts[2], "..", parts[#parts] } end
  local text = last < #axes and table.concat(parts, separator) or list_ranks(ranks, prefix, separator)
  return sharing.reduction and ("%s(%s)"):format(sharing.reduction, text) or text
end

---The distinct ranges of one dim, in order. Two ranks' ranges are either equal or disjoint.
---@param side "rows"|"columns"
---@return dtlua.visualize.Range[]
---@return table<integer, integer> positions by the start of a range
local function distinct_ranges(holders, side)
  local seen, ranges = {}, {}
  for _, holder in ipairs(holders) do
    for _, range in ipairs(holder[side]) do
      ranges[#ranges + 1], seen[range[1]] = not seen[range[1]] and range or nil, true
    end
  end
  table.sort(ranges, function(a, b) return a[1] < b[1] end)
  if #ranges > MOST_RANGES then
    local all, tail = ranges, #ranges - EDGE_RANGES
    ranges = { unpack(all, 1, EDGE_RANGES) }
    ranges[EDGE_RANGES + 1] = { all[EDGE_RANGES][2], all[tail][2], gap = true }
    for i = 1, EDGE_RANGES do
      ranges[EDGE_RANGES + 1 + i] = all[tail + i]
    end
  end
  local positions = {}
  for i, range in ipairs(ranges) do
    positions[range[1]] = not range.gap and i or nil
  end
  return ranges, positions
end

local function positions_of(ranges, positions)
  local list = {}
  for _, range in ipairs(ranges) do
    list[#list + 1] = positions[range[1]]
  end
  return list
end

local function notes_of(x, dims, axes, idle, prefix)
  local notes, hidden, seen = {}, {}, {}
  for _, axis in ipairs(axes) do
    if axis.hidden_dim and not seen[axis.hidden_dim] then
      hidden[#hidden + 1], seen[axis.hidden_dim] = axis.hidden_dim, true
    end
  end
  if x.ndim > #dims or (dims[1] or 0) ~= 0 then
    notes[1] = ("Rows are dim %d"):format(dims[1]) .. (dims[2] and (" and columns dim %d"):format(dims[2]) or "")
      .. (#hidden > 0 and ("; | separates the pieces of dim%s "):format(#hidden > 1 and "s" or "") or "")
      .. table.concat(hidden, " and ")
  end
  notes[#notes + 1] = #idle > 0 and "Empty on " .. list_ranks(idle, prefix, ", ") or nil
  return notes
end

---@param x dt.Tensor
---@param dims integer[] at most two, counted from 0
---@return dtlua.visualize.Grid
function grids.make(x, dims)
  local holders, idle = holders_of(x, dims)
  local axes, prefix = sharing_axes(x.placements, dims), x.mesh.device .. ":"
  local rows, row_positions = distinct_ranges(holders, "rows")
  local columns, column_positions = distinct_ranges(holders, "columns")
  local cells = {}
  for row in ipairs(rows) do
    cells[row] = {}
    for column in ipairs(columns) do
      local cell = {}
      function cell.text(before) return cell[1] and cell_text(cell, axes, 1, before) or "..." end
      cells[row][column] = cell
    end
  end
  for _, holder in ipairs(holders) do
    local its_columns = positions_of(holder.columns, column_positions)
    for _, row in ipairs(positions_of(holder.rows, row_positions)) do
      for _, column in ipairs(its_columns) do
        local cell = cells[row][column]
        cell[#cell + 1], cell.piece = holder, cell.piece or holder.piece
      end
    end
  end
  return {
    dims = dims, rows = rows, columns = columns, cells = cells, prefix = prefix,
    notes = notes_of(x, dims, axes, idle, prefix),
    caption = ("%s as %s on %s"):format(tostring(x.shape), tostring(x.placements), tostring(x.mesh)),
  }
end

---Both ends are included.
---@param range dtlua.visualize.Range
---@return string
function grids.label(range)
  return range[2] - range[1] == 1 and ("%d"):format(range[1]) or ("%d-%d"):format(range[1], range[2] - 1)
end

---Sizes in proportion to the ranges. Equal ranges get equal sizes, and a gap only the least.
---@param ranges dtlua.visualize.Range[]
---@param usual number the total to aim for
---@param most number the total to allow, so that the smallest range can have `least` in proportion
---@param least number
---@return integer[]
function grids.proportions(ranges, usual, most, least)
  if #ranges == 0 then return {} end
  local total, smallest, unit, sizes = 0, math.huge, 0, {}
  for _, range in ipairs(ranges) do
    local size = range.gap and 0 or range[2] - range[1]
    total, smallest = total + size, size > 0 and math.min(smallest, size) or smallest
    while size > 0 do
      unit, size = size, unit % size
    end
  end
  -- If it fits, the greatest common divisor gets a whole size, and the proportions are exact.
  local scale = math.min(math.max(usual / total, least / smallest), most / total)
  if total <= most * unit then
    scale = math.min(math.ceil(scale * unit - 1e-9), math.floor(most * unit / total)) / unit
  end
  for i, range in ipairs(ranges) do
    sizes[i] = math.max(least, range.gap and 0 or math.floor(scale * (range[2] - range[1]) + 1e-9))
  end
  return sizes
end

---Cuts the columns into bands that each fit a width.
---@param widths integer[]
---@param room integer
---@return {first: integer, last: integer}[]
function grids.bands(widths, room)
  local bands, used = {}, math.huge
  for column, width in ipairs(widths) do
    if used + width > room then bands[#bands + 1], used = { first = column }, 0 end
    bands[#bands].last, used = column, used + width
  end
  return bands
end

-- Light colours of the 256 that terminals share, for black text. Their number is prime, so that the pieces in a
-- column of a grid differ too.
local PALETTE = { 153, 223, 151, 218, 183, 229, 116, 216, 147, 187, 181 }
local LEVELS = { [0] = 0, 95, 135, 175, 215, 255 }

---@param piece integer
---@return integer terminal_colour
---@return string rgb as "#rrggbb"
function grids.colour(piece)
  local colour = PALETTE[piece % #PALETTE + 1]
  local cube = colour - 16
  return colour, ("#%02x%02x%02x"):format(LEVELS[math.floor(cube / 36)], LEVELS[math.floor(cube / 6) % 6],
    LEVELS[cube % 6])
end

return grids
