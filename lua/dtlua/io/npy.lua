-- Loading and saving NumPy's .npy files.

local autograd = require "dtlua.autograd"
local dry_run = require "dtlua.base.dry_run"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local paths = require "dtlua.io.paths"
local target = require "dtlua.tensor.target"

local C = native.C

local npy = {}

--- Loads an array. With `mesh` or `placements`, each rank reads only its piece.
---@param path string
---@param opts? dt.FactoryOptions `dtype` converts
---@return dt.Tensor
function npy.load(path, opts)
  paths.check("npy.load", path)
  local x = handles.make("npy.load", C.dt_npy_read, path, target.parse("npy.load", opts))
  return (autograd.require_if("npy.load", x, opts and opts.requires_grad))
end

--- Saves a tensor's global value. All ranks of its mesh call this, and one writes.
---@param path string used as it is: no ".npy" is added
---@param x dt.Tensor
function npy.save(path, x)
  paths.check("npy.save", path)
  if dry_run.assumes "the file was not written" then return end
  handles.call("npy.save", C.dt_npy_write, path, handles.of("npy.save", x))
end

return npy
