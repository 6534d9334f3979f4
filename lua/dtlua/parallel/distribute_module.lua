-- dt.distribute_module: puts a module on a mesh, as three callbacks direct.

local activations = require "dtlua.parallel.activations"
local calls = require "dtlua.parallel.calls"
local checks = require "dtlua.base.checks"
local deferred = require "dtlua.nn.deferred"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local hooks = require "dtlua.nn.hooks"
local meshes = require "dtlua.layout.mesh"

local OP = "distribute_module"

-- Lua pads and drops arguments in silence, so a callback written as (inputs, mesh) would get the wrong ones.
local function check_callback(name, fn, parameters)
  if fn == nil then return end
  if type(fn) ~= "function" then
    errors.raise(OP, "%s must be a function, got %s", name, checks.describe(fn))
  end
  local info = debug.getinfo(fn, "u")
  if parameters and info.nparams ~= 3 and not (info.isvararg and info.nparams < 3) then
    errors.raise(OP, "%s must take three parameters (%s), but takes %d", name, parameters, info.nparams)
  end
end

---@class dtlua.DistributeModuleOptions
---@field partition_fn (fun(name: string, module: dtlua.nn.Module, mesh: any))? shards one module's tensors
---@field input_fn (fun(module: dtlua.nn.Module, inputs: any[], mesh: any): any)? may return new inputs
---@field output_fn (fun(module: dtlua.nn.Module, output: any, mesh: any): any)? may return a new output

---Calls `partition_fn` on every module of the tree, then replicates the parameters and buffers that are
---still plain. Changes the module in place, and returns it.
---@param module dtlua.nn.Module
---@param mesh any the default mesh if nil
---@param opts dtlua.DistributeModuleOptions?
---@return dtlua.nn.Module
local function distribute_module(module, mesh, opts)
  local state = fields.state(OP, module)
  mesh = meshes.resolve(OP, mesh)
  local callbacks = checks.options(OP, opts, {"partition_fn", "input_fn", "output_fn"})
  local partition_fn, input_fn, output_fn = callbacks.partition_fn, callbacks.input_fn, callbacks.output_fn
  check_callback("partition_fn", partition_fn)
  check_callback("input_fn", input_fn, "module, inputs, mesh")
  check_callback("output_fn", output_fn, "module, output, mesh")
  if state.distributed then
    errors.raise(OP, "this %s is distributed already; call it only once for a module", state.class_name)
  end

  fields.check_tree(OP, module)
  if partition_fn then
    deferred.suspend(fields.walk, OP, module, function(name, child) partition_fn(name, child, mesh) end)
  end
  fields.replicate_plain(OP, module, mesh)
  calls.track(state)
  if input_fn then
    hooks.add(state, "pre_hooks", function(_, inputs) return input_fn(module, inputs, mesh) end, "forward")
  else
    activations.replicate_plain_inputs(state, mesh)
  end
  if output_fn then
    hooks.add(state, "hooks", function(_, _, output) return output_fn(module, output, mesh) end, "forward")
  end
  state.distributed, state.has_input_fn, state.mesh = true, input_fn ~= nil, mesh
  return module
end

return distribute_module
