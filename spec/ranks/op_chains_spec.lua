-- Seeded programs that chain views, ops and writes, each run on plain and distributed tensors side by side.
-- A write through a view must reach its base, and a read after the base changed must be fresh, or else raise.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local layouts = require "spec.support.layouts"
local sampling = require "spec.support.sampling"

local PROGRAMS = sampling.count(150, 2000)
local STEPS = 12
local SHAPES = {{6, 4}, {5, 3}, {4, 4}, {2, 3, 4}, {12}, {1, 7}}

-- A view that had to be copied between ranks may refuse a stale read, or a write to an expanded base. No
-- other error may meet a distributed program when the plain one runs.
local function is_allowed(message)
  return message:find("its base has changed since") or message:find("cannot write to an expanded tensor")
end

local function pick(list, draw)
  return list[draw(1, #list)]
end

local function any_dim(x, draw)
  return draw(0, math.max(x.ndim - 1, 0))
end

local function any_range(size, draw)
  local lo = draw(0, math.floor(size / 2))
  return lo, draw(math.min(lo + 1, size), size)
end

local function any_index(x, draw)
  local index = {}
  for dim = 1, draw(1, math.max(x.ndim, 1)) do
    local size = x.shape[dim] or 0
    index[dim] = pick({{}, {any_range(size, draw)}, draw(0, size - 1)}, draw)
  end
  return index
end

local function any_shape(x, draw)
  local shape, rest = {}, x:numel()
  for _ = 1, draw(0, 2) do
    local size = draw(1, 4)
    if rest % size == 0 then shape[#shape + 1], rest = size, rest / size end
  end
  table.insert(shape, draw(1, #shape + 1), rest)
  return shape
end

-- A step is {name, function(x, y, draw, mesh)}, where x and y are earlier tensors. It returns a new one, or
-- nil after a write. It need not suit its operands: a step that fails on plain tensors is dropped.
local KINDS = {
  {"transpose", function(x, _, draw) return x:transpose(any_dim(x, draw), any_dim(x, draw)) end},
  {"reshape", function(x, _, draw) return x:reshape(any_shape(x, draw)) end},
  {"unsqueeze", function(x, _, draw) return x:unsqueeze(draw(0, x.ndim)) end},
  {"expand", function(x) return x:expand({2, unpack(x.shape)}) end},
  {"index", function(x, _, draw) return x[any_index(x, draw)] end},
  {"slice", function(x, _, draw)
    local dim = any_dim(x, draw)
    local lo, hi = any_range(x:size(dim), draw)
    return x:slice(dim, lo, hi, draw(1, 2))
  end},
  {"chunk", function(x, _, draw) return pick(x:chunk(draw(2, 3), any_dim(x, draw)), draw) end},
  {"contiguous", function(x) return x:contiguous() end},
  {"detach", function(x) return x:detach() end},
  {"redistribute", function(x, _, draw, mesh)
    local placements, async = layouts.placements(pick(layouts.all(mesh, x), draw)), draw(0, 1) == 1
    return x.mesh and x:redistribute(placements, {async = async}) or x:contiguous():clone()
  end},
  {"sub", function(x, y) return x - y end},
  {"maximum", function(x, y) return x:maximum(y) end},
  {"sum", function(x, _, draw) return x:sum(any_dim(x, draw), {keepdim = true}):to(x.dtype) end},
  {"max", function(x, _, draw) return x:max(any_dim(x, draw)) end},
  {"matmul", function(x, y) return x:matmul(y:transpose(-1, -2)) end},
  {"cat", function(x, y, draw) return dt.cat({x, y}, any_dim(x, draw)) end},
  {"add_", function(x, y) x:add_(y) end},
  {"add_ number", function(x) x:add_(3) end},
  {"mul_ number", function(x) x:mul_(-2) end},
  {"relu_", function(x) x:relu_() end},
  {"copy_", function(x, y) x:copy_(y) end},
  {"assign", function(x, y, draw) x[any_index(x, draw)] = y end},
  {"assign number", function(x, _, draw) x[any_index(x, draw)] = draw(-9, 9) end},
}

local function describe_tensor(x)
  return arrays.type_text(x) .. " " .. layouts.text(x.placements)
end

-- Returns what went wrong, if anything. `log` gets a line per step, and `tally` counts what was compared.
local function run_program(seed, mesh, log, tally)
  local draw = arrays.generator(seed)
  local array = {dtype = pick({"int32", "float64"}, draw), shape = pick(SHAPES, draw), values = {}}
  for i = 1, arrays.count(array.shape) do array.values[i] = draw(-9, 9) end
  local plain = {arrays.to_tensor(array)}
  local placed = {(layouts.place(array, mesh, pick(layouts.all(mesh, array), draw), seed))}
  log[1] = "t1 = " .. describe_tensor(placed[1])

  -- A wrong replica shows on one rank only, so the program goes on, to keep the ranks in step.
  local problem
  local function note_error(message)
    if not is_allowed(message) then problem = problem or message end
  end
  local function compare(i)
    local ok, actual = pcall(arrays.from_tensor, placed[i])
    if not ok then return note_error(actual) end
    tally.compared = tally.compared + 1
    local difference = arrays.difference(arrays.from_tensor(plain[i]), actual, 1)
    problem = problem or difference and ("after %d steps, t%d: %s"):format(#log - 1, i, difference)
  end

  for step = 1, STEPS do
    local name, run = unpack(pick(KINDS, draw))
    local x, y = draw(1, #plain), draw(1, #plain)
    local fits, expected = pcall(run, plain[x], plain[y], arrays.generator(step .. seed), mesh)
    if fits then
      local ok, result = pcall(run, placed[x], placed[y], arrays.generator(step .. seed), mesh)
      log[#log + 1] = ("%s(t%d, t%d)"):format(name, x, y)
      if not ok then
        note_error(result)
        return problem
      end
      if expected then
        plain[#plain + 1], placed[#placed + 1] = expected, result
        log[#log] = ("t%d = %s: %s"):format(#placed, log[#log], describe_tensor(result))
      end
      compare(draw(1, #plain))
    end
  end
  for i = 1, #plain do compare(i) end
  return problem
end

describe("chains of views, ops and writes", function()
  for _, mesh in ipairs(layouts.meshes()) do
    local where = ("ranks %s as %s"):format(table.concat(mesh.ranks, ","), table.concat(mesh.shape, "x"))
    it("give the one-rank values on " .. where, function()
      local failures, tally = {}, {compared = 0}
      for number = 1, PROGRAMS do
        local log = {}
        local problem = dt.scope(run_program, number .. where, mesh, log, tally)
        if problem then
          table.insert(failures, ("program %d: %s\n  %s"):format(number, problem, table.concat(log, "\n  ")))
        end
      end
      assert(#failures == 0, ("%d failures, such as %s"):format(#failures, failures[1]))
      assert.is_true(tally.compared > 8 * PROGRAMS)
    end)
  end
end)
