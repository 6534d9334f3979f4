-- What ops say about bad arguments. op_table_spec.lua checks that they refuse what PyTorch refuses.

local dt = require "dtlua"
local expect = require "spec.support.expect"

describe("a bad argument is named by", function()
  local x, ids = dt.ones {4, 6}, dt.zeros({4}, {dtype = "int64"})

  it("the losses", function()
    expect.failure(function() dt.cross_entropy(x, x) end, "cross_entropy: ids must be integers")
    expect.failure(function() dt.cross_entropy(x:transpose(0, 1), ids) end, "[6, 4]", "[4]", "one for the classes")
    expect.failure(function() dt.nll_loss(x, ids, {weight = dt.ones {4}}) end, "nll_loss", "so shape [6], not [4]")
    expect.failure(function() dt.nll_loss(x, ids, {reduction = "avg"}) end, '"mean", "sum" or "none"', '"avg"')
    expect.failure(function() dt.mse_loss(dt.ones {4, 1}, dt.ones {4}) end, "mse_loss: shapes [4, 1] and [4] differ")
  end)

  it("the statistics", function()
    expect.failure(function() x:norm {p = -1} end, "norm: p must be 0, positive or infinite, not -1")
    expect.failure(function() x:norm {p = 0 / 0} end, "norm: p must be")
    expect.failure(function() x:var {correction = math.huge} end, "var: the correction must be finite")
    expect.failure(function() x:sum {p = 2} end, 'sum: unknown option "p"')
  end)

  it("topk, gather and rope", function()
    expect.failure(function() x:topk(9) end, "topk: cannot take 9 of the 6 elements along dim 1")
    expect.failure(function() x:gather(1, ids) end, "gather: ids of shape [4] do not fit a tensor of shape [4, 6]")
    expect.failure(function() dt.rope(x, {theta = 0}) end, "rope: theta must be positive")
    expect.failure(function() dt.rope(x, {offset = -1}) end, "rope: the offset", "negative")
  end)

  it("attention, whose advice for a mask of 0 and 1 hides the keys with 0", function()
    local q, v = dt.zeros {1, 1, 2, 1}, dt.tensor {{{{1}, {100}}}}
    local mask = dt.tensor({1, 0}, {dtype = "int64"})
    expect.failure(function() dt.attention(q, q, v, {mask = mask}) end, "must be bool", "mask:ne(0)")
    assert.same({1, 1}, dt.attention(q, q, v, {mask = mask:ne(0)}):flatten():tolist())
  end)

  it("einsum", function()
    expect.failure(function() dt.einsum("ij->ji", x) end, "einsum: needs an equation and two operands")
    expect.failure(function() dt.einsum("ij,jk", x, x) end, 'einsum: "j" has size 6 in the first operand, but 4')
    expect.failure(function() dt.einsum("ij,kj", x, x:to "float64") end, "einsum: the operands must have one dtype")
    expect.failure(function() dt.einsum("i,kj", x, x) end, 'einsum: "i" does not fit operand 1, of shape [4, 6]')
  end)
end)
