"""The reductions and the indexing ops against PyTorch, on drawn shapes, layouts, dtypes and options."""

import math
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernport
from kernport import ops
from kernport.testing import comparison
from layouts import (
    DEVICE,
    HAS_GPU,
    SPECIAL_VALUES,
    assert_as_pytorch,
    chips,
    dtypes,
    floats,
    laid_out,
    upstreams,
)

CHIPS = [None] if HAS_GPU else chips.elements
EXAMPLES = 16

integer_dtypes = st.sampled_from([torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
number_dtypes = st.one_of(dtypes, integer_dtypes)
real_dtypes = st.sampled_from([dtypes, dtypes, dtypes, integer_dtypes, st.just(torch.bool)]).flatmap(
    st.one_of
)
index_dtypes = st.sampled_from([torch.int64, torch.int32])
# Whole vectors, loose ends, and several tiles.
LONG_SIDES = 16, 33, 64, 130, 257, 1027, 2048, 4099
# A reduction along it runs in parts.
LONGEST_SIDE = 40_001


def drawn(test):
    """Among so few examples, a drawn chip would leave some chips out."""
    test = settings(max_examples=EXAMPLES // len(CHIPS))(given(data=st.data())(test))
    return pytest.mark.parametrize("chip", CHIPS)(test)


@st.composite
def shapes(draw, min_dims=0, max_dims=4, *, may_be_empty=True, most=6000):
    """Short sides, of which one may be long, or 0."""
    ndim = draw(st.sampled_from([n for n in (2, 3, 1, 2, 4, 3, 5, 0) if min_dims <= n <= max_dims]))
    shape = [draw(st.sampled_from([3, 2, 1, 5, 8])) for _ in range(ndim)]
    if shape:
        dim = draw(st.integers(0, ndim - 1))
        fitting = [size for size in LONG_SIDES if math.prod(shape) // shape[dim] * size <= most]
        fitting += [LONGEST_SIDE] * (LONG_SIDES[-1] in fitting)
        shape[dim] = draw(st.sampled_from([*[shape[dim]] * 3, *fitting, *[0] * may_be_empty]))
    return shape


def mapped(tensor, function):
    """With other values in the same layout."""
    memory = tensor.new_empty(0).set_(tensor.untyped_storage())
    return function(memory).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@st.composite
def integers(draw, shape, dtype, least, most):
    def make(stored, generator):
        return torch.randint(least, most + 1, stored, generator=generator).to(DEVICE, dtype)

    return draw(laid_out(shape, make))


@st.composite
def masks(draw, shape):
    share = draw(st.sampled_from([0.5, 0.02, 0.98, 0, 1]))
    return draw(laid_out(shape, lambda stored, rng: (torch.rand(stored, generator=rng) < share).to(DEVICE)))


@st.composite
def tensors(draw, shape, dtype, specials=SPECIAL_VALUES):
    """Integers are few, and so tie, or else wrap. Floats are quarters, which tie and add up exactly."""
    if dtype == torch.bool:
        return draw(masks(shape))
    if dtype.is_floating_point:
        return mapped(draw(floats(shape, dtype, specials)), lambda x: (4 * x).round() / 4)
    most = draw(st.sampled_from([3, 2**62]))
    return draw(integers(shape, dtype, -most, most))


def one_dim(shape):
    return st.integers(-max(len(shape), 1), max(len(shape), 1) - 1)


@st.composite
def several_dims(draw, shape):
    some = st.lists(one_dim(shape), min_size=1, unique_by=lambda dim: dim % max(len(shape), 1))
    return draw(st.one_of(one_dim(shape), some, st.sampled_from([None, ()])))


@st.composite
def broadcast_to(draw, shape):
    """A shape that broadcasts to this one."""
    kept = shape[draw(st.sampled_from([0, *range(len(shape) + 1)])) :]
    return [draw(st.sampled_from([size, size, 1])) for size in kept]


@contextmanager
def deterministic(is_on):
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def either_order(data, x, index):
    """On a GPU, PyTorch's deterministic ops fail for 0-d tensors and bools. There only ours are."""
    is_on = data.draw(st.booleans())
    if x.dim() and index.dim() and x.dtype != torch.bool:
        return deterministic(is_on)
    return mock.patch.object(comparison, "replaying", partial(deterministic, is_on))


def check(chip, data, op, *args, frozen=(), **keywords):
    assert_as_pytorch(chip, op, *args, keywords, upstream=data.draw(upstreams), frozen=frozen)


@pytest.mark.parametrize("op", ["sum", "mean"])
@drawn
def test_totals_match_pytorch(op, chip, data):
    shape = data.draw(shapes(max_dims=5))
    x = data.draw(tensors(shape, data.draw(real_dtypes)))
    if x.is_floating_point():
        dtype = data.draw(st.none() | dtypes)
    else:
        dtype = data.draw(st.none() | real_dtypes if op == "sum" else dtypes)
        if dtype and dtype.is_floating_point:  # small enough to add up exactly
            x = mapped(x, lambda x: (x.long() % 7).to(x.dtype))
    check(chip, data, op, x, data.draw(several_dims(shape)), data.draw(st.booleans()), dtype=dtype)


@drawn
def test_moe_sum_matches_pytorch(chip, data):
    check(chip, data, "moe_sum", data.draw(tensors(data.draw(shapes(3, 3)), data.draw(real_dtypes))))


def as_exact_factors(x):
    """Signs and a few powers of two, whose product is the same in any order. Special values stay."""
    factors, every = x.sign(), len(x) // 3 + 1
    factors[::every] *= 2
    factors[1::every] /= 4
    return torch.where(x.isfinite(), factors, x)


@drawn
def test_prod_matches_pytorch(chip, data):
    shape, dtype = data.draw(shapes()), data.draw(real_dtypes)
    if dtype.is_floating_point:
        x = mapped(data.draw(floats(shape, dtype)), as_exact_factors)
    else:  # even factors would soon wrap to 0
        x = mapped(data.draw(tensors(shape, dtype)), lambda x: x | (x != 0))
    # Without a zero in any row, PyTorch divides the product, which leaves NaN at an infinite factor.
    frozen = [] if x.isfinite().all() or (x == 0).any() else ["input"]
    dim, keepdim = data.draw(st.none() | one_dim(shape)), data.draw(st.booleans())
    if dim is None and not x.isfinite().all() and (x == 0).sum() > 1:
        # With no dim, two zeros make it skip the factors and give zeros. Along one, it multiplies them.
        check(chip, data, "prod", x.flatten(), 0)
        frozen = ["input"]
    check(chip, data, "prod", x, dim, keepdim, frozen=frozen)


@pytest.mark.parametrize("op", ["all", "any", "count_nonzero"])
@drawn
def test_counts_match_pytorch(op, chip, data):
    shape = data.draw(shapes(max_dims=5))
    x = data.draw(tensors(shape, data.draw(st.just(torch.bool) | real_dtypes)))
    keepdim = [data.draw(st.booleans())] * (op != "count_nonzero")
    check(chip, data, op, x, data.draw(several_dims(shape)), *keepdim)


@pytest.mark.parametrize("op", ["amax", "max", "min", "argmax", "argmin"])
@drawn
def test_extremes_match_pytorch(op, chip, data):
    shape = data.draw(shapes(max_dims=5, may_be_empty=False))
    x = data.draw(tensors(shape, data.draw(number_dtypes if op.startswith("arg") else real_dtypes)))
    dim = data.draw(several_dims(shape) if op == "amax" else one_dim(shape) | st.none())
    check(chip, data, op, x, dim, data.draw(st.booleans()) and (dim is not None or op not in ("max", "min")))


@drawn
def test_var_mean_matches_pytorch(chip, data):
    shape = data.draw(shapes(may_be_empty=False))
    # No infinities, of which PyTorch's mean makes NaN by their order. The offset gives its error a scale.
    x = mapped(data.draw(floats(shape, data.draw(dtypes), [math.nan])), lambda x: x + 4)
    # For an empty list of dims, PyTorch's forward counts all the terms and its backward one.
    dim = data.draw(several_dims(shape).filter(lambda dim: dim != ()))
    count = x.numel() // x.sum(dim).numel()
    correction = data.draw(st.sampled_from([c for c in (1, 0, 2, 0.5, -1) if c < count]))
    check(chip, data, "var_mean", x, dim, keepdim=data.draw(st.booleans()), correction=correction)


@drawn
def test_vector_norm_matches_pytorch(chip, data):
    shape = data.draw(shapes(may_be_empty=False))
    x = data.draw(floats(shape, data.draw(dtypes)))
    order = data.draw(st.sampled_from([2, 1, math.inf, -math.inf, 0, 3, 1.5, 0.5, -1, -2]))
    dim, keepdim = data.draw(several_dims(shape)), data.draw(st.booleans())
    dtype = data.draw(st.sampled_from([None, torch.float32]))
    # PyTorch gives a count no gradient at all.
    check(chip, data, "vector_norm", x, order, dim, keepdim, dtype=dtype, frozen=["x"] * (order == 0))


@st.composite
def slice_indices(draw, shape, dim):
    """For `index_select` and `index_add`."""
    bound = shape[dim] if shape else 1
    index_shape = draw(st.sampled_from([[3], [40], [1], [], [0]] if shape else [[1], []]))
    return draw(integers(index_shape if bound else [0], draw(index_dtypes), 0, max(bound - 1, 0)))


@drawn
def test_index_select_matches_pytorch(chip, data):
    shape = data.draw(shapes(most=400))
    x, dim = data.draw(tensors(shape, data.draw(real_dtypes))), data.draw(one_dim(shape))
    index = data.draw(slice_indices(shape, dim))
    with either_order(data, x, index):
        check(chip, data, "index_select", x, dim, index)


@drawn
def test_index_add_matches_pytorch(chip, data):
    shape, dtype = data.draw(shapes(most=400)), data.draw(real_dtypes)
    x, dim = data.draw(tensors(shape, dtype)), data.draw(one_dim(shape))
    index = data.draw(slice_indices(shape, dim))
    source_shape = [index.numel() if at == dim % len(shape) else size for at, size in enumerate(shape)]
    alphas = [1] if dtype == torch.bool else [1, 3, 0, *[-0.5] * dtype.is_floating_point]
    source, alpha = data.draw(tensors(source_shape, dtype)), data.draw(st.sampled_from(alphas))
    with either_order(data, x, index):
        check(chip, data, "index_add", x, dim, index, source, alpha=alpha)


@st.composite
def element_indices(draw, shape, dim, *, may_repeat=True):
    """For `gather` and `scatter`: no larger than the input, but along `dim` if they may repeat."""
    index_shape = [draw(st.sampled_from([size, size, (size + 1) // 2])) for size in shape]
    bound = shape[dim] if shape else 1
    if shape and bound and may_repeat:
        index_shape[dim] = draw(st.sampled_from([index_shape[dim], 1, 7]))
    index = draw(integers(index_shape, draw(index_dtypes), 0, max(bound - 1, 0)))
    if may_repeat or not shape or not index.numel():
        return index
    order = torch.rand(shape, generator=torch.Generator().manual_seed(0)).argsort(dim)
    return order.to(index)[tuple(map(slice, index_shape))]


@drawn
def test_gather_matches_pytorch(chip, data):
    shape = data.draw(shapes(most=400))
    x, dim = data.draw(tensors(shape, data.draw(real_dtypes))), data.draw(one_dim(shape))
    index = data.draw(element_indices(shape, dim))
    with either_order(data, x, index):
        check(chip, data, "gather", x, dim, index)


@pytest.mark.parametrize("reduce", [None, "add"])
@drawn
def test_scatter_matches_pytorch(reduce, chip, data):
    shape, dtype = data.draw(shapes(most=400)), data.draw(real_dtypes)
    x, dim = data.draw(tensors(shape, dtype)), data.draw(one_dim(shape))
    is_number = reduce is None and data.draw(st.booleans())
    # Of repeated writes of different values, any one may stay.
    index = data.draw(element_indices(shape, dim, may_repeat=is_number or reduce is not None))
    margin = data.draw(st.sampled_from([0, 0, 3]))
    src_shape = [size + margin * (at % 2) for at, size in enumerate(index.shape)]
    src = data.draw(numbers(dtype) if is_number else tensors(src_shape, dtype))
    with either_order(data, x, index):
        # PyTorch's backward fails for a source that is larger than the index.
        check(chip, data, "scatter", x, dim, index, src, reduce=reduce, frozen=["src"] if margin else [])


def numbers(dtype):
    return st.sampled_from([1, 0, 100, True, 2.5, *SPECIAL_VALUES * dtype.is_floating_point])


@st.composite
def subscripts(draw, shape):
    """Integers that broadcast, masks and whole dims, for the first few dims."""
    common = draw(st.sampled_from([[3], [2, 3], [], [40], [1], [0]]))
    kinds = draw(st.lists(st.sampled_from(["integers", "whole"]), min_size=1, max_size=len(shape)))
    if "integers" not in kinds:
        start = len(kinds) - 1
        return [*[None] * start, draw(masks(shape[start : start + draw(st.integers(1, 2))]))]
    dtype = draw(index_dtypes)
    return [
        None if kind == "whole" else draw(integers(draw(broadcast_to(common)), dtype, -size, size - 1))
        for kind, size in zip(kinds, shape, strict=False)
    ]


@drawn
def test_index_matches_pytorch(chip, data):
    shape = data.draw(shapes(1, may_be_empty=False, most=400))
    x = data.draw(tensors(shape, data.draw(real_dtypes)))
    check(chip, data, "index", x, data.draw(subscripts(shape)))


@pytest.mark.parametrize("accumulate", [False, True])
@drawn
def test_index_put_matches_pytorch(accumulate, chip, data):
    shape, dtype = data.draw(shapes(1, may_be_empty=False, most=400)), data.draw(real_dtypes)
    x, indices = data.draw(tensors(shape, dtype)), data.draw(subscripts(shape))
    places = torch.ops.aten.index(torch.arange(x.numel(), device=DEVICE).view(shape), indices)
    values = data.draw(tensors(data.draw(broadcast_to(places.shape)), dtype))
    if not accumulate and places.unique().numel() < places.numel():
        # Of repeated writes of different values, any one may stay.
        values = torch.ops.aten.index(data.draw(tensors(shape, dtype)), indices)
    with deterministic(data.draw(st.booleans())):
        check(chip, data, "index_put", x, indices, values, accumulate)


@drawn
def test_masked_fill_matches_pytorch(chip, data):
    shape, dtype = data.draw(shapes(max_dims=5)), data.draw(real_dtypes)
    x = data.draw(tensors(data.draw(st.just(shape) | broadcast_to(shape)), dtype))
    mask = data.draw(masks(data.draw(broadcast_to(shape))))
    check(chip, data, "masked_fill", x, mask, data.draw(numbers(dtype) | tensors([], dtype)))


@drawn
def test_masked_select_matches_pytorch(chip, data):
    shape = data.draw(shapes(max_dims=5))
    x = data.draw(tensors(data.draw(st.just(shape) | broadcast_to(shape)), data.draw(real_dtypes)))
    check(chip, data, "masked_select", x, data.draw(masks(data.draw(broadcast_to(shape)))))


@drawn
def test_nonzero_matches_pytorch(chip, data):
    x = data.draw(tensors(data.draw(shapes(max_dims=5)), data.draw(real_dtypes)))
    check(chip, data, "nonzero", x, as_tuple=data.draw(st.booleans()))


@drawn
def test_triu_matches_pytorch(chip, data):
    x = data.draw(tensors(data.draw(shapes(2, 5)), data.draw(real_dtypes)))
    diagonal = data.draw(st.integers(-9, 9) | st.sampled_from([-(2**40), -200, 200, 2**40]))
    check(chip, data, "triu", x, diagonal)


@drawn
def test_select_scatter_matches_pytorch(chip, data):
    shape, dtype = data.draw(shapes(1, may_be_empty=False)), data.draw(real_dtypes)
    dim = data.draw(one_dim(shape))
    x, index = data.draw(tensors(shape, dtype)), data.draw(st.integers(-shape[dim], shape[dim] - 1))
    src = data.draw(tensors(x.select(dim, 0).shape, data.draw(dtypes) if x.is_floating_point() else dtype))
    check(chip, data, "select_scatter", x, src, dim, index)


@drawn
def test_vstack_matches_pytorch(chip, data):
    rest = data.draw(shapes(1, 3, may_be_empty=False, most=400))
    firsts = st.sampled_from([[2], [1], [5], [0], *[[]] * (len(rest) == 1)])
    piece_dtypes = st.sampled_from(data.draw(st.lists(real_dtypes, min_size=1, max_size=2)))
    pieces = [
        data.draw(tensors([*first, *rest], data.draw(piece_dtypes)))
        for first in data.draw(st.lists(firsts, min_size=1, max_size=4))
    ]
    check(chip, data, "vstack", pieces)


@drawn
def test_kron_matches_pytorch(chip, data):
    dtype = data.draw(real_dtypes)
    small = data.draw(tensors(data.draw(shapes(max_dims=3, most=0)), dtype))
    other_dtype = data.draw(st.just(dtype) | real_dtypes) if small.dim() else dtype
    large = data.draw(tensors(data.draw(shapes(max_dims=3, most=600)), other_dtype))
    check(chip, data, "kron", *data.draw(st.permutations([small, large])))


@drawn
def test_conj_physical_matches_pytorch(chip, data):
    x = data.draw(floats(data.draw(shapes(max_dims=5)), torch.float32, ()))
    check(chip, data, "conj_physical", mapped(x, lambda x: torch.complex(x, x.flip(0))))


@drawn
def test_randperm_is_a_permutation_in_any_integer_dtype(chip, data):
    dtype = data.draw(integer_dtypes)
    n = data.draw(st.integers(1, min(torch.iinfo(dtype).max + 1, 1100)))
    with kernport.simulate(chip), kernport.strict():
        order = ops.randperm(n, dtype=dtype, device=DEVICE)
    assert (order.dtype, sorted(order.tolist())) == (dtype, list(range(n)))


@drawn
def test_cat_matches_pytorch(chip, data):
    shape = data.draw(shapes(1, 5, may_be_empty=False, most=400))
    dim, pieces = data.draw(one_dim(shape)), []
    piece_dtypes = st.sampled_from(data.draw(st.lists(real_dtypes, min_size=1, max_size=2)))
    for length in data.draw(st.lists(st.sampled_from([2, 1, 16, 5, 0, None]), min_size=1, max_size=5)):
        shape[dim] = length
        pieces.append(data.draw(tensors([0] if length is None else shape, data.draw(piece_dtypes))))
    check(chip, data, "cat", pieces, dim)


@drawn
def test_flip_matches_pytorch(chip, data):
    shape = data.draw(shapes(1, 5))
    dims = data.draw(st.lists(one_dim(shape), unique_by=lambda dim: dim % len(shape)))
    check(chip, data, "flip", data.draw(tensors(shape, data.draw(real_dtypes))), dims)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@drawn
def test_pad_matches_pytorch(mode, chip, data):
    shape = data.draw(shapes(2, 5, may_be_empty=False, most=400))
    ranks = range(len(shape) + 1) if mode == "constant" else range(max(1, len(shape) - 2), min(len(shape), 4))
    amounts = [
        data.draw(st.integers(0 if mode == "circular" else -((size - 1) // 2), min(size - 1, 8)))
        for size in shape[::-1][: data.draw(st.sampled_from(ranks))]
        for _ in range(2)
    ]
    x = data.draw(tensors(shape, data.draw(real_dtypes if mode == "constant" else dtypes)))
    check(chip, data, "pad", x, amounts, mode, data.draw(st.sampled_from([None, 3 * (mode == "constant")])))


@drawn
def test_cumsum_matches_pytorch(chip, data):
    shape = data.draw(shapes(max_dims=5))
    x = data.draw(tensors(shape, data.draw(real_dtypes)))
    check(chip, data, "cumsum", x, data.draw(one_dim(shape)))
