-- Writes into a folder the files from which editors and the type checker know the ops. `make reference` runs this.

for family, text in pairs(require("dtlua.ops.annotate").files()) do
  local file = assert(io.open(("%s/%s.lua"):format(arg[1], family), "w"))
  assert(file:write(text))
  assert(file:close())
end
