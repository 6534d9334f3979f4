-- Finds the compiled parts that belong with these Lua files, in a checkout or in an installed tree.
--
--                       checkout      installed
--   the launcher        bin/          bin/
--   the Lua files       lua/dtlua/    share/lua/5.1/dtlua/
--   the compiled parts  build/        lib/lua/5.1/dtlua/

local modules = debug.getinfo(1, "S").source:match "^@(.-)dtlua/base/tree%.lua$" or ""
local prefix = modules:match "^(.-)share/lua/5%.1/$"

local tree = { is_installed = prefix ~= nil }

local folders = prefix and { prefix .. "lib/lua/5.1/dtlua/", prefix .. "lib64/lua/5.1/dtlua/" }
  or { (modules:match "^(.*/)lua/$" or modules .. "../") .. "build/" }

---@param name string
---@return string? path
function tree.find(name)
  for _, folder in ipairs(folders) do
    local file = io.open(folder .. name)
    if file then
      file:close()
      return folder .. name
    end
  end
end

return tree
