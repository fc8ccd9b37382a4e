"""Hypothesis strategies for small tensors of any layout, and the check that the property tests share."""

import math

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

import kernport
from kernport.testing import compare_with_pytorch, observe

HAS_GPU = torch.cuda.is_available() and torch.version.hip is None
DEVICE = "cuda" if HAS_GPU else "cpu"
SPECIAL_VALUES = (0.0, -0.0, math.inf, -math.inf, math.nan)

dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
upstreams = st.sampled_from(["dense", "transposed", "strided", "broadcast"])
chips = st.just(None) if HAS_GPU else st.sampled_from(["h100", "mi300x", "mlu590", "ascend910b"])


@st.composite
def laid_out(draw, shape, make, *, may_broadcast=True):
    """A view of `make(stored shape, generator)`: permuted, sliced, shifted and broadcast at random."""
    is_dense = draw(st.integers(0, 2)) == 0  # the fast paths need their share
    order = range(len(shape)) if is_dense else draw(st.permutations(range(len(shape))))
    choices = ["whole", "whole", "every other", "shifted", *["broadcast"] * may_broadcast]
    kinds = ["whole" if is_dense else draw(st.sampled_from(choices)) for _ in shape]
    stored = {
        "whole": lambda n: n,
        "every other": lambda n: 2 * n,
        "shifted": lambda n: n + 1,
        "broadcast": lambda n: 1,
    }
    cuts = {"every other": slice(None, None, 2), "shifted": slice(1, None)}
    generator = torch.Generator().manual_seed(draw(st.integers(2, 99)))  # the kit's own seed is 1
    values = make([stored[kinds[dim]](shape[dim]) for dim in order], generator)
    values = values.permute([order.index(dim) for dim in range(len(shape))])
    return values[tuple(cuts.get(kind, slice(None)) for kind in kinds)].expand(shape)


@st.composite
def floats(draw, shape, dtype, specials=SPECIAL_VALUES, *, may_broadcast=True):
    """Normal values on `DEVICE`. In one tensor of three, a few are replaced by `specials`."""

    def make(stored, generator):
        return torch.randn(stored, generator=generator).to(DEVICE, dtype)

    values = draw(laid_out(shape, make, may_broadcast=may_broadcast))
    if specials and values.numel() and draw(st.integers(0, 2)) == 0:
        places = st.tuples(*(st.integers(0, size - 1) for size in shape))
        for place, value in draw(
            st.lists(st.tuples(places, st.sampled_from(specials)), min_size=1, max_size=3)
        ):
            values[place] = value
    return values


def assert_as_pytorch(chip, op, *args, upstream="dense", frozen=(), bounds=None):
    """Kernels ran on that simulated chip, or on the GPU, and all that the kit checks holds."""
    is_empty = not all(arg.numel() for arg in tree_leaves(args) if isinstance(arg, torch.Tensor))
    with kernport.simulate(chip), kernport.strict(), observe() as plans:
        problems = compare_with_pytorch(op, args, upstream, frozen, bounds=None if is_empty else bounds)
    assert not problems, problems
    assert any(plan.kernel for plan in plans) or is_empty
