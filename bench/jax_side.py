"""Times JAX's sharded arrays on 2 CPU devices of one process, with the method and the output of dtlua_side.lua.

    jax_side.py SECONDS MODEL_FOLDER PROMPT_IDS EXPECTED_IDS WORK...

A work may be written in several ways. Each is compiled and checked, and the fastest is reported.
"""

import itertools
import sys
import time

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)

SAMPLES = 5
MESH = Mesh(np.array(jax.devices()), ("x",))
ROWS, COLUMNS, WHOLE = P("x"), P(None, "x"), P()

# The result's layout, and the collective that gives it. A partial sum is an array with a term on each device.
RESHARDS = {
    "all-gather": (WHOLE, lambda piece: lax.all_gather(piece, "x", tiled=True)),
    "all-reduce": (WHOLE, lambda piece: lax.psum(piece, "x")),
    "reduce-scatter": (ROWS, lambda piece: lax.psum_scatter(piece, "x", tiled=True)),
    "all-to-all": (COLUMNS, lambda piece: lax.all_to_all(piece, "x", 1, 0, tiled=True)),
}


def counting(side):
    return np.arange(side * side, dtype=np.float32).reshape(side, side)


def by_rows(whole):
    return jax.device_put(whole, NamedSharding(MESH, ROWS))


def prepare_add():
    """Like prepare_reshard, gives the ways, their operands, and the result's value and layout."""
    whole = counting(8)
    return [lambda x, y: x + y, jax.jit(lambda x, y: x + y)], (by_rows(whole), by_rows(whole * 2)), whole * 3, ROWS


def prepare_reshard(kind, side):
    whole, (layout, collective) = counting(int(side)), RESHARDS[kind]
    is_sum = "reduce" in kind
    operand = by_rows(np.concatenate([whole - 3, np.full_like(whole, 3)]) if is_sum else whole)
    value = (lambda x: x.reshape(2, *whole.shape).sum(0)) if is_sum else (lambda x: x)
    ways = [
        jax.jit(value, out_shardings=NamedSharding(MESH, layout)),
        jax.jit(jax.shard_map(collective, mesh=MESH, in_specs=ROWS, out_specs=layout, check_vma=False)),
    ]
    return ways, (operand,), whole, layout


def waiting_for_each(function, operands, count):
    for _ in range(count):
        function(*operands).block_until_ready()


def waiting_for_last(function, operands, count):
    """Lets calls overlap; a device finishes them in order. Collectives that are queued like this can deadlock."""
    for _ in range(count - 1):
        function(*operands)
    function(*operands).block_until_ready()


def time_work(work, seconds):
    functions, operands, expected, layout = prepare_add() if work == "add" else prepare_reshard(*work.split(":"))
    for function in functions:
        result = function(*operands)
        if not (result.sharding.is_equivalent_to(NamedSharding(MESH, layout), 2) and np.array_equal(result, expected)):
            raise RuntimeError(f"{work} gave a wrong result")

    def batch(way, count):
        loop, function = way
        start = time.perf_counter()
        loop(function, operands, count)
        return time.perf_counter() - start

    loops = [waiting_for_each, waiting_for_last] if work == "add" else [waiting_for_each]
    ways, count = list(itertools.product(loops, functions)), 1
    while batch(ways[0], count) < seconds / SAMPLES:
        count *= 2
    best = min(ways, key=lambda way: min(batch(way, (count + 1) // 2) for _ in range(2)))
    for _ in range(SAMPLES):
        print("sample", work, batch(best, count) / count)


if __name__ == "__main__":
    print("version JAX", jax.__version__)
    for each in sys.argv[5:]:
        time_work(each, float(sys.argv[1]))
