-- The runtime's steps and bytes grow in proportion to the work. This needs the library of `make test-growth`.

local dt = require "dtlua"
local ffi = require "ffi"
local system = require "dtlua.cli.system"
local C = require("dtlua.base.native").C

ffi.cdef [[
double dt_steps_taken(void);
double dt_bytes_allocated(void);
double dt_bytes_on_heap(void);
]]

local MIB = 2 ^ 20
local ROWS, COLUMNS, WHOLE = {dt.Shard(0)}, {dt.Shard(1)}, {dt.Replicate()}

local function ones(shape, placements, requires_grad)
  return dt.ones(shape, {placements = placements, requires_grad = requires_grad})
end

local function list_of(count, make)
  local list = {}
  for i = 1, count do list[i] = make(i) end
  return list
end

local function vectors(count, requires_grad)
  return list_of(count, function() return ones({2}, ROWS, requires_grad) end)
end

-- A vector of 4 * rows elements, of which a rank holds one range per row.
local function flattened(rows)
  return ones({rows, 4}, COLUMNS):flatten()
end

local function replay(fn, ...)
  local program = dt.capture(fn)
  program(...)
  local result = program(...)
  assert.equal(1, program.recordings)
  return result
end

-- Each does some work of size n, and gives a number that must be n.
local WORK = {
  {"cat and its backward", function(n)
    local list = vectors(n, true)
    local total = dt.cat(list):sum()
    total:backward()
    return total:item() / list[n].grad:sum():item()
  end},
  {"stack and its backward, with one tensor many times", function(n)
    local x = ones({2}, ROWS, true)
    dt.stack(list_of(n, function() return x end)):sum():backward()
    return x.grad[1]:item()
  end},
  {"splitting a cat", function(n) return #dt.cat(vectors(n)):split(2) end},
  {"the backward of a split", function(n)
    local x = ones({n, 2}, ROWS, true)
    dt.cat(x:split(1)):sum():backward()
    return x.grad:sum():item() / 2
  end},
  {"the backward of rows that are written one by one", function(n)
    local x, y = ones({2}, WHOLE, true), ones({n, 2}, COLUMNS)
    for i = 0, n - 1 do y[i] = x end
    y:sum():backward()
    return x.grad[0]:item()
  end},
  {"reading and writing elements of a flattened tensor", function(n)
    local x = flattened(n)
    for i = 0, n - 1 do x[4 * i] = x[4 * i + 3] + 1 end
    return x:sum():item() / 5
  end},
  {"writing through many mirrors of one tensor", function(n)
    local x = ones({n, 2}, ROWS)
    for _, row in ipairs(list_of(n, function(i) return x[i - 1] end)) do row:add_(1) end
    return x:sum():item() / 4
  end},
  {"a program with a long backward", function(n)
    local w = ones({2}, ROWS, true)
    return replay(function(x)
      w.grad = nil
      for _ = 1, n do x = (x * w):relu() end
      x:sum():backward()
      return w.grad
    end, ones({2}, ROWS))[0]:item()
  end},
  {"a program with many arguments, all-reduces and results", function(n)
    return #replay(function(xs)
      return list_of(n, function(i) return xs[i]:sum():redistribute(WHOLE) end)
    end, vectors(n))
  end},
  {"a program with many copies that are used late", function(n)
    return replay(function(x)
      return dt.stack(list_of(n, function(i) return (x + i):clone() end))
    end, ones({2}, ROWS))[{n - 1, 0}]:item() - 1
  end},
  {"a program that gathers every row of a tensor", function(n)
    return replay(function(x)
      local sum = 0
      for i = 0, n - 1 do sum = sum + x[i] end
      return sum
    end, ones({n, 2}, ROWS))[0]:item()
  end},
  {"a program with a chain of reshards", function(n)
    return n * replay(function(x)
      for i = 1, n do x = x:redistribute(i % 2 == 0 and ROWS or COLUMNS) end
      return x
    end, ones({2, 2}, ROWS)):mean():item()
  end},
  {"a program that draws late and often", function(n)
    return replay(function(x)
      for _ = 1, n do x = x + 1 end
      for _ = 1, n do x = x + dt.rand({2}, {placements = ROWS}):floor() end
      return x
    end, ones({2}, ROWS))[0]:item() - 1
  end},
}

local function cost_of(work, n)
  local steps, bytes = C.dt_steps_taken(), C.dt_bytes_allocated()
  assert.equal(n, dt.scope(work, n))
  return {steps = C.dt_steps_taken() - steps, bytes = C.dt_bytes_allocated() - bytes}
end

describe("eight times the size takes under eleven times the steps and bytes for", function()
  for _, work in ipairs(WORK) do
    it(work[1], function()
      local small, large = cost_of(work[2], 128), cost_of(work[2], 1024)
      for _, count in ipairs {"steps", "bytes"} do
        assert.is_true(large[count] < 11 * small[count], ("%d %s, then %d"):format(small[count], count, large[count]))
      end
    end)
  end
end)

-- How long a transfer is in flight depends on the other rank, so rank 1 starts none until rank 0 has started all.
it("a rank that is far ahead takes the same steps for each async transfer", function()
  local x, signal = ones({2}, ROWS), os.getenv "TMPDIR" .. "/all-started"
  while dt.rank() == 1 and not os.remove(signal) do system.sleep(0.01) end
  local marks = {}
  local started = list_of(2000, function(i)
    marks[i] = C.dt_steps_taken()
    return x:redistribute(WHOLE, {async = true})
  end)
  if dt.rank() == 0 then assert(io.open(signal, "w")):close() end
  assert.equal(4000, dt.cat(started):sum():item())
  assert.is_true(dt.rank() == 1 or marks[2000] - marks[1900] < 1.1 * (marks[300] - marks[200]))
end)

describe("the caches stay within 16 MiB, and a little more, with ever new", function()
  local function check(name, count, use)
    it(name, function()
      local before, most = C.dt_bytes_on_heap(), 0
      for i = 1, count do
        dt.scope(function() use(i) end) -- a result would outlive the scope
        if i % (count / 20) == 0 then most = math.max(most, C.dt_bytes_on_heap() - before) end
      end
      assert.is_true(most < 24 * MIB, ("%d MiB"):format(most / MIB))
    end)
  end
  check("shapes", 12000, function(i) return ones({0, i}, ROWS):transpose(0, 1):relu():flatten() end)
  local x = flattened(4096)
  check("windows of many ranges each", 1000, function(i) x[{{i, 16384}}] = 0 end)
  check("plans of many ranges each", 300, function(i) return x[{{i, 16384}}] end)
end)

it("a program gives up its older recordings when they are large, even on one rank only", function()
  local x = ones({2}, ROWS)
  local program = dt.capture(function(y, offset)
    local own = dt.zeros {}
    for _ = 1, dt.rank() == 0 and 15000 or 1 do own:add_(1) end
    return y + offset, own
  end)
  for call = 1, 24 do program(x, math.ceil(call / 2)) end
  for _, offset in ipairs {12, 11, 10} do assert.same({offset + 1, offset + 1}, program(x, offset):tolist()) end
  assert.equal(12, program.recordings)
  assert.same({2, 2}, program(x, 1):tolist())
  assert.equal(13, program.recordings)
end)
