-- The REPL, with its input and output in files.

local job = require "spec.support.job"
local source = require "dtlua.repl.source"

-- Runs all the lines in one session, and checks what each shows: all of it, or the parts in a list.
local function converse(options, exchanges)
  local input = {}
  for i, exchange in ipairs(exchanges) do
    input[i] = exchange[1] .. "\n'--'\n"
  end
  local result = job.shell(job.command(options) .. " 2>&1", {stdin = table.concat(input), timeout = 120})
  local answers = result.stdout:gmatch '(.-)"%-%-"\n'
  for _, exchange in ipairs(exchanges) do
    local answer = assert(answers(), result.stdout):gsub("\n$", "")
    if type(exchange[2]) == "string" then
      assert.equal(exchange[2], answer, exchange[1])
    else
      for _, part in ipairs(exchange[2]) do
        assert(answer:find(part, 1, true), ("%s\nshows no %q:\n%s"):format(exchange[1], part, answer))
      end
    end
  end
  assert.equal(0, result.status)
  assert.not_matches("\27", result.stdout)
end

describe("the REPL", function()
  it("shows values, keeps locals and explains itself, on one rank", function()
    converse({}, {
      {"1 + 1, 'a\\0', nil", '2\t"a\\000"\tnil'},
      {"2\n_ * 3", "2\n6"},
      {"math.abs(-1);", ""},
      {"local a, b = 1,\n  2 local c", ""},
      {"local function count()\n  local hidden = 1\n  a = a + hidden\n  return a\nend", ""},
      {"count(), a, b, c, hidden, rawget(_G, 'a')", "2\t2\t2\tnil\tnil\tnil"},
      {"local a = a * 10 local function peek() return a end local a = 0", ""},
      {"a, peek()", "0\t20"},
      {"local early = 5 error('late')", "stdin:1: late"},
      {"early", "5"},
      {"table, type = 1, 2", ""},
      {"{table, type, k = {true}, ['a b'] = dt.Shard(1)}", '{1, 2, ["a b"] = Shard(1), k = {true}}'},
      {"local t = {} t.t = t return t", "{t = <cycle>}"},
      {"dt.tensor{{1.5, -2}, {0/0, 4}}",
        "tensor([[ 1.5000, -2.0000],\n        [    nan,  4.0000]],\n       shape=[2, 2], dtype=float32)"},
      {"local gone = dt.ones{2} gone:free() return gone, {gone}", "tensor(freed)\t{tensor(freed)}"},
      {"dt.nn.Linear(2, 3), dt.nn.Linear, dt.relu",
        "Linear(weight [3, 2], bias [3])\tclass Linear\tfunction dt.relu(x)"},
      {"io.write('no newline');", "no newline"},
      {"x = = 1", "stdin:1: unexpected symbol near '='"},
      {"dt.ones{2}[2]", {"stdin:1: index: index 2 is out of range"}},
      {"error({})", {"a table value"}},
      {"local function deep() return 1 + deep() end deep()", {"stack overflow"}},
      {"help(dt.local_map)", {"dt.local_map(fn, options)\nWraps a function", "reshard_inputs: boolean"}},
      {"help 'Linear'", {"dt.nn.Linear(in_features, out_features [, opts])"}},
      {":help dt.mesh().sub", {"mesh:sub(...)"}},
      {":help softmax", {"dt.softmax(x, dim [, options])"}},
      {"help 'matmull'", {'did you mean "matmul"'}},
      {":help", {":sharding x"}},
      {":peice x", {'did you mean "piece"'}},
    })
  end)

  it("drives several ranks, and goes on after every kind of failure", function()
    local script = job.write_file(job.temp_dir() .. "/start.lua", [[
#!/usr/bin/env dtlua
local rank, given = dt.rank(), ...
local x = dt.arange(0, 5, {placements = {dt.Shard(0)}})
local w = dt.ones({6}, {placements = {dt.Shard(0)}, requires_grad = true})
local function fail() if rank == 1 then pcall(dt.rand, {2}) x:clone() error "boom" end return (x:full_tensor()) end
local function works()
  local new = dt.rand({5}, {placements = {dt.Shard(0)}})
  w.grad = nil
  dt.capture(function() w:mul(2):sum():backward() end)()
  return (x + new):floor():sum():item() + w.grad:sum():item()
end
error "the script fails"
]])
    local exchanges = {
      {"given", script .. ':12: the script fails\n"word"'},
      {"rank == 1", "ranks 0, 2: false\nrank 1: true"},
      {"x", "dtensor([0, 1, 2, 3, 4], shape=[5], dtype=int64, placements=[Shard(0)], mesh(3))"},
      {"rank == 0 and x or 1", {"rank 0: dtensor(shape=[5]", "ranks 1, 2: 1"}},
      {"dt.full({1}, 7, {mesh = dt.mesh({1}, {ranks = {2}})})", {"dtensor([7], shape=[1]"}},
      {"local far = dt.ones({999}, {mesh = dt.mesh({2}, {ranks = {2, 1}}), placements = {dt.Shard(0)}}) return far",
        {"dtensor([1, 1, 1, ..., 1, 1, 1], shape=[999]"}},
      {"(far + 1):redistribute(x.mesh, x.placements):sum():item()", "1998"},
      {"local large, sent = dt.arange(0, 1e6, {placements = {dt.Shard(0)}}), dt.comm_stats().bytes_sent return large",
        {"[     0,      1,      2, ..., 999997, 999998, 999999]"}},
      {"dt.comm_stats().bytes_sent - sent < 1000", "true"},
      {":comm", "no communication"},
      {"w:full_tensor();\n:comm", "each rank: 1 collective, 16 bytes sent, 16 bytes received"},
      {":piece 2 x", "rank 2:\n  [4:5] of [5]\n  tensor([4], shape=[1], dtype=int64)"},
      {":piece 3 x", {"there is no rank 3"}},
      {":sharding x", {"Row 2-3  "}},
      {"select(2, dt.visualize_sharding(x, {header = 'once'}):gsub('once', ''))", {"once\n", "\n1"}},
      {"y = x:redistribute({dt.Replicate()}, {async = true}) error 'all'", "stdin:1: all"},
      {"y:sum():item()", "10"},
      {"if rank == 0 then print(x:sum():item()) end", {"ranks disagree", "Call it on all of them"}},
      {"works()", "22"},
      {"if rank == 2 then dt.barrier() else x:full_tensor() end", {"ranks disagree", "rank 2: barrier"}},
      {"works()", "22"},
    }
    for _, line in ipairs {
      "fail()", "dt.scope(fail)", "dt.no_grad(fail)", "dt.capture(fail)()", "dt.mesh({1}):use(fail)",
      "dt.local_map(fail, {out_placements = {false}})(x)",
      "dt.custom_op{forward = function(_, v) return v * 2 end, backward = function(_, g) fail() return g end}(w)"
        .. ":sum():backward()",
    } do
      table.insert(exchanges, {line, {"rank 1: " .. script .. ":5: boom"}})
      table.insert(exchanges, {"works()", "22"})
    end
    converse({ranks = 3, options = {"-i"}, script = script, args = {"word"}}, exchanges)
  end)

  it("rescues a model and its optimizer after one rank has missed a step", function()
    local folder = job.temp_dir()
    local script = job.write_file(folder .. "/start.lua", [[
local rank, S, R = dt.rank(), dt.Shard(0), dt.Replicate()
local model = dt.nn.Module:extend "Pair"()
model.whole = dt.nn.Parameter(dt.zeros({2}, {placements = {R}}))
model.cut = dt.nn.Parameter(dt.zeros({2}, {placements = {S}}))
local opt, step = dt.optim.SGD(model, {lr = 1, momentum = 0.5}), 0
local function train(failing)
  opt:zero_grad();
  (model.whole:sum() + model.cut:sum()):backward()
  dt.barrier()
  if rank == failing then error "boom" end
  opt:step()
  step = step + 1
end
train()
]])
    -- With gradients of 1, the steps are 1, 1.5 and 1.75.
    converse({ranks = 2, options = {"-i"}, script = script}, {
      {":rescue model, opt", {"The ranks agree"}},
      {"train(1)", {"rank 1: ", "boom"}},
      {"model.cut:tolist()", {"different tensors", ":rescue model, optimizer"}},
      {"function partial() return dt.from_local(dt.ones {1}, nil, {dt.Partial()}) end", ""},
      {"terms = select(rank + 1, partial(), partial())\n:rescue model, terms",
        {"cannot rescue terms: it is Partial", "nothing was changed"}},
      {":rescue model.cut", {"needs the names of variables"}},
      {":rescue modle", {"there is no variable modle"}},
      {":rescue model, opt, step", {
        "different steps, in model.cut, opt.state[2].momentum_buffer.",
        "first replica's values for model.whole, opt.state[1].momentum_buffer.",
        "Took 2 (rank 0: 2; rank 1: 1) for opt.state[1].step, opt.state[2].step, opt.step and 1 more.",
      }},
      {"step, opt:state_dict().step, model.whole:to_local():tolist(), model.cut:tolist(), model.cut.grad",
        "2\t2\t{-2.5, -2.5}\t{-2.5, -1}\tnil"},
      {"train() return model.whole:to_local():tolist(), model.cut:tolist()", "{-4.25, -4.25}\t{-4.25, -2.5}"},
      {("dt.checkpoint.save(%q, {model = model, opt = opt});"):format(folder .. "/saved"), ""},
    })
  end)

  it("runs the examples of docs/layouts.md, also under --check", function()
    local input = {}
    for block in job.read_file(job.root .. "/docs/layouts.md"):match("^(.-)\n## local_map"):gmatch "```lua\n(.-)```" do
      input[#input + 1] = block
    end
    local result = job.run {ranks = 4, options = {"--check"}, stdin = table.concat(input) .. "y.placements\n"}
    assert.same({0, ""}, {result.status, result.stderr})
    assert.matches("%[Shard%(0%), Partial%(sum%)%]\n$", result.stdout)
  end)

  it("ends with the status of os.exit, and reports a statement that the input leaves unfinished", function()
    assert.equal(7, job.run {ranks = 2, stdin = "os.exit(7)\nprint 'never'\n"}.status)
    local result = job.run {stdin = "1\nif true then"}
    assert.same({0, "1\n", "stdin:1: 'end' expected near '<eof>'\n"}, {result.status, result.stdout, result.stderr})
  end)
end)

describe("typed text", function()
  it("has its top-level locals found, and nothing else changed", function()
    for text, expected in pairs {
      ["local a = 'local b' -- local c"] = "a=local b",
      ["--[==[ local z ]] ]==] local a = [[\nlocal b]] .. \"\\\" local c\\\\\""] = 'a=local b" local c\\',
      ["local a = 1e-1 + 0x10\n  - 0.1 local b = a == 16 and\n 1 or 2; local c"] = "a=16 b=1 c=nil",
      ["for i = 1, 2 do local x = i end repeat local y = 1 until y local a = #{function() local z end}"] = "a=1",
      ["local a = ('x')\n:rep(2) if a then local b end local b = tostring 'y' ::label::"] = "a=xx b=y",
      ["local a, b = (function(...) return ... end)(1, 2) return a"] = "a=1 b=2",
    } do
      local found = {}
      local environment = {tostring = tostring, __keep = function(name, get)
        found[#found + 1] = name .. "=" .. tostring(get())
      end}
      setfenv(assert(loadstring(source.keeping_locals(text))), environment)()
      assert.equal(expected, table.concat(found, " "))
    end
  end)

  it("is cut into statements, with lines that go on from the one before", function()
    assert.same({{"y = x", "z = y\n  :relu()\n  + 1", ":comm", "z"}, "f("},
      {source.split {"y = x", "", "z = y", "  :relu()", "  + 1", ":comm", "z", "f("}})
  end)
end)
