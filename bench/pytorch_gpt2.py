"""GPT-2 with a KV cache, made tensor-parallel by PyTorch's parallelize_module or by hand.

It is written to be fast under DTensor: query, key and value are one product, only the projections see
DTensors, and the output layer is sharded too.
"""

import json
import os

import torch
import torch.nn.functional as F
from pytorch_plain import all_reducer, exchange
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def linear(weight, bias=None):
    layer = nn.Linear(weight.size(1), weight.size(0), bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def by_head(fused, heads):
    """Reorders rows from (q/k/v, head, dim) to (head, q/k/v, dim), so that a shard holds whole heads."""
    return fused.unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)


class Block(nn.Module):
    def __init__(self, weights, prefix, config):
        super().__init__()

        def pair(name):  # the file stores matrices as [in, out]
            return weights[f"{prefix}{name}.weight"].t(), weights[f"{prefix}{name}.bias"]

        self.head_width = config["n_embd"] // config["n_head"]
        self.norm_1, self.norm_2 = (
            ([config["n_embd"]], *pair(name), config["layer_norm_epsilon"]) for name in ("ln_1", "ln_2")
        )
        self.qkv = linear(*(by_head(each, config["n_head"]) for each in pair("attn.c_attn")))
        self.out = linear(*pair("attn.c_proj"))
        self.up = linear(*pair("mlp.c_fc"))
        self.down = linear(*pair("mlp.c_proj"))

    def forward(self, x, cache, start):
        """x is [time, width]; cache is [key/value, 1, this rank's heads, capacity, head width]."""
        count = x.size(0)
        qkv = self.qkv(F.layer_norm(x, *self.norm_1))
        qkv = qkv.view(1, count, -1, 3, self.head_width).permute(3, 0, 2, 1, 4)
        cache[:, :, :, start : start + count] = qkv[1:]
        keys, values = cache[:, :, :, : start + count]
        mixed = F.scaled_dot_product_attention(qkv[0], keys, values, is_causal=start == 0)
        x = x + self.out(mixed.transpose(1, 2).reshape(count, -1))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, *self.norm_2)), approximate="tanh"))


class GPT2(nn.Module):
    def __init__(self, weights, config, ranks):
        super().__init__()
        self.own_heads = config["n_head"] // ranks
        self.tokens, self.positions = weights["wte.weight"], weights["wpe.weight"]
        self.blocks = nn.ModuleList(Block(weights, f"h.{i}.", config) for i in range(config["n_layer"]))
        scale, shift = weights["ln_f.weight"], weights["ln_f.bias"]
        self.norm = (scale.shape, scale, shift, config["layer_norm_epsilon"])
        self.head = linear(self.tokens)

    def choose(self, logits):
        return logits.argmax().item()

    def start_decoder(self, capacity):
        """Returns step(ids): give it the prompt and then one id at a time, and it returns the next id."""
        caches = [torch.empty(2, 1, self.own_heads, capacity, block.head_width) for block in self.blocks]
        start = 0

        def step(ids):
            nonlocal start
            x = self.tokens[ids] + self.positions[start : start + len(ids)]
            for block, cache in zip(self.blocks, caches):
                x = block(x, cache, start)
            start += len(ids)
            return self.choose(self.head(F.layer_norm(x[-1:], *self.norm)))

        return step


def shard_by_hand(model, rank):
    """Megatron's layout on 2 ranks. They exchange only their best logit and its id."""
    all_reduce = all_reducer((1, model.tokens.size(1)))

    def own(tensor, dim):
        return tensor.data.chunk(2, dim)[rank].contiguous()

    def by_rows(layer):  # only one rank adds the bias
        weight, bias = own(layer.weight, 1), layer.bias.data if rank == 0 else None
        return lambda x: all_reduce(F.linear(x, weight, bias))

    def by_columns(layer):
        weight, bias = own(layer.weight, 0), None if layer.bias is None else own(layer.bias, 0)
        return lambda x: F.linear(x, weight, bias)

    def replace(module, **layers):
        for name, layer in layers.items():
            delattr(module, name)
            setattr(module, name, layer)

    def choose(logits):
        index = logits.argmax().item()
        best = torch.tensor([logits[0, index].item(), first_id + index])
        other = torch.empty_like(best)
        exchange(best, other)
        return int(max(best.tolist(), other.tolist())[1])

    for block in model.blocks:
        replace(block, qkv=by_columns(block.qkv), out=by_rows(block.out))
        replace(block, up=by_columns(block.up), down=by_rows(block.down))
    first_id = rank * len(model.tokens.chunk(2)[0])
    replace(model, head=by_columns(model.head))
    model.choose = choose
    return model


def load(folder, mesh, by_hand):
    """Without a mesh, the whole model."""
    with open(os.path.join(folder, "config.json")) as file:
        config = json.load(file)
    weights = load_file(os.path.join(folder, "model.safetensors"))
    weights = {name.removeprefix("transformer."): value for name, value in weights.items()}
    if mesh is None:
        return GPT2(weights, config, 1)
    if by_hand:
        return shard_by_hand(GPT2(weights, config, mesh.size()), mesh.get_local_rank())
    plan = {
        "blocks.*.qkv": ColwiseParallel(),
        "blocks.*.out": RowwiseParallel(),
        "blocks.*.up": ColwiseParallel(),
        "blocks.*.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(GPT2(weights, config, mesh.size()), mesh, plan, src_data_rank=None)
