-- How a function uses its upvalues, globals and parameters, read from its bytecode.
--
-- Each value that it loads is followed through registers. In `local s = state; helper(s.config, s.size)` only two
-- fields of `state` matter, and of those as much as `helper` uses. A value that goes anywhere else, such as into a
-- table or a loop, may be used in every way.

local instructions = require "dtlua.capture.instructions"
local util = require "jit.util"

local OP = instructions.OP
local MOST_STEPS = 200 -- from one load, through lookups and copies

---@class dtlua.Use
---@field whole? boolean anything may be read or written, so the rest does not matter
---@field fields? table<string|integer, dtlua.Use> by constant key
---@field methods? table<string, boolean> the names in `value:name()`
---@field keyed? {upvalue: integer?, parameter: integer?, use: dtlua.Use}[] for `value[variable]`
---@field passed? {callee: dtlua.Callee, position: integer}[] the calls that get it as an argument
---@field length? boolean for `#value`
---@field assigned? boolean whether the variable itself is given another value

---A function that is named as in `helper` or `util.layers.block`: an upvalue or a global, and then a list of keys.
---@alias dtlua.Callee {upvalue: integer?, global: string?, [integer]: string}

---@class dtlua.Uses
---@field upvalues dtlua.Use[]
---@field parameters dtlua.Use[]
---@field globals dtlua.Use
---@field methods table<string, boolean> the names in all its method calls, of which any may be on a string
---@field compares? boolean whether it compares two variables, and so may tell a tensor from an alias

local bytecode = { WHOLE = { whole = true } }

local function field(use, key)
  use.fields = use.fields or {}
  use.fields[key] = use.fields[key] or {}
  return use.fields[key]
end

---One function or prototype that is being read.
---@class dtlua.Reading
---@field fn any
---@field uses dtlua.Uses of the outermost function
---@field code? dtlua.Code
---@field upvalues dtlua.Use[]
---@field parameters dtlua.Use[] none for a nested prototype, whose callers give up their arguments whole
---@field by_name table<string, dtlua.Use[]> those upvalues and parameters
---@field nested? boolean
---@field shares_locals? boolean whether it makes closures with upvalues. Nothing tells which registers those are.
---@field steps? integer left for the present load

local function constant(reading, index)
  return util.funck(reading.fn, -index - 1)
end

local function append(use, list, item)
  use[list] = use[list] or {}
  table.insert(use[list], item)
end

---The method's name, if the instructions at `pc` start `value:name(` for the value in a register.
local function method_at(reading, pc, register)
  local code = reading.code
  local move, get = code[pc], code[pc + 1]
  if move.op == OP.MOV and move.d == register and get.op == OP.TGETS and get.b == register then
    for later = pc + 2, #code do
      if instructions.is_call(code[later]) and code[later].a <= move.a then
        return code[later].a == get.a and instructions.argument_in(code[later], move.a) == 1
          and constant(reading, get.c)
      end
    end
  end
end

---If the instructions at `pc` index the value in a register, gives the use of what they get, and the place of the last.
local function lookup_at(reading, pc, register, use)
  local first, second = reading.code[pc], reading.code[pc + 1]
  if (first.op == OP.TGETS or first.op == OP.TGETB) and first.b == register then
    return field(use, first.op == OP.TGETS and constant(reading, first.c) or first.c), pc
  end
  local keyed
  if first.op == OP.TGETV and first.b == register and first.c ~= register and reading.parameters[first.c + 1] then
    keyed = { parameter = first.c + 1, use = {} }
  elseif first.op == OP.UGET and second.op == OP.TGETV and second.b == register and second.c == first.a
    and first.a ~= register and not reading.nested and not reading.code.is_target[pc + 1] then
    keyed, pc = { upvalue = first.d + 1, use = {} }, pc + 1
  else
    return nil
  end
  append(use, "keyed", keyed)
  return keyed.use, pc
end

---@return dtlua.Callee? callee of the call at `pc`, if it is named by a path without branches
local function callee_at(reading, pc)
  local code, callee = reading.code, {}
  local register = code[pc].a
  for earlier = pc - 1, 1, -1 do
    local instruction = code[earlier]
    if instructions.overwrites(instruction, register) then
      if code.is_target[earlier + 1] then
        return nil
      elseif instruction.op == OP.TGETS and instruction.b == register then
        table.insert(callee, 1, constant(reading, instruction.c))
      else
        callee.upvalue = instruction.op == OP.UGET and not reading.nested and instruction.d + 1 or nil
        callee.global = instruction.op == OP.GGET and constant(reading, instruction.d) or nil
        return (callee.upvalue or callee.global) and callee
      end
    end
  end
end

local follow

---Notes what the instruction at `pc` does with the value in a register.
---@return integer last the place of the last instruction that this covers
---@return boolean? used
local function note_use(reading, pc, register, use)
  local instruction, method = reading.code[pc], method_at(reading, pc, register)
  local inner, last = lookup_at(reading, pc, register, use)
  local position = instructions.is_call(instruction) and instructions.argument_in(instruction, register)
  if method then
    use.methods = use.methods or {}
    use.methods[method], last = true, pc + 1
  elseif inner and last then
    follow(reading, last, reading.code[last].a, inner)
  elseif instruction.op == OP.MOV and instruction.d == register then
    follow(reading, pc, instruction.a, use)
  elseif instruction.op == OP.TSETS and instruction.b == register and instruction.a ~= register then
    field(use, constant(reading, instruction.c))
  elseif instruction.op == OP.LEN and instruction.d == register then
    use.length = true
  elseif position and callee_at(reading, pc) then
    append(use, "passed", { callee = callee_at(reading, pc), position = position })
  elseif position or instructions.reads(instruction, register) then
    use.whole = true
  else
    return pc
  end
  return last or pc, true
end

---Follows the value that a register holds after the instruction at `start`, along every path until it is overwritten.
---Where a closure may share the register, the value must be a temporary: an argument, or overwritten at once.
function follow(reading, start, register, use)
  local code, pending, seen = reading.code, { start + 1 }, {}
  local must_be_temporary = reading.shares_locals and start > 0
  reading.steps = reading.steps - 1
  use.whole = use.whole or reading.steps < 0
  while #pending > 0 and not use.whole do
    local pc = table.remove(pending)
    if code[pc] and not seen[pc] then
      seen[pc] = true
      local last, used = note_use(reading, pc, register, use)
      local gone = instructions.overwrites(code[last], register)
      if must_be_temporary and gone and used then
        must_be_temporary = pc > start + 1 and not instructions.is_call(code[last])
      end
      if not gone then
        pending[#pending + 1] = last + 1
        pending[#pending + 1] = code[last].target or nil
      end
    end
  end
  use.whole = use.whole or must_be_temporary
end

local function follow_load(reading, pc, register, use)
  reading.steps = MOST_STEPS
  follow(reading, pc, register, use)
end

local read

---A nested prototype's upvalue is the variable of that name in the function, unless a local hides it; taking it for
---the variable all the same only adds uses. Where a name is not unique, as in stripped code, all may be meant.
---@param reading dtlua.Reading
local function read_nested(reading, prototype)
  local upvalues, by_name = {}, {}
  for i = 1, util.funcinfo(prototype).upvalues do
    local name = util.funcuvname(prototype, i - 1) or ""
    local meant = reading.by_name[name] or { {} }
    if #meant > 1 then
      for _, use in ipairs(meant) do
        use.whole, use.assigned = true, true
      end
    end
    upvalues[i], by_name[name] = meant[1], meant
  end
  read { fn = prototype, uses = reading.uses, upvalues = upvalues, parameters = {}, by_name = by_name, nested = true }
end

local function read_instruction(reading, pc)
  local instruction, uses = reading.code[pc], reading.uses
  local op = instruction.op
  if op == OP.UGET then
    follow_load(reading, pc, instruction.a, reading.upvalues[instruction.d + 1])
  elseif instruction.writes_upvalue then
    reading.upvalues[instruction.writes_upvalue + 1].assigned = true
  elseif op == OP.GGET then
    follow_load(reading, pc, instruction.a, field(uses.globals, constant(reading, instruction.d)))
  elseif op == OP.GSET then
    field(uses.globals, constant(reading, instruction.d)).assigned = true
  elseif op == OP.FNEW then
    read_nested(reading, constant(reading, instruction.d))
  elseif op == OP.ISEQV or op == OP.ISNEV then
    uses.compares = true
  elseif op == OP.TGETS and pc > 1 and method_at(reading, pc - 1, instruction.b) then
    uses.methods[constant(reading, instruction.c)] = true
  end
  for i, use in ipairs(reading.parameters) do
    use.assigned = use.assigned or instruction.writes == i - 1 or instructions.overwrites(instruction, i - 1)
  end
end

function read(reading)
  reading.code = instructions.decode(reading.fn)
  for _, instruction in ipairs(reading.code) do
    reading.shares_locals = reading.shares_locals
      or instruction.op == OP.FNEW and util.funcinfo(constant(reading, instruction.d)).upvalues > 0
  end
  for pc = 1, #reading.code do
    read_instruction(reading, pc)
  end
  for i, use in ipairs(reading.parameters) do
    follow_load(reading, 0, i - 1, use)
  end
end

local known = setmetatable({}, { __mode = "k" }) -- by prototype

---@param fn function written in Lua
---@param info table its jit.util.funcinfo
---@return dtlua.Uses
function bytecode.uses(fn, info)
  local prototype = info.proto or fn
  if not known[prototype] then
    local uses, by_name = { upvalues = {}, parameters = {}, globals = {}, methods = {} }, {}
    local function declare(list, name)
      by_name[name], list[#list + 1] = by_name[name] or {}, {}
      table.insert(by_name[name], list[#list])
    end
    for i = 1, info.upvalues do
      declare(uses.upvalues, util.funcuvname(fn, i - 1))
    end
    for i = 1, info.params do
      declare(uses.parameters, debug.getlocal(fn, i) or "")
    end
    local original = loadstring(string.dump(fn)) -- the JIT compiler overwrites the jumps of hot loops
    read { fn = original, uses = uses, upvalues = uses.upvalues, parameters = uses.parameters, by_name = by_name }
    known[prototype] = uses
  end
  return known[prototype]
end

return bytecode
