-- What every public function does with arguments that it cannot use.

local arity = require "dtlua.base.arity"
local dt = require "dtlua"
local expect = require "spec.support.expect"
local ffi = require "ffi"
local job = require "spec.support.job"
local reference = require "dtlua.reference"

local function objects()
  local path, model = job.temp_dir() .. "/weights", dt.nn.Sequential {dt.nn.Linear(2, 2)}
  dt.safetensors.save(path, model:state_dict())
  return {
    mesh = dt.mesh(), generator = dt.generator(0), program = dt.capture(dt.neg), module = model, ModuleList = model,
    optimizer = dt.optim.SGD(model), loader = dt.data.loader(dt.ones {2}, {batch_size = 1}),
    file = dt.safetensors.open(path), save = dt.checkpoint.save(job.temp_dir(), model, {async = true}),
  }
end

describe("an argument past the last", function()
  it("is refused by every function and method, also after nils", function()
    local receivers, dropped, tried = objects(), {}, 0
    for _, entry in ipairs(reference.entries()) do
      local owner, method = entry.name:match "^(%w+):(.*)"
      local fn = receivers[owner] and receivers[owner][method] or entry.value
      local takes_any = entry.signature:find "%.%.%." or method == "init"
      if entry.signature:find "%(" and fn and not takes_any then
        local ok, message = pcall(function() return (fn(receivers[owner], nil, nil, nil, nil, nil, "surplus")) end)
        -- One that takes `...` checks the rest itself, after it has refused the nils.
        local variadic = debug.getinfo(arity.original(type(fn) == "table" and fn.init or fn), "u").isvararg
        tried = tried + 1
        if ok or not (variadic or message:find '_spec.lua:%d+: .*unexpected argument the string "surplus"') then
          dropped[#dropped + 1] = entry.name
        end
      end
    end
    assert.same({}, dropped)
    assert(tried > 200)
  end)

  it("is refused by the functions that take any number", function()
    local x = dt.ones {2, 2}
    expect.failure(function() x:reshape({4}, nil, 1) end, "reshape: unexpected argument 1")
    expect.failure(function() x:reshape(4, nil, 1) end, "reshape")
    expect.failure(function() dt.einsum("ij,jk", x, x, nil, x) end, "has 2 operands, but the call has 4")
    expect.failure(function() dt.pipeline({dt.neg}, {loss = dt.sum}):step(x, nil, nil, x) end, "as a list")
  end)

  it("is refused by a layer, which would drop a second result of the layer before it", function()
    expect.failure(function() dt.nn.Linear(2, 2)(dt.ones {2}, dt.ones {2}) end, "Linear: unexpected argument a tensor")
    expect.failure(function() dt.nn.ReLU(true) end, "ReLU: unexpected argument true")
  end)

  it("may be nil", function()
    assert.equal(-1, dt.neg(dt.ones {}, nil, nil):item())
  end)
end)

describe("a NULL pointer, which equals nil,", function()
  it("works or is refused at the user's line, in any place of any function", function()
    local null, faults = ffi.new "void *", {}
    local firsts = {dt.ones({2, 2}, {placements = {dt.Shard(0)}}), {2}, 2, dt.nn.Linear(2, 2)}
    for _, entry in ipairs(reference.entries()) do
      for _, first in ipairs(entry.signature:find "%(" and entry.value and entry.name ~= "dt.print" and firsts or {}) do
        for _, arguments in ipairs {{null}, {first, null}, {first, first, null}, {first, null, first}} do
          local ok, message = pcall(function() return (entry.value(unpack(arguments))) end)
          if not (ok or tostring(message):find "^spec/single/arguments_spec.lua:") then faults[entry.name] = message end
        end
        firsts[1] = dt.ones({2, 2}, {placements = {dt.Shard(0)}}) -- it may have been freed
      end
    end
    assert.same({}, faults)
  end)

  it("is refused as an option", function()
    expect.failure(function() dt.zeros({2}, {mesh = ffi.new "void *"}) end, 'the option "mesh" is a NULL pointer')
  end)
end)

describe("a NaN", function()
  it("reads as one, whatever its bits", function()
    for dtype, memory in pairs {
      bfloat16 = ffi.new("uint16_t[1]", 0xFFFF), float16 = ffi.new("uint16_t[1]", 0xFFC1),
      float32 = ffi.new("uint32_t[1]", 0xFFFD1234), float64 = ffi.new("int64_t[1]", -2),
      complex64 = ffi.new("uint32_t[2]", 0xFFFFFFFF),
    } do
      local x = dt.from_pointer(memory, {1}, {dtype = dtype})
      for _, value in ipairs {x:item(), x:tolist()[1] or "nothing"} do
        local number = dtype == "complex64" and value.im or value
        assert(type(number) == "number" and number ~= number, dtype)
      end
    end
  end)
end)
