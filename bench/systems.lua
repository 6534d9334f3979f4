-- The systems that the benchmark times, by device, in the order in which they take turns.
--
-- A job is `command(ranks) SECONDS MODEL_FOLDER PROMPT_IDS EXPECTED_IDS WORK...`; a `native` system, which is in C,
-- takes no model. It prints lines of "sample WORK VALUE" and "version NAME VERSION". `start()` is the command of a job
-- that only finishes one collective, and prints "sample memory BYTES" on each rank. An `own` system is dtlua, and
-- always runs.

local instructions = require "instructions"
local shell = require "shell"

-- Makes glibc keep the pages of freed blocks, in every thread.
local TUNED_MALLOC = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=4294967295 MALLOC_ARENA_MAX=1"

local function words(...)
  return table.concat({...}, " ")
end

local function dtlua(options, script)
  return words(shell.file "bin/dtlua", options, shell.file("bench/" .. script))
end

local interpreter -- found once, so that no timed start includes bench/python's search for its packages

local function python(environment, script, ...)
  interpreter = interpreter or shell.output(shell.file "bench/python", "-c 'import sys; print(sys.executable)'")
    or error("cannot run Python", 0)
  return words(environment, shell.quote(interpreter), shell.file("bench/" .. script), ...)
end

local BUILD = (os.getenv "DTLUA_LIBRARY" or ""):match("^(.*)/") or shell.root .. "build"

local function native(ranks, mode)
  local path = BUILD .. "/bench-" .. instructions.build
  if not shell.output("test -x", shell.quote(path)) then
    error(("%s is missing; run `make bench-%s`"):format(path, instructions.build), 0)
  end
  return words(TUNED_MALLOC, "OPENBLAS_NUM_THREADS=1 mpirun --allow-run-as-root --oversubscribe",
    "--mca pml ob1 --mca btl self,vader --mca osc ^ucx --mca plm_rsh_agent false -n", ranks, shell.quote(path), mode)
end

local CACHE = (os.getenv "XDG_CACHE_HOME" or (os.getenv "HOME" or "") .. "/.cache") .. "/dtlua"

-- The tunable gives its weights huge pages.
local function llama_cpp()
  return words(TUNED_MALLOC, 'GLIBC_TUNABLES="glibc.malloc.hugetlb=1:$GLIBC_TUNABLES"',
    shell.file "bench/llama-cpp", instructions.build)
end

local function pytorch(name, mode, threads, malloc)
  local environment = words("OMP_NUM_THREADS=" .. threads, malloc or "", "TORCH_LOGS=-all",
    "TORCHINDUCTOR_CACHE_DIR=" .. shell.quote(CACHE .. "/inductor"))
  return {
    name = name,
    command = function() return python(environment, "pytorch_side.py", mode) end,
    start = function() return python(environment, "pytorch_start.py") end,
  }
end

-- PyTorch cannot use the emulated GPU, so a rehearsal runs its side on the CPU.
local PEER_DEVICE = (os.getenv "DTLUA_CUDA_MODULE" or ""):find "/emulated/[^/]*$" and "cpu" or "cuda"

local function pytorch_cuda(name)
  local command = words(shell.file "bench/python", "-B", shell.file "bench/pytorch_cuda.py", PEER_DEVICE)
  return {name = name, command = function() return command end}
end

local systems = {}

systems.cpu = {
  {name = "Floor", native = true, command = function(ranks) return native(ranks, "floor") end},
  {
    name = "Open MPI", native = true,
    command = function(ranks) return native(ranks, "mpi") end,
    start = function() return native(2, "start") end,
  },
  {
    name = "dtlua", own = true,
    command = function(ranks) return dtlua("--threads 1 --device cpu -n " .. ranks, "dtlua_side.lua") end,
    start = function() return dtlua("--threads 1 --device cpu -n 2", "dtlua_start.lua") end,
  },
  {
    name = "dtlua, 2 threads", own = true,
    command = function() return dtlua("--threads 2 --device cpu -n 1", "dtlua_side.lua") end,
  },
  {name = "llama.cpp", command = llama_cpp},
  {name = "JAX", command = function() return python("", "jax_side.py") end},
  pytorch("DTensor", "ranks", 1),
  pytorch("torch.compile, DDP", "ranks", 1, TUNED_MALLOC),
  pytorch("PyTorch", "process", 1),
  pytorch("PyTorch, 2 threads", "process", 2, TUNED_MALLOC),
  pytorch("PyTorch, 2 threads, default malloc", "process", 2),
  pytorch("transformers", "transformers", 2, TUNED_MALLOC),
  {
    name = "tokenizers",
    command = function() return python(words(TUNED_MALLOC, "TOKENIZERS_PARALLELISM=false"), "tokenizers_side.py") end,
  },
  pytorch("DTensor, tuned malloc", "ranks", 1, TUNED_MALLOC),
  pytorch("PyTorch, tuned malloc", "process", 1, TUNED_MALLOC),
  {name = "JAX, tuned malloc", command = function() return python(TUNED_MALLOC, "jax_side.py") end},
  pytorch("torch.compile", "process", 1, TUNED_MALLOC),
  pytorch("torch.compile, 2 threads", "process", 2, TUNED_MALLOC),
}

systems.cuda = {
  {name = "dtlua", own = true, command = function() return dtlua("--device cuda", "dtlua_side.lua") end},
  pytorch_cuda "PyTorch",
  pytorch_cuda "torch.compile",
  pytorch_cuda "DTensor",
  pytorch_cuda "transformers",
  pytorch_cuda "static cache",
}

return systems
