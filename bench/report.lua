-- Turns the benchmark's samples into figures, and those into a Markdown table or JSON.

local report = {}

local function median(list)
  local sorted = {unpack(list)}
  table.sort(sorted)
  return (sorted[math.floor((#sorted + 1) / 2)] + sorted[math.ceil((#sorted + 1) / 2)]) / 2
end

local function spread(values)
  return {median = median(values), fastest = math.min(unpack(values)), slowest = math.max(unpack(values))}
end

-- `rounds` holds a list of samples per round. Each round counts once, by its median.
local function summarize(rounds, scale)
  if not rounds then return nil end
  local medians = {}
  for i, samples in ipairs(rounds) do medians[i] = median(samples) * (scale or 1) end
  local summary = spread(medians)
  summary.rounds = medians
  return summary
end

local function own_figure(row, samples)
  return summarize(samples[row.system or "dtlua"][row.work])
end

local function peer_figure(row, samples, ours)
  if not row.limit then return summarize((samples[row.peer] or {})[row.peer_work or row.work], row.peer_scale) end
  local rounds = {}
  for round in ipairs(ours and ours.rounds or {}) do rounds[round] = {row.limit} end
  return summarize(rounds[1] and rounds)
end

-- A floor, a bandwidth and dtlua itself are things to compare with, but not what a user would run in dtlua's place.
local function is_rival(row)
  return row.peer ~= "Floor" and not row.peer_bytes and not row.peer:find "^dtlua"
end

local function add_comparison(result, row, samples)
  local ours = own_figure(row, samples)
  local theirs = peer_figure(row, samples, ours)
  result.peer, result.target = row.label or row.peer, row.target
  result["peer_" .. result.unit] = theirs
  result.peer_bytes_per_second = theirs and row.peer_bytes and row.peer_bytes / theirs.median
  if not (ours and theirs) then return end
  result.ratio = theirs.median / ours.median
  result.round_ratios = {}
  for round = 1, math.min(#ours.rounds, #theirs.rounds) do
    result.round_ratios[round] = theirs.rounds[round] / ours.rounds[round]
  end
  if row.target then result.target_met = result.ratio >= row.target end
end

-- `samples[system][work]` is a list of rounds, unless that job has failed or is yet to run. A work none of whose peers
-- was chosen gets one row, with only dtlua's figures. Of a work's rivals, that with the least ratio is marked
-- `strongest`.
function report.results(rows, samples)
  local results, shown, strongest = {}, {}, {}
  for _, row in ipairs(rows) do shown[row.name] = shown[row.name] or samples[row.peer] ~= nil end
  for _, row in ipairs(rows) do
    if samples[row.peer] or not shown[row.name] then
      local result, best = {name = row.name, unit = row.unit or "seconds"}, strongest[row.name]
      result["dtlua_" .. result.unit] = own_figure(row, samples)
      if samples[row.peer] then add_comparison(result, row, samples) end
      if result.ratio and is_rival(row) and not (best and best.ratio <= result.ratio) then
        strongest[row.name] = result
      end
      results[#results + 1], shown[row.name] = result, true
    end
  end
  for _, result in pairs(strongest) do result.strongest = true end
  return results
end

function report.strongest(results)
  local kept = {}
  for _, result in ipairs(results) do kept[#kept + 1] = result.strongest and result or nil end
  return kept
end

local function three_digits(value)
  return (value >= 100 and "%.0f" or value >= 10 and "%.1f" or "%.2f"):format(value)
end

-- Such as "1.25 us (1.21-1.40)": the median, then the least and the greatest of the rounds.
local function figure_text(figure, unit)
  if not figure then return "not measured" end
  if unit == "perplexity" then return ("%.3f"):format(figure.median) end
  local scale, symbol = 1e6, "us"
  if figure.median >= 1e-3 then scale, symbol = 1e3, "ms" end
  if unit == "bytes" then scale, symbol = 2 ^ -20, "MiB" end
  return ("%s %s (%s-%s)"):format(
    three_digits(figure.median * scale), symbol,
    three_digits(figure.fastest * scale), three_digits(figure.slowest * scale))
end

local function cells_of(result)
  local cells = {result.name, figure_text(result["dtlua_" .. result.unit], result.unit)}
  if not result.peer then return cells end
  local rate = result.peer_bytes_per_second
  cells[3] = result.peer .. (rate and (" at %s GB/s"):format(three_digits(rate / 1e9)) or "")
  cells[4] = figure_text(result["peer_" .. result.unit], result.unit)
  if not result.ratio then return cells end
  local ratios = spread(result.round_ratios)
  cells[5] = ("%sx (%s-%s)"):format(
    three_digits(result.ratio), three_digits(ratios.fastest), three_digits(ratios.slowest))
  cells[6] = result.target and ("%.3gx, %s"):format(result.target, result.target_met and "met" or "MISSED") or ""
  return cells
end

function report.table(results)
  local headings = {"Work", "dtlua", "Peer", "Peer's figure", "Ratio", "Target"}
  local grid, rule = {headings}, {}
  for i, result in ipairs(results) do
    grid[i + 1] = cells_of(result)
    for column, cell in ipairs(grid[i + 1]) do
      rule[column] = ("-"):rep(math.max(#cell, #(rule[column] or headings[column])))
    end
  end
  table.insert(grid, 2, rule)

  local lines = {}
  for i, cells in ipairs(grid) do
    local padded = {}
    for column, dashes in ipairs(rule) do padded[column] = ("%-" .. #dashes .. "s"):format(cells[column] or "") end
    lines[i] = "| " .. table.concat(padded, " | ") .. " |"
  end
  return table.concat(lines, "\n")
end

local function target_lines(section, samples)
  local verdict, lines = "met", {}
  for i, row in ipairs(section.target_rows) do
    local result = {unit = row.unit or "seconds"}
    add_comparison(result, row, samples)
    local outcome = result.target_met and "met" or result.target_met == false and "MISSED" or ""
    if row.target and not result.target_met and verdict ~= "MISSED" then
      verdict = result.ratio and "MISSED" or "NOT MEASURED"
    end
    lines[i] = ("  %6s  %-11s  %-6s  %s, beside %s"):format(result.ratio and three_digits(result.ratio) .. "x" or "-",
      row.target and ("needs %.3gx"):format(row.target) or "", outcome, row.name, result.peer)
  end
  return ("%s: %s\n%s"):format(section.name, verdict, table.concat(lines, "\n"))
end

---For each section that has `target_rows`, whether they all met their targets, and each one's ratio.
function report.targets(sections, samples)
  local texts = {}
  for _, section in ipairs(sections) do
    if section.target_rows then texts[#texts + 1] = target_lines(section, samples) end
  end
  return table.concat(texts, "\n")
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
