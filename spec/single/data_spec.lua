-- The data loader on one rank: sources, order, position, and bad input.

local batches = require "spec.support.batches"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local files = require "spec.support.files"
local job = require "spec.support.job"

local loader, tokens = dt.data.loader, dt.data.tokens

describe("a data loader", function()
  local path
  before_each(function() path = job.temp_dir() .. "/data" end)

  local function shuffled(count, options)
    options = options or {}
    return loader(dt.arange(count), {batch_size = options.batch_size or 4, shuffle = true, seed = options.seed})
  end

  describe("over tensors and .npy files", function()
    it("keeps a short last batch unless it is dropped", function()
      dt.npy.save(path, dt.arange(5))
      for _, source in ipairs {dt.arange(5), path} do
        local kept, dropped = loader(source, {batch_size = 2}), loader(source, {batch_size = 2, drop_last = true})
        assert.same({{{0, 1}}, {{2, 3}}, {{4}}}, batches.epoch(kept))
        assert.same({{{0, 1}}, {{2, 3}}}, batches.epoch(dropped))
        assert.same({5, 3, 2}, {kept:sample_count(), kept:batch_count(), dropped:batch_count()})
        assert.same({{{0, 1, 2, 3, 4}}}, batches.epoch(loader(source, {batch_size = 9})))
      end
    end)

    it("shuffles inputs and labels together", function()
      dt.npy.save(path, dt.arange(22):reshape({11, 2}))
      for x, y, odd in loader({path, dt.arange(11), dt.arange(11) % 2}, {batch_size = 3, shuffle = true}):batches() do
        assert.same(dt.stack({2 * y, 2 * y + 1}, 1):tolist(), x:tolist())
        assert.same((y % 2):tolist(), odd:tolist())
      end
    end)

    it("reads NumPy's types, byte orders and Fortran order", function()
      for _, name in ipairs {"bool", "uint16", "uint32_big_endian", "float16", "float64_big_endian", "cube_fortran"} do
        local file, options = files.fixture("npy/" .. name .. ".npy"), {batch_size = 2, shuffle = true, seed = 3}
        local whole = dt.npy.load(file)
        assert.same(batches.epoch(loader(whole, options)), batches.epoch(loader(file, options)), name)
        assert.equal(whole.dtype, loader(file, options):next().dtype)
      end
    end)

    it("reads a batch that is larger than the staging block", function()
      local whole, options = dt.arange(400000):reshape({-1, 1000}), {batch_size = 300, shuffle = true}
      dt.npy.save(path, whole)
      assert.is_true(loader(path, options):next():eq(loader(whole, options):next()):all():item())
    end)

    it("hands out copies, which belong to the caller's scope", function()
      local source, numbers, x
      dt.scope(function()
        source = dt.arange(4)
        numbers = loader(source, {batch_size = 4})
        x = numbers:next():zero_()
      end)
      expect.failure(function() x:tolist() end, "freed")
      assert.same({0, 1, 2, 3}, numbers:next():tolist())
    end)
  end)

  describe("over tokens", function()
    it("cuts a text into inputs and their next bytes", function()
      files.write(path, "abcdefgh\xff\n.")
      local text = loader(tokens(path, {dtype = "uint8", sequence_length = 3}), {batch_size = 2})
      assert.same({
        {{{97, 98, 99}, {100, 101, 102}}, {{98, 99, 100}, {101, 102, 103}}},
        {{{103, 104, 255}}, {{104, 255, 10}}},
      }, batches.epoch(text))
      local x, y = text:next()
      assert.same({"int64", "int64"}, {x.dtype, y.dtype})
    end)

    it("reads wide tokens after a header", function()
      local types = {uint16 = {2, 65535}, uint32 = {4, 2 ^ 32 - 1}, int16 = {2, -1}, int32 = {4, -1}, int64 = {8, -1}}
      for dtype, facts in pairs(types) do
        local size, all_ones = unpack(facts)
        files.write(path, "top" .. files.little_endian(258, size) .. ("\xff"):rep(size) .. files.little_endian(7, size))
        assert.same({{{{258, all_ones}}, {{all_ones, 7}}}},
          batches.epoch(loader(tokens(path, {dtype = dtype, sequence_length = 2, header_bytes = 3}), {batch_size = 1})))
      end
    end)

    it("starts a window every `stride` tokens, also in an .npy file", function()
      dt.npy.save(path, dt.arange(9, {dtype = "int32"}))
      local function inputs(length, stride)
        return batches.samples(loader(tokens(path, {sequence_length = length, stride = stride}), {batch_size = 3}))
      end
      assert.same({{0, 1, 2, 3}, {4, 5, 6, 7}}, inputs(4))
      assert.same({{0, 1, 2}, {3, 4, 5}}, inputs(3))
      assert.same({{0, 1, 2}, {2, 3, 4}, {4, 5, 6}}, inputs(3, 2))
      assert.same({{0}, {7}}, inputs(1, 7))
    end)

    it("shuffles a terabyte without memory for it", function()
      files.shell("truncate --size 1T %s", path)
      local huge = loader(tokens(path, {dtype = "uint8", sequence_length = 2}), {batch_size = 2, shuffle = true})
      assert.equal(2 ^ 39 - 1, huge:sample_count())
      assert.same({{0, 0}, {0, 0}}, huge:next():tolist())
    end)
  end)

  it("has the next two batches fetched while it is idle, and no others", function()
    local row = 2 ^ 20
    files.write(path, ("x"):rep(8 * row + 1))
    files.shell("dd of=%s oflag=nocache conv=notrunc,fdatasync count=0", path)
    local function cached_rows()
      return math.floor(tonumber(files.shell("fincore --bytes --noheadings --output RES %s", path)) / row)
    end
    if cached_rows() > 0 then return pending("this file system keeps its files in memory") end
    local function converges_at(rows)
      local deadline = dt.clock() + 10
      repeat until cached_rows() >= rows or dt.clock() > deadline
      assert.equal(rows, cached_rows())
    end
    local text = loader(tokens(path, {dtype = "uint8", sequence_length = row}), {batch_size = 1, shuffle = true})
    converges_at(2)
    text:next()
    converges_at(3)
  end)

  describe("order", function()
    it("visits each sample once in an epoch", function()
      for _, count in ipairs {1, 2, 7, 255, 256, 257, 1025, 5000} do
        local order = batches.samples(shuffled(count, {batch_size = 999}))
        table.sort(order)
        assert.same(dt.arange(count):tolist(), order)
      end
    end)

    it("is the one that saved positions refer to", function()
      local numbers = shuffled(10, {seed = 7})
      assert.same({8, 6, 9, 2, 1, 3, 0, 5, 7, 4}, batches.samples(numbers))
      assert.same({7, 8, 9, 1, 3, 2, 0, 6, 5, 4}, batches.samples(numbers))
    end)

    it("gives each order of four samples equally often", function()
      local numbers, seen, chi_square = shuffled(4), {}, 0
      for _ = 1, 2400 do
        local order = table.concat(numbers:next():tolist())
        seen[order] = (seen[order] or 0) + 1
      end
      local orders = 0
      for _, count in pairs(seen) do orders, chi_square = orders + 1, chi_square + (count - 100) ^ 2 / 100 end
      assert.equal(24, orders)
      assert.is_true(chi_square < 49.7, chi_square) -- the 99.9th percentile for 23 degrees of freedom
    end)

    it("follows the seed, and not the batch size or the shared stream", function()
      local first = batches.samples(shuffled(50, {seed = 1}))
      assert.not_same(first, batches.samples(shuffled(50, {seed = 2})))
      dt.manual_seed(5)
      assert.same(first, batches.samples(shuffled(50, {seed = 1, batch_size = 7})))
      local drawn = dt.rand({3}):tolist()
      dt.manual_seed(5)
      assert.same(dt.rand({3}):tolist(), drawn)
    end)
  end)

  describe("position", function()
    it("moves on to the next epoch only when asked for more", function()
      local numbers = loader(dt.arange(3), {batch_size = 2})
      local function step() return {numbers:next():tolist(), numbers:epoch()} end
      assert.same({{{0, 1}, 0}, {{2}, 0}, {{0, 1}, 1}}, {step(), step(), step()})
      local rest = numbers:batches()
      assert.same({2}, rest():tolist())
      assert.is_nil((rest()))
      assert.is_nil((rest()))
      assert.equal(2, numbers:epoch())
    end)

    it("goes on to the next epoch after a loop that breaks on the last batch", function()
      local function pass(numbers, taken, on_batch)
        for x in numbers:batches() do
          table.insert(taken, x:item())
          if on_batch then on_batch(numbers) end
          if x:item() == 1 then break end
        end
      end
      for _, loop in ipairs {
        function(numbers, taken) for _ = 1, 3 do pass(numbers, taken) end end,
        function(numbers, taken) while numbers:epoch() < 3 do pass(numbers, taken) end end,
        function(numbers, taken) for n = 0, 2 do numbers:set_epoch(n) pass(numbers, taken, numbers.epoch) end end,
      } do
        local taken = {}
        loop(loader(dt.arange(2), {batch_size = 1}), taken)
        assert.same({0, 1, 0, 1, 0, 1}, taken)
      end
      local numbers = loader(dt.arange(2), {batch_size = 1})
      expect.failure(function() for _ = 1, 3 do pass(numbers, {}, numbers.epoch) end end, "no batches", "set_epoch")
    end)

    it("is restored after any batch", function()
      for steps = 0, 7 do
        local original, resumed = shuffled(10), shuffled(10)
        for _ = 1, steps do original:next() end
        resumed:load_state_dict(original:state_dict())
        for _ = 1, 2 do assert.same(batches.epoch(original), batches.epoch(resumed)) end
      end
    end)

    it("lets each usual loop take every batch once, wherever it was resumed", function()
      local function pass(numbers, take)
        for x in numbers:batches() do take(x) end
      end
      local loops = {
        function(numbers, take) while numbers:epoch() < 3 do pass(numbers, take) end end,
        function(numbers, take) for _ = numbers:epoch(), 2 do pass(numbers, take) end end,
        function(numbers, take, steps) for _ = math.floor(steps / 2), 2 do pass(numbers, take) end end,
        function(numbers, take, steps) for _ = steps + 1, 6 do take(numbers:next()) end end,
        function(numbers, take) -- with a pause after each batch
          while numbers:epoch() < 3 do
            local x = numbers:batches()()
            if x then take(x) end
          end
        end,
        function(numbers, take)
          for epoch = numbers:epoch(), 2 do numbers:set_epoch(epoch) pass(numbers, take) end
        end,
        function(numbers, take, steps) -- with a counter of its own, which was saved inside the loop
          for epoch = math.floor((steps - 1) / 2), 2 do numbers:set_epoch(epoch) pass(numbers, take) end
        end,
      }
      local original, expected, states = shuffled(7), {}, {}
      for steps = 1, 6 do expected[steps], states[steps] = original:next():tolist(), original:state_dict() end
      for number, loop in ipairs(loops) do
        for steps, state in ipairs(states) do
          local resumed, taken = shuffled(7), {unpack(expected, 1, steps)}
          resumed:load_state_dict(state)
          loop(resumed, function(x) table.insert(taken, x:tolist()) end, steps)
          assert.same(expected, taken, ("loop %d after %d steps"):format(number, steps))
        end
      end
    end)

    it("continues with the next sample at another batch size, and can repeat an epoch", function()
      local original, resumed = shuffled(10), shuffled(10, {batch_size = 5})
      original:set_epoch(3)
      local order = batches.samples(original)
      original:set_epoch(3)
      original:next()
      resumed:load_state_dict(original:state_dict())
      assert.same({unpack(order, 5)}, batches.samples(resumed))
    end)

    it("is refused if it belongs to another loader", function()
      local numbers = shuffled(10)
      local function refused(state, fragment)
        expect.failure(function() numbers:load_state_dict(state) end, fragment)
      end
      refused(shuffled(11):state_dict(), "its number of samples is 11, but this loader's is 10")
      refused(shuffled(10, {seed = 4}):state_dict(), "its seed is 4")
      refused(loader(dt.arange(10), {batch_size = 4}):state_dict(), "its shuffle")
      refused(loader(dt.zeros({10, 3}), {batch_size = 4, shuffle = true}):state_dict(), "elements in a sample is 3")
      refused({}, "samples must be a whole number, not nil")
      local state = numbers:state_dict()
      state.position = 11
      refused(state, "no position 11")
      assert.same(shuffled(10):state_dict(), numbers:state_dict())
    end)
  end)

  describe("refuses", function()
    local function refused(source, options, ...)
      expect.failure(function() loader(source, options or {batch_size = 2}) end, "data.loader: ", ...)
    end
    local function as(dtype, header_bytes)
      return tokens(path, {dtype = dtype, sequence_length = 4, header_bytes = header_bytes})
    end

    it("bad sources and options", function()
      local x = dt.arange(4)
      refused(x, {}, "batch_size must be a whole number, not nil")
      refused(x, {batch_size = 0}, "at least 1")
      refused(x, {batch_size = 2, shufle = true}, 'did you mean "shuffle"')
      refused(x, {batch_size = 2, seed = 0.5}, "the seed must be a whole number")
      refused(x, {batch_size = 5, drop_last = true}, "4 samples make no batch of 5")
      refused({x, dt.arange(5)}, nil, "the first has 4 samples and number 2 has 5")
      refused({dt.zeros({4, 2}), x}, {batch_size = 2, placements = {dt.Shard(1)}}, "Shard(1) does not fit tensor 2")
      refused(x, {batch_size = 2, placements = {{}, {}}}, "placements is a list for 2")
      refused(nil, nil, "a source is a tensor", "not nil")
      refused({1, 2}, nil, "not 1")
      refused({}, nil, "empty")
      refused(dt.tensor(1), nil, "no samples")
      refused(files.fixture("npy/empty.npy"), nil, "no samples")
      expect.failure(function() tokens(path, {dtype = "uint8"}) end, "sequence_length must be a whole number")
    end)

    it("files that are missing, short or of another kind", function()
      refused(as "uint8", nil, path, "No such file")
      files.write(path, "")
      refused(as "uint8", nil, "the file is empty")
      files.write(path, "abcd")
      refused(as "uint8", nil, "has 4 tokens", "needs 5")
      refused(as("uint8", 9), nil, "has 4 bytes, but header_bytes is 9")
      refused(as(nil), nil, "needs the dtype of its tokens")
      refused(as "float32", nil, "needs the dtype of its tokens")
      refused(path, nil, "not an .npy file", "dt.data.tokens")
      files.write(path, "eleven byte")
      refused(as "uint16", nil, "11 bytes are not a whole number of uint16 tokens")
      dt.npy.save(path, dt.arange(8))
      refused(as "uint16", nil, "an .npy file of int64")
      files.write(path, files.read(path):sub(1, -2))
      refused(path, nil, "cut short")
      dt.npy.save(path, dt.zeros({8}))
      refused(as(nil), nil, "1-D array of integers, but this is float32")
    end)

    it("archives and Git LFS pointers as tokens, but not tokens that only start like them", function()
      files.write(path .. ".txt", ("some text "):rep(9))
      for command, kind in pairs {["gzip -c %s > %s"] = "a gzip file", ["tar -cPf - %s > %s"] = "a tar archive"} do
        files.shell(command, path .. ".txt", path)
        refused(as "uint16", nil, kind .. ", not a file of tokens; unpack it")
      end
      for kind, bytes in pairs {
        ["a zip archive"] = files.read(files.fixture "archive.npz"),
        ["a Git LFS pointer"] = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n",
        -- How bzip2, xz, zstd and lz4 start that text.
        ["a bzip2 file"] = "\x42\x5a\x68\x39\x31\x41\x59\x26\x53\x59\xa0\x86\xc1\xfc",
        ["an xz file"] = "\xfd\x37\x7a\x58\x5a\x00\x00\x04\xe6\xd6\xb4\x46\x02\x00",
        ["a Zstandard file"] = "\x28\xb5\x2f\xfd\x04\x58\x8d\x00\x00\x50\x73\x6f\x6d\x65",
        ["an LZ4 file"] = "\x04\x22\x4d\x18\x64\x40\xa7\x14\x00\x00\x00\xaf\x73\x6f",
      } do
        files.write(path, bytes)
        refused(as "uint8", nil, kind)
      end
      for _, start in ipairs {"PK\3\4", "\31\139\8\0", "BZh9", "\40\181\47\253", "<html>", "GGUF", "\128\2"} do
        files.write(path, start .. ("\9\1"):rep(40))
        assert.equal(start:byte(1) + 256 * start:byte(2), loader(as "uint16", {batch_size = 1}):next():tolist()[1][1])
      end
    end)

    it("safetensors, pickles and UTF-16 as tokens, unless a header is skipped", function()
      dt.safetensors.save(path, {ids = dt.arange(5, 9)})
      refused(as "int64", nil, "a safetensors file, not a file of tokens")
      local rest = dt.data.tokens(path, {dtype = "int64", sequence_length = 3, header_bytes = #files.read(path) - 32})
      assert.same({{5, 6, 7}}, loader(rest, {batch_size = 1}):next():tolist())
      for _, case in ipairs { -- Python's pickle.dumps([1, 2, 3, 4]), with protocols 2 and 4
        {"a Python pickle", "\x80\x02\x5d\x71\x00\x28\x4b\x01\x4b\x02\x4b\x03"
          .. "\x4b\x04\x65\x2e"},
        {"a Python pickle", "\x80\x04\x95\x0d\x00\x00\x00\x00\x00\x00\x00\x5d"
          .. "\x94\x28\x4b\x01\x4b\x02\x4b\x03\x4b\x04\x65\x2e"},
        {"UTF-16 text", "\255\254" .. ("It was a dark night.\r\n"):gsub(".", "%0\0")},
        {"UTF-16 text", "\254\255" .. ("It was a dark night.\r\n"):gsub(".", "\0%0")},
      } do
        files.write(path, case[2])
        refused(as "uint8", nil, case[1])
      end
      for _, start in ipairs {"\255\254", "\128\4\149\1", "\9\0\0\0\0\0\0\0{\0"} do
        files.write(path, start .. ("\9\1"):rep(40))
        assert.equal(start:byte(1), loader(as "uint8", {batch_size = 1}):next():tolist()[1][1])
      end
    end)

    it("a file that changes, and stays where it was", function()
      local changes = {
        ["truncate --size 6 %s"] = "cut short",
        ["echo more >> %s"] = "had 13 bytes when it was opened, and now has 18",
        ["touch --date yesterday %s"] = "was changed after it was opened",
      }
      for command, message in pairs(changes) do
        files.write(path, "thirteen long")
        local text = loader(as "uint8", {batch_size = 1})
        text:next()
        files.shell(command, path)
        expect.failure(function() text:next() end, path, message)
        assert.equal(1, text:state_dict().position)
      end
    end)

    it("to go on once it is closed", function()
      files.write(path, "some text")
      local text = loader(as "uint8", {batch_size = 1})
      local rest = text:batches()
      text:close()
      text:close()
      expect.failure(function() rest() end, "the loader is closed")
      expect.failure(function() text.next() end, "with a colon")
    end)
  end)

  it("stops ranks that shuffle differently", function()
    local result = job.run {ranks = 2, code = [[
      local dt = require "dtlua"
      local options = {batch_size = 4, shuffle = true, seed = dt.rank(), placements = {dt.Shard(0)}}
      dt.print(dt.data.loader(dt.arange(8), options):next():sum():item())]]}
    assert.same({1, ""}, {result.status, result.stdout})
    assert.matches("different tensor", result.stderr)
  end)
end)
