"""For each op that `enable()` overrides, a strategy for plain torch calls on tensors of any layout."""

from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from layouts import DEVICE, laid_out

_sizes = st.sampled_from([1, 2, 3, 4])


class Draws:
    """Those of one call, whose floats share a dtype."""

    def __init__(self, draw, dtype):
        self._draw, self.dtype = draw, dtype

    def one_of(self, *choices):
        return self._draw(st.sampled_from(choices))

    def shape(self, least=1, most=5):
        return self._draw(st.lists(_sizes, min_size=least, max_size=most))

    def dim(self, shape):
        return self._draw(st.integers(0, len(shape) - 1))

    def dims(self, shape):
        return self._draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))

    def tensor(self, shape, make, may_broadcast=True):
        """Channels-last and a transposed projection are too common to leave to chance."""
        orders = {4: [(0, 2, 3, 1), (0, 2, 1, 3)], 5: [(0, 2, 3, 4, 1)]}.get(len(shape), [])
        if order := self.one_of(None, None, *orders):
            stored = make([shape[dim] for dim in order], torch.Generator().manual_seed(0))
            return stored.permute([order.index(dim) for dim in range(len(shape))])
        return self._draw(laid_out(list(shape), make, may_broadcast=may_broadcast))

    def floats(self, *shape, dtype=None, may_broadcast=True):
        def make(stored, generator):
            return (torch.rand(stored, generator=generator) + 0.5).to(DEVICE, dtype or self.dtype)

        return self.tensor(shape, make, may_broadcast)

    def optional(self, *shape):
        return self.floats(*shape) if self.one_of(True, False) else None

    def indices(self, bound, *shape):
        return self.tensor(
            shape, lambda stored, seeded: torch.randint(bound, stored, generator=seeded).to(DEVICE)
        )

    def mask(self, *shape):
        return self.tensor(
            shape, lambda stored, seeded: (torch.rand(stored, generator=seeded) < 0.7).to(DEVICE)
        )

    def broadcastable(self, shape):
        return [self.one_of(size, size, 1) for size in shape[self.one_of(0, self.dim(shape)) :]]


def _along_dim(function, d):
    shape = d.shape()
    return partial(function, d.floats(*shape), d.dim(shape))


def _reduction(function, takes_several, d):
    shape = d.shape()
    dim = d.dims(shape) if takes_several else d.dim(shape)
    keeps = {} if function is torch.count_nonzero else {"keepdim": d.one_of(False, True)}
    return partial(function, d.floats(*shape), dim=dim, **keeps)


def _row_norm(function, parameters, d):
    shape = d.shape()
    normalized = shape[d.dim(shape) :]
    return partial(
        function, d.floats(*shape), normalized, *[d.optional(*normalized) for _ in range(parameters)]
    )


def _cross_entropy(d):
    rows, classes, *others = shape = d.shape(2)
    target = d.indices(classes, rows, *others)
    return partial(F.cross_entropy, d.floats(*shape), target, reduction=d.one_of("none", "none", "mean"))


def _kl_div(d):
    shape, reduction = d.shape(), d.one_of("none", "none", "sum")
    input, target = d.floats(*shape), d.floats(*d.broadcastable(shape))
    return partial(F.kl_div, input, target, reduction=reduction, log_target=d.one_of(False, True))


def _subscripts(d, shape):
    common, count = d.shape(1, 3), d.dim(shape) + 1
    is_given = [*(d.one_of(True, False) for _ in range(count - 1)), True]
    return [
        d.indices(n, *d.broadcastable(common)) if given else None
        for n, given in zip(shape, is_given, strict=False)
    ]


def _index(d):
    shape = d.shape(1, 4)
    return partial(torch.ops.aten.index, d.floats(*shape), _subscripts(d, shape))


def _index_put(d):
    shape = d.shape(1, 4)
    input, indices = d.floats(*shape), _subscripts(d, shape)
    values = d.floats(*d.broadcastable(torch.ops.aten.index(input, indices).shape))
    return partial(torch.ops.aten.index_put, input, indices, values, d.one_of(False, True))


def _indexed(op, d):
    shape = d.shape(1, 4)
    dim, count = d.dim(shape), d.one_of(1, 2, 3)
    picked = [*shape[:dim], count, *shape[dim + 1 :]]
    index = d.indices(shape[dim], *([count] if op.startswith("index") else picked))
    sources = [d.floats(*picked)] if op in ("index_add", "scatter") else []
    return partial(getattr(torch, op), d.floats(*shape), dim, index, *sources)


def _masked(op, d):
    shape = d.shape()
    value = [d.one_of(2.0, torch.tensor(2.0, device=DEVICE))] if op == "masked_fill" else []
    return partial(getattr(torch, op), d.floats(*shape), d.mask(*d.broadcastable(shape)), *value)


def _select_scatter(d):
    shape = d.shape(2)
    dim = d.dim(shape)
    return partial(torch.select_scatter, d.floats(*shape), d.floats(*shape[:dim], *shape[dim + 1 :]), dim, 0)


def _vstack(d):
    rest = d.shape(1, 4)
    return partial(torch.vstack, [d.floats(rows, *rest) for rows in d.shape(1, 3)])


def _product(op, d):
    batch, rows, depth, columns = d.shape(4, 4)
    shapes = {
        "addmm": [d.broadcastable([rows, columns]), (rows, depth), (depth, columns)],
        "bmm": [(batch, rows, depth), (batch, depth, columns)],
        "mm": [(rows, depth), (depth, columns)],
        "mv": [(rows, depth), (depth,)],
    }[op]
    return partial(getattr(torch, op), *(d.floats(*shape) for shape in shapes))


def _scaled_mm(d):
    rows, depth, columns = (16 * size for size in d.shape(3, 3))
    a, b = (torch.ones(side, depth, device=DEVICE).to(torch.float8_e4m3fn) for side in (rows, columns))
    scale = torch.ones((), device=DEVICE)
    return partial(torch._scaled_mm, a, b.t(), scale, scale, out_dtype=d.dtype)


def _with_aligned_rows(x):
    """On a GPU, PyTorch's fused attention faults on others, so they have no strides to compare with."""
    steps = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    is_misaligned = x.stride(-1) == 1 and any(step % 8 for step in (x.storage_offset(), *steps))
    return x.clone() if x.is_cuda and x.shape[-1] % 8 == 0 and is_misaligned else x


def _attention(d):
    batch, heads, queries, keys = d.shape(4, 4)
    width, shared = d.one_of(3, 16), d.one_of(heads, 1)
    lead = d.one_of([batch], [batch], [batch], [], [2, batch])
    shapes = (heads, queries, width), (shared, keys, width), (shared, keys, d.one_of(width, width, 8))
    tensors = [_with_aligned_rows(d.floats(*lead, *shape)) for shape in shapes]
    masking = d.one_of("none", "causal", "mask")
    mask, function = d.mask(queries, keys) if masking == "mask" else None, F.scaled_dot_product_attention
    return partial(function, *tensors, mask, is_causal=masking == "causal", enable_gqa=shared != heads)


def _conv2d(d):
    images, channels, filters, height, width = d.shape(5, 5)
    groups, size = d.one_of(1, 1, 2), d.one_of(1, 3)
    input = d.floats(*d.one_of([images], [images], [images], []), groups * channels, height, width)
    weight, bias = d.floats(groups * filters, channels, size, size), d.optional(groups * filters)
    return partial(F.conv2d, input, weight, bias, padding=d.one_of(1, "same"), groups=groups)


def _channel_norm(function, d):
    shape = [*d.shape(2, 4), d.one_of(2, 3)]
    shape[2:] = d.one_of(shape[2:], shape[:1:-1])
    training, channels = d.one_of(True, False), shape[1]
    running = [torch.ones(channels, dtype=d.dtype, device=DEVICE) for _ in range(2)]
    return partial(function, d.floats(*shape), *running, d.optional(channels), d.optional(channels), training)


def _weight_norm(d):
    shape = d.shape(2, 4)
    dim = d.dim(shape)
    g = d.floats(*[size if at == dim else 1 for at, size in enumerate(shape)])
    return partial(torch._weight_norm, d.floats(*shape), g, dim)


def _resizing(d, **mode):
    return partial(F.interpolate, d.floats(*d.shape(4, 4)), d.shape(2, 2), **mode)


_SEVERAL_DIMS = "all", "amax", "any", "count_nonzero", "mean", "sum", "var_mean"
CALLS = {
    **{op: partial(_reduction, getattr(torch, op), True) for op in _SEVERAL_DIMS},
    **{
        op: partial(_reduction, getattr(torch, op), False)
        for op in ("argmax", "argmin", "max", "min", "prod")
    },
    **{op: partial(_along_dim, getattr(torch, op)) for op in ("log_softmax", "softmax")},
    **{op: partial(_indexed, op) for op in ("gather", "index_add", "index_select", "scatter")},
    **{op: partial(_masked, op) for op in ("masked_fill", "masked_select")},
    **{op: partial(_product, op) for op in ("addmm", "bmm", "mm", "mv")},
    **{op: partial(_channel_norm, getattr(F, op)) for op in ("batch_norm", "instance_norm")},
    "conj_physical": lambda d: partial(torch.conj_physical, d.floats(*d.shape(), dtype=torch.complex64)),
    "conv2d": _conv2d,
    "cross_entropy": _cross_entropy,
    "index": _index,
    "index_put": _index_put,
    "kl_div": _kl_div,
    "kron": lambda d: partial(torch.kron, d.floats(*d.shape(1, 4)), d.floats(*d.shape(1, 4))),
    "layer_norm": partial(_row_norm, F.layer_norm, 2),
    "nonzero": lambda d: partial(torch.nonzero, d.mask(*d.shape())),
    "randperm": lambda d: partial(torch.randperm, d.one_of(1, 5), device=DEVICE),
    "rms_norm": partial(_row_norm, F.rms_norm, 1),
    "scaled_dot_product_attention": _attention,
    "scaled_mm": _scaled_mm,
    "select_scatter": _select_scatter,
    "triu": lambda d: partial(torch.triu, d.floats(*d.shape(2))),
    "upsample_bicubic2d_aa": partial(_resizing, mode="bicubic", antialias=True),
    "upsample_nearest2d": partial(_resizing, mode="nearest"),
    "vector_norm": partial(_reduction, torch.linalg.vector_norm, True),
    "vstack": _vstack,
    "weight_norm": _weight_norm,
}


@st.composite
def torch_calls(draw, op):
    """A `functools.partial`, so that a failure shows its arguments."""
    dtypes = [torch.float32, torch.bfloat16] if DEVICE == "cuda" else [torch.float32]
    return CALLS[op](Draws(draw, draw(st.sampled_from(dtypes))))
