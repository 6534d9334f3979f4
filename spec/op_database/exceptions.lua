-- Where dtlua departs from what the comparison with PyTorch's op database expects, by entry, with the reason.

return {
  -- Some samples of these are refused.
  refuses = {
    ["max.reduction_with_dim"] = "it gives the values only", ["min.reduction_with_dim"] = "it gives the values only",
    ["nn.functional.layer_norm"] = "eps cannot be negative", ["nn.functional.rms_norm"] = "eps cannot be negative",
    ["nn.functional.interpolate.inter-area"] = "there is no such mode",
    ["nn.functional.silu.complex"] = "complex64 has only arithmetic",
    ["norm.nuc"] = "that is linalg.matrix_norm",
    ["linalg.lstsq.grad_oriented"] = "the entry calls another function",
    ["linalg.pinv.singular"] = "the entry calls another function",
    __getitem__ = "a list in an index is a range",
    slice = "it needs its dim",
  },

  -- These move data along a dim that they keep or reduce.
  moves = {
    ["nn.functional.conv3d"] = "a kernel that is as large as the image is still needed whole",
    ["nn.functional.one_hot"] = "without a number of classes, it needs the largest id",
    nonzero_static = "it finds all the ids before it keeps the first",
    ["nn.functional.instance_norm"] = "running statistics are means over the batch",
    masked_scatter = "an element's place in the source depends on the counts of the ranks before it",
    index_put = "a mask that is sharded gives sharded ids, and every rank that may hold their slices needs those",
    unique = "it sorts the distinct values, or all the slices",
    unique_consecutive = "a run may cross from one rank to the next",
    ["linalg.cond"] = "an SVD needs the whole matrix",
    ["linalg.norm"] = "an SVD needs the whole matrix",
    ["linalg.norm.subgradients_at_zero"] = "an SVD needs the whole matrix",
    ["linalg.matrix_norm"] = "an SVD needs the whole matrix",
    ["linalg.matrix_rank"] = "an SVD needs the whole matrix",
    ["linalg.pinv"] = "an SVD needs the whole matrix",
    ["nn.functional.scaled_dot_product_attention"] = "a softmax follows the sum over a head's dim",
  },

  -- These choose their ops by the size of dim 0, which in a pipeline's stage is that of a micro-batch.
  reads_sizes = {
    chunk = "one row is one chunk", sum_to_size = "one row needs no sum",
    ["linalg.vander"] = "it has as many columns as rows",
  },

  -- Several answers are right, so only the types of the results are compared. Another spec checks the values.
  not_unique = {
    kthvalue = "PyTorch gives the index of any of the ties",
    mode = "PyTorch gives the index of any of the ties",
    topk = "PyTorch gives the indices of any of the ties",
    ["linalg.eigh"] = "the sign of each vector is free",
    ["linalg.svd"] = "the sign of each pair of vectors is free",
    svd = "the sign of each pair of vectors is free",
  },
}
