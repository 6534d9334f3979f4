-- Tensors in and out without a copy, by FFI pointer and by DLPack.

local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local dtypes = require "dtlua.base.dtypes"
local errors = require "dtlua.base.errors"
local handles = require "dtlua.base.handles"
local native = require "dtlua.base.native"
local next = require "dtlua.base.next"
local target = require "dtlua.tensor.target"

local C, raise = native.C, errors.raise

---@class dt.InteropOps
local methods = {}
local interop = { methods = methods }

-- The half types are seen as their bits.
local ELEMENTS = {
  bool = "bool", uint8 = "uint8_t", int8 = "int8_t", int16 = "int16_t", int32 = "int32_t", int64 = "int64_t",
  float16 = "uint16_t", bfloat16 = "uint16_t", float32 = "float", float64 = "double", complex64 = "complex float",
}

-- By the FFI's own names for the types.
local DTYPE_OF = { ["signed char"] = "int8" }
for code = 0, #dtypes.names do
  local dtype = dtypes.names[code]
  local element = ELEMENTS[dtype]
  DTYPE_OF[tostring(ffi.typeof(element)):match "<(.*)>"] = element ~= "uint16_t" and dtype or nil
end

-- ---- External memory ----

---@type table<number, {owner: any, pointer: ffi.cdata*, deleter: any}>
local imports = {} -- by ticket
local consumed = {} -- the DLPack tensors among them, by address
local tickets = 0

local function address_of(pointer)
  return tostring(ffi.cast("uintptr_t", pointer))
end

---Lets go of the owners whose memory no tensor uses any more.
local function release_imports()
  while true do
    local ticket = C.dt_next_ticket()
    if ticket == 0 then break end
    local import = imports[ticket]
    imports[ticket] = nil
    if import.deleter then
      consumed[address_of(import.pointer)] = nil
      if import.deleter ~= nil then import.deleter(import.pointer) end -- a NULL pointer is true, but equals nil
    end
  end
  handles.watch_frees(next(imports) and release_imports or nil)
end
jit.off(release_imports) -- a deleter may be a callback, which compiled code must not reach
interop.release_imports = release_imports

---@return dt.Tensor
local function import_memory(op, memory, import)
  tickets = tickets + 1
  local ticket = tickets
  local x = handles.make(op, C.dt_import_memory, memory, ticket)
  imports[ticket] = import
  release_imports()
  return x
end

-- ---- Pointers ----

---@return string element the C type, without const
---@return boolean read_only
---@return integer? bytes if it is an array
local function inspect(pointer)
  local name = type(pointer) == "cdata" and tostring(ffi.typeof(pointer)):match "^ctype<(.*)>$" or ""
  local element, rest = name:match "^([^*%[(&]-) ?([*%[].*)$"
  if not element then
    raise("from_pointer", "needs an FFI pointer or array, but got %s", checks.describe(pointer))
  end
  local plain, is_const = element:gsub("^const ", "")
  local is_array = not rest:find "*"
  return (is_array or rest == "*") and plain or name, is_const > 0, is_array and ffi.sizeof(pointer) or nil
end

local function check_bounds(memory, bytes)
  local last, dense = 0, 1
  for d = memory.ndim - 1, 0, -1 do
    local size = tonumber(memory.shape[d])
    if size <= 0 then return end
    last = last + (size - 1) * (memory.stride ~= nil and tonumber(memory.stride[d]) or dense)
    dense = dense * size
  end
  local needed = (last + 1) * ffi.sizeof(ELEMENTS[dtypes.names[memory.dtype]])
  if needed > bytes then
    raise("from_pointer", "the shape and strides reach %.0f bytes, but the array has %d", needed, bytes)
  end
end

local POINTER_OPTIONS = { "dtype", "stride", "device", "owner" }
local shape_array, stride_array = ffi.new("int64_t[?]", C.DT_MAX_DIMS), ffi.new("int64_t[?]", C.DT_MAX_DIMS)

---A plain tensor on existing memory. `pointer` and `options.owner` are kept alive as long as any tensor uses it.
---The dtype comes from the pointer's type unless it is given, strides count elements, and the device is "cpu"
---unless it is given. A const pointer makes the tensor read-only.
---@param pointer ffi.cdata* a pointer or an array
---@param shape integer[]
---@param options? {dtype?: dt.Dtype, stride?: integer[], device?: string, owner?: any}
---@return dt.Tensor
function interop.from_pointer(pointer, shape, options)
  local op = "from_pointer"
  options = checks.options(op, options, POINTER_OPTIONS)
  local element, read_only, bytes = inspect(pointer)
  if options.dtype == nil and not DTYPE_OF[element] then
    raise(op, 'no dtype goes with the C type %s; give one, as in {dtype = "float32"}', element)
  end
  local device = options.device == nil and "cpu" or target.device(op, options.device)
  if bytes and device ~= "cpu" then
    raise(op, 'an FFI array is in the host\'s memory, not on "%s"; leave the device out, and use x:to()', device)
  end
  local memory = ffi.new("dt_external") --[[@as any]]
  memory.data, memory.device, memory.read_only = ffi.cast("void *", pointer), device, read_only
  memory.dtype = dtypes.code(op, options.dtype == nil and DTYPE_OF[element] or options.dtype)
  memory.ndim, memory.shape = checks.integers(op, "the shape", shape, shape_array), shape_array
  if options.stride ~= nil then
    if checks.integers(op, "stride", options.stride, stride_array) ~= memory.ndim then
      raise(op, "stride has %d entries, but the shape has %d", #options.stride, memory.ndim)
    end
    memory.stride = stride_array
  end
  if bytes then check_bounds(memory, bytes) end
  return import_memory(op, memory, { pointer = pointer, owner = options.owner })
end

local held = setmetatable({}, { __mode = "k" }) -- for each pointer given out, a tensor on its memory
local address = ffi.new("void *[1]")

---A typed pointer to a plain tensor's first element, once all work on it is done, and its strides in elements.
---The memory lasts as long as that pointer object, even if the tensor is freed.
---@param x dt.Tensor
---@return ffi.cdata* pointer
---@return integer[] stride
function methods.data_ptr(x)
  local op = "data_ptr"
  native.check(C.dt_to_pointer(handles.of(op, x), address, stride_array), op)
  local info, stride = handles.info(op, x), {}
  local pointer = ffi.cast(ELEMENTS[dtypes.names[info.dtype]] .. " *", address[0])
  for d = 1, info.ndim do
    stride[d] = tonumber(stride_array[d - 1])
  end
  held[pointer] = handles.keep(handles.make(op, C.dt_to_local, handles.of(op, x)))
  return pointer, stride
end

---Says that other code has written to the tensor's memory, so that views, backward and optimizers notice.
---@param x dt.Tensor
---@return dt.Tensor x
function methods.mark_written(x)
  native.check(C.dt_mark_written(handles.of("mark_written", x)), "mark_written")
  return x
end

-- ---- DLPack ----

local Versioned, Legacy = ffi.typeof("struct DLManagedTensorVersioned *"), ffi.typeof("struct DLManagedTensor *")

---Takes over a DLPack tensor, and calls its deleter once no tensor uses the memory.
---@param managed ffi.cdata* a `struct DLManagedTensorVersioned *` or a `struct DLManagedTensor *`
---@return dt.Tensor
function interop.from_dlpack(managed)
  local op = "from_dlpack"
  local kind = type(managed) == "cdata" and ffi.typeof(managed)
  if kind ~= Versioned and kind ~= Legacy then
    raise(op, "needs a struct DLManagedTensorVersioned * or a struct DLManagedTensor *, but got %s; "
      .. "ffi.cast says which a pointer is", kind and tostring(kind):match "<(.*)>" or checks.describe(managed))
  end
  release_imports()
  if consumed[address_of(managed)] then
    raise(op, "this DLPack tensor has been taken over already; use the tensor that was made then")
  end
  local memory = ffi.new("dt_external") --[[@as any]]
  native.check(C.dt_describe_dlpack(managed, kind == Legacy, memory), op)
  local x = import_memory(op, memory, { pointer = managed, deleter = memory.release })
  consumed[address_of(managed)] = true
  return x
end

local DLPACK_OPTIONS = { "legacy" }

---Exports a plain tensor's memory, once all work on it is done. The consumer must call the deleter.
---@param x dt.Tensor
---@param options? {legacy?: boolean} `legacy` gives the form from before DLPack 1.0
---@return ffi.cdata* managed a `struct DLManagedTensorVersioned *`, or a `struct DLManagedTensor *`
function methods.to_dlpack(x, options)
  local op = "to_dlpack"
  local legacy = checks.typed(op, "legacy", checks.options(op, options, DLPACK_OPTIONS).legacy, "boolean", false)
  local result = ffi.new(legacy and "struct DLManagedTensor *[1]" or "struct DLManagedTensorVersioned *[1]")
  native.check(C[legacy and "dt_to_dlpack_legacy" or "dt_to_dlpack"](handles.of(op, x), result), op)
  return result[0]
end

return interop
