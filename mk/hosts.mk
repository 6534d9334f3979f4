# The tests and the benchmark that cross hosts. They make their own, in network namespaces, so they need root.

.PHONY: test-hosts bench-overlap

# Of the link between the hosts, in Mbit/s.
RATE ?= 1000

test-hosts: setup
	@scripts/install-packages iproute2
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all
	@spec/hosts/run env $(RUNNER) spec/hosts

bench-overlap: all
	@scripts/install-packages iproute2
	@$(WITH_THIS_BUILD) spec/hosts/run bin/dtlua --hosts dtlua-a:1,dtlua-b:1 --threads 1 --device cpu \
		bench/overlap.lua 'tc qdisc replace dev wire root tbf burst 256kb latency 50ms rate' '$(RATE)'
