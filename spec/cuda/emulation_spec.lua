-- The emulated GPU runs the correct programs of scenarios.cu, and catches the fault planted in each.

local job = require "spec.support.job"

local program = (os.getenv "DTLUA_CUDA_MODULE" or ""):gsub("[^/]*$", "", 1) .. "scenarios"

--- All that a scenario prints, and whether it ended well.
local function run(name, planted, env)
  env = env or {}
  env.DTLUA_EMULATED_ORDER = env.DTLUA_EMULATED_ORDER or "forward"
  local command = ("ulimit -c 0; %s %s %s 2>&1 | cat; exit ${PIPESTATUS[0]}")
    :format(job.quote(program), name, planted and "planted" or "")
  local result = job.shell(command, {env = env})
  return (result.stdout:gsub("\n$", "")), result.status == 0
end

-- The fault, its scenario, the right output, and a pattern for the output with the fault.
local FAULTS = {
  {"a missing synchronisation", "host_sync", "1 2 3", "^nan nan nan$"},
  {"a copy on the wrong stream", "stream", "1 2 3", "^nan nan nan$"},
  {"a read that does not wait for another stream's write", "read_after_write", "1 2 3", "^nan nan nan$"},
  {"a write that does not wait for another stream's read", "write_after_read", "1 2 3", "^7 8 9$"},
  {"pinned memory reused before its copy has run", "staging", "1", "^2$"},
  {"threads at different barriers", "divergence", "1", "different barriers: .*scenarios.cu:%d+"},
  {"a lane outside its own mask", "warp", "19 17 17 20 514 1", "lane 1%d is not in the mask fffc0000"},
  {"an empty grid", "grid", "1", "cannot launch 0 x 1 x 1 blocks"},
  {"a write one element past the end", "overrun", "1 2 3", "out of bounds: thread %(3, 0, 0%).* writes 4 bytes"},
  {"a vector read past the end", "overread", "1 2 3 4", "out of bounds: .* reads 16 bytes"},
  {"a misaligned vector", "alignment", "5 6 7 8", "misaligned address: .* reads 16 bytes"},
  {"a kernel that reads host memory", "host_pointer", "1 2 3 4", "a kernel uses host memory"},
  {"a kernel that reads freed memory", "freed", "1 2 3 4", "out of bounds"},
  {"a host read of device memory", "host_read", "1 2 3", "the host touched device memory"},
  {"a copy in the wrong direction", "direction", "1 2 3", "do not fit the direction"},
  {"a bad leading dimension", "product", "22 28", "leading dimension.*cublasGemmEx: error 7"},
  {"a bias on the host", "product_with_bias", "32 39", "device allocation.*cublasLtMatmul: error 7"},
  {"mismatched NCCL counts", "counts", "10 12 14", "mismatched NCCL calls: .*count [23].*count [23]"},
  {"a stream used while an NCCL call is in progress", "in_progress", "0 1 10 11", "^nan nan nan nan$"},
  {"sends and receives that need a group", "group", "10 11", "^never finishes$"},
  {"hosts that wait for each other to connect", "first_use", "10 11", "^await_result: error 7$"},
  {"a host buffer given to NCCL", "host_buffer", "2 3", "ncclBroadcast: .*device allocation"},
  {"two NCCL ranks on one GPU", "shared_gpu", "2", "error 5"},
}

describe("the #emulated GPU", function()
  for _, case in ipairs(FAULTS) do
    local fault, scenario, right, symptom = unpack(case)
    it("catches " .. fault, function()
      for _, order in ipairs {"forward", "reverse"} do
        assert.same({right, true}, {run(scenario, false, {DTLUA_EMULATED_ORDER = order})})
      end
      assert.matches(symptom, (run(scenario, true)))
    end)
  end

  it("catches a missing barrier, in one warp order or the other", function()
    for scenario, order in pairs {barrier_first = "forward", barrier_last = "reverse"} do
      assert.equal("8256 8256", (run(scenario, false, {DTLUA_EMULATED_ORDER = order})))
      assert.matches("nan", (run(scenario, true, {DTLUA_EMULATED_ORDER = order})))
    end
  end)

  it("guards device memory without protection keys too", function()
    assert.equal("1 2 3", (run("host_read", false, {DTLUA_EMULATED_PORTABLE = "1"})))
    assert.matches("the host touched device memory", (run("host_read", true, {DTLUA_EMULATED_PORTABLE = "1"})))
  end)

  it("runs cuRAND's Philox", function()
    assert.equal("0.0100588", (run "philox"))
  end)

  it("drops NaN from NCCL's maximum, as NCCL does", function()
    assert.equal("1 2", (run "maximum"))
  end)

  it("takes ranks with different NCCL_HOSTIDs to be on different GPUs", function()
    assert.equal("2", (run("shared_gpu", true, {SEPARATE_HOSTS = "1"})))
  end)

  it("injects failures", function()
    assert.equal("cudaMalloc: error 2", (run("overread", false, {DTLUA_EMULATED_FAILURE = "allocation:2"})))
    assert.matches("remote process", (run("counts", false, {DTLUA_EMULATED_FAILURE = "nccl-error"})))
    assert.equal("never finishes", (run("counts", false, {DTLUA_EMULATED_FAILURE = "nccl-hang"})))
  end)
end)
