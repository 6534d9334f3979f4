# The benchmark. On first use, Python's packages are installed and llama.cpp is built, in dtlua's cache.
#   make bench [BENCH='--rows add,4KiB']   time dtlua beside its peers; BENCH=--help lists the options
#   make bench-quick [BENCH=...]           only beside plain MPI and the hardware's floors; no Python, no download

.PHONY: bench bench-quick bench-native bench-avx2

IS_X86 = $(filter x86_64-%,$(shell $(CC) -dumpmachine))
WITH_THIS_BUILD = DTLUA_LIBRARY='$(abspath $(BUILD))/libdtlua.so'
BENCH_OBJECTS = $(patsubst %.c,$(BUILD)/%.o,$(wildcard bench/native/*.c))
BENCH_PROGRAMS = bench-native $(if $(and $(IS_X86),$(filter --no-avx512,$(BENCH))),bench-avx2)

bench: all $(BENCH_PROGRAMS)
	@$(WITH_THIS_BUILD) luajit bench/run.lua --json $(BUILD)/bench.json $(BENCH)

bench-quick: all $(BENCH_PROGRAMS)
	@$(WITH_THIS_BUILD) luajit bench/run.lua --quick --json $(BUILD)/bench-quick.json $(BENCH)

bench-native: $(BUILD)/bench-native

bench-avx2: $(BUILD)/bench-avx2

# A floor uses all that this processor has.
$(BENCH_OBJECTS): FILE_FLAGS = $(if $(IS_X86),-march=native)

$(BUILD)/bench-native: $(BENCH_OBJECTS)
	@echo "link $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBRARIES)

$(BUILD)/bench-avx2: $(wildcard bench/native/*.[ch])
	@echo "link $@"
	@mkdir -p $(@D)
	@$(CC) $(COMPILE_FLAGS) $(CFLAGS) -march=native -mno-avx512f $(LDFLAGS) -o $@ $(filter %.c,$^) $(LIBRARIES)

c-objects: $(BENCH_OBJECTS)

-include $(BENCH_OBJECTS:.o=.d)
