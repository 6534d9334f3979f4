-- Where dtlua departs from what the comparison with PyTorch's op database expects, by entry, with the reason.

return {
  -- These move data along a dim that they keep or reduce.
  moves = {
    ["nn.functional.instance_norm"] = "running statistics are means over the batch",
  },

  -- Several answers are right, so only the types of the results are compared. Another spec checks the values.
  not_unique = {
  },
}
