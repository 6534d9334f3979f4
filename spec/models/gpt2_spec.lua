-- The published GPT-2, against what transformers and tokenizers give. The first run downloads it.

local job = require "spec.support.job"

package.path = job.root .. "/examples/?.lua;" .. package.path
local Tokenizer = require "lib.tokenizer"
local files = require "lib.files"
local hub = require "lib.hub"

local MODEL = "openai-community/gpt2"
local recorded = files.read_json(job.root .. "/spec/fixtures/gpt2/published.json")

local function generate(ranks, ...)
  local script = job.root .. "/examples/generate.lua"
  local result = job.run {ranks = ranks, script = script, args = {"--model", MODEL, ...}, timeout = 300}
  assert.equal(0, result.status, result.stderr)
  return result.stdout
end

describe("GPT-2", function()
  local source = hub.open(MODEL)

  setup(function() source:weights() end)

  it("has the tokens of the tokenizers library", function()
    local tokenizer = Tokenizer.load(source:file("tokenizer.json"))
    for _, case in ipairs(recorded.encodings) do
      assert.same(case.ids, (tokenizer:encode(case.text)), case.text)
    end
  end)

  for number, case in ipairs(recorded.continuations) do
    for _, ranks in ipairs {1, 2, 3, 5} do
      it(("gives transformers' 64 ids for prompt %d on %d ranks"):format(number, ranks), function()
        assert.equal(table.concat(case.ids, ",") .. "\n",
          generate(ranks, "--tokens", "64", "--ids", table.concat(case.prompt_ids, ",")))
      end)
    end

    it(("writes transformers' text for prompt %d"):format(number), function()
      assert.equal(case.prompt .. case.text .. "\n", generate(2, case.prompt))
    end)
  end
end)
