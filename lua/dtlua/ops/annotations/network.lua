---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---@class dt.ops.special
local special = {}

---@class dt.ops.AlphaDropoutOptions
---@field p? number default 0.5
---@field training? boolean
---@field generator? dt.Generator

---The dropout for `selu`, which keeps a mean of 0 and a variance of 1.
---@param x dt.Tensor
---@param p? number default 0.5
---@param training? boolean
---@param options? dt.ops.AlphaDropoutOptions
---@return dt.Tensor
function ops.alpha_dropout(x, p, training, options) end

---@class dt.ops.AttentionOptions
---@field mask? dt.Tensor|false bools that allow, or floats to add
---@field causal? boolean hides later keys; it aligns to the last key
---@field scale? number|dt.Tensor by default 1 / sqrt(dim)
---@field length? integer|dt.Tensor only this many keys and values are read, as from a KV cache
---@field window? integer a query sees this many keys, up to its own; it implies causal
---@field documents? dt.Tensor|false integer ids, [batch, time]; a query sees only the keys with its own id
---@field dropout_p? number the share of the weights to drop; default 0
---@field generator? dt.Generator
---@field return_lse? boolean also gives the logsumexp of each query's scores

---Scaled dot-product attention on [batch, heads, time, dim], in linear memory, as flash attention computes it. k and v
---may have fewer heads (GQA). A sharded sequence stays sharded (context parallelism).
---@param q dt.Tensor
---@param k dt.Tensor
---@param v dt.Tensor
---@param options? dt.ops.AttentionOptions
---@return dt.Tensor out
---@return dt.Tensor lse only with return_lse
function ops.attention(q, k, v, options) end

---@class dt.ops.BatchNormOptions
---@field running_mean? dt.Tensor|false
---@field running_var? dt.Tensor|false
---@field weight? dt.Tensor|false
---@field bias? dt.Tensor|false
---@field training? boolean whether it uses x's statistics, and updates the running ones
---@field momentum? number|dt.Tensor the share of x's statistics in that update; default 0.1
---@field eps? number|dt.Tensor default 1e-05

---Gives each channel mean 0 and variance 1 over the whole batch, however that is sharded. Then it multiplies by
---`weight` and adds `bias`.
---@param x dt.Tensor [batch, channels, ...]
---@param running_mean? dt.Tensor|false
---@param running_var? dt.Tensor|false
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param training? boolean whether it uses x's statistics, and updates the running ones
---@param momentum? number|dt.Tensor the share of x's statistics in that update; default 0.1
---@param eps? number|dt.Tensor default 1e-05
---@param options? dt.ops.BatchNormOptions
---@return dt.Tensor
function ops.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps, options) end

---@class dt.ops.CdistOptions
---@field p? number default 2
---@field compute_mode? "use_mm_for_euclid_dist_if_necessary"|"use_mm_for_euclid_dist"|"donot_use_mm_for_euclid_dist"
---whether p = 2 uses a matrix product, which is less accurate but does not hold m * n * d differences. It is necessary
---above 25 rows; default "use_mm_for_euclid_dist_if_necessary"

---The distance from each row of a, [..., m, d], to each row of b, [..., n, d]. Unless p is 2, it holds all m * n * d
---differences at once.
---@param a dt.Tensor
---@param b dt.Tensor
---@param p? number default 2
---@param options? dt.ops.CdistOptions
---@return dt.Tensor
function ops.cdist(a, b, p, options) end

---@class dt.ops.CosineSimilarityOptions
---@field dim? integer default 1
---@field eps? number default 1e-08

---The cosine between the vectors along a dim. No length counts as less than eps.
---@param a dt.Tensor
---@param b dt.Tensor
---@param dim? integer default 1
---@param eps? number default 1e-08
---@param options? dt.ops.CosineSimilarityOptions
---@return dt.Tensor
function ops.cosine_similarity(a, b, dim, eps, options) end

---@class dt.ops.DistOptions
---@field p? number default 2

---The p-norm of a - b.
---@param a dt.Tensor
---@param b dt.Tensor
---@param p? number default 2
---@param options? dt.ops.DistOptions
---@return dt.Tensor
function ops.dist(a, b, p, options) end

---@class dt.ops.DropoutOptions
---@field p? number default 0.5
---@field training? boolean default true
---@field generator? dt.Generator

---Zeros each element with probability p, and scales the others by 1 / (1 - p). Unless `training`, it gives x itself.
---@param x dt.Tensor
---@param p? number default 0.5
---@param training? boolean default true
---@param options? dt.ops.DropoutOptions
---@return dt.Tensor
function ops.dropout(x, p, training, options) end

---@class dt.ops.Dropout1dOptions
---@field p? number default 0.5
---@field training? boolean default true
---@field generator? dt.Generator

---`dropout` of whole channels, in [batch, channels, time] or [channels, time].
---@param x dt.Tensor
---@param p? number default 0.5
---@param training? boolean default true
---@param options? dt.ops.Dropout1dOptions
---@return dt.Tensor
function ops.dropout1d(x, p, training, options) end

---@class dt.ops.Dropout2dOptions
---@field p? number default 0.5
---@field training? boolean default true
---@field generator? dt.Generator

---`dropout` of whole channels, in [batch, channels, height, width].
---@param x dt.Tensor
---@param p? number default 0.5
---@param training? boolean default true
---@param options? dt.ops.Dropout2dOptions
---@return dt.Tensor
function ops.dropout2d(x, p, training, options) end

---@class dt.ops.Dropout3dOptions
---@field p? number default 0.5
---@field training? boolean default true
---@field generator? dt.Generator

---`dropout` of whole channels, in [batch, channels, depth, height, width] or the same without a batch.
---@param x dt.Tensor
---@param p? number default 0.5
---@param training? boolean default true
---@param options? dt.ops.Dropout3dOptions
---@return dt.Tensor
function ops.dropout3d(x, p, training, options) end

---@class dt.ops.FeatureAlphaDropoutOptions
---@field p? number default 0.5
---@field training? boolean
---@field generator? dt.Generator

---`alpha_dropout` of whole channels, in [batch, channels, ...].
---@param x dt.Tensor
---@param p? number default 0.5
---@param training? boolean
---@param options? dt.ops.FeatureAlphaDropoutOptions
---@return dt.Tensor
function ops.feature_alpha_dropout(x, p, training, options) end

---@class dt.ops.GluOptions
---@field dim? integer default -1

---The first half of a dim, times the sigmoid of its second half.
---@param x dt.Tensor
---@param dim? integer default -1
---@param options? dt.ops.GluOptions
---@return dt.Tensor
function ops.glu(x, dim, options) end

---@class dt.ops.GroupNormOptions
---@field weight? dt.Tensor|false
---@field bias? dt.Tensor|false
---@field eps? number|dt.Tensor default 1e-05

---Gives each group of a sample's channels mean 0 and variance 1. Then it multiplies each channel by its `weight` and
---adds its `bias`.
---@param x dt.Tensor [batch, channels, ...]
---@param num_groups integer
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param eps? number|dt.Tensor default 1e-05
---@param options? dt.ops.GroupNormOptions
---@return dt.Tensor
function ops.group_norm(x, num_groups, weight, bias, eps, options) end

---@class dt.ops.InstanceNormOptions
---@field running_mean? dt.Tensor|false
---@field running_var? dt.Tensor|false
---@field weight? dt.Tensor|false
---@field bias? dt.Tensor|false
---@field use_input_stats? boolean whether it uses x's statistics, and updates the running ones; default true
---@field momentum? number|dt.Tensor the share of x's statistics in that update; default 0.1
---@field eps? number|dt.Tensor default 1e-05

---Like `batch_norm`, but for each sample by itself.
---@param x dt.Tensor [batch, channels, ...]
---@param running_mean? dt.Tensor|false
---@param running_var? dt.Tensor|false
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param use_input_stats? boolean whether it uses x's statistics, and updates the running ones; default true
---@param momentum? number|dt.Tensor the share of x's statistics in that update; default 0.1
---@param eps? number|dt.Tensor default 1e-05
---@param options? dt.ops.InstanceNormOptions
---@return dt.Tensor
function ops.instance_norm(x, running_mean, running_var, weight, bias, use_input_stats, momentum, eps, options) end

---@class dt.ops.LayerNormOptions
---@field eps? number|dt.Tensor default 1e-05
---@field normalized_shape? integer|integer[] the last few sizes, to take those dims together

---Gives the last dim mean 0 and variance 1, then multiplies by `weight` and adds `bias`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param bias? dt.Tensor|false
---@param options? dt.ops.LayerNormOptions
---@return dt.Tensor
function ops.layer_norm(x, weight, bias, options) end

---@class dt.ops.LocalResponseNormOptions
---@field alpha? number default 0.0001
---@field beta? number default 0.75
---@field k? number default 1

---x / (k + alpha * m) ^ beta, where m is the mean square of `size` nearby channels.
---@param x dt.Tensor [batch, channels, ...]
---@param size integer
---@param alpha? number default 0.0001
---@param beta? number default 0.75
---@param k? number default 1
---@param options? dt.ops.LocalResponseNormOptions
---@return dt.Tensor
function ops.local_response_norm(x, size, alpha, beta, k, options) end

---@class dt.ops.LogSoftmaxOptions
---@field dtype? dt.Dtype to which x is first cast

---The logarithm of `softmax`, without overflow.
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.LogSoftmaxOptions
---@return dt.Tensor
function ops.log_softmax(x, dim, options) end

---Another name for `log_softmax`.
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.LogSoftmaxOptions
---@return dt.Tensor
function special.log_softmax(x, dim, options) end

---The reverse of moe_dispatch: gives each token the weighted sum of its rows.
---@param rows dt.Tensor
---@param ends dt.Tensor
---@param ids dt.Tensor [..., k]: the experts that each token chose
---@param weights dt.Tensor [..., k]; the result lies as they do
---@return dt.Tensor
function ops.moe_combine(rows, ends, ids, weights) end

---@class dt.ops.MoeDispatchOptions
---@field capacity? integer the most tokens that an expert takes from one sequence; the rows are then [experts,
---sequences * capacity, width]

---Sends a copy of each token to each expert that it chose. The rows are ordered by expert and then by token, and `ends`
---has the row after each expert's last.
---@param x dt.Tensor [..., width]
---@param ids dt.Tensor [..., k]: the experts that each token chose
---@param experts dt.Operand their number, or their weights, whose layout the rows follow
---@param options? dt.ops.MoeDispatchOptions
---@return dt.Tensor rows
---@return dt.Tensor ends
function ops.moe_dispatch(x, ids, experts, options) end

---@class dt.ops.NormalizeOptions
---@field p? number default 2
---@field dim? integer default 1
---@field eps? number default 1e-12

---x divided by its p-norm along a dim, or by eps where that is larger.
---@param x dt.Tensor
---@param p? number default 2
---@param dim? integer default 1
---@param eps? number default 1e-12
---@param options? dt.ops.NormalizeOptions
---@return dt.Tensor
function ops.normalize(x, p, dim, eps, options) end

---@class dt.ops.PairwiseDistanceOptions
---@field p? number default 2
---@field eps? number default 1e-06
---@field keepdim? boolean

---The p-norm of a - b + eps along the last dim.
---@param a dt.Tensor
---@param b dt.Tensor
---@param p? number default 2
---@param eps? number default 1e-06
---@param options? dt.ops.PairwiseDistanceOptions
---@return dt.Tensor
function ops.pairwise_distance(a, b, p, eps, options) end

---@class dt.ops.PdistOptions
---@field p? number default 2

---The distances between the rows i < j of a matrix, ordered by i and then by j.
---@param x dt.Tensor
---@param p? number default 2
---@param options? dt.ops.PdistOptions
---@return dt.Tensor
function ops.pdist(x, p, options) end

---`leaky_relu` with slopes that can be learned.
---@param x dt.Tensor
---@param weight dt.Tensor one slope, or one for each entry of dim 1
---@return dt.Tensor
function ops.prelu(x, weight) end

---Scales down each slice of a dim whose p-norm is above `maxnorm`, to that norm.
---@param x dt.Tensor
---@param p number
---@param dim integer
---@param maxnorm number
---@return dt.Tensor
function ops.renorm(x, p, dim, maxnorm) end

---@param x dt.Tensor
---@param p number
---@param dim integer
---@param maxnorm number
---@return dt.Tensor
function ops.renorm_(x, p, dim, maxnorm) end

---@class dt.ops.RmsNormOptions
---@field eps? number|dt.Tensor by default the machine epsilon of float32, or of float64 for that dtype
---@field normalized_shape? integer|integer[] the last few sizes, to take those dims together

---Divides the last dim by its root mean square, then multiplies by `weight`.
---@param x dt.Tensor
---@param weight? dt.Tensor|false
---@param options? dt.ops.RmsNormOptions
---@return dt.Tensor
function ops.rms_norm(x, weight, options) end

---@class dt.ops.RopeOptions
---@field offset? integer|dt.Tensor it is added to every position; default 0
---@field theta? number|dt.Tensor default 10000
---@field position_ids? dt.Tensor|false integers, [time] or [batch, time]; by default 0, 1, 2, ...
---@field frequencies? dt.Tensor|false [dim / 2], in radians per position; it takes the place of theta

---Rotary positions on [..., time, dim]. Element j is paired with element j + dim / 2, as in Llama.
---@param x dt.Tensor
---@param options? dt.ops.RopeOptions
---@return dt.Tensor
function ops.rope(x, options) end

---@class dt.ops.RreluOptions
---@field lower? number default 0.125
---@field upper? number default 0.33333333333333
---@field training? boolean
---@field generator? dt.Generator

---`leaky_relu` with a random slope for each element, or unless `training` their mean.
---@param x dt.Tensor
---@param lower? number default 0.125
---@param upper? number default 0.33333333333333
---@param training? boolean
---@param options? dt.ops.RreluOptions
---@return dt.Tensor
function ops.rrelu(x, lower, upper, training, options) end

---@class dt.ops.SoftmaxOptions
---@field dtype? dt.Dtype to which x is first cast

---exp(x), scaled to sum to 1 along a dim. A sharded dim stays sharded.
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.SoftmaxOptions
---@return dt.Tensor
function ops.softmax(x, dim, options) end

---Another name for `softmax`.
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.SoftmaxOptions
---@return dt.Tensor
function special.softmax(x, dim, options) end

---@class dt.ops.SoftminOptions
---@field dtype? dt.Dtype to which x is first cast

---softmax(-x).
---@param x dt.Tensor
---@param dim integer
---@param options? dt.ops.SoftminOptions
---@return dt.Tensor
function ops.softmin(x, dim, options) end
