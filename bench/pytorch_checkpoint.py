"""Times torch.distributed.checkpoint, for pytorch_side.py, as dtlua_checkpoint.lua times dtlua."""

import os
import shutil
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard

TENSORS, COLUMNS, SAMPLES = 16, 4096, 3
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


def samples(work, mesh):
    """Yields this rank's seconds for each of a few calls."""
    _, kind, mebibytes = work.split(":")
    torch.manual_seed(dist.get_rank())
    saved, loaded = make_state(int(mebibytes), mesh, 0, torch.rand), make_state(int(mebibytes), mesh, 1, torch.ones)
    remove_folder()
    save(saved)
    load(loaded)
    if not all(torch.equal(x.full_tensor(), loaded[name].full_tensor()) for name, x in saved.items()):
        raise RuntimeError(f"{work} gave a wrong result")
    for _ in range(SAMPLES):
        if kind == "save":
            remove_folder()
        dist.barrier()
        start = time.perf_counter()
        save(saved) if kind == "save" else load(loaded)
        yield time.perf_counter() - start
    remove_folder()
