-- Assertions and set-up that the specs of the core share.

local assert = require "luassert"
local dt = require "dtlua"

local expect = {}

--- `fn` must fail, at a line of a spec, with a message that holds each fragment.
function expect.failure(fn, ...)
  local ok, message = pcall(fn)
  assert.is_false(ok, "expected an error with: " .. table.concat({ ... }, ", "))
  assert.matches("_spec%.lua:%d+: ", message)
  for _, fragment in ipairs { ... } do
    assert.matches(fragment, message, 1, true)
  end
end

--- `fn` must move no tensor data. Gives its result.
function expect.no_traffic(fn)
  local before = dt.comm_stats()
  local result = fn()
  local after = dt.comm_stats()
  after.messages = before.messages -- which counts comparisons too
  assert.same(before, after)
  return result
end

--- The bytes of the tensors that can still be reached. Weak tables, finalizers and the tape each delay some by a
--- collection, and compiled code may hold others.
function expect.live_bytes()
  jit.flush()
  local live, steady = -1, 0
  while steady < 2 do
    collectgarbage()
    local now = dt.memory_stats().live
    live, steady = now, now == live and steady + 1 or 0
  end
  return live
end

--- Defines a test for the first ranks of a job that has enough of them. The others sit it out.
function expect.on_mesh(it, shape, name, test)
  local size = 1
  for _, length in ipairs(shape) do
    size = size * length
  end
  if dt.world_size() >= size then
    it(name, function()
      local mesh = dt.mesh(shape)
      if mesh:coordinate() then
        mesh:use(test, mesh)
      end
    end)
  end
end

return expect
