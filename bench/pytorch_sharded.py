"""Times DTensor's small ops and reshards, for pytorch_side.py: the twins of dtlua_small.lua and dtlua_reshards.lua."""

import torch
import torch.distributed as dist
from pytorch_timing import measure
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

RESHARDS = {
    "all-gather": (Shard(0), Replicate()),
    "all-reduce": (Partial(), Replicate()),
    "reduce-scatter": (Partial(), Shard(0)),
    "all-to-all": (Shard(0), Shard(1)),
}


def counting(side):
    return torch.arange(side * side, dtype=torch.float32).reshape(side, side)


def piece_of(whole, placement):
    rank = dist.get_rank()
    if placement.is_partial():
        return whole - 3 if rank == 0 else torch.full_like(whole, 3)
    return whole.chunk(dist.get_world_size(), placement.dim)[rank].contiguous() if placement.is_shard() else whole


def check(work, result, whole, placement):
    if result.placements != (placement,) or not torch.equal(result.to_local(), piece_of(whole, placement)):
        raise RuntimeError(f"{work} gave a wrong result")


def time_add(work, mesh, seconds):
    whole = counting(8)
    x, y = (DTensor.from_local(piece_of(each, Shard(0)), mesh, [Shard(0)]) for each in (whole, whole * 2))
    if work == "add-with-gradients":
        gradient = x * 5
        (x.requires_grad_() + y.requires_grad_()).backward(gradient)
        check(work, x.grad, whole * 5, Shard(0))
        check(work, y.grad, whole * 5, Shard(0))
    check(work, x + y, whole * 3, Shard(0))

    def loop(count):
        for _ in range(count):
            x + y

    measure(work, loop, seconds)


def chain(a, b):
    for _ in range(50):
        a = (a + b) * 0.5
    return a


def time_chain(work, mesh, seconds):
    whole = counting(8)
    x, y = (DTensor.from_local(piece_of(each, Shard(0)), mesh, [Shard(0)]) for each in (whole, whole * 2))
    check(work, chain(x, y), whole * 2, Shard(0))

    def loop(count):
        for _ in range(count):
            chain(x, y)

    measure(work, loop, seconds)


def time_reshard(work, mesh, seconds):
    kind, side = work.split(":")
    source, target = RESHARDS[kind]
    whole, placements = counting(int(side)), [target]
    x = DTensor.from_local(piece_of(whole, source), mesh, [source])
    check(work, x.redistribute(mesh, placements), whole, target)

    def loop(count):
        for _ in range(count):
            x.redistribute(mesh, placements)  # waits, since async_op is off

    measure(work, loop, seconds)


def time_sharded(work, mesh, seconds):
    timers = {"add": time_add, "add-with-gradients": time_add, "chain": time_chain}
    timers.get(work, time_reshard)(work, mesh, seconds)
