-- The ways in which a rank shows the results of a line. Each view gives the `results` of a dtlua.repl.Reply.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local dt = require "dtlua"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local pretty = require "dtlua.repl.pretty"
local visualize = require "dtlua.layout.visualize"

local views = {}

local function is_distributed(value)
  return dt.is_tensor(value) and handles.version(value) ~= nil and value.mesh ~= nil
end

local function all_gather(what, number)
  local all = ffi.new("double[?]", dt.world_size())
  native.check(native.C.dt_all_gather_bytes(what, ffi.new("double[1]", number), 8, all), what)
  return all
end

local function digest(text)
  local sum = 1
  for i = 1, #text do
    sum = (sum * 257 + text:byte(i)) % (2 ^ 44 - 17)
  end
  return sum
end

---Fetching a tensor's values takes all the ranks of its mesh, and their results may differ. So they compare first.
local function show(value, present)
  local distributed = present and is_distributed(value)
  local mine = distributed and digest(tostring(value)) or -1
  local all = all_gather("showing a result", mine)
  for _, rank in ipairs(distributed and value.mesh.ranks or {}) do
    distributed = distributed and all[rank] == mine
  end
  if distributed then
    return value.mesh:coordinate() and pretty.tensor(value) or value.mesh.ranks[1]
  end
  return present and pretty.value(value) or nil
end

function views.values(results)
  if visualize.last_shown and rawequal(results[1], visualize.last_shown) then results = { count = 0 } end
  local counts, most, texts = all_gather("counting the results", results.count), 0, {}
  for rank = 0, dt.world_size() - 1 do
    most = math.max(most, counts[rank])
  end
  for i = 1, most do
    texts[i] = show(results[i], i <= results.count)
  end
  return texts
end

function views.sharding(results)
  return { visualize.for_terminal(":sharding", results[1]) }
end

local function ranges_text(x)
  local dims = {}
  for d, ranges in ipairs(x:local_ranges()) do
    local parts = {}
    for i, range in ipairs(ranges) do
      parts[i] = range[1] .. ":" .. range[2]
    end
    dims[d] = #parts > 8 and table.concat(parts, " ", 1, 8) .. " ..." or table.concat(parts, " ")
  end
  return "[" .. table.concat(dims, ", ") .. "]"
end

function views.piece(results, request)
  local x = results[1]
  if not dt.is_dtensor(x) then
    local found = dt.is_tensor(x) and "a plain one" or checks.describe(x)
    errors.raise(":piece", "needs a distributed tensor, not %s", found)
  end
  local piece = dt.no_grad(x.to_local, x) -- on every rank, since a view may have to catch up with its base
  if request.rank and request.rank ~= dt.rank() then return {} end
  if not x.mesh:coordinate() then return { "outside the mesh" } end
  return { ("%s of %s\n%s"):format(ranges_text(x), tostring(x.shape), pretty.tensor(piece)) }
end

return views
