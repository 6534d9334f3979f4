-- What follows from an op's row: a fallback that equals its fast kernels, an entry in C, and nothing else to write.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local ffi = require "ffi"
local files = require "spec.support.files"
local groups = require "spec.support.op_cases"
local job = require "spec.support.job"
local native = require "dtlua.base.native"
local op_case = require "spec.support.op_case"
local op_table = require "dtlua.ops.table"

local C = native.C

jit.off(true, true)

describe("the fast kernels", function()
  local function results_with(setting, expected_path)
    local path = job.temp_dir() .. "/results.safetensors"
    local run = job.run {
      ranks = 2, script = "spec/support/fast_kernel_calls.lua", args = {path}, cwd = job.root,
      env = {DTLUA_FAST_KERNELS = setting},
    }
    assert.same({0, expected_path .. "\n"}, {run.status, run.stdout}, run.stderr)
    return dt.safetensors.open(path)
  end

  it("give the values and gradients of their fallbacks", function()
    local fast, fallback = results_with("1", "fast"), results_with("0", "fallback")
    local names, problems = fast:names(), {}
    assert.same(names, fallback:names())
    for _, name in ipairs(names) do
      local slack = name:find "^index_copy" and 0 or 8
      local expected, actual = arrays.from_tensor(fallback:read(name)), arrays.from_tensor(fast:read(name))
      local problem = arrays.difference(expected, actual, slack)
      problems[#problems + 1] = problem and name .. ": " .. problem
    end
    assert.same({}, problems)
  end)

  it("are all among those calls", function()
    assert.equal(
      "attention_backward attention_forward convolve index_copy layer_norm norm_backward norm_weight_backward "
        .. "pack_tiles rescale rms_norm rope scatter_maxima scatter_minima scatter_products softmax_gradients "
        .. "softmax_statistics tiled_product whole_softmax\n",
      files.shell("grep -rhoP %s %s | LC_ALL=C sort -u | xargs", [[^DT_FAST_KERNEL\(\w+, \K\w+]],
        job.root .. "/runtime"))
  end)
end)

describe("a dry run #cpu", function()
  it("reads no tensor attribute, and counts attention over the whole cache", function()
    local script = job.write_file(job.temp_dir() .. "/step.lua", [[
local dt = require "dtlua"
local options = {placements = {dt.Shard(1)}}
local x, cache, at = dt.ones({1, 2, 1, 8}, options), dt.zeros({1, 2, 100, 8}, options), dt.tensor(7, {dtype = "int64"})
dt.attention(x, cache:index_copy_(2, at, x:rope {offset = at}), cache, {length = at + 1})
]])
    local run = job.shell("bin/dtlua plan --json -n 2 " .. job.quote(script), {cwd = job.root})
    assert.same({0, ""}, {run.status, run.stderr})
    assert.matches(('"flops": ?%d%%D'):format(2 * 2 * 100 * 8), run.stdout) -- two products for a rank's one head
  end)
end)

describe("dt_apply_with", function()
  local function value_of(name, parameter, given, alive)
    local value = {name = name}
    if dt.is_tensor(given) then
      value.kind, value.tensor = C.DT_VALUE_TENSOR, given.__handle
    elseif parameter.type == "tensors" then
      value.kind, value.count, value.tensors = C.DT_VALUE_TENSORS, #given, ffi.new("dt_handle[?]", #given)
      for i, tensor in ipairs(given) do value.tensors[i - 1] = tensor.__handle end
    elseif type(given) == "table" then
      value.kind, value.count, value.integers = C.DT_VALUE_INTEGERS, #given, ffi.new("int64_t[?]", #given, given)
    elseif parameter.type == "dtype" then
      value.kind, value.integer = C.DT_VALUE_INTEGER, C["DT_" .. given:upper()]
    elseif type(given) == "string" then
      value.kind, value.text = C.DT_VALUE_TEXT, given
    elseif type(given) == "boolean" then
      value.kind, value.integer = C.DT_VALUE_BOOLEAN, given and 1 or 0
    else
      value.kind, value.integer, value.real = given % 1 == 0 and C.DT_VALUE_INTEGER or C.DT_VALUE_REAL, given, given
    end
    alive[#alive + 1] = value
  end

  --- A Lua call's arguments as named values, or nil if it is written in a way that only Lua has.
  local function values_of(row, arguments)
    local last, values = arguments[#arguments], {}
    local has_options = type(last) == "table" and not dt.is_tensor(last) and #op_case.option_names(last) > 0
    local count = #arguments - (has_options and 1 or 0)
    for i, parameter in ipairs(row.parameters) do
      local given = nil
      if parameter.keyword and has_options then given = last[parameter.name] end
      if i <= count then given = arguments[i] end
      if i <= count and not parameter.positional or ffi.istype(arrays.complex, given) then return nil end
      if given ~= nil and not (given == false and parameter.optional and parameter.type ~= "boolean") then
        value_of(parameter.name, parameter, given, values)
      end
    end
    return count <= #row.parameters and values or nil
  end

  local function bytes_of(handle, like)
    local size = like:numel() * (like.dtype:match "%d+" or 8) / 8
    local buffer = ffi.new("char[?]", size)
    native.check(C.dt_to_host(handle, buffer, size), "dt_to_host")
    return ffi.string(buffer, size)
  end

  local function tensors_of(case)
    local tensors = {}
    for i, input in ipairs(case.inputs) do tensors[i] = arrays.to_tensor(input) end
    return tensors
  end

  --- Whether the case could be compared.
  local function compare(row, case)
    local ok, expected = pcall(op_case.run, case, tensors_of(case))
    local arguments = op_case.arguments_with(case, tensors_of(case))
    local values = ok and values_of(row, arguments)
    if not values then return false end
    local count = op_case.is_in_place(case) and 0 or row.request and #expected or #row.results
    local results = ffi.new("dt_handle[2]", arguments[1].__handle or 0)
    dt.manual_seed(7)
    native.check(C.dt_apply_with(case.op, ffi.new("dt_value[?]", #values, values), #values, results, count), case.name)
    for i, tensor in ipairs(expected) do
      assert(bytes_of(results[i - 1], tensor) == bytes_of(tensor.__handle, tensor), case.name)
      if count > 0 then C.dt_free(results[i - 1]) end
    end
    return true
  end

  it("runs every op that has cases, in place too, as its Lua function does", function()
    local compared, missing = {}, {}
    for _, group in ipairs(groups) do
      for _, case in ipairs(group.cases) do
        local row = op_table[case.op:gsub("_$", "")]
        if row and row.doc and (compared[case.op] or 0) < 6 and dt.scope(compare, row, case) then
          compared[case.op] = (compared[case.op] or 0) + 1
        end
      end
    end
    for _, group in ipairs(groups) do
      missing[#missing + 1] = op_table[group.name] and not compared[group.name] and group.name or nil
    end
    assert(compared.add_ and compared.index_copy_)
    assert.same({}, missing)
  end)
end)

describe("a new op #cpu", function()
  local ROWS = [[
#include "dispatch/steps.h"

static dt_status smooth(const dt_call *call, dt_tensor **result) {
    dt_chain c = {0};
    dt_operand beta = *dt_argument_of(call, "beta");
    dt_operand grown = DT_DO(&c, "exp", DT_DO(&c, "mul", call->arguments[0], beta));
    return dt_chain_end(&c, DT_DO(&c, "div", DT_DO(&c, "log", DT_DO(&c, "add", grown, dt_whole(1))), beta), result);
}

static void cube(dt_chain *c, const dt_call *call, const dt_launch *launch, dt_operand *results) {
    results[0] = DT_DO(c, "pow", call->arguments[0], dt_whole(3));
}

static dt_op rows[] = {
    {.name = "smooth", .aliases = "gentle|demo.smooth", .doc = "A smooth relu.", .compose = smooth, .in_place = true,
     .parameters = DT_PARAMETERS(DT_TENSOR("x"), DT_REAL("beta", .optional = true, .keyword = true, .initial = 1))},
    {.name = "cube", .doc = "The third power.", .parameters = DT_PARAMETERS(DT_TENSOR("x")),
     .signature = "...->...", .typing = dt_float_typing, .fallback = cube},
};

DT_OPS("network", rows)
]]

  -- Its answer is wrong on purpose, so that it shows when the kernel ran.
  local KERNEL = [[
#include "device/cpu/cpu.h"

static bool takes_float64(const dt_launch *launch) {
    return launch->math == DT_FLOAT64;
}

static dt_status mark(dt_launch *launch) {
    return dt_cpu_fill(launch->results, dt_scalar_pack(dt_real(-1), DT_FLOAT64));
}

DT_FAST_KERNEL(cpu, cube, mark, takes_float64, 0)
]]

  local SCRIPT = [[
local dt, ffi, C = require "dtlua", require "ffi", require("dtlua.base.native").C
local x = dt.tensor({0, 1, 2}, {placements = {dt.Shard(0)}}):requires_grad_()
local y = x:smooth {beta = 2}
y:sum():backward()
dt.print(("%.4f %.4f %s"):format(y[1]:item(), x.grad[1]:item(), tostring(y.placements[1])))
local z = x:clone():gentle_(2)
z:sum():backward()
dt.print(("%.4f %.4f"):format(z[1]:item(), x.grad[1]:item() / 2), dt.demo.smooth(x, 2):eq(y):all():item())
dt.print(select(2, pcall(dt.demo.smooth, x, 2, {beta = 2})):match "demo.*twice")
dt.print(dt.cube(x:detach()):sum():item(), x:detach():to("float64"):cube():sum():item())

local zero, result, value = dt.tensor(0), ffi.new "dt_handle[1]", ffi.new "float[1]"
local beta = {name = "beta", kind = C.DT_VALUE_REAL, real = 0.5}
local arguments = ffi.new("dt_value[2]", {{tensor = zero.__handle}, beta})
assert(C.dt_apply_with("gentle", arguments, 2, result, 1) == 0 and C.dt_to_host(result[0], value, 4) == 0)
dt.print(("%.4f"):format(value[0]))
for _, entry in ipairs(require("dtlua.reference").entries()) do
  if entry.name == "dt.smooth" then dt.print(entry.signature, entry.text) end
end
]]

  it("is one file, and its fast kernel one more", function()
    local folder, build = job.temp_dir(), native.path:match "^(.*)/"
    job.write_file(folder .. "/rows.c", ROWS)
    job.write_file(folder .. "/kernel.c", KERNEL)
    job.write_file(folder .. "/new.mk", [[
$(FOLDER)/libdtlua.so: $(FOLDER)/rows.c $(FOLDER)/kernel.c
	$(CC) $(COMPILE_FLAGS) -w -shared -Wl,-z,nodelete -o $@ $^ $(OBJECTS) $(LIBRARIES) -s
]])
    files.shell("env -u MAKEFLAGS make -s -C %s -f Makefile -f %s CUDA=0 BUILD=%s FOLDER=%s %s", job.root,
      folder .. "/new.mk", build, folder, folder .. "/libdtlua.so")
    local run = job.run {ranks = 2, code = SCRIPT, env = {DTLUA_LIBRARY = folder .. "/libdtlua.so"}}
    assert.equal(0, run.status, run.stderr)
    local value, slope = math.log(1 + math.exp(2)) / 2, 1 / (1 + math.exp(-2))
    assert.equal(("%.4f %.4f Shard(0)\n%.4f %.4f\ttrue\ndemo.smooth: beta is given twice\n9\t-3\n%.4f\n"
      .. "dt.smooth(x [, beta [, options]])\tA smooth relu.\n"):format(value, slope, value, slope, 2 * math.log(2)),
      run.stdout)
  end)
end)
