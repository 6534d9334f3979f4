-- Reads what a loader hands out, for its specs.

local batches = {}

--- The rest of the epoch: a list of batches, each a list of its tensors' values.
function batches.epoch(loader)
  local all, next_batch = {}, loader:batches()
  while true do
    local batch = {next_batch()}
    if #batch == 0 then return all end
    for i, tensor in ipairs(batch) do batch[i] = tensor:tolist() end
    all[#all + 1] = batch
  end
end

--- The samples of the rest of the epoch's first tensors, in one list.
function batches.samples(loader)
  local all = {}
  for x in loader:batches() do
    for _, sample in ipairs(x:tolist()) do all[#all + 1] = sample end
  end
  return all
end

return batches
