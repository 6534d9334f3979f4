-- Weights and inputs that dtlua and PyTorch compute alike. pytorch_noise.py is its twin.

local dt = require "dtlua"

---float64 values from -1 to 1.
return function(shape, phase)
  local count = 1
  for _, size in ipairs(shape) do count = count * size end
  local positions = dt.arange(0, count, {dtype = "float64"})
  return (positions * positions + phase):sin():reshape(shape)
end
