-- A first distributed program: multiplies two matrices that are spread over the ranks.
--
--     bin/dtlua -n 2 examples/sharded.lua
--
-- Every rank runs this script. The numbers that it prints are the same on any number of ranks.

local dt = require "dtlua"

local mesh = dt.mesh()

-- Each rank holds some columns of x, and the rows of w that they meet.
local x = dt.arange(0, 24, {dtype = "float32", mesh = mesh}):reshape({4, 6}):redistribute({dt.Shard(1)})
local w = dt.ones({6, 3}, {mesh = mesh, placements = {dt.Shard(0)}})

dt.print("x, cut by columns:")
dt.visualize_sharding(x)
dt.print("\nw, cut by rows:")
dt.visualize_sharding(w)

-- So each rank computes one term of the product, without communicating.
local y = x:matmul(w)
dt.print(("\nThe product is %s. To replicate it:"):format(tostring(y.placements[1])))
dt.print(y:explain({dt.Replicate()}))

dt.print("\nIts value:")
dt.print(y)
dt.print(("\nThe sum of its elements is %g."):format(y:sum():item()))
