-- How the dims of local_map's arguments are cut. A dim of the same length that is cut on the same axes is cut at the
-- same places, in another argument or in a result, so that their pieces go together.

local layouts = require "dtlua.layout.layouts"
local native = require "dtlua.base.native"
local placements = require "dtlua.layout.placements"

---@class dtlua.KnownCuts
---@field mesh dt.Mesh
---@field dims {x: dt.Tensor, dim: integer, axes: string}[] the cut dims of the arguments
local KnownCuts = {}
KnownCuts.__index = KnownCuts

---@param mesh dt.Mesh
---@return dtlua.KnownCuts
function KnownCuts.new(mesh)
  return setmetatable({mesh = mesh, dims = {}}, KnownCuts)
end

local function cuts(placement, dim, ndim)
  return placement.dim == dim or placement.dim == dim - ndim
end

---@return string axes that cut a dim, with their split factors
---@return integer pieces that they make
---@return string sizes that they list
local function axes_of(mesh, layout, dim, ndim)
  local axes, pieces, sizes = "", 1, ""
  for axis, placement in ipairs(layout) do
    if cuts(placement, dim, ndim) then
      axes, pieces = ("%s%d/%d,"):format(axes, axis, placement.split_factor or 1), pieces * mesh.shape[axis]
      sizes = placement.sizes and ("%s%s;"):format(sizes, table.concat(placement.sizes, ",")) or sizes
    end
  end
  return axes, pieces, sizes
end

---The shape of this rank's piece or, outside the mesh, of the first rank's.
---@param x dt.Tensor
---@return integer[]
function KnownCuts.piece_shape(x)
  local shape = {}
  for d, ranges in ipairs(layouts.local_ranges(x, x.mesh:coordinate() and native.C.dt_rank() or x.mesh.ranks[1])) do
    shape[d] = 0
    for _, range in ipairs(ranges) do
      shape[d] = shape[d] + range[2] - range[1]
    end
  end
  return shape
end

---@param x dt.Tensor
function KnownCuts:add(x)
  local layout = x.placements
  for dim = 0, x.ndim - 1 do
    local axes = axes_of(self.mesh, layout, dim, x.ndim)
    if axes ~= "" then self.dims[#self.dims + 1] = {x = x, dim = dim, axes = axes} end
  end
end

local function find(self, axes, length, shape_of)
  for _, known in ipairs(self.dims) do
    if known.axes == axes and shape_of(known.x)[known.dim + 1] == length then return known end
  end
end

local function global_shape_of(x) return x.shape end

---A layout for this shape, with the sizes of the known dims.
---@param layout dt.Placement[]
---@param shape integer[]
---@param replace? boolean whether sizes that the layout has give way too
---@return dt.Placement[]
function KnownCuts:follow(layout, shape, replace)
  local followed = {unpack(layout)}
  for dim = 0, #shape - 1 do
    local known = find(self, axes_of(self.mesh, layout, dim, #shape), shape[dim + 1], global_shape_of)
    for axis, model in ipairs(known and known.x.placements or {}) do
      if known and model.dim == known.dim and (replace or layout[axis] == placements.even(layout[axis])) then
        followed[axis] = placements.cut(dim, model.split_factor, model.sizes and {sizes = model.sizes})
      end
    end
  end
  return followed
end

---The global shape of a piece, where the ranks cannot be asked. A dim whose piece is as long as that of a known dim is
---as long as that dim. Any other is taken to be even.
---@param layout dt.Placement[]
---@param piece integer[]
---@return integer[]? shape nil if the layout lists other sizes, which then tell the shape
function KnownCuts:guess_shape(layout, piece)
  local shape = {}
  for d, length in ipairs(piece) do
    local axes, pieces, sizes = axes_of(self.mesh, layout, d - 1, #piece)
    local known = find(self, axes, length, KnownCuts.piece_shape)
    local known_sizes = known and select(3, axes_of(self.mesh, known.x.placements, known.dim, known.x.ndim))
    if sizes ~= "" and sizes ~= known_sizes then return nil end
    shape[d] = known and known.x:size(known.dim) or length * pieces
  end
  return shape
end

return KnownCuts
