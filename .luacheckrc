std = "luajit"
self = false

files["spec/**/*_spec.lua"] = {std = "+busted"}
files["spec/support"] = {std = "+busted"}
files["lua/dtlua/ops/annotations"] = {ignore = {"212", "241"}} -- declarations, with no bodies

-- Some builds of LuaJIT miscompile it for files and FFI libraries, and then crash. Use debug.getmetatable.
files["lua"] = {not_globals = {"getmetatable"}}
