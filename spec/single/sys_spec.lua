-- The library's declarations of libc, beside a script's own.

local job = require "spec.support.job"

-- Each differs from the real signature in its result, so it shows whose declaration is in force.
local DECLARE = [[
  local ffi = require "ffi"
  ffi.cdef "bool getpid(void); bool dup(int); bool isatty(int); extern int stdout;"
]]
local LOAD = [[
  local sys = require "dtlua.base.sys"
  require "dtlua.repl.editor"
]]
local CHECK = [[
  print(type(ffi.C.isatty(-1)), type(ffi.C.dup(-1)), type(ffi.C.stdout))
  print(sys.isatty(-1), sys.dup(-1), type(sys.stdout), sys.getpid() == io.open("/proc/self/stat"):read "*n")
]]

describe("libc", function()
  it("may be declared by a script in its own way, before or after the library does #cpu", function()
    for _, source in ipairs {DECLARE .. LOAD .. CHECK, LOAD .. DECLARE .. CHECK} do
      local result = job.run {ranks = 1, script = job.write_file(job.temp_dir() .. "/script.lua", source)}
      assert.equal("boolean\tboolean\tnumber\n0\t-1\tcdata\ttrue\n", result.stdout, result.stderr)
    end
  end)
end)
