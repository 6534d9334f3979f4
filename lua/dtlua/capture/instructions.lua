-- LuaJIT's bytecode: what an instruction does with registers, and where it may go next. See lj_bc.h in LuaJIT.

local bit = require "bit"
local util = require "jit.util"

local band, rshift = bit.band, bit.rshift
local DESTINATION, REGISTER, UPVALUE, JUMP = 1, 3, 5, 13 -- modes of an operand

local instructions = {}

---@class dtlua.Code
---@field [integer] table an instruction, with its operands and the `target` of a jump
---@field is_target table<integer, boolean>

---@param fn any a function or a prototype
---@return dtlua.Code
function instructions.decode(fn)
  local code = { is_target = {} }
  for pc = 1, math.huge do
    local word, modes = util.funcbc(fn, pc)
    if not (word and modes) then
      break
    end
    local a_mode, b_mode, c_mode = band(modes, 7), band(rshift(modes, 3), 15), band(rshift(modes, 7), 15)
    local a, b, c, d = band(rshift(word, 8), 255), rshift(word, 24), band(rshift(word, 16), 255), rshift(word, 16)
    local target = c_mode == JUMP and pc + 1 + d - 0x8000
    code[pc] = {
      op = band(word, 255), a = a, b = b, c = c, d = d, target = target, writes = a_mode == DESTINATION and a,
      writes_upvalue = a_mode == UPVALUE and a, reads_a = a_mode == REGISTER and a,
      reads_b = b_mode == REGISTER and b, reads_c = c_mode == REGISTER and (b_mode ~= 0 and c or d),
    }
    code.is_target[target or 0] = true
  end
  return code
end

-- Opcodes differ between builds, and jit.vmdef is not always installed, so they are taken from samples. Each sample
-- gives a run of neighbours.
local OP = {}
for _, sample in ipairs {
  { "return up", 1, "UGET" }, { "return g", 1, "GGET", "GSET", "TGETV", "TGETS", "TGETB" }, { "t.x = k", 1, "TSETS" },
  { "t = k", 1, "MOV" }, { "return #t", 1, "LEN" }, { "return t .. k", 3, "CAT" },
  { "return function() end", 1, "FNEW" }, { "return t == k", 1, "ISEQV", "ISNEV" }, { "local a, b", 1, "KNIL" },
  { "return t == nil", 1, "ISEQP", "ISNEP", "ISTC", "ISFC", "IST", "ISF" },
  { "t(k())", 4, "CALLM", "CALL", "CALLMT", "CALLT", "ITERC", "ITERN" },
  { "return 1, ...", 3, "RETM", "RET", "RET0", "RET1" },
} do
  local code = instructions.decode(assert(loadstring("local up; return function(t, k, ...) " .. sample[1] .. " end"))())
  for i = 3, #sample do
    OP[sample[i]] = code[sample[2]].op + i - 3
  end
end
instructions.OP = OP

local GAP = instructions.decode(function(f) f(f) end)[2].a - 2 -- registers between a callee and its arguments

---@param instruction table
---@return boolean
function instructions.is_call(instruction)
  return instruction.op >= OP.CALLM and instruction.op <= OP.CALLT
end

---Which of a call's arguments a register holds, from 1.
---@param call table
---@param register integer
---@return integer?
function instructions.argument_in(call, register)
  local position = register - call.a - GAP
  local count = (call.op == OP.CALL or call.op == OP.CALLT) and call.c - 1 or call.c
  return position >= 1 and position <= count and position or nil
end

---Whether an instruction may do more with a register's value than to test it for nil or false.
---@param instruction table
---@param register integer
---@return boolean
function instructions.reads(instruction, register)
  local op, a = instruction.op, instruction.a
  if op == OP.IST or op == OP.ISF or op == OP.ISEQP or op == OP.ISNEP then
    return false
  elseif op == OP.CAT then
    return register >= instruction.b and register <= instruction.c
  elseif op == OP.ITERC or op == OP.ITERN then
    return register >= a - 3 and register < a
  elseif op >= OP.RETM and op <= OP.RET1 then
    return register >= a and register < a + instruction.d - (op == OP.RETM and 0 or 1)
  end
  return instruction.reads_a == register or instruction.reads_b == register or instruction.reads_c == register
    or instructions.is_call(instruction) and a == register
end

---Whether a register has surely lost its value after an instruction.
---@param instruction table
---@param register integer
---@return boolean
function instructions.overwrites(instruction, register)
  local op = instruction.op
  return instruction.writes == register and op ~= OP.ISTC and op ~= OP.ISFC
    or instructions.is_call(instruction) and register >= instruction.a
    or op == OP.KNIL and register >= instruction.a and register <= instruction.d
end

return instructions
