# Comparing the ops with PyTorch's. See docs/testing.md.

DTYPES ?= float32
REFERENCE ?=
ENTRIES ?=
comma := ,

RECORD_DATABASE = bench/python spec/op_database/record.py
OP_DATABASE = $(BUILD)/op_database/$(subst $(comma),-,$(DTYPES))$(if $(REFERENCE),-reference).txt.gz

.PHONY: compare-ops record-ops record-op-database

$(OP_DATABASE): spec/op_database/record.py
	@mkdir -p $(@D)
	$(RECORD_DATABASE) --dtypes $(subst $(comma), ,$(DTYPES)) $(if $(REFERENCE),--reference) > $(@:.gz=)
	@gzip -1f $(@:.gz=)

compare-ops: all $(OP_DATABASE)
	@status=0; for ranks in $(subst $(comma), ,$(or $(RANKS),1 2 3 4)); do \
		$(DTLUA) -n $$ranks spec/op_database/replay.lua $(OP_DATABASE) '$(ENTRIES)' || status=1; \
	done; exit $$status

record-op-database:
	@mkdir -p $(BUILD)
	$(RECORD_DATABASE) --small > $(BUILD)/op_database.txt
	gzip -9n < $(BUILD)/op_database.txt > spec/fixtures/op_database.txt.gz

record-ops: all
	$(WITH_THIS_BUILD) LUA_PATH='lua/?.lua;lua/?/init.lua;;' luajit spec/fixtures/list_op_cases.lua \
		> $(BUILD)/op_cases.jsonl
	bench/python spec/fixtures/record_op_results.py < $(BUILD)/op_cases.jsonl > $(BUILD)/op_results.txt
	bench/python spec/fixtures/record_op_results.py --gradients < $(BUILD)/op_cases.jsonl > $(BUILD)/op_gradients.txt
	mv $(BUILD)/op_results.txt $(BUILD)/op_gradients.txt spec/fixtures/
