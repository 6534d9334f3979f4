local dt = require "dtlua"
local expect = require "spec.support.expect"

local S, SS, R, P = dt.Shard, dt.StridedShard, dt.Replicate(), dt.Partial
local size = dt.world_size()

local function grid(layout, mesh)
  local whole = dt.arange(0, 12, { dtype = "float32" }):reshape { 3, 4 }
  return layout and dt.distribute_tensor(whole, mesh, layout) or whole
end

local function in_every_layout(test)
  test(grid())
  for _, placement in ipairs { R, S(0), S(1), SS(1, 2), SS(0, 2), P(), P "max", P "avg", P "product" } do
    test(grid { placement })
    for _, second in ipairs(size == 4 and { S(0), S(1), R } or {}) do
      test(grid({ placement, second }, dt.mesh { 2, 2 }))
    end
  end
end

-- Each view, with the row-major indices of the base that it shows.
local VIEWS = {
  { function(x) return x[1] end, { 4, 5, 6, 7 } },
  { function(x) return x[{ { 1, 3 }, { 1, 3 } }] end, { 5, 6, 9, 10 } },
  { function(x) return x[{ -1, -2 }] end, { 10 } },
  { function(x) return x:slice(1, 1, 4, 2) end, { 1, 3, 5, 7, 9, 11 } },
  { function(x) return x:flatten():slice(0, 3, 6) end, { 3, 4, 5 } },
  { function(x) return x:transpose(0, 1):reshape { 6, 2 }[1] end, { 8, 1 } },
  { function(x) return x:unsqueeze(0):permute { 2, 0, 1 }:squeeze(1):chunk(2)[2]:select(1, 0) end, { 2, 3 } },
}

describe("a view", function()
  it("carries writes to its base", function()
    for _, case in ipairs(VIEWS) do
      local expected = { 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 }
      for _, index in ipairs(case[2]) do
        expected[index + 1] = index + 100
      end
      in_every_layout(function(x)
        case[1](x):add_(100)
        assert.same(expected, x:flatten():tolist(), tostring(x))
      end)
    end
  end)

  it("shows later writes to its base, also through another view", function()
    for _, case in ipairs(VIEWS) do
      local expected = {}
      for i, index in ipairs(case[2]) do
        expected[i] = -2 * index
      end
      in_every_layout(function(x)
        local view = case[1](x)
        x:neg_()
        x:transpose(0, 1):flatten():mul_(2)
        assert.same(expected, view:flatten():tolist(), tostring(x))
      end)
    end
  end)

  it("has the strides of one rank", function()
    in_every_layout(function(x)
      assert.same({ 1, 4 }, x:transpose(0, 1):stride())
      assert.same({ 4, 2 }, x[{ { 1, 3 }, {} }]:slice(1, 0, 4, 2):stride())
      assert.same({ 3, 1 }, x:transpose(0, 1):contiguous():stride())
      assert.same({ 0, 1 }, x[0]:expand { 2, 4 }:stride())
    end)
  end)

  it("is copied by contiguous in every layout or in none", function()
    in_every_layout(function(x)
      x:transpose(0, 1):contiguous():zero_()
      assert.equal(66, x:sum():item())
      x:contiguous():zero_()
      assert.equal(0, x:sum():item())
    end)
  end)

  it("refuses a write to repeated elements", function()
    in_every_layout(function(x)
      expect.failure(function() x[0]:expand { 2, 4 }:add_(1) end, "clone()")
      expect.failure(function() x[0]:expand { 2, 4 }:flatten():zero_() end, "clone()")
    end)
  end)

  it("may be the source of a write to its own base", function()
    in_every_layout(function(x)
      x[{ {}, { 1, 4 } }] = x[{ {}, { 0, 3 } }]
      assert.same({ { 0, 0, 1, 2 }, { 4, 4, 5, 6 }, { 8, 8, 9, 10 } }, x:tolist())
      local square = x[{ {}, { 1, 4 } }]
      square:add_(square:transpose(0, 1))
      assert.same({ { 0, 0, 5, 10 }, { 4, 5, 10, 15 }, { 8, 10, 15, 20 } }, x:tolist())
    end)
  end)

  it("moves only the elements that it shows", function()
    local x = dt.zeros({ 1000, 8 }, { placements = { S(0) } })
    local before = dt.comm_stats().bytes_received
    local row = x[0]
    assert.equal(dt.rank() == 0 and 0 or 32, dt.comm_stats().bytes_received - before)
    expect.no_traffic(function() x[-1] = row end)
  end)

  it("keeps its sharding through a reshape when the pieces allow", function()
    local x = dt.zeros({ 5, 24 }, { placements = { S(1) } })
    expect.no_traffic(function()
      assert.same({ S(1) }, x:reshape { 5, 12, 2 }.placements)
      assert.same({ SS(0, 5) }, x:flatten().placements)
      assert.same({ S(2) }, x:flatten():reshape { 1, 5, -1 }.placements)
    end)
  end)

  it("of a view, over and over, holds bounded memory, and fails rather than go stale", function()
    local original = dt.arange(0, 2000, { placements = { S(0) } })
    collectgarbage()
    local x, before = original, dt.memory_stats().live
    for _ = 1, 1100 do
      x = x:reshape { 40, 50 }:transpose(0, 1):flatten():reshape { 50, 40 }:transpose(0, 1):flatten()
    end
    assert.same({ 7, 8 }, x:slice(0, 7, 9):tolist())
    collectgarbage()
    assert.is_true(dt.memory_stats().live - before <= 17 * 2000 * 8)
    for _ = 1, 20 do
      x = x:reshape { 40, 50 }:transpose(0, 1):flatten()
    end
    expect.failure(function() x:zero_() end, "clone()")
    original:zero_()
    expect.failure(function() x:sum() end, "has changed")
  end)

  it("writes to a rank's own piece through to_local", function()
    local x = dt.zeros({ size }, { placements = { S(0) } })
    x:to_local():fill_(dt.rank())
    assert.same({ unpack({ 0, 1, 2, 3 }, 1, size) }, x:tolist())
  end)

  expect.on_mesh(it, { 2 }, "from other ranks fails rather than miss a local write", function()
    local x = grid { S(0) }
    local row = x[0]
    expect.failure(function() row:to_local():zero_() end, "other ranks")
    x:to_local():zero_()
    expect.failure(function() row:tolist() end, "take the view again")
  end)
end)
