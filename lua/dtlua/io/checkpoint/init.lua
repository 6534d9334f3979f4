-- dt.checkpoint: saving a job's state, and loading it on any ranks.

local ffi = require "ffi"
local arity = require "dtlua.base.arity"
local checks = require "dtlua.base.checks"
local dry_run = require "dtlua.base.dry_run"
local errors = require "dtlua.base.errors"
local fill = require "dtlua.io.checkpoint.load"
local flatten = require "dtlua.io.checkpoint.flatten"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local owners = require "dtlua.io.checkpoint.owners"
local paths = require "dtlua.io.paths"
local stored = require "dtlua.io.checkpoint.stored"
local together = require "dtlua.io.checkpoint.together"
local tracing = require "dtlua.capture.tracing"

local C = native.C

local checkpoint = {}

---An async save.
---@class dt.CheckpointSave
local Save = {}
local metatable = { __index = Save, __tostring = function() return "checkpoint save" end }

---@type dt.CheckpointSave?
local unfinished
local failures = setmetatable({}, { __mode = "k" }) -- the text, by save

---@return string? failure
local function finish()
  local save = unfinished
  unfinished = nil
  local status = save and C.dt_checkpoint_wait() or 0
  if save and status ~= 0 then
    failures[save] = native.explain(status, "checkpoint.save")
    return failures[save]
  end
end

local function finish_earlier(op)
  local failure = finish()
  if failure then errors.raise(op, "an earlier async save failed: %s", failure) end
end

---Returns once the checkpoint is complete, or raises the save's error. All ranks call it.
function Save:wait()
  if debug.getmetatable(self) ~= metatable then
    errors.raise("wait", "needs what an async checkpoint.save gave; call it as save:wait()")
  end
  if self == unfinished then finish() end
  if failures[self] then errors.raise("checkpoint.save", "%s", failures[self]) end
end

local function prepare_save(op, path, state, opts)
  paths.check(op, path)
  opts = checks.options(op, opts, { "async", "dtype" })
  if opts.dtype ~= nil and opts.dtype ~= "bfloat16" then
    errors.raise(op, 'dtype can only be "bfloat16", not %s', checks.describe(opts.dtype))
  end
  local async = checks.typed(op, "async", opts.async, "boolean", false)
  local flat = flatten(op, state)
  owners.note(flat)
  local leaves = flat.leaves
  local items = ffi.new("dt_checkpoint_item[?]", #leaves)
  for i, leaf in ipairs(leaves) do
    local item = items[i - 1]
    leaf.tensor = leaf.tensor or leaf.slot and leaf.slot:get()
    item.key, item.type, item.text = leaf.key, leaf.type, leaf.text
    item.tensor = leaf.tensor and handles.of(op, leaf.tensor) or 0
  end
  return { leaves = leaves, items = items, async = async, dtype = opts.dtype and C.DT_BFLOAT16 or -1 }
end

---Saves a state to a folder, which holds the old checkpoint until the new one is complete. All ranks call it.
---@param path string
---@param state any a nested table of tensors, modules, optimizers, loaders, generators and plain values
---@param opts? {async: boolean?, dtype: "bfloat16"?}
---@return dt.CheckpointSave? save if `async`
function checkpoint.save(path, state, opts)
  local op = "checkpoint.save"
  tracing.refuse(op, "save a checkpoint")
  if dry_run.assumes "the checkpoint was not written" then return setmetatable({}, metatable) end
  finish_earlier(op)
  local request = together(op, prepare_save, op, path, state, opts)
  native.check(C.dt_checkpoint_save(path, request.items, #request.leaves, request.dtype, request.async), op)
  unfinished = request.async and setmetatable({}, metatable) or nil
  return unfinished
end

local function read_load_options(op, path, opts)
  paths.check(op, path)
  return checks.typed(op, "strict", checks.options(op, opts, { "strict" }).strict, "boolean", true)
end

---Fills a state in place, in the layouts that it has now. All ranks call it. An error leaves the state as it was.
---@param path string
---@param state any
---@param opts? {strict: boolean?} `strict = false` allows missing and unexpected keys
---@return string[] missing this rank's keys that the checkpoint lacks
---@return string[] unexpected the checkpoint's keys that no rank took
function checkpoint.load(path, state, opts)
  local op = "checkpoint.load"
  tracing.refuse(op, "load a checkpoint")
  if dry_run.assumes "the checkpoint was not read" then return {}, {} end
  finish_earlier(op)
  local strict = together(op, read_load_options, op, path, opts)
  local missing, unexpected = stored.with(op, path, function(opened) return fill(opened, state, strict) end)
  return missing, unexpected
end

---Whether a save to this folder has completed. It does not communicate, and does not check the files.
---@param path string
---@return boolean
function checkpoint.exists(path)
  return C.dt_checkpoint_exists(paths.check("checkpoint.exists", path)) ~= 0
end

arity.enforce(Save)

return checkpoint
