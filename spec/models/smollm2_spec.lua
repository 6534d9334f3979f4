-- The published SmolLM2, against what transformers (in float32) and tokenizers give.

local job = require "spec.support.job"
local published = require "spec.support.published"

describe("SmolLM2", function()
  local continuations, generate = published(it, setup, "HuggingFaceTB/SmolLM2-135M-Instruct", "llama", {1, 2, 3, 4})
  local chat = continuations[4]

  it("writes transformers' answer in a chat, up to the end of its turn", function()
    assert.equal(chat.prompt .. assert(chat.text:match("^(.-)<|im_end|>")) .. "\n", generate(2, chat.prompt))
  end)

  it("gives that answer in dtlua chat", function()
    local result = job.run {ranks = 2, script = "chat", stdin = "What is the capital of Italy?\n", timeout = 300,
      args = {"--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--system", "You are a helpful assistant."}}
    assert.same({0, chat.text:match("^(.-)<|im_end|>") .. "\n"}, {result.status, result.stdout}, result.stderr)
  end)

  it("knows the capital of France in bfloat16", function()
    assert.matches("^The capital of France is Paris", generate(2, "--dtype=bfloat16", "The capital of France is"))
  end)

  for format, bytes in pairs {int8 = 143025408, int4 = 89941248} do
    it(("knows it in %s too, in as many bytes as llama.cpp's file has"):format(format), function()
      local name = "HuggingFaceTB/SmolLM2-135M-Instruct"
      local result = job.run {ranks = 3, script = "generate", timeout = 300,
        args = {"--model", name, "--quantize", format, "--tokens=1", "The capital of France is"}}
      assert.same({0, "The capital of France is Paris\n"}, {result.status, result.stdout}, result.stderr)
      local model = require("dtlua").models.from_config(name, {quantize = format})
      local total = 0
      for _, parameter in ipairs(model:parameters()) do
        total = total + parameter:numel() * parameter.dtype:match "%d+" / 8
      end
      assert.equal(bytes, total)
    end)
  end
end)
