-- Where each parameter lies in a model's files, and reading this rank's piece of it.

local Slot = require "dtlua.nn.slot"
local checks = require "dtlua.base.checks"
local dry_run = require "dtlua.base.dry_run"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local placements = require "dtlua.layout.placements"
local quantize = require "dtlua.nn.quantize"

local OP = "from_pretrained"
local HEADS = {lm_head = true, classifier = true}
local OLD_NAMES = {["LayerNorm.weight"] = "LayerNorm.gamma", ["LayerNorm.bias"] = "LayerNorm.beta"}
local SIDE = quantize.SIDE
local SLICE = 2 ^ 20 -- elements of a matrix that are read at a time, where it need not be whole

local weights = {}

---A parameter's name in the files. For a layer's experts it has a `*`, which stands for the number of each.
---@param family dt.models.Family
---@param name string
---@param prefix? string in place of the family's
---@return string
function weights.stored_name(family, name, prefix)
  local names = family.names or {}
  local layer, rest = name:match("^layers%.(%d+)%.(.*)$")
  rest = rest or name
  local module, field = rest:match("^(.*)(%.[^.]*)$")
  rest = names[rest] or (names[module] or module) .. field
  if HEADS[module] then return rest end
  return (prefix or family.prefix) .. (layer and ("%s.%s.%s"):format(names.layers or "layers", layer, rest) or rest)
end

---Whether the files have this parameter as [in, out], the transpose of a Linear's weight.
---@param family dt.models.Family
---@param name string
---@return boolean
function weights.is_transposed(family, name)
  return family.transposed == true and name:find("_proj%.weight$") ~= nil
end

---The safetensors files of a model.
---@class dtlua.models.Weights
---@field family dt.models.Family
---@field folder string
---@field file dt.SafetensorsFile
---@field has table<string, boolean>
local Weights = {}
Weights.__index = Weights

---@param family dt.models.Family
---@param folder string
---@return dtlua.models.Weights
function weights.open(family, folder)
  local file, has = dt.safetensors.open(folder), {}
  for _, name in ipairs(file:names()) do
    has[name] = true
  end
  return setmetatable({family = family, folder = folder, file = file, has = has}, Weights)
end

---The name under which the files have a parameter, or one of its experts. A base model's names have no prefix.
---@param name string
---@param expert? integer
---@return string?
function Weights:find(name, expert)
  for _, prefix in ipairs {self.family.prefix, ""} do
    local stored = weights.stored_name(self.family, name, prefix):gsub("%*", expert or "*")
    for _, each in ipairs {stored, (stored:gsub("%w+%.%w+$", OLD_NAMES))} do
      if self.has[each] then return each end
    end
  end
end

---Whether the files hold a head of their own, with other values than the embedding. Each rank compares a part.
---@param mesh? dt.Mesh
---@return boolean
function Weights:has_own_head(mesh)
  local head, embedding = self:find("lm_head.weight"), self:find("embed_tokens.weight")
  if not (head and embedding) or dry_run.assumes "the stored head equals the embedding" then return false end
  local shape = self.file:info(head).shape
  if #shape ~= 2 or checks.shape_text(shape) ~= checks.shape_text(self.file:info(embedding).shape) then return true end
  local options = {mesh = mesh and mesh:flatten(), placements = mesh and {dt.Shard(0)}}
  local function is_equal() return dt.equal(self.file:read(head, options), self.file:read(embedding, options)) end
  local step = math.ceil(SLICE / math.max(shape[2], 1))
  for lo = 0, shape[1] - 1, step do
    options.rows = {lo, math.min(lo + step, shape[1])}
    if not dt.scope(is_equal) then return true end
  end
  return false
end

local function transpose_all(list)
  for axis, placement in ipairs(list) do
    local cuts = {sizes = placement.sizes, block = placement.block}
    list[axis] = placement.dim and placements.cut(1 - placement.dim, placement.split_factor, cuts) or placement
  end
  return list
end

local function require_stored(self, name, shape, expert)
  local stored = self:find(name, expert)
  if not stored and name == "embed_tokens.weight" and self.tied then stored = self:find("lm_head.weight") end
  if not stored then
    errors.raise(OP, "the weights in %s have no %s", self.folder,
      (weights.stored_name(self.family, name):gsub("%*", expert or "*")))
  end
  local info = self.file:info(stored --[[@as string]])
  local found, needed = checks.shape_text(info.shape), checks.shape_text(shape)
  if found ~= needed then
    errors.raise(OP, "the weight %s is %s, but config.json makes it %s", stored, found, needed)
  elseif not info.dtype:find("float") then
    errors.raise(OP, "the weight %s is %s, and files of quantized weights are not supported", stored, info.dtype)
  end
  return stored
end

-- The stored name of a parameter, or a list with that of each of its experts.
local function require_all(self, name, shape)
  if #shape ~= 3 then return require_stored(self, name, shape) end
  local stored = {}
  for expert = 0, shape[1] - 1 do
    stored[expert + 1] = require_stored(self, name, {shape[2], shape[3]}, expert)
  end
  return stored
end

local function read_parameter(self, name, parameter)
  local shape, transposed = parameter.shape, weights.is_transposed(self.family, name)
  local options = {dtype = parameter.dtype, mesh = parameter.mesh, placements = parameter.placements}
  if transposed then
    shape, options.placements = {shape[2], shape[1]}, options.placements and transpose_all(options.placements)
  end
  local value = self.file:read(require_all(self, name, shape), options)
  parameter:copy_(transposed and value:transpose(0, 1) or value)
end

-- Quantizes the stored rows from lo to hi into their place, which is along `dim` of the codes.
local function read_slice(self, source, lo, hi)
  local first, last = lo / SIDE, math.ceil(hi / SIDE)
  local codes, scales = source.codes:slice(source.dim, first, last), source.scales:slice(source.dim, first, last)
  local options = quantize.float_layout(codes, scales.ndim - 1) --[[@as dt.SafetensorsReadOptions]]
  options.rows = {lo, hi}
  if source.transposed then options.placements = options.placements and transpose_all(options.placements) end
  local value = self.file:read(source.stored, options)
  value = source.transposed and value:transpose(0, 1) or value
  local new_codes, new_scales = dt.quantize(value, codes.dtype == "int8" and "int8" or "int4")
  codes:copy_(new_codes)
  scales:copy_(new_scales)
end

local function make_blank(parameter)
  local slot = Slot.of(parameter) --[[@as dtlua.nn.Slot]]
  if slot.recipe then slot:replace(slot:make_blank()) end
  return slot.tensor
end

local function read_quantized(self, name, codes, scales)
  local shape, transposed = Slot.of(scales).stands_for.shape, weights.is_transposed(self.family, name)
  shape = transposed and {shape[2], shape[1]} or shape
  local source = {
    stored = require_all(self, name, shape), transposed = transposed, dim = transposed and 1 or #shape - 2,
    codes = make_blank(codes), scales = make_blank(scales),
  }
  local rows, row_size = shape[#shape - 1], shape[#shape] * (#shape == 3 and shape[1] or 1)
  local step = SIDE * math.ceil(SLICE / SIDE / row_size)
  for lo = 0, rows - 1, step do
    dt.scope(read_slice, self, source, lo, math.min(lo + step, rows))
  end
end

---Fills a deferred model's parameters, except for those that are new, and closes the files.
---@param model dt.models.Model
---@param is_new fun(name: string): any
function Weights:load(model, is_new)
  self.tied = model.settings.tied
  local codes -- which come just before their scales
  for name, parameter in model:named_parameters() do
    if name:find("[._]codes$") then
      codes = parameter
    elseif name:find("[._]scales$") then
      read_quantized(self, (name:gsub("%.scales$", ".weight"):gsub("_scales$", "")), codes, parameter)
    elseif not is_new(name) then
      dt.scope(dt.no_grad, read_parameter, self, name, parameter)
    end
  end
  self.file:close()
end

return weights
