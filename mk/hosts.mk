# The tests and the benchmarks that cross hosts. They make their own, in network namespaces, so they need root.

.PHONY: test-hosts bench-hosts bench-overlap

# Of the link between the hosts, in Mbit/s.
RATE ?= 1000

# The counts of hosts for bench-hosts, up to 16.
HOST_COUNTS ?= 2,4,8,16
RANKS_PER_HOST ?= 2

test-hosts: setup
	@scripts/install-packages iproute2
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all
	@spec/hosts/run 8 env $(RUNNER) spec/hosts

bench-hosts: all $(BUILD)/bench-hosts-mpi
	@scripts/install-packages iproute2
	@$(WITH_THIS_BUILD) spec/hosts/run 16 luajit bench/hosts.lua '$(abspath $(BUILD))/bench-hosts-mpi' \
		'$(HOST_COUNTS)' '$(RANKS_PER_HOST)'

$(BUILD)/bench-hosts-mpi: $(BUILD)/bench/hosts_mpi.o
	@echo "link $@"
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LIBRARIES)

c-objects: $(BUILD)/bench/hosts_mpi.o

bench-overlap: all
	@scripts/install-packages iproute2
	@$(WITH_THIS_BUILD) spec/hosts/run 2 bin/dtlua --hosts dtlua-a:1,dtlua-b:1 --threads 1 --device cpu \
		bench/overlap.lua 'tc qdisc replace dev wire root tbf burst 256kb latency 50ms rate' '$(RATE)'
