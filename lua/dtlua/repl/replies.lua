-- Puts the ranks' replies to a line into one text. What all say is said once; the rest is grouped by rank.

local terminal = require "dtlua.base.terminal"

---@class dtlua.repl.Reply
---@field results? (string|integer)[] a number is a rank whose text to take, for a tensor that this one has no part of
---@field failure? string
---@field cause? "own"|"communication"|"end" where the failure arose: in the code, in its waits, or in the last wait
---@field place? string where Ctrl-C stopped the code
---@field traffic {collectives: integer, bytes_sent: integer, bytes_received: integer}

local replies = {}

---"rank 1", or "ranks 0, 2-5".
local function name_ranks(ranks)
  local parts, first = {}, 1
  for last, rank in ipairs(ranks) do
    if ranks[last + 1] ~= rank + 1 then
      parts[#parts + 1] = last == first and rank or ranks[first] .. (last == first + 1 and ", " or "-") .. rank
      first = last + 1
    end
  end
  return (#ranks == 1 and "rank " or "ranks ") .. table.concat(parts, ", ")
end

---@param text_of fun(reply: dtlua.repl.Reply): string?
---@return {text: string, ranks: integer[]}[]
local function group(all, text_of)
  local groups, by_text = {}, {}
  for index, reply in ipairs(all) do
    local text = text_of(reply)
    if text then
      by_text[text] = by_text[text] or { text = text, ranks = {} }
      groups[#groups + 1] = #by_text[text].ranks == 0 and by_text[text] or nil
      table.insert(by_text[text].ranks, index - 1)
    end
  end
  return groups
end

local function join(groups, size, style)
  if #groups[1].ranks == size then return groups[1].text end
  local parts = {}
  for i, one in ipairs(groups) do
    local label = name_ranks(one.ranks) .. ":"
    local text = style and one.text:find "\n" and ("\n" .. one.text):gsub("\n", "\n  ") or " " .. one.text
    parts[i] = (style and terminal.paint(style, label) or label) .. text
  end
  return table.concat(parts, "\n")
end

---@param all dtlua.repl.Reply[]
---@return string lines
function replies.results(all)
  local groups = group(all, function(reply)
    local texts, tall = {}, false
    for i, result in ipairs(reply.results) do
      texts[i] = type(result) == "number" and all[result + 1].results[i] or result
      tall = tall or tostring(texts[i]):find "\n" ~= nil
    end
    return #texts > 0 and table.concat(texts, tall and "\n" or "\t") or nil
  end)
  return #groups > 0 and join(groups, #all, "36") .. "\n" or ""
end

---Such as "rank 0: 7; ranks 1, 2: 6".
---@param all table[] something of each rank's
---@param text_of fun(own: any): string?
---@return string
function replies.by_rank(all, text_of)
  local parts = {}
  for i, one in ipairs(group(all, text_of)) do
    parts[i] = name_ranks(one.ranks) .. ": " .. one.text
  end
  return table.concat(parts, "; ")
end

---A rank that fails makes those that wait for it fail too. Only the first cause is of interest.
---@param all dtlua.repl.Reply[]
---@return string?
function replies.failure(all)
  for _, cause in ipairs { "own", "communication", "end" } do
    local groups = group(all, function(reply) return reply.cause == cause and reply.failure or nil end)
    if #groups > 0 then
      -- A diagnosis says itself where each rank was.
      return cause == "own" and join(groups, #all) or groups[1].text
    end
  end
end

---@param all dtlua.repl.Reply[]
---@return string
function replies.interruption(all)
  local groups = group(all, function(reply) return reply.place end)
  return "interrupted" .. (#groups > 0 and " at " .. groups[1].text or "")
end

local function size_text(bytes)
  for power, unit in ipairs { "bytes", "KiB", "MiB", "GiB" } do
    if bytes < 10 * 1024 ^ power or unit == "GiB" then
      return (power == 1 and "%d %s" or "%.1f %s"):format(bytes / 1024 ^ (power - 1), unit)
    end
  end
end

---@param all dtlua.repl.Reply[]
---@return string lines
function replies.traffic(all)
  local groups = group(all, function(reply)
    local traffic = reply.traffic
    return traffic.collectives == 0 and "no communication" or ("%d collective%s, %s sent, %s received"):format(
      traffic.collectives, traffic.collectives == 1 and "" or "s", size_text(traffic.bytes_sent),
      size_text(traffic.bytes_received))
  end)
  local each = #groups == 1 and #all > 1 and all[1].traffic.collectives > 0
  return (each and "each rank: " or "") .. join(groups, #all, "36") .. "\n"
end

return replies
