-- Gathers dt.linalg, and gives the ops that are also methods of tensors.
--
-- A file is read at the first call of one of its functions, so start-up pays only for the names.

local arity = require "dtlua.base.arity"
local composite = require "dtlua.ops.composite"
local handles = require "dtlua.base.handles"
local namespaces = require("dtlua.ops").namespaces

local HALF = {bfloat16 = true, float16 = true}

local function cast_all(from, to, ...)
  local values = {...}
  for i = 1, select("#", ...) do
    if handles.is_tensor(values[i]) and values[i].dtype == from then values[i] = values[i]:to(to) end
  end
  return unpack(values, 1, select("#", ...))
end

-- LAPACK has no half types, and the steps of a formula would each round.
local function call_in_float32(fn, first, ...)
  local dtype = handles.is_tensor(first) and first.dtype
  if not HALF[dtype] then return fn(first, ...) end
  return cast_all("float32", dtype, fn(cast_all(dtype, "float32", first, ...)))
end

-- These work in any dtype by themselves, and a norm may be asked for in float32.
local KEEPS_DTYPE = {norm = true, vector_norm = true, matrix_norm = true, vecdot = true, cross = true}

local function publish(public, prefix, file, names)
  for name in names:gmatch "%S+" do
    local op
    local function find() return require("dtlua.ops.linalg." .. file)[name] end
    local function make()
      local checked = arity.enforce({fn = find()}, prefix .. name).fn
      local widened = KEEPS_DTYPE[name] and checked or function(...) return call_in_float32(checked, ...) end
      return composite({[name] = widened}, prefix)[name]
    end
    public[name] = arity.defers(function(...)
      op = op or make()
      return op(...)
    end, find)
  end
  return public
end

local linalg = namespaces.linalg or {}
namespaces.linalg = linalg
publish(linalg, "linalg.", "lu",
  "solve solve_ex solve_triangular inv inv_ex lu lu_factor lu_factor_ex lu_solve det slogdet")
publish(linalg, "linalg.", "decompositions", "cholesky cholesky_ex qr eigh eigvalsh svd svdvals")
publish(linalg, "linalg.", "least_squares", "matrix_rank pinv lstsq")
publish(linalg, "linalg.", "functions",
  "matrix_power matrix_exp matrix_sqrth polar tensorinv tensorsolve multi_dot vecdot cross vander")
publish(linalg, "linalg.", "norms", "norm vector_norm matrix_norm cond")

return publish({}, "", "methods", [[det slogdet logdet inverse pinverse cholesky cholesky_solve cholesky_inverse
  triangular_solve lu lu_solve lu_unpack svd matrix_power matrix_exp cross]])
