-- How much of a large sweep a spec takes.
--
-- DTLUA_TEST_FULL=1 takes it whole. DTLUA_TEST_SHARE, such as 0.1, takes that share of the usual sample, for devices
-- on which small ops are slow.

local sampling = {full = os.getenv "DTLUA_TEST_FULL" == "1"}

local share = not sampling.full and tonumber(os.getenv "DTLUA_TEST_SHARE" or "") or 1

--- How many cases to take, where the usual sample is `usual` and the whole sweep `whole`.
function sampling.count(usual, whole)
  return sampling.full and whole or math.ceil(usual * share)
end

--- One in how many cases to take, where the usual sample is one in `usual`.
function sampling.every(usual)
  return sampling.full and 1 or math.ceil(usual / share)
end

--- A function that says whether to take the next case of the usual sample. `draw` is from arrays.generator.
function sampling.chooser(draw)
  return function()
    return draw(1, 1000) <= 1000 * share
  end
end

return sampling
