# Plain `make` only builds. The other targets are in mk/.

BUILD ?= build
CFLAGS ?= -O2 -g
PACKAGES = ompi-c openblas jansson libxxhash

WARNINGS = -Wall -Wextra -Wshadow -Wstrict-prototypes
INCLUDES := -Iruntime -Iruntime/include -I$(BUILD)/generated \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(PACKAGES) 2>/dev/null))
# On x86, GCC clears a struct of a few hundred bytes with `rep stos`, which is slow to start: 8% of a small op.
TUNING := $(shell $(CC) -Werror -mstringop-strategy=libcall -E -x c /dev/null > /dev/null 2>&1 \
	&& echo -mstringop-strategy=libcall)

COMPILE_FLAGS = -std=c11 -D_GNU_SOURCE -fPIC -fvisibility=hidden -ffp-contract=off $(WARNINGS) \
	$(INCLUDES)
LIBRARIES := $(shell pkg-config --libs $(PACKAGES) 2>/dev/null) -lm -lpthread -ldl

SOURCES := $(sort $(shell find runtime -name '*.c' -not -path 'runtime/device/cuda/*'))
OBJECTS = $(SOURCES:%.c=$(BUILD)/%.o)

.PHONY: all clean require-packages
.DELETE_ON_ERROR:

all: $(BUILD)/libdtlua.so

include $(wildcard mk/*.mk)

require-packages:
	@pkg-config --exists $(PACKAGES) 2>/dev/null || \
		{ echo "pkg-config does not find all of: $(PACKAGES). Run 'make setup' first." >&2; exit 1; }

$(BUILD)/%.o: %.c | require-packages
	@mkdir -p $(@D)
	@echo "cc $<"
	@$(CC) $(COMPILE_FLAGS) $(TUNING) $(CFLAGS) $(FILE_FLAGS) -MMD -MP -c $< -o $@

# The library stays mapped after dlclose, because it owns threads and an exit handler.
$(BUILD)/libdtlua.so: $(OBJECTS)
	@echo "link $@"
	@$(CC) -shared $(CFLAGS) $(LDFLAGS) -Wl,-z,nodelete,-soname,$(SONAME),--version-script,$(EXPORTS) \
		-o $@ $(OBJECTS) $(LIBRARIES)

clean:
	rm -rf $(BUILD)

-include $(OBJECTS:.o=.d)
