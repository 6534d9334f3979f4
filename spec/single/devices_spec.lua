-- Choosing a device on machines that lack some part of CUDA. Each test makes such a machine in a folder.

local job = require "spec.support.job"

local LIBRARY = os.getenv "DTLUA_LIBRARY" or job.root .. "/build/libdtlua.so"
local DRIVER = [[
  int cuInit(unsigned flags) { return ANSWER; }
  int cuGetErrorString(int error, const char **text) { *text = "nothing here"; return 0; }
]]

--- `driver` is what its cuInit answers, or false for a file that does not load. A module never loads.
local function machine(parts)
  local folder = job.temp_dir()
  local script = ("cp %s %s/dtlua-job ."):format(job.quote(LIBRARY), job.quote(LIBRARY:match "^(.*)/"))
  if parts.module then job.write_file(folder .. "/libdtlua_cuda.so", "") end
  job.write_file(folder .. "/libcuda.so.1", "")
  if parts.driver then script = script .. (" && cc -shared -DANSWER=%d -x c - -o libcuda.so.1"):format(parts.driver) end
  assert.equal(0, job.shell(script, {cwd = folder, stdin = DRIVER}).status)
  return function(device, code, ranks)
    return job.run {
      ranks = ranks, options = {"--device", device}, code = 'local dt = require "dtlua"; ' .. code,
      env = {
        DTLUA_LIBRARY = folder .. "/libdtlua.so", DTLUA_CUDA_MODULE = false, CUDA_VISIBLE_DEVICES = "7",
        LD_LIBRARY_PATH = folder .. ":" .. (os.getenv "LD_LIBRARY_PATH" or ""),
      },
    }
  end
end

describe("without a usable GPU #cpu", function()
  for _, case in ipairs {
    {name = "no module", parts = {driver = 0}, says = "built without its CUDA module"},
    {name = "no driver", parts = {module = true}, says = "there is no NVIDIA driver"},
    {
      name = "no device", parts = {module = true, driver = 100},
      says = 'offers no GPU (error 100: nothing here), and CUDA_VISIBLE_DEVICES is "7"',
    },
  } do
    it("and " .. case.name .. ", auto quietly means the CPU, and cuda says what is missing", function()
      local run = machine(case.parts)
      local result = run("auto", 'print(dt.default_device(), pcall(function() dt.ones {1}:to "cuda" end))')
      assert.same({0, ""}, {result.status, result.stderr})
      assert.matches("^cpu\tfalse\t.*:1: to: cannot use CUDA: ", result.stdout)
      assert.matches(case.says, result.stdout, 1, true)

      result = run("cuda", 'print "unreachable"')
      assert.same({1, ""}, {result.status, result.stdout})
      assert.matches(case.says, result.stderr, 1, true)
    end)
  end

  it("auto says once why it does not use a GPU that is there", function()
    local result = machine {module = true, driver = 0}("auto", "dt.print(dt.default_device())", 2)
    assert.same({0, "cpu\n"}, {result.status, result.stdout})
    assert.matches("^dtlua: using the CPU, because rank 0 cannot use CUDA: the CUDA module does not load[^\n]*\n$",
      result.stderr)
  end)
end)
