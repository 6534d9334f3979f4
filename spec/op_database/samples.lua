-- Reads what record.py has recorded from PyTorch's op database.
--
-- A sample has:
--   op           PyTorch's name for it. An entry, such as "max.binary", is one way to use an op.
--   inputs       its tensors, as in spec/support/arrays.lua
--   parameters   {name, "required"|"given"|"default", value} for each one that Python takes by position
--   options      the arguments that Python takes only by name
--   results      arrays and numbers. An array's `noise` is how far PyTorch is from its own answer in float64.
--   leaves       the positions of the inputs that have `gradients`, with the weights of gradient_case.lua
--   random, unset   whether the results were drawn, or have no values; only their types are recorded
--   roles        {role = "kept"|"reduced", dims = a dim or false for each input}: what needs no gathering
-- In a value, {input = n} stands for a tensor, {range = {lo, hi, step}} for a slice, and `samples.NONE` for None.

local op_sweep = require "spec.support.op_sweep"

jit.off(true, true)

local samples = {NONE = {}}

local WORDS = {null = samples.NONE, NaN = 0 / 0, Infinity = math.huge}

function WORDS.Array(dtype, shape, text, noise)
  local values = {}
  for number in text:gmatch "%S+" do values[#values + 1] = op_sweep.parse_number(number) end
  return {dtype = dtype, shape = shape, values = values, noise = noise}
end

function WORDS.Input(position) return {input = position} end
function WORDS.Range(...) return {range = {...}} end

local LISTS = {"inputs", "parameters", "options", "results", "leaves", "gradients", "roles"}

-- The entries of a gzipped recording, in order, each as {name=, op=, lines=}.
function samples.entries(path)
  local pipe, entries = assert(io.popen(("gzip -dc '%s'"):format(path:gsub("'", [['\'']])))), {}
  for line in pipe:lines() do
    local name, op = line:match '^([^\t]*)\t{%["op"%]="(.-)"'
    if #entries == 0 or entries[#entries].name ~= name then
      entries[#entries + 1] = {name = name, op = op, lines = {}}
    end
    table.insert(entries[#entries].lines, line:sub(#name + 2))
  end
  pipe:close()
  assert(#entries > 0, path .. " holds no samples")
  return entries
end

-- The entries that the repository holds, with a few samples each.
function samples.recorded()
  return samples.entries(debug.getinfo(1, "S").source:match "^@(.*)/" .. "/../fixtures/op_database.txt.gz")
end

local function text_of(value, sample)
  if value == samples.NONE then return "None" end
  if type(value) ~= "table" then return tostring(value) end
  local input = sample.inputs[value.input]
  if input then return ("%s[%s]"):format(input.dtype, table.concat(input.shape, ",")) end
  local words = {}
  for i, item in ipairs(value.range or value) do words[i] = text_of(item, sample) end
  return value.range and table.concat(words, ":") or "{" .. table.concat(words, ", ") .. "}"
end

local function call_text(entry, sample)
  local words, options = {}, {}
  for _, parameter in ipairs(sample.parameters) do
    local name, kind, value = unpack(parameter)
    if kind ~= "default" then words[#words + 1] = (kind == "given" and name .. "=" or "") .. text_of(value, sample) end
  end
  for name, value in pairs(sample.options) do options[#options + 1] = name .. "=" .. text_of(value, sample) end
  table.sort(options)
  for _, option in ipairs(options) do words[#words + 1] = option end
  return ("%s(%s)"):format(entry.name, table.concat(words, ", "))
end

-- An entry's samples. Each also gets a `name`, which spells out its call.
function samples.of(entry)
  local list = {}
  for i, line in ipairs(entry.lines) do
    list[i] = setfenv(assert(loadstring("return " .. line)), WORDS)()
    for _, field in ipairs(LISTS) do list[i][field] = list[i][field] or {} end
    list[i].name = call_text(entry, list[i])
  end
  return list
end

return samples
