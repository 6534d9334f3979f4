"""Times PyTorch on the work that run.lua names, with the method and the output of dtlua_side.lua.

    pytorch_side.py dtensor|transformers SECONDS MODEL_FOLDER PROMPT_IDS EXPECTED_IDS WORK...
"""

import inspect
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

RANKS = 2
SAMPLES = 5
RESHARDS = {
    "all-gather": (Shard(0), Replicate()),
    "all-reduce": (Partial(), Replicate()),
    "reduce-scatter": (Partial(), Shard(0)),
    "all-to-all": (Shard(0), Shard(1)),
}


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
    """Reports the time per call in each of a few batches. Finding the size of a batch is the warm-up."""

    def batch(count):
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


def counting(side):
    return torch.arange(side * side, dtype=torch.float32).reshape(side, side)


def piece_of(whole, placement):
    rank = dist.get_rank()
    if placement.is_partial():
        return whole - 3 if rank == 0 else torch.full_like(whole, 3)
    return whole.chunk(RANKS, placement.dim)[rank].contiguous() if placement.is_shard() else whole


def check(work, result, whole, placement):
    if result.placements != (placement,) or not torch.equal(result.to_local(), piece_of(whole, placement)):
        raise RuntimeError(f"{work} gave a wrong result")


def time_add(work, mesh, seconds):
    whole = counting(8)
    x, y = (DTensor.from_local(piece_of(each, Shard(0)), mesh, [Shard(0)]) for each in (whole, whole * 2))
    check(work, x + y, whole * 3, Shard(0))

    def loop(count):
        for _ in range(count):
            x + y

    measure(work, loop, seconds)


def time_chain(work, mesh, seconds):
    whole = counting(8)
    x, y = (DTensor.from_local(piece_of(each, Shard(0)), mesh, [Shard(0)]) for each in (whole, whole * 2))

    def chain(a, b):
        for _ in range(50):
            a = (a + b) * 0.5
        return a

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


def time_decoding(start_decoder, prompt, expected):
    """start_decoder() gives step(ids), which feeds ids to the model and returns the likeliest next one."""

    def decode():
        step = start_decoder()
        ids = [step(prompt)]
        start = time.perf_counter()
        while len(ids) < len(expected):
            ids.append(step(ids[-1:]))
        seconds = slowest(time.perf_counter() - start)
        if ids != expected:
            raise RuntimeError(f"decoding gave {ids}, not {expected}")
        return seconds / (len(ids) - 1)

    decode()
    report("sample", "gpt2", decode())


@torch.enable_grad()
def time_training(work, mesh, seconds):
    import pytorch_gpt

    settings = pytorch_gpt.read_settings()
    make_step = pytorch_gpt.tensor_parallel_step if work == "train:tp" else pytorch_gpt.data_parallel_step
    step = make_step(settings, mesh)
    for expected in settings["losses"]:
        loss = step() / RANKS
        dist.all_reduce(loss)
        if not abs(loss.item() - expected) <= settings["tolerance"]:
            raise RuntimeError(f"{work} gave the loss {loss.item()}, not {expected}")

    def loop(count):
        for _ in range(count):
            step()

    measure(work, loop, seconds)


def run_rank(rank, store, seconds, folder, prompt, expected, works):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    report("version", "PyTorch", torch.__version__)
    for work in works:
        if work == "gpt2":
            import pytorch_gpt2

            model = pytorch_gpt2.load(folder, mesh)
            time_decoding(lambda: model.start_decoder(len(prompt) + len(expected)), prompt, expected)
        elif work.startswith("train:"):
            time_training(work, mesh, seconds)
        elif work.startswith("checkpoint:"):
            import pytorch_checkpoint

            for sample in pytorch_checkpoint.samples(work, mesh):
                report("sample", work, slowest(sample))
        elif work == "add":
            time_add(work, mesh, seconds)
        elif work == "chain":
            time_chain(work, mesh, seconds)
        else:
            time_reshard(work, mesh, seconds)
    dist.destroy_process_group()


def run_transformers(folder, prompt, expected, device="cpu"):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(RANKS)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device).eval()
    report("version", "transformers", transformers.__version__)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def start_decoder():  # a bare loop, which spares transformers the overhead of generate()
        options = {keyword: transformers.DynamicCache(), "use_cache": True}

        def step(ids):
            logits = model(torch.tensor([ids], device=device), **options).logits
            return logits[0, -1].argmax().item()

        return step

    with torch.inference_mode():
        time_decoding(start_decoder, prompt, expected)


def main():
    system, seconds, folder, prompt, expected, *works = sys.argv[1:]
    prompt, expected = ([int(word) for word in ids.split(",")] for ids in (prompt, expected))
    if system == "transformers":
        run_transformers(folder, prompt, expected)
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (os.path.join(scratch, "store"), float(seconds), folder, prompt, expected, works)
        torch.multiprocessing.start_processes(run_rank, arguments, nprocs=RANKS, start_method="fork")


if __name__ == "__main__":
    main()
