std = "luajit"
max_line_length = 110
self = false

files["spec/**/*_spec.lua"] = {std = "+busted"}
files["spec/support"] = {std = "+busted"}
