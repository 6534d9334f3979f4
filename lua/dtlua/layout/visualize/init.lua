-- Pictures of which ranks hold which parts of a tensor. They need only its metadata, so they never communicate.

local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local grids = require "dtlua.layout.visualize.grid"
local plain = require "dtlua.layout.visualize.plain"
local terminal = require "dtlua.base.terminal"

local visualize = {
  ---@type string? so that the REPL does not show a picture twice
  last_shown = nil,
}

---@class dt.ShardingOptions
---@field dims? integer[] those to draw as rows and as columns; by default the first two that are cut, else the last
---@field header? string a line to put above the picture

---@class dt.VisualizeOptions: dt.ShardingOptions
---@field svg? string a file to write the picture to as well

local function default_dims(x)
  local chosen, dims = {}, {}
  for _, placement in ipairs(x.placements) do
    if placement.dim then chosen[placement.dim] = true end
  end
  for dim = 0, x.ndim - 1 do
    dims[#dims + 1] = #dims < 2 and chosen[dim] and dim or nil
  end
  for dim = x.ndim - 1, 0, -1 do
    dims[#dims + 1] = #dims < 2 and not chosen[dim] and dim or nil
  end
  table.sort(dims)
  return dims
end

local function check_dims(op, x, given)
  local count, dims = checks.list(op, "dims", given), {}
  if count < 1 or count > 2 then
    errors.raise(op, "dims must list one or two dims, not %d", count)
  end
  for i, dim in ipairs(given) do
    if checks.integer(op, "an entry of dims", dim) < -x.ndim or dim >= x.ndim then
      errors.raise(op, "a %d-D tensor has no dim %d", x.ndim, dim)
    end
    dims[i] = dim % x.ndim
  end
  if dims[1] == dims[2] then
    errors.raise(op, "dims lists dim %d twice", dims[1])
  end
  return dims
end

---@return dtlua.visualize.Grid
---@return dt.VisualizeOptions
local function prepare(op, x, options, allowed)
  options = checks.options(op, options, allowed)
  for _, name in ipairs { "header", "svg" } do
    if options[name] ~= nil and type(options[name]) ~= "string" then
      errors.raise(op, "%s must be a string, not %s", name, checks.describe(options[name]))
    end
  end
  if not dt.is_tensor(x) then
    errors.raise(op, "needs a distributed tensor, not %s", checks.describe(x))
  elseif not dt.is_dtensor(x) then
    errors.raise(op, "a plain tensor has no sharding; spread it with dt.distribute_tensor")
  end
  return grids.make(x, options.dims == nil and default_dims(x) or check_dims(op, x, options.dims)), options
end

local function compose(lines, grid, header)
  for _, note in ipairs(grid.notes) do
    lines[#lines + 1] = note
  end
  return (header and header ~= "" and header .. "\n" or "") .. table.concat(lines, "\n")
end

local function draw(grid, header, as_boxes)
  local lines = as_boxes and require "dtlua.layout.visualize.boxes"(grid, terminal.columns(), terminal.has_colour())
  return compose(lines or plain(grid), grid, header)
end

local function write_svg(path, text)
  local file, problem = io.open(path, "wb")
  if file then
    local _, write_problem = file:write(text)
    problem = select(2, file:close()) or write_problem
  end
  if problem then
    errors.raise("visualize_sharding", "cannot write the SVG: %s", file and path .. ": " .. problem or problem)
  end
end

---A plain table of which ranks hold which rows and columns. Its ranges include both ends.
---Any rank may call this alone, even one outside the mesh.
---@param x dt.Tensor a distributed tensor
---@param options? dt.ShardingOptions
---@return string
function visualize.format_sharding(x, options)
  local grid, checked = prepare("format_sharding", x, options, { "dims", "header" })
  return draw(grid, checked.header, false)
end

---Shows which ranks hold which parts of a tensor: as boxes in proportion on a terminal, and otherwise as a table.
---The first rank of the tensor's mesh prints, and writes the SVG. Nothing is communicated.
---@param x dt.Tensor a distributed tensor
---@param options? dt.VisualizeOptions
---@return string table on every rank, as `format_sharding` gives it
function visualize.visualize_sharding(x, options)
  local grid, checked = prepare("visualize_sharding", x, options, { "dims", "header", "svg" })
  if dt.rank() == x.mesh.ranks[1] then
    if checked.svg then write_svg(checked.svg, require "dtlua.layout.visualize.svg"(grid, checked.header)) end
    io.write(draw(grid, checked.header, io.output() == io.stdout and terminal.is_present()) .. "\n")
    io.flush()
  end
  visualize.last_shown = draw(grid, checked.header, false)
  return visualize.last_shown
end

---What `visualize_sharding` would print, for the REPL.
---@param op string
---@param x any
---@return string
function visualize.for_terminal(op, x)
  return draw(prepare(op, x, nil, {}), nil, terminal.is_present())
end

return visualize
