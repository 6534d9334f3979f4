"""How PyTorch's works are timed, on several ranks or in one process. dtlua_timing.lua is its twin."""

import time

import torch
import torch.distributed as dist

SAMPLES = 5


def report(*words):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(*words, flush=True)


def slowest(seconds):
    if not dist.is_initialized():
        return seconds
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


def measure(work, loop, seconds):
    """Reports the time per call of loop(count) in each of a few batches. Finding the size of a batch is the warm-up."""

    def batch(count):
        if dist.is_initialized():
            dist.barrier()
        start = time.perf_counter()
        loop(count)
        return slowest(time.perf_counter() - start)

    count = 1
    batch(count)
    while batch(count) < seconds / SAMPLES:
        count *= 2
    for _ in range(SAMPLES):
        report("sample", work, batch(count) / count)


def measure_call(work, call, seconds):
    """For a call that is long beside that of a Python function. Each result is freed before the next is made."""

    def loop(count):
        for _ in range(count):
            call()

    measure(work, loop, seconds)
