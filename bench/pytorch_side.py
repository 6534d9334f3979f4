"""Times PyTorch on the work that run.lua names, with the method and the output of dtlua_side.lua.

    pytorch_side.py ranks|process|transformers SECONDS MODEL_FOLDER PROMPT_IDS EXPECTED_IDS WORK...

`ranks` starts 2 of them. OMP_NUM_THREADS gives the threads of a process. A module is imported when a work needs it,
since some take seconds.
"""

import os
import sys

import torch
from pytorch_models import run_own_gpt2, run_transformers
from pytorch_start import on_ranks
from pytorch_timing import measure, report

__all__ = ["measure", "report", "run_transformers"]  # for pytorch_cuda.py


def time_work(work, mesh, seconds, task):
    kind = work.split(":")[0]
    torch.set_grad_enabled(kind in ("train", "finetune", "add-with-gradients"))
    if kind in ("gpt2", "prefill"):
        run_own_gpt2(work, *task, mesh, seconds)
    elif kind == "train":
        import pytorch_gpt

        pytorch_gpt.time_training(work, mesh, seconds)
    elif kind == "resnet":
        import pytorch_resnet

        pytorch_resnet.time_forward(work, task[0], seconds)
    elif kind in ("op", "product"):
        import pytorch_ops

        pytorch_ops.time_op(work, seconds)
    elif kind == "experts":
        import pytorch_experts

        torch.set_grad_enabled(True)
        pytorch_experts.time_experts(work, seconds)
    elif kind == "finetune":
        import pytorch_finetune

        pytorch_finetune.time_finetuning(work.split(":")[1], task[0], mesh)
    elif kind in ("attention", "context"):
        import pytorch_attention

        with torch.enable_grad():
            pytorch_attention.time_attention(work, seconds)
    elif kind == "checkpoint":
        import pytorch_checkpoint

        pytorch_checkpoint.report_both(int(work.split(":")[2]), mesh)
    elif work.endswith((":plain", ":compiled")):
        import pytorch_plain

        pytorch_plain.time_plain(work, seconds)
    else:
        import pytorch_sharded

        pytorch_sharded.time_sharded(work, mesh, seconds)


def main():
    mode, seconds, folder, prompt, expected, *works = sys.argv[1:]
    task = (folder, *([int(word) for word in ids.split(",")] for ids in (prompt, expected)))
    report("version", "PyTorch", torch.__version__)

    def time_works(mesh=None):
        for work in works:
            time_work(work, mesh, float(seconds), task)

    if mode == "ranks":
        on_ranks(time_works)
    elif mode == "transformers":
        run_transformers(*task)
    else:
        time_works()


if __name__ == "__main__":
    main()
    os._exit(0)  # taking the interpreter down is slow, and every line has been flushed
