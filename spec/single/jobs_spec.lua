-- What only a whole job can show: disagreement between ranks, output, and the use of memory.

local job = require "spec.support.job"

local PRELUDE = [[local dt = require "dtlua"; local S, R, rank = dt.Shard, dt.Replicate(), dt.rank(); ]]

local function run(ranks, code, options)
  options = options or {}
  options.ranks, options.code = ranks, PRELUDE .. code
  return job.run(options)
end

local function succeeds(result, stdout)
  assert.equal(0, result.status, result.stderr)
  assert.equal(stdout, result.stdout)
end

local function fails(result, ...)
  assert.equal(1, result.status, result.stderr)
  assert.not_matches("unreachable", result.stdout)
  for _, fragment in ipairs { ... } do
    assert.matches(fragment, result.stderr, 1, true)
  end
end

for transport, shared_memory in pairs { ["shared memory"] = "1", messages = "0" } do
  describe("ranks that disagree over " .. transport, function()
    local function disagree(code, options)
      return run(2, code, { env = { DTLUA_SHARED_MEMORY = shared_memory }, options = options, timeout = 30 })
    end

    it("are told when only one gathers", function()
      fails(disagree [[
        local x = dt.arange(0, 4, {placements = {S(0)}})
        if rank == 0 then x:full_tensor() end
        dt.barrier()
        print "unreachable"
      ]], "rank 0: all-gather of int64 [4]", "rank 1: barrier")
    end)

    it("are told when one finishes while another waits", function()
      fails(disagree [[
        local total = dt.arange(0, 4, {placements = {S(0)}}):sum()
        if rank == 0 then print(total:item(), "unreachable") end
      ]], "rank 0: all-reduce", "rank 1: the end of the program")
    end)

    it("are told when their shapes differ", function()
      fails(disagree [[
        dt.distribute_tensor(dt.zeros {4 + 2 * rank}, nil, {S(0)}):full_tensor()
        print "unreachable"
      ]], "[4]", "[6]")
    end)

    it("are told when they gather in different orders", function()
      fails(disagree [[
        local a, b = dt.tensor({1, 2}, {placements = {S(0)}}), dt.tensor({10, 20}, {placements = {S(0)}})
        print((rank == 0 and a or b):full_tensor(), "unreachable")
      ]], "different tensors")
    end)

    it("are told when they swap tensors that differ only by a number or a write", function()
      for _, pair in ipairs { "x * 1, x * 10", "x:clone(), x:clone():add_(x)", "x:clone(), x:clone():zero_()" } do
        fails(disagree(([[
          local x = dt.tensor({1, 2}, {placements = {S(0)}})
          local a, b = %s
          print((rank == 0 and a or b):full_tensor(), "unreachable")
        ]]):format(pair)), "different tensors")
      end
    end)

    it("end the job when one alone has a bad id", function()
      fails(disagree [[
        local ids = dt.tensor({0, 9}, {dtype = "int64", placements = {S(0)}})
        print(dt.embedding(ids, dt.ones({4, 1}, {placements = {R}})):full_tensor(), "unreachable")
      ]], "embedding", "9")
    end)

    it("cannot go on by catching the error", function()
      fails(disagree [[
        local x = dt.zeros({4 + rank}, {placements = {S(0)}})
        pcall(x.full_tensor, x)
        dt.barrier()
        print "unreachable"
      ]], "earlier error")
    end)

    it("stop waiting at the timeout", function()
      fails(disagree([[
        while rank == 1 do end
        dt.barrier()
      ]], { "--timeout", "0.3" }), "rank 0 waited 0.3 s for rank 1", "barrier")
    end)
  end)
end

describe("a job", function()
  it("compares replicas under --check", function()
    local code = [[dt.from_local(dt.tensor {rank + 1}, nil, {R})]]
    succeeds(run(2, code), "")
    fails(run(2, code, { options = { "--check" } }), "values differ")
  end)

  it("shows the callers of an error inside a scope", function()
    fails(run(1, [[
      local function inner() dt.ones {2}:sum(5) end
      local function outer() inner() end
      dt.mesh():use(function() dt.scope(outer) end)
    ]]), ":1: sum", ":2\n", ":3\n")
  end)

  it("keeps a temporary generator alive while an op uses it", function()
    succeeds(run(1, [[
      local held = dt.generator(7)
      local expected = dt.dropout(dt.ones {64}, 0.5, {generator = held})
      jit.off(); collectgarbage("setpause", 0); collectgarbage("setstepmul", 1e6); collectgarbage()
      print(dt.dropout(dt.ones {64}, 0.5, {generator = dt.generator(7)}):eq(expected):all():item())
    ]]), "true\n")
  end)

  it("can be interrupted in a wait", function()
    fails(run(2, [[
      local ffi = require "ffi"
      ffi.cdef "void *signal(int, void (*)(void)); unsigned ualarm(unsigned, unsigned);"
      while rank == 1 do end
      ffi.C.signal(14, require("dtlua.base.native").C.dt_interrupt)
      ffi.C.ualarm(100000, 0)
      dt.barrier()
    ]]), "interrupted in: barrier")
  end)

  it("raises no alarm when ranks do different local work, or use different meshes", function()
    succeeds(run(3, [[
      for _ = 1, rank do local _ = dt.ones {3} * 2 end
      local pair = dt.mesh({2}, {ranks = {2, 1}})
      if pair:coordinate() then dt.ones({4}, {mesh = pair, placements = {S(0)}}):sum():item() end
      local x = dt.arange(0, 3, {mesh = pair, placements = {S(0)}})
      dt.print((x:redistribute(dt.mesh(), {S(0)}) + dt.ones({3}, {placements = {R}})):sum())
    ]]), "6\n")
  end)

  it("prints global values once, also from a mesh without rank 0", function()
    succeeds(run(3, [[
      local far = dt.tensor({1.5, 2}, {mesh = dt.mesh({2}, {ranks = {2, 1}}), placements = {S(0)}})
      dt.print("values", far, dt.arange(0, 5000, {placements = {S(0)}}), nil)
    ]]), "values\t[1.5, 2]\t[0, 1, 2, ..., 4997, 4998, 4999]\tnil\n")
  end)

  it("finishes an async transfer that nobody waited for", function()
    succeeds(run(2, [[dt.zeros({1e6}, {placements = {S(0)}}):redistribute({R}, {async = true})]]), "")
  end)

  it("refuses a bad setting", function()
    fails(run(1, "", { env = { DTLUA_CHUNK_BYTES = "lots" } }), "DTLUA_CHUNK_BYTES")
  end)

  it("runs under plain luajit, alone or under mpirun, and sets no globals", function()
    local command = ("luajit -e %s"):format(job.quote("setmetatable(_G, {__newindex = error}); " .. PRELUDE .. [[
      dt.print(dt.ones({4}, {placements = {S(0)}}):sum(), dt.world_size())
    ]]))
    local env = {
      LUA_PATH = ("%s/lua/?.lua;%s/lua/?/init.lua"):format(job.root, job.root),
      OMPI_ALLOW_RUN_AS_ROOT = "1",
      OMPI_ALLOW_RUN_AS_ROOT_CONFIRM = "1",
      OMPI_MCA_btl = "self,vader",
    }
    succeeds(job.shell(command, { env = env }), "4\t1\n")
    succeeds(job.shell("mpirun --oversubscribe -n 2 " .. command, { env = env }), "4\t2\n")
  end)

  if os.getenv "DTLUA_TEST_FULL" == "1" then
    for _, shared_memory in ipairs { "1", "0" } do
      it("moves more than 2 GiB in one message, with DTLUA_SHARED_MEMORY=" .. shared_memory, function()
        succeeds(run(2, [[
          local count = 2 ^ 31 + 12345
          local x = dt.zeros({count}, {dtype = "uint8", mesh = dt.mesh {1}})
          x[-1], x[2 ^ 31 - 1] = 7, 5
          local y = x:redistribute(dt.mesh({1}, {ranks = {1}}), {R})
          dt.print(y:sum(), y:argmax() - count, dt.comm_stats().bytes_sent - count)
        ]], { env = { DTLUA_SHARED_MEMORY = shared_memory }, timeout = 300 }), "12\t-1\t0\n")
      end)
    end
  end
end)

describe("memory", function()
  it("stays bounded in a loop that drops 20,000 tensors of 4 MiB, beside a 10 MB Lua heap", function()
    local result = run(2, ([[
      local heap = {}
      while collectgarbage "count" < 10 * 1024 do heap[#heap + 1] = {#heap} end
      for _ = 1, %d do dt.ones({2, 2 ^ 20}, {placements = {S(0)}}) end
      assert(#heap > 0)
      print(io.open "/proc/self/status":read "*a":match "VmHWM:%%s*(%%d+)")
    ]]):format(job.sanitized and 1000 or 20000), { timeout = 200 })
    assert.equal(0, result.status, result.stderr)
    local first, second = result.stdout:match "^(%d+)\n(%d+)\n$"
    assert.is_true(math.max(first, second) < 2 ^ 20, result.stdout)
  end)

  if not job.sanitized then -- which cannot run under a limit on address space
    it("is collected before an op gives up for want of it", function()
      local script = job.write_file(job.temp_dir() .. "/squeeze.lua", PRELUDE .. [[
        local function block() return dt.empty({600, 2 ^ 20}, {dtype = "uint8"}) end
        local held = {}
        local ok, message = pcall(function() while true do held[#held + 1] = block() end end)
        assert(not ok and #held >= 2 and message:find "600 MiB", message)
        local last = table.remove(held)
        held = nil
        last[{0, 0}] = 1
        print((last + 1)[{0, 0}]:item())
      ]])
      succeeds(job.shell(("ulimit -v 4000000; %s/bin/dtlua %s"):format(job.quote(job.root), job.quote(script))), "2\n")
    end)
  end
end)
