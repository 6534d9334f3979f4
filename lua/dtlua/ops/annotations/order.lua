---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---@class dt.ops.ArgsortOptions
---@field dim? integer default -1
---@field descending? boolean
---@field stable? boolean changes nothing: it always is

---The indices that sort x along a dim, as those of `sort`.
---@param x dt.Tensor
---@param dim? integer default -1
---@param descending? boolean
---@param options? dt.ops.ArgsortOptions
---@return dt.Tensor
function ops.argsort(x, dim, descending, options) end

---@class dt.ops.BucketizeOptions
---@field right? boolean whether equal elements count as below
---@field out_int32? boolean

---For each element, how many of the ascending boundaries are below it.
---@param x dt.Operand
---@param boundaries dt.Tensor
---@param options? dt.ops.BucketizeOptions
---@return dt.Tensor
function ops.bucketize(x, boundaries, options) end

---The largest element so far along a dim. NaN wins, and ties go to the latest.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.cummax(x, dim) end

---The smallest element so far along a dim. NaN wins, and ties go to the latest.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.cummin(x, dim) end

---@class dt.ops.CumprodOptions
---@field dtype? dt.Dtype to which x is first cast

---The running products along a dim.
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.CumprodOptions
---@return dt.Tensor
function ops.cumprod(x, dim, options) end

---@class dt.ops.CumsumOptions
---@field dtype? dt.Dtype to which x is first cast

---The running sums along a dim.
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.CumsumOptions
---@return dt.Tensor
function ops.cumsum(x, dim, options) end

---@class dt.ops.CumulativeTrapezoidOptions
---@field x? dt.Tensor|false where y was sampled
---@field dx? number the spacing, without x; default 1
---@field dim? integer default -1

---The running integral of y along a dim, by the trapezoid rule.
---@param y dt.Tensor
---@param x? dt.Tensor|false where y was sampled
---@param options? dt.ops.CumulativeTrapezoidOptions
---@return dt.Tensor
function ops.cumulative_trapezoid(y, x, options) end

---@class dt.ops.DiffOptions
---@field n? integer default 1
---@field dim? integer default -1
---@field prepend? dt.Tensor|false is first joined to the start of x
---@field append? dt.Tensor|false is first joined to its end

---Each element less the one before it along a dim, n times over.
---@param x dt.Tensor
---@param n? integer default 1
---@param dim? integer default -1
---@param options? dt.ops.DiffOptions
---@return dt.Tensor
function ops.diff(x, n, dim, options) end

---@class dt.ops.IsinOptions
---@field invert? boolean
---@field assume_unique? boolean changes nothing

---Which elements of x equal some element of the set, as bool.
---@param x dt.Operand
---@param set dt.Operand
---@param options? dt.ops.IsinOptions
---@return dt.Tensor
function ops.isin(x, set, options) end

---@class dt.ops.KthvalueOptions
---@field dim? integer default -1
---@field keepdim? boolean

---The k-th smallest element along a dim, counting from 1, as `sort` orders them.
---@param x dt.Tensor
---@param k integer
---@param dim? integer default -1
---@param keepdim? boolean
---@param options? dt.ops.KthvalueOptions
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.kthvalue(x, k, dim, keepdim, options) end

---log(cumsum(exp(x))), without overflow.
---@param x dt.Tensor
---@param dim integer
---@return dt.Tensor
function ops.logcumsumexp(x, dim) end

---The values of x, sorted along dim 0.
---@param x dt.Tensor
---@return dt.Tensor
function ops.msort(x) end

---@class dt.ops.SearchsortedOptions
---@field right? boolean whether equal elements count as below
---@field out_int32? boolean
---@field side? "left"|"right"
---@field sorter? dt.Tensor|false the indices that sort the sequence

---For each value, how many elements of an ascending sequence are below it.
---@param sequence dt.Tensor 1-D, or with a row for each row of the values
---@param values dt.Operand
---@param options? dt.ops.SearchsortedOptions
---@return dt.Tensor
function ops.searchsorted(sequence, values, options) end

---@class dt.ops.SortOptions
---@field dim? integer default -1
---@field descending? boolean
---@field stable? boolean changes nothing: it always is

---Sorts along a dim. NaN counts as the largest, and equal elements keep their order.
---@param x dt.Tensor
---@param dim? integer default -1
---@param descending? boolean
---@param options? dt.ops.SortOptions
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.sort(x, dim, descending, options) end

---@class dt.ops.TopkOptions
---@field dim? integer default -1
---@field largest? boolean default true
---@field sorted? boolean changes nothing: they always are; default true

---The k largest or smallest elements, in order. NaN counts as the largest, and ties go to the lowest index.
---@param x dt.Tensor
---@param k integer
---@param dim? integer default -1
---@param largest? boolean default true
---@param sorted? boolean changes nothing: they always are; default true
---@param options? dt.ops.TopkOptions
---@return dt.Tensor values
---@return dt.Tensor indices
function ops.topk(x, k, dim, largest, sorted, options) end

---@class dt.ops.TrapezoidOptions
---@field x? dt.Tensor|false where y was sampled
---@field dx? number the spacing, without x; default 1
---@field dim? integer default -1

---The integral of y along a dim, by the trapezoid rule.
---@param y dt.Tensor
---@param x? dt.Tensor|false where y was sampled
---@param options? dt.ops.TrapezoidOptions
---@return dt.Tensor
function ops.trapezoid(y, x, options) end

---Another name for `trapezoid`.
---@param y dt.Tensor
---@param x? dt.Tensor|false where y was sampled
---@param options? dt.ops.TrapezoidOptions
---@return dt.Tensor
function ops.trapz(y, x, options) end
