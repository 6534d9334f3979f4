-- Solves Poisson's equation on a square, with a five-point stencil and conjugate gradients.
--
--     bin/dtlua -n 4 examples/poisson.lua [POINTS]
--
-- The grid is cut into bands of rows. A slice keeps those cuts, so the stencil moves one row between neighbours.

local dt = require "dtlua"

local n = tonumber(arg[1] or 129)
if not n or n < 3 or n % 1 ~= 0 then error("POINTS must be a whole number from 3", 0) end
local h, inner, before, after = 1 / (n - 1), {1, n - 1}, {0, n - 2}, {2, n}
local by_rows = {dtype = "float64", placements = {dt.Shard(0)}}

-- Minus the Laplacian of u, which is 0 on the boundary. The sum starts with the centre, so the others move to its cuts.
local function apply(u)
  local result = dt.zeros({n, n}, by_rows)
  result[{inner, inner}] = (u[{inner, inner}] * 4 - u[{before, inner}] - u[{after, inner}]
    - u[{inner, before}] - u[{inner, after}]) / h ^ 2
  return result
end

local function dot(a, b) return (a * b):sum():item() end

local function solve(f)
  local u, residual, direction = dt.zeros({n, n}, by_rows), f:clone(), f:clone()
  local norm, steps = dot(f, f), 0
  local goal = norm * 1e-20
  while norm > goal do
    dt.scope(function()
      local image = apply(direction)
      local length = norm / dot(direction, image)
      u:add_(direction * length)
      residual:sub_(image * length)
      local last = norm
      norm, steps = dot(residual, residual), steps + 1
      direction:mul_(norm / last):add_(residual)
    end)
  end
  return u, steps
end

-- For the solution x (1 - x) y (1 - y), the stencil is exact.
local x = dt.arange(0, n, by_rows):reshape({n, 1}) * h
local y = dt.arange(0, n, {dtype = "float64", mesh = dt.mesh()}) * h
local f = dt.zeros({n, n}, by_rows)
f[{inner, inner}] = ((x * (1 - x) + y * (1 - y)) * 2)[{inner, inner}]

local u, steps = solve(f)
dt.print(("%d steps on %d x %d points"):format(steps, n, n))
dt.print(("The largest error is %.1e."):format((u - x * (1 - x) * y * (1 - y)):abs():max():item()))

local earlier = dt.comm_stats().bytes_received
apply(u)
local rows = (dt.comm_stats().bytes_received - earlier) / (8 * (n - 2))
dt.print(("Rows that rank 0 receives for a stencil: %g"):format(rows))
