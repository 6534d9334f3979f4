-- The figures of a finished dry run, in the form that --json prints.

local bit = require "bit"
local ffi = require "ffi"
local dtypes = require "dtlua.base.dtypes"
local meshes = require "dtlua.layout.mesh"
local native = require "dtlua.base.native"

local C = native.C
local report = {}

---@class dtlua.plan.Rates
---@field flops number per second
---@field memory_bandwidth number bytes per second
---@field bandwidth number bytes per second into a rank
---@field latency number seconds per step of a collective

-- The calls that exist in order to move data.
local ASKING = {}
for op in ("redistribute full_tensor distribute_tensor gather to item tolist full"):gmatch "%S+" do
  ASKING[op] = true
end

local function largest(array, size)
  local most = 0
  for rank = 0, size - 1 do
    most = math.max(most, array[rank])
  end
  return most
end

local function axes_text(transfer, axes)
  local mesh, names = meshes.from_pointer(transfer.to_mesh) --[[@as dt.Mesh]], {}
  if transfer.from_mesh ~= transfer.to_mesh then
    return "between meshes"
  end
  for axis = 1, mesh.ndim do
    if bit.band(axes, 2 ^ (axis - 1)) ~= 0 then
      names[#names + 1] = mesh.names and mesh.names[axis] or tostring(axis - 1)
    end
  end
  return table.concat(names, ",")
end

---Collectives of one line, op, kind and axis share a row of the report, though their tensors and meshes differ.
local function row_for(rows, each, size)
  local key = table.concat({ each.line, each.op, each.kind, each.axis, tostring(each.implicit) }, "|")
  local tensor = ("%s%s %s to %s"):format(each.dtype, each.shape, each.from, each.to)
  if not rows[key] then
    local calls, bytes = ffi.new("double[?]", size), ffi.new("double[?]", size)
    rows[key] = { first = each, tensor = tensor, calls = calls, bytes = bytes }
    rows[#rows + 1] = rows[key]
  end
  rows[key].tensor = rows[key].tensor == tensor and tensor or "several"
  return rows[key]
end

local function describe(transfer)
  local op = ffi.string(transfer.call)
  return {
    line = ffi.string(transfer.line),
    op = op,
    kind = ffi.string(transfer.collective),
    axis = axes_text(transfer, transfer.axes),
    dtype = dtypes.names[transfer.dtype],
    shape = ffi.string(transfer.shape),
    from = ffi.string(transfer.from),
    to = ffi.string(transfer.to),
    implicit = transfer.implicit or not ASKING[op],
    count = transfer.joins_next and 0 or transfer.count,
  }
end

local operation = ffi.new "dt_dry_operation" --[[@as any]]

local function list_collectives(rates, ranks)
  local bytes, seconds = ffi.new("double[?]", #ranks), ffi.new("double[?]", #ranks)
  local list, rows = {}, {}
  for index = 0, C.dt_dry_count() - 1 do
    native.check(C.dt_dry_describe(index, operation), "plan")
    native.check(operation.collective ~= nil and C.dt_dry_price(index, rates, bytes, seconds) or 0, "plan")
    local most = operation.collective ~= nil and largest(bytes, #ranks) or 0
    if most > 0 then
      local each = describe(operation)
      local row, count = row_for(rows, each, #ranks), operation.count
      each.bytes, each.seconds = count * most, count * largest(seconds, #ranks)
      list[#list + 1] = each
      for rank = 0, #ranks - 1 do
        local own, calls = ranks[rank + 1], bytes[rank] > 0 and each.count or 0
        row.calls[rank], row.bytes[rank] = row.calls[rank] + calls, row.bytes[rank] + count * bytes[rank]
        own.bytes_received = own.bytes_received + count * bytes[rank]
        own.transfer_seconds = own.transfer_seconds + count * seconds[rank]
      end
    end
  end
  for _, row in ipairs(rows) do
    row.calls, row.bytes = largest(row.calls, #ranks), largest(row.bytes, #ranks)
  end
  return list, rows
end

-- Replicated work is worth a line from either of these, for each gather that causes it.
local LARGE_FLOPS, LARGE_BYTES = 1e8, 2 ^ 20

local function count_ranks(transfer)
  local mesh, count = meshes.from_pointer(transfer.to_mesh) --[[@as dt.Mesh]], 1
  for axis = 0, mesh.ndim - 1 do
    if bit.band(transfer.gathered_axes, 2 ^ axis) ~= 0 then count = count * mesh:size(axis) end
  end
  return count
end

---The gathers of one line, op, axis and mesh share an entry, which shows the tensor of the first.
local function list_replicated(rates)
  local count, list, by_key = C.dt_dry_count(), {}, {}
  local flops, bytes, seconds = ffi.new("double[?]", count), ffi.new("double[?]", count), ffi.new("double[?]", count)
  native.check(C.dt_dry_replication(rates, flops, bytes, seconds), "plan")
  for index = 0, count - 1 do
    native.check(bytes[index] > 0 and C.dt_dry_describe(index, operation) or 0, "plan")
    if bytes[index] > 0 and math.max(flops[index] / LARGE_FLOPS, bytes[index] / LARGE_BYTES) >= operation.count then
      local each = describe(operation)
      each.axis, each.ranks = axes_text(operation, operation.gathered_axes), count_ranks(operation)
      local key = table.concat({ each.line, each.op, each.axis, tostring(operation.to_mesh) }, "|")
      if not by_key[key] then
        each.kind, each.implicit, each.count, each.flops, each.seconds = nil, nil, 0, 0, 0
        by_key[key], list[#list + 1] = each, each
      end
      local entry = by_key[key]
      entry.count, entry.flops = entry.count + operation.count, entry.flops + flops[index]
      entry.seconds = entry.seconds + seconds[index]
    end
  end
  return list
end

---@return {line: string, what: string, count: integer}[]
function report.assumptions()
  local list = {}
  for index = 0, C.dt_dry_count() - 1 do
    native.check(C.dt_dry_describe(index, operation), "plan")
    if operation.is_assumption then
      local line, what = ffi.string(operation.line), ffi.string(operation.call)
      list[#list + 1] = { line = line, what = what, count = operation.count }
    end
  end
  return list
end

---@return string note a line that may explain why the script has failed
function report.note_on_failure()
  for _, assumption in ipairs(report.assumptions()) do
    if assumption.what:find "zeros" then
      return "A dry run has no data, so the values that the script read were zeros.\n"
    end
  end
  return ""
end

---@param rates dtlua.plan.Rates
---@return table figures
---@return table[] rows of collectives, for the report
function report.all(rates)
  local size, ranks, machine = C.dt_world_size(), {}, ffi.new("dt_rates", rates)
  local peaks, flops, seconds = ffi.new("double[?]", size), ffi.new("double[?]", size), ffi.new("double[?]", size)
  native.check(C.dt_dry_kernels(machine, peaks, flops, seconds), "plan")
  for i = 1, size do
    ranks[i] = {
      peak_bytes = peaks[i - 1],
      flops = flops[i - 1],
      compute_seconds = seconds[i - 1],
      bytes_received = 0,
      transfer_seconds = 0,
    }
  end
  local collectives, rows = list_collectives(machine, ranks)
  local figures = {
    world_size = size,
    rank = C.dt_rank(),
    collectives = collectives,
    replicated = list_replicated(machine),
    assumptions = report.assumptions(),
    rates = rates,
    ranks = ranks,
    peak_bytes = largest(peaks, size),
    bytes_received = 0,
    estimated_seconds = 0,
  }
  for _, rank in ipairs(ranks) do
    figures.bytes_received = math.max(figures.bytes_received, rank.bytes_received)
    figures.estimated_seconds = math.max(figures.estimated_seconds, rank.compute_seconds + rank.transfer_seconds)
  end
  return figures, rows
end

return report
