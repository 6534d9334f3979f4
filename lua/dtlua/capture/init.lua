-- dt.capture: a function's work, recorded at its first call and replayed in C from then on.

local bit = require "bit"
local ffi = require "ffi"
local checks = require "dtlua.checks"
local errors = require "dtlua.errors"
local handles = require "dtlua.handles"
local meshes = require "dtlua.mesh"
local native = require "dtlua.native"
local tracing = require "dtlua.capture.tracing"
local trees = require "dtlua.capture.trees"
local unrolled = require "dtlua.unrolled"
local variables = require "dtlua.capture.variables"

local C, check, each = native.C, native.check, unrolled.each
local OP = "capture"
local MOST_VARIANTS = 16
local Handles = ffi.typeof("dt_handle[?]")

---One recording.
---@class dtlua.Variant
---@field program ffi.cdata*
---@field arguments dtlua.Outline[]
---@field results dtlua.Outline[]
---@field result_count integer of tensors
---@field notes dtlua.Notes
---@field mesh dt.Mesh the default one

---@class dtlua.Captured
---@field fn function
---@field fold boolean
---@field merge boolean
---@field variants dtlua.Variant[] newest first, in the same order on all ranks that call it
---@field programs any theirs, for C
---@field latest? dtlua.Variant
---@field in_use? dt.Tensor[] anchors the arguments of a replay, of which C holds only handles

---Call it as the function that it was made from.
---@class dt.Program
---@overload fun(...: any): ...: any
local Program = {}

local function store_handle(i, array, tensors)
  array[i - 1] = handles.of(OP, tensors[i])
end

local function to_handles(tensors)
  local array = Handles(#tensors + 1)
  each(#tensors, store_handle, array, tensors)
  return array
end

local function adopt_entry(i, array, tensors)
  tensors[i] = handles.adopt(array[i - 1])
end

local function adopt_all(array, count)
  local tensors = {}
  each(count, adopt_entry, array, tensors)
  return tensors
end

---@param own dtlua.Captured
---@param variant dtlua.Variant
local function add_variant(own, variant)
  table.insert(own.variants, 1, variant)
  local oldest = own.variants[MOST_VARIANTS + 1]
  if oldest then
    own.variants[MOST_VARIANTS + 1] = nil
    C.dt_capture_free(ffi.gc(oldest.program, nil))
  end
  for i, kept in ipairs(own.variants) do
    own.programs[i - 1] = kept.program
  end
  own.latest = variant
end

local function run_traced(fn, arguments, array, count)
  local given, tensors, listed = adopt_all(array, count), {}, variables.list(fn, arguments)
  local values = { trees.fill_all(arguments, given) }
  local results = trees.outline_all(tensors, fn(unpack(values, 1, #arguments)))
  variables.check(listed, variables.list(fn, arguments), tracing.notes --[[@as dtlua.Notes]])
  variables.check_arguments(values, given, tensors)
  return results, tensors
end

---@param own dtlua.Captured
local function record(own, arguments, array, count)
  local notes = { guards = {}, before = {}, after = {}, updates = 0, steps = {}, seen = {}, generators = {} }
  local mesh = meshes.resolve(OP, nil)
  check(C.dt_capture_begin(array, count), OP)
  tracing.notes = notes
  local ok, results, tensors = errors.attempt(run_traced, own.fn, arguments, array, count)
  tracing.notes = nil
  if not ok then
    C.dt_capture_abandon()
    errors.rethrow(ok, results)
  end
  local made, program = to_handles(tensors), ffi.new("struct dt_program *[1]")
  check(C.dt_capture_end(made, #tensors, own.fold, own.merge, program), OP)
  add_variant(own, {
    program = ffi.gc(program[0], C.dt_capture_free),
    arguments = arguments,
    results = results,
    result_count = #tensors,
    notes = notes,
    mesh = mesh,
  })
  return results, adopt_all(made, #tensors)
end

local function call_entry(i, list, argument)
  list[i](argument)
end

---@param variant dtlua.Variant
local function replay(variant, array)
  local notes, made = variant.notes, Handles(variant.result_count + 1)
  each(#notes.before, call_entry, notes.before, variant.program)
  handles.call(OP, C.dt_capture_replay, variant.program, array, made)
  each(#notes.after, call_entry, notes.after)
  return variant.results, adopt_all(made, variant.result_count)
end

local function differs(i, recorded, arguments)
  return not trees.same(recorded[i], arguments[i])
end

local function fails(i, guards)
  return not guards[i]()
end

---Adds the bit of a variant that suits the call.
local function try_variant(i, eligible, variants, arguments)
  local variant = variants[i]
  local guards = variant.notes.guards
  local suits = #variant.arguments == #arguments and variant.mesh == meshes.resolve(OP, nil)
    and not each(#arguments, differs, variant.arguments, arguments) and not each(#guards, fails, guards)
  return suits and bit.bor(eligible, bit.lshift(1, i - 1)) or eligible
end

local chosen = ffi.new("int32_t[1]")

---@param own dtlua.Captured
local function call(own, ...)
  if tracing.notes or tracing.eager > 0 then
    return own.fn(...)
  end
  local tensors = {}
  local arguments = trees.outline_all(tensors, ...)
  local eligible = unrolled.fold(#own.variants, try_variant, 0, own.variants, arguments)
  local array = to_handles(tensors)
  check(C.dt_capture_choose(own.programs, #own.variants, eligible, array, #tensors, chosen), OP)
  local variant = own.variants[chosen[0] + 1]
  if not variant then
    return trees.fill_all(record(own, arguments, array, #tensors))
  end
  own.latest, own.in_use = variant, tensors
  local results, made = replay(variant, array)
  own.in_use = nil
  return trees.fill_all(results, made)
end

local STAGES = { traced = 0, partitioned = 1, lowered = 2 }
local DESCRIBE_OPTIONS = { "stage", "rank" }

---The program of the latest call as text: as the function wrote it ("traced"), with the reshards that its ops
---need ("partitioned"), or as a rank runs it ("lowered", the default). It does not communicate.
---@param options? {stage?: "traced"|"partitioned"|"lowered", rank?: integer}
---@return string
function Program:describe(options, extra)
  local op = "describe"
  local metatable = type(self) == "table" and debug.getmetatable(self)
  local own = metatable and metatable.captured
  if not own then
    return errors.raise(op, "needs a program; call it as program:describe()") --[[@as string]]
  end
  checks.no_more(op, extra)
  options = checks.options(op, options, DESCRIBE_OPTIONS)
  local stage = STAGES[options.stage == nil and "lowered" or options.stage]
  if not stage then
    errors.raise(op, 'the stage is "traced", "partitioned" or "lowered", not %s', checks.describe(options.stage))
  elseif not own.latest then
    errors.raise(op, "there is no program yet; it is recorded at the first call")
  end
  local rank = options.rank == nil and C.dt_rank() or checks.small_integer(op, "the rank", options.rank)
  local text = ffi.new("const char *[1]")
  check(C.dt_capture_describe(own.latest.program, stage, rank, text), op)
  return ffi.string(text[0])
end

local OPTIONS = { "fold", "merge" }

---Makes a static program of a function. With `fold` and `merge` false, a replay gives the bits of an eager call.
---@param fn function
---@param options? {fold?: boolean, merge?: boolean}
---@return dt.Program
local function capture(fn, options, extra)
  checks.callable(OP, fn)
  checks.no_more(OP, extra)
  options = checks.options(OP, options, OPTIONS)
  local own = {
    fn = fn,
    fold = checks.typed(OP, "fold", options.fold, "boolean", true),
    merge = checks.typed(OP, "merge", options.merge, "boolean", true),
    variants = {},
    programs = ffi.new("struct dt_program *[?]", MOST_VARIANTS),
  }
  return setmetatable({}, {
    captured = own,
    __index = Program,
    __call = function(_, ...) return call(own, ...) end,
    __tostring = function() return "captured program" end,
  }) --[[@as dt.Program]]
end

return capture
