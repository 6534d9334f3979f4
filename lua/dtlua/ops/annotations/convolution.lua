---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---@class dt.ops.AdaptiveAvgPool1dOptions
---@field output_size? integer|(integer|false)[] false or -1 keeps a dim's size

---The means of windows that give the result a chosen size.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@param options? dt.ops.AdaptiveAvgPool1dOptions
---@return dt.Tensor
function ops.adaptive_avg_pool1d(x, output_size, options) end

---@class dt.ops.AdaptiveAvgPool2dOptions
---@field output_size? integer|(integer|false)[] false or -1 keeps a dim's size

---The means of windows that give the result a chosen size.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@param options? dt.ops.AdaptiveAvgPool2dOptions
---@return dt.Tensor
function ops.adaptive_avg_pool2d(x, output_size, options) end

---@class dt.ops.AdaptiveAvgPool3dOptions
---@field output_size? integer|(integer|false)[] false or -1 keeps a dim's size

---The means of windows that give the result a chosen size.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@param options? dt.ops.AdaptiveAvgPool3dOptions
---@return dt.Tensor
function ops.adaptive_avg_pool3d(x, output_size, options) end

---@class dt.ops.AdaptiveMaxPool1dOptions
---@field output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@field return_indices? boolean also gives each one's index in its flat image

---The maxima of windows that give the result a chosen size.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@param return_indices? boolean also gives each one's index in its flat image
---@param options? dt.ops.AdaptiveMaxPool1dOptions
---@return dt.Tensor values
---@return dt.Tensor indices only with return_indices
function ops.adaptive_max_pool1d(x, output_size, return_indices, options) end

---@class dt.ops.AdaptiveMaxPool2dOptions
---@field output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@field return_indices? boolean also gives each one's index in its flat image

---The maxima of windows that give the result a chosen size.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@param return_indices? boolean also gives each one's index in its flat image
---@param options? dt.ops.AdaptiveMaxPool2dOptions
---@return dt.Tensor values
---@return dt.Tensor indices only with return_indices
function ops.adaptive_max_pool2d(x, output_size, return_indices, options) end

---@class dt.ops.AdaptiveMaxPool3dOptions
---@field output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@field return_indices? boolean also gives each one's index in its flat image

---The maxima of windows that give the result a chosen size.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param output_size? integer|(integer|false)[] false or -1 keeps a dim's size
---@param return_indices? boolean also gives each one's index in its flat image
---@param options? dt.ops.AdaptiveMaxPool3dOptions
---@return dt.Tensor values
---@return dt.Tensor indices only with return_indices
function ops.adaptive_max_pool3d(x, output_size, return_indices, options) end

---@class dt.ops.AvgPool1dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[] at each end; at most half of the kernel
---@field ceil_mode? boolean whether a last window may reach past the end
---@field count_include_pad? boolean default true
---@field divisor_override? integer

---The mean of each window.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param padding? integer|integer[] at each end; at most half of the kernel
---@param ceil_mode? boolean whether a last window may reach past the end
---@param count_include_pad? boolean default true
---@param divisor_override? integer
---@param options? dt.ops.AvgPool1dOptions
---@return dt.Tensor
function ops.avg_pool1d(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, options) end

---@class dt.ops.AvgPool2dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[] at each end; at most half of the kernel
---@field ceil_mode? boolean whether a last window may reach past the end
---@field count_include_pad? boolean default true
---@field divisor_override? integer

---The mean of each window.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param padding? integer|integer[] at each end; at most half of the kernel
---@param ceil_mode? boolean whether a last window may reach past the end
---@param count_include_pad? boolean default true
---@param divisor_override? integer
---@param options? dt.ops.AvgPool2dOptions
---@return dt.Tensor
function ops.avg_pool2d(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, options) end

---@class dt.ops.AvgPool3dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[] at each end; at most half of the kernel
---@field ceil_mode? boolean whether a last window may reach past the end
---@field count_include_pad? boolean default true
---@field divisor_override? integer

---The mean of each window.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param padding? integer|integer[] at each end; at most half of the kernel
---@param ceil_mode? boolean whether a last window may reach past the end
---@param count_include_pad? boolean default true
---@param divisor_override? integer
---@param options? dt.ops.AvgPool3dOptions
---@return dt.Tensor
function ops.avg_pool3d(x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, options) end

---@class dt.ops.ConstantPadNdOptions
---@field value? number default 0

---`pad` with a constant.
---@param x dt.Tensor
---@param pad integer|integer[] before and after the last dim, then the one before it, and so on; a negative one cuts
---@param value? number default 0
---@param options? dt.ops.ConstantPadNdOptions
---@return dt.Tensor
function ops.constant_pad_nd(x, pad, value, options) end

---@class dt.ops.Conv1dOptions
---@field bias? dt.Tensor|false [out]
---@field stride? integer|integer[] default 1
---@field padding? integer|integer[]|"valid"|"same" zeros at each end
---@field dilation? integer|integer[] the distance between the kernel's taps; default 1
---@field groups? integer default 1

---Convolves a 1-D image. Ranks that share an image exchange only halos.
---@param x dt.Tensor [batch, in, image], or without the batch
---@param weight dt.Tensor [out, in / groups, kernel]
---@param bias? dt.Tensor|false [out]
---@param stride? integer|integer[] default 1
---@param padding? integer|integer[]|"valid"|"same" zeros at each end
---@param dilation? integer|integer[] the distance between the kernel's taps; default 1
---@param groups? integer default 1
---@param options? dt.ops.Conv1dOptions
---@return dt.Tensor
function ops.conv1d(x, weight, bias, stride, padding, dilation, groups, options) end

---@class dt.ops.Conv2dOptions
---@field bias? dt.Tensor|false [out]
---@field stride? integer|integer[] default 1
---@field padding? integer|integer[]|"valid"|"same" zeros at each end
---@field dilation? integer|integer[] the distance between the kernel's taps; default 1
---@field groups? integer default 1

---Convolves a 2-D image. Ranks that share an image exchange only halos.
---@param x dt.Tensor [batch, in, image], or without the batch
---@param weight dt.Tensor [out, in / groups, kernel]
---@param bias? dt.Tensor|false [out]
---@param stride? integer|integer[] default 1
---@param padding? integer|integer[]|"valid"|"same" zeros at each end
---@param dilation? integer|integer[] the distance between the kernel's taps; default 1
---@param groups? integer default 1
---@param options? dt.ops.Conv2dOptions
---@return dt.Tensor
function ops.conv2d(x, weight, bias, stride, padding, dilation, groups, options) end

---@class dt.ops.Conv3dOptions
---@field bias? dt.Tensor|false [out]
---@field stride? integer|integer[] default 1
---@field padding? integer|integer[]|"valid"|"same" zeros at each end
---@field dilation? integer|integer[] the distance between the kernel's taps; default 1
---@field groups? integer default 1

---Convolves a 3-D image. Ranks that share an image exchange only halos.
---@param x dt.Tensor [batch, in, image], or without the batch
---@param weight dt.Tensor [out, in / groups, kernel]
---@param bias? dt.Tensor|false [out]
---@param stride? integer|integer[] default 1
---@param padding? integer|integer[]|"valid"|"same" zeros at each end
---@param dilation? integer|integer[] the distance between the kernel's taps; default 1
---@param groups? integer default 1
---@param options? dt.ops.Conv3dOptions
---@return dt.Tensor
function ops.conv3d(x, weight, bias, stride, padding, dilation, groups, options) end

---@class dt.ops.ConvTranspose1dOptions
---@field bias? dt.Tensor|false [out]
---@field stride? integer|integer[] default 1
---@field padding? integer|integer[] how much is cut off at each end
---@field output_padding? integer|integer[] how much is added at the far end
---@field groups? integer default 1
---@field dilation? integer|integer[] the distance between the kernel's taps; default 1

---The gradient of `conv1d` for its input, as an op.
---@param x dt.Tensor [batch, in, image], or without the batch
---@param weight dt.Tensor [in, out / groups, kernel]
---@param bias? dt.Tensor|false [out]
---@param stride? integer|integer[] default 1
---@param padding? integer|integer[] how much is cut off at each end
---@param output_padding? integer|integer[] how much is added at the far end
---@param groups? integer default 1
---@param dilation? integer|integer[] the distance between the kernel's taps; default 1
---@param options? dt.ops.ConvTranspose1dOptions
---@return dt.Tensor
function ops.conv_transpose1d(x, weight, bias, stride, padding, output_padding, groups, dilation, options) end

---@class dt.ops.ConvTranspose2dOptions
---@field bias? dt.Tensor|false [out]
---@field stride? integer|integer[] default 1
---@field padding? integer|integer[] how much is cut off at each end
---@field output_padding? integer|integer[] how much is added at the far end
---@field groups? integer default 1
---@field dilation? integer|integer[] the distance between the kernel's taps; default 1

---The gradient of `conv2d` for its input, as an op.
---@param x dt.Tensor [batch, in, image], or without the batch
---@param weight dt.Tensor [in, out / groups, kernel]
---@param bias? dt.Tensor|false [out]
---@param stride? integer|integer[] default 1
---@param padding? integer|integer[] how much is cut off at each end
---@param output_padding? integer|integer[] how much is added at the far end
---@param groups? integer default 1
---@param dilation? integer|integer[] the distance between the kernel's taps; default 1
---@param options? dt.ops.ConvTranspose2dOptions
---@return dt.Tensor
function ops.conv_transpose2d(x, weight, bias, stride, padding, output_padding, groups, dilation, options) end

---@class dt.ops.ConvTranspose3dOptions
---@field bias? dt.Tensor|false [out]
---@field stride? integer|integer[] default 1
---@field padding? integer|integer[] how much is cut off at each end
---@field output_padding? integer|integer[] how much is added at the far end
---@field groups? integer default 1
---@field dilation? integer|integer[] the distance between the kernel's taps; default 1

---The gradient of `conv3d` for its input, as an op.
---@param x dt.Tensor [batch, in, image], or without the batch
---@param weight dt.Tensor [in, out / groups, kernel]
---@param bias? dt.Tensor|false [out]
---@param stride? integer|integer[] default 1
---@param padding? integer|integer[] how much is cut off at each end
---@param output_padding? integer|integer[] how much is added at the far end
---@param groups? integer default 1
---@param dilation? integer|integer[] the distance between the kernel's taps; default 1
---@param options? dt.ops.ConvTranspose3dOptions
---@return dt.Tensor
function ops.conv_transpose3d(x, weight, bias, stride, padding, output_padding, groups, dilation, options) end

---@class dt.ops.FoldOptions
---@field output_size? integer|integer[]
---@field kernel_size? integer|integer[]
---@field dilation? integer|integer[] default 1
---@field padding? integer|integer[] zeros at each end
---@field stride? integer|integer[] default 1

---Adds the columns that `im2col` makes to their places in an image of zeros.
---@param x dt.Tensor
---@param output_size? integer|integer[]
---@param kernel_size? integer|integer[]
---@param dilation? integer|integer[] default 1
---@param padding? integer|integer[] zeros at each end
---@param stride? integer|integer[] default 1
---@param options? dt.ops.FoldOptions
---@return dt.Tensor
function ops.fold(x, output_size, kernel_size, dilation, padding, stride, options) end

---@class dt.ops.GridSampleOptions
---@field mode? "bilinear"|"nearest"|"bicubic" default "bilinear"
---@field padding_mode? "zeros"|"border"|"reflection" default "zeros"
---@field align_corners? boolean whether -1 and 1 are the middles of the outer pixels, or their edges

---Samples a 2-D or 3-D image at the positions in a grid.
---@param x dt.Tensor [batch, channels, image]
---@param grid dt.Tensor [batch, result's image, 2 or 3]: x, y and z, from -1 to 1
---@param mode? "bilinear"|"nearest"|"bicubic" default "bilinear"
---@param padding_mode? "zeros"|"border"|"reflection" default "zeros"
---@param align_corners? boolean whether -1 and 1 are the middles of the outer pixels, or their edges
---@param options? dt.ops.GridSampleOptions
---@return dt.Tensor
function ops.grid_sample(x, grid, mode, padding_mode, align_corners, options) end

---`grid_sample` with its modes as numbers, which count from 0.
---@param x dt.Tensor [batch, channels, image]
---@param grid dt.Tensor [batch, result's image, 2 or 3]: x, y and z, from -1 to 1
---@param interpolation_mode integer
---@param padding_mode integer
---@param align_corners boolean
---@return dt.Tensor
function ops.grid_sampler(x, grid, interpolation_mode, padding_mode, align_corners) end

---Another name for `grid_sampler`.
---@param x dt.Tensor [batch, channels, image]
---@param grid dt.Tensor [batch, result's image, 2 or 3]: x, y and z, from -1 to 1
---@param interpolation_mode integer
---@param padding_mode integer
---@param align_corners boolean
---@return dt.Tensor
function ops.grid_sampler_2d(x, grid, interpolation_mode, padding_mode, align_corners) end

---Another name for `grid_sampler`.
---@param x dt.Tensor [batch, channels, image]
---@param grid dt.Tensor [batch, result's image, 2 or 3]: x, y and z, from -1 to 1
---@param interpolation_mode integer
---@param padding_mode integer
---@param align_corners boolean
---@return dt.Tensor
function ops.grid_sampler_3d(x, grid, interpolation_mode, padding_mode, align_corners) end

---@class dt.ops.Im2colOptions
---@field kernel_size? integer|integer[]
---@field dilation? integer|integer[] default 1
---@field padding? integer|integer[] zeros at each end
---@field stride? integer|integer[] default 1

---The windows of a 2-D image as columns: [batch, channels * taps, windows].
---@param x dt.Tensor
---@param kernel_size? integer|integer[]
---@param dilation? integer|integer[] default 1
---@param padding? integer|integer[] zeros at each end
---@param stride? integer|integer[] default 1
---@param options? dt.ops.Im2colOptions
---@return dt.Tensor
function ops.im2col(x, kernel_size, dilation, padding, stride, options) end

---@class dt.ops.LpPool1dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field ceil_mode? boolean whether a last window may reach past the end

---sum(x ^ norm_type) ^ (1 / norm_type) over each window.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param norm_type number
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param ceil_mode? boolean whether a last window may reach past the end
---@param options? dt.ops.LpPool1dOptions
---@return dt.Tensor
function ops.lp_pool1d(x, norm_type, kernel_size, stride, ceil_mode, options) end

---@class dt.ops.LpPool2dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field ceil_mode? boolean whether a last window may reach past the end

---sum(x ^ norm_type) ^ (1 / norm_type) over each window.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param norm_type number
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param ceil_mode? boolean whether a last window may reach past the end
---@param options? dt.ops.LpPool2dOptions
---@return dt.Tensor
function ops.lp_pool2d(x, norm_type, kernel_size, stride, ceil_mode, options) end

---@class dt.ops.LpPool3dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field ceil_mode? boolean whether a last window may reach past the end

---sum(x ^ norm_type) ^ (1 / norm_type) over each window.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param norm_type number
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param ceil_mode? boolean whether a last window may reach past the end
---@param options? dt.ops.LpPool3dOptions
---@return dt.Tensor
function ops.lp_pool3d(x, norm_type, kernel_size, stride, ceil_mode, options) end

---@class dt.ops.MaxPool1dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[] at each end; at most half of the kernel
---@field dilation? integer|integer[] default 1
---@field ceil_mode? boolean whether a last window may reach past the end
---@field return_indices? boolean also gives each one's index in its flat image

---The largest value in each window. Of equal ones the first wins.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param padding? integer|integer[] at each end; at most half of the kernel
---@param dilation? integer|integer[] default 1
---@param ceil_mode? boolean whether a last window may reach past the end
---@param return_indices? boolean also gives each one's index in its flat image
---@param options? dt.ops.MaxPool1dOptions
---@return dt.Tensor values
---@return dt.Tensor indices only with return_indices
function ops.max_pool1d(x, kernel_size, stride, padding, dilation, ceil_mode, return_indices, options) end

---@class dt.ops.MaxPool2dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[] at each end; at most half of the kernel
---@field dilation? integer|integer[] default 1
---@field ceil_mode? boolean whether a last window may reach past the end
---@field return_indices? boolean also gives each one's index in its flat image

---The largest value in each window. Of equal ones the first wins.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param padding? integer|integer[] at each end; at most half of the kernel
---@param dilation? integer|integer[] default 1
---@param ceil_mode? boolean whether a last window may reach past the end
---@param return_indices? boolean also gives each one's index in its flat image
---@param options? dt.ops.MaxPool2dOptions
---@return dt.Tensor values
---@return dt.Tensor indices only with return_indices
function ops.max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode, return_indices, options) end

---@class dt.ops.MaxPool3dOptions
---@field kernel_size? integer|integer[]
---@field stride? integer|integer[] by default the kernel's size
---@field padding? integer|integer[] at each end; at most half of the kernel
---@field dilation? integer|integer[] default 1
---@field ceil_mode? boolean whether a last window may reach past the end
---@field return_indices? boolean also gives each one's index in its flat image

---The largest value in each window. Of equal ones the first wins.
---@param x dt.Tensor [batch, channels, image], or without the batch
---@param kernel_size? integer|integer[]
---@param stride? integer|integer[] by default the kernel's size
---@param padding? integer|integer[] at each end; at most half of the kernel
---@param dilation? integer|integer[] default 1
---@param ceil_mode? boolean whether a last window may reach past the end
---@param return_indices? boolean also gives each one's index in its flat image
---@param options? dt.ops.MaxPool3dOptions
---@return dt.Tensor values
---@return dt.Tensor indices only with return_indices
function ops.max_pool3d(x, kernel_size, stride, padding, dilation, ceil_mode, return_indices, options) end

---@class dt.ops.PadOptions
---@field mode? "constant"|"reflect"|"replicate"|"circular" default "constant"
---@field value? number default 0

---Lengthens the last dims at both ends.
---@param x dt.Tensor
---@param pad integer|integer[] before and after the last dim, then the one before it, and so on; a negative one cuts
---@param mode? "constant"|"reflect"|"replicate"|"circular" default "constant"
---@param value? number default 0
---@param options? dt.ops.PadOptions
---@return dt.Tensor
function ops.pad(x, pad, mode, value, options) end

---@class dt.ops.ResizeImageOptions
---@field size? integer|integer[]
---@field mode? "nearest"|"nearest-exact"|"area"|"linear"|"bilinear"|"trilinear"|"bicubic"|"lanczos" default "nearest"
---@field align_corners? boolean
---@field antialias? boolean

---`interpolate` to a given size.
---@param x dt.Tensor [batch, channels, image]
---@param size? integer|integer[]
---@param mode? "nearest"|"nearest-exact"|"area"|"linear"|"bilinear"|"trilinear"|"bicubic"|"lanczos" default "nearest"
---@param options? dt.ops.ResizeImageOptions
---@return dt.Tensor
function ops.resize_image(x, size, mode, options) end
