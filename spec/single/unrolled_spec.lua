-- That the straight-line walks over short lists agree with the loops and built-ins that they stand for.

local unrolled = require "dtlua.base.unrolled"

describe("a walk over a short list #cpu", function()
  it("visits each position in order, and stops where it is told to", function()
    for count = 0, 7 do
      for stop = 1, count + 1 do
        local seen = {}
        local stopped = unrolled.each(count, function(i, list) list[#list + 1] = i; return i == stop end, seen)
        assert.equal(stop <= count, stopped)
        assert.same({unpack({1, 2, 3, 4, 5, 6, 7}, 1, math.min(stop, count))}, seen)
      end
      assert.equal(("1234567"):sub(1, count), unrolled.fold(count, function(i, text) return text .. i end, ""))
    end
  end)

  it("finds the last entry and unpacks up to it, wherever the gaps are", function()
    for present = 0, 2 ^ 6 - 1 do
      local list = {}
      for i = 6, 1, -1 do
        list[i] = math.floor(present / 2 ^ (i - 1)) % 2 == 1 and i or nil
      end
      local count = table.maxn(list)
      assert.equal(count, unrolled.maxn(list))
      assert.equal(count, select("#", unrolled.unpack(list, count)))
      assert.same(list, {unrolled.unpack(list, count)})
    end
  end)
end)
