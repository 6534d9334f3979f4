# The CPU device's inner loops: built once portably and, on x86-64, once per wider instruction set.

CPU_KERNELS := $(wildcard runtime/device/cpu/kernels/*.c)
CPU_KERNEL_FLAGS = -ftree-vectorize -fno-math-errno -fno-trapping-math
CPU_FLAGS_avx2 = -mavx2 -mfma -mf16c
CPU_FLAGS_avx512 = $(CPU_FLAGS_avx2) -mavx512f -mavx512bw -mavx512dq -mavx512vl

$(CPU_KERNELS:%.c=$(BUILD)/%.o): FILE_FLAGS = $(CPU_KERNEL_FLAGS)

# It is used only if the processor has this extension too.
$(BUILD)/runtime/device/cpu/kernels/quantized.avx512.o: FILE_FLAGS = -mavx512vnni

define cpu_instruction_set
OBJECTS += $(CPU_KERNELS:%.c=$(BUILD)/%.$(1).o)

$(BUILD)/%.$(1).o: %.c
	@mkdir -p $$(@D)
	@echo "cc $$< ($(1))"
	@$$(CC) $$(COMPILE_FLAGS) $$(CFLAGS) $$(CPU_KERNEL_FLAGS) $$(CPU_FLAGS_$(1)) -DDT_ISA=$(1) \
		$$(FILE_FLAGS) -MMD -MP -c $$< -o $$@
endef

# The vector math library, libmvec, comes with -lm.
ifneq ($(filter x86_64-%,$(shell $(CC) -dumpmachine 2>/dev/null)),)
$(foreach set,avx2 avx512,$(eval $(call cpu_instruction_set,$(set))))
endif
