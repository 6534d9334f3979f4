-- model:generate and the KV cache, against what transformers generates: see fixtures/families/record_generation.py.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local families = require "spec.support.families"
local files = require "dtlua.models.files"
local hooks = require "dtlua.nn.hooks"
local job = require "spec.support.job"
local sampling = require "spec.support.sampling"

jit.off(true, true)

local recorded = files.read_json(job.root .. "/spec/fixtures/families/generation.json")
local PROMPTS, LLAMA = recorded.prompts, recorded.greedy.llama
local ranks = dt.world_size()

-- Between them, the rank counts give each family one layout. The whole sweep has all pairs.
local FAMILIES = {
  {"gpt2", "llama3", "yarn", "qwen3_moe"}, {"mistral", "mixtral", "qwen2"}, {"qwen3", "linear_rope"},
  {"gpt2", "mixtral"},
}
local MESHES = {{"tp=1"}, {"pp=2", "ep=2", "cp=2", "tp=2"}, {"tp=3", "dp=3"}, {"fsdp=2,tp=2", "ep=2,tp=2", "pp=2,dp=2"}}

local function load(name, mesh)
  return dt.models.from_pretrained(families.folder(name), {mesh = mesh and families.mesh(mesh)})
end

-- The recordings go on past any end token.
local function generate(model, prompts, options)
  options = options or {}
  options.max_new_tokens, options.eos_token_id = options.max_new_tokens or 8, options.eos_token_id or {}
  return model:generate(prompts, options)
end

local function joined(first, second, count)
  return table.move(second, 1, count, #first + 1, {unpack(first)})
end

local function ids_of(rows)
  return dt.tensor(rows, {dtype = "int64"})
end

describe("generate", function()
  local names = FAMILIES[ranks] or {}
  if sampling.full then
    names = {}
    for name in pairs(recorded.greedy) do names[#names + 1] = name end
    table.sort(names)
  end
  for i, name in ipairs(names) do
    for j, mesh in ipairs(MESHES[ranks] or {}) do
      local fits = not mesh:find "ep" or name == "mixtral" or name == "qwen3_moe"
      if fits and (sampling.full or ranks == 1 or i == j) then
        it(("gives transformers' ids for unequal prompts, with %s on %s"):format(name, mesh), function()
          assert.same(recorded.greedy[name], (generate(load(name, mesh), PROMPTS)))
        end)
      end
    end
  end

  it("samples the same ids as one rank, and as each prompt does alone", function()
    local function sample(model, prompts)
      return (generate(model, prompts, {max_new_tokens = 4, temperature = 3, top_k = 20, top_p = 0.9, seed = 5}))
    end
    local alone = sample(load "llama", PROMPTS[3])
    assert.same(alone, sample(load("llama", "tp=" .. ranks), PROMPTS)[3])
    assert.are_not.same({unpack(LLAMA[3], 1, 4)}, alone)
  end)

  it("replays a step of few launches and two all-reduces for each layer, with experts too", function()
    local capture, step = dt.capture, nil
    finally(function() dt.capture = capture end)
    function dt.capture(fn)
      step = capture(fn)
      return step
    end
    for _, case in ipairs {{"llama", 17}, {"mixtral", 43}} do
      local name, most_per_layer = unpack(case)
      local decoder = load(name, "tp=" .. ranks)
      if decoder.norm.weight.device ~= "cpu" then return end
      step = nil
      assert.same(recorded.greedy[name][1], (generate(decoder, PROMPTS[1])))
      assert.equal(1, step.recordings)
      local text, layers = step:describe(), decoder.settings.layer_count
      local function count(pattern) return select(2, text:gsub(pattern, "")) end
      local reduces = count "= all%-reduce"
      local launches = count "\n%%" - count "= captured" - count "= view" - reduces
      assert.equal(ranks > 1 and 2 * layers + 3 or 0, reduces) -- and one for the embedding, and two for argmax
      assert.is_true(launches <= most_per_layer * layers + 10)
    end
  end)

  if ranks > 1 then return end

  local model
  setup(function() model = load "llama" end)

  it("keeps none of a block's temporaries while it reads a prompt into a cache", function()
    local had_hooks, ids = hooks.any_from_user, ids_of {PROMPTS[1]}
    finally(function()
      hooks.any_from_user = had_hooks
      collectgarbage "restart"
    end)
    hooks.any_from_user = false -- other specs register hooks, after which nothing is freed early
    local cache = dt.models.KVCache {capacity = 2 * ids:size(1)}
    model(ids, {cache = cache})
    local function growth(options)
      local before = expect.live_bytes()
      collectgarbage "stop"
      dt.no_grad(model, ids, options)
      return dt.memory_stats().live - before
    end
    assert.is_true(growth {cache = cache} < 2 * growth())
  end)

  it("draws with transformers' probabilities", function()
    local copies, count = {}, sampling.count(300, 4000)
    for i = 1, count do copies[i] = PROMPTS[1] end
    for _, case in ipairs(recorded.sampled) do
      local options, drawn = {max_new_tokens = 1, seed = 1}, {}
      for name, value in pairs(case.options) do options[name] = value end
      for _, ids in ipairs((generate(model, copies, options))) do drawn[ids[1]] = (drawn[ids[1]] or 0) + 1 end
      for place, p in ipairs(case.probabilities) do
        assert.near(count * p, drawn[place - 1] or 0, p > 0 and 4 * math.sqrt(count * p) + 1 or 0)
      end
    end
  end)

  it("takes its seed from the shared stream, unless it is given one", function()
    local function sample(seed) return (generate(model, {12}, {temperature = 9, seed = seed, max_new_tokens = 5})) end
    dt.manual_seed(3)
    local first, second = sample(), sample()
    assert.are_not.same(first, second)
    dt.manual_seed(3)
    assert.are_not.same(sample(1), sample(2))
    assert.same(first, sample())
  end)

  it("is greedy at a temperature of 0, and follows generation_config's repetition_penalty", function()
    finally(function() model.generation_config.repetition_penalty = nil end)
    model.generation_config.repetition_penalty = 3
    assert.same(recorded.penalized, (generate(model, PROMPTS, {temperature = 0})))
  end)

  it("streams the ids, and ends each row by itself", function()
    local streamed = {{}, {}, {}}
    local ids, endings = generate(model, PROMPTS, {max_new_tokens = 4, eos_token_id = {0}, on_token = function(id, row)
      table.insert(streamed[row], id)
      return row ~= 2
    end})
    assert.same({{unpack(LLAMA[1], 1, 2)}, {LLAMA[2][1]}, {unpack(LLAMA[3], 1, 4)}}, ids)
    assert.same(ids, streamed)
    assert.same({"eos_token", "on_token", "max_new_tokens"}, endings)
  end)

  it("ends a row at the end of the context, while a shorter one goes on", function()
    local gpt2, long = load "gpt2", {}
    for i = 1, gpt2.settings.context - 1 do long[i] = 7 end
    local ids, endings = gpt2:generate({long, PROMPTS[2]}, {eos_token_id = recorded.greedy.gpt2[2][5]})
    assert.same({2, {unpack(recorded.greedy.gpt2[2], 1, 5)}, {"context", "eos_token"}}, {#ids[1], ids[2], endings})
  end)

  it("runs the model only for the prompt and for one recording, and reads only what a cache lacks", function()
    local cache, lengths = dt.models.KVCache(), {}
    local forward = model.embed_tokens.forward
    local log = assert(io.tmpfile()) -- as a table would change with each call, and cause a new recording
    function model.embed_tokens:forward(ids)
      log:write(ids:size(1), " ")
      return forward(self, ids)
    end
    finally(function() model.embed_tokens.forward = nil end)
    assert.same(LLAMA[1], (generate(model, PROMPTS[1], {cache = cache})))
    assert.same({LLAMA[1][4]}, (generate(model, joined(PROMPTS[1], LLAMA[1], 3), {cache = cache, max_new_tokens = 1})))
    assert.same({LLAMA[1][7]}, (generate(model, joined(PROMPTS[1], LLAMA[1], 6), {cache = cache, max_new_tokens = 1})))
    assert.same({LLAMA[3][1]}, (generate(model, PROMPTS[3], {cache = cache, max_new_tokens = 1})))
    log:seek "set"
    for length in log:read("*a"):gmatch "%d+" do lengths[#lengths + 1] = tonumber(length) end
    assert.same({7, 1, 1, 3, 4}, lengths)
  end)

  it("uses no dropout, and leaves a model in training mode", function()
    local gpt2 = dt.models.from_pretrained(families.folder "gpt2", {config = {resid_pdrop = 0.9}}):train()
    assert.same(recorded.greedy.gpt2[1], (generate(gpt2, PROMPTS[1])))
    assert.is_true(gpt2.layers:get(0).training)
  end)

  it("says what is wrong with its arguments", function()
    for message, arguments in pairs {
      ["the prompt is empty"] = {{}},
      ["tokenizer:encode(text) gives one"] = {"hello"},
      ["the id 37 is outside"] = {{37}},
      ["top_p must be a number above 0"] = {{1}, {top_p = 0}},
      ["max_new_tokens can be at most"] = {{1}, {max_new_tokens = 1e9}},
      ["has a capacity of 4 tokens, but the text needs 8"] = {{1}, {cache = dt.models.KVCache {capacity = 4}}},
    } do
      assert.error_matches(function() generate(model, unpack(arguments)) end, message, 1, true)
    end
    finally(function() model.generation_config.num_beams = nil end)
    model.generation_config.num_beams = 4
    assert.error_matches(function() generate(model, {1}) end, "sets num_beams")
  end)
end)

describe("a KV cache", function()
  for _, name in ipairs(({{"gpt2", "mixtral"}, {"mistral"}})[ranks] or {}) do
    it("lets one recording of " .. name .. " serve every position", function()
      local model, cache = load(name, "tp=" .. ranks), dt.models.KVCache {capacity = 14}
      local function predict(ids) return model(ids, {cache = cache, logits_to_keep = 1}):argmax(-1) end
      local step, ids = dt.capture(predict), {predict(ids_of {PROMPTS[1]}):item()}
      for i = 2, 8 do ids[i] = step(ids_of {{ids[i - 1]}}):item() end
      assert.same(recorded.greedy[name][1], ids)
      assert.equal(1, step.recordings)
      assert.equal(14, cache:length())
    end)
  end

  if ranks ~= 2 then return end

  it("grows and is cropped, and gives the logits of a call on the whole text", function()
    local model, cache = load("mistral", "tp=2"), dt.models.KVCache()
    local ids = (dt.arange(40):reshape {2, 20} ^ 2) % 37
    model(ids:slice(1, 0, 15), {cache = cache})
    cache:crop(-2)
    local errors = model(ids:slice(1, 13, 20), {cache = cache}) - model(ids):slice(1, 13, 20)
    assert.near(0, errors:abs():max():item(), 1e-4)
    assert.error_matches(function() model(ids:slice(0, 0, 1), {cache = cache}) end, "holds a batch of 2")
  end)
end)
