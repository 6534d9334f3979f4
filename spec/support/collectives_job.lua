-- Checks the collectives of a job on several hosts, real or pretended, against what one rank computes by itself.
-- It raises an error at the first wrong result. Rank 0 then prints the most messages that a rank sent in each small
-- call, as JSON.

local cjson = require "cjson"
local dt = require "dtlua"

local S, R, P = dt.Shard, dt.Replicate(), dt.Partial
local rank, size = dt.rank(), dt.world_size()

-- A number from each rank, as a list.
local function from_all(number)
  return dt.from_local(dt.tensor({number}, {dtype = "float64"}), nil, {S(0)}):tolist()
end

local function own_host()
  local pretended = tonumber(os.getenv "DTLUA_PRETEND_HOSTS")
  return pretended and math.floor(rank * pretended / size) or io.lines "/proc/sys/kernel/hostname"():byte(-1)
end

local HOST_OF = from_all(own_host()) -- by rank + 1
local SMALL, LARGE = 3, 1200 -- rows of 37, for each rank

local function check(ok, what, ...)
  if not ok then error(what:format(...), 2) end
end

local function check_same(found, expected, what)
  check(found.dtype == expected.dtype and found:equal(expected), "%s gives other values", what)
end

local function mesh_of(shape, rank_at)
  local ranks = {}
  for i = 1, shape[1] * (shape[2] or 1) do ranks[i] = rank_at(i - 1) end
  return dt.mesh(shape, {ranks = ranks})
end

-- The first half of the ranks alternates with the second, from the back, so that hosts interleave.
local function shuffled(i) return i % 2 == 0 and size - 1 - i / 2 or (i - 1) / 2 end

local function counting(rows) return dt.arange(0, rows * 37, {dtype = "int32"}):reshape {rows, 37} end

local function cut(whole, mesh, layout) return dt.distribute_tensor(whole, mesh, layout, {src_data_rank = false}) end

-- The rank's own line of `explain`, summed over the steps.
local function explained(text)
  local sent, received = 0, 0
  for first, last, out, into in text:gmatch "ranks? (%d+)%-?(%d*):[ each]* sends (%d+) bytes, receives (%d+)" do
    if rank >= tonumber(first) and rank <= tonumber(last ~= "" and last or first) then
      sent, received = sent + out, received + into
    end
  end
  return sent, received
end

-- Moves x, and checks the result against `whole` and the bytes against `explain`.
local function check_move(x, mesh, layout, whole)
  local text, before = x:explain(mesh, layout), dt.comm_stats()
  local moved = x:redistribute(mesh, layout)
  local after, sent, received = dt.comm_stats(), explained(text)
  check(after.bytes_sent - before.bytes_sent == sent and after.bytes_received - before.bytes_received == received,
    "the bytes are not those of %s", text)
  check_same(moved:to_local(), cut(whole, mesh, layout):to_local(), text)
end

-- Terms that differ from rank to rank, and whose sum over the Partial axes is `whole`.
local function terms_of(whole, mesh, layout)
  local cuts = {}
  for axis, placement in ipairs(layout) do cuts[axis] = placement.op and R or placement end
  local piece = cut(whole, mesh, cuts):to_local()
  for axis, at in ipairs(mesh:coordinate() or {}) do
    local n = mesh.shape[axis]
    piece = layout[axis].op and (at == 0 and piece * (1 - n * (n - 1) / 2) or piece * at) or piece
  end
  return dt.from_local(piece, mesh, layout, {shape = whole.shape})
end

local function check_one_axis(mesh, rows)
  local whole = counting(rows)
  check_move(cut(whole, mesh, {S(0)}), mesh, {R}, whole)
  check_move(cut(whole, mesh, {dt.StridedShard(1, 2)}), mesh, {R}, whole)
  check_move(terms_of(whole, mesh, {P()}), mesh, {R}, whole)
  check_move(terms_of(whole, mesh, {P()}), mesh, {S(1)}, whole)
  for _, source in ipairs {0, size - 1} do
    check_move(cut(whole, dt.mesh({1}, {ranks = {source}}), {R}), mesh, {R}, whole)
  end
end

local function check_two_axes(mesh, rows)
  local whole = counting(rows)
  for _, move in ipairs {
    {{S(0), S(1)}, {R, R}}, {{S(0), S(1)}, {R, S(1)}}, {{R, S(0)}, {S(1), R}}, {{P(), P()}, {R, S(0)}},
    {{P(), P()}, {S(0), S(0)}}, {{S(0), P()}, {S(0), R}}, {{P(), S(1)}, {S(0), S(1)}}, {{P(), S(0)}, {R, R}},
  } do
    check_move(terms_of(whole, mesh, move[1]), mesh, move[2], whole)
  end
end

-- Floats whose sum depends on the order.
local function rounding_term(position, count, dtype)
  return ((dt.arange(0, count, {dtype = "float32"}) % 50 + position * 7.3):sin() * 3 ^ (position % 5)):to(dtype)
end

-- Each host's terms in the mesh's order, and then the hosts in the order of their first ranks.
local function sum_by_host(mesh, count, dtype, wide)
  local subtotals, places = {}, {}
  for position, member in ipairs(mesh.ranks) do
    local host, term = HOST_OF[member + 1], rounding_term(position - 1, count, dtype):to(wide)
    places[host] = places[host] or #subtotals + 1
    subtotals[places[host]] = subtotals[places[host]] and subtotals[places[host]] + term or term
  end
  local total = subtotals[1]
  for i = 2, #subtotals do total = total + subtotals[i] end
  return total
end

local function check_arithmetic(mesh, count)
  local at = mesh:coordinate()[1]
  local function reduced(term, op, placement)
    return dt.from_local(term, mesh, {P(op)}):redistribute {placement or R}:full_tensor()
  end
  local function filled(value, dtype) return dt.full({count}, value, {dtype = dtype}) end
  local term = rounding_term(at, count, "float32")
  local sum = sum_by_host(mesh, count, "float32", "float32")
  check_same(reduced(term, "sum"), sum, "an all-reduce")
  check_same(reduced(term, "sum", S(0)), sum, "a reduce-scatter")
  check_same(reduced(term, "avg"), (sum_by_host(mesh, count, "float32", "float64") / size):to "float32", "an average")
  local large = filled(at == 0 and 256 or at < 3 and 1 or 0, "bfloat16") -- 256 + 1 rounds back to 256
  check_same(reduced(large, "sum"), filled(258, "bfloat16"), "a bfloat16 sum")
  for _, case in ipairs {{3e38, "float32"}, {65504, "float16"}, {1.7e308, "float64"}, {2 ^ 62, "int64"}} do
    check_same(reduced(filled(unpack(case)), "avg"), filled(unpack(case)), "an average of " .. case[2])
  end
  check_same(reduced(filled(200, "uint8"), "sum"), filled(200 * size % 256, "uint8"), "an 8-bit sum")
  local one_nan = dt.where(dt.arange(0, count):remainder(size):eq(at), filled(0 / 0, "float32"), term)
  for _, op in ipairs {"max", "min"} do
    check(reduced(one_nan, op):isnan():all():item(), "%s drops a NaN", op)
  end
end

-- The groups of this mesh need not lie alike on the hosts, but they hold replicas. So do its rows as meshes of
-- their own.
local function check_replicas(mesh, count)
  local term = rounding_term(mesh:coordinate()[2], count, "float32")
  for _, x in ipairs {dt.from_local(term, mesh, {R, P()}), dt.from_local(term, mesh:sub(1), {P()})} do
    dt.from_local(x:full_tensor(), mesh, {R, R}, {run_check = true})
  end
end

local function check_async(rows)
  local mesh, whole, results = dt.mesh(), counting(rows), {}
  for i = 1, 4 do
    results[i] = terms_of(whole * i, mesh, {i % 2 == 0 and S(0) or P()}):redistribute({R}, {async = true})
  end
  for turn = 1, 4 do
    local i = (turn + rank) % 4 + 1
    check_same(results[i]:to_local(), whole * i, "an async transfer")
  end
end

-- A program merges its small reshards into buckets. These have collectives of several sorts, and an all-to-all.
local function check_program(rows)
  local mesh, whole = dt.mesh(), counting(rows)
  local from, to, inputs = {S(0), S(1), S(0), P(), P(), P()}, {R, R, S(1), R, S(0), R}, {}
  for i, placement in ipairs(from) do inputs[i] = terms_of(whole * i, mesh, {placement}) end
  local program = dt.capture(function(list)
    local moved = {}
    for i, x in ipairs(list) do moved[i] = x:redistribute {to[i]} end
    return moved
  end)
  program(inputs)
  local before = dt.comm_stats().collectives
  for i, moved in ipairs(program(inputs)) do
    check_same(moved:to_local(), cut(whole * i, mesh, {to[i]}):to_local(), "a bucket")
  end
  check(dt.comm_stats().collectives - before == 2, "the program did not make two buckets")
end

-- Its buckets may be large. Small whole numbers keep the gradients exact.
local function check_fsdp(rows)
  local function gradients(x, shard)
    local model = dt.nn.Linear(37, rows)
    dt.no_grad(function() model.weight:copy_(counting(rows) % 3); model.bias:fill_(1) end)
    if shard then dt.fully_shard(model) end
    model(x):pow(2):sum():backward()
    return model.weight.grad, model.bias.grad
  end
  local batch = (counting(size) % 2):to "float32"
  local expected, found = {gradients(batch)}, {gradients(cut(batch, dt.mesh(), {S(0)}), true)}
  for i = 1, 2 do check_same(found[i]:full_tensor(), expected[i], "FSDP") end
end

local function count_messages()
  local sharded, partial = dt.ones({size * 8}, {placements = {S(0)}}), dt.ones({64}, {placements = {P()}})
  local source, program = dt.ones({64}, {mesh = dt.mesh {1}}), dt.capture(function(x) return x + 1 end)
  program(sharded)
  local counts = {}
  for _, call in ipairs {
    {"barrier", dt.barrier},
    {"all_gather", function() sharded:redistribute {R} end},
    {"all_reduce", function() partial:redistribute {R} end},
    {"reduce_scatter", function() partial:redistribute({S(0)}, {async = true}):wait() end},
    {"broadcast", function() source:redistribute(dt.mesh(), {R}) end},
    {"draw", function() dt.rand({size}, {placements = {S(0)}}) end},
    {"replay", function() program(sharded) end},
  } do
    local before = dt.comm_stats().messages
    call[2]()
    counts[call[1]] = math.max(unpack(from_all(dt.comm_stats().messages - before)))
  end
  return counts
end

for _, rows in ipairs {SMALL * size - 1, LARGE * size / 4 + 1} do
  dt.scope(function()
    check_one_axis(mesh_of({size}, shuffled), rows)
    check_one_axis(mesh_of({size - 1}, function(i) return i + 1 end), rows)
    check_arithmetic(mesh_of({size}, shuffled), rows * 37)
    check_async(rows)
    check_fsdp(rows)
    if size % 2 == 0 then
      check_two_axes(dt.mesh {2, size / 2}, rows)
      check_replicas(mesh_of({2, size / 2}, function(i) return (i - 1) % size end), rows * 37)
    end
  end)
end
check_program(SMALL * size - 1)
check_one_axis(mesh_of({size}, shuffled), 1) -- most ranks have nothing

-- These go in two slices. At first only the first and the last rank have rows.
local long, sizes = counting(30001), {}
for i = 1, size do sizes[i] = i == 1 and 14000 or i == size and 16001 or 0 end
check_move(cut(long, dt.mesh(), {S(0, {sizes = sizes})}), dt.mesh(), {R}, long)
check_move(cut(long, dt.mesh({1}, {ranks = {1}}), {R}), dt.mesh(), {R}, long)
for _, placement in ipairs {R, S(1)} do check_move(terms_of(long, dt.mesh(), {P()}), dt.mesh(), {placement}, long) end

dt.print(cjson.encode(count_messages()))
