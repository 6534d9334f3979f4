-- What only a whole job can show of the CUDA device: how it starts, and how it ends when something fails.

local job = require "spec.support.job"

local PRELUDE = [[local dt = require "dtlua"; local S, R, rank = dt.Shard, dt.Replicate(), dt.rank(); ]]
local GATHER = [[local x = dt.arange(0, 4, {placements = {S(0)}}); ]]
local FAIL = ([[package.path = "%s/?.lua;" .. package.path; local fail = require("spec.cuda.emulated").fail; ]])
  :format(job.root)

local function run(ranks, code, env, options)
  return job.run {ranks = ranks, code = PRELUDE .. code, env = env, options = options, timeout = 60}
end

local function fails(result, ...)
  assert.equal(1, result.status, result.stderr)
  assert.not_matches("unreachable", result.stdout)
  for _, fragment in ipairs {...} do
    assert.matches(fragment, result.stderr, 1, true)
  end
end

local function notices(result)
  return select(2, result.stderr:gsub("share a GPU", ""))
end

describe("a job on CUDA", function()
  it("fails for a fault that nothing has asked about, also under plain luajit", function()
    local code = [[dt.embedding(dt.tensor({9}, {dtype = "int64"}), dt.ones {4, 1})]]
    fails(run(1, code), "at the end of", "index 9 is out of range")
    local result = job.shell("luajit -e " .. job.quote(PRELUDE .. code),
      {env = {LUA_PATH = ("%s/lua/?.lua;%s/lua/?/init.lua"):format(job.root, job.root)}})
    fails(result, "index 9 is out of range")
  end)

  it("ends when one rank alone has a bad id", function()
    fails(run(2, [[
      local ids = dt.tensor({0, 9}, {dtype = "int64", placements = {S(0)}})
      dt.embedding(ids, dt.ones({4, 1}, {placements = {R}})):full_tensor():tolist()
      dt.barrier()
      print "unreachable"
    ]]), "index 9 is out of range")
  end)

  it("tells ranks that disagree, before and after they have a communicator", function()
    for _, before in ipairs {"", "x:full_tensor(); "} do
      fails(run(2, GATHER .. before .. [[
        print((rank == 0 and x or x:sum()):full_tensor(), "unreachable")
      ]]), "rank 0: all-gather of int64 [4]", "rank 1: all-reduce of int64 []")
    end
    fails(run(2, GATHER .. [[print((x * (rank + 1)):full_tensor(), "unreachable")]]), "different tensors")
  end)

  it("tells ranks that disagree about a replay, whose transfers are not compared, or after one", function()
    local replays = GATHER .. [[
      local gather = dt.capture(function(t) return t:redistribute {R} end)
      local add = dt.capture(function(t) return t:sum():redistribute {R} end)
      for _ = 1, 3 do assert(gather(x):tolist()[4] == 3 and add(x):item() == 6) end
    ]]
    fails(run(2, replays .. [[print((rank == 0 and gather or add)(x), "unreachable")]]), "different captured programs")
    fails(run(2, replays .. [[print((x * (rank + 1)):full_tensor(), "unreachable")]]), "different tensors")
  end)

  it("starts CUDA when a script on the CPU first asks for it", function()
    local result = run(3, [[
      if rank > 0 then
        local pair = dt.mesh({2}, {ranks = {1, 2}, device = "cuda"})
        assert(dt.arange(0, 4, {mesh = pair, placements = {S(0)}}):sum():item() == 6)
      end
      dt.print(dt.default_device())
    ]], nil, {"--device", "cpu"})
    assert.same({0, "cpu\n"}, {result.status, result.stdout}, result.stderr)
  end)
end)

describe("a job on the emulated GPU #emulated", function()
  it("says what is missing, or with auto uses the CPU", function()
    fails(run(1, "", {DTLUA_EMULATED_GPUS = "0"}), "cannot use CUDA: the NVIDIA driver offers no GPU")
    fails(run(1, "", {DTLUA_EMULATED_GPUS = "-1"}), "cannot use CUDA: there is no NVIDIA driver")
    assert.equal("cuda\n", run(1, "print(dt.default_device())", {DTLUA_DEVICE = "auto"}).stdout)
  end)

  it("refuses an NCCL before 2.26, or with auto says why it uses the CPU", function()
    local message = "NCCL 2.25.1 was loaded, but dtlua needs 2.26 or later"
    fails(run(1, "", {DTLUA_EMULATED_NCCL_VERSION = "22501"}), message)
    local result = run(1, "print(dt.default_device())", {DTLUA_EMULATED_NCCL_VERSION = "22501", DTLUA_DEVICE = "auto"})
    assert.equal("cpu\n", result.stdout)
    assert.matches(message, result.stderr, 1, true)
    assert.equal(0, run(1, "", {DTLUA_EMULATED_NCCL_VERSION = "22602"}).status)
  end)

  it("gives its cache to NCCL for a new peer or kind of collective, and keeps it for a known one", function()
    local result = run(2, [[
      local x = dt.arange(0, 16, {placements = {R}}):reshape {4, 4}:redistribute {S(0)}
      local function fill_cache()
        local held = {dt.empty {16}} -- small blocks for the results, which would otherwise empty the cache
        for size = 1, 8 do held[size + 1] = dt.empty {16} end
        pcall(function() while true do held[#held + 1] = dt.empty {2 ^ 18} end end)
        for _, block in ipairs(held) do block:free() end
      end
      local function keeps_cache(communicate)
        fill_cache()
        communicate()
        return dt.memory_stats().cached > 2 ^ 26
      end
      local function all_to_all() x:redistribute {S(1)} end
      local function all_reduce() x:sum():redistribute {R} end
      x:full_tensor()
      dt.print(keeps_cache(all_to_all), keeps_cache(all_reduce), keeps_cache(all_to_all), keeps_cache(all_reduce))
    ]], {DTLUA_EMULATED_MEMORY_MIB = "147", DTLUA_EMULATED_NCCL_CHANNELS = "1"})
    assert.same({0, "false\tfalse\ttrue\ttrue\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("has room for NCCL on NVLink, which takes gigabytes, when its cache has filled the GPU", function()
    local result = run(2, [[
      local function take_all() -- gives the MiB that were free, and leaves them in the cache
        local held = {}
        for _, mib in ipairs {1024, 256, 64} do
          pcall(function() while true do held[#held + 1] = dt.empty {mib * 2 ^ 18} end end)
        end
        local total = 0
        for _, block in ipairs(held) do
          total = total + block:numel() / 2 ^ 18
          block:free()
        end
        return total
      end
      local x = dt.arange(0, 16, {placements = {R}}):reshape {4, 4}:redistribute {S(0)}
      local before = take_all()
      for _, placement in ipairs {R, S(1)} do
        x:redistribute {placement}
        take_all()
      end
      dt.print(x:sum():item(), before - take_all())
    ]], {DTLUA_EMULATED_MEMORY_MIB = "4100", DTLUA_EMULATED_NCCL_CHANNELS = "32"})
    assert.same({0, ("120\t%d\n"):format(32 * (2 + 12 + 12 + 24))}, {result.status, result.stdout}, result.stderr)
  end)

  it("means the CPU by auto on every rank, if one has no GPU", function()
    local rank_command = ("DTLUA_EMULATED_GPUS=$((2 - 2 * OMPI_COMM_WORLD_RANK)) exec %s")
      :format(job.command {code = PRELUDE .. "print(dt.default_device())", options = {"--device", "auto"}})
    local result = job.shell("mpirun --allow-run-as-root --oversubscribe -n 2 sh -c " .. job.quote(rank_command),
      {env = {OMPI_MCA_btl = "self,vader", OMPI_MCA_pml = "ob1"}})
    assert.same({0, "cpu\ncpu\n"}, {result.status, (result.stdout:gsub("\r", ""))}, result.stderr)
    assert.matches("because rank 1 cannot use CUDA", result.stderr, 1, true)
  end)

  it("says once that ranks share a GPU, and then keeps NCCL to groups that do not", function()
    local result = run(4, FAIL .. [[
      local count = require("spec.cuda.emulated").count
      local x = dt.arange(0, 16, {mesh = dt.mesh {2, 2}, placements = {S(0), S(0)}})
      assert(x:sum():item() == 120 and x:redistribute {R, S(0)}:max():item() == 15)
      local before = count "ncclAllGather"
      x:redistribute {S(0), R}
      dt.print(before, count "ncclAllGather")
    ]], {DTLUA_EMULATED_GPUS = "2"})
    assert.same({0, "0\t1\n", 1}, {result.status, result.stdout, notices(result)}, result.stderr)
    assert.matches("ranks 0 and 2 share a GPU", result.stderr, 1, true)
  end)

  it("says so at the first transfer if CUDA is not the default", function()
    local result = run(2, [[
      local x = dt.arange(0, 4, {mesh = dt.mesh({2}, {device = "cuda"}), placements = {S(0)}})
      dt.print(x, x:sum())
    ]], {DTLUA_EMULATED_GPUS = "1"}, {"--device", "cpu"})
    assert.same({0, "[0, 1, 2, 3]\t6\n", 1}, {result.status, result.stdout, notices(result)}, result.stderr)
  end)

  it("uses NCCL on one GPU if each rank has an NCCL_HOSTID of its own", function()
    local result = run(2, FAIL .. [[
      require("dtlua.cli.system").setenv("NCCL_HOSTID", "host" .. rank)
      dt.print(dt.arange(0, 4, {mesh = dt.mesh({2}, {device = "cuda"}), placements = {S(0)}}))
      dt.print(require("spec.cuda.emulated").count "ncclAllGather" > 0)
    ]], {DTLUA_EMULATED_GPUS = "1"}, {"--device", "cpu"})
    assert.same({0, "[0, 1, 2, 3]\ntrue\n", ""}, {result.status, result.stdout, result.stderr})
  end)

  it("gives back its cache before cuBLAS or a CUDA graph takes memory of its own #emulated", function()
    local result = run(1, FAIL .. [[
      local function fill_cache()
        local held = {}
        pcall(function() while true do held[#held + 1] = dt.empty {2 ^ 18} end end)
        for _, block in ipairs(held) do block:free() end
      end
      local rows, weight, ends = dt.ones {3, 4}, dt.ones {2, 4, 4}, dt.tensor({1, 3}, {dtype = "int64"})
      local program = dt.capture(function() return ((rows + 1) * 2 - 1):sum() end, {fuse = false})
      for _ = 1, 2 do program() end
      fill_cache()
      print(program():item(), require("spec.cuda.emulated").count "cudaGraphLaunch")
      fill_cache()
      print(dt.grouped_matmul(rows, weight, ends):sum():item())
    ]], {DTLUA_EMULATED_MEMORY_MIB = "128"})
    assert.same({0, "36\t1\n48\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("collects and empties its cache before it runs out of memory", function()
    local result = run(1, [[
      local held = {}
      local ok, message = pcall(function() while true do held[#held + 1] = dt.empty {2 ^ 20} end end)
      print(ok, #held >= 10, message:match "needed 4 MiB", message:match "free of 64 MiB")
      held = nil
      print(dt.empty {10 * 2 ^ 20}:numel() / 2 ^ 20)
    ]], {DTLUA_EMULATED_MEMORY_MIB = "64"})
    assert.equal("false\ttrue\tneeded 4 MiB\tfree of 64 MiB\n10\n", result.stdout, result.stderr)
  end)

  it("reports an asynchronous error of NCCL's, aborts, and gives no value afterwards", function()
    fails(run(2, FAIL .. GATHER .. [[
      fail "nccl-error"
      local whole = x:full_tensor()
      local ok, message = pcall(whole.tolist, whole)
      assert(not ok and message:find "NCCL failed on rank .*in: all%-gather of int64", message)
      assert(require("spec.cuda.emulated").count "ncclCommAbort" == 1)
      print(whole:tolist(), "unreachable")
    ]]), "cannot use the GPU after an earlier error: NCCL failed")
  end)

  it("computes on while an async transfer is stuck, and stops waiting for that at the timeout", function()
    local result = run(2, FAIL .. [[
      local x = dt.from_local(dt.ones({2, 4}, {dtype = "bfloat16"}), nil, {dt.Partial()}) -- it needs kernels too
      x:redistribute {S(1)}:wait()
      dt.synchronize()
      fail "nccl-hang"
      local stuck = x:redistribute({S(1)}, {async = true})
      dt.print((x:to_local() * 2):sum())
      print(stuck:to_local():tolist(), "unreachable")
    ]], nil, {"--timeout", "1.5"})
    assert.equal("16\n", result.stdout)
    fails(result, "waited 1.5 s for NCCL in: reduce-scatter of bfloat16 [2, 4]")
  end)

  it("has the same deadline at the end of the program", function()
    fails(run(2, FAIL .. GATHER .. [[x:tolist(); fail "nccl-hang"; x:full_tensor()]], nil, {"--timeout", "1.5"}),
      "at the end of", "waited 1.5 s for NCCL in: all-gather of int64 [4]")
  end)

  it("has it too when the host is blocked in a launch, an allocation or a product", function()
    for call, code in pairs {
      ["[^,]+"] = "for _ = 1, 3000 do whole:add_(1) end", -- which fills the queue
      cudaMalloc = "fail 'blocking-call'; dt.empty {2 ^ 20}",
      cublasLtMatmul = "fail 'blocking-call'; square:matmul(square)",
    } do
      local result = run(2, FAIL .. GATHER .. [[
        x:tolist()
        fail "nccl-hang"
        local whole, square = x:full_tensor(), dt.ones {4, 4}
        square:matmul(square):free() -- so that the next product allocates nothing
        dt.barrier()
      ]] .. code .. "; print 'unreachable'", nil, {"--timeout", "1.5"})
      fails(result)
      assert.matches("^dtlua: rank %d was blocked inside CUDA for 1.5 s, in " .. call .. ", behind: all%-gather",
        result.stderr)
      assert.equal(1, select(2, result.stderr:gsub("was blocked", "")))
    end
  end)

  it("has none for a script that does something else while a transfer is under way", function()
    local result = run(2, GATHER .. [[
      x:tolist()
      local whole = x:full_tensor()
      require("dtlua.cli.system").sleep(2)
      dt.print(whole:sum())
    ]], nil, {"--timeout", "1.5"})
    assert.same({0, "6\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("sums in the order of the mesh where two groups hold the same terms, also in a gradient", function()
    local result = run(6, FAIL .. [[
      local term = dt.full({6}, ({1e8, 1, -1e8})[rank % 3 + 1])
      local total = dt.from_local(term, dt.mesh {2, 3}, {R, dt.Partial()}):full_tensor():sum()
      local weight = dt.ones({6}, {mesh = dt.mesh {2, 3}, requires_grad = true});
      (weight * dt.from_local(term:unsqueeze(0), weight.mesh, {R, S(0)})):sum():backward()
      local count = require("spec.cuda.emulated").count
      dt.print(total, weight.grad:sum(), count "ncclAllReduce" + count "ncclReduceScatter")
    ]])
    assert.same({0, "0\t0\t0\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("names a frozen rank when a wait for NCCL times out", function()
    fails(run(2, FAIL .. GATHER .. [[
      local ffi = require "ffi"
      ffi.cdef "int raise(int);"
      fail "nccl-hang"
      local whole = x:full_tensor()
      dt.barrier()
      if rank == 1 then ffi.C.raise(19) end
      print(whole:tolist(), "unreachable")
    ]], nil, {"--timeout", "2"}), "for NCCL in: all-gather", "rank 1 on host", "stopped or frozen")
  end)

  it("goes on in a new epoch after NCCL's work was cut short, without the tensors that it may have spoiled", function()
    local result = run(2, FAIL .. GATHER .. [[
      local C = require("dtlua.base.native").C
      local on_cpu = dt.ones({2}, {device = "cpu"})
      fail "nccl-hang"
      local doubled = x:full_tensor() * 2
      dt.barrier()
      if rank == 1 then C.dt_raise_alarm "boom" else print(select(2, pcall(doubled.tolist, doubled))) end
      assert(C.dt_start_epoch() == 0)
      dt.print(select(2, pcall(doubled.tolist, doubled)))
      local new = dt.arange(0, 4, {placements = {S(0)}})
      local twice = dt.capture(function(t) return (t * 2):redistribute({R}, {async = true}) + 1 end)
      for _ = 1, 3 do assert(twice(new):sum():item() == 16) end
      dt.print(on_cpu:sum(), new)
    ]])
    assert.equal(0, result.status, result.stderr)
    assert.matches("rank 1 has failed: boom\n.*values were lost.*\n2\t%[0, 1, 2, 3%]\n$", result.stdout)
  end)

  it("can be interrupted while it waits for NCCL", function()
    fails(run(2, FAIL .. GATHER .. [[
      local ffi = require "ffi"
      ffi.cdef "void *signal(int, void (*)(void)); unsigned ualarm(unsigned, unsigned);"
      fail "nccl-hang"
      local whole = x:full_tensor()
      ffi.C.signal(14, require("dtlua.base.native").C.dt_interrupt)
      ffi.C.ualarm(100000, 0)
      print(whole:tolist(), "unreachable")
    ]]), "interrupted in: all-gather")
  end)

  it("sets no deadline for its own kernels", function()
    local result = run(1, "print(dt.ones {2 ^ 21}:exp():sum():gt(0):item())", nil, {"--timeout", "0.001"})
    assert.same({0, "true\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("runs the benchmark's rows for a GPU", function()
    local result = job.shell("luajit bench/run.lua --alone --small --rounds 1 --seconds 0.001 --tokens 3",
      {cwd = job.root})
    assert.equal(0, result.status, result.stderr)
    for _, row in ipairs {"attention", "eager Llama step", "captured Llama step, peak memory", "Llama token", "pack",
      "add", "sum", "bfloat16 product", "sharded add", "GPT-2 token"} do
      assert.matches("| " .. row, result.stdout, 1, true)
    end
  end)
end)
