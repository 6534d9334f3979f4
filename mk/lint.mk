# The static checks. Each can be run alone, as in `make lint-lua`.

LINT_APT_PACKAGES = lua-check clang-format clang-tidy shellcheck

C_FILES = $(sort $(shell find $(wildcard runtime launcher spec examples bench) -name '*.[ch]' \
	-o -name '*.cc' -o -name '*.cu' -o -name '*.cuh'))
TIDY_STAMPS = $(patsubst %.c,$(BUILD)/%.tidy,$(SOURCES) $(wildcard launcher/*.c))

.PHONY: lint lint-format lint-lua lint-types lint-shell lint-layers lint-warnings lint-tidy format c-objects

lint:
	@scripts/install-packages $(APT_PACKAGES) $(LINT_APT_PACKAGES)
	@$(MAKE) $(SUBMAKE_FLAGS) --keep-going --output-sync=target \
		lint-format lint-lua lint-types lint-shell lint-layers lint-warnings lint-tidy

lint-format:
	@clang-format --dry-run --Werror $(C_FILES)

lint-lua:
	@luacheck --quiet $(wildcard lua spec examples bench scripts)

lint-types:
	@server=$$(scripts/find-language-server) && "$$server" --check="$(CURDIR)/lua" \
		--configpath="$(CURDIR)/.luarc.json" --checklevel=Warning \
		--logpath="$(abspath $(BUILD))/language-server"

lint-shell:
	@shellcheck $$(grep -rlE '^#!.*[/ ](ba)?sh$$' bin scripts spec .ci)

lint-layers: $(filter $(BUILD)/runtime/comm/%,$(OBJECTS))
	@scripts/check-layers $^

lint-warnings:
	@$(MAKE) --no-print-directory --silent BUILD=$(BUILD)/strict CFLAGS="-O2 -Werror" c-objects

c-objects: $(OBJECTS) $(LAUNCHER_OBJECTS) $(patsubst %.c,$(BUILD)/%.o,$(wildcard spec/c/*_test.c) \
	$(if $(CUDA_FOUND),$(CUDA_OWN_C)))

lint-tidy: $(TIDY_STAMPS)

# A file is checked again when its object is rebuilt, which covers the headers that it includes.
$(BUILD)/%.tidy: %.c $(BUILD)/%.o .clang-tidy
	@echo "tidy $<"
	@clang-tidy --quiet $< -- $(COMPILE_FLAGS) $(FILE_FLAGS) -fno-caret-diagnostics \
		-Wno-unknown-warning-option -Wno-ignored-optimization-argument
	@touch $@

format:
	clang-format -i $(C_FILES)
