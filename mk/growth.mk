# make bench-growth [ROWS=pattern] shows how time and memory grow with sizes, ops, tensors and ranks.

.PHONY: bench-growth

bench-growth: all $(BUILD)/bench-growth-plans
	@$(WITH_THIS_BUILD) luajit bench/growth.lua '$(BUILD)' '$(ROWS)'

$(BUILD)/bench-growth-plans: $(BUILD)/bench/growth_plans.o $(OBJECTS)
	@echo "link $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBRARIES)

c-objects: $(BUILD)/bench/growth_plans.o

-include $(BUILD)/bench/growth_plans.d
