-- A count that goes up whenever a module or a slot may have been changed.
--
-- A model has thousands of places, and reading them all takes as long as a good part of a decoding step. But a script
-- can reach them only through the library. So while this count stands still, a program need not compare them again.

local edits = { count = 0 }

---Call when a module's state or a slot is changed, or is handed to code that may change it.
function edits.note()
  edits.count = edits.count + 1
end

return edits
