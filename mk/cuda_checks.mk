# make check-cuda: build the CUDA module, and fail if a kernel spills registers on any architecture.
# It reads what ptxas said during the build, so nothing is compiled twice.

.PHONY: check-cuda

check-cuda: cuda
	@cat $(CUDA_KERNELS:%.cu=$(BUILD)/%.ptxas) | c++filt | awk -f scripts/check-spills.awk
