-- Prints lua/dtlua/ops/annotations.lua, from which editors and the type checker know the ops.

io.write(require("dtlua.ops.generate").annotations())
