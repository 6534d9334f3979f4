-- The Llama of the examples, tiny, against what transformers gives for the same weights.

local dt = require "dtlua"
local job = require "spec.support.job"
local sampling = require "spec.support.sampling"
local tiny = require("spec.support.tiny_models").llama

package.path = job.root .. "/examples/?.lua;" .. package.path
local pretrained = require "lib.pretrained"

local recorded = tiny.recorded

local function assert_continues(case, model)
  local ids, count = {}, sampling.count(#case.ids, #case.ids)
  for id in model:generate(case.prompt_ids, count) do ids[#ids + 1] = id end
  assert.same({unpack(case.ids, 1, count)}, ids)
end

describe("a Llama", function()
  local folder
  setup(function() folder = tiny.make {prefix = "model.", dtype = "BF16"} end)

  it("gives transformers' ids", function()
    local model = pretrained.load(folder)
    for _, case in ipairs(recorded.continuations) do assert_continues(case, model) end
  end)

  it("records its decoding step once", function()
    local step, program = pretrained.load(folder):generate({5, 6}, 12)
    for _ = 1, 12 do assert.is_number(step()) end
    assert.equal(1, program.recordings)
  end)

  it("follows the settings of config.json", function()
    assert_continues(recorded.variant, pretrained.load(tiny.make {prefix = "model.", config = recorded.variant_config}))
  end)

  -- transformers' own bfloat16 logits are `bfloat16_error` from its float32 ones.
  for _, precision in ipairs {{"float32", 1e-3}, {"bfloat16", 2 * recorded.bfloat16_error}} do
    local dtype, tolerance = unpack(precision)
    it("gives transformers' logits at every position of a batch, in " .. dtype, function()
      local ids = recorded.continuations[1].prompt_ids
      local logits = pretrained.load(folder, nil, dtype)(dt.tensor({ids, ids}, {dtype = "int64"}))
      assert.equal(dtype, logits.dtype)
      local errors = logits:full_tensor():slice(2, 0, 8) - dt.tensor(recorded.first_logits)
      assert.near(0, errors:abs():max():item(), tolerance)
    end)
  end

  it("has two collectives in a layer, or three if the ranks do not divide the key heads", function()
    local function collectives(layers)
      local step = pretrained.load(tiny.make {config = {num_hidden_layers = layers}}):generate({5, 6}, 2)
      step()
      local before = dt.comm_stats().collectives
      step()
      return dt.comm_stats().collectives - before
    end
    assert.equal(({[1] = 0, [3] = 2})[dt.world_size()] or 3, collectives(2) - collectives(1))
  end)
end)
