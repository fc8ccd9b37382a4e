"""One call of each reduction and indexing op, written against `torch` or anything that has its names."""

from types import SimpleNamespace

import torch

import kernport

TORCH = SimpleNamespace(
    **{name: getattr(torch, name, None) for name in kernport.ops.__all__}
    | {"vector_norm": torch.linalg.vector_norm, "index": lambda x, indices: x[tuple(indices)]}
    | {"moe_sum": lambda x: x.sum(1)}
)

CALLS = {
    "all": lambda ops, x, index: ops.all(x > -1, 1),
    "amax": lambda ops, x, index: ops.amax(x, 1),
    "any": lambda ops, x, index: ops.any(x > 2),
    "argmax": lambda ops, x, index: ops.argmax(x, 0),
    "argmin": lambda ops, x, index: ops.argmin(x),
    "conj_physical": lambda ops, x, index: torch.view_as_real(ops.conj_physical(torch.complex(x, 2 * x))),
    "count_nonzero": lambda ops, x, index: ops.count_nonzero(x > 0, 1),
    "gather": lambda ops, x, index: ops.gather(x, 1, index[:, None]),
    "index": lambda ops, x, index: ops.index(x, [index, index]),
    "index_add": lambda ops, x, index: ops.index_add(x, 0, index, x[:3], alpha=2),
    "index_put": lambda ops, x, index: ops.index_put(x, (index,), x[0], True),
    "index_select": lambda ops, x, index: ops.index_select(x, 0, index),
    "kron": lambda ops, x, index: ops.kron(x, x[:2]),
    "masked_fill": lambda ops, x, index: ops.masked_fill(x, x > 0, -2.5),
    "masked_select": lambda ops, x, index: ops.masked_select(x, x > 0),
    "max": lambda ops, x, index: ops.max(x, 1).values + ops.max(x),
    "mean": lambda ops, x, index: ops.mean(x, 0, True),
    "min": lambda ops, x, index: ops.min(x, 0)[0],
    "moe_sum": lambda ops, x, index: ops.moe_sum(x.unflatten(1, (2, -1))),
    "nonzero": lambda ops, x, index: ops.nonzero(x > 0),
    "prod": lambda ops, x, index: ops.prod(x, 1),
    "scatter": lambda ops, x, index: ops.scatter(x, 1, index[:, None], x[:3, :1]),
    "select_scatter": lambda ops, x, index: ops.select_scatter(x, 2 * x[0], 0, 1),
    "sum": lambda ops, x, index: ops.sum(x, 1),
    "triu": lambda ops, x, index: ops.triu(x, 1),
    "var_mean": lambda ops, x, index: torch.stack(ops.var_mean(x, 1)),
    "vector_norm": lambda ops, x, index: ops.vector_norm(x, 2, 1),
    "vstack": lambda ops, x, index: ops.vstack([x, 2 * x[0]]),
}
GENERAL_OPS = sorted([*CALLS, "randperm"])
SIZED_BY_VALUES = "masked_select", "nonzero"


def arguments(device, rows=5):
    return torch.randn(rows, 8, device=device, requires_grad=True), torch.tensor([3, 0, 3], device=device)


def with_gradient(function, x, index):
    y = function(x, index)
    if not y.requires_grad:
        return (y,)
    return y, *torch.autograd.grad(
        y, x, torch.arange(y.numel(), device=y.device).view(y.shape).to(y.dtype).cos()
    )
