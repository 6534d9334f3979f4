-- What ops say about bad arguments. op_table_spec.lua checks that they refuse what PyTorch refuses.

local dt = require "dtlua"
local expect = require "spec.support.expect"

describe("a bad argument is named by", function()
  local x, ids = dt.ones {4, 6}, dt.zeros({4}, {dtype = "int64"})

  it("the losses", function()
    expect.failure(function() dt.cross_entropy(x, dt.ones {4}) end, "cross_entropy: ids must be integers")
    expect.failure(function() dt.cross_entropy(x:transpose(0, 1), ids) end, "[6, 4]", "[4]", "one for the classes")
    expect.failure(function() dt.nll_loss(x, ids, {weight = dt.ones {4}}) end, "nll_loss", "so shape [6], not [4]")
    expect.failure(function() dt.nll_loss(x, ids, {reduction = "avg"}) end, '"mean", "sum" or "none"', '"avg"')
    expect.failure(function() dt.mse_loss(dt.ones {4, 1}, dt.ones {4}) end, "mse_loss: shapes [4, 1] and [4] differ")
  end)

  it("the composites, and not by the ops that they are made of", function()
    expect.failure(function() x:lerp(dt.ones {5}, 0.5) end, "lerp: shapes [4, 6], [5] and [] do not broadcast")
    expect.failure(function() x:bitwise_or(1) end, "bitwise_or: needs integers or bools, not float32")
    expect.failure(function() ids:floor_divide(ids):tolist() end, "integer division by zero")
    expect.failure(function() ids:div(0, {rounding_mode = "trunc"}) end, "div: integer division by zero")
    expect.failure(function() x:div(2, {rounding_mode = "up"}) end, 'div: rounding_mode must be "trunc" or "floor"')
    expect.failure(function() ids:add_(1, {alpha = 0.5}) end, "add_: a float32 result does not fit the int64 target")
    expect.failure(function() ids:round {decimals = -1} end, "round: negative decimals need floats")
    expect.failure(function() x:hardtanh(1, 0) end, "hardtanh: min_val, 1, is above max_val, 0")
    expect.failure(function() dt.ones {4, 3}:glu() end, "glu: dim 1 of shape [4, 3] has no halves")
    expect.failure(function() x:prelu(dt.ones {4}) end, "prelu: a weight of shape [4] does not fit")
    expect.failure(function() dt.cdist(x, dt.ones {4, 5}) end, "cdist: shapes [4, 6] and [4, 5] do not fit")
    expect.failure(function() dt.cross_entropy(x, ids, {label_smoothing = 2}) end, "must be from 0 to 1, not 2")
    expect.failure(function() dt.ctc_loss(x:unsqueeze(1), ids, {4, 4}, {1}) end, "ctc_loss: input_lengths needs")
    expect.failure(function() x:var {unbiased = false, correction = 2} end, "var: give either unbiased or correction")
  end)

  it("the statistics", function()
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
    expect.failure(function() dt.einsum("ij,jk", x) end, 'einsum: "ij,jk" has 2 operands, but the call has 1')
    expect.failure(function() dt.einsum("ij,jk", x, x) end, 'einsum: "j" has size 6 in operand 1, but 4')
    expect.failure(function() dt.einsum("ij,kj", x, x:to "float64") end, "einsum: the operands must have one dtype")
    expect.failure(function() dt.einsum("i,kj", x, x) end, 'einsum: "i" does not fit operand 1, of shape [4, 6]')
  end)
end)
