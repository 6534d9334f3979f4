"""PyTorch with plain tensors and hand-written collectives on 2 ranks: the works that end in ":plain".

A collective is written in several ways, as gloo's own and as exchanges with the other rank, and the fastest is used.
All write to buffers that are made beforehand, and call the process group without the checks of torch.distributed.
"""

import time

import torch
import torch.distributed as dist
from pytorch_sharded import RESHARDS as PLACEMENTS
from pytorch_sharded import chain, counting, piece_of
from pytorch_timing import measure, measure_call, slowest

TRIAL_SECONDS = 0.05


def exchange(sent, received):
    group, other = dist.group.WORLD, 1 - dist.get_rank()
    receiving = group.recv([received], other, 0)
    group.send([sent], other, 0).wait()
    receiving.wait()


def fastest(ways):
    """The call that takes the least time. All ranks choose the same."""

    def seconds(way):
        calls, spent = 0, 0
        while spent < TRIAL_SECONDS:
            start = time.perf_counter()
            for _ in range(calls + 1):
                way()
            calls, spent = 2 * calls + 1, spent + slowest(time.perf_counter() - start)
        return spent / calls

    return min(2 * list(ways), key=seconds)


def all_reducer(shape):
    """Returns a function that sums a tensor over the ranks in place, in the faster way for tensors of this shape."""
    trial, spare = torch.zeros(shape), {}

    def by_gloo(x=trial):
        dist.group.WORLD.allreduce([x]).wait()
        return x

    def by_exchange(x=trial):
        if x.shape not in spare:
            spare[x.shape] = torch.empty_like(x)
        exchange(x, spare[x.shape])
        return x.add_(spare[x.shape])

    return fastest([by_gloo, by_exchange])


# A reshard takes this rank's piece and the buffer for its result, and gives its ways.


def all_gather(x, out, rank):
    halves = out.chunk(2)

    def by_exchange():
        halves[rank].copy_(x)
        exchange(x, halves[1 - rank])

    return lambda: dist.group.WORLD._allgather_base(out, x).wait(), by_exchange


def all_reduce(x, out, rank):
    terms, sums = x.chunk(2), out.chunk(2)

    def by_exchange():
        exchange(x, out)
        out.add_(x)

    def by_halves():  # the same bytes, but half the additions
        exchange(terms[1 - rank], sums[rank])
        exchange(sums[rank].add_(terms[rank]), sums[1 - rank])

    return lambda: dist.group.WORLD.allreduce([out.copy_(x)]).wait(), by_exchange, by_halves


def reduce_scatter(x, out, rank):
    halves = x.chunk(2)

    def by_exchange():
        exchange(halves[1 - rank], out)
        out.add_(halves[rank])

    return lambda: dist.group.WORLD._reduce_scatter_base(out, x).wait(), by_exchange


def all_to_all(x, out, rank):
    columns, halves = x.unflatten(1, (2, -1)).transpose(0, 1), out.chunk(2)
    packed, own, others = torch.empty(columns.shape), columns[rank], columns[1 - rank]
    rows, sent = packed.view_as(out), packed[0]

    def by_gloo():
        packed.copy_(columns)
        dist.group.WORLD.alltoall_base(out, rows, [], []).wait()

    def by_exchange():
        halves[rank].copy_(own)
        exchange(sent.copy_(others), halves[1 - rank])

    return by_gloo, by_exchange


RESHARDS = {
    "all-gather": all_gather,
    "all-reduce": all_reduce,
    "reduce-scatter": reduce_scatter,
    "all-to-all": all_to_all,
}


def check(work, found, expected):
    if not torch.equal(found, expected):
        raise RuntimeError(f"{work} gave a wrong result")


def time_reshard(work, seconds):
    kind, side, _ = work.split(":")
    x, expected = (piece_of(counting(int(side)), placement) for placement in PLACEMENTS[kind])
    out = torch.empty_like(expected)
    ways = RESHARDS[kind](x, out, dist.get_rank())
    for way in ways:
        out.zero_()
        way()
        check(work, out, expected)
    measure_call(work, fastest(ways), seconds)


def time_small(work, seconds):
    """On a rank's half of an 8x8 tensor. "chain:compiled" is timed here too."""
    kind, form = work.split(":")
    x = torch.arange(32, 64, dtype=torch.float32).reshape(4, 8)
    y = x * 2
    if kind == "chain":
        run = torch.compile(chain, dynamic=False) if form == "compiled" else chain
        check(work, run(x, y), y)
        return measure_call(work, lambda: run(x, y), seconds)
    if kind == "add-with-gradients":
        (x.requires_grad_() + y.requires_grad_()).backward(x.detach() * 5)
        check(work, y.grad, x * 5)
    check(work, x + y, x * 3)

    def loop(count):
        for _ in range(count):
            x + y

    measure(work, loop, seconds)


def time_plain(work, seconds):
    with torch.inference_mode(not torch.is_grad_enabled()):
        (time_reshard if work.split(":")[0] in RESHARDS else time_small)(work, seconds)
