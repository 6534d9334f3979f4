-- Reading the list of stages, and finding the mesh of each.

local checks = require "dtlua.base.checks"
local dt = require "dtlua.core"
local errors = require "dtlua.base.errors"
local fields = require "dtlua.nn.fields"
local meshes = require "dtlua.layout.mesh"
local unordered = require "dtlua.base.unordered"

local OP = "pipeline"

---@class dtlua.pipeline.Stage
---@field run any a module or a function
---@field mesh dt.Mesh? nil only if no stage has one

local stages = {}

local function read_one(position, given)
  local stage = {run = given}
  if checks.is_plain_table(given) then
    for key in unordered(given) do
      if key ~= 1 and key ~= "mesh" then
        errors.raise(OP, 'stage %d has the key "%s"%s; write {stage, mesh = mesh}', position - 1, tostring(key),
          errors.suggest(key, {"mesh"}))
      end
    end
    stage = {run = given[1], mesh = given.mesh ~= nil and meshes.resolve(OP, given.mesh) or nil}
  end
  if not checks.is_callable(stage.run) then
    errors.raise(OP, "stage %d must be a module, a function, or either as in {stage, mesh = mesh}; got %s",
      position - 1, checks.describe(stage.run))
  end
  return stage
end

---How many stages use each slot.
local function count_users(list)
  local users = {}
  for _, stage in ipairs(list) do
    for _, entry in ipairs(fields.find_state(stage.run) and fields.slots(OP, stage.run) or {}) do
      users[entry.slot] = (users[entry.slot] or 0) + 1
    end
  end
  return users
end

-- A tensor that several stages share may lie on the mesh of any, so it counts only if nothing else tells.
local function infer_mesh(position, module, users)
  local found, shared_mesh = fields.state(OP, module).mesh, nil
  if found then return found end
  local function note(mesh)
    if found and mesh and mesh ~= found then
      errors.raise(OP, "stage %d has parts on %s and on %s; make two stages of it, or choose with "
        .. "{stage, mesh = mesh}", position - 1, tostring(found), tostring(mesh))
    end
    found = found or mesh
  end
  fields.walk(OP, module, function(_, _, state)
    note(state.mesh)
    for _, field in ipairs(state.fields) do
      local mesh = field.slot and field.slot:metadata().mesh
      if mesh and users[field.slot] == 1 then note(mesh) end
      shared_mesh = shared_mesh or mesh
    end
  end)
  return found or shared_mesh
end

local function first_plain(module)
  for _, entry in ipairs(fields.find_state(module) and fields.parameters(OP, module) or {}) do
    if not entry.slot:metadata().mesh then return entry.names[1] end
  end
end

---@param given any
---@return dtlua.pipeline.Stage[]
function stages.read(given)
  local list, latest = {}, nil
  for position = 1, checks.list(OP, "the stages", given) do
    list[position] = read_one(position, given[position])
  end
  if #list == 0 then errors.raise(OP, "needs at least one stage") end
  local users = count_users(list)
  for position, stage in ipairs(list) do
    stage.mesh = stage.mesh or fields.find_state(stage.run) and infer_mesh(position, stage.run, users) or nil
    latest = latest or stage.mesh
  end
  for position, stage in ipairs(list) do
    local name = latest and not stage.mesh and first_plain(stage.run)
    if name then
      errors.raise(OP, "other stages have meshes, but %q of stage %d is plain; place that stage with "
        .. "dt.distribute_module, or give it as {stage, mesh = mesh}", name, position - 1)
    end
  end
  for _, stage in ipairs(list) do
    if stage.mesh and fields.find_state(stage.run) then fields.replicate_plain(OP, stage.run, stage.mesh) end
    stage.mesh = stage.mesh or latest
    latest = stage.mesh
  end
  return list
end

---Consecutive stages that the schedule takes as one.
---@alias dtlua.pipeline.Chunk {first: integer, last: integer}

---Interleaving needs the meshes to take turns. A stage on the mesh of the one before it shares that one's turn.
---@param list dtlua.pipeline.Stage[]
---@param interleaved boolean
---@return dtlua.pipeline.Chunk[]
---@return integer workers after how many chunks the first one's worker has its next
function stages.chunks(list, interleaved)
  local chunks, seen, workers = {}, {}, nil
  for position, stage in ipairs(list) do
    if interleaved and position > 1 and stage.mesh == list[position - 1].mesh then
      chunks[#chunks].last = position
    else
      workers = workers or seen[stage.mesh] and #chunks
      local due = workers and list[chunks[#chunks + 1 - workers].first].mesh
      if due and stage.mesh ~= due then
        errors.raise(OP, "the interleaved schedule needs the meshes to take turns, as in a, b, a, b; stage %d is on "
          .. '%s, where %s is due. Place it there, or use the schedule "1f1b"', position - 1, tostring(stage.mesh),
          tostring(due))
      end
      if interleaved and stage.mesh then seen[stage.mesh] = true end
      table.insert(chunks, {first = position, last = position})
    end
  end
  return chunks, workers or #chunks
end

---A mesh of the ranks of all stages: the last one's if that has them all.
---@param list dtlua.pipeline.Stage[]
---@return dt.Mesh?
function stages.span(list)
  local last, member, ranks = list[#list].mesh, {}, {}
  if not last then return nil end
  for _, stage in ipairs(list) do
    for _, rank in ipairs(stage.mesh.ranks) do
      ranks[#ranks + 1], member[rank] = not member[rank] and rank or nil, true
    end
  end
  table.sort(ranks)
  return #ranks == #last.ranks and last or dt.mesh({#ranks}, {ranks = ranks, device = last.device})
end

return stages
