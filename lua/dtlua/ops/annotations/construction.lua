---@meta
-- Written from the op table by `make reference`.

---@class dt.TableOps
local ops = {}

---Interleaves the groups of channels of [batch, channels, ...].
---@param x dt.Tensor
---@param groups integer
---@return dt.Tensor
function ops.channel_shuffle(x, groups) end

---@class dt.ops.DiagOptions
---@field diagonal? integer above the main diagonal, or below it if negative; default 0

---A matrix with a vector on a diagonal, or a copy of a matrix's diagonal.
---@param x dt.Tensor
---@param diagonal? integer above the main diagonal, or below it if negative; default 0
---@param options? dt.ops.DiagOptions
---@return dt.Tensor
function ops.diag(x, diagonal, options) end

---@class dt.ops.DiagEmbedOptions
---@field offset? integer above the main diagonal, or below it if negative; default 0
---@field dim1? integer default -2
---@field dim2? integer default -1

---Square matrices of zeros, with the last dim of x on a diagonal.
---@param x dt.Tensor
---@param offset? integer above the main diagonal, or below it if negative; default 0
---@param dim1? integer default -2
---@param dim2? integer default -1
---@param options? dt.ops.DiagEmbedOptions
---@return dt.Tensor
function ops.diag_embed(x, offset, dim1, dim2, options) end

---@class dt.ops.DiagflatOptions
---@field offset? integer above the main diagonal, or below it if negative; default 0

---A matrix with all the elements of x on a diagonal.
---@param x dt.Tensor
---@param offset? integer above the main diagonal, or below it if negative; default 0
---@param options? dt.ops.DiagflatOptions
---@return dt.Tensor
function ops.diagflat(x, offset, options) end

---@class dt.ops.DiagonalScatterOptions
---@field offset? integer above the main diagonal, or below it if negative; default 0
---@field dim1? integer default 0
---@field dim2? integer default 1

---A copy of x with `source` on a diagonal.
---@param x dt.Tensor
---@param source dt.Tensor
---@param offset? integer above the main diagonal, or below it if negative; default 0
---@param dim1? integer default 0
---@param dim2? integer default 1
---@param options? dt.ops.DiagonalScatterOptions
---@return dt.Tensor
function ops.diagonal_scatter(x, source, offset, dim1, dim2, options) end

---The Kronecker product: a copy of y for each element of x, times that element.
---@param x dt.Tensor
---@param y dt.Tensor
---@return dt.Tensor
function ops.kron(x, y) end

---Rearranges [..., C * r * r, H, W] into [..., C, H * r, W * r].
---@param x dt.Tensor
---@param upscale_factor integer
---@return dt.Tensor
function ops.pixel_shuffle(x, upscale_factor) end

---Rearranges [..., C, H * r, W * r] into [..., C * r * r, H, W].
---@param x dt.Tensor
---@param downscale_factor integer
---@return dt.Tensor
function ops.pixel_unshuffle(x, downscale_factor) end

---Copies of x side by side, so many along each dim. More counts than dims add dims in front. `repeat` is a word of Lua,
---so write `x["repeat"](x, 2, 3)`, or use `tile`.
---@param x dt.Tensor
---@param repeats integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
ops["repeat"] = function(x, repeats) end

---A copy of x with `source` in place of one index of a dim.
---@param x dt.Tensor
---@param source dt.Tensor
---@param dim integer
---@param index integer
---@return dt.Tensor
function ops.select_scatter(x, source, dim, index) end

---@class dt.ops.SliceScatterOptions
---@field dim? integer default 0
---@field start? integer default 0
---@field end? integer
---@field step? integer default 1

---A copy of x with `source` in place of a `slice`.
---@param x dt.Tensor
---@param source dt.Tensor
---@param dim? integer default 0
---@param start? integer default 0
---@param end_? integer
---@param step? integer default 1
---@param options? dt.ops.SliceScatterOptions
---@return dt.Tensor
function ops.slice_scatter(x, source, dim, start, end_, step, options) end

---The same as `repeat`, but fewer counts than dims apply to the last dims.
---@param x dt.Tensor
---@param repeats integer|integer[]
---@return dt.Tensor
---@overload fun(x: dt.Tensor, ...: integer): dt.Tensor
function ops.tile(x, repeats) end

---The sum of a matrix's diagonal.
---@param x dt.Tensor
---@return dt.Tensor
function ops.trace(x) end
