-- The manual's examples run, and its links lead somewhere.

local job = require "spec.support.job"

local function read(page)
  return job.read_file(job.root .. "/" .. page)
end

describe("the manual", function()
  for page in ("README.md docs/tutorial.md docs/autograd.md docs/programs.md docs/c-library.md"):gmatch "%S+" do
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

  it("links only to files and headings that exist", function()
    local broken = {}
    for page in job.shell("ls README.md docs/*.md", { cwd = job.root }).stdout:gmatch "%S+" do
      local prose = read(page):gsub("```.-```", ""):gsub("`[^`\n]*`", "")
      for path, anchor in prose:gmatch "%]%(([%w%./_-]*)#?([%w_-]*)%)" do
        local target = path == "" and page or (page:match "^.*/" or "") .. path
        local file = io.open(job.root .. "/" .. target)
        local found = file ~= nil and anchor == ""
        for heading in (file and anchor ~= "" and "\n" .. file:read "*a" or ""):gmatch "\n#+ ([^\n]*)" do
          found = found or heading:lower():gsub("[^%w _-]", ""):gsub(" ", "-") == anchor
        end
        broken[#broken + 1] = not found and ("%s: %s#%s"):format(page, path, anchor) or nil
        assert(not file or file:close())
      end
    end
    assert.same({}, broken)
  end)
end)
