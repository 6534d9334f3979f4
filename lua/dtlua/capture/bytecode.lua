-- How a function uses its upvalues, globals and parameters, read from its bytecode.
--
-- `state.model(x)` compiles to a load of `state` and then a lookup that overwrites the same register, so only the field
-- "model" matters. A value that goes anywhere else, such as into a local or a call, may be used in every way.

local bit = require "bit"
local util = require "jit.util"

local band, rshift = bit.band, bit.rshift

---@class dtlua.Use
---@field whole? boolean anything may be read or written, so the rest does not matter
---@field fields? table<string|integer, dtlua.Use> by constant key
---@field methods? table<string, boolean> the names in `value:name()`
---@field keyed? {upvalue: integer?, parameter: integer?, use: dtlua.Use}[] for `value[variable]`
---@field assigned? boolean whether the variable itself is given another value

---@class dtlua.Uses
---@field upvalues dtlua.Use[]
---@field parameters dtlua.Use[]
---@field globals dtlua.Use

local bytecode = { WHOLE = { whole = true } }

---The instructions of a function or a prototype, with their operands; see lj_bc.h in LuaJIT.
local function decode(fn)
  local code = {}
  for pc = 1, math.huge do
    local word, modes = util.funcbc(fn, pc)
    if not (word and modes) then
      break
    end
    code[pc] = {
      op = band(word, 255), a = band(rshift(word, 8), 255), b = rshift(word, 24), c = band(rshift(word, 16), 255),
      d = rshift(word, 16), a_mode = band(modes, 7), b_mode = band(rshift(modes, 3), 15),
      c_mode = band(rshift(modes, 7), 15),
    }
  end
  return code
end

-- Opcodes differ between builds, and jit.vmdef is not always installed, so they are taken from samples.
local function opcode(body, pc)
  return decode(assert(loadstring("local up; return function(t, k) " .. body .. " end"))())[pc].op
end
local UGET, GGET, GSET = opcode("return up", 1), opcode("return g", 1), opcode("g = t", 1)
local TGETS, TGETB, TGETV = opcode("return t.x", 1), opcode("return t[1]", 1), opcode("return t[k]", 1)
local TSETS, MOV, RET1 = opcode("t.x = k", 1), opcode("t = k", 1), opcode("return t", 1)
local FNEW = opcode("return function() end", 1)
local DESTINATION, BASE, REGISTER, UPVALUE = 1, 2, 3, 5 -- modes of an operand

local function field(use, key)
  use.fields = use.fields or {}
  use.fields[key] = use.fields[key] or {}
  return use.fields[key]
end

---One function or prototype that is being read.
---@class dtlua.Reading
---@field fn any
---@field code? table[]
---@field globals dtlua.Use
---@field upvalues dtlua.Use[]
---@field parameters dtlua.Use[] none for a nested prototype, whose callers give up their arguments whole
---@field by_name table<string, dtlua.Use[]> those upvalues and parameters
---@field nested? boolean

local function constant(reading, index)
  return util.funck(reading.fn, -index - 1)
end

---The method's name, if the instructions at `pc` start `value:name(` for the value in a register.
local function method_at(reading, pc, register)
  local move, get = reading.code[pc], reading.code[pc + 1]
  if move.op == MOV and move.d == register and get.op == TGETS and get.b == register
    and (move.a == get.a + 1 or move.a == get.a + 2) then
    return constant(reading, get.c)
  end
end

local function add_method(use, name)
  use.methods = use.methods or {}
  use.methods[name] = true
end

---If the instructions at `pc` index the value in a register, gives the use of what they get, and the place of the last.
local function lookup_at(reading, pc, register, use)
  local first, second = reading.code[pc], reading.code[pc + 1]
  if (first.op == TGETS or first.op == TGETB) and first.b == register then
    return field(use, first.op == TGETS and constant(reading, first.c) or first.c), pc
  end
  local keyed
  if first.op == TGETV and first.b == register and reading.parameters[first.c + 1] then
    keyed = { parameter = first.c + 1, use = {} }
  elseif first.op == UGET and second.op == TGETV and second.b == register and second.c == first.a
    and first.a ~= register and not reading.nested then
    keyed, pc = { upvalue = first.d + 1, use = {} }, pc + 1
  else
    return nil
  end
  use.keyed = use.keyed or {}
  table.insert(use.keyed, keyed)
  return keyed.use, pc
end

---Follows the value that the instruction at `pc` has put in a register, for as long as lookups overwrite it.
local function follow(reading, pc, use)
  local register = reading.code[pc].a
  while true do
    local method = method_at(reading, pc + 1, register)
    if method and reading.code[pc + 2].a == register then
      return add_method(use, method)
    end
    local inner, last = lookup_at(reading, pc + 1, register, use)
    if not inner or reading.code[last].a ~= register then
      use.whole = true
      return
    end
    use, pc = inner, last
  end
end

local function reads(instruction, register)
  local has_b = instruction.b_mode ~= 0
  return (instruction.a_mode == REGISTER or instruction.op == RET1) and instruction.a == register
    or instruction.b_mode == REGISTER and instruction.b == register
    or instruction.c_mode == REGISTER and (has_b and instruction.c or instruction.d) == register
end

---A parameter stays in its register, so every instruction that names the register counts.
local function follow_parameter(reading, register, use)
  local pc = 1
  while reading.code[pc] do
    local instruction, method = reading.code[pc], method_at(reading, pc, register)
    local inner, last = lookup_at(reading, pc, register, use)
    if method then
      add_method(use, method)
      pc = pc + 1
    elseif inner and last then
      follow(reading, last, inner)
      pc = last
    elseif instruction.op == TSETS and instruction.b == register and instruction.a ~= register then
      field(use, constant(reading, instruction.c))
    elseif reads(instruction, register) then
      use.whole = true
    end
    local latest = reading.code[pc]
    use.assigned = use.assigned or (latest.a_mode == DESTINATION or latest.a_mode == BASE) and latest.a == register
    pc = pc + 1
  end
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
  read { fn = prototype, globals = reading.globals, upvalues = upvalues, parameters = {}, by_name = by_name,
    nested = true }
end

function read(reading)
  reading.code = decode(reading.fn)
  for pc, instruction in ipairs(reading.code) do
    if instruction.op == UGET then
      follow(reading, pc, reading.upvalues[instruction.d + 1])
    elseif instruction.a_mode == UPVALUE then
      reading.upvalues[instruction.a + 1].assigned = true
    elseif instruction.op == GGET then
      follow(reading, pc, field(reading.globals, constant(reading, instruction.d)))
    elseif instruction.op == GSET then
      field(reading.globals, constant(reading, instruction.d))
    elseif instruction.op == FNEW then
      read_nested(reading, constant(reading, instruction.d))
    end
  end
  for i, use in ipairs(reading.parameters) do
    follow_parameter(reading, i - 1, use)
  end
end

local known = setmetatable({}, { __mode = "k" }) -- by prototype

---@param fn function written in Lua
---@param info table its jit.util.funcinfo
---@return dtlua.Uses
function bytecode.uses(fn, info)
  local prototype = info.proto or fn
  if not known[prototype] then
    local uses, by_name = { upvalues = {}, parameters = {}, globals = {} }, {}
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
    read { fn = fn, globals = uses.globals, upvalues = uses.upvalues, parameters = uses.parameters, by_name = by_name }
    known[prototype] = uses
  end
  return known[prototype]
end

return bytecode
