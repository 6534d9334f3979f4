"""The works of dtlua_experts.lua in plain PyTorch. Run as a script, it records their losses in experts.json.

The tokens are dispatched by hand, as torchtitan does: a sort, an exchange of counts, and an uneven all-to-all each way.
Each expert has parameters of its own, with gate and up as one matrix, which is faster here than slices of a stack.
"""

import json
import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_noise import noise
from pytorch_timing import measure_call

PATH = Path(__file__).with_name("experts.json")
SETTINGS = json.loads(PATH.read_text())
WIDTH = SETTINGS["width"]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.sizes = received, sent
        out = rows.new_empty(sum(received), rows.size(1))
        dist.all_to_all_single(out, rows.contiguous(), received, sent)
        return out

    @staticmethod
    def backward(ctx, grad):
        return Exchange.apply(grad, *ctx.sizes), None, None


def run_experts(rows, counts, experts):
    """counts[r][e] rows came from rank r for this rank's expert e."""
    parts, outs = rows.split([count for line in counts for count in line]), []
    for e, (inward, down) in enumerate(experts):
        gate, up = F.linear(torch.cat(parts[e :: len(experts)]), inward).chunk(2, 1)
        outs.append(F.linear(F.silu(gate) * up, down).split([line[e] for line in counts]))
    return torch.cat([out[r] for r in range(len(counts)) for out in outs])


def stepper(experts, top_k, hidden, **_):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    x = noise((SETTINGS["batch"], SETTINGS["time"], WIDTH), 0).float().chunk(ranks)[rank].requires_grad_()
    shapes = [(experts, hidden, WIDTH), (experts, hidden, WIDTH), (experts, WIDTH, hidden), (experts, WIDTH)]
    gate, up, down, router = (noise(shape, i + 1).float() / math.sqrt(shape[-1]) * 2 for i, shape in enumerate(shapes))
    own = [[torch.cat([gate[e], up[e]]).requires_grad_(), down[e].clone().requires_grad_()]
           for e in torch.arange(experts).chunk(ranks)[rank]]
    optimizer = torch.optim.AdamW([router.requires_grad_(), *sum(own, [])], lr=1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        x.grad = None
        probabilities = F.linear(x, router).softmax(-1)
        weights, ids = probabilities.topk(top_k)
        weights = weights / weights.sum(-1, keepdim=True)
        order = ids.flatten().argsort(stable=True)
        tokens = order // top_k
        rows, counts = x.flatten(0, 1).index_select(0, tokens), ids.flatten().bincount(minlength=experts)
        if ranks > 1:
            theirs = torch.empty_like(counts)
            dist.all_to_all_single(theirs, counts)
            sizes = [each.view(ranks, -1).sum(1).tolist() for each in (counts, theirs)]
            rows = run_experts(Exchange.apply(rows, *sizes), theirs.view(ranks, -1).tolist(), own)
            rows = Exchange.apply(rows, *reversed(sizes))
        else:
            rows = run_experts(rows, [counts.tolist()], own)
        y = x.new_zeros(x.numel() // WIDTH, WIDTH).index_add_(0, tokens, rows * weights.flatten()[order, None])
        shares = torch.zeros_like(probabilities).scatter_(-1, ids, 1).mean(1)
        balance = (shares * probabilities.mean(1)).mean() * experts**2 / top_k
        loss = ((y * y).mean() + balance / 100) / ranks
        loss.backward()
        if ranks > 1:
            dist.all_reduce(router.grad)
        optimizer.step()
        return loss.detach()

    return step


def time_experts(work, seconds):
    settings = SETTINGS[work.split(":")[1]]
    step = stepper(**settings)
    for expected in settings["losses"]:
        loss = step()
        dist.all_reduce(loss)
        if not abs(loss.item() / expected - 1) <= SETTINGS["tolerance"]:
            raise RuntimeError(f"{work} gave the loss {loss.item()}, not {expected}")
    measure_call(work, step, seconds)


if __name__ == "__main__":
    for name in ("few", "many"):
        one_process = stepper(**SETTINGS[name])
        SETTINGS[name]["losses"] = [round(one_process().item(), 7) for _ in range(2)]
    PATH.write_text(json.dumps(SETTINGS, indent=2) + "\n")
