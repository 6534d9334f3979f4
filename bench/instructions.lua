-- The vector instructions that the benchmark's systems may use.

local ffi = require "ffi"

ffi.cdef "int setenv(const char *name, const char *value, int overwrite);"

-- What keeps each library from AVX-512 and AMX. llama.cpp and the floors choose when they are built, not when they run.
local AVX2_ONLY = {
  DTLUA_CPU_ISA = "avx2",
  ATEN_CPU_CAPABILITY = "avx2",
  ONEDNN_MAX_CPU_ISA = "AVX2",
  MKL_ENABLE_INSTRUCTIONS = "AVX2",
  TORCHINDUCTOR_CPP_MARCH = "haswell",
  OPENBLAS_CORETYPE = "Haswell",
  XLA_FLAGS = "--xla_cpu_max_isa=AVX2",
  OMPI_MCA_op_avx_support = "SSE,SSE2,SSE3,SSE4.1,AVX,AVX2",
  GLIBC_TUNABLES = "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD", -- for memcpy
}

---`build` is which build of llama.cpp and of the floors to run.
local instructions = {build = "native"}

---Gives the name of the widest instructions that jobs will use. Where there is no AVX-512 to turn off, nothing changes.
---@param cpuinfo string the text of /proc/cpuinfo
---@param without_avx512 boolean?
function instructions.choose(cpuinfo, without_avx512)
  if not cpuinfo:find " avx512f" then return cpuinfo:find " avx2" and "AVX2" or jit.arch end
  if not without_avx512 then return "AVX-512" end
  for name, value in pairs(AVX2_ONLY) do ffi.C.setenv(name, value, 1) end
  instructions.build = "avx2"
  return "AVX2, with AVX-512 turned off"
end

return instructions
