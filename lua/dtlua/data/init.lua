-- dt.data: batches of a data set, of which each rank reads only its part.

return {
  loader = require "dtlua.data.loader",
  tokens = require("dtlua.data.sources").tokens,
}
