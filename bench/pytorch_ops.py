"""Times single large ops in one process, for pytorch_side.py, as dtlua_ops.lua times dtlua's."""

import torch
import torch.nn.functional as F
from pytorch_timing import measure_call

OPS = {
    "copy": lambda x, *_: x.clone(),
    "add": lambda x, y, *_: x + y,
    "chain": lambda x, y, *_: ((((x + y) * 0.5 - 1).abs() * x + y).relu() * 2 + x) * y,
    "gelu": lambda x, *_: F.gelu(x),
    "sum": lambda x, *_: x.sum(),
    "sum-of-each-row": lambda x, *_: x.sum(1),
    "sum-of-each-column": lambda x, *_: x.sum(0),
    "max": lambda x, *_: x.amax(),
    "softmax": lambda x, *_: x.softmax(1),
    "layer-norm": lambda x, _, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "transpose": lambda x, *_: x.t().contiguous(),
    "product": lambda x, y, *_: x @ y,
}
NEED_ALL_ROWS = ("sum", "sum-of-each-column", "max", "transpose")


def time_op(work, seconds):
    """The work may end in ":compiled". Its result is checked against float64's; if rows are independent, its last."""
    *_, name, side = work.removesuffix(":compiled").split(":")
    op, side = OPS[name], int(side)
    torch.manual_seed(0)
    x, y, weight, bias = (torch.randn(shape) for shape in ((side, side), (side, side), side, side))
    rows = slice(None) if name in NEED_ALL_ROWS else slice(-1, None)
    expected = op(x[rows].double(), y.double() if name == "product" else y[-1:], weight.double(), bias.double())
    if work.endswith(":compiled"):
        op = torch.compile(op, dynamic=False)
    found = torch.atleast_1d(op(x, y, weight, bias))[rows]
    if not (found[-1] - torch.atleast_1d(expected)[-1]).abs().max() <= 1e-4 * expected.abs().max():
        raise RuntimeError(f"{work} gave a wrong result")
    measure_call(work, lambda: op(x, y, weight, bias), seconds)
