-- dt.capture: a function's work, recorded at its first call and replayed in C from then on.

local arity = require "dtlua.base.arity"
local Snapshot = require "dtlua.capture.snapshot"
local ffi = require "ffi"
local checks = require "dtlua.base.checks"
local dry_run = require "dtlua.base.dry_run"
local errors = require "dtlua.base.errors"
local guard = require "dtlua.capture.guard"
local handles = require "dtlua.base.handles"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"
local objects = require "dtlua.capture.objects"
local places = require "dtlua.capture.places"
local tracing = require "dtlua.capture.tracing"
local trees = require "dtlua.capture.trees"
local unrolled = require "dtlua.base.unrolled"
local warn = require "dtlua.capture.warning"

local C, check, each, fold = native.C, native.check, unrolled.each, unrolled.fold
local OP = "capture"
local MOST_VARIANTS = 16
local MOST_GUARDED = 250000 -- values in the snapshots of all variants, which bounds their memory
local MOST_OLD_BYTES = 256 * 2 ^ 20 -- in all variants but the two latest
local LONG_STREAK = 8 -- calls in a row that record; gradients and state that come into being take fewer
local Handles = ffi.typeof("dt_handle[?]")

---One recording.
---@class dtlua.Variant
---@field program ffi.cdata*
---@field arguments dtlua.Outline[]
---@field identities? any[] of the objects among them, unless it is enough that the function cannot reach those
---@field results dtlua.Outline[]
---@field assignments dtlua.Assignment[] to the tables among the arguments
---@field assigned dtlua.Outline[] their values
---@field result_count integer of tensors, in both
---@field guard dtlua.Guard
---@field notes dtlua.Notes
---@field has_effects boolean in Lua. Testing each list of them would bring a call's trace to LuaJIT's limit of spills
---@field mesh dt.Mesh the default one

---@class dtlua.Captured
---@field fn function
---@field fold boolean
---@field merge boolean
---@field fuse boolean
---@field variants dtlua.Variant[] newest first, in the same order on all ranks that call it
---@field programs any theirs, for C
---@field latest? dtlua.Variant
---@field recordings integer
---@field streak integer how many of the latest calls have recorded
---@field warned? boolean

---Call it as the function that it was made from.
---@class dt.Program
---@field recordings integer how many of its calls have run the function and recorded it
---@overload fun(...: any): ...: any
local Program = {}

-- Handles on their way to and from C. No script runs while they are here.
local scratch, scratch_size = Handles(16), 16

local function make_room(count)
  if count > scratch_size then
    scratch, scratch_size = Handles(2 * count), 2 * count
  end
  return scratch
end

local function store_handle(i, array, tensors)
  array[i - 1] = tensors[i].__handle
end

---@param more integer how many more the array must have room for
local function to_handles(tensors, more)
  local array = make_room(#tensors + more)
  each(#tensors, store_handle, array, tensors)
  return array
end

local function adopt_entry(i, array, tensors)
  tensors[i] = handles.adopt(array[i - 1])
end

---@return table tensors
local function adopt_all(array, count, tensors)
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
  local guarded, old_bytes = 0, 0
  for i, kept in ipairs(own.variants) do
    own.programs[i - 1] = kept.program
    guarded = guarded + (kept.guard.snapshot and #kept.guard.snapshot.entries or 0)
    old_bytes = old_bytes + (i > 2 and C.dt_capture_bytes(kept.program) or 0)
    if guarded > MOST_GUARDED or old_bytes > MOST_OLD_BYTES then
      kept.guard = {} -- it keeps its position, which all ranks share
      if i > 1 then C.dt_capture_retire(kept.program) end
    end
  end
  own.latest = variant
end

---A call's arguments, the tensors among them, and those together with the tables.
---@alias dtlua.Given {values: any[], tensors: table, list: any[]}

local function is_out_of_place(i, identities)
  return not rawequal(identities[i], i)
end

---@return string flags one letter for each tensor
local function list_frozen(tensors)
  local flags = {}
  for i, tensor in ipairs(tensors) do
    flags[i] = places.requires_grad.read(tensor) and "y" or "n"
  end
  return table.concat(flags)
end

---The tables that are older than the call, which it returns as they are.
local function outline_older(list, met)
  local known = setmetatable({}, { __index = function(_, value) return met[value] and { value = value } end })
  for i, object in ipairs(list) do
    known[object] = { argument = i }
  end
  return known
end

---Runs the function, and notes in the variant what it has done in Lua. A tensor that it can reach in another way is
---given to it as it is.
---@param variant dtlua.Variant
---@param given dtlua.Given
---@param stand_ins dt.Tensor[] an alias for each of the given tensors
---@return table results
local function run_traced(variant, fn, given, stand_ins)
  local reach, aliases, list = guard.begin(fn, variant.arguments), {}, given.list
  for i, tensor in ipairs(given.tensors) do
    aliases[tensor] = aliases[tensor] or not reach.met[tensor] and stand_ins[i] or nil
  end
  local frozen = list_frozen(given.tensors)
  local tensors = { known = outline_older(list, reach.met) }
  local put_back = objects.substitute(list, given.values, aliases)
  local ok, problem = errors.attempt(function()
    variant.results = trees.outline_all(tensors, reach:during(fn, unpack(given.values, 1, #variant.arguments)))
  end)
  local assignments, assigned = put_back()
  errors.rethrow(ok, problem)
  objects.check_aliases(aliases, reach)
  if list_frozen(given.tensors) ~= frozen then
    reach.unguarded = "changes requires_grad of an argument. Move that out of the function"
  end
  variant.assignments, variant.assigned = assignments, trees.outline_all(tensors, unpack(assigned, 1, #assignments))
  variant.guard = guard.finish(reach, variant)
  local identities = objects.identities(list, reach.met)
  if given.tensors.has_tables or reach.compares and list[2] or each(#list, is_out_of_place, identities) then
    variant.identities = identities
  end
  variant.result_count = #tensors
  local notes = variant.notes
  variant.has_effects = #notes.before + #notes.after + #(variant.guard.effects or {}) > 0
  if reach.costly and variant.guard.snapshot then
    warn(OP, "each call may take milliseconds longer, because the function " .. reach.costly)
  end
  return tensors
end

---@param own dtlua.Captured
local function warn_of_streak(own, arguments)
  if own.streak + 1 == LONG_STREAK and not own.warned then
    own.warned = true
    warn(OP, ("%d calls in a row have recorded the function, which is slower than calling it, because %s")
      :format(LONG_STREAK, guard.explain(own.latest, arguments)))
  end
end

---@param own dtlua.Captured
---@param given dtlua.Given
---@return dtlua.Variant
---@return table results
local function record(own, arguments, given)
  local notes = { guards = {}, before = {}, after = {}, updates = 0, steps = {}, streams = {} }
  local variant = { arguments = arguments, notes = notes, mesh = meshes.resolve(OP, nil) }
  warn_of_streak(own, arguments)
  local array, count = to_handles(given.tensors, 0), #given.tensors
  check(C.dt_capture_begin(array, count), OP)
  tracing.notes = notes
  handles.locate_calls(true)
  local ok, tensors = errors.attempt(run_traced, variant, own.fn, given, adopt_all(array, count, {}))
  tracing.notes = nil
  handles.locate_calls(false)
  if not ok then
    C.dt_capture_abandon()
    errors.rethrow(ok, tensors)
  end
  local made, program = to_handles(tensors, 0), ffi.new("struct dt_program *[1]")
  check(C.dt_capture_end(made, #tensors, own.fold, own.merge, own.fuse, program), OP)
  variant.program = ffi.gc(program[0], C.dt_capture_free)
  own.recordings, own.streak = own.recordings + 1, own.streak + 1
  add_variant(own, variant)
  return variant, adopt_all(made, #tensors, {})
end

local function call_entry(i, list, argument)
  list[i](argument)
end

---@param variant dtlua.Variant
local function replay(variant, tensors, made)
  local array = to_handles(tensors, variant.result_count)
  handles.call(OP, C.dt_capture_replay, variant.program, array)
  adopt_all(array, variant.result_count, made)
end

---@param variant dtlua.Variant
local function replay_with_effects(variant, tensors, made)
  local notes = variant.notes
  each(#notes.before, call_entry, notes.before, variant.program)
  replay(variant, tensors, made)
  each(#notes.after, call_entry, notes.after)
  Snapshot.apply(variant.guard.effects)
end

local function differs(i, recorded, arguments)
  return not trees.same(recorded[i], arguments[i])
end

local function fails(i, guards)
  return not guards[i]()
end

local function is_met(i, list, met)
  return met[list[i]]
end

---Adds the bit of a variant that suits the call.
local function try_variant(i, eligible, variants, arguments, list)
  local variant = variants[i]
  local guards, snapshot = variant.notes.guards, variant.guard.snapshot
  local suits = snapshot and #variant.arguments == #arguments and variant.mesh == meshes.resolve(OP, nil)
    and not each(#arguments, differs, variant.arguments, arguments)
    and snapshot:holds() and not each(#guards, fails, guards)
  if suits and variant.identities then
    suits = objects.match(variant.identities, list, variant.guard.met)
  elseif suits then -- of tensors that have become one, C sees that they share memory
    suits = not each(#list, is_met, list, variant.guard.met)
  end
  return suits and eligible + 2 ^ (i - 1) or eligible
end

---@param variant dtlua.Variant
---@param made table its tensors
---@param list? any[] the objects among the arguments, if there are tables
local function give_results(variant, made, list)
  if list then
    made.objects = list
    objects.assign(variant.assignments, { trees.fill_all(variant.assigned, made) }, list)
  end
  return trees.fill_all(variant.results, made)
end

-- A replay leaves its lists to the next call, since collecting them would take as long as a small program does.
-- Until then they also anchor the arguments, of which C holds only handles.
local spare ---@type {arguments: dtlua.Outline[], tensors: table, made: table}?

local function forget_entry(i, list)
  list[i] = nil
end

local function leave_lists(lists, ...)
  each(#lists.arguments, forget_entry, lists.arguments)
  each(#lists.tensors, forget_entry, lists.tensors)
  each(#lists.made, forget_entry, lists.made)
  spare = lists
  return ...
end

local chosen = ffi.new("int32_t[1]")

---@param own dtlua.Captured
local function call(own, ...)
  if tracing.notes or tracing.eager > 0 or native.is_dry then
    return own.fn(...)
  end
  local lists = spare or { arguments = {}, tensors = {}, made = {} }
  spare = nil
  local tensors = lists.tensors
  local arguments = trees.outline_into(lists.arguments, tensors, ...)
  local list = tensors.has_tables and objects.list(arguments, { ... }, {})
  local eligible = fold(#own.variants, try_variant, 0, own.variants, arguments, list or tensors)
  check(C.dt_capture_choose(own.programs, #own.variants, eligible, to_handles(tensors, 0), #tensors, chosen), OP)
  local variant = own.variants[chosen[0] + 1]
  if not variant then
    local recorded, made = record(own, arguments, { values = { ... }, tensors = tensors, list = list or tensors })
    return give_results(recorded, made, list)
  end
  own.latest, own.streak = variant, 0
  local run = variant.has_effects and replay_with_effects or replay
  run(variant, tensors, lists.made)
  if list then -- the lists have more than entries
    return give_results(variant, lists.made, list)
  end
  return leave_lists(lists, give_results(variant, lists.made))
end

local STAGES = { traced = 0, partitioned = 1, lowered = 2 }
local DESCRIBE_OPTIONS = { "stage", "rank" }

---The program of the latest call as text: as the function wrote it ("traced"), with the reshards that its ops
---need ("partitioned"), or as a rank runs it ("lowered", the default). It does not communicate.
---@param options? {stage?: "traced"|"partitioned"|"lowered", rank?: integer}
---@return string
function Program:describe(options)
  local op = "describe"
  local metatable = type(self) == "table" and debug.getmetatable(self)
  local own = metatable and metatable.captured
  if not own then
    return errors.raise(op, "needs a program; call it as program:describe()") --[[@as string]]
  end
  options = checks.options(op, options, DESCRIBE_OPTIONS)
  local stage = STAGES[options.stage == nil and "lowered" or options.stage]
  if not stage then
    errors.raise(op, 'the stage is "traced", "partitioned" or "lowered", not %s', checks.describe(options.stage))
  elseif native.is_dry then
    return "a dry run records no program"
  elseif not own.latest then
    errors.raise(op, "there is no program yet; it is recorded at the first call")
  end
  local rank = options.rank == nil and C.dt_rank() or checks.small_integer(op, "the rank", options.rank)
  local text = ffi.new("const char *[1]")
  check(C.dt_capture_describe(own.latest.program, stage, rank, text), op)
  return ffi.string(text[0])
end

local OPTIONS = { "fold", "merge", "fuse" }

---Makes a static program of a function. With `fold` and `merge` false, a replay gives the bits of an eager call.
---@param fn function
---@param options? {fold?: boolean, merge?: boolean, fuse?: boolean}
---@return dt.Program
local function capture(fn, options)
  checks.callable(OP, fn)
  checks.no_more(OP)
  options = checks.options(OP, options, OPTIONS)
  dry_run.assumes "the program was run eagerly, without the savings of its passes"
  local own = {
    fn = fn,
    fold = checks.typed(OP, "fold", options.fold, "boolean", true),
    merge = checks.typed(OP, "merge", options.merge, "boolean", true),
    fuse = checks.typed(OP, "fuse", options.fuse, "boolean", true),
    variants = {},
    recordings = 0,
    streak = 0,
    programs = ffi.new("struct dt_program *[?]", MOST_VARIANTS),
  }
  return setmetatable({}, {
    captured = own,
    __index = function(_, key) return key == "recordings" and own.recordings or Program[key] end,
    __call = function(_, ...) return call(own, ...) end,
    __tostring = function() return "captured program" end,
  }) --[[@as dt.Program]]
end

arity.enforce(Program)

return capture
