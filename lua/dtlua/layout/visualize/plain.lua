-- A sharding as a table. For a 5x4 tensor placed {Shard(0), Partial("sum")} on a 2x2 mesh:
--
--              Col 0-3
--     -------  -----------------
--     Row 0-2  sum(cpu:0, cpu:1)
--     Row 3-4  sum(cpu:2, cpu:3)

local grids = require "dtlua.layout.visualize.grid"

local WIDTH, GAP = 120, "  "

local function range_label(word, range)
  return ("%s %d-%d"):format(word, range[1], range[2] - 1)
end

---Puts a rule under the heading, and pads all to one width.
local function align(column)
  local width = 0
  for _, text in ipairs(column) do
    width = math.max(width, #text)
  end
  table.insert(column, 2, ("-"):rep(width))
  for i, text in ipairs(column) do
    column[i] = text .. (" "):rep(width - #text) .. GAP
  end
  return column
end

---@param grid dtlua.visualize.Grid
---@return string[] lines
return function(grid)
  local labels, columns, widths = { "" }, {}, {}
  for row, range in ipairs(grid.rows) do
    labels[row + 1] = grid.dims[1] and range_label("Row", range) or "Value"
  end
  align(labels)
  for column, range in ipairs(grid.columns) do
    local texts = { grid.dims[2] and range_label("Col", range) or "Held by" }
    for row, cells in ipairs(grid.cells) do
      texts[row + 1] = cells[column].text(grid.prefix)
    end
    columns[column] = align(texts)
    widths[column] = #texts[1]
  end
  local lines = {}
  for _, band in ipairs(grids.bands(widths, WIDTH - #labels[1] + #GAP)) do
    lines[#lines + 1] = band.first > 1 and "" or nil
    for row, line in ipairs(labels) do
      for column = band.first, band.last do
        line = line .. columns[column][row]
      end
      lines[#lines + 1] = line:gsub(" +$", "")
    end
  end
  return lines
end
