---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---@class dt.ops.AddbmmOptions
---@field beta? number default 1
---@field alpha? number default 1

---beta * x + alpha * the sum of the products of two batches of matrices. With a beta of 0, x is not read.
---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddbmmOptions
---@return dt.Tensor
function ops.addbmm(x, a, b, options) end

---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddbmmOptions
---@return dt.Tensor
function ops.addbmm_(x, a, b, options) end

---@class dt.ops.AddmmOptions
---@field beta? number default 1
---@field alpha? number default 1

---beta * x + alpha * the product of two matrices. With a beta of 0, x is not read.
---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddmmOptions
---@return dt.Tensor
function ops.addmm(x, a, b, options) end

---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddmmOptions
---@return dt.Tensor
function ops.addmm_(x, a, b, options) end

---@class dt.ops.AddmvOptions
---@field beta? number default 1
---@field alpha? number default 1

---beta * x + alpha * the product of a matrix and a vector. With a beta of 0, x is not read.
---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddmvOptions
---@return dt.Tensor
function ops.addmv(x, a, b, options) end

---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddmvOptions
---@return dt.Tensor
function ops.addmv_(x, a, b, options) end

---@class dt.ops.AddrOptions
---@field beta? number default 1
---@field alpha? number default 1

---beta * x + alpha * the outer product of two vectors. With a beta of 0, x is not read.
---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddrOptions
---@return dt.Tensor
function ops.addr(x, a, b, options) end

---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.AddrOptions
---@return dt.Tensor
function ops.addr_(x, a, b, options) end

---@class dt.ops.BaddbmmOptions
---@field beta? number default 1
---@field alpha? number default 1

---beta * x + alpha * the products of two batches of matrices. With a beta of 0, x is not read.
---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.BaddbmmOptions
---@return dt.Tensor
function ops.baddbmm(x, a, b, options) end

---@param x dt.Tensor
---@param a dt.Tensor
---@param b dt.Tensor
---@param options? dt.ops.BaddbmmOptions
---@return dt.Tensor
function ops.baddbmm_(x, a, b, options) end

---The matrix of Pearson's correlations between the rows.
---@param x dt.Tensor [variables, observations], or one variable
---@return dt.Tensor
function ops.corrcoef(x) end

---@class dt.ops.CovOptions
---@field correction? number it divides by the count less this; default 1
---@field fweights? dt.Tensor|false how often each observation was made
---@field aweights? dt.Tensor|false how much each observation counts

---The covariance matrix of the rows.
---@param x dt.Tensor [variables, observations], or one variable
---@param options? dt.ops.CovOptions
---@return dt.Tensor
function ops.cov(x, options) end

---@class dt.ops.DequantizeOptions
---@field rows? integer of the matrix, if that is not a multiple of 32

---The float32 matrix that the results of `quantize` stand for.
---@param codes dt.Tensor
---@param scales dt.Tensor
---@param options? dt.ops.DequantizeOptions
---@return dt.Tensor
function ops.dequantize(codes, scales, options) end

---Multiplies each group of consecutive rows by its own matrix, as the experts of a mixture do.
---@param rows dt.Tensor [n, k], or [groups, n, k] if all groups have one size
---@param weight dt.Tensor [groups, k, m]
---@param ends? dt.Tensor|false [groups]: the row after each group's last
---@return dt.Tensor
function ops.grouped_matmul(rows, weight, ends) end

---x times the transpose of `weight`, plus `bias`.
---@param x dt.Tensor [..., in]
---@param weight dt.Tensor [out, in]
---@param bias? dt.Tensor|false [out]
---@return dt.Tensor
function ops.linear(x, weight, bias) end

---The matrix product: batched, with broadcasting. A vector counts as a row on the left and a column on the right.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.matmul(a, b) end

---The matrix of the products a[i] * b[j] of two vectors.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.outer(a, b) end

---Another name for `outer`.
---@param a dt.Tensor
---@param b dt.Tensor
---@return dt.Tensor
function ops.ger(a, b) end

---A matrix as integer codes, and a float16 scale for each 32 weights of a row.
---@param weight dt.Tensor [out, in], or a stack of such
---@param format "int8"|"int4" default "int8"
---@return dt.Tensor codes
---@return dt.Tensor scales
function ops.quantize(weight, format) end

---@class dt.ops.QuantizedEmbeddingOptions
---@field rows? integer of the matrix, if that is not a multiple of 32

---The rows of a quantized matrix that the ids name, as float32.
---@param ids dt.Tensor
---@param codes dt.Tensor
---@param scales dt.Tensor
---@param options? dt.ops.QuantizedEmbeddingOptions
---@return dt.Tensor
function ops.quantized_embedding(ids, codes, scales, options) end

---`quantized_linear` of each group of consecutive rows with its own matrix of a stack.
---@param rows dt.Tensor [n, in], or [groups, n, in] if all groups have one size
---@param codes dt.Tensor
---@param scales dt.Tensor
---@param ends? dt.Tensor|false [groups]: the row after each group's last
---@return dt.Tensor
function ops.quantized_grouped_matmul(rows, codes, scales, ends) end

---@class dt.ops.QuantizedLinearOptions
---@field rows? integer of the matrix, if that is not a multiple of 32

---`linear` with a quantized weight. Each 32 features of x are first rounded to 8 bits.
---@param x dt.Tensor [..., in]
---@param codes dt.Tensor
---@param scales dt.Tensor
---@param bias? dt.Tensor|false [out]
---@param options? dt.ops.QuantizedLinearOptions
---@return dt.Tensor
function ops.quantized_linear(x, codes, scales, bias, options) end
