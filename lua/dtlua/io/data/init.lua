-- dt.data: batches of a data set, of which each rank reads only its part.

return {
  loader = require "dtlua.io.data.loader",
  tokens = require("dtlua.io.data.sources").tokens,
}
