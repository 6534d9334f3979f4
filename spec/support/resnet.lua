-- Compares the ResNet of the examples with what spec/fixtures/resnet/record.py has recorded from transformers.

local dt = require "dtlua"

local ROOT = debug.getinfo(1, "S").source:match "^@(.-)spec/support/"
package.path = ROOT .. "examples/?.lua;" .. package.path
local ResNet = require "lib.resnet"

local resnet = {FIXTURES = ROOT .. "spec/fixtures/resnet"}

local CASES = {
  tiny = {shape = {3, 3, 37, 30}, labels = {4, 0, 2}},
  published = {shape = {2, 3, 224, 224}, labels = {281, 7}},
}

local function images(shape)
  local index = dt.arange(0, shape[1] * shape[2] * shape[3] * shape[4], {dtype = "float64"})
  return ((index * 0.013):sin() + (index * 0.37 + (index * 0.0011):sin() * 9):sin()):reshape(shape)
end

local function copy_of_state(model)
  local names, tensors = {}, {}
  for name, tensor in pairs(model:state_dict()) do
    names[#names + 1], tensors[name] = name, tensor:detach():full_tensor():to("float64"):clone()
  end
  table.sort(names)
  return names, tensors
end

-- The worst error in what a step did to a parameter or a buffer, as a share of the size of that change.
local function step_error(model, before, recorded)
  local worst, names, after = 0, copy_of_state(model)
  assert(#names == #recorded)
  for i, name in ipairs(names) do
    local change = (after[name] - before[name]):flatten()
    local projection = (change * dt.arange(0, change:numel(), {dtype = "float64"}):cos()):sum():item()
    local error = math.abs(projection - recorded[i][1]) + math.abs(change:norm():item() - recorded[i][2])
    worst = math.max(worst, error == error and error / recorded[i][2] or math.huge)
  end
  return worst
end

--- Gives the errors of the logits, and of a training step's loss and changes. `run` has the `folder` of the model, its
--- `dtype`, the `mesh` and `placements` of the images, and optionally `spread` in place of dt.distribute_module.
function resnet.errors(name, run)
  local case, recorded = CASES[name], dt.safetensors.open(("%s/%s.safetensors"):format(resnet.FIXTURES, name))
  local model = (run.spread or dt.distribute_module)(ResNet.load(run.folder):to(run.dtype), run.mesh)
  local x = dt.distribute_tensor(images(case.shape):to(run.dtype), run.mesh, run.placements)
  local errors = {logits = (dt.no_grad(model, x):full_tensor() - recorded:read "logits"):abs():max():item()}

  local _, before = copy_of_state(model)
  local optimizer = dt.optim.SGD(model:train():parameters(), {lr = 0.01, momentum = 0.9, weight_decay = 1e-4})
  local loss = dt.cross_entropy(model(x), dt.tensor(case.labels, {dtype = "int64", mesh = run.mesh}))
  loss:backward()
  optimizer:step()
  errors.loss = math.abs(loss:item() - recorded:read("loss"):item())
  errors.changes = step_error(model, before, recorded:read("changes"):tolist())
  recorded:close()
  return errors
end

return resnet
