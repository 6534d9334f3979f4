# dtlua-job, the program through which bin/dtlua runs a job of several ranks.

LAUNCHER_OBJECTS = $(patsubst %.c,$(BUILD)/%.o,$(wildcard launcher/*.c))

all: $(BUILD)/dtlua-job

$(BUILD)/dtlua-job: $(LAUNCHER_OBJECTS)
	@echo "link $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ -lm

-include $(LAUNCHER_OBJECTS:.o=.d)
