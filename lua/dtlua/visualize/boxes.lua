-- A sharding as boxes in proportion, for a terminal. Each piece has a colour; without colour, lines part the boxes.

local grids = require "dtlua.visualize.grid"

local USUAL_WIDTH, USUAL_HEIGHT, MOST_HEIGHT = 40, 6, 20

local function centre(text, width)
  local before = math.floor((width - #text) / 2)
  return (" "):rep(before) .. text .. (" "):rep(width - #text - before)
end

local function measure(grid, columns, wall)
  local margin, least = 0, 0
  for row, range in ipairs(grid.rows) do
    margin = math.max(margin, grid.dims[1] and #grids.label(range) + 1 or 0)
    for column, cell in ipairs(grid.cells[row]) do
      least = math.max(least, #cell.text "" + 2, #grids.label(grid.columns[column]) + 1)
    end
  end
  local room = columns - margin - 1 - wall
  return {
    margin = margin, room = room,
    widths = grids.proportions(grid.columns, grid.dims[2] and USUAL_WIDTH or 0, room, least + wall),
    heights = grids.proportions(grid.rows, grid.dims[1] and USUAL_HEIGHT or 0, MOST_HEIGHT, 1),
  }
end

---One line across a band.
---@param text_of fun(column: integer, width: integer): string
local function across(band, sizes, label, left, wall, right, text_of)
  local parts = {}
  for column = band.first, band.last do
    parts[#parts + 1] = text_of(column, sizes.widths[column] - (wall == "" and 0 or 1))
  end
  return (" "):rep(sizes.margin - #label) .. label .. left .. table.concat(parts, wall) .. right
end

local function draw_band(grid, band, sizes, coloured, lines)
  local wall = coloured and "" or "│"
  local function rule(left, cross, right)
    lines[#lines + 1] = not coloured
      and across(band, sizes, "", left, cross, right, function(_, width) return ("─"):rep(width) end) or nil
  end
  if grid.dims[2] then
    local space = coloured and "" or " "
    lines[#lines + 1] = across(band, sizes, "", space, space, "", function(column, width)
      return centre(grids.label(grid.columns[column]), width)
    end):gsub(" +$", "")
  end
  rule("┌", "┬", "┐")
  for row, height in ipairs(sizes.heights) do
    if row > 1 then rule("├", "┼", "┤") end
    for line = 1, height do
      local middle = line == math.ceil(height / 2)
      local label = middle and grid.dims[1] and grids.label(grid.rows[row]) .. " " or ""
      lines[#lines + 1] = across(band, sizes, label, wall, wall, wall, function(column, width)
        local cell = grid.cells[row][column]
        local text = centre(middle and cell.text "" or "", width)
        return coloured and cell.piece and ("\27[38;5;16;48;5;%dm%s\27[0m"):format(grids.colour(cell.piece), text)
          or text
      end)
    end
  end
  rule("└", "┴", "┘")
end

---@param grid dtlua.visualize.Grid
---@param columns integer of the terminal
---@param coloured boolean
---@return string[] lines
return function(grid, columns, coloured)
  local sizes, lines = measure(grid, columns, coloured and 0 or 1), { grid.caption }
  for _, band in ipairs(grids.bands(sizes.widths, sizes.room)) do
    draw_band(grid, band, sizes, coloured, lines)
  end
  return lines
end
