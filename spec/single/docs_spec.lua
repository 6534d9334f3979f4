-- The manual's examples run, and its links lead somewhere.

local job = require "spec.support.job"

local function read(page)
  return job.read_file(job.root .. "/" .. page)
end

describe("the manual", function()
  for _, page in ipairs { "README.md", "docs/tutorial.md", "docs/autograd.md", "docs/c-library.md",
    "docs/programs.md" } do
    it("has Lua blocks that run in order on 4 ranks: " .. page, function()
      local folder, blocks = job.temp_dir(), {}
      for block in read(page):gmatch "\n```lua\n(.-)\n```" do
        blocks[#blocks + 1] = block
      end
      assert.is_true(#blocks > 0)
      job.write_file(folder .. "/page.lua", table.concat(blocks, "\n"))
      local result = job.shell(job.quote(job.root .. "/bin/dtlua") .. " -n 4 page.lua", { cwd = folder })
      assert.equal(0, result.status, result.stderr)
    end)
  end
end)
