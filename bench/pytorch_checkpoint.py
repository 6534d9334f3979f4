"""Times torch.distributed.checkpoint, for pytorch_side.py, as dtlua_checkpoint.lua times dtlua."""

import functools
import os
import shutil
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pytorch_timing import report, slowest
from torch.distributed.tensor import DTensor, Shard

TENSORS, COLUMNS, SAMPLES = 16, 4096, 2
FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "build", "bench-checkpoint")


def remove_folder():
    if dist.get_rank() == 0:
        shutil.rmtree(FOLDER, ignore_errors=True)
        os.sync()
    dist.barrier()


def make_state(mebibytes, mesh, dim, factory):
    shape = [mebibytes * 2**20 // 4 // TENSORS // COLUMNS, COLUMNS]
    shape[dim] //= mesh.size()
    return {f"weight{i}": DTensor.from_local(factory(shape), mesh, [Shard(dim)]) for i in range(TENSORS)}


def save(state):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(FOLDER, sync_files=True))


def load(state):
    dcp.load(state, storage_reader=dcp.FileSystemReader(FOLDER))


@functools.cache
def report_both(mebibytes, mesh):
    torch.manual_seed(dist.get_rank())
    saved, loaded = make_state(mebibytes, mesh, 0, torch.rand), make_state(mebibytes, mesh, 1, torch.ones)
    remove_folder()
    save(saved)
    load(loaded)
    if not all(torch.equal(x.full_tensor(), loaded[name].full_tensor()) for name, x in saved.items()):
        raise RuntimeError("a checkpoint gave a wrong result")
    for _ in range(SAMPLES):
        remove_folder()
        for call, state in ((save, saved), (load, loaded)):
            dist.barrier()
            start = time.perf_counter()
            call(state)
            report("sample", f"checkpoint:{call.__name__}:{mebibytes}", slowest(time.perf_counter() - start))
    remove_folder()
