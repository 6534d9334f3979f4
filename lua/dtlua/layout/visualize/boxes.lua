-- A sharding as boxes in proportion, for a terminal. Each piece has a colour; without colour, lines part the boxes.

local grids = require "dtlua.layout.visualize.grid"

local USUAL_WIDTH, USUAL_HEIGHT, MOST_HEIGHT, LABEL_WIDTH = 40, 6, 20, 22

local function centre(text, width)
  local before = math.floor((width - #text) / 2)
  return (" "):rep(before) .. text .. (" "):rep(width - #text - before)
end

---A long label goes on several lines, which end at a reduction's end if they can.
---@return string[]
local function label_lines(cell)
  local text, lines = cell.text "", {}
  while #text > LABEL_WIDTH do
    local start = text:sub(1, LABEL_WIDTH + 1)
    local line = start:match "^(.*%),) " or start:match "^(.*[,|]) " or start
    lines[#lines + 1], text = line, text:sub(#line + 1):gsub("^ ", "")
  end
  lines[#lines + 1] = text
  return lines
end

local function measure(grid, columns, wall)
  local margin, least_width, least_height, labels = 0, 0, 1, {}
  for row, range in ipairs(grid.rows) do
    margin, labels[row] = math.max(margin, grid.dims[1] and #grids.label(range) + 1 or 0), {}
    for column, cell in ipairs(grid.cells[row]) do
      labels[row][column] = label_lines(cell)
      for count, line in ipairs(labels[row][column]) do
        least_width = math.max(least_width, #line + 2 + wall, #grids.label(grid.columns[column]) + 1)
        least_height = math.max(least_height, count)
      end
    end
  end
  local room = columns - margin - 1 - wall
  local widths = grids.proportions(grid.columns, USUAL_WIDTH / (grid.dims[2] and 1 or 3), room, least_width)
  local bands = grids.bands(widths, room)
  local height = grid.dims[1] and USUAL_HEIGHT / math.max(#bands, 1) or 0
  return {
    margin = margin, labels = labels, widths = widths, bands = bands,
    heights = grids.proportions(grid.rows, height, MOST_HEIGHT, least_height),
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
        local cell, texts = grid.cells[row][column], sizes.labels[row][column]
        local text = centre(texts[line - math.floor((height - #texts) / 2)] or "", width)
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
  for _, band in ipairs(sizes.bands) do
    draw_band(grid, band, sizes, coloured, lines)
  end
  return lines
end
