std = "luajit"
self = false

files["spec/**/*_spec.lua"] = {std = "+busted"}
files["spec/support"] = {std = "+busted"}
