-- The script's functions that the tape holds. C never calls Lua, so it knows them by number.

local C = require("dtlua.base.native").C

local callbacks = {}

---@type table<integer, fun(state: any)>
local held = {}
local issued = 0

---Lets go of the functions, and with them their upvalues, whose nodes have died.
function callbacks.drop_dead()
  repeat
    local number = C.dt_next_dropped_callback()
    held[number] = nil
  until number == 0
end

---@param fn fun(state: any) gets the dt_backward_state of the pass that asks for it
---@return integer number
function callbacks.add(fn)
  callbacks.drop_dead()
  issued = issued + 1
  held[issued] = fn
  return issued
end

---@param state any a dt_backward_state
function callbacks.run(state)
  held[state.callback](state)
end

return callbacks
