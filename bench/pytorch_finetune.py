"""Times transformers on "finetune:full" and "finetune:lora", for pytorch_side.py, as dtlua_finetune.lua times dtlua.

The step is that of transformers' Trainer, in a bare loop: packed rows with no padding, SDPA, clipping and fused AdamW.
"""

import functools
import json
import re
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from pytorch_timing import report, slowest

SETTINGS = json.loads(Path(__file__).with_name("finetune.json").read_text())


def read_bytes(path, name):
    return 1024 * int(re.search(rf"^{name}:\s*(\d+)", Path(path).read_text(), re.MULTILINE)[1])


def resident_peak():
    """The peak so far, less the other processes' shares of its pages, as in resident.lua."""
    rollup = "/proc/self/smaps_rollup"
    return read_bytes("/proc/self/status", "VmHWM") - (read_bytes(rollup, "Rss") - read_bytes(rollup, "Pss"))


def make_batch(step):
    """transformers finds the documents of a row by their positions."""
    chats = [chat for row in SETTINGS["rows"] for chat in row]
    positions = torch.cat([torch.arange(prompt + answer) for prompt, answer in chats])
    is_prompt = torch.cat([torch.arange(prompt + answer) < prompt for prompt, answer in chats])
    ids = 1000 + (torch.arange(len(positions)) + 1 + step) * 7919 % 20000
    batch = {"input_ids": ids, "labels": ids.masked_fill(is_prompt, -100), "position_ids": positions}
    return {name: values.view(len(SETTINGS["rows"]), -1) for name, values in batch.items()}


def load(kind, folder, mesh):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa")
    layers = model.model.layers
    if kind == "lora":
        import peft

        rank = SETTINGS["rank"]
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"))
    if mesh is not None:
        from torch.distributed.fsdp import fully_shard

        for module in (*layers, model):  # one gather in a step is faster than two
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model.train()


def total(value):
    value = torch.tensor(value, dtype=torch.float64)
    if dist.is_initialized():
        dist.all_reduce(value)
    return value.item()


@functools.cache
def time_finetuning(kind, folder, mesh):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report("version", "transformers", transformers.__version__)
    model, steps, losses = load(kind, folder, mesh), SETTINGS["steps"], SETTINGS[kind]["losses"]
    rank, ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=SETTINGS[kind]["lr"], weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, steps)

    peak = resident_peak()
    for step in range(1, steps + 1):
        start, batch = time.perf_counter(), make_batch(step)
        own = {name: values.chunk(ranks)[rank] for name, values in batch.items()}
        loss = model(**own, use_cache=False, num_items_in_batch=batch["labels"].ne(-100).sum()).loss
        (loss * ranks).backward()  # FSDP2 averages the ranks' gradients
        torch.nn.utils.clip_grad_norm_(trained, 1, foreach=True)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds, peak = time.perf_counter() - start, max(peak, resident_peak())
        seconds, loss = slowest(seconds), total(loss.item())
        if step <= len(losses) and abs(loss - losses[step - 1]) > SETTINGS["tolerance"]:
            raise RuntimeError(f"finetune:{kind} gave the loss {loss}, not {losses[step - 1]}")
        if step == steps:
            report("sample", f"finetune:{kind}", seconds / batch["input_ids"].numel())

    report("sample", f"finetune:{kind}:memory", total(peak))
