-- The manual's examples run and do what it shows, and its links lead somewhere. spec/support/manual.lua says how a page
-- shows a result or an error.

local job = require "spec.support.job"
local manual = require "spec.support.manual"

local function read(page)
  return job.read_file(job.root .. "/" .. page)
end

-- Runs the Lua of several texts, by name, in one job. Gives a list of faults for each name, and the job's result.
local function run(texts)
  local args, claims, faults = {}, {}, {}
  for name, text in pairs(texts) do
    local ok, script, claimed = pcall(manual.script, text)
    faults[name] = {not ok and script or nil}
    if ok and script then
      local folder = job.temp_dir()
      job.write_file(folder .. "/script.lua", script)
      claims[name], args[#args + 1], args[#args + 2] = claimed, name, folder
    end
  end
  local result = job.run {ranks = 4, script = job.root .. "/spec/support/manual_job.lua", args = args, timeout = 300}
  for name, claimed in pairs(claims) do
    local output = (result.stdout .. "@@page "):match("@@page " .. name:gsub("%p", "%%%0") .. "\n(.-)@@page ") or ""
    faults[name] = output:match "@@passed\n$" and manual.false_claims(claimed, output)
      or {output:match "@@failed (.*)" or "the job ended early:\n" .. result.stderr}
  end
  return faults, result
end

describe("the manual", function()
  local texts, faults, result = {}, nil, nil
  for _, page in ipairs(manual.pages()) do
    texts[page] = read(page)
  end
  lazy_setup(function() faults, result = run(texts) end)

  for page in pairs(texts) do
    it("has Lua blocks that run in order on 4 ranks, and do what it shows: " .. page, function()
      assert.equal("", table.concat(faults[page], "\n"))
    end)
  end

  it("has examples that leave no error or warning on any rank", function()
    assert.matches("@@page README.md", result.stdout, 1, true)
    assert.same({0, ""}, {result.status, (result.stderr:gsub("dtlua: ranks [^\n]* share a GPU[^\n]*\n", ""))})
  end)

  it("would fail for a block that is broken, untrue or hidden #cpu", function()
    local function fenced(code) return "```lua\n" .. code .. "\n```\n" end
    local cases = {
      [".md:2: the page never makes"] = fenced "dt.ones({2}, {mesh = mesh})",
      ["line 2 prints:\n1"] = fenced "dt.print(1) -- 12",
      ["line 1 prints:\n1\n2"] = fenced "dt.print(1) -- 1, as it should\ndt.print(2)" .. "\n```text\n1\n```",
      ["gives: no error"] = fenced "dt.ones {2} -- error: shape",
      ["this line gives: other"] = fenced "error('other', 0) -- error: shape",
      ["in a list"] = "- Item\n  ```lua\n  error 'in a list'\n  ```",
      ["label the block"] = "```\nerror()\n```",
      ["put Lua in a fenced block"] = "    local x = error()",
    }
    local named, expected = {}, {}
    for message, text in pairs(cases) do
      local name = #expected .. ".md"
      named[name], expected[#expected + 1] = text, {name, message}
    end
    local found = run(named)
    for _, case in ipairs(expected) do
      assert.matches(case[2], table.concat(found[case[1]], "\n"), 1, true)
    end
  end)

  it("shows a REPL session as it goes", function()
    local input, shown = {}, {}
    for line in read("docs/repl.md"):match("%$ bin/dtlua %-n 4\n(.-\n)\n"):gmatch "    ([^\n]*\n)" do
      local typed = line:match "^dt%[4%]> (.*)"
      table.insert(typed and input or shown, typed or line)
    end
    local session = job.shell(job.command {ranks = 4} .. " 2>&1", {stdin = table.concat(input)})
    assert.equal(table.concat(shown), (session.stdout:gsub("dtlua: ranks [^\n]* share a GPU[^\n]*\n", "")))
  end)

  it("links only to files and headings that exist", function()
    local broken = {}
    for page, text in pairs(texts) do
      local prose = text:gsub("```.-```", ""):gsub("`[^`\n]*`", "")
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
