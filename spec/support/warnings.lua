-- Collects what the library writes to io.stderr.

---Calls `fn`, and gives that text.
---@param fn function
---@return string
return function(fn)
  local real, parts = io.stderr, {}
  rawset(io, "stderr", { write = function(_, ...) table.insert(parts, table.concat { ... }) end })
  local ok, problem = pcall(fn)
  rawset(io, "stderr", real)
  assert(ok, problem)
  return table.concat(parts)
end
