---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---@class dt.ops.BernoulliOptions
---@field p? dt.Operand|false by default x
---@field generator? dt.Generator

---Draws 1 with probability p, and else 0, in x's shape and dtype.
---@param x dt.Tensor
---@param p? dt.Operand|false by default x
---@param options? dt.ops.BernoulliOptions
---@return dt.Tensor
function ops.bernoulli(x, p, options) end

---@class dt.ops.CauchyOptions
---@field median? number default 0
---@field sigma? number default 1
---@field generator? dt.Generator

---Cauchy draws in x's shape and dtype.
---@param x dt.Tensor
---@param median? number default 0
---@param sigma? number default 1
---@param options? dt.ops.CauchyOptions
---@return dt.Tensor
function ops.cauchy(x, median, sigma, options) end

---@param x dt.Tensor
---@param median? number default 0
---@param sigma? number default 1
---@param options? dt.ops.CauchyOptions
---@return dt.Tensor
function ops.cauchy_(x, median, sigma, options) end

---@class dt.ops.ExponentialOptions
---@field lambd? number default 1
---@field generator? dt.Generator

---Exponential draws with the rate lambd, in x's shape and dtype.
---@param x dt.Tensor
---@param lambd? number default 1
---@param options? dt.ops.ExponentialOptions
---@return dt.Tensor
function ops.exponential(x, lambd, options) end

---@param x dt.Tensor
---@param lambd? number default 1
---@param options? dt.ops.ExponentialOptions
---@return dt.Tensor
function ops.exponential_(x, lambd, options) end

---@class dt.ops.GeometricOptions
---@field generator? dt.Generator

---The number of trials up to the first success, in x's shape and dtype.
---@param x dt.Tensor
---@param p number
---@param options? dt.ops.GeometricOptions
---@return dt.Tensor
function ops.geometric(x, p, options) end

---@param x dt.Tensor
---@param p number
---@param options? dt.ops.GeometricOptions
---@return dt.Tensor
function ops.geometric_(x, p, options) end

---@class dt.ops.LogNormalOptions
---@field mean? number default 1
---@field std? number default 2
---@field generator? dt.Generator

---e to the power of normal draws, in x's shape and dtype.
---@param x dt.Tensor
---@param mean? number default 1
---@param std? number default 2
---@param options? dt.ops.LogNormalOptions
---@return dt.Tensor
function ops.log_normal(x, mean, std, options) end

---@param x dt.Tensor
---@param mean? number default 1
---@param std? number default 2
---@param options? dt.ops.LogNormalOptions
---@return dt.Tensor
function ops.log_normal_(x, mean, std, options) end

---@class dt.ops.MultinomialOptions
---@field replacement? boolean
---@field generator? dt.Generator

---Draws indices along the last dim, in proportion to x, which need not add up to 1.
---@param x dt.Tensor
---@param num_samples integer
---@param replacement? boolean
---@param options? dt.ops.MultinomialOptions
---@return dt.Tensor
function ops.multinomial(x, num_samples, replacement, options) end
