"""The works of dtlua_attention.lua in plain PyTorch. Run as a script, it records their values in attention.json.

The long context is written by hand in both usual ways: "context:GROUPS:heads" exchanges tokens for heads by an
all-to-all, and "context:GROUPS:gathered" gathers the keys and values, with zigzag shards to even the causal work.
"""

import json
import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_noise import noise
from pytorch_timing import measure_call

PATH = Path(__file__).with_name("attention.json")
SETTINGS = json.loads(PATH.read_text())
HEADS, HEAD_WIDTH = SETTINGS["heads"], SETTINGS["head_width"]
WIDTH = HEADS * HEAD_WIDTH


def masked(kind):
    time = SETTINGS["masked_time"]
    ids = torch.arange(time) // SETTINGS["document_length"]
    mask = noise((time, time), 0).float() > -0.5 if kind == "random" else (ids[:, None] == ids).tril()
    q, k, v, grad = (noise((1, HEADS, time, HEAD_WIDTH), i).float().requires_grad_(i < 4) for i in (1, 2, 3, 4))

    def step():
        q.grad = k.grad = v.grad = None
        F.scaled_dot_product_attention(q, k, v, attn_mask=mask).backward(grad)
        return q.grad[0, 0].abs().sum()

    return step


class Exchange(torch.autograd.Function):
    """An all-to-all of dim 0, which is its own derivative."""

    @staticmethod
    def forward(_, x):
        received = torch.empty(x.shape)
        dist.all_to_all_single(received, x.contiguous())
        return received

    backward = forward


def causal(q, k, v):
    """On [time, heads, dim]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def by_heads(q, k, v):
    """One exchange takes q, k and v. Too few key heads are repeated."""
    ranks = dist.get_world_size()
    k, v = (x.expand(-1, max(ranks, x.size(1)), -1) for x in (k, v))
    parts = [x.unflatten(1, (ranks, -1)).transpose(0, 1) for x in (q, k, v)]
    whole = Exchange.apply(torch.cat(parts, 2)).flatten(0, 1)
    out = causal(*whole.split([x.size(2) for x in parts], 1))
    return Exchange.apply(out.unflatten(0, (ranks, -1))).transpose(0, 1).flatten(1, 2)


class AttendAfter(torch.autograd.Function):
    """Causal attention of the last queries. is_causal aligns to the first key, and a mask would skip nothing, so the
    earlier keys and the queries' own are two calls of the flash kernel, merged by their logsumexps."""

    @staticmethod
    def parts(q, k, v):
        start = k.size(2) - q.size(2)
        own = (k[:, :, start:], v[:, :, start:], True)
        return [(k[:, :, :start], v[:, :, :start], False), own] if start else [own]

    @staticmethod
    def forward(ctx, q, k, v):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        outs, lses = zip(*(flash(q, keys, values, 0.0, own) for keys, values, own in AttendAfter.parts(q, k, v)))
        lse = torch.logaddexp(*lses) if len(lses) > 1 else lses[0]
        out = torch.lerp(*outs, (lses[1] - lse).exp()[..., None]) if len(outs) > 1 else outs[0]
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx, grad):
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        q, k, v, out, lse = ctx.saved_tensors
        of_q, of_k, of_v = zip(*(flash(grad, q, keys, values, out, lse, 0.0, own)
                                 for keys, values, own in AttendAfter.parts(q, k, v)))
        return sum(of_q[1:], of_q[0]), torch.cat(of_k, 2), torch.cat(of_v, 2)


def zigzag(rank, ranks):
    return rank, 2 * ranks - 1 - rank


def gathered(q, k, v):
    ranks = dist.get_world_size()
    own = torch.stack([k, v], 1)
    chunks = Exchange.apply(own.expand(ranks, *own.shape)).unflatten(1, (2, -1))
    keys = torch.cat([chunks[:, 0], chunks[:, 1].flip(0)]).flatten(0, 1).permute(1, 2, 0, 3)
    outs = []
    for number, queries in zip(zigzag(dist.get_rank(), ranks), q.chunk(2)):
        seen = keys[:, None, :, : (number + 1) * len(queries)]
        outs.append(AttendAfter.apply(queries.transpose(0, 1)[None], *seen)[0].transpose(0, 1))
    return torch.cat(outs)


def long_context(groups, method=None):
    shapes = [((HEADS + 2 * groups) * HEAD_WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    weights = [(noise(shape, i + 1).float() / math.sqrt(shape[1])).requires_grad_() for i, shape in enumerate(shapes)]
    tokens = noise((SETTINGS["long_time"], WIDTH), 0).float()
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if method else (0, 1)
    numbers = zigzag(rank, ranks) if method == "gathered" else (2 * rank, 2 * rank + 1)
    tokens = torch.cat([tokens.chunk(2 * ranks)[number] for number in numbers])
    attend = {None: causal, "heads": by_heads, "gathered": gathered}[method]
    optimizer = torch.optim.AdamW(weights, fused=True)
    bucket = torch.zeros(sum(weight.numel() for weight in weights))
    for weight, part in zip(weights, bucket.split([weight.numel() for weight in weights])):
        weight.grad = part.view_as(weight)

    def step():
        bucket.zero_()
        heads = F.linear(F.rms_norm(tokens, [WIDTH], eps=1e-5), weights[0]).unflatten(1, (-1, HEAD_WIDTH))
        x = tokens + F.linear(attend(*heads.split([HEADS, groups, groups], 1)).flatten(1), weights[1])
        x = x + F.linear(F.gelu(F.linear(F.rms_norm(x, [WIDTH], eps=1e-5), weights[2])), weights[3])
        loss = (x * x).mean() / ranks
        loss.backward()
        if method:
            dist.all_reduce(bucket)
        optimizer.step()
        return loss.detach()

    return step


def stepper(work):
    kind, form, *method = work.split(":")
    return masked(form) if kind == "attention" else long_context(int(form), *method)


def time_attention(work, seconds):
    step = stepper(work)
    for expected in SETTINGS["expected"][":".join(work.split(":")[:2])]:
        value = step()
        if work.startswith("context"):
            dist.all_reduce(value)
        if not abs(value.item() / expected - 1) <= SETTINGS["tolerance"]:
            raise RuntimeError(f"{work} gave {value.item()}, not {expected}")
    measure_call(work, step, seconds)


if __name__ == "__main__":
    for name, steps in {"attention:random": 1, "attention:documents": 1, "context:2": 2, "context:1": 2}.items():
        one_process = stepper(name)
        SETTINGS["expected"][name] = [round(one_process().item(), 6) for _ in range(steps)]
    PATH.write_text(json.dumps(SETTINGS, indent=2) + "\n")
