-- The published SmolLM2, against what transformers (in float32) and tokenizers give. The first run downloads it.

local job = require "spec.support.job"

package.path = job.root .. "/examples/?.lua;" .. package.path
local Tokenizer = require "lib.tokenizer"
local files = require "lib.files"
local hub = require "lib.hub"

local MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
local recorded = files.read_json(job.root .. "/spec/fixtures/llama/published.json")

local function generate(ranks, ...)
  local script = job.root .. "/examples/generate.lua"
  local result = job.run {ranks = ranks, script = script, args = {"--model", MODEL, ...}, timeout = 300}
  assert.equal(0, result.status, result.stderr)
  return result.stdout
end

describe("SmolLM2", function()
  local source = hub.open(MODEL)

  setup(function() source:weights() end)

  it("has the tokens of the tokenizers library", function()
    local tokenizer = Tokenizer.load(source:file("tokenizer.json"))
    for _, case in ipairs(recorded.encodings) do
      assert.same(case.ids, (tokenizer:encode(case.text)), case.text)
    end
  end)

  for number, case in ipairs(recorded.continuations) do
    for ranks = 1, 4 do
      it(("gives transformers' 64 ids for prompt %d on %d ranks"):format(number, ranks), function()
        assert.equal(table.concat(case.ids, ",") .. "\n",
          generate(ranks, "--tokens", "64", "--ids", table.concat(case.prompt_ids, ",")))
      end)
    end
  end

  local chat = recorded.continuations[4]

  it("writes transformers' answer in a chat, up to the end of its turn", function()
    assert.equal(chat.prompt .. assert(chat.text:match("^(.-)<|im_end|>")) .. "\n", generate(2, chat.prompt))
  end)

  it("knows the capital of France in bfloat16", function()
    assert.matches("^The capital of France is Paris", generate(2, "--dtype=bfloat16", "The capital of France is"))
  end)
end)
