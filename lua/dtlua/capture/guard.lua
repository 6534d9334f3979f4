-- Whether a recording still stands for its function: what that can reach in Lua must be as it was, and a replay must
-- be able to leave it as the function would.

local Reach = require "dtlua.capture.reach"
local Snapshot = require "dtlua.capture.snapshot"
local handles = require "dtlua.base.handles"
local trees = require "dtlua.capture.trees"

local guard = {}

---@class dtlua.Guard
---@field snapshot? dtlua.Snapshot none if the recording is never to be replayed
---@field met? table<any, any> the objects that the function can reach
---@field effects? dtlua.Change[] the function's own assignments, which a replay repeats
---@field obstacle? string why it is not, with the cure

---@param reach dtlua.Reach
---@param outline dtlua.Outline
local function add_leaves(reach, outline, name)
  for i, child in ipairs(outline.children or {}) do
    reach:add_key(outline.keys[i], name)
    add_leaves(reach, child, name .. "." .. tostring(outline.keys[i]))
  end
  reach:add_whole(outline.value, name)
end

---Starts the search. Tensors and plain tables among the arguments are compared by their outlines, so they are left out.
---@param fn any
---@param arguments dtlua.Outline[]
---@return dtlua.Reach
function guard.begin(fn, arguments)
  local leaves = {}
  for i, outline in ipairs(arguments) do
    leaves[i] = outline.value
  end
  local reach = Reach.new(fn, leaves)
  for i, outline in ipairs(arguments) do
    if outline.keys then add_leaves(reach, outline, "argument " .. i) end
  end
  return reach
end

local IS_PLAIN = { ["nil"] = true, boolean = true, number = true, string = true }

---@param change dtlua.Change
local function describe_effect(change)
  local cure = handles.is_tensor(change.value)
    and "Return the tensor, or make it before the first call and update it in place, as in total:add_(x)"
    or "Move that out of the function"
  return ('the function changes "%s". %s'):format(Snapshot.name(change.entry), cure)
end

---Whether some outlines hold an object that the call has made, and that a script could change.
---@param reach dtlua.Reach
---@param outlines dtlua.Outline[]
local function holds_new_object(reach, outlines)
  for _, outline in ipairs(outlines) do
    local value = outline.value
    if outline.children and holds_new_object(reach, outline.children)
      or not IS_PLAIN[type(value)] and reach:is_new(value) then
      return true
    end
  end
  return false
end

---Call after the function. A replay can assign a number again, but cannot make a new table or name a new tensor.
---@param reach dtlua.Reach
---@param variant dtlua.Variant
---@return dtlua.Guard
function guard.finish(reach, variant)
  if reach.unguarded then
    return { obstacle = "the function " .. reach.unguarded }
  elseif holds_new_object(reach, variant.results) or holds_new_object(reach, variant.assigned) then
    return { obstacle = "the function makes a closure or an object with a metatable, and hands it out. Return plain "
      .. "tables, and make the object outside" }
  end
  local effects = reach.snapshot:changes()
  for _, change in ipairs(effects) do
    if not IS_PLAIN[type(change.value)] then
      return { obstacle = describe_effect(change) }
    end
  end
  return { snapshot = reach.snapshot, met = reach.met, effects = effects }
end

local function cure_for(value)
  return type(value) == "number" and "Pass the number as an argument, in a 0-d tensor: dt.tensor(value)"
    or handles.is_tensor(value) and "Pass the tensor as an argument, or copy_ into one tensor"
    or "Give the function only what it needs, and pass what changes as a tensor"
end

---@return string? name of the first leaf that differs
---@return any value
local function find_difference(old, new, name)
  if not (old and new) or trees.same(old, new) then
    return nil
  end
  for i, child in ipairs(old.keys and new.children or {}) do
    local found, value = find_difference(old.children[i], child, name .. "." .. tostring(new.keys[i]))
    if found then
      return found, value
    end
  end
  return name, new.value
end

---Why the latest recording does not fit a call, with the cure.
---@param variant dtlua.Variant
---@param arguments dtlua.Outline[]
---@return string
function guard.explain(variant, arguments)
  for i, outline in ipairs(arguments) do
    local name, value = find_difference(variant.arguments[i], outline, "argument " .. i)
    if name then
      return ("%s keeps changing. %s"):format(name, cure_for(value))
    end
  end
  local own = variant.guard
  if own.obstacle or own.effects[1] then
    return own.obstacle or describe_effect(own.effects[1])
  end
  local change = own.snapshot:changes()[1]
  return change and ('"%s" keeps changing. %s'):format(Snapshot.name(change.entry), cure_for(change.value))
    or "a tensor's shape or layout keeps changing, or an argument that the function can also reach in another way, or "
    .. "else a value on another rank. Pad the inputs to a few shapes, and pass numbers as 0-d tensors"
end

return guard
