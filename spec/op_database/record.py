"""Prints PyTorch's answers to the samples of its op test database, for replay.lua.

Each line is the name of an entry, a tab, and a sample as a Lua table. samples.lua describes its fields.
"""

import argparse
import inspect
import itertools
import json
import math
import random
import re
import warnings

import torch
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

DTYPES = {getattr(torch, name): name
          for name in "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64".split()}
LEFT_OUT = re.compile(r"^_[a-z]|^torch\.|^native_|^jiterator|sparse|_backward|triton|(?<!^index)_copy$")
LEFT_OUT_WHEN_SMALL = re.compile(r"^fft\.|stft|^signal\.|polynomial|bessel|strided")
IRRELEVANT = {"device", "layout", "non_blocking", "pin_memory", "requires_grad"}
EMPTY = inspect.Parameter.empty


def tensors_in(tree):
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_tensors(tree, tensors):
    rest = iter(tensors)
    return pytree.tree_map_only(torch.Tensor, lambda _: next(rest), tree)


class Call:
    """The call of PyTorch that a sample stands for. An entry may wrap its op, and reorder the arguments."""

    def __init__(self, op, sample):
        self.name = op.name.split(".")[-1]
        self.function, self.arguments = op.op, ((sample.input, *sample.args), sample.kwargs)
        names, seen = (self.name, self.name + "_"), []

        class Watch(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if getattr(function, "__name__", "") in names:
                    seen.append((function, (args, kwargs or {})))
                    raise InterruptedError
                return function(*args, **(kwargs or {}))

        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors_in(self.arguments)]
        args, kwargs = with_tensors(self.arguments, copies)
        try:
            with Watch():
                op.op(*args, **kwargs)
        except InterruptedError:
            self.function, self.arguments = seen[0]
        args, kwargs = self.arguments
        if self.name == "einsum" and isinstance(args[1], (list, tuple)):
            args = (args[0], *args[1])
        if self.name == "__getitem__" and not isinstance(args[1], tuple):
            args = (args[0], (args[1],))
        self.arguments = args, {key: kwargs[key] for key in sorted(kwargs) if key not in IRRELEVANT}
        self.op = op.name + "_" * (getattr(self.function, "__name__", "") == self.name + "_")
        self.is_leaf = [x.requires_grad for x in tensors_in(self.arguments)]
        self.inputs = [x.detach().resolve_conj().contiguous() for x in tensors_in(self.arguments)]

    def run(self, inputs):
        args, kwargs = with_tensors(self.arguments, [x.clone() for x in inputs])
        return pytree.tree_leaves(self.function(*args, **kwargs))

    def answers(self, inputs):
        """The results, and the gradients of their weighted sum. gradient_case.lua has the same weights."""
        inputs = [x.clone().requires_grad_(is_leaf) for x, is_leaf in zip(inputs, self.is_leaf)]
        results, leaves, total = self.run(inputs), [x for x in inputs if x.requires_grad], 0
        for number, result in enumerate(results, 1):
            if getattr(result, "requires_grad", False) and result.is_floating_point():
                weights = (5 * torch.arange(1, result.numel() + 1) + number) % 7 / 2 - 1.25
                total = total + (result * weights.to(result.dtype).view(result.shape)).sum()
        if not isinstance(total, torch.Tensor) or any(x.is_complex() for x in inputs + tensors_in(results)):
            return results, []
        return results, list(torch.autograd.grad(total, leaves, allow_unused=True, materialize_grads=True))

    def positional_parameters(self):
        """The name and default of each parameter that Python takes by position."""
        args, kwargs = self.arguments
        if inspect.isfunction(self.function):
            parameters = inspect.signature(self.function).parameters.values()
            if not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
                return [(p.name, p.default) for p in parameters if p.kind != p.KEYWORD_ONLY]
        name = getattr(self.function, "__name__", "")
        name = name if name.endswith("_" + self.name) else self.name  # as in linalg_norm
        try:
            overload = torch._C._jit_resolve_packet("aten::" + name, *args, **kwargs)
            schema = getattr(getattr(torch.ops.aten, name), overload)._schema
        except RuntimeError:
            return [("", EMPTY)] * len(args)
        return [(p.name, p.default_value if p.has_default_value() else EMPTY)
                for p in schema.arguments if not p.kwarg_only]


# ---- Which dims need no communication ----

def agree(a, b):
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), rtol=1e-4, atol=1e-5, equal_nan=True)


def role_of(call, results, dims):
    """What the op does with one dim of each input, or of some: "kept", "reduced" or None.

    A dim is kept if each of its indices alone gives one index of the results. It is reduced if the results have
    one shape whatever its size. Either way, its order must not matter, which tells both from a sort or a scan.
    """
    def changed(change):
        return tensors_in(call.run([x if dim is None else change(x, dim) for x, dim in zip(call.inputs, dims)]))

    size = next(x.size(dim) for x, dim in zip(call.inputs, dims) if dim is not None)
    flipped = changed(lambda x, dim: x.flip(dim))
    parts = [changed(lambda x, dim: x.narrow(dim, index, 1)) for index in range(size)]
    if any(len(other) != len(results) for other in parts + [flipped]):
        return None
    if all(part.shape == whole.shape and agree(other, whole) for part, other, whole in zip(parts[0], flipped, results)):
        return "reduced"
    for number, whole in enumerate(results):
        pieces = [part[number] for part in parts]
        along = [dim for dim in range(whole.ndim) if pieces[0].size(dim) != whole.size(dim)]
        if len(along) != 1 or any(piece.size(along[0]) != 1 for piece in pieces):
            return None
        if not agree(torch.cat(pieces, along[0]), whole) or not agree(flipped[number].flip(along[0]), whole):
            return None
    return "kept"


def roles(call, results):
    """For each dim of the first input that has a role: that role, and the dim of each input that goes with it."""
    found = []
    if not call.inputs or not results or any(x.numel() == 0 or x.is_complex() for x in call.inputs + results):
        return found
    if call.name == "ldl_solve":
        return found  # PyTorch crashes on pivots that do not suit their matrix
    if any(x.numel() > 1 and x.unique().numel() == 1 for x in call.inputs + results):
        return found  # equal values would give a dim a role by chance
    for dim, size in enumerate(call.inputs[0].shape):
        choices = [[None] + [d for d in range(x.ndim) if x.size(d) == size] for x in call.inputs[1:]]
        for others in itertools.islice(itertools.product(*choices), 64 if 1 < size <= 32 else 0):
            try:
                role = role_of(call, results, (dim, *others))
            except (RuntimeError, IndexError, ValueError, AssertionError):
                continue
            if role:
                found.append({"role": role, "dims": [False if d is None else d for d in (dim, *others)]})
                break
    return found


# ---- Lua text ----

class Text(str):
    """Lua source."""


def array(x, digits, noise=0):
    def number(value):
        if isinstance(value, complex):
            return f"{number(value.real)}:{number(value.imag)}"
        if isinstance(value, float):
            return f"{value:.{digits}g}"
        if abs(value) > 2 ** 53:
            raise OverflowError("a Lua number cannot hold it")
        return str(int(value))

    if x.ndim > 7:
        raise OverflowError("the replay adds a dim to space the elements, and a tensor has at most 8")
    values = " ".join(map(number, x.detach().resolve_conj().flatten().tolist()))
    return Text(f'Array("{DTYPES[x.dtype]}",{lua(list(x.shape))},"{values}"{f",{noise:.2g}" if noise else ""})')


def lua(value):
    if isinstance(value, Text):
        return value
    if isinstance(value, dict):
        return "{%s}" % ",".join(f'["{key}"]={lua(item)}' for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return "{%s}" % ",".join(map(lua, value))
    if isinstance(value, slice):
        bounds = [value.start or 0, math.inf if value.stop is None else value.stop] + [value.step] * bool(value.step)
        return f"Range({lua(bounds)[1:-1]})"
    if isinstance(value, (torch.dtype, torch.device, torch.memory_format)):
        return lua(str(value).removeprefix("torch."))
    return '"..."' if value is Ellipsis else json.dumps(value)  # samples.lua defines null, NaN and Infinity


def rounding_noise(x, exact):
    """How far PyTorch is from its own answer in float64, where terms cancel or a matrix is ill-conditioned."""
    if not (isinstance(exact, torch.Tensor) and x.is_floating_point() and x.shape == exact.shape):
        return 0
    error = (x.double() - exact.double()).abs().nan_to_num(0, 0, 0)
    large = error[error > min(64 * torch.finfo(x.dtype).eps, 2 ** -6) * (1 + exact.abs())]
    return large.max().item() if large.numel() else 0


def is_default(value, default):
    return value is default or (isinstance(value, (int, float, str)) and value == default)


def describe(call, small):
    """A sample's fields."""
    digits = 17 if any(x.dtype == torch.float64 for x in call.inputs) else 9
    if small and digits == 9 and not re.search("linalg|lowrank", getattr(call.function, "__name__", "")):
        digits = 4
        call.inputs = [x.clone().apply_(lambda value: float(f"{value:.4g}")) if x.dtype == torch.float32 else x
                       for x in call.inputs]
    state = torch.get_rng_state()
    results, gradients = call.answers(call.inputs)
    sample = {"op": call.op, "random": not torch.equal(state, torch.get_rng_state()),
              "unset": "empty" in call.name or call.name.startswith("resize")}
    if sample["random"] or sample["unset"] or "rand" in call.name:
        sample["random"] = not sample["unset"]
        results, gradients = pytree.tree_map_only(torch.Tensor, torch.zeros_like, results), []
    else:
        sample["roles"] = roles(call, tensors_in(results))
    try:
        exact = sum(call.answers([x.double() if x.is_floating_point() else x for x in call.inputs]), [])
    except RuntimeError:
        exact = []
    answers = [array(x, 17 if x.dtype == torch.float64 else 6 if small else 9, rounding_noise(x, other))
               if isinstance(x, torch.Tensor) else x for x, other in zip(results + gradients, exact + [None] * 999)]
    sample["results"], sample["gradients"] = answers[:len(results)], answers[len(results):]
    sample["inputs"] = [array(x, 9 if x.is_complex() else digits) for x in call.inputs]  # those are not rounded
    sample["leaves"] = [number for number, is_leaf in enumerate(call.is_leaf, 1) if is_leaf and gradients]

    args, kwargs = with_tensors(call.arguments, (Text(f"Input({number})") for number in itertools.count(1)))
    sample["parameters"] = []
    for position, (name, default) in enumerate(call.positional_parameters()):
        value = args[position] if position < len(args) else kwargs.pop(name, default)
        kind = "required" if default is EMPTY else "default" if is_default(value, default) else "given"
        sample["parameters"].append([name, kind, value])
    defaults = getattr(call.function, "__kwdefaults__", None) or {}
    sample["options"] = {key: value for key, value in kwargs.items()
                         if value is not None and not is_default(value, defaults.get(key))}
    return {key: value for key, value in sample.items() if value}


# ---- Choosing samples ----

def calls_of(op, dtype, reference):
    make = op.reference_inputs if reference else op.sample_inputs
    torch.manual_seed(0)
    differentiable = dtype.is_floating_point and dtype in op.supported_backward_dtypes("cpu")
    for requires_grad in (differentiable and op.name != "zero_", False):
        try:
            return list(make("cpu", dtype, requires_grad=requires_grad))
        except (RuntimeError, ValueError):
            continue
    return []


def features(sample):
    """What a sample shows that another of its entry may not."""
    given = [name + (value if isinstance(value, str) and not isinstance(value, Text) else "")
             for name, kind, value in sample.get("parameters", []) if kind != "default"]
    return {*given, *sample.get("options", {}), *(role["role"] for role in sample.get("roles", [])),
            f"{len(sample.get('inputs', []))} inputs"}


def few(samples):
    """Up to three samples that are short, have more than one element, and differ in their arguments."""
    chosen, shown = [], set()

    def worth(sample):
        arrays = [x for x in sample.get("inputs", []) + sample.get("results", []) if isinstance(x, Text)]
        has_elements = any(" " in x for x in arrays) and not any(',""' in x for x in arrays)
        return has_elements * 6 + len(features(sample) - shown) * 2 - len(lua(sample)) / 300

    samples = [sample for sample in samples if len(lua(sample)) < 21_000]
    while samples and len(chosen) < 3:
        best = max(samples, key=worth)
        samples.remove(best)
        if not chosen or sum(len(lua(sample)) for sample in chosen + [best]) < 3000:
            chosen.append(best)
            shown |= features(best)
    return chosen


def samples_of(op, dtype, options):
    candidates = calls_of(op, dtype, options.reference)
    random.Random(0).shuffle(candidates)
    samples = []
    for candidate in candidates[:60 if options.small else options.samples]:
        try:
            call = Call(op, candidate)
            if sum(x.numel() for x in call.inputs + tensors_in(call.run(call.inputs))) <= 20_000:
                sample = describe(call, options.small)
                lua(sample)
                samples.append(sample)
        except Exception:  # PyTorch cannot run it, or it has a value that Lua lacks, such as a module
            continue
    return few(samples) if options.small else samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--samples", type=int, default=24, help="the most for each entry and dtype")
    parser.add_argument("--reference", action="store_true", help="take the larger sets, with NaN and infinities")
    parser.add_argument("--small", action="store_true", help="take a few short samples, and round their inputs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for op in op_db:
        if LEFT_OUT.search(op.full_name) or options.small and LEFT_OUT_WHEN_SMALL.search(op.full_name):
            continue
        supported = op.supported_dtypes("cpu")
        dtypes = [getattr(torch, name) for name in options.dtypes if getattr(torch, name) in supported]
        if not any(dtype.is_floating_point for dtype in supported):
            dtypes = dtypes or [dtype for dtype in (torch.int64, torch.complex64) if dtype in supported][:1]
        for dtype in dtypes:
            for sample in samples_of(op, dtype, options):
                print(f"{op.full_name}\t{lua(sample)}")


if __name__ == "__main__":
    main()
