-- LoRA: training a low-rank change to each of a frozen model's matrices (Hu and others, 2021).

local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local quantize = require "dtlua.nn.quantize"
local nn = dt.nn

---@class dt.models.LoraOptions
---@field rank integer
---@field alpha? number the change is multiplied by alpha / rank; by default twice the rank
---@field dropout? number on the input of the change
---@field target_modules? string[] the last parts of layers' names in the model's files; by default all in the blocks

local OP = "lora"

local lora = {}

local LoraLinear = nn.Linear:extend("LoraLinear")
quantize.CLASSES[LoraLinear] = true

function LoraLinear:init(base, settings)
  self.in_features, self.out_features = base.in_features, base.out_features
  self.weight, self.bias = base.weight, base.bias
  self.scaling, self.dropout = settings.alpha / settings.rank, settings.dropout
  self.lora_A = nn.Linear(base.in_features, settings.rank, {bias = false})
  self.lora_B = nn.Linear(settings.rank, base.out_features, {bias = false})
  self.lora_B.weight:zero_()
end

function LoraLinear:forward(x)
  local dropped = self.training and self.dropout > 0 and dt.dropout(x, self.dropout) or x
  return nn.Linear.forward(self, x) + self.lora_B(self.lora_A(dropped) * self.scaling)
end

---The weight that does alone what a layer and its change do together.
---@param layer dtlua.nn.Module
---@return dt.Tensor
function lora.merged_weight(layer)
  local weight = layer.weight
  local dtype = weight.dtype == "float64" and "float64" or "float32"
  local change = layer.lora_B.weight:to(dtype):matmul(layer.lora_A.weight:to(dtype) * layer.scaling)
  return weight:to(dtype) + change
end

local function read_options(options)
  options = checks.options(OP, checks.typed(OP, "the option", options, "table"),
    {"rank", "alpha", "dropout", "target_modules"})
  local rank = checks.integer(OP, "rank", options.rank)
  local alpha = checks.typed(OP, "alpha", options.alpha, "number", 2 * rank)
  local dropout = checks.typed(OP, "dropout", options.dropout, "number", 0)
  if rank < 1 then
    errors.raise(OP, "rank must be at least 1, got %d", rank)
  elseif not (alpha > 0 and alpha < math.huge) then
    errors.raise(OP, "alpha must be a positive number, got %s", alpha)
  elseif not (dropout >= 0 and dropout < 1) then
    errors.raise(OP, "dropout must be from 0 to below 1, got %s", dropout)
  end
  return {rank = rank, alpha = alpha, dropout = dropout, layers = {}}, options.target_modules
end

-- The Linear layers of the blocks, but for routers.
local function list_layers(model, stored_name)
  local layers, modules = {}, {}
  for name, module in model:named_modules() do
    modules[name] = module
    local parent, field = name:match("^(layers%..*)%.(.-_proj)$")
    if parent then
      local stored = stored_name(name .. ".weight"):sub(1, -#".weight" - 1)
      layers[#layers + 1] = {name = name, stored = stored, parent = modules[parent], field = field}
    end
  end
  return layers
end

local function choose(layers, targets)
  local chosen, names = {}, {}
  for position = 1, checks.list(OP, "target_modules", targets) do
    local ending, found = "." .. checks.typed(OP, "a target", targets[position], "string"), false
    for i, layer in ipairs(layers) do
      names[i] = layer.stored:match("[^.]*$")
      if ("." .. layer.stored):sub(-#ending) == ending then chosen[layer], found = true, true end
    end
    if not found then
      errors.raise(OP, 'no layer of the blocks is called "%s"%s', ending:sub(2), errors.suggest(ending:sub(2), names))
    end
  end
  if #targets == 0 then errors.raise(OP, "target_modules is empty") end
  return chosen
end

---Freezes a new model, but for a classifier, and gives its layers their changes. `model.lora` then describes those.
---@param model dt.models.Model
---@param options dt.models.LoraOptions
---@param stored_name fun(name: string): string
function lora.add(model, options, stored_name)
  local settings, targets = read_options(options)
  local layers = list_layers(model, stored_name)
  local chosen = targets ~= nil and choose(layers, targets)
  model:requires_grad_(false)
  if model.classifier then model.classifier:requires_grad_() end
  for _, layer in ipairs(layers) do
    if not chosen or chosen[layer] then
      layer.parent[layer.field] = LoraLinear(layer.parent[layer.field], settings)
      settings.layers[#settings.layers + 1] = {name = layer.name, stored = layer.stored}
    end
  end
  model.lora = settings
end

return lora
