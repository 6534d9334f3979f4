-- The guaranteed result layouts: element-wise ops keep a layout that their operands share, and an op that
-- can run without communication does none. op_table_spec.lua checks that in-place ops keep their target's.

local arrays = require "spec.support.arrays"
local dt = require "dtlua"
local groups = require "spec.support.op_cases"
local layouts = require "spec.support.layouts"
local op_case = require "spec.support.op_case"

local R, S0, S1, S2, SUM = dt.Replicate(), dt.Shard(0), dt.Shard(1), dt.Shard(2), dt.Partial("sum")

-- Returns whether `fn` communicated on this rank, and its result.
local function communicates(fn, ...)
  local before = dt.comm_stats()
  local result = fn(...)
  local after = dt.comm_stats()
  local moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
  return after.collectives ~= before.collectives or moved ~= 0, result
end

local function runs_on_one_rank(case)
  local tensors = {}
  for i, input in ipairs(case.inputs) do tensors[i] = arrays.to_tensor(input) end
  return (pcall(op_case.run, case, tensors))
end

-- Runs a case with all its inputs in one layout, and notes any communication or change of layout.
local function check_shared_layout(case, mesh, layout, failures)
  local tensors, wanted = {}, layouts.text(layouts.placements(layout))
  for i, input in ipairs(case.inputs) do
    tensors[i] = input.plain and arrays.to_tensor(input) or layouts.place(input, mesh, layout, "")
  end
  local communicated, results = communicates(op_case.run, case, tensors)
  local placed = layouts.text(results[1].placements)
  if communicated or placed ~= wanted then
    local problem = communicated and "communicated" or "gave " .. placed
    failures[#failures + 1] = ("%s in %s %s"):format(case.name, wanted, problem)
  end
end

-- The first distributed input, if all of them have its shape.
local function common_input(case)
  local first
  for _, input in ipairs(case.inputs) do
    if not input.plain then
      first = first or input
      if table.concat(input.shape, ",") ~= table.concat(first.shape, ",") then return nil end
    end
  end
  return first
end

describe("comm_stats", function()
  it("counts a gather, unless there is only one rank", function()
    local x = dt.ones({8}, {placements = {S0}})
    assert.is_true(communicates(x.full_tensor, x) or dt.world_size() == 1)
  end)
end)

describe("element-wise ops", function()
  it("keep a sharded or replicated layout that their operands share, without communication", function()
    local meshes, failures = layouts.meshes(), {}
    local mesh = meshes[#meshes]
    for _, group in ipairs(groups) do
      for _, case in ipairs(group.family == "elementwise" and group.cases or {}) do
        local input = common_input(case)
        if input and input.dtype == "float32" and runs_on_one_rank(case) then
          for _, layout in ipairs(layouts.all(mesh, input)) do
            if not layouts.has_terms(layout) then
              dt.scope(check_shared_layout, case, mesh, layout, failures)
            end
          end
        end
      end
    end
    assert.same({}, failures)
  end)
end)

describe("no communication is done by", function()
  it("any op on replicated inputs", function()
    local mesh, failures = dt.mesh(), {}
    for _, group in ipairs(groups) do
      for _, case in ipairs(group.cases) do
        if runs_on_one_rank(case) then
          local tensors = {}
          for i, input in ipairs(case.inputs) do
            tensors[i] = layouts.place(input, mesh, {{placement = R}}, "")
          end
          if communicates(op_case.run, case, tensors) then failures[#failures + 1] = case.name end
        end
      end
    end
    assert.same({}, failures)
  end)

  -- Each operand is {placement, sizes...}, with a `dtype` if it is not float32.
  local function free(what, fn, ...)
    local operands = {...}
    it(what, function()
      local tensors = {}
      for i, entry in ipairs(operands) do
        tensors[i] = dt.ones({unpack(entry, 2)}, {placements = {entry[1]}, dtype = entry.dtype})
      end
      assert.is_false((communicates(fn, unpack(tensors))))
    end)
  end

  local function calling(op, ...)
    local arguments = {...}
    return function(x) return dt[op](x, unpack(arguments)) end
  end

  free("a shard plus a replica", dt.add, {S0, 5, 3}, {R, 5, 3})
  free("a replica plus a strided shard", dt.add, {R, 5, 7}, {dt.StridedShard(1, 2), 5, 7})
  free("a shard plus a broadcast row", dt.add, {S0, 5, 3}, {R, 3})
  free("column shards plus a sharded row", dt.add, {S1, 5, 3}, {S0, 3})
  free("a replica added into a shard", dt.add_, {S0, 5, 3}, {R, 5, 3})
  free("a sum of Partial sums", dt.add, {SUM, 5}, {SUM, 5})
  free("a difference of Partial sums", dt.sub, {SUM, 5}, {SUM, 5})
  free("a Partial sum of integers plus a replica", dt.add, {SUM, 5, dtype = "int64"}, {R, 5, dtype = "int64"})
  free("a Partial sum added into another", dt.add_, {SUM, 5}, {SUM, 5})
  free("a negated Partial sum", dt.neg, {SUM, 5})
  free("a Partial sum of integers times a number", calling("mul", 2), {SUM, 5, dtype = "int64"})
  free("a replica times a Partial sum of integers", dt.mul, {R, 5, dtype = "int64"}, {SUM, 5, dtype = "int64"})
  free("the maximum of Partial maxima", dt.maximum, {dt.Partial("max"), 5}, {dt.Partial("max"), 5})
  free("filling a Partial sum", calling("fill_", 5), {SUM, 5})

  for _, op in ipairs({"sum", "mean", "prod", "max", "min", "any", "all", "argmax", "argmin", "var", "std", "norm",
    "logsumexp", "cumsum", "sort"}) do
    free(op .. " over a whole dim", calling(op, 1), {S0, 5, 3})
  end
  for _, op in ipairs({"sum", "mean", "prod", "max", "min"}) do
    free(op .. " over a sharded dim", calling(op, 0), {S0, 5, 3})
  end
  free("the sum of a Partial sum", dt.sum, {SUM, 5, 3})

  free("matmul by rows", dt.matmul, {S0, 5, 3}, {R, 3, 7})
  free("matmul by columns", dt.matmul, {R, 5, 3}, {S1, 3, 7})
  free("matmul by the inner dim", dt.matmul, {S1, 5, 3}, {S0, 3, 7})
  free("matmul by the inner dim of one operand", dt.matmul, {R, 5, 3}, {S0, 3, 7})
  free("matmul by batch", dt.matmul, {S0, 5, 2, 3}, {S0, 5, 3, 2})
  free("matmul of a Partial sum of integers", dt.matmul, {SUM, 5, 3, dtype = "int64"}, {R, 3, 7, dtype = "int64"})
  free("einsum by uneven rows", function(a, b) return dt.einsum("bsd,de->bse", a, b) end, {S0, 5, 3, 2}, {R, 2, 3})
  free("einsum by uneven batch", function(a) return dt.einsum("bhtd,bhsd->bhts", a, a) end, {S1, 2, 5, 3, 2})
  free("linear by outputs", dt.linear, {R, 5, 3}, {S0, 7, 3}, {S0, 7})
  free("linear by inputs", dt.linear, {S1, 5, 3}, {S1, 7, 3}, {R, 7})

  free("transpose", calling("transpose", 0, 1), {S0, 5, 3})
  free("permute", calling("permute", {2, 0, 1}), {S2, 2, 3, 5})
  free("transposing a Partial sum", calling("transpose", 0, 1), {SUM, 5, 3})
  free("unsqueeze", calling("unsqueeze", 0), {S0, 5})
  free("squeeze", calling("squeeze", 0), {S1, 1, 5})
  free("expand", calling("expand", {2, 5, 3}), {S0, 5, 1})
  free("reshaping whole dims", calling("reshape", {5, 6}), {S0, 5, 2, 3})
  free("flattening even shards", dt.flatten, {S0, 12, 5})
  free("splitting even shards into heads", calling("reshape", {2, 12, 5}), {S1, 2, 60})
  free("slicing a whole dim", calling("slice", 1, 1, 3), {S0, 5, 3})
  free("selecting from a whole dim", calling("select", 1, 2), {S0, 5, 3})
  free("cutting fused parts apart", calling("chunk", 3, 1), {dt.StridedShard(1, 3), 2, 15})
  free("cat along a whole dim", function(a, b) return dt.cat({a, b}, 1) end, {S0, 5, 3}, {S0, 5, 2})
  free("stack", function(a, b) return dt.stack({a, b}, 0) end, {S0, 5}, {S0, 5})
  free("tril by batch", dt.tril, {S0, 5, 3, 3})
  free("tril by rows", dt.tril, {S0, 5, 3})
  free("clone", dt.clone, {SUM, 5})
  free("assigning a number into shards", function(x) x[{{1, 4}}] = 7 end, {S0, 5, 3})
  free("assigning a column into shards", function(x, column) x[{{}, 1}] = column end, {S0, 5, 3}, {S0, 5})

  free("looking up sharded ids", dt.embedding, {S0, 5, dtype = "int64"}, {R, 7, 3})
  free("looking up in sharded columns", dt.embedding, {R, 5, dtype = "int64"}, {S1, 7, 3})
  free("looking up in sharded rows", dt.embedding, {R, 5, dtype = "int64"}, {S0, 7, 3})

  free("softmax over a whole dim", calling("softmax", 1), {S0, 5, 3})
  free("layer_norm by rows", dt.layer_norm, {S0, 5, 3}, {R, 3}, {R, 3})
  free("rms_norm by rows", dt.rms_norm, {S0, 5, 3}, {R, 3})
  free("attention by batch", dt.attention, {S0, 5, 2, 3, 2}, {S0, 5, 2, 3, 2}, {S0, 5, 2, 3, 2})
  free("attention by heads", dt.attention, {S1, 1, 5, 3, 2}, {S1, 1, 5, 3, 2}, {S1, 1, 5, 3, 2})
  free("attention by groups of heads", dt.attention, {S1, 1, 24, 3, 2}, {S1, 1, 12, 3, 2}, {S1, 1, 12, 3, 2})
  free("dropout", calling("dropout", 0.5), {S0, 5, 3})
end)
