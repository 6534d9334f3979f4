-- Loading and saving never turn a value into a quite different one for want of range.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local job = require "spec.support.job"

describe("a value that does not fit", function()
  local path
  before_each(function() path = job.temp_dir() .. "/file" end)

  local function read(values, from, to)
    dt.safetensors.save(path, {x = dt.tensor(values, {dtype = from})})
    return dt.safetensors.open(path):read("x", {dtype = to}):tolist()
  end

  it("is refused by a read, while its neighbour that fits is not", function()
    for _, case in ipairs { -- the last value that fits, what it becomes, and the first that does not
      {"float32", "float16", 65519, 65504, 65520},
      {"float32", "float16", -65519, -65504, -65520},
      {"bfloat16", "float16", 65280, 65280, 65536},
      {"float32", "bfloat16", 255 * 2 ^ 120, 255 * 2 ^ 120, 511 * 2 ^ 119},
      {"float64", "float32", 2 ^ 128 - 2 ^ 104, 2 ^ 128 - 2 ^ 104, 2 ^ 128},
      {"int32", "float16", -65519, -65504, -65520},
      {"int64", "int32", 2 ^ 31 - 1, 2 ^ 31 - 1, 2 ^ 31},
      {"int16", "uint8", 0, 0, -1},
      {"uint8", "int8", 127, 127, 128},
      {"float32", "int8", 127.5, 127, 128},
    } do
      local from, to, fits, rounded, too_large = unpack(case)
      assert.same({1, rounded}, read({1, fits}, from, to))
      expect.failure(function() read({1, too_large, 1}, from, to) end, '"x"', "does not fit " .. to, "read as " .. from)
    end
  end)

  it("is not one that was infinite or NaN already", function()
    local values = read({-math.huge, 0 / 0, math.huge}, "float32", "float16")
    assert.same({-math.huge, true, math.huge}, {values[1], values[2] ~= values[2], values[3]})
  end)

  it("is found at the end of a long array, by npy.load and by a checkpoint, whose state stays as it was", function()
    local long = dt.ones({3, 100000})
    long:select(0, 2)[99999] = 1e5
    dt.npy.save(path .. ".npy", long)
    expect.failure(function() dt.npy.load(path .. ".npy", {dtype = "float16"}) end, "100000 does not fit float16")
    dt.checkpoint.save(path, {a = dt.ones({1}), long = long, step = 1})
    local state = {a = dt.zeros({1}), long = dt.zeros({3, 100000}, {dtype = "float16"}), step = 0}
    expect.failure(function() dt.checkpoint.load(path, state) end, "long: 100000 does not fit float16")
    assert.same({0, 0, 0}, {state.a:item(), state.long:max():item(), state.step})
  end)

  it("is not saved as bfloat16", function()
    local state = {x = dt.tensor({1e39}, {dtype = "float64"})}
    expect.failure(function() dt.checkpoint.save(path, state, {dtype = "bfloat16"}) end,
      "x: 1e+39 does not fit bfloat16; save without dtype")
    assert.is_false(dt.checkpoint.exists(path))
  end)

  it("is refused by an optimizer", function()
    local function optimizer(dtype)
      return dt.optim.SGD({dt.ones({1}, {dtype = dtype, requires_grad = true})}, {momentum = 0.5})
    end
    local saved, narrow = optimizer("float64"):state_dict(), optimizer "float32"
    saved.state[1].momentum_buffer:fill_(2 ^ 127)
    narrow:load_state_dict(saved)
    saved.state[1].momentum_buffer:fill_(2 ^ 128)
    expect.failure(function() narrow:load_state_dict(saved) end, "state[1].momentum_buffer", "does not fit float32")
    assert.equal(2 ^ 127, narrow:state_dict().state[1].momentum_buffer:item())
  end)
end)
