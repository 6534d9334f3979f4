# The targets that need PyTorch, which they install on first use in a virtual environment of its own.
#   make bench [BENCH='--rows add,4KiB']   time dtlua beside PyTorch; BENCH=--help lists the options
#   make record-ops                        record PyTorch's answers to the cases of the op test

.PHONY: bench record-ops

WITH_THIS_BUILD = DTLUA_LIBRARY='$(abspath $(BUILD))/libdtlua.so'

bench: all
	@$(WITH_THIS_BUILD) luajit bench/run.lua --json $(BUILD)/bench.json $(BENCH)

record-ops: all
	$(WITH_THIS_BUILD) LUA_PATH='lua/?.lua;lua/?/init.lua;;' luajit spec/fixtures/list_op_cases.lua \
		> $(BUILD)/op_cases.jsonl
	bench/python spec/fixtures/record_op_results.py < $(BUILD)/op_cases.jsonl > $(BUILD)/op_results.txt
	bench/python spec/fixtures/record_op_results.py --gradients < $(BUILD)/op_cases.jsonl > $(BUILD)/op_gradients.txt
	mv $(BUILD)/op_results.txt $(BUILD)/op_gradients.txt spec/fixtures/
