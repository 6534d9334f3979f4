-- For disagreement_spec.lua: calls of the public functions that have no op cases. Each takes r, which is 0 or 1,
-- lets one argument depend on it, and gives distributed tensors.

local dt = require "dtlua"
local job = require "spec.support.job"

local nn, optim, parallel = dt.nn, dt.optim, dt.parallel
local R, S0, S1, P = dt.Replicate(), dt.Shard(0), dt.Shard(1), dt.Partial()
local CUT = {placements = {S0}}

local function pick(r, first, second)
  if r == 0 then return first end
  return second
end

local function cut(options)
  options.placements = {S0}
  return options
end

local function rows(requires_grad)
  return dt.randn({4, 4}, cut {requires_grad = requires_grad})
end

local function either(r) return pick(r, rows(), rows()) end
local function plain(r) return dt.arange(0, 16):reshape({4, 4}) / 7 + r end
local function spread(module) return dt.distribute_module(module, dt.mesh()) end
local function through(module) return spread(module)(rows()) end
local function linear() return spread(nn.Linear(4, 4)) end

local function after(change)
  local x = rows()
  change(x)
  return x
end

local function gradient_of(use)
  local x = rows(true)
  use(x)
  return x.grad
end

local function trained(make_optimizer, between)
  local model = dt.fully_shard(nn.Linear(4, 4))
  local optimizer = make_optimizer(model)
  for _ = 1, 3 do
    optimizer:zero_grad()
    model(rows()):pow(2):sum():backward()
    if between then between(model, optimizer) end
    optimizer:step()
  end
  return model.weight
end

local function with_adam(options) return trained(function(model) return optim.AdamW(model, options) end) end
local function with_muon(options) return trained(function(model) return optim.Muon({model.weight}, options) end) end
local function with_sgd(options, between)
  return trained(function(model) return optim.SGD(model, options) end, between)
end

-- The result of a third call, which differs from the first two only by what `call` does with r.
local function replayed(r, fn, call)
  local program = dt.capture(fn)
  call(program, 0)
  call(program, 0)
  return call(program, r)
end

local function first_batch(source, options, prepare)
  options.batch_size = options.batch_size or 4
  local loader = dt.data.loader(source or dt.arange(0, 16), cut(options))
  if prepare then prepare(loader) end
  return (loader:next())
end

-- Each rank has a folder of its own, as on hosts that share none.
local folder
local function own_file(name)
  folder = folder or job.temp_dir()
  return folder .. "/" .. name
end

local function tokens(options, text)
  options.dtype, options.sequence_length = options.dtype or "uint8", options.sequence_length or 2
  return first_batch(dt.data.tokens(job.write_file(own_file "text", text or ("0123456789"):rep(4)), options), {})
end

local function stored(r)
  dt.safetensors.save(own_file "model", {a = plain(r), b = plain(2)})
  return dt.safetensors.open(own_file "model")
end

local function piped(loss, x, y)
  local model = linear()
  local pipeline = dt.pipeline({model}, {microbatches = 2, loss = loss})
  local ok, problem = pcall(pipeline.step, pipeline, x, y)
  local gradient = model.weight.grad
  model:zero_grad() -- or the next backward would reduce what a failed step has left
  return ok and gradient or error(problem, 0)
end

local calls = {
  ["dt.zeros"] = {function(r) return dt.zeros({4 + r}, CUT) end},
  ["dt.ones"] = {function(r) return dt.ones({4}, cut {dtype = pick(r, "float32", "bool")}) end},
  ["dt.empty"] = {function(r) return dt.empty({4 + r}, CUT):zero_() end},
  ["dt.full"] = {
    function(r) return dt.full({4}, r, CUT) end,
    function(r) return dt.full({4}, dt.tensor(r), CUT) end,
    function(r) return dt.full({4}, 2LL ^ 60 + r, CUT) end,
  },
  ["dt.tensor"] = {function(r) return dt.tensor({1, 2, 3, r}, CUT) end},
  ["dt.arange"] = {
    function(r) return dt.arange(r, r + 4, CUT) end,
    function(r) return dt.arange(0, 8, 2 + r / 2, cut {dtype = "float32"}) end,
  },
  ["dt.linspace"] = {
    function(r) return dt.linspace(r, 2, 4, CUT) end,
    function(r) return dt.linspace(0, dt.tensor(2 + r), 4, CUT) end,
  },
  ["dt.logspace"] = {
    function(r) return dt.logspace(0, 2 + r, 4, CUT) end,
    function(r) return dt.logspace(0, 2, 4, cut {base = 2 + r}) end,
  },
  ["dt.rand"] = {function(r) return dt.rand({4}, cut {generator = dt.generator(r)}) end},
  ["dt.randn"] = {function(r) return pick(r, dt.randn, dt.rand)({4}, CUT) end},
  ["dt.randint"] = {
    function(r) return dt.randint(r, 100, {8}, CUT) end,
    function(r) return dt.randint(0, 100 + 50 * r, {8}, CUT) end,
  },
  ["dt.full_like"] = {function(r) return dt.full_like(rows(), r) end},
  ["dt.zeros_like"] = {function(r) return pick(r, dt.zeros_like, dt.ones_like)(rows()) end},
  ["dt.ones_like"] = {function(r) return dt.ones_like(rows(), {dtype = pick(r, "float32", "bool")}) end},
  ["dt.empty_like"] = {function(r) return dt.empty_like(rows()):fill_(r) end},
  ["dt.rand_like"] = {function(r) return dt.rand_like(rows(), {generator = dt.generator(r)}) end},
  ["dt.randn_like"] = {function(r) return dt.randn_like(rows(), {generator = dt.generator(r)}) end},
  ["dt.randint_like"] = {function(r) return dt.randint_like(rows(), r, 100) end},
  ["dt.uniform_"] = {function(r) return rows():uniform_(-r, 1) end, function(r) return rows():uniform_(0, 1 + r) end},
  ["dt.normal_"] = {function(r) return rows():normal_(r, 1) end, function(r) return rows():normal_(0, 1 + r) end},
  ["dt.generator"] = {function(r) return dt.dropout(rows(), 0.5, {generator = dt.generator(r)}) end},
  ["dt.manual_seed"] = {function(r) return dt.manual_seed(r) or rows() end},
  ["generator:manual_seed"] = {function(r) return dt.rand({4}, cut {generator = dt.generator(5):manual_seed(r)}) end},
  ["generator:set_state"] = {function(r) return dt.default_generator():set_state {seed = 0, offset = r} or rows() end},

  ["dt.Shard"] = {function(r) return dt.from_local(plain(0), nil, {dt.Shard(r)}) end},
  ["dt.StridedShard"] = {function(r) return dt.from_local(plain(0), nil, {dt.StridedShard(0, 1 + r)}) end},
  ["dt.Partial"] = {function(r) return dt.from_local(plain(0), nil, {dt.Partial(pick(r, "sum", "max"))}) end},
  ["dt.mesh"] = {function(r)
    local mesh = dt.mesh({2}, {ranks = pick(r, {0, 1}, {1, 0})})
    return dt.from_local(plain(dt.rank()), mesh, {S0})
  end},
  ["dt.distribute_tensor"] = {
    function(r) return dt.distribute_tensor(plain(r), nil, {R}, {src_data_rank = false}) end,
    function(r) return dt.distribute_tensor(plain(r), nil, {S0}) end,
    function(r) return dt.distribute_tensor(plain(dt.rank()), nil, {S0}, {src_data_rank = r}) end,
  },
  ["dt.from_local"] = {
    function(r) return dt.from_local(plain(r), nil, {R}) end,
    function(r) return dt.from_local(plain(r), nil, {R}, {shape = {4, 4}}) end,
  },
  ["dt.local_map"] = {
    function(r) return dt.local_map(dt.add, {out_placements = {{R}}})(rows():redistribute {R}, r) end,
    function(r) return dt.local_map(dt.neg, {out_placements = {{pick(r, S0, S1)}}})(rows()) end,
  },
  ["dt.redistribute"] = {
    function(r) return rows():redistribute({S1}, {forward_dtype = pick(r, "float16", "bfloat16")}) end,
    function(r) return (rows() * r):redistribute(dt.mesh({2}, {names = {"other"}}), {S0}) end,
  },
  ["dt.to_local"] = {
    function(r)
      local x = rows():redistribute {R}
      x:to_local():fill_(r)
      return x
    end,
    function(r)
      local w = dt.ones({4}, {placements = {R}, requires_grad = true})
      w:to_local({grad_placements = {pick(r, R, P)}}):sum():backward()
      return w.grad
    end,
  },
  ["dt.full_tensor"] = {function(r)
    local w = dt.ones({4}, {placements = {R}, requires_grad = true})
    w:full_tensor():mul(r):sum():backward()
    return w.grad
  end},
  ["dt.mark_written"] = {function(r)
    local x = dt.ones({4}, {placements = {R}}):to "cpu"
    require("ffi").cast("float *", x:to_local():data_ptr())[3] = r
    x:to_local():mark_written()
    return x
  end},
  ["dt.detach"] = {
    function(r) return after(function(x) x:detach():mul_(r) end) end,
    function(r) return after(function(x) x:select(1, r):zero_() end) end,
    function(r) return after(function(x) return r == 1 and x:transpose(0, 1):flatten():zero_() end) end,
    function(r)
      local x = rows()
      local view = x:transpose(0, 1)
      x:mul_(r)
      return view
    end,
  },

  ["dt.backward"] = {
    function(r) return gradient_of(function(x) x:backward(either(r)) end) end,
    function(r) return gradient_of(function(x) x:sum():backward(dt.tensor(1 + r)) end) end,
  },
  ["dt.requires_grad_"] = {function(r)
    return gradient_of(function(x) (x:sum() + (x:clone():detach():requires_grad_(r == 1) * x * r):sum()):backward() end)
  end},
  ["dt.no_grad"] = {function(r) return dt.no_grad(dt.mul, rows(), r) end},
  ["dt.scope"] = {function(r) return dt.scope(dt.mul, rows(), r) end},
  ["dt.strict"] = {function(r) return dt.strict(dt.mul, rows(), r) end},
  ["dt.lenient"] = {function(r) return dt.lenient(dt.mul, rows(), r) end},
  ["mesh:use"] = {function(r) return dt.mesh():use(dt.full, {4}, r, CUT) end},
  ["dt.recompute"] = {function(r)
    return gradient_of(function(x) dt.recompute(dt.pow, x, 2 + r):sum():backward() end)
  end},
  ["dt.custom_op"] = {function(r)
    local op = dt.custom_op {forward = function(_, x) return x * 1 end,
      backward = function(_, grad) return grad * r end}
    return gradient_of(function(x) op(x):sum():backward() end)
  end},
  ["dt.capture"] = {
    function(r) return replayed(r, dt.mul, function(program, k) return program(rows(), k) end) end,
    function(r) return replayed(r, dt.mul, function(program, k) return program(rows(), dt.tensor(k)) end) end,
    function(r) return replayed(r, dt.neg, function(program, k) return program(either(k)) end) end,
    function(r)
      local x = rows()
      return replayed(r, function(scale) return x * scale:exp() end,
        function(program, k) return program(dt.tensor(k)) end)
    end,
    function(r)
      local x, scale = rows(), dt.tensor(0)
      return replayed(r, function() return x * scale end, function(program, k) return scale:fill_(k) and program() end)
    end,
    function(r)
      local w = rows()
      return replayed(r, function() return w * 2 end, function(program, k) return w:add_(k) and program() end)
    end,
    function(r)
      local x, stream = rows(), dt.generator(0)
      return replayed(r, function() return x * dt.rand({}, {generator = stream}) end,
        function(program, k) return stream:manual_seed(k) and program() end)
    end,
    function(r)
      local model = dt.fully_shard(nn.Linear(4, 4))
      return replayed(r, function(x) return model(x) end, function(program, k) return program(plain(k)) end)
    end,
    function(r)
      local w = rows(true)
      local optimizer = optim.SGD({w})
      return replayed(r, function()
        optimizer:zero_grad()
        w:sum():backward()
        optimizer:step()
        return w:detach():redistribute {R}
      end, function(program, k)
        optimizer.lr = 1 + k
        return program()
      end)
    end,
  },

  ["dt.nn.MultiheadAttention"] = {
    function(r) return (spread(nn.MultiheadAttention(4, 1 + r))(rows(), rows(), rows())) end,
  },
  ["MultiheadAttention:forward"] = {
    function(r) return (spread(nn.MultiheadAttention(4, 2))(rows(), rows(), rows() * (1 + r))) end,
  },
  ["dt.nn.Linear"] = {function(r) return through(nn.Linear(4, 4, {bias = r == 1})) end},
  ["dt.nn.Embedding"] = {function(r) return spread(nn.Embedding(4 + r, 2)).weight end},
  ["dt.nn.LayerNorm"] = {function(r) return through(nn.LayerNorm(4, {eps = 1 + r})) end},
  ["dt.nn.RMSNorm"] = {function(r) return through(nn.RMSNorm(4, {eps = 1 + r})) end},
  ["dt.nn.Dropout"] = {function(r) return through(nn.Dropout(0.25 + r / 2)) end},
  ["dt.nn.GELU"] = {function(r) return through(nn.GELU {approximate = pick(r, "none", "tanh")}) end},
  ["dt.nn.Sequential"] = {function(r) return through(nn.Sequential {pick(r, nn.ReLU(), nn.GELU())}) end},
  ["dt.nn.ModuleList"] = {function(r) return through(nn.ModuleList {pick(r, nn.ReLU(), nn.GELU())}:get(0)) end},
  ["ModuleList:append"] = {function(r)
    local layers = nn.Sequential()
    layers:append(pick(r, nn.ReLU(), nn.GELU()))
    return through(layers)
  end},
  ["ModuleList:get"] = {function(r) return nn.ModuleList {linear(), linear()}:get(r)(rows()) end},
  ["dt.nn.Parameter"] = {function(r)
    local layer = linear()
    layer.weight = nn.Parameter(either(r))
    return layer(rows())
  end},
  ["dt.nn.quantize"] = {function(r)
    return nn.quantize(spread(nn.Linear(32, 64)), pick(r, "int8", "int4"))(dt.randn({4, 32}, CUT))
  end},
  ["dt.nn.deferred"] = {function(r)
    return nn.deferred(function()
      local layer = nn.Linear(4, 4)
      layer.weight:normal_(0, 1 + r)
      return dt.fully_shard(layer)
    end).weight
  end},
  ["module:register_buffer"] = {function(r)
    local module = nn.Module()
    module:register_buffer("mean", plain(r))
    return spread(module).mean
  end},
  ["module:register_forward_pre_hook"] = {function(r)
    local layer = linear()
    layer:register_forward_pre_hook(function(_, inputs) return {inputs[1] + r} end)
    return layer(rows())
  end},
  ["module:register_forward_hook"] = {function(r)
    local layer = linear()
    layer:register_forward_hook(function(_, _, y) return y + r end)
    return layer(rows())
  end},
  ["module:load_state_dict"] = {function(r)
    local layer = dt.fully_shard(nn.Linear(4, 4, {bias = false}))
    layer:load_state_dict {weight = plain(r)}
    return layer.weight
  end},
  ["module:requires_grad_"] = {function(r)
    local layer = dt.fully_shard(nn.Linear(4, 4)):requires_grad_(r == 1)
    local x = rows(true)
    layer(x):sum():backward()
    optim.SGD(layer, {lr = 1}):step()
    return layer.weight
  end},
  ["module:train"] = {function(r) return through(nn.Dropout():train(r == 1)) end},
  ["module:to"] = {function(r) return dt.fully_shard(nn.Linear(4, 4)):to(pick(r, "float16", "bfloat16")).weight end},
  ["dt.distribute_module"] = {function(r)
    local function input_fn(_, inputs, _) return {inputs[1] + r} end
    return dt.distribute_module(nn.Linear(4, 4), nil, {input_fn = input_fn})(rows())
  end},
  ["dt.fully_shard"] = {
    function(r) return dt.fully_shard(nn.Linear(4, 4))(plain(r)) end,
    function(r) return dt.fully_shard(nn.Linear(4, 4))(plain(0):slice(0, 0, 3 + r)) end,
    function(r)
      return dt.fully_shard(nn.Linear(4, 4), nil, {compute_dtype = pick(r, "float16", "bfloat16")})(rows())
    end,
  },
  ["dt.parallelize"] = {function(r)
    return dt.parallelize(nn.Linear(4, 4), nil, {[""] = parallel.Rowwise()})(plain(r))
  end},
  ["dt.pipeline"] = {function(r) return piped(function(y) return y:mean() * (1 + r) end, rows()) end},
  ["pipeline:step"] = {
    function(r) return piped(dt.mse_loss, plain(r), rows()) end,
    function(r) return piped(dt.mse_loss, rows(), plain(r)) end,
  },
  ["pipeline:forward"] = {function(r) return dt.pipeline {linear()}(plain(r)) end},

  ["dt.optim.SGD"] = {
    function(r) return with_sgd {lr = 0.01 + r / 100} end,
    function(r) return with_sgd {momentum = 0.25 + r / 2} end,
    function(r) return with_sgd {weight_decay = r} end,
  },
  ["dt.optim.AdamW"] = {
    function(r) return with_adam {lr = 0.01 + r / 100} end,
    function(r) return with_adam {betas = {r / 2, 0.9}} end,
    function(r) return with_adam {betas = {0.9, r / 2}} end,
    function(r) return with_adam {eps = 1 + r} end,
    function(r) return with_adam {weight_decay = r} end,
  },
  ["dt.optim.Adam"] = {
    function(r) return trained(function(model) return optim.Adam(model, {weight_decay = r}) end) end,
  },
  ["dt.optim.Muon"] = {
    function(r) return with_muon {lr = 0.01 + r / 100} end,
    function(r) return with_muon {momentum = r / 2} end,
    function(r) return with_muon {nesterov = r == 1} end,
    function(r) return with_muon {ns_steps = 1 + r} end,
    function(r) return with_muon {ns_coefficients = {2 + r, -1.5, 0.5}} end,
  },
  ["dt.optim.define"] = {function(r)
    return trained(optim.define {name = "Own", defaults = {lr = 1}, update = function(weight) weight:add_(r) end})
  end},
  ["optimizer:add_param_group"] = {function(r)
    return trained(function(model)
      local optimizer = optim.SGD({model.bias})
      optimizer:add_param_group {params = {model.weight}, lr = 0.01 + r / 100}
      return optimizer
    end)
  end},
  ["dt.optim.schedules.constant"] = {function(r)
    return with_sgd {lr = optim.schedules.constant(0.01, {warmup = 2 + r})}
  end},
  ["dt.optim.schedules.linear"] = {function(r)
    return with_sgd {lr = optim.schedules.linear(0.01, {steps = 4 + r})}
  end},
  ["dt.optim.schedules.cosine"] = {function(r)
    return with_sgd {lr = optim.schedules.cosine(0.01, {steps = 4 + r})}
  end},
  ["dt.optim.schedules.step"] = {function(r) return with_sgd {lr = optim.schedules.step(0.01, {every = 1 + r})} end},
  ["optimizer:load_state_dict"] = {function(r)
    return trained(optim.AdamW, function(_, optimizer)
      local saved = optimizer:state_dict()
      saved.state[1].exp_avg = either(r)
      optimizer:load_state_dict(saved)
    end)
  end},
  ["dt.clip_grad_norm"] = {
    function(r) return with_sgd({}, function(model) dt.clip_grad_norm(model, 1 + r) end) end,
    function(r) return with_sgd({}, function(model) dt.clip_grad_norm(model, 1, {norm_type = 1 + r}) end) end,
  },

  ["dt.data.loader"] = {
    function(r) return first_batch(dt.arange(r, r + 16), {}) end,
    function(r) return first_batch(nil, {batch_size = 4 + r}) end,
    function(r) return first_batch(nil, {shuffle = r == 1}) end,
    function(r) return first_batch(nil, {shuffle = true, seed = r}) end,
  },
  ["loader:set_epoch"] = {function(r)
    return first_batch(nil, {shuffle = true}, function(loader) loader:set_epoch(r) end)
  end},
  ["loader:load_state_dict"] = {function(r)
    return first_batch(nil, {}, function(loader)
      local start = loader:state_dict()
      loader:next()
      loader:load_state_dict(pick(r, start, loader:state_dict()))
    end)
  end},
  ["dt.data.tokens"] = {
    function(r) return tokens({}, (r .. "123456789"):rep(4)) end,
    function(r) return tokens {stride = 1 + r} end,
    function(r) return tokens {header_bytes = r} end,
    function(r) return tokens {dtype = pick(r, "uint8", "uint16")} end,
  },
  ["dt.npy.load"] = {function(r)
    dt.npy.save(own_file "array", plain(r))
    return dt.npy.load(own_file "array", CUT)
  end},
  ["dt.safetensors.open"] = {function(r) return stored(r):read("a", CUT) end},
  ["file:read"] = {
    function(r) return stored(0):read(pick(r, "a", "b"), CUT) end,
    function(r) return stored(0):read("a", cut {rows = {r, r + 2}}) end,
  },
}

-- The layers for images, by their arguments.
for kind, arguments in pairs {
  Conv = function(r) return 4, 4, 3, {padding = 1, padding_mode = pick(r, "reflect", "circular")} end,
  ConvTranspose = function(r) return 4, 4, 3, {padding = 1 + r, dilation = 1 + r} end,
  MaxPool = function(r) return 1 + 2 * r, {stride = 1, padding = r} end,
  AvgPool = function(r) return 2, {divisor_override = 1 + r} end,
  LPPool = function(r) return 2 + 2 * r, 2 end,
  AdaptiveMaxPool = function(r) return 2 + r end,
  AdaptiveAvgPool = function(r) return 2 + r end,
  ZeroPad = function(r) return 1 + r end,
  ConstantPad = function(r) return 1, r end,
  ReflectionPad = function(r) return 1 + r end,
  ReplicationPad = function(r) return 1 + r end,
  CircularPad = function(r) return 1 + r end,
  BatchNorm = function(r) return 4, {eps = 1 + r} end,
  InstanceNorm = function(r) return 4, {eps = 1 + r} end,
} do
  for dims = 1, 3 do
    local name, shape = kind .. dims .. "d", {unpack({2, 4, 3, 3, 3}, 1, dims + 2)}
    calls["dt.nn." .. name] = {function(r) return spread(nn[name](arguments(r)))(dt.randn(shape, CUT)) end}
  end
end

for name, arguments in pairs {
  GroupNorm = function(r) return 1 + r, 4 end,
  LocalResponseNorm = function(r) return 2, {k = 1 + r} end,
  Upsample = function(r) return {size = 5, mode = pick(r, "nearest", "bilinear")} end,
  Unfold = function(r) return 2, {padding = r, stride = 1 + 2 * r} end,
} do
  calls["dt.nn." .. name] = {function(r) return spread(nn[name](arguments(r)))(dt.randn({2, 4, 3, 3}, CUT)) end}
end
calls["dt.nn.Flatten"] = {function(r) return nn.Flatten(1 + r)(dt.randn({2, 4, 3}, CUT)):sum(-1) end}
calls["dt.nn.PixelShuffle"] = {function(r) return nn.PixelShuffle(1 + r)(dt.randn({2, 4, 2, 2}, CUT)) end}
calls["dt.nn.PixelUnshuffle"] = {function(r) return nn.PixelUnshuffle(1 + r)(dt.randn({2, 1, 4, 4}, CUT)) end}
calls["dt.nn.Fold"] = {function(r) return nn.Fold(3, 2, {padding = r, stride = 1 + r})(dt.randn({2, 4, 4}, CUT)) end}

-- The layers that apply an op, by a setting. Those that have none get inputs that differ.
for name, setting in pairs {
  CELU = "alpha", ELU = "alpha", Hardshrink = "lambd", Hardtanh = "max_val", LeakyReLU = "negative_slope",
  PReLU = "init", RReLU = "lower", Softplus = "beta", Softshrink = "lambd",
  AlphaDropout = "p", Dropout1d = "p", Dropout2d = "p", Dropout3d = "p",
} do
  calls["dt.nn." .. name] = {function(r)
    local options = {[setting] = 0.3 - r / 4}
    return spread(name == "PReLU" and nn.PReLU(1, options) or nn[name](options))(dt.randn({8, 8, 2}, CUT))
  end}
end
for name in ("GLU LogSoftmax Softmax Softmin"):gmatch "%S+" do
  calls["dt.nn." .. name] = {function(r) return nn[name](1 + r)(dt.randn({2, 4, 4}, CUT)) end}
end
for name in ("Hardsigmoid Hardswish LogSigmoid Mish ReLU6 SELU SiLU Sigmoid Softsign Tanh Tanhshrink"):gmatch "%S+" do
  calls["dt.nn." .. name] = {function(r) return nn[name]()(either(r)) end}
end
calls["dt.nn.Threshold"] = {function(r) return nn.Threshold(0, r)(rows()) end}
calls["dt.nn.CosineSimilarity"] = {function(r) return nn.CosineSimilarity(1, 1 + 9 * r)(rows(), rows()) end}
calls["dt.nn.PairwiseDistance"] = {function(r) return nn.PairwiseDistance(1 + r)(rows(), rows()) end}

-- The losses, by their reduction.
local function shares() return rows():sigmoid() end
local function signs(shape) return dt.randn(shape, CUT):sign() end
local function classes(shape) return dt.randint(1, 4, shape, CUT) end
for name, inputs in pairs {
  BCELoss = function() return shares(), shares() end,
  BCEWithLogitsLoss = function() return rows(), shares() end,
  CTCLoss = function()
    local lengths = dt.full({4}, 1, cut {dtype = "int64"})
    return dt.randn({4, 4, 4}, {placements = {S1}}):log_softmax(2), classes {4, 1}, lengths * 4, lengths
  end,
  CosineEmbeddingLoss = function() return rows(), rows(), signs({4}):abs() end,
  CrossEntropyLoss = function() return rows(), classes {4} end,
  GaussianNLLLoss = function() return rows(), rows(), shares() end,
  HingeEmbeddingLoss = function() return rows(), signs {4, 4} end,
  HuberLoss = function() return rows(), rows() end,
  KLDivLoss = function() return rows(), shares() end,
  L1Loss = function() return rows(), rows() end,
  MSELoss = function() return rows(), rows() end,
  MarginRankingLoss = function() return rows(), rows(), signs {4, 4} end,
  NLLLoss = function() return rows(), classes {4} end,
  PoissonNLLLoss = function() return rows(), shares() end,
  SmoothL1Loss = function() return rows(), rows() end,
  SoftMarginLoss = function() return rows(), signs {4, 4} end,
  TripletMarginLoss = function() return rows(), rows(), rows() end,
} do
  calls["dt.nn." .. name] = {function(r) return nn[name]({reduction = pick(r, "mean", "sum")})(inputs()) end}
end

local function with_experts(options)
  options.experts = 4
  return dt.parallelize(nn.MoE(4, 2, options), dt.mesh(), {[""] = parallel.ExpertParallel()})
end
calls["dt.nn.MoE"] = {
  function(r) return (with_experts {top_k = 1 + r}(rows())) end,
  function(r) return (with_experts {normalize = r == 1}(rows())) end,
  function(r) return (with_experts {capacity = 1 + r}(rows())) end,
}
calls["MoE:forward"] = {function(r) return (with_experts {}(either(r))) end}

local function tiny_model(changes)
  local config = {model_type = "llama", vocab_size = 8, hidden_size = 4, intermediate_size = 4, num_hidden_layers = 1,
    num_attention_heads = 2, initializer_range = 1}
  for name, value in pairs(changes or {}) do config[name] = value end
  return dt.models.from_config(config, {mesh = dt.mesh({-1}, {names = {"tp"}})})
end
local function ids(r) return dt.tensor({{1, 2 + r, 5, 4}}, {dtype = "int64"}) end
local function losses(r, method)
  local model = tiny_model()
  return model[method](model, ids(0), ids(r))
end
calls["dt.models.from_config"] = {function(r) return tiny_model {rms_norm_eps = 1 + r}(ids(0)) end}
calls["dt.models.from_pretrained"] = {function(r)
  local mesh, path = dt.mesh({-1}, {names = {"tp"}}), require("spec.support.families").folder "llama"
  return dt.models.from_pretrained(path, {mesh = mesh, config = {rope_theta = 2 + r}})(ids(0))
end}
calls["model:forward"] = {function(r) return tiny_model()(ids(r)) end}
calls["model:loss"] = {function(r) return losses(r, "loss") end}
calls["model:forward_backward"] = {function(r) return losses(r, "forward_backward") end}
calls["decoder:generate"] = {function(r)
  local made = tiny_model():generate({1, 2 + r}, {max_new_tokens = 4, temperature = 1, seed = 3 + r})
  return dt.tensor(made, cut {dtype = "int64"})
end}
calls["cache:crop"] = {function(r)
  local model, cache = tiny_model(), dt.models.KVCache()
  model(ids(0), {cache = cache})
  cache:crop(1 + r)
  return model(ids(0), {cache = cache})
end}

-- These give no distributed value, or their arguments reach one only through a function above. The specs of files
-- and checkpoints have the ranks that disagree in a save or a load.
local exempt = {}
for name in ([[
  dt.barrier dt.data_ptr dt.explain dt.format_sharding dt.free dt.from_dlpack dt.from_pointer dt.is_dtensor
  dt.is_tensor dt.item dt.keep dt.local_ranges dt.numel dt.parse_placements dt.print dt.size dt.stride dt.to_dlpack
  dt.tolist dt.visualize_sharding dt.wait
  dt.checkpoint.exists dt.checkpoint.load dt.checkpoint.save dt.npy.save dt.safetensors.save file:info
  dt.parallel.Colwise dt.parallel.Rowwise dt.parallel.SequenceParallel dt.parallel.per_row dt.parallel.shared
  dt.parallel.ExpertParallel dt.parallel.ExpertTensorParallel dt.parallel.split
  dt.models.family dt.models.register model:save_pretrained model:save_adapter
  dt.models.Tokenizer.from_file dt.models.Tokenizer.from_pretrained tokenizer:encode tokenizer:decode tokenizer:stream
  tokenizer:token_to_id tokenizer:id_to_token tokenizer:save_pretrained tokenizer:apply_chat_template
  mesh:flatten mesh:select mesh:size mesh:sub module:extend ctx:save program:describe
]]):gmatch "%S+" do
  exempt[name] = true
end

return {calls = calls, exempt = exempt}
