# The tests that cross hosts. They make their own, in network namespaces, so they need root.

.PHONY: test-hosts

test-hosts: setup
	@scripts/install-packages iproute2
	@$(MAKE) $(SUBMAKE_FLAGS) --silent all
	@spec/hosts/run env $(RUNNER) spec/hosts
