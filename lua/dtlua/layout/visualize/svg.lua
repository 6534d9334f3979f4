-- A sharding as an SVG picture, with the boxes and colours that a terminal gets.

local grids = require "dtlua.layout.visualize.grid"

local CHARACTER, LINE, PADDING = 8, 22, 16 -- pixels, for 13-pixel monospace type
local USUAL_WIDTH, MOST_WIDTH, USUAL_HEIGHT, MOST_HEIGHT = 440, 960, 220, 640
local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;" }

local function text_at(x, y, anchor, text, style)
  return ('<text x="%g" y="%g" text-anchor="%s"%s>%s</text>')
    :format(x, y + 4.5, anchor, style or "", (text:gsub("[&<>]", ENTITIES):gsub("%c", " ")))
end

local function measure(grid)
  local margin, least = 0, 0
  for row, range in ipairs(grid.rows) do
    margin = math.max(margin, grid.dims[1] and #grids.label(range) + 1 or 0)
    for column, cell in ipairs(grid.cells[row]) do
      least = math.max(least, #cell.text(grid.prefix), #grids.label(grid.columns[column]))
    end
  end
  return PADDING + CHARACTER * margin,
    grids.proportions(grid.columns, USUAL_WIDTH / (grid.dims[2] and 1 or 3), MOST_WIDTH, CHARACTER * (least + 2)),
    grids.proportions(grid.rows, grid.dims[1] and USUAL_HEIGHT or 0, MOST_HEIGHT, LINE)
end

local BOX = '<rect x="%d" y="%d" width="%d" height="%d" rx="4" fill="%s" stroke="#fff" stroke-width="2"/>'
local GREY = ' fill="#57606a"'

---@return number right
---@return number bottom
local function draw_band(grid, band, left, top, widths, heights, parts)
  local x, y = left, top
  for column = band.first, band.last do
    local width = widths[column]
    y = top
    if grid.dims[2] then
      parts[#parts + 1] = text_at(x + width / 2, y + LINE / 2, "middle", grids.label(grid.columns[column]), GREY)
      y = y + LINE
    end
    for row, height in ipairs(heights) do
      local cell = grid.cells[row][column]
      if column == band.first and grid.dims[1] then
        parts[#parts + 1] = text_at(left - CHARACTER, y + height / 2, "end", grids.label(grid.rows[row]), GREY)
      end
      parts[#parts + 1] = BOX:format(x, y, width, height, cell.piece and select(2, grids.colour(cell.piece)) or "#fff")
      parts[#parts + 1] = text_at(x + width / 2, y + height / 2, "middle", cell.text(grid.prefix))
      y = y + height
    end
    x = x + width
  end
  return x, y
end

---@param grid dtlua.visualize.Grid
---@param header? string
---@return string
return function(grid, header)
  local parts, right, y = {}, 0, PADDING
  local function write(text, style)
    parts[#parts + 1] = text_at(PADDING, y + LINE / 2, "start", text, style)
    right, y = math.max(right, PADDING + CHARACTER * #text), y + LINE
  end
  for line in (header or ""):gmatch "[^\n]+" do
    write(line, ' font-weight="bold"')
  end
  write(grid.caption)
  local left, widths, heights = measure(grid)
  for _, band in ipairs(grids.bands(widths, MOST_WIDTH)) do
    local x, bottom = draw_band(grid, band, left, y + 4, widths, heights, parts)
    right, y = math.max(right, x), bottom + 4
  end
  for _, note in ipairs(grid.notes) do
    write(note, GREY)
  end
  local width, height = right + PADDING, y + PADDING
  return ([[
<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %d %d"
 font-family="ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace" font-size="13" fill="#1f2328">
<rect width="%d" height="%d" rx="8" fill="#fff"/>
%s
</svg>
]]):format(width, height, width, height, width, height, table.concat(parts, "\n"))
end
