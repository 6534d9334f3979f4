-- Sharing memory by pointer and by DLPack.

local ffi = require "ffi"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local job = require "spec.support.job"

-- As dlpack.h lays them out.
ffi.cdef [[
  typedef struct {
    void *data; struct { int32_t device_type, device_id; } device; int32_t ndim;
    struct { uint8_t code, bits; uint16_t lanes; } dtype; int64_t *shape, *strides; uint64_t byte_offset;
  } DLTensor;
  struct DLManagedTensor { DLTensor dl_tensor; void *manager_ctx; void (*deleter)(struct DLManagedTensor *); };
  struct DLManagedTensorVersioned {
    struct { uint32_t major, minor; } version; void *manager_ctx; void (*deleter)(struct DLManagedTensorVersioned *);
    uint64_t flags; DLTensor dl_tensor;
  };
  int spec_thread_create(unsigned long *, void *, void *, void *) __asm__("pthread_create");
  int spec_thread_join(unsigned long, void *) __asm__("pthread_join");
]]

local CPU = {device = "cpu"}

local function collect()
  for _ = 1, 3 do
    collectgarbage()
    dt.memory_stats()
  end
  return dt.memory_stats().live
end

local function floats(...)
  return ffi.new("float[?]", select("#", ...), ...)
end

describe("from_pointer", function()
  it("shares an array in both directions", function()
    local array = floats(1, 2, 3, 4, 5, 6)
    local x = dt.from_pointer(array, {2, 3})
    assert.same({"float32", "cpu"}, {x.dtype, x.device})
    array[0] = 10
    x[1]:mul_(2)
    assert.same({{10, 2, 3}, {8, 10, 12}}, x:tolist())
    assert.equal(12, array[5])
  end)

  it("takes strides, offsets, 0-d and empty shapes, and any dtype", function()
    local array = floats(1, 2, 3, 4, 5, 6)
    assert.same({{1, 4}, {2, 5}, {3, 6}}, dt.from_pointer(array, {3, 2}, {stride = {1, 3}}):tolist())
    assert.same({{2, 4}, {2, 4}}, dt.from_pointer(array + 1, {2, 2}, {stride = {0, 2}, owner = array}):tolist())
    assert.equal(1, dt.from_pointer(array, {}):item())
    assert.equal(0, dt.from_pointer(ffi.cast("float *", 0), {0, 3}):sum():item())
    assert.same({0, 1}, dt.from_pointer(array, {2}, {dtype = "bfloat16"}):tolist())
    for element, dtype in pairs {int8_t = "int8", uint8_t = "uint8", int64_t = "int64", double = "float64",
      bool = "bool", int32_t = "int32", ["complex float"] = "complex64"} do
      assert.equal(dtype, dt.from_pointer(ffi.new(element .. "[2][2]"), {2, 2}).dtype)
    end
  end)

  it("keeps the owner just as long as any tensor uses the memory", function()
    local alive, holder = setmetatable({}, {__mode = "v"}), {}
    local function make()
      local owner = {floats(1, 2, 3, 4)}
      alive[1], holder.view = owner, dt.from_pointer(owner[1] + 0, {4}, {owner = owner})[{{2, 4}}]
    end
    make()
    collect()
    assert.is_not_nil(alive[1])
    assert.same({3, 4}, holder.view:tolist())
    holder.view:free()
    collect()
    assert.is_nil(alive[1])
  end)

  it("gives right answers when two tensors on one array overlap", function()
    local array = floats(1, 2, 3, 4)
    dt.from_pointer(array, {2, 2}):add_(dt.from_pointer(array, {2, 2}, {stride = {1, 2}}))
    assert.same({2, 5, 5, 8}, {array[0], array[1], array[2], array[3]})
    local x = dt.tensor({{1, 2}, {3, 4}}, CPU)
    x:copy_(dt.from_pointer(x:data_ptr(), {2, 2}, {stride = {1, 2}}))
    assert.same({{1, 3}, {2, 4}}, x:tolist())
  end)

  it("refuses to write to const or interleaved memory, also in a replay", function()
    local array = floats(1, 2, 3, 4)
    local constant = dt.from_pointer(ffi.cast("const float *", array), {4}, {owner = array})
    expect.failure(function() constant[{{1, 3}}]:zero_() end, "read-only", "clone()")
    expect.failure(function() dt.from_pointer(array, {3, 2}, {stride = {1, 1}}):add_(1) end, "same memory")
    local double = dt.capture(function(x) x:mul_(2) end)
    double(dt.ones({4}, CPU))
    expect.failure(function() double(constant) end, "read-only")
    assert.same({1, 2, 3, 4}, constant:tolist())
  end)

  it("refuses memory that cannot hold the tensor", function()
    local array = floats(1, 2, 3, 4)
    for fragment, call in pairs {
      ["reach 20 bytes, but the array has 16"] = {array, {5}},
      ["reach 28 bytes"] = {array, {2, 2}, {stride = {4, 2}}},
      ["cannot be negative"] = {array + 3, {4}, {stride = {-1}}},
      ["strides are too large"] = {array + 0, {2 ^ 20}, {stride = {2 ^ 53}}},
      ["stride has 1 entries"] = {array, {2, 2}, {stride = {1}}},
      ["negative size"] = {array, {-1}},
      ["not aligned for float32"] = {ffi.cast("float *", ffi.cast("char *", array) + 1), {1}},
      ["is NULL"] = {ffi.cast("float *", 0), {1}},
      ["C type void"] = {ffi.cast("void *", array), {1}},
      ["needs an FFI pointer or array, but got a table"] = {{1}, {1}},
      ["but got a tensor"] = {dt.ones {1}, {1}},
    } do
      expect.failure(function() dt.from_pointer(unpack(call)) end, "from_pointer: ", fragment)
    end
  end)
end)

describe("data_ptr", function()
  it("points at a view's first element, and keeps the memory", function()
    local before = collect()
    local function check()
      local pointer, stride = dt.scope(function()
        return dt.arange(0, 12, CPU):reshape {3, 4}:transpose(0, 1)[{{1, 3}}]:data_ptr()
      end)
      assert.equal(before + 96, collect())
      assert.same({{1, 4}, 1, 10}, {stride, tonumber(pointer[0]), tonumber(pointer[1 + 2 * 4])})
    end
    check()
    assert.equal(before, collect())
  end)

  it("lets views and backward hear of a write", function()
    local x = dt.tensor({{1, 2}, {3, 4}}, CPU)
    local flat = x:transpose(0, 1):reshape {4}
    local loss = (x * dt.ones({2, 2}, {device = "cpu", requires_grad = true})):sum()
    x:data_ptr()[1] = 20
    x:mark_written()
    assert.same({1, 3, 20, 4}, flat:tolist())
    expect.failure(function() loss:backward() end, "backward")
  end)

  for _, method in ipairs {"data_ptr", "to_dlpack"} do
    it("refuses what has no memory of its own to share, as " .. method, function()
      local function refuses(x, fragment)
        expect.failure(function() x[method](x) end, method .. ": ", fragment)
      end
      refuses(dt.ones({2}, {mesh = dt.mesh()}), "to_local()")
      refuses(dt.ones({2}, {requires_grad = true}), "detach()")
      refuses(dt.ones {2, 2}:transpose(0, 1):reshape {4}, "clone()")
      expect.failure(function() dt.capture(function(x) x[method](x) end)(dt.ones {2}) end, "inside dt.capture")
    end)
  end

  it("is refused in a plan, where from_pointer works", function()
    local result = job.run {options = {"plan", "-n", "2"}, code = [[
      local x = require("dtlua").from_pointer(require("ffi").new "float[4]", {4})
      assert(x:add(1):numel() == 4)
      x:data_ptr()
    ]]}
    assert.matches(":3: data_ptr: tensors have no memory to share in a plan", result.stderr, 1, true)
  end)
end)

for _, form in ipairs {"struct DLManagedTensorVersioned", "struct DLManagedTensor"} do
  local legacy = form == "struct DLManagedTensor"

  describe("DLPack's " .. form, function()
    local array, shape, strides = floats(0, 1, 2, 3, 4, 5, 6), ffi.new("int64_t[2]", 3, 2), ffi.new("int64_t[2]", 1, 3)
    local foreign, managed, deletions

    before_each(function()
      foreign, deletions = ffi.new(form), 0
      managed = ffi.cast(form .. " *", foreign)
      foreign.dl_tensor = {array, {1, 0}, 2, {2, 32, 1}, shape, strides, 4}
      foreign.deleter = function(self) deletions = deletions + (self == managed and 1 or 100) end
      if not legacy then foreign.version.major = 1 end
    end)

    it("comes in with its strides and offset, and is deleted once, after its last view", function()
      local x = dt.from_dlpack(managed)
      assert.same({{1, 4}, {2, 5}, {3, 6}}, x:tolist())
      expect.failure(function() dt.from_dlpack(managed) end, "taken over already")
      local row = x[1]
      x:free()
      assert.equal(0, deletions)
      row:free()
      assert.equal(1, deletions)
      collect()
      assert.equal(1, deletions)
    end)

    it("may have no strides and no deleter", function()
      foreign.dl_tensor.strides, foreign.deleter = nil, nil
      assert.same({{1, 2}, {3, 4}, {5, 6}}, dt.scope(function() return dt.from_dlpack(managed):tolist() end))
    end)

    it("stays the caller's when it is refused", function()
      local tensor = foreign.dl_tensor
      local function refused(fragment)
        expect.failure(function() dt.from_dlpack(managed) end, "from_dlpack: ", fragment)
      end
      expect.failure(function() dt.capture(function() dt.from_dlpack(managed) end)() end, "inside dt.capture")
      expect.failure(function() dt.from_dlpack(ffi.cast("void *", managed)) end, "but got void *")
      tensor.ndim = 9
      refused "at most 8 dims"
      tensor.device.device_type = 10
      refused "device type 10"
      tensor.dtype.code = 1
      refused "no dtype uint32"
      tensor.dtype.lanes = 4
      refused "4 lanes"
      if not legacy then
        foreign.version.major = 2
        refused "DLPack 2.0"
      end
      collect()
      assert.equal(0, deletions)
    end)

    it("goes out with DLPack's codes, and holds the memory until any thread deletes it", function()
      for dtype, code in pairs {bool = {6, 8}, uint8 = {1, 8}, int16 = {0, 16}, float16 = {2, 16},
        bfloat16 = {4, 16}, float64 = {2, 64}, complex64 = {5, 64}} do
        local x = dt.zeros({2, 3}, {dtype = dtype})
        local out = x:transpose(0, 1):to_dlpack {legacy = legacy}
        local t = out.dl_tensor
        assert.same({x.device == "cpu" and 1 or 2, code[1], code[2], 1, 2},
          {t.device.device_type, t.dtype.code, t.dtype.bits, t.dtype.lanes, t.ndim})
        assert.is_true(t.data == x:data_ptr() and t.shape[0] == 3 and t.strides[0] == 1 and t.strides[1] == 3)
        out.deleter(out)
      end
      local out = dt.scope(function() return dt.ones {100}:to_dlpack {legacy = legacy} end)
      local before, thread = collect(), ffi.new "unsigned long[1]"
      assert.equal(0, ffi.C.spec_thread_create(thread, nil, ffi.cast("void *", out.deleter), out))
      ffi.C.spec_thread_join(thread[0], nil)
      dt.synchronize()
      assert.equal(before - 400, collect())
    end)

    it("makes a round trip on the default device, and frees everything after it", function()
      dt.synchronize()
      local before = collect()
      dt.scope(function()
        local x = dt.arange(0, 4)
        dt.from_dlpack(x:to_dlpack {legacy = legacy}):mul_(3)
        assert.same({0, 3, 6, 9}, x:tolist())
      end)
      dt.synchronize()
      assert.equal(before, collect())
    end)

    it("keeps memory read-only", function()
      if legacy then
        local x = dt.from_pointer(ffi.cast("const float *", array), {2})
        return expect.failure(function() x:to_dlpack {legacy = true} end, "read-only")
      end
      foreign.flags = 1
      dt.scope(function()
        local x = dt.from_dlpack(managed)
        expect.failure(function() x:zero_() end, "read-only")
        local out = x:to_dlpack()
        assert.equal(1, tonumber(out.flags))
        out.deleter(out)
      end)
      assert.equal(1, deletions)
    end)
  end)
end

describe("on a GPU", function()
  if dt.default_device() ~= "cuda" then return end

  it("external memory is released only when the queued work is done, and must be on this rank's GPU", function()
    local x = dt.ones {1000}
    local out = x:to_dlpack()
    local deleter, deletions = out.deleter, 0
    out.deleter = function(self)
      deletions = deletions + 1
      deleter(self)
    end
    out.dl_tensor.device.device_id = 5
    expect.failure(function() dt.from_dlpack(out) end, "on GPU 5, but this rank uses GPU 0")
    out.dl_tensor.device.device_id = 0
    local sum = dt.scope(function() return dt.from_dlpack(out):sum() end)
    assert.equal(0, deletions)
    dt.synchronize()
    assert.same({1, 1000}, {deletions, sum:item()})
  end)
end)
