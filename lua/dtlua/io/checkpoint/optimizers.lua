-- Fitting an optimizer's state_dict to a checkpoint that was saved in another set-up.
--
-- Which tensors an optimizer keeps depends on what is frozen and on the precision, so the checkpoint's keys need not
-- be those that the optimizer lists. Each leaf is pointed to the key that it should be filled from, if there is one.

local owners = require "dtlua.io.checkpoint.owners"
local state_dict = require "dtlua.optim.state_dict"
local text = require "dtlua.io.checkpoint.text"
local unordered = require "dtlua.base.unordered"

local join = text.join

---@class dtlua.checkpoint.Fit
---@field flat dtlua.checkpoint.Flat
---@field saved table<string, dtlua.checkpoint.Entry>
---@field keys table<dt.Tensor, string> of the state's tensors
---@field sources table<string, string|false> by a leaf's key, the one to read in its place, or false for none
---@field added dtlua.checkpoint.Leaf[]
---@field changes function[] to make once the tensors are written

local REQUIRED = { algorithm = true, step = true, param_groups = true, state = true }

---@param fit dtlua.checkpoint.Fit
local function allow_missing(fit, key)
  if not fit.saved[key] then fit.sources[key] = false end
  for field in unordered(fit.flat.nodes[key] or {}) do
    allow_missing(fit, join(key, field))
  end
end

---A rate that a schedule stood for, and whatever an optimizer has in only some set-ups, stay as they are.
---@param fit dtlua.checkpoint.Fit
local function fit_settings(fit, key, dict)
  for g in ipairs(dict.param_groups) do
    allow_missing(fit, join(join(join(key, "param_groups"), g), "lr"))
  end
  for field in unordered(dict) do
    if not REQUIRED[field] then allow_missing(fit, join(key, field)) end
  end
end

---The keys from which an entry's tensors come, by name. A master that was not saved is the saved parameter.
---@param fit dtlua.checkpoint.Fit
---@param weights dtlua.checkpoint.Entry? the parameter in the checkpoint
local function find_tensors(fit, entry, saved_key, weights)
  local found, has_any = {}, false
  for _, name in ipairs(state_dict.state_of[entry].algorithm.tensors) do
    found[name] = fit.saved[join(saved_key, name)] and join(saved_key, name)
    has_any = has_any or found[name] ~= nil
  end
  local needs_master = entry.master or has_any and state_dict.is_half(state_dict.parameter_of[entry].dtype)
  found.master = found.master or needs_master and weights and weights.key or nil
  return found
end

---@param fit dtlua.checkpoint.Fit
local function fit_entry(fit, entry, key, saved_key)
  local parameter, state = state_dict.parameter_of[entry], state_dict.state_of[entry]
  local weights = fit.saved[fit.keys[parameter]]
  local found = find_tensors(fit, entry, saved_key, weights)
  fit.sources[join(key, "step")] = join(saved_key, "step")
  for _, name in ipairs(state.algorithm.tensors) do
    if entry[name] then
      fit.sources[join(key, name)] = found[name] or false
    elseif found[name] then
      entry[name] = state:blank(name, parameter)
      table.insert(fit.added, { key = found[name], tensor = entry[name] })
    end
  end
  table.insert(fit.changes, function()
    for _, name in ipairs(state.algorithm.tensors) do
      entry[name] = found[name] and entry[name]
    end
    state_dict.dtype_of[entry] = weights and weights.dtype
  end)
end

---For a parameter that the saved optimizer did not have.
---@param fit dtlua.checkpoint.Fit
local function start_afresh(fit, entry, key)
  for field in unordered(entry) do
    fit.sources[join(key, field)] = false
  end
  table.insert(fit.changes, function()
    for field in unordered(entry) do
      entry[field] = nil
    end
    entry.step = 0
  end)
end

---@param fit dtlua.checkpoint.Fit
local function fit_entries(fit, list_key, entries, tensors)
  local positions, left_out = owners.match(fit.saved, list_key, entries, fit.keys, tensors)
  for _, position in ipairs(left_out) do
    fit.flat.skipped[join(list_key, position)] = true
  end
  for i, entry in ipairs(entries) do
    local key, saved_key = join(list_key, i), positions[i] and join(list_key, positions[i])
    fit.sources[join(key, "parameter")] = saved_key and join(saved_key, "parameter") or false
    if not saved_key then
      start_afresh(fit, entry, key)
    elseif fit.saved[join(saved_key, "step")] and state_dict.parameter_of[entry] and state_dict.state_of[entry] then
      fit_entry(fit, entry, key, saved_key)
    end
  end
end

---@param list {key: string}[]
local function redirect(list, sources)
  local kept = {}
  for _, item in ipairs(list) do
    if sources[item.key] ~= false then
      item.key, kept[#kept + 1] = sources[item.key] or item.key, item
    end
  end
  return kept
end

---Changes the leaves of the state's optimizers. No optimizer loses a tensor until the result is called.
---@param flat dtlua.checkpoint.Flat
---@param checkpoint dtlua.checkpoint.Stored
---@param keys table<dt.Tensor, string>
---@param tensors table<string, dt.Tensor>
---@return fun() finish to call once the tensors are written
return function(flat, checkpoint, keys, tensors)
  local fit = { flat = flat, saved = checkpoint.by_key, keys = keys, sources = {}, added = {}, changes = {} }
  for _, key in ipairs(flat.optimizers) do
    local dict = flat.nodes[key] --[[@as dtlua.optim.StateDict]]
    if fit.saved[join(key, "algorithm")] and dict.param_groups and dict.state then
      fit_settings(fit, key, dict)
      fit_entries(fit, join(key, "state"), dict.state, tensors)
    end
  end
  flat.leaves, flat.owned = redirect(flat.leaves, fit.sources), redirect(flat.owned, fit.sources)
  for _, leaf in ipairs(fit.added) do
    table.insert(flat.leaves, leaf)
  end
  return function()
    for _, change in ipairs(fit.changes) do
      change()
    end
  end
end
