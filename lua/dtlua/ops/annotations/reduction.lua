---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---@class dt.ops.special
local special = {}

---@class dt.ops.AllOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---Whether every element is true or not 0, as bool.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.AllOptions
---@return dt.Tensor
function ops.all(x, dim, options) end

---@class dt.ops.AminmaxOptions
---@field dim? integer|integer[]
---@field keepdim? boolean

---The smallest and the largest values. NaN wins.
---@param x dt.Tensor
---@param dim? integer|integer[]
---@param options? dt.ops.AminmaxOptions
---@return dt.Tensor min
---@return dt.Tensor max
function ops.aminmax(x, dim, options) end

---@class dt.ops.AnyOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---Whether any element is true or not 0, as bool.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.AnyOptions
---@return dt.Tensor
function ops.any(x, dim, options) end

---@class dt.ops.ArgmaxOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The index of the largest element, from 0. Ties go to the lowest.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.ArgmaxOptions
---@return dt.Tensor
function ops.argmax(x, dim, options) end

---@class dt.ops.ArgminOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---The index of the smallest element, from 0. Ties go to the lowest.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.ArgminOptions
---@return dt.Tensor
function ops.argmin(x, dim, options) end

---@class dt.ops.CountNonzeroOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---How many elements are true or not 0.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.CountNonzeroOptions
---@return dt.Tensor
function ops.count_nonzero(x, dim, options) end

---@class dt.ops.LogsumexpOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---log(sum(exp(x))), without overflow.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.LogsumexpOptions
---@return dt.Tensor
function ops.logsumexp(x, dim, options) end

---Another name for `logsumexp`.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.LogsumexpOptions
---@return dt.Tensor
function special.logsumexp(x, dim, options) end

---@class dt.ops.MaxOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---Another name for `max`.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.MaxOptions
---@return dt.Tensor
function ops.amax(x, dim, options) end

---@class dt.ops.MeanOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field dtype? dt.Dtype to which x is first cast

---The mean. Over a sharded dim it does not communicate, and gives a Partial.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.MeanOptions
---@return dt.Tensor
function ops.mean(x, dim, options) end

---@class dt.ops.MinOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1

---Another name for `min`.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.MinOptions
---@return dt.Tensor
function ops.amin(x, dim, options) end

---@class dt.ops.NanmeanOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field dtype? dt.Dtype to which x is first cast

---The mean of the elements that are not NaN.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.NanmeanOptions
---@return dt.Tensor
function ops.nanmean(x, dim, options) end

---@class dt.ops.NansumOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field dtype? dt.Dtype to which x is first cast

---The sum of the elements that are not NaN.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.NansumOptions
---@return dt.Tensor
function ops.nansum(x, dim, options) end

---@class dt.ops.NormOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field p? number any number; 0 counts the elements that are not 0; default 2
---@field dtype? dt.Dtype to which x is first cast

---The p-norm. `x:norm(1)` is the 2-norm along dim 1, and `x:norm{p = 1}` the 1-norm.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.NormOptions
---@return dt.Tensor
function ops.norm(x, dim, options) end

---@class dt.ops.ProdOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field dtype? dt.Dtype to which x is first cast

---The product of the elements.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.ProdOptions
---@return dt.Tensor
function ops.prod(x, dim, options) end

---@class dt.ops.StdOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number it divides by the count less this; default 1
---@field unbiased? boolean false means a correction of 0; default true

---The standard deviation.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.StdOptions
---@return dt.Tensor
function ops.std(x, dim, options) end

---@class dt.ops.StdMeanOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number it divides by the count less this; default 1
---@field unbiased? boolean false means a correction of 0; default true

---The standard deviation and the mean.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.StdMeanOptions
---@return dt.Tensor std
---@return dt.Tensor mean
function ops.std_mean(x, dim, options) end

---@class dt.ops.SumOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field dtype? dt.Dtype to which x is first cast

---The sum. Over a sharded dim it does not communicate, and gives a Partial.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.SumOptions
---@return dt.Tensor
function ops.sum(x, dim, options) end

---@class dt.ops.VarOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number it divides by the count less this; default 1
---@field unbiased? boolean false means a correction of 0; default true

---The variance.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.VarOptions
---@return dt.Tensor
function ops.var(x, dim, options) end

---@class dt.ops.VarMeanOptions
---@field keepdim? boolean whether the reduced dims stay, with size 1
---@field correction? number it divides by the count less this; default 1
---@field unbiased? boolean false means a correction of 0; default true

---The variance and the mean.
---@param x dt.Tensor
---@param dim? integer|integer[] one, a list, or by default all
---@param options? dt.ops.VarMeanOptions
---@return dt.Tensor var
---@return dt.Tensor mean
function ops.var_mean(x, dim, options) end
