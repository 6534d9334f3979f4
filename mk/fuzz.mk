# Fuzzing the parsers with libFuzzer, under the sanitizers.
#   make fuzz                                 a short run from a fixed seed
#   make fuzz FUZZ_SECONDS=600 FUZZ_SEED=0    a long one; seed 0 is a random one
# An input that fails is kept in $(FUZZ). To try it again: $(FUZZ)/PARSER FILE

FUZZ_APT_PACKAGES = clang libclang-rt-dev libluajit-5.1-dev
FUZZ_SECONDS ?= 8
FUZZ_SEED ?= 1

FUZZ = $(BUILD)/fuzz
FUZZERS = safetensors npy manifest texts
FUZZ_CC = clang $(COMPILE_FLAGS) -O1 -g $(SANITIZERS)
FUZZ_OBJECTS = $(patsubst %,$(FUZZ)/runtime/%.o,base/dtype base/hash base/status base/text io/foreign \
	io/npy_format io/safetensors_format io/checkpoint/manifest)

FUZZ_SEEDS_safetensors = spec/fixtures/files/*.safetensors spec/fixtures/files/sharded/*
FUZZ_SEEDS_npy = spec/fixtures/files/npy/*
FUZZ_SEEDS_manifest = spec/fixtures/checkpoint/manifest.json
FUZZ_SEEDS_texts = spec/fuzz/words.dict

.PHONY: fuzz $(FUZZERS:%=fuzz-%)

fuzz:
	@scripts/install-packages $(APT_PACKAGES) $(FUZZ_APT_PACKAGES)
	@$(MAKE) $(SUBMAKE_FLAGS) --silent $(FUZZERS:%=fuzz-%)

$(FUZZ)/%.o: %.c
	@mkdir -p $(@D)
	@$(FUZZ_CC) -fsanitize=fuzzer-no-link $$(pkg-config --cflags luajit) -MMD -MP -c $< -o $@

$(FUZZERS:%=$(FUZZ)/%): $(FUZZ)/%: $(FUZZ)/spec/fuzz/%.o $(FUZZ_OBJECTS)
	@$(FUZZ_CC) -fsanitize=fuzzer -o $@ $^ $$(pkg-config --libs jansson libxxhash luajit) -lm

fuzz-texts: $(BUILD)/libdtlua.so

# The address layout is fixed where that is allowed: older sanitizers crash at start-up on some random ones.
$(FUZZERS:%=fuzz-%): fuzz-%: $(FUZZ)/%
	@rm -rf $<.corpus && mkdir $<.corpus && cp $(FUZZ_SEEDS_$*) $<.corpus
	@DTLUA_LIBRARY="$(abspath $(BUILD))/libdtlua.so" $$(setarch -R true 2>/dev/null && echo setarch -R) \
		$< -seed=$(FUZZ_SEED) -max_total_time=$(FUZZ_SECONDS) -timeout=10 -max_len=$(if $(filter texts,$*),128,4096) \
		-dict=spec/fuzz/words.dict -artifact_prefix=$<- $<.corpus > $<.log 2>&1 || { tail -n 60 $<.log; exit 1; }
	@echo "fuzz $*: $$(tail -n 1 $<.log)"

-include $(FUZZ_OBJECTS:.o=.d) $(FUZZERS:%=$(FUZZ)/spec/fuzz/%.d)
