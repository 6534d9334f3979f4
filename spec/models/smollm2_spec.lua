-- The published SmolLM2, against what transformers (in float32) and tokenizers give.

local published = require "spec.support.published"

describe("SmolLM2", function()
  local continuations, generate = published(it, setup, "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", {1, 2, 3, 4})
  local chat = continuations[4]

  it("writes transformers' answer in a chat, up to the end of its turn", function()
    assert.equal(chat.prompt .. assert(chat.text:match("^(.-)<|im_end|>")) .. "\n", generate(2, chat.prompt))
  end)

  it("knows the capital of France in bfloat16", function()
    assert.matches("^The capital of France is Paris", generate(2, "--dtype=bfloat16", "The capital of France is"))
  end)
end)
