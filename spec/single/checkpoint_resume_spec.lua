-- Resuming a run in another set-up than the one that saved it.

local dt = require "dtlua"
local expect = require "spec.support.expect"
local job = require "spec.support.job"

local save, load = dt.checkpoint.save, dt.checkpoint.load

local FINE = 1 - 2 ^ -14 -- which both half types round to 1

-- A model of three parameters. `options` has the optimizer's, and `dtype`, `frozen` (a name) and `only` (names).
local function start(algorithm, options)
  local model = dt.nn.Module()
  for _, name in ipairs {"a", "b", "c"} do
    model[name] = dt.nn.Parameter(dt.ones({2}, {dtype = options.dtype}))
    model[name]:requires_grad_(name ~= options.frozen)
  end
  local chosen = {}
  for i, name in ipairs(options.only or {"a", "b", "c"}) do chosen[i] = model[name] end
  return {model = model, optimizer = dt.optim[algorithm](chosen, {lr = options.lr, momentum = options.momentum})}
end

-- The gradients of a, b and c are 1, 2 and 4.
local function step(state)
  for name, gradient in pairs {a = 1, b = 2, c = 4} do
    local parameter = state.model[name]
    if parameter.requires_grad then parameter.grad = dt.ones_like(parameter) * gradient end
  end
  state.optimizer:step()
  return state
end

local function firsts(state, name)
  local values = {}
  for i, entry in ipairs(state.optimizer:state_dict().state) do
    values[i] = name == "step" and entry.step or entry[name] and entry[name]:tolist()[1] or false
  end
  return values
end

local function weights_of_a(state)
  return (state.optimizer:state_dict().state[1].master or state.model.a):tolist()
end

describe("a run resumes", function()
  local root, path, count = job.temp_dir(), nil, 0
  before_each(function()
    count = count + 1
    path = root .. "/" .. count
  end)

  local function resume(saved, state)
    save(path, saved)
    load(path, state)
    return state
  end

  it("with other layers frozen, which keep their state until they train again", function()
    local saved = step(start("SGD", {momentum = 0.5, frozen = "a"}))
    local state = resume(saved, start("SGD", {momentum = 0.5, frozen = "b"}))
    assert.same({1, 2, 6}, firsts(step(state), "momentum_buffer"))
    state = resume(state, step(start("SGD", {momentum = 0.5})))
    assert.same({1.5, 3, 7}, firsts(step(state), "momentum_buffer"))
  end)

  it("with Adam's steps counted for each parameter, also in an optimizer that has run", function()
    local state = resume(step(start("AdamW", {frozen = "a"})), step(step(start("AdamW", {}))))
    assert.same({{0, 1, 1}, 0}, {firsts(state, "step"), firsts(state, "exp_avg")[1]})
    assert.same({2, 1, 2}, firsts(step(resume(step(start("AdamW", {})), start("AdamW", {frozen = "b"}))), "step"))
  end)

  it("with an optimizer that was given other parameters of the model", function()
    save(path, step(start("SGD", {momentum = 0.5, only = {"b", "c"}})))
    local state = step(start("SGD", {momentum = 0.5, only = {"a", "b"}}))
    local _, unused = load(path, state)
    assert.same({{0, 2}, {0, 1}}, {firsts(state, "momentum_buffer"), firsts(state, "step")})
    assert.same({"optimizer.state[2].momentum_buffer", "optimizer.state[2].parameter", "optimizer.state[2].step"},
      unused)
    assert.same({1, 3, 4}, firsts(step(resume(state, start("SGD", {momentum = 0.5}))), "momentum_buffer"))
  end)

  it("with the momentum that was saved, or with none", function()
    assert.same({1.5, 3, 6}, firsts(step(resume(step(start("SGD", {momentum = 0.5})), start("SGD", {}))),
      "momentum_buffer"))
    assert.same({false, false, false}, firsts(resume(step(start("SGD", {})), start("SGD", {momentum = 0.5})),
      "momentum_buffer"))
  end)

  it("in any precision, from the float32 weights", function()
    local dtypes = {"float32", "float64", "bfloat16", "float16"}
    for _, from in ipairs(dtypes) do
      local saved = step(start("SGD", {lr = 2 ^ -9 + 2 ^ -14, dtype = from}))
      save(path, saved)
      for _, to in ipairs(dtypes) do
        local state = start("SGD", {dtype = to})
        load(path, state)
        local exact = FINE - 2 ^ -9
        local rounded = ({bfloat16 = 1 - 2 ^ -8, float16 = 1 - 2 ^ -9})[to] or exact
        assert.same({{exact, exact}, {rounded, rounded}}, {weights_of_a(state), state.model.a:tolist()}, from .. to)
        assert.equal(2 * exact - 1, weights_of_a(step(state))[1], from .. to)
      end
    end
  end)

  it("in float32 with what was written to a half parameter after the last step", function()
    local saved = step(start("SGD", {lr = 1 - FINE, dtype = "bfloat16"}))
    dt.no_grad(function() saved.model.a[1] = 5 end)
    assert.same({FINE, 5}, resume(saved, start("SGD", {})).model.a:tolist())
    local direct = start("SGD", {})
    direct.model:load_state_dict(saved.model:state_dict())
    direct.optimizer:load_state_dict(saved.optimizer:state_dict())
    assert.same({FINE, 5}, direct.model.a:tolist())
  end)

  it("with its own rate in place of a schedule, and its own schedule in place of a rate", function()
    local function schedule(steps) return steps + 2 end
    assert.equal(0.25, resume(step(start("SGD", {lr = schedule})), start("SGD", {lr = 0.25})).optimizer.lr)
    assert.equal(3, resume(step(start("SGD", {lr = 0.25})), start("SGD", {lr = schedule})).optimizer.lr)
  end)

  it("whether or not the optimizer has fields that only some set-ups need", function()
    local function with_extras(number)
      local dict = start("SGD", {}).optimizer:state_dict()
      dict.extra = number and {number = number, tensor = dt.tensor(number)}
      return {optimizer = dict}
    end
    resume(with_extras(3), {optimizer = start("SGD", {}).optimizer})
    for saved, expected in pairs {[false] = 7, [3] = 3} do
      local extra = resume(with_extras(saved or nil), with_extras(7)).optimizer.extra
      assert.same({expected, expected}, {extra.number, extra.tensor:item()})
    end
  end)

  it("or else keeps the state that it had", function()
    local saved, state = step(start("SGD", {frozen = "a"})), step(start("SGD", {momentum = 0.5}))
    saved.random, state.random = {seed = "none", offset = 0}, dt.generator(0)
    expect.failure(function() resume(saved, state) end, "seed")
    assert.same({1, 2, 4}, firsts(state, "momentum_buffer"))
  end)
end)
