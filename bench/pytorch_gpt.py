"""The small GPT of examples/lib/gpt.lua in PyTorch, without dropout, and its step: in each kind of parallelism or none.

It is written to be fast: query, key and value are one product, attention and AdamW are the fused ones, and under
tensor parallelism only the projections see DTensors. Run as a script, it records the losses in small_gpt.json.
"""

import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_noise import noise
from pytorch_plain import all_reducer
from pytorch_timing import measure_call
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

SYMBOLS = 256
SETTINGS = Path(__file__).with_name("small_gpt.json")


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.head_width = width // heads
        self.norm1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        """The rows of qkv are in the order (q/k/v, head, dim), within each rank's shard."""
        q, k, v = (part.unflatten(2, (-1, self.head_width)).transpose(1, 2)
                   for part in self.qkv(self.norm1(x)).chunk(3, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, layers, width, heads, context):
        super().__init__()
        self.input = nn.ModuleDict(dict(bytes=nn.Embedding(SYMBOLS, width), positions=nn.Embedding(context, width)))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, SYMBOLS, bias=False)

    def forward(self, ids, targets):
        x = self.input["bytes"](ids) + self.input["positions"].weight[: ids.size(1)]
        return F.cross_entropy(self.head(self.norm(self.blocks(x))).flatten(0, 1), targets.flatten())


def start(settings):
    """The model with the benchmark's weights, and its batch."""
    model = GPT(**settings["model"])
    with torch.no_grad():
        for phase, (name, parameter) in enumerate(model.named_parameters()):
            if "norm" not in name:
                parameter.copy_(noise(parameter.shape, phase) / 8)
    tokens = (noise((settings["batch_size"], settings["model"]["context"] + 1), 0).abs() * (SYMBOLS - 1)).long()
    return model, tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def stepper(model, ids, targets):
    # One fused call cannot mix DTensors with plain tensors.
    groups = {}
    for parameter in model.parameters():
        groups.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([dict(params=group) for group in groups.values()], fused=True)

    def step():
        optimizer.zero_grad()
        loss = model(ids, targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def order_by_rank(model, ranks):
    """Makes a shard of the rows of qkv hold its heads' queries, keys and values."""
    for block in model.blocks:
        for parameter in block.qkv.parameters():
            parameter.data = parameter.data.unflatten(0, (3, ranks, -1)).transpose(0, 1).flatten(0, 2)


def tensor_parallel(mesh, model, ids, targets):
    order_by_rank(model, mesh.size())
    plan = {
        "blocks.*.qkv": ColwiseParallel(),
        "blocks.*.out": RowwiseParallel(),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan, src_data_rank=None), ids, targets


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, all_reduce):
        ctx.mark_dirty(x)
        return all_reduce(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, all_reduce):
        ctx.all_reduce = all_reduce
        return x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.all_reduce(gradient), None


def tensor_parallel_by_hand(mesh, model, ids, targets):
    """Megatron's layout, with sums in place. The output layer is too small to repay collectives, and stays whole."""
    all_reduce = all_reducer((*ids.shape, model.head.in_features))

    def keep_own(parameter, dim):
        parameter.data = parameter.data.chunk(mesh.size(), dim)[mesh.get_local_rank()].contiguous()

    def by_columns(layer):
        keep_own(layer.weight, 0)
        keep_own(layer.bias, 0)
        layer.forward = lambda x: F.linear(SumInBackward.apply(x, all_reduce), layer.weight, layer.bias)

    def by_rows(layer):
        keep_own(layer.weight, 1)
        layer.forward = lambda x: SumInForward.apply(F.linear(x, layer.weight), all_reduce).add_(layer.bias)

    order_by_rank(model, mesh.size())
    for block in model.blocks:
        by_columns(block.qkv)
        by_rows(block.out)
        by_columns(block.up)
        by_rows(block.down)
    return model, ids, targets


def data_parallel(mesh, model, *batch):
    """Its loss is that of this rank's half of the batch."""
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    return model, *(each.chunk(mesh.size())[mesh.get_local_rank()] for each in batch)


def fully_sharded(mesh, model, *batch):
    """One group for each block, and one for the rest, which FSDP2 keeps gathered for backward."""
    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh), *(each.chunk(mesh.size())[mesh.get_local_rank()] for each in batch)


FORMS = {"tp": tensor_parallel, "tp:plain": tensor_parallel_by_hand, "dp": data_parallel, "fsdp": fully_sharded}


def read_settings():
    return json.loads(SETTINGS.read_text())


def compiled(model):
    """Under DDP the graph is not split at the buckets: with no core to spare, there is nothing to overlap."""
    torch._dynamo.config.optimize_ddp = False
    return torch.compile(model, dynamic=False, options={"cpp_wrapper": True})


def time_training(work, mesh, seconds):
    """The work is "train:" and one of FORMS or "whole", which may be followed by ":compiled"."""
    settings, form = read_settings(), work.removeprefix("train:").removesuffix(":compiled")
    model, *batch = start(settings)
    if form != "whole":
        model, *batch = FORMS[form](mesh, model, *batch)
    step = stepper(compiled(model) if work.endswith(":compiled") else model, *batch)
    for expected in settings["losses"]:
        loss = step()
        if mesh is not None:
            loss = loss / mesh.size()
            dist.all_reduce(loss)
        if not abs(loss.item() - expected) <= settings["tolerance"]:
            raise RuntimeError(f"{work} gave the loss {loss.item()}, not {expected}")
    measure_call(work, step, seconds)


if __name__ == "__main__":
    recorded = read_settings()
    one_process = stepper(*start(recorded))
    recorded["losses"] = [round(one_process().item(), 6) for _ in range(5)]
    SETTINGS.write_text(json.dumps(recorded, indent=2) + "\n")
