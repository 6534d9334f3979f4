"""Starts PyTorch's ranks. Run as a script, it is the twin of dtlua_start.lua."""

import os
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

RANKS = 2


def on_ranks(function):
    """Calls function(mesh) on each rank. They are forked, which is faster than torchrun: PyTorch is imported once."""
    from torch.distributed.tensor import init_device_mesh

    def run_rank(rank, store):
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
        function(init_device_mesh("cpu", (RANKS,)))
        dist.destroy_process_group()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(run_rank, (f"{scratch}/store",), nprocs=RANKS, start_method="fork")


def report_memory(mesh):
    from torch.distributed.tensor import DTensor, Partial

    if DTensor.from_local(torch.ones(1), mesh, [Partial()]).full_tensor().item() != RANKS:
        raise RuntimeError("start gave a wrong result")
    kibibytes = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    os.write(1, f"sample memory {kibibytes * 1024}\n".encode())  # in one piece, since both ranks write


if __name__ == "__main__":
    print("version PyTorch", torch.__version__, flush=True)
    on_ranks(report_memory)
