-- Turns the benchmark's samples into figures, and those into a Markdown table or JSON.

local report = {}

local function median(list)
  local sorted = {unpack(list)}
  table.sort(sorted)
  return (sorted[math.floor((#sorted + 1) / 2)] + sorted[math.ceil((#sorted + 1) / 2)]) / 2
end

-- `rounds` holds a list of samples per round. Each round counts once, by its median.
local function summarize(rounds)
  local medians = {}
  for i, samples in ipairs(rounds) do medians[i] = median(samples) end
  return {
    median = median(medians),
    fastest = math.min(unpack(medians)),
    slowest = math.max(unpack(medians)),
    rounds = medians,
  }
end

-- `samples[system][work]` is a list of rounds. A row whose peer did not run gets only dtlua's figures.
function report.results(rows, samples)
  local results = {}
  for _, row in ipairs(rows) do
    local result = {name = row.name, dtlua_seconds = summarize(samples.dtlua[row.work])}
    if samples[row.peer] then
      result.peer, result.target = row.peer, row.target
      result.peer_seconds = summarize(samples[row.peer][row.peer_work or row.work])
      result.ratio = result.peer_seconds.median / result.dtlua_seconds.median
      if row.target then result.target_met = result.ratio >= row.target end
    end
    if result.peer or #results == 0 or results[#results].name ~= row.name then
      results[#results + 1] = result
    end
  end
  return results
end

local function three_digits(value)
  return (value >= 100 and "%.0f" or value >= 10 and "%.1f" or "%.2f"):format(value)
end

-- Such as "1.25 us (1.21-1.40)": the median, then the fastest and slowest rounds.
local function time_text(seconds)
  local scale, unit = 1e6, "us"
  if seconds.median >= 1e-3 then scale, unit = 1e3, "ms" end
  return ("%s %s (%s-%s)"):format(
    three_digits(seconds.median * scale), unit,
    three_digits(seconds.fastest * scale), three_digits(seconds.slowest * scale))
end

local function cells_of(result)
  local cells = {result.name, time_text(result.dtlua_seconds)}
  if not result.peer then return cells end
  local verdict = result.target_met and "met" or "MISSED"
  cells[3] = result.peer
  cells[4] = time_text(result.peer_seconds)
  cells[5] = three_digits(result.ratio) .. "x"
  cells[6] = result.target and ("%gx, %s"):format(result.target, verdict) or ""
  return cells
end

function report.table(results)
  local headings = {"Work", "dtlua", "Peer", "Peer's time", "Ratio", "Target"}
  local grid, rule = {{unpack(headings, 1, #cells_of(results[1]))}}, {}
  for i, result in ipairs(results) do grid[i + 1] = cells_of(result) end
  for _, cells in ipairs(grid) do
    for column, cell in ipairs(cells) do
      if #cell > #(rule[column] or "") then rule[column] = ("-"):rep(#cell) end
    end
  end
  table.insert(grid, 2, rule)

  local lines = {}
  for i, cells in ipairs(grid) do
    local padded = {}
    for column, cell in ipairs(cells) do padded[column] = cell .. (" "):rep(#rule[column] - #cell) end
    lines[i] = "| " .. table.concat(padded, " | ") .. " |"
  end
  return table.concat(lines, "\n")
end

function report.json(value, indent)
  if type(value) == "string" then
    return '"' .. value:gsub('[%c"\\]', function(byte) return ("\\u%04x"):format(byte:byte()) end) .. '"'
  end
  if type(value) == "number" then return ("%.6g"):format(value) end
  if type(value) == "boolean" then return tostring(value) end

  indent = indent or "\n"
  local inner, items = indent .. "  ", {}
  for key, item in pairs(value) do
    if type(key) == "number" then
      items[key] = report.json(item, inner)
    else
      items[#items + 1] = report.json(key) .. ": " .. report.json(item, inner)
    end
  end
  if #value == 0 then table.sort(items) end
  local brackets = #value == 0 and "{%s}" or "[%s]"
  return brackets:format(inner .. table.concat(items, "," .. inner) .. indent)
end

return report
