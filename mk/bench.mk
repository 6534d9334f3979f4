# The benchmark, and the other target that needs PyTorch. Python's packages are installed on first use, in a virtual
# environment of their own.
#   make bench [BENCH='--rows add,4KiB']   time dtlua beside its peers; BENCH=--help lists the options
#   make bench-quick [BENCH=...]           only beside plain MPI and the hardware's floors; no Python, no download
#   make                        record PyTorch's answers to the cases of the op test

.PHONY: bench bench-quick bench-native

WITH_THIS_BUILD = DTLUA_LIBRARY='$(abspath $(BUILD))/libdtlua.so'
BENCH_OBJECTS = $(patsubst %.c,$(BUILD)/%.o,$(wildcard bench/native/*.c))

bench: all bench-native
	@$(WITH_THIS_BUILD) luajit bench/run.lua --json $(BUILD)/bench.json $(BENCH)

bench-quick: all bench-native
	@$(WITH_THIS_BUILD) luajit bench/run.lua --quick --json $(BUILD)/bench-quick.json $(BENCH)

bench-native: $(BUILD)/bench-native

# A floor uses all that this processor has.
$(BENCH_OBJECTS): FILE_FLAGS = $(if $(filter x86_64-%,$(shell $(CC) -dumpmachine)),-march=native)

$(BUILD)/bench-native: $(BENCH_OBJECTS)
	@echo "link $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBRARIES)

c-objects: $(BENCH_OBJECTS)

-include $(BENCH_OBJECTS:.o=.d)
