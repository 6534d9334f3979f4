# Reads the output of `ptxas -v`, and fails if a kernel spills registers or if there is no kernel.

/Compiling entry function/ {
    kernel = $0
    sub(/^[^']*'(void )?/, "", kernel)
    gsub(/\(anonymous namespace\)::|'/, "", kernel)
    kernels++
}

/bytes spill stores/ && $5 + $9 > 0 {
    print kernel " spills registers: " $5 " bytes of stores and " $9 " of loads"
    spills++
}

/Used [0-9]+ registers/ && $5 > most {
    most = $5
}

END {
    print kernels + 0 " compiled kernels, " spills + 0 " with spills, at most " most + 0 " registers"
    exit spills > 0 || kernels == 0
}
