-- The published GPT-2, against what transformers and tokenizers give.

local published = require "spec.support.published"

describe("GPT-2", function()
  local continuations, generate = published(it, setup, "openai-community/gpt2", "gpt2", {1, 2, 3, 5})

  for number, case in ipairs(continuations) do
    it(("writes transformers' text for prompt %d"):format(number), function()
      assert.equal(case.prompt .. case.text .. "\n", generate(2, case.prompt))
    end)
  end
end)
