-- Runs the benchmark's commands.

local shell = {}

---The top of the source tree, with a final slash unless it is the current folder.
shell.root = debug.getinfo(1, "S").source:match("^@(.*)bench/[^/]*$") or "../"

function shell.quote(text)
  return "'" .. tostring(text):gsub("'", [['\'']]) .. "'"
end

---A file of the source tree, as a word of a command.
function shell.file(path)
  return shell.quote(shell.root .. path)
end

---What the command of these words printed, or nil if it failed.
function shell.output(...)
  local pipe = assert(io.popen(table.concat({...}, " ") .. " </dev/null && echo done"))
  local text = pipe:read("*a")
  pipe:close()
  return text:match("^(.-)\n?done\n$")
end

return shell
